#include "base/dtype.h"

#include "base/text.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "stored tensors are used in place");

static const struct {
    const char *name, *long_name;
    int bits;
} DTYPES[BM_DTYPE_COUNT] = {
    [BM_BF16] = {"BF16", "bfloat16", 16},
    [BM_F16] = {"F16", "float16", 16},
    [BM_F32] = {"F32", "float32", 32},
    [BM_F8_E4M3] = {"F8_E4M3", "float8_e4m3fn", 8},
    [BM_F8_E8M0] = {"F8_E8M0", "float8_e8m0fnu", 8},
    [BM_F8_E5M2] = {"F8_E5M2", "float8_e5m2", 8},
    [BM_F64] = {"F64", "float64", 64},
    [BM_F4] = {"F4", "float4_e2m1", 4},
    [BM_F6_E2M3] = {"F6_E2M3", "float6_e2m3", 6},
    [BM_F6_E3M2] = {"F6_E3M2", "float6_e3m2", 6},
    [BM_C64] = {"C64", "complex64", 64},
    [BM_BOOL] = {"BOOL", "bool", 8},
    [BM_U8] = {"U8", "uint8", 8},
    [BM_I8] = {"I8", "int8", 8},
    [BM_U16] = {"U16", "uint16", 16},
    [BM_I16] = {"I16", "int16", 16},
    [BM_U32] = {"U32", "uint32", 32},
    [BM_I32] = {"I32", "int32", 32},
    [BM_U64] = {"U64", "uint64", 64},
    [BM_I64] = {"I64", "int64", 64},
    [BM_F8_E4M3FNUZ] = {"F8_E4M3FNUZ", "float8_e4m3fnuz", 8},
    [BM_F8_E5M2FNUZ] = {"F8_E5M2FNUZ", "float8_e5m2fnuz", 8},
};

const char *bm_dtype_name(bm_dtype dtype) {
    return DTYPES[dtype].name;
}

const char *bm_dtype_long_name(bm_dtype dtype) {
    return DTYPES[dtype].long_name;
}

int bm_dtype_bits(bm_dtype dtype) {
    return DTYPES[dtype].bits;
}

bool bm_dtype_from_name(const char *name, bm_dtype *dtype) {
    for (int i = 0; i < BM_DTYPE_COUNT; i++) {
        if (bm_equal(name, DTYPES[i].name) || bm_equal(name, DTYPES[i].long_name)) {
            *dtype = (bm_dtype)i;
            return true;
        }
    }
    return false;
}
