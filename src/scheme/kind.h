/* The kinds of scheme, and a table of what each is made of. Code that works on tiles asks the table, so that a new kind
 * is one more row here, its plain rule in rounding/rules.c, and its candidates in rounding/proposals.c. */
#pragma once

#include "kernels/kernels.h"
#include "kernels/numbers.h"

typedef enum bm_kind {
    BM_KEEP,      /* as in the source; a wish, never an encoding */
    BM_PLAIN,     /* no scales: each element is its value */
    BM_INT,       /* (code - 2^(bits-1)) * scale */
    BM_UINT,      /* (code - zero point) * scale */
    BM_AFFINE,    /* code * scale + bias */
    BM_FP8,       /* E4M3 * scale */
    BM_NVFP4,     /* E2M1 * E4M3 scale, and usually a tensor scale */
    BM_MXFP4,     /* E2M1 * power of two */
    BM_MXFP8,     /* E4M3 * power of two */
    BM_NONLINEAR, /* table[code] * scale: GGUF's IQ4 */
    BM_KIND_COUNT
} bm_kind;

/* What a group stores beside its scale. */
typedef enum bm_offset_kind {
    BM_NO_OFFSET,
    BM_ZERO_POINT, /* a whole number, taken off the code before scaling */
    BM_BIAS        /* a float of the scale's type, added after scaling */
} bm_offset_kind;

typedef struct bm_kind_traits {
    bm_element element; /* what a code stands for; BM_ELEMENT_COUNT where there are no codes */
    bm_offset_kind offset;
    bm_dtype scale_type; /* the one that the kind demands, or BM_F32 for whichever float the format stores */
    int32_t group_bits;  /* what a group's scale and offset usually take */
    float largest;       /* the element's largest magnitude; 0 for integers, where the width sets it */
    float least_gap;     /* between two of its levels */
} bm_kind_traits;

/* The table lies inside the function, in the enum's order, because a GPU's kernels read it too. */
BM_INLINE const bm_kind_traits *bm_traits_of(bm_kind kind) {
    static const bm_kind_traits KINDS[BM_KIND_COUNT] = {
        {BM_ELEMENT_COUNT, BM_NO_OFFSET, BM_F32, 0, 0, 0},            /* BM_KEEP */
        {BM_ELEMENT_COUNT, BM_NO_OFFSET, BM_F32, 0, 0, 0},            /* BM_PLAIN */
        {BM_INTEGER, BM_NO_OFFSET, BM_F32, 16, 0, 1},                 /* BM_INT */
        {BM_INTEGER, BM_ZERO_POINT, BM_F32, 20, 0, 1},                /* BM_UINT */
        {BM_INTEGER, BM_BIAS, BM_F32, 32, 0, 1},                      /* BM_AFFINE */
        {BM_E4M3, BM_NO_OFFSET, BM_F32, 32, BM_E4M3_MAX, 0x1p-9f},    /* BM_FP8 */
        {BM_E2M1, BM_NO_OFFSET, BM_F8_E4M3, 8, BM_E2M1_MAX, 0.5f},    /* BM_NVFP4 */
        {BM_E2M1, BM_NO_OFFSET, BM_F8_E8M0, 8, BM_E2M1_MAX, 0.5f},    /* BM_MXFP4 */
        {BM_E4M3, BM_NO_OFFSET, BM_F8_E8M0, 8, BM_E4M3_MAX, 0x1p-9f}, /* BM_MXFP8 */
        {BM_TABLE, BM_NO_OFFSET, BM_F32, 16, -BM_TABLE_LEAST, 11},    /* BM_NONLINEAR */
    };
    return &KINDS[kind];
}
