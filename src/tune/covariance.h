/* What tuned rounding needs to know of a matrix's inputs in a pass with two streams under one routing: the original's
 * inputs X, and the quantized model's X̃. All are sums over tokens, each token scaled by its weight.
 * The matrices here, `values` and `drift` too, are in the memory of the workspace's device. */
#pragma once

#include "engine/pass.h"

typedef struct bm_covariance {
    int64_t cols, tokens;
    double weight;  /* the sum of the tokens' squared weights */
    float *hessian; /* [cols][cols]: X̃ᵀ X̃, whole */
    float *cross;   /* [cols][cols]: (X - X̃)ᵀ X̃. NULL if a drift was taken instead */
} bm_covariance;

/* Of the first `tokens` rows of two streams' tapes. `weights` may be NULL, for all alike. bm_covariance_free follows.
 */
bool bm_covariance_of_inputs(bm_covariance *covariance, const bm_tape *in, int64_t tokens, const float *weights,
                             bm_error *err);

/* Of a product that adds to a running sum, when stream 0 has run. `drift`, [rows][cols], gets Eᵀ X̃, where E is all that
 * stream 1's sum would still lack after adding the product with `values`. A row's own terms are multiplied by its entry
 * in `weights`, and the gap between the sums by that in `emphases`; each may be NULL, for ones. Unless `shift`, the
 * host's [rows][rows], is NULL, stream 0's sum is taken to be larger by its product with that. */
bool bm_covariance_of_sums(bm_covariance *covariance, const bm_product *product, const float *weights,
                           const float *emphases, const float *shift, const float *values, float *drift, bm_error *err);

/* Adds `other`, scaled to count as this many tokens of its own average weight. */
bool bm_covariance_borrow(bm_covariance *covariance, const bm_device *device, const bm_covariance *other, double tokens,
                          bm_error *err);

/* The same with only a diagonal: the mean squares of all rows of `in`, filler rows included. */
bool bm_covariance_borrow_squares(bm_covariance *covariance, const bm_tape *in, double tokens, bm_error *err);

/* What dampings are multiplied by, for a covariance of this side: the fewer tokens, the less they are trusted. */
static inline float bm_doubt(int64_t side, int64_t tokens) {
    return 1 + (float)side / (float)(tokens > side / 4 ? tokens : side / 4 + 1);
}

void bm_covariance_free(bm_covariance *covariance, bm_workspace *space);

/* The reserve that taking covariance of a matrix needs, beyond the result. */
int64_t bm_covariance_work_floats(int64_t tokens, int64_t rows, int64_t cols);
