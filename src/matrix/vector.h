/* The loops between a forward pass's products. Sums run in a fixed order, so every CPU gives the same bits. A NaN among
 * the inputs reaches the outputs. */
#pragma once

#include <stdint.h>

float bm_dot(const float *x, const float *y, int64_t count);

/* -INFINITY for none. NaNs are passed over. */
float bm_largest(const float *x, int64_t count);

/* The largest magnitude, or 0. NaNs are passed over. */
float bm_peak(const float *x, int64_t count);

/* to = factor from. The two may be the same. */
void bm_scale(float *to, const float *from, float factor, int64_t count);

/* to += factor from. */
void bm_accumulate(float *to, const float *from, float factor, int64_t count);

/* to += from². */
void bm_accumulate_squares(float *to, const float *from, int64_t count);

/* to = exp(from - shift), and gives the sum. The two may be the same. */
float bm_exponentiate(float *to, const float *from, float shift, int64_t count);

/* Replaces x by its softmax. `sink` is one more logit, which takes its share and is dropped; -INFINITY for none. */
void bm_softmax(float *x, int64_t count, float sink);

/* to = x sigmoid(gate). `to` may be either input. */
void bm_gate(float *to, const float *x, const float *gate, int64_t count);

/* SwiGLU and its variants: g sigmoid(sharpness g) (u + shift), where g = min(gate, limit) and u is `up` within ±limit.
 */
typedef struct bm_glu {
    float limit, sharpness, shift;
} bm_glu;

void bm_apply_glu(float *to, const float *gate, const float *up, bm_glu glu, int64_t count);

/* Writes the places of the `wanted` largest values, best first and the earlier of equals first. Places are floats, as
 * all activations are. `wanted` is at most `count`. */
void bm_choose_largest(const float *x, int64_t count, int64_t wanted, float *places);

/* One token of the gated delta rule on a state S of [keys][values]:
 *     S = diag(decay) S;   S += beta k (v - Sᵀk)ᵀ;   out = Sᵀq.
 * `spare` holds `values` floats. */
typedef struct bm_delta_token {
    const float *q, *k, *v, *decay;
    float beta;
} bm_delta_token;

void bm_delta_rule(float *state, int64_t keys, int64_t values, bm_delta_token token, float *spare, float *out);
