/* An encoding is how one module lies on disk: a grid, and the tensors (parts) that hold its codes and scales. It is
 * data, which packing.h interprets in both directions. Below, a matrix is [N, K] with G groups a row and b bits.
 *
 * For example uint4-g128 of [N, K] in GPTQ's layout has three parts:
 *
 *   .qweight  I32 [K/8, N]  BM_CODES    BM_WORDS_BY_COLUMNS
 *   .qzeros   I32 [G, N/8]  BM_OFFSETS  BM_BY_COLUMNS
 *   .scales   F16 [G, N]    BM_SCALES   BM_BY_COLUMNS */
#pragma once

#include "scheme/grid.h"

enum { BM_MAX_PARTS = 5 };

typedef enum bm_content {
    BM_CODES, /* or the values of a BM_PLAIN encoding */
    BM_SCALES,
    BM_OFFSETS,      /* zero points or biases; for BM_INT the constant midpoint */
    BM_TENSOR_SCALE, /* one F32 */
    BM_INPUT_SCALE,  /* one float */
    BM_SHAPE,        /* the integers N and K */
    BM_GROUP_INDEX   /* I32 [K]: each column's group */
} bm_content;

/* Codes and zero points are b-bit fields of a little-endian bit stream, padded to whole elements of the part's dtype.
 * Scales and biases are elements of the grid's scale type (a U8 part holds E4M3 or E8M0 bytes).
 *
 * With 4 bits, "rc" for the field of row r and column c, and each word drawn from its lowest bits to its highest:
 *
 *   BM_BY_ROWS            [00 01 02 03 04 05 06 07] [08 09 …   a stored row is a row of the matrix
 *                         [10 11 12 13 14 15 16 17] [18 19 …
 *   BM_WORDS_BY_COLUMNS   [00 01 02 03 04 05 06 07] [10 11 …   the same words; a stored row is eight columns
 *                         [08 09 0a 0b 0c 0d 0e 0f] [18 19 …
 *   BM_BY_COLUMNS         [00 10 20 30 40 50 60 70] [80 90 …   a stored row is a column
 *                         [01 11 21 31 41 51 61 71] [81 91 …
 *   BM_BY_COLUMNS_AWQ     [00 20 40 60 10 30 50 70] [80 a0 …   the same, with even rows in a word's low half
 *   BM_WORDS_DOWN_ROWS    [00 10 20 30 40 50 60 70] [01 11 …   the words of BM_BY_COLUMNS; a stored row is eight rows
 *
 * With 3, 5, 6 or 7 bits, fields straddle words. */
typedef enum bm_arrangement {
    BM_BY_ROWS,          /* [N, K] or [N, G], a stream along each row; shared scales [ceil(N/block_rows), G] */
    BM_BY_ROWS_BYTES,    /* the same with one byte a field */
    BM_BY_ROWS_SIGNED,   /* the same with one two's-complement byte a field: the code less 2^(b-1) */
    BM_WORDS_BY_COLUMNS, /* [K*b/32, N]: the words of BM_BY_ROWS, transposed */
    BM_BY_COLUMNS,       /* [G, N], a stream along N */
    BM_BY_COLUMNS_AWQ,   /* [K, N/8] or [G, N/8]: each word holds rows 0, 2, 4, 6, 1, 3, 5, 7 of eight */
    BM_WORDS_DOWN_ROWS,  /* [ceil(N*b/32), G]: the words of BM_BY_COLUMNS, transposed */
    BM_IN_BLOCKS,        /* [N, bytes of a row]: GGUF's blocks, which hold the scales and offsets too; see blocks.c */
    BM_WHOLE             /* not divided by rows: the contents from BM_TENSOR_SCALE on, and one scale a tensor */
} bm_arrangement;

/* The same bytes under other dimensions. */
typedef enum bm_dimensions {
    BM_NATURAL,     /* as the arrangement says; one number is [1] */
    BM_SQUEEZED,    /* without a last dimension of 1: one number is [], one scale a row is [N] */
    BM_BLOCK_GRID,  /* [n, 1, G, 1] */
    BM_GROUP_BYTES, /* [N, G, bytes of a group] */
} bm_dimensions;

typedef struct bm_part {
    const char *suffix; /* after the module's name, static: ".qweight", "_blocks", or "" */
    bm_content content;
    bm_dtype dtype;
    bm_arrangement arrangement;
    bm_dimensions dimensions;
    bool less_one;              /* zero points are stored less one */
    const bm_block_type *block; /* of BM_IN_BLOCKS */
    int64_t matrix_rows; /* if not 0, this BM_WHOLE part has a number for each matrix of a stack, of so many rows */
} bm_part;

typedef struct bm_encoding {
    bm_grid grid;
    int part_count;
    bm_part parts[BM_MAX_PARTS]; /* the codes come first */
} bm_encoding;

/* One tensor that is its own values. */
static inline bm_encoding bm_encoding_plain(bm_dtype dtype, const char *suffix) {
    return (bm_encoding){.grid = {.scheme = bm_scheme_plain(dtype), .input_type = dtype, .scale_type = dtype},
                         .part_count = 1,
                         .parts = {{.suffix = suffix, .content = BM_CODES, .dtype = dtype}}};
}

/* Whether every matrix has a tensor scale of its own, even in a stack or a unit. */
static inline bool bm_encoding_scales_each_matrix(const bm_encoding *encoding) {
    return encoding->parts[encoding->part_count - 1].matrix_rows != 0;
}

/* The index of the part with this content, or -1. */
static inline int bm_encoding_find(const bm_encoding *encoding, bm_content content) {
    for (int i = 0; i < encoding->part_count; i++)
        if (encoding->parts[i].content == content)
            return i;
    return -1;
}
