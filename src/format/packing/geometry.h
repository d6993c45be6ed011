/* The geometry of one part, shared by the files of packing.h. */
#pragma once

#include "format/packing/packing.h"

/* A part is `lines` lines, each running the length of the matrix: `per_rows` rows take `units` units of it. */
typedef struct bm_layout {
    int64_t width; /* fields or floats that a row of the matrix has here: K or G */
    int64_t lines, unit_bytes;
    int64_t units, per_rows; /* 0 units: the part is not divided by rows, and is one unit */
} bm_layout;

/* Whether the part holds scales or biases, rather than codes or zero points. */
static inline bool bm_part_holds_floats(const bm_encoding *encoding, const bm_part *part) {
    return part->content == BM_SCALES || (part->content == BM_OFFSETS && encoding->grid.scheme.kind == BM_AFFINE);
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

bm_part_rows bm_place_of(const bm_packed *packed, int part, int64_t row, const bm_tile *tile);

/* Between [rows][width] fields of `bits` bits, one a byte, and their place. `words` has room for them packed. */
void bm_pack_fields(const bm_kernels *kernels, const uint8_t *fields, int bits, uint32_t *words,
                    const bm_part_rows *place);
void bm_unpack_fields(const bm_kernels *kernels, const bm_part_rows *place, int bits, uint32_t *words, uint8_t *fields);
