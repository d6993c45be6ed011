/* Running one step of a pass. For pass.c and the files of the three kinds of step. */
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

int64_t bm_compute_floats(const bm_pass *pass, const bm_step *step, int threads);
int64_t bm_linear_floats(const bm_pass *pass, const bm_step *step, int threads);
int64_t bm_experts_floats(const bm_pass *pass, const bm_step *step, int threads);

/* ---- Shared by the last two ---- */

/* Opens the step's output as its `onto`, or if that is absent and `zeroed`, as zeros. */
bool bm_open_sums(bm_pass *pass, const bm_step *step, const bm_step_tapes *tapes, bool zeroed, bm_error *err);

/* Takes a stream's product, once its matrix is settled. */
typedef bool bm_apply(void *context, const bm_product *product, int stream, const float *values, bm_error *err);

/* Loads the matrix, and for each stream calls the hook and then `apply`. It fills `product`'s matrix and bias. */
bool bm_each_stream(bm_pass *pass, const bm_linear *linear, bm_product *product, bm_apply *apply, void *context,
                    bm_error *err);

/* out = gain (x Wᵀ + bias), or if `adding`, out += that. */
bool bm_multiply_tape(const bm_product *product, int stream, const float *values, float gain, bool adding,
                      const bm_tape *out, bm_error *err);
