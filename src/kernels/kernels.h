/* Kernels only compute: no allocation, no threads, no state. Each has a portable C definition, and every vector variant
 * gives the same bits (any NaN counting as any other). Pointers need no alignment beyond their type's. This folder
 * needs nothing but libc. */
#pragma once

#include "base/dtype.h"
#include "kernels/formulas.h"

#include <stddef.h>

/* What a code stands for before it is scaled. numbers.h has the levels of all but the integers. */
typedef enum bm_element { BM_INTEGER, BM_E2M1, BM_TABLE, BM_E4M3, BM_ELEMENT_COUNT } bm_element;
enum { BM_TRIAL_ELEMENTS = BM_TABLE + 1 };

/* Groups of weights that lie back to back, and how their values and codes correspond. With T the rounding to
 * `working_type`:
 *
 *   integer   code = clamp(rint(T((w - bias) / scale)) + zero point, bottom, top)  w = (code - zero point) * scale +
 * bias others    code = nearest(T(w / scale)), saturating                             w = number(code) * scale       */
typedef struct bm_coding {
    size_t groups, size;
    const float *scales;      /* [groups], like the next two */
    const float *zero_points; /* whole numbers from 0 to `top`, or NULL for `middle` */
    const float *biases;      /* or NULL */
    float bottom, middle, top;
    bm_dtype working_type; /* BF16, F16 or F32 */
    bool zero_point_first; /* the integer is rint(T(T(…) + zero point - middle)) + middle */
} bm_coding;

/* Weights in BF16, F16 or F32, which are the first of bm_dtype. */
enum { BM_WEIGHT_DTYPES = BM_F32 + 1 };
typedef struct bm_weights {
    const void *data;
    bm_dtype type;
    float peak; /* no magnitude is greater; INFINITY is always right, but slower */
} bm_weights;

/* A panel is one group of each of BM_PANEL_ROWS rows, transposed: [size][BM_PANEL_ROWS]. A vector then holds one
 * column, so sums over a group run in column order on every level. */
enum { BM_PANEL_ROWS = 16, BM_SWEEP_COLUMNS = 128 };

/* Ways to code a panel. Each array of a trial, and of its results, is [count][BM_PANEL_ROWS]. */
typedef struct bm_trials {
    const float *panel;
    const float *weights; /* [size]: how much each column's squared error counts */
    size_t size, count;
    const float *scales, *zero_points, *biases; /* the last two are zeros but for integers */
    float bottom, top;                          /* the range of an integer's codes */
} bm_trials;

/* Weighted sums of each weight's level (its code less the zero point) and residue, (w - bias) / scale - level. */
typedef struct bm_moments {
    float *residue, *level, *residue_squared, *residue_level, *level_squared;
} bm_moments;

/* One token's inputs to the gated delta rule. `q`, `k` and `decay` are [keys], and `v` is [values]. */
typedef struct bm_delta_token {
    const float *q, *k, *v, *decay;
    float beta;
} bm_delta_token;

typedef struct bm_kernels {
    const char *name; /* "scalar", "avx2", "avx512" or "neon" */

    /* To F32. Gives the largest magnitude, which is not finite if any value is not. From F32, `from` may be `to`. */
    float (*widen[BM_KERNEL_DTYPES])(const void *from, float *to, size_t count);

    /* From F32, to nearest even. BF16 and F16 overflow to infinity and E4M3 saturates; E8M0 takes powers of two. */
    void (*narrow[BM_KERNEL_DTYPES])(const float *from, void *to, size_t count);

    /* Narrows and widens again, in place. Gives the largest magnitude that results, as `widen` does. */
    float (*round_to[BM_KERNEL_DTYPES])(float *values, size_t count);

    /* The least and greatest of each group of `size` values, with a zero as +0. Gives the largest magnitude, as `widen`
     * does; the ranges mean nothing if that is NaN. No F32 value may be NaN. */
    float (*ranges[BM_WEIGHT_DTYPES])(const void *values, size_t groups, size_t size, float *lows, float *highs);

    /* No quotient may be NaN. */
    void (*encode[BM_ELEMENT_COUNT])(const bm_coding *coding, bm_weights weights, uint8_t *codes);

    /* Gives the largest magnitude, as `widen` does. */
    float (*decode[BM_ELEMENT_COUNT])(const bm_coding *coding, const uint8_t *codes, float *values);

    /* What decode[BM_E4M3] would give. */
    float (*e4m3_peak)(const bm_coding *coding, const uint8_t *codes);

    /* The weighted sum of squared errors that encoding and decoding would leave. */
    void (*errors[BM_TRIAL_ELEMENTS])(const bm_trials *trials, float *errors);

    /* What it takes to refit each trial by least squares. Divides by multiplying with 1 / scale. */
    void (*moments[BM_TRIAL_ELEMENTS])(const bm_trials *trials, const bm_moments *sums);

    /* The error that each trial leaves as it stands: its `residue_squared` alone, times its scale squared. It is about
     * twice as fast as `errors`, whose last bits it does not give. */
    void (*losses[BM_TRIAL_ELEMENTS])(const bm_trials *trials, float *errors);

    /* Rounds at most BM_SWEEP_COLUMNS columns from last to first, each after adding the later ones' errors: column j
     * takes feedback[j * size + i] of column i's. `errors` weighs what each rounding itself lost. Unless NULL, `levels`
     * gets the first trial's, as a panel. Divides as `moments` does. */
    void (*sweep[BM_TRIAL_ELEMENTS])(const bm_trials *trials, const float *feedback, float *errors, float *levels);

    /* Between one code a byte and a little-endian stream of fields of 1 to 8 bits, padded with zeros to whole bytes. */
    void (*pack)(const uint8_t *codes, size_t count, int bits, uint8_t *stream);
    void (*unpack)(const uint8_t *stream, size_t count, int bits, uint8_t *codes);

    /* Between 4-bit codes, [8][cols], and a word for each column that holds rows 0, 2, 4, 6, 1, 3, 5, 7. */
    void (*pack_eight_rows)(const uint8_t *codes, size_t cols, uint32_t *words);
    void (*unpack_eight_rows)(const uint32_t *words, size_t cols, uint8_t *codes);

    /* 32-bit elements, [rows][cols] to [cols][rows]. Strides count elements. */
    void (*transpose_words)(const void *from, size_t from_stride, void *to, size_t to_stride, size_t rows, size_t cols);

    /* The rest are the loops between a forward pass's products. Unless it is said otherwise, a NaN among the inputs
     * reaches the outputs, and `to` may be one of the inputs. */
    float (*dot)(const float *x, const float *y, int64_t count);

    /* The largest value, or -INFINITY; and the largest magnitude, or 0. Both pass over NaNs. */
    float (*largest)(const float *x, int64_t count);
    float (*peak)(const float *x, int64_t count);

    /* to = factor from;  to += factor from;  to += from². */
    void (*scale)(float *to, const float *from, float factor, int64_t count);
    void (*accumulate)(float *to, const float *from, float factor, int64_t count);
    void (*accumulate_squares)(float *to, const float *from, int64_t count);

    /* to = exp(from - shift), and gives the sum. */
    float (*exponentiate)(float *to, const float *from, float shift, int64_t count);

    /* to = x sigmoid(gate);  to = bm_glu_of(gate, up). */
    void (*gate)(float *to, const float *x, const float *gate, int64_t count);
    void (*apply_glu)(float *to, const float *gate, const float *up, bm_glu glu, int64_t count);

    /* of_gate += of_output bm_glu_gate_slope(gate, up), and likewise `of_up`. */
    void (*glu_backward)(float *of_gate, float *of_up, const float *of_output, const float *gate, const float *up,
                         bm_glu glu, int64_t count);

    /* One token on a state S of [keys][values]:  S = diag(decay) S;  S += beta k (v - Sᵀk)ᵀ;  out = Sᵀq.
     * `spare` gets v - Sᵀk. Nothing may overlap. */
    void (*delta_rule)(float *state, int64_t keys, int64_t values, bm_delta_token token, float *spare, float *out);
} bm_kernels;

/* The definition of every kernel. Vector variants call these for tails, and for shapes that they do not cover. Code
 * that runs once for a tensor, with no machine at hand, may call them too. */
extern const bm_kernels BM_PORTABLE;

/* Fills `kernels` for the named level, or for NULL the best one. False if this CPU or build lacks it. */
bool bm_kernels_select(const char *level, bm_kernels *kernels);

/* Where a row of eight lies in a word of `pack_eight_rows`. */
static inline int bm_interleaved_shift(size_t row) {
    return (int)(row % 2 * 16 + row / 2 * 4);
}
