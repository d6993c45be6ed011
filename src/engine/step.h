/* Running one step of a pass. For pass.c, backward.c and the files of each kind of step. */
#pragma once

#include "engine/pass.h"

/* A step's tapes, each an array with one for each stream. Absent inputs have closed tapes. */
typedef struct bm_step_tapes {
    bm_tape *in[BM_STEP_INPUTS];
    bm_tape *out;     /* closed, for the step to open */
    bool same_inputs; /* the last matrix had the same `x` */
} bm_step_tapes;

/* What each kind of step does, and the reserve that it takes to do it. */
bool bm_run_compute(bm_pass *pass, const bm_step *step, const bm_step_tapes *tapes, bm_error *err);
bool bm_run_linear(bm_pass *pass, const bm_step *step, const bm_step_tapes *tapes, bm_error *err);
bool bm_run_experts(bm_pass *pass, const bm_step *step, const bm_step_tapes *tapes, bm_error *err);
bool bm_run_look_up(bm_pass *pass, const bm_step *step, const bm_step_tapes *tapes, bm_error *err);

int64_t bm_compute_floats(const bm_pass *pass, const bm_step *step, int threads);
int64_t bm_linear_floats(const bm_pass *pass, const bm_step *step, int threads);
int64_t bm_experts_floats(const bm_pass *pass, const bm_step *step, int threads);
int64_t bm_look_up_floats(const bm_pass *pass, const bm_step *step, int threads);

/* Runs the stage's first `count` steps. `values` is [value's id][stream], and holds the stage's input. */
bool bm_run_steps(bm_pass *pass, const bm_stage *stage, size_t count, bm_tape *values, bm_error *err);

/* ---- Backward, with one stream. Each adds to the gradients of its inputs, but for `onto`. ---- */

/* `of` is laid out as `tapes` is, and holds the loss's gradients. A closed one is zero, and that of the output is open.
 * Only operations read the step's own output. */
typedef bool bm_step_backward(bm_pass *pass, const bm_step *step, const bm_step_tapes *tapes, const bm_step_tapes *of,
                              bm_error *err);
bm_step_backward bm_compute_backward, bm_linear_backward, bm_experts_backward;

int64_t bm_compute_backward_floats(const bm_pass *pass, const bm_step *step, int threads);
int64_t bm_experts_backward_floats(const bm_pass *pass, const bm_step *step, int threads);

/* Any kind of step, `onto` included. Both arrays are by value's id. It may take the output's gradient over. */
bool bm_run_step_backward(bm_pass *pass, const bm_step *step, bm_tape *values, bm_tape *gradients, bm_error *err);

/* Opens the gradient of `value` as zeros, if it is closed. */
static inline bool bm_open_gradient(const bm_pass *pass, bm_value value, bm_tape *gradient, bm_error *err) {
    return gradient->space ||
           bm_tape_open_zeroed(gradient, pass->loader->space, pass->sequences * pass->length, value.width, err);
}

/* ---- Shared by linear and expert steps ---- */

/* Opens the step's output as its `onto`, or if that is absent and `zeroed`, as zeros. */
bool bm_open_sums(bm_pass *pass, const bm_step *step, const bm_step_tapes *tapes, bool zeroed, bm_error *err);

/* Takes a stream's product, once its matrix is settled. */
typedef bool bm_apply(void *context, const bm_product *product, int stream, const float *values, bm_error *err);

/* Loads the matrix, and for each stream calls the hook and then `apply`. It fills `product`'s matrix and bias. */
bool bm_each_stream(bm_pass *pass, const bm_linear *linear, bm_product *product, bm_apply *apply, void *context,
                    bm_error *err);

/* out = gain (in Wᵀ + bias), or if `adding`, out += that. */
bool bm_multiply_tape(const bm_product *product, const bm_tape *in, const float *values, float gain, bool adding,
                      const bm_tape *out, bm_error *err);

/* of_x = gain of_y W, or if `adding`, of_x += that. It loads the matrix. */
bool bm_multiply_backward(bm_loader *loader, const bm_operand *matrix, float gain, const bm_tape *of_y, bool adding,
                          const bm_tape *of_x, bm_error *err);

static inline bool bm_show_gradient(const bm_pass *pass, bm_gradient gradient, bm_error *err) {
    return !pass->hook.gradient || pass->hook.gradient(pass->hook.context, &gradient, err);
}
