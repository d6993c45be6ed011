/* The element types of stored tensors. All are little-endian, as is every machine that bitmill builds for. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef enum bm_dtype {
    BM_BF16,
    BM_F16,
    BM_F32,
    BM_F8_E4M3,
    BM_F8_E8M0, /* kernels widen and narrow the types up to here */
    BM_F8_E5M2,
    BM_F64,
    BM_F4,
    BM_F6_E2M3,
    BM_F6_E3M2,
    BM_C64,
    BM_BOOL,
    BM_U8,
    BM_I8,
    BM_U16,
    BM_I16,
    BM_U32,
    BM_I32,
    BM_U64,
    BM_I64,
    BM_F8_E4M3FNUZ,
    BM_F8_E5M2FNUZ,
    BM_DTYPE_COUNT
} bm_dtype;

enum { BM_KERNEL_DTYPES = BM_F8_E8M0 + 1 };

const char *bm_dtype_name(bm_dtype dtype);      /* as in safetensors: "BF16" */
const char *bm_dtype_long_name(bm_dtype dtype); /* as in PyTorch and MLX: "bfloat16" */
int bm_dtype_bits(bm_dtype dtype);

/* Takes either spelling. */
bool bm_dtype_from_name(const char *name, bm_dtype *dtype);

/* The types in which a tensor is its own values, with no scales. */
static inline bool bm_dtype_is_plain_float(bm_dtype dtype) {
    return dtype == BM_BF16 || dtype == BM_F16 || dtype == BM_F32;
}

/* The floats of a byte or less, which mean nothing without their scales. */
static inline bool bm_dtype_is_narrow_float(bm_dtype dtype) {
    return bm_dtype_bits(dtype) <= 8 && *bm_dtype_name(dtype) == 'F';
}

/* For types of whole bytes. */
static inline int64_t bm_dtype_bytes(bm_dtype dtype) {
    return bm_dtype_bits(dtype) / 8;
}
