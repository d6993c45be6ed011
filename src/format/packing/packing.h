/* Between tiles and stored bytes, for any encoding. A stack of matrices counts as one tall matrix. */
#pragma once

#include "format/packing/encoding.h"
#include "scheme/tile.h"

/* The stored shape of a part of `stack` (0 for no such axis) matrices of [rows, cols]. Gives the rank, at most 5. */
int bm_part_shape(const bm_encoding *encoding, int part, int64_t stack, int64_t rows, int64_t cols, int64_t *shape);

/* All parts together. */
int64_t bm_encoded_bytes(const bm_encoding *encoding, int64_t stack, int64_t rows, int64_t cols);

/* Every range of rows below starts at a multiple of this, and ends at one or at the matrix's end. */
int64_t bm_row_alignment(const bm_encoding *encoding);

/* The same for bm_packed_region and bm_unpack alone, which can start inside a block of rows that share scales. */
int64_t bm_read_alignment(const bm_encoding *encoding);

/* Whether a range of rows is scattered over a part, so that large ranges are much cheaper to read and write. */
bool bm_encoding_is_strided(const bm_encoding *encoding);

/* Where it is, columns lie together as rows otherwise do. A tile may then be a *band*: fewer columns than the matrix
 * has, from a multiple of this many. 0 if the encoding has no bands. */
int64_t bm_band_alignment(const bm_encoding *encoding);

/* Bytes of a tensor: `runs` runs of `run_bytes`, `stride` apart, from `offset`. Runs that touch are given as one. */
typedef struct bm_region {
    int64_t offset, run_bytes, runs, stride;
} bm_region;

/* Some rows of a matrix in their stored form. */
typedef struct bm_packed {
    const bm_encoding *encoding;
    int64_t matrix_rows, cols;
    int64_t first_row, rows;
    uint8_t *data[BM_MAX_PARTS]; /* each part's region, its runs back to back */
} bm_packed;

/* Where those rows lie in a part. For a BM_WHOLE part that is all of it, whatever the rows. */
bm_region bm_packed_region(const bm_packed *packed, int part);

/* The memory that bm_packed_place needs; it never falls as `rows` grows. */
int64_t bm_packed_bytes(const bm_packed *packed);

/* Points `data` into `memory`, which came from bm_allocate. */
void bm_packed_place(bm_packed *packed, void *memory);

/* The tile stands for the matrix's rows from `row`, which lie within `packed`. Neither takes a BM_PLAIN encoding.
 * Packing also fills the BM_WHOLE parts, and leaves the tile as it was. */
void bm_pack(const bm_kernels *kernels, const bm_tile *tile, int64_t row, const bm_packed *packed);

/* The codes from `row`, if they are stored just as a tile holds them; otherwise NULL. A tile that is only read may have
 * these as its own, and is then unpacked without a copy. */
uint8_t *bm_packed_codes(const bm_packed *packed, int64_t row);

/* False if a group index points outside the groups. A band that is left with a `group_of` cannot be decoded. */
bool bm_unpack(const bm_kernels *kernels, const bm_packed *packed, int64_t row, bm_tile *tile);
