/* A scheme says which values a weight can take, whatever the format and however they are chosen. */
#pragma once

#include "base/blocks.h"
#include "base/error.h"
#include "scheme/kind.h"

/* What a runtime does to the module's inputs. Their number type follows the weights'. */
typedef enum bm_activations {
    BM_ACTIVATIONS_FLOAT,
    BM_ACTIVATIONS_DYNAMIC, /* quantized with scales found at run time */
    BM_ACTIVATIONS_STATIC   /* quantized under a stored input scale */
} bm_activations;

enum { BM_LARGEST_GROUP = 1 << 20 };

/* Zero-initialised, it is `keep`. */
typedef struct bm_scheme {
    bm_kind kind;
    int32_t bits;
    int32_t group;      /* columns that share a scale; 0 for a whole row */
    int32_t block_rows; /* rows that share it: usually 1; 0 for all, which with group 0 is one scale a tensor */
    bm_activations activations;
    bm_dtype dtype;  /* BM_PLAIN only */
    bool f32_scales; /* ":f32" */
    bool decoded;    /* ":decoded": rounded by this scheme, then stored as plain BF16 */

    /* Two levels of scales, as in GGUF's K types. The columns of a super-group share an F16 super-scale d, and where
     * groups have biases, a super-offset m. A group stores only integers of `scale_bits` bits:
     *
     *   without biases   scale = d * a, with a signed
     *   with biases      scale = d * a and bias = -m * b, with a and b unsigned */
    int32_t super_group; /* 0 for one level; it divides the row */
    int32_t scale_bits;
    bool in_blocks; /* it goes by the name of a GGUF type, which no other format stores: "q4_0", not "int4-g32" */
} bm_scheme;

typedef struct bm_scheme_text {
    char text[64];
} bm_scheme_text;

/* The names are those of docs/formats.md. bm_scheme_show gives a name that parses back to the same scheme. */
bool bm_scheme_parse(const char *text, bm_scheme *scheme, bm_error *err);
bm_scheme_text bm_scheme_show(bm_scheme scheme);

/* The GGUF type that holds the scheme's values, or NULL. */
const bm_block_type *bm_block_type_of(bm_scheme scheme);

/* The reverse; `keep` for a type that bitmill cannot decode. */
bm_scheme bm_block_scheme(const bm_block_type *type);

/* The closest scheme to a GGUF type that other formats know: its bits, with one level of scales. Any other stays. */
bm_scheme bm_scheme_without_blocks(bm_scheme scheme);

bm_scheme bm_scheme_plain(bm_dtype dtype);

/* BM_INT, BM_UINT or BM_AFFINE. */
bm_scheme bm_scheme_integer(bm_kind kind, int bits, int group);

/* For names in the source code, which cannot be wrong. */
bm_scheme bm_scheme_named(const char *name);

bool bm_scheme_equal(bm_scheme a, bm_scheme b);

/* Whether weights take the same values under both: activations and the way of storing aside. */
bool bm_scheme_same_values(bm_scheme a, bm_scheme b);

/* Whether a config would say the same of both: the values and the activations. */
static inline bool bm_scheme_declared_alike(bm_scheme a, bm_scheme b) {
    return bm_scheme_same_values(a, b) && a.activations == b.activations;
}

BM_INLINE bm_element bm_scheme_element(bm_scheme scheme) {
    return bm_traits_of(scheme.kind)->element;
}

static inline bool bm_scheme_is_quantized(bm_scheme scheme) {
    return scheme.kind > BM_PLAIN;
}

BM_INLINE bool bm_scheme_is_integer(bm_scheme scheme) {
    return bm_scheme_element(scheme) == BM_INTEGER;
}

BM_INLINE bool bm_scheme_has_biases(bm_scheme scheme) {
    return bm_traits_of(scheme.kind)->offset == BM_BIAS;
}

BM_INLINE bool bm_scheme_has_zero_points(bm_scheme scheme) {
    return bm_traits_of(scheme.kind)->offset == BM_ZERO_POINT;
}

/* Whether each group has a zero point or a bias of its own. */
BM_INLINE bool bm_scheme_has_offsets(bm_scheme scheme) {
    return bm_traits_of(scheme.kind)->offset != BM_NO_OFFSET;
}

/* Whether the codes are integers whose zero point is always the midpoint, 2^(bits-1). */
BM_INLINE bool bm_scheme_is_symmetric(bm_scheme scheme) {
    return bm_scheme_is_integer(scheme) && !bm_scheme_has_offsets(scheme);
}

/* The code that stands for zero in a symmetric scheme; 0 in any other. */
BM_INLINE float bm_scheme_middle(bm_scheme scheme) {
    return bm_scheme_is_symmetric(scheme) ? (float)(1 << (scheme.bits - 1)) : 0;
}

/* The highest code. */
BM_INLINE float bm_scheme_top(bm_scheme scheme) {
    return (float)((1 << scheme.bits) - 1);
}

/* Whether each scale is one byte, E4M3 or E8M0, as in the microscaling kinds. */
BM_INLINE bool bm_scheme_has_byte_scales(bm_scheme scheme) {
    return bm_traits_of(scheme.kind)->scale_type != BM_F32;
}

/* Whether its vendor has no plain rule, but searches for scales even with no data. Then `nearest` does too. */
static inline bool bm_scheme_is_always_searched(bm_scheme scheme) {
    return scheme.super_group || bm_scheme_element(scheme) == BM_TABLE;
}

/* Whether the module is stored as codes and scales. */
static inline bool bm_scheme_is_packed(bm_scheme scheme) {
    return bm_scheme_is_quantized(scheme) && !scheme.decoded;
}

/* Scales in one row of `cols` weights. The last group may be short. */
static inline int64_t bm_scheme_groups(bm_scheme scheme, int64_t cols) {
    return scheme.group ? (cols + scheme.group - 1) / scheme.group : 1;
}

/* Super-scales in such a row. */
BM_INLINE int64_t bm_scheme_supers(bm_scheme scheme, int64_t cols) {
    return scheme.super_group ? cols / scheme.super_group : 0;
}

/* Roughly the stored bits per weight, for ranking schemes; `keep` ranks above all. */
double bm_scheme_width(bm_scheme scheme);
