/* A scheme says which values a weight can take, whatever the format and however they are chosen. */
#pragma once

#include "base/dtype.h"
#include "base/error.h"
#include "base/inline.h"

typedef enum bm_kind {
    BM_KEEP,   /* as in the source; a wish, never an encoding */
    BM_PLAIN,  /* no scales: each element is its value */
    BM_INT,    /* (code - 2^(bits-1)) * scale */
    BM_UINT,   /* (code - zero point) * scale */
    BM_AFFINE, /* code * scale + bias */
    BM_FP8,    /* E4M3 * scale */
    BM_NVFP4,  /* E2M1 * E4M3 scale, and usually a tensor scale */
    BM_MXFP4,  /* E2M1 * power of two */
    BM_MXFP8,  /* E4M3 * power of two */
    BM_KIND_COUNT
} bm_kind;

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
} bm_scheme;

typedef struct bm_scheme_text {
    char text[64];
} bm_scheme_text;

/* The names are those of docs/formats.md. bm_scheme_show gives a name that parses back to the same scheme. */
bool bm_scheme_parse(const char *text, bm_scheme *scheme, bm_error *err);
bm_scheme_text bm_scheme_show(bm_scheme scheme);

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

static inline bool bm_scheme_is_quantized(bm_scheme scheme) {
    return scheme.kind > BM_PLAIN;
}

BM_INLINE bool bm_scheme_is_integer(bm_scheme scheme) {
    return scheme.kind == BM_INT || scheme.kind == BM_UINT || scheme.kind == BM_AFFINE;
}

/* Whether each group has a zero point or a bias of its own. */
static inline bool bm_scheme_has_offsets(bm_scheme scheme) {
    return scheme.kind == BM_UINT || scheme.kind == BM_AFFINE;
}

/* Whether the module is stored as codes and scales. */
static inline bool bm_scheme_is_packed(bm_scheme scheme) {
    return bm_scheme_is_quantized(scheme) && !scheme.decoded;
}

/* Scales in one row of `cols` weights. The last group may be short. */
static inline int64_t bm_scheme_groups(bm_scheme scheme, int64_t cols) {
    return scheme.group ? (cols + scheme.group - 1) / scheme.group : 1;
}

/* Roughly the stored bits per weight, for ranking schemes; `keep` ranks above all. */
double bm_scheme_width(bm_scheme scheme);
