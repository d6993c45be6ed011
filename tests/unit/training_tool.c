/* Holds the gradients that training goes by against finite differences, for tests.
 *
 *     training_tool MODEL IDS LENGTH
 *
 * The student is the model with noise in the weights of its layers' matrices. For each kind of matrix, this prints how
 * fast the KL grows with that kind's noise: by the backward pass, and then by two forward passes. */
#include "pass_tool.h"

#include "engine/backward.h"
#include "engine/kl_gradient.h"
#include "engine/random.h"

#include <stdlib.h>

#define NOISE 0.1F
#define NUDGE 0.004F

enum { MOST_LAYERS = 16 };

typedef enum kind { DENSE, EXPERT, EXPERT_DOWN, KINDS } kind;

typedef struct {
    bm_loader source, loader;
    bm_pass teacher;
    float noise[KINDS];
    double slopes[KINDS];
    bm_tape choices[MOST_LAYERS]; /* of the first pass through the student */
} trial;

static kind kind_of(const bm_operand *matrix) {
    return matrix->expert < 0 ? DENSE : matrix->weight->module.projection == BM_DOWN ? EXPERT_DOWN : EXPERT;
}

static bool is_noisy(const bm_operand *operand) {
    const bm_module *module = &operand->weight->module;
    return module->is_matrix && module->layer >= 0 && bm_role_is_body(module->role);
}

static float noise_at(const bm_operand *matrix, int64_t index) {
    uint64_t seed = (uint64_t)matrix->id << 32 | (uint64_t)index;
    return (float)(2 * bm_random(&seed) - 1);
}

static bool substitute(void *context, const bm_operand *operand, float *values, bool *given, bm_error *err) {
    const trial *t = context;
    *given = is_noisy(operand);
    bool ok = !*given || bm_load_into(&t->source, operand, values, err);
    for (int64_t i = 0; ok && *given && i < bm_operand_floats(operand); i++)
        values[i] *= 1 + t->noise[kind_of(operand)] * noise_at(operand, i);
    return ok;
}

/* The KL jumps where a router changes its choice. */
static bool hold_choices(void *context, int32_t layer, const bm_step *step, const bm_tape *out, bm_error *err) {
    if (!bm_step_chooses_experts(step) || layer >= MOST_LAYERS)
        return true;
    bm_tape *held = &((trial *)context)->choices[layer];
    return held->space ? bm_tape_assign(out, held, err) : bm_tape_copy(held, out, err);
}

/* Every tape is in memory. */
static bool add_slope(void *context, const bm_gradient *gradient, bm_error *err) {
    trial *t = context;
    const bm_operand *matrix = gradient->matrix;
    if (!matrix || !is_noisy(matrix))
        return true;
    float *values = NULL;
    bool ok = bm_load(&t->source, matrix, &values, err);
    for (int64_t i = 0; ok && i < bm_operand_floats(matrix); i++)
        values[i] *= noise_at(matrix, i);
    for (int64_t token = 0; ok && token < gradient->rows->rows; token++)
        for (int64_t row = 0; row < matrix->rows; row++)
            t->slopes[kind_of(matrix)] +=
                gradient->step->gain * (gradient->shares ? gradient->shares[token] : 1) *
                gradient->rows->data[token * matrix->rows + row] *
                t->source.space->machine->kernels->dot(values + row * matrix->cols,
                                                       gradient->in->data + token * matrix->cols, matrix->cols);
    bm_unload(&t->source, matrix, values);
    return ok;
}

static bool find_slopes(trial *t, bm_pass pass, bm_error *err) {
    bm_backward backward = {.pass = pass};
    bool ok = bm_backward_begin(&backward, t->source.network->stage_count, err) &&
              bm_kl_gradient(&(bm_readout){&t->source, .states = t->teacher.state},
                             &(bm_readout){&t->loader, .states = backward.pass.state}, &backward.gradient, err);
    while (ok && backward.stage)
        ok = bm_backward_run_stage(&backward, err);
    bm_backward_end(&backward);
    return ok;
}

static bool add_kl(trial *t, bm_pass pass, kind nudged, float sign, double *sum, bm_error *err) {
    const int64_t tokens = pass.sequences * pass.length;
    bm_token_score *scores = bm_allocate(2 * tokens, sizeof *scores, err);
    t->noise[nudged] = NOISE + sign * NUDGE;
    bool ok = scores && bm_pass_run(&pass, err) &&
              bm_head_score((bm_readout[]){{&t->source, t->teacher.state, .scores = scores},
                                           {&t->loader, pass.state, .scores = scores + tokens}},
                            2, pass.ids, err);
    for (int64_t i = 0; ok && i < tokens; i++)
        *sum += sign * scores[tokens + i].kl;
    t->noise[nudged] = NOISE;
    bm_pass_end(&pass);
    free(scores);
    return ok;
}

static bool run(const bm_network *network, const bm_machine *machine, bm_pass pass, char **words, bm_error *err) {
    (void)words;
    bm_workspace space = {0};
    trial t = {.teacher = pass, .noise = {NOISE, NOISE, NOISE}};
    t.teacher.loader = &t.source;
    pass.loader = &t.loader;
    pass.hook = (bm_hook){&t, .output = hold_choices, .gradient = add_slope};
    bool ok = bm_workspace_open(&space, machine, BM_GIB, "this", err) &&
              bm_loader_open(&t.source, network, &space, false, err) &&
              bm_loader_open(&t.loader, network, &space, false, err);
    t.loader.substitute = substitute;
    t.loader.context = &t;
    ok = ok && bm_pass_run(&t.teacher, err) && find_slopes(&t, pass, err);
    for (kind k = 0; ok && k < KINDS; k++) {
        double difference = 0;
        ok = add_kl(&t, pass, k, 1, &difference, err) && add_kl(&t, pass, k, -1, &difference, err);
        printf("%g %g\n", t.slopes[k], difference / (2 * NUDGE));
    }
    for (int layer = 0; layer < MOST_LAYERS; layer++)
        bm_tape_close(&t.choices[layer]);
    bm_pass_end(&t.teacher);
    bm_loader_close(&t.loader);
    bm_loader_close(&t.source);
    bm_workspace_close(&space);
    return ok;
}

int main(int argc, char **argv) {
    int64_t length = argc == 4 ? strtol(argv[3], NULL, 10) : 0;
    if (length < 1) {
        fputs("usage: training_tool MODEL IDS LENGTH\n", stderr);
        return 2;
    }
    return run_pass_tool(argv, length, run);
}
