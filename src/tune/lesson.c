#include "tune/lesson.h"

#include "base/sizes.h"
#include "engine/backward.h"
#include "engine/kl_gradient.h"

#include <stdlib.h>

static const bm_network *network_of(const bm_lesson *lesson) {
    return lesson->student.loader->network;
}

static bool ends_at_head(const bm_lesson *lesson) {
    return lesson->end == network_of(lesson)->stage_count;
}

static bool run_to(bm_pass *pass, int32_t end, bm_error *err) {
    bool ok = true;
    while (ok && pass->stage < end) {
        const bool counts = pass->loader->network->stages[pass->stage].layer >= 0;
        ok = bm_pass_run_stage(pass, err) && bm_progress_add(pass->loader->space->machine->observer, counts, err);
    }
    return ok;
}

static bool begin(const bm_batch *text, bm_pass *pass, bm_error *err) {
    pass->ids = text->ids;
    pass->sequences = text->windows;
    pass->length = text->length;
    return bm_pass_begin(pass, err);
}

bool bm_lesson_enter(bm_lesson *lesson, bm_student *student, int32_t first, int32_t end, bm_error *err) {
    lesson->first = first;
    lesson->end = end;
    return (lesson->teacher.state->space ||
            (begin(lesson->text, &lesson->teacher, err) && begin(lesson->text, &lesson->student, err) &&
             bm_student_embed(student, &lesson->student, err))) &&
           run_to(&lesson->teacher, end, err) && run_to(&lesson->student, first, err);
}

void bm_lesson_end(bm_lesson *lesson) {
    bm_pass_end(&lesson->teacher);
    bm_pass_end(&lesson->student);
}

/* ---- Under the Fisher matrix ---- */

typedef struct {
    const bm_machine *machine;
    const bm_fisher *fisher;
    double loss;
} weighing;

/* The views are of the original's output, the student's, which becomes the error, and the gradient. */
static bool weigh_errors(void *context, int64_t first, const bm_view *views, bm_error *err) {
    (void)first, (void)err;
    weighing *w = context;
    const bm_kernels *kernels = w->machine->kernels;
    const int64_t width = views[0].cols;
    kernels->accumulate(views[1].data, views[0].data, -1, views[0].rows * width);
    bm_fisher_multiply(w->fisher, w->machine->pool, views[1], views[2]);
    for (int64_t t = 0; t < views[0].rows; t++) {
        float *wanted = bm_view_at(views[0], t, 0), *gradient = bm_view_at(views[2], t, 0);
        kernels->scale(gradient, gradient, 1 / (kernels->dot(wanted, wanted, width) + FLT_MIN), width);
        w->loss += kernels->dot(gradient, bm_view_at(views[1], t, 0), width);
    }
    return true;
}

/* Opens `gradient` with half that of the loss, and spoils `got`. */
static bool weigh(const bm_lesson *lesson, const bm_tape *wanted, const bm_tape *got, bm_tape *gradient, double *loss,
                  bm_error *err) {
    weighing w = {got->space->machine, .fisher = lesson->fisher};
    bool ok = bm_tape_open(gradient, got->space, got->rows, got->width, err) &&
              bm_sweep_run(&(bm_sweep){{wanted, got, gradient}, .writes = 1 << 2}, weigh_errors, &w, err);
    *loss = w.loss / (double)got->rows;
    return ok;
}

/* ---- The loss ---- */

static bool find_kl(const bm_lesson *lesson, const bm_tape *got, double *kl, bm_error *err) {
    const bm_batch *text = lesson->text;
    bm_tape states[2] = {{0}};
    bm_token_score *scores = bm_allocate(2 * text->count, sizeof *scores, err);
    bool ok = scores && bm_tape_gather(&states[0], lesson->teacher.state, text->positions, text->count, err) &&
              bm_tape_gather(&states[1], got, text->positions, text->count, err) &&
              bm_head_score((bm_readout[]){{lesson->teacher.loader, &states[0], .scores = scores},
                                           {lesson->student.loader, &states[1], .scores = scores + text->count}},
                            2, text->targets, err);
    *kl = 0;
    for (int64_t t = 0; ok && t < text->count; t++)
        *kl += scores[text->count + t].kl / (double)text->count;
    bm_tape_close(&states[0]);
    bm_tape_close(&states[1]);
    free(scores);
    return ok;
}

static bm_pass student_without_state(const bm_lesson *lesson) {
    bm_pass pass = lesson->student;
    *pass.state = (bm_tape){0};
    return pass;
}

bool bm_lesson_loss(const bm_lesson *lesson, double *loss, bm_error *err) {
    bm_pass pass = student_without_state(lesson);
    bm_tape gradient = {0};
    bool ok = bm_tape_copy(pass.state, lesson->student.state, err) && run_to(&pass, lesson->end, err) &&
              (ends_at_head(lesson) ? find_kl(lesson, pass.state, loss, err)
                                    : weigh(lesson, lesson->teacher.state, pass.state, &gradient, loss, err));
    bm_tape_close(&gradient);
    bm_pass_end(&pass);
    return ok;
}

/* ---- Its gradient ---- */

typedef struct {
    const bm_batch *text;
    const int32_t *rows; /* each token's place in the text */
} asking;

static int compare_places(const void *a, const void *b) {
    return (*(const int32_t *)a > *(const int32_t *)b) - (*(const int32_t *)a < *(const int32_t *)b);
}

static bool clear_unasked(void *context, int64_t first, const bm_view *views, bm_error *err) {
    (void)err;
    const asking *a = context;
    for (int64_t t = 0; t < views[0].rows; t++)
        if (!bsearch(&a->rows[first + t], a->text->positions, (size_t)a->text->count, sizeof(int32_t), compare_places))
            memset(bm_view_at(views[0], t, 0), 0, (size_t)views[0].cols * sizeof(float));
    return true;
}

static bool open_gradient(const bm_lesson *lesson, const int32_t *rows, bm_backward *backward, bm_error *err) {
    const bm_tape *got = backward->pass.state;
    bm_tape wanted = {0};
    double loss = 0;
    bool ok = bm_tape_gather(&wanted, lesson->teacher.state, rows, got->rows, err) &&
              (ends_at_head(lesson)
                   ? bm_kl_gradient(&(bm_readout){lesson->teacher.loader, .states = &wanted},
                                    &(bm_readout){lesson->student.loader, .states = got}, &backward->gradient, err) &&
                         bm_sweep_run(&(bm_sweep){{&backward->gradient}, .updates = 1}, clear_unasked,
                                      &(asking){lesson->text, rows}, err)
                   : weigh(lesson, &wanted, got, &backward->gradient, &loss, err));
    bm_tape_close(&wanted);
    return ok;
}

bool bm_lesson_backward(const bm_lesson *lesson, const int32_t *windows, int64_t count, bm_error *err) {
    const int64_t length = lesson->text->length, tokens = count * length;
    int32_t *rows = bm_allocate(2 * tokens, sizeof *rows, err);
    if (!rows)
        return false;
    int32_t *ids = rows + tokens;
    for (int64_t t = 0; t < tokens; t++) {
        rows[t] = (int32_t)(windows[t / length] * length + t % length);
        ids[t] = lesson->text->ids[rows[t]];
    }
    bm_backward backward = {.pass = student_without_state(lesson)};
    backward.pass.ids = ids;
    backward.pass.sequences = count;
    bool ok = bm_tape_gather(backward.pass.state, lesson->student.state, rows, tokens, err) &&
              bm_backward_begin(&backward, lesson->end, err) && open_gradient(lesson, rows, &backward, err);
    while (ok && backward.stage > lesson->first)
        ok = bm_backward_run_stage(&backward, err);
    bm_backward_end(&backward);
    free(rows);
    return ok;
}

int64_t bm_lesson_bytes(const bm_network *network, const bm_machine *machine, const bm_pass *sizes, int64_t count) {
    const int64_t tokens = sizes->sequences * sizes->length, loader = bm_loader_bytes(network, machine);
    bm_pass step = *sizes;
    step.sequences = count;
    const int64_t floats = bm_max(bm_kl_gradient_floats(network, count * sizes->length),
                                  bm_sweep_floats(tokens, 3 * network->widest_state, 0));
    const int64_t scoring = bm_head_bytes(network, machine, tokens, 2) + 2 * tokens * (int64_t)sizeof(bm_token_score);
    return loader + bm_max(bm_max(bm_pass_bytes(network, machine, sizes), bm_backward_bytes(network, machine, &step)),
                           loader + bm_max(floats * (int64_t)sizeof(float), scoring));
}
