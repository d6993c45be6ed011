/* The geometry of one part, shared by the files of packing.h. */
#pragma once

#include "format/packing/packing.h"

/* Where a matrix's rows lie in a part. The part is `lines` lines, one after another, and every line holds something of
 * every row: each `per_rows` rows take `units` units of it. For 4-bit codes in I32 and F16 scales:
 *
 *                                 lines   unit               units / per_rows
 *   codes, BM_BY_ROWS             1       a row, K/2 bytes   1 / 1
 *   scales of 128 x 128 blocks    1       G scales           1 / 128
 *   codes, BM_WORDS_BY_COLUMNS    K/8     a word             1 / 1
 *   codes, BM_BY_COLUMNS_AWQ      K       a word             4 / 32, so a word for eight rows
 *
 * A range of rows is thus one run of bytes in each line:
 *
 *   line 0   |.......[the rows]...........|
 *   line 1   |.......[the rows]...........| */
typedef struct bm_layout {
    int64_t width; /* fields or floats that a row of the matrix has here: K or G */
    int64_t lines, unit_bytes;
    int64_t units, per_rows; /* 0 units: the part is not divided by rows, and is one unit */
} bm_layout;

/* Whether the part holds scales or biases, rather than codes or zero points. */
static inline bool bm_part_holds_floats(const bm_encoding *encoding, const bm_part *part) {
    return part->content == BM_SCALES || (part->content == BM_OFFSETS && bm_scheme_has_biases(encoding->grid.scheme));
}

/* Where some rows lie in the memory of a bm_packed. */
typedef struct bm_part_rows {
    const bm_part *part;
    bm_layout layout;
    uint8_t *data; /* in the first line */
    int64_t pitch; /* bytes from one line to the next */
    int64_t rows;
    int64_t skipped; /* rows of the first unit that come before these */
} bm_part_rows;

/* The place of a tile that stands for the rows from `row`, in one part of `packed`. */
bm_part_rows bm_place_of(const bm_packed *packed, int part, int64_t row, const bm_tile *tile);

/* Between [rows][width] fields of `bits` bits, one a byte, and their place. `words` has room for them packed. */
void bm_pack_fields(const bm_kernels *kernels, const uint8_t *fields, int bits, uint32_t *words,
                    const bm_part_rows *place);
void bm_unpack_fields(const bm_kernels *kernels, const bm_part_rows *place, int bits, uint32_t *words, uint8_t *fields);
