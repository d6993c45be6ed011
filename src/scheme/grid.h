/* A grid is a scheme as one format stores it: what the scales may be, and the plain rule of the format's vendor.
 * `nearest` runs that rule to the bit. Every other rounding heeds only the limits. */
#pragma once

#include "base/inline.h"
#include "kernels/kernels.h"
#include "scheme/scheme.h"

/* Each serves the kinds that its comment lists. docs/reference/rounding.md gives the arithmetic. */
typedef enum bm_plain_rule {
    BM_RULE_MLX,                /* affine, nvfp4, mxfp4, mxfp8 */
    BM_RULE_AUTOROUND,          /* int, uint; in F32 */
    BM_RULE_COMPRESSED_TENSORS, /* int, uint, fp8, nvfp4, mxfp4, mxfp8; in the input type */
    BM_RULE_MODELOPT,           /* fp8, nvfp4, mxfp8 */
    BM_RULE_GGML,               /* GGUF's types; its scales, but the nearest codes under them as they are stored */
    BM_RULE_COUNT
} bm_plain_rule;

typedef enum bm_tensor_scale {
    BM_NO_TENSOR_SCALE,
    BM_TENSOR_SCALE_MULTIPLIES,
    BM_TENSOR_SCALE_DIVIDES
} bm_tensor_scale;

typedef struct bm_grid {
    bm_scheme scheme;
    bm_plain_rule rule;
    bm_dtype input_type; /* the vendor holds weights in this type, so `nearest` is given values that it holds exactly */
    bm_dtype scale_type; /* of scales and affine biases: BF16, F16, F32, F8_E4M3 or F8_E8M0; with two levels, of the
                            super-scales */
    bm_tensor_scale tensor_scale; /* of NVFP4; a stored input scale goes the same way */
    int32_t least_zero_point;     /* 1 where the format stores the zero point less one */
    bool signed_scales;           /* whether the format's runtimes take negative scales */
    int32_t least_code;           /* 1 where kernels negate a code, and so the lowest has to stay unused */
} bm_grid;

/* Whether rounding needs the largest magnitude of the whole matrix before it starts. */
static inline bool bm_grid_needs_peak(const bm_grid *grid) {
    return grid->tensor_scale != BM_NO_TENSOR_SCALE ||
           (bm_scheme_is_quantized(grid->scheme) && grid->scheme.block_rows == 0);
}

/* Of every group of a row but the last, which may be shorter. */
BM_INLINE int64_t bm_grid_group_size(const bm_grid *grid, int64_t cols) {
    return grid->scheme.group && grid->scheme.group < cols ? grid->scheme.group : cols;
}

BM_INLINE bm_element bm_grid_element(const bm_grid *grid) {
    return bm_scheme_element(grid->scheme);
}

/* The tensor scale to store for weights whose largest magnitude is `peak`; 1 where the grid has none. */
float bm_grid_tensor_scale(const bm_grid *grid, float peak);

/* What multiplies a group's codes: its scale under the tensor scale. */
BM_INLINE float bm_grid_step(const bm_grid *grid, float scale, float tensor_scale) {
    return grid->tensor_scale == BM_TENSOR_SCALE_DIVIDES ? scale / tensor_scale : scale * tensor_scale;
}

/* The input scale to store for inputs whose largest magnitude is `input_peak`. */
float bm_grid_input_scale(const bm_grid *grid, float input_peak);
