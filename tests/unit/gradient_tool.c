/* Runs a model backward, for tests.
 *
 *     gradient_tool MODEL IDS LENGTH whole|spilled GRADIENT LABELS
 *     gradient_tool MODEL IDS LENGTH differences
 *
 * IDS is as for logits_tool. GRADIENT gets F32 [tokens][hidden], with respect to the embedded tokens, and LABELS the
 * I32 labels that were drawn. `differences` holds every step's backward against finite differences on its real inputs,
 * and prints "name: error" for each input. It first prints "name: none" for every operation that should have a
 * backward. */
#include "pass_tool.h"

#include "base/sizes.h"
#include "engine/backward.h"
#include "engine/head_gradient.h"
#include "engine/random.h"
#include "engine/step.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define NUDGE 2e-3 /* of an input's root mean square */

static bool write_gradient(bm_pass pass, char **paths, bm_error *err) {
    const bm_network *network = pass.loader->network;
    const int64_t tokens = pass.sequences * pass.length, floats = tokens * network->hidden;
    int32_t *labels = bm_allocate(2 * tokens, sizeof *labels, err);
    float *values = labels ? bm_allocate(floats, sizeof *values, err) : NULL;
    bm_batch text = {.positions = labels + tokens, .count = tokens - 1};
    for (int32_t i = 0; values && i < text.count; i++)
        text.positions[i] = i;
    bm_backward backward = {.pass = pass};
    backward.pass.filler_rows = 40;
    bool ok = values && bm_backward_begin(&backward, network->stage_count, err) &&
              bm_head_gradient(pass.loader, backward.pass.state, &text, 0, labels, &backward.gradient, err);
    while (ok && backward.stage)
        ok = bm_backward_run_stage(&backward, err);
    ok = ok && bm_tape_read(&backward.gradient, 0, tokens, values, err) &&
         bm_replace_file(paths[0], values, (size_t)floats * sizeof *values, err) &&
         bm_replace_file(paths[1], labels, (size_t)tokens * sizeof *labels, err);
    bm_backward_end(&backward);
    free(labels);
    free(values);
    return ok;
}

/* ---- Finite differences. Every tape is in memory. ---- */

static int64_t size_of(const bm_tape *tape) {
    return tape->rows * tape->width;
}

static double dot(const bm_tape *a, const bm_tape *b) {
    double sum = 0;
    for (int64_t i = 0; i < size_of(a); i++)
        sum += (double)a->data[i] * b->data[i];
    return sum;
}

/* The same numbers for each shape. */
static bool open_noise(bm_tape *noise, const bm_tape *like, uint64_t seed, bm_error *err) {
    bool ok = bm_tape_open(noise, like->space, like->rows, like->width, err);
    for (int64_t i = 0; ok && i < size_of(noise); i++)
        noise->data[i] = (float)(2 * bm_random(&seed) - 1);
    return ok;
}

/* The step's output times `weights`, once `input` has moved by `distance` times `direction`. */
static bool loss_at(bm_pass *pass, const bm_step *step, bm_tape *values, bm_tape *input, const bm_tape *direction,
                    double distance, const bm_tape *weights, double *loss, bm_error *err) {
    bm_step copy = *step;
    bm_tape in = bm_tape_move(input), out = bm_tape_move(&values[step->out.id]);
    bool ok = bm_tape_copy(input, &in, err);
    for (int64_t i = 0; ok && i < size_of(input); i++)
        input->data[i] += (float)distance * direction->data[i];
    ok = ok && bm_run_steps(pass, &(bm_stage){.steps = {.items = &copy}}, 1, values, err);
    *loss = ok ? dot(&values[step->out.id], weights) : 0;
    bm_tape_close(input);
    bm_tape_close(&values[step->out.id]);
    *input = in;
    values[step->out.id] = out;
    return ok;
}

/* The slope along a random direction, off by how many times its usual size. `gradient` began as ones. */
static bool compare_slopes(bm_pass *pass, const bm_step *step, bm_tape *values, bm_tape *input, bm_tape *gradient,
                           const bm_tape *weights, bm_error *err) {
    const double distance = NUDGE * sqrt(dot(input, input) / (double)size_of(input) + 1e-12);
    double above = 0, below = 0;
    bm_tape direction = {0};
    for (int64_t i = 0; i < size_of(gradient); i++)
        gradient->data[i] -= 1;
    bool ok = open_noise(&direction, input, 1, err) &&
              loss_at(pass, step, values, input, &direction, distance, weights, &above, err) &&
              loss_at(pass, step, values, input, &direction, -distance, weights, &below, err);
    if (ok)
        printf("%s: %g\n",
               step->op        ? step->op->name
               : step->experts ? "experts"
                               : "linear",
               fabs((above - below) / (2 * distance) - dot(gradient, &direction)) / sqrt(dot(gradient, gradient) / 3));
    bm_tape_close(&direction);
    return ok;
}

static bool is_smooth(const bm_step *step, unsigned input) {
    for (unsigned i = 0; i < input; i++)
        if (step->in[i].id == step->in[input].id)
            return false;
    return step->in[input].id && (step->op ? !(step->op->discrete_inputs >> input & 1) : input != BM_IN_CHOICES);
}

/* Gradients start as ones, so that a backward that overwrites them shows. */
static bool try_step(bm_pass *pass, const bm_step *step, bm_tape *values, bm_tape *gradients, bm_error *err) {
    bm_tape weights = {0};
    bool ok =
        open_noise(&weights, &values[step->out.id], 0, err) && bm_tape_copy(&gradients[step->out.id], &weights, err);
    for (unsigned i = 0; ok && i < BM_STEP_INPUTS; i++) {
        bm_tape *gradient = &gradients[step->in[i].id];
        ok = !is_smooth(step, i) || bm_open_gradient(pass, step->in[i], gradient, err);
        for (int64_t at = 0; ok && at < size_of(gradient); at++)
            gradient->data[at] = 1;
    }
    ok = ok && bm_run_step_backward(pass, step, values, gradients, err);
    for (unsigned i = 0; ok && i < BM_STEP_INPUTS; i++)
        ok = !is_smooth(step, i) ||
             compare_slopes(pass, step, values, &values[step->in[i].id], &gradients[step->in[i].id], &weights, err);
    for (int32_t id = 0; id <= step->out.id; id++)
        bm_tape_close(&gradients[id]);
    bm_tape_close(&weights);
    return ok;
}

static bool try_stage(bm_pass *pass, const bm_stage *stage, bm_error *err) {
    const int64_t count = BM_STAGE_INPUT + (int64_t)stage->steps.count + 1;
    bm_tape *values = bm_allocate_zeroed(2 * count, sizeof *values, err);
    if (!values)
        return false;
    values[BM_STAGE_INPUT] = bm_tape_move(pass->state);
    bool ok = bm_run_steps(pass, stage, stage->steps.count, values, err);
    for (const bm_step *step = stage->steps.items; ok && step < stage->steps.items + stage->steps.count; step++)
        ok = (step->op && !step->op->backward) || try_step(pass, step, values, values + count, err);
    *pass->state = bm_tape_move(&values[count - 1]);
    for (int64_t i = 0; i < count; i++)
        bm_tape_close(&values[i]);
    free(values);
    return ok;
}

static bool print_differences(bm_pass pass, bm_error *err) {
    const bm_network *network = pass.loader->network;
    for (const bm_op *const *op = BM_OPS; *op; op++)
        if ((*op)->output == BM_NUMBERS)
            printf("%s: none\n", (*op)->name);
    pass.retains = true;
    bool ok = bm_pass_begin(&pass, err);
    for (int32_t i = 0; ok && i < network->stage_count; i++)
        ok = try_stage(&pass, &network->stages[i], err);
    bm_pass_end(&pass);
    return ok;
}

static bool run(const bm_network *network, const bm_machine *machine, bm_pass pass, char **words, bm_error *err) {
    bm_workspace space = {0};
    bm_loader loader = {0};
    pass.loader = &loader;
    bool ok = bm_workspace_open(&space, machine, bm_backward_bytes(network, machine, &pass), "this", err) &&
              bm_loader_open(&loader, network, &space, false, err);
    if (bm_equal(words[0], "spilled"))
        space.spare = 0;
    ok = ok && (words[1] ? write_gradient(pass, words + 1, err) : print_differences(pass, err));
    bm_loader_close(&loader);
    bm_workspace_close(&space);
    return ok;
}

int main(int argc, char **argv) {
    int64_t length = argc == 5 || argc == 7 ? strtol(argv[3], NULL, 10) : 0;
    if (length < 1) {
        fputs("usage: gradient_tool MODEL IDS LENGTH (whole|spilled GRADIENT LABELS | differences)\n", stderr);
        return 2;
    }
    return run_pass_tool(argv, length, run);
}
