/* The quantized tile: some whole rows of a matrix as codes and scales. A rounding makes one, and a format packs it. */
#pragma once

#include "kernels/kernels.h"
#include "scheme/grid.h"

typedef struct bm_tile {
    const bm_grid *grid;
    int64_t rows, cols, groups, supers;
    int64_t first_col; /* in the matrix; above 0 only in a band, which packing.h describes */
    uint8_t *codes; /* [rows][cols], one a byte: an unsigned integer, or the bits of an E2M1 or E4M3 number, or a place
                       in the table */
    float *scales;  /* [rows][groups], each exact in the grid's scale type; rows that share a scale each hold it */
    float *offsets; /* [rows][groups]: zero points of BM_UINT, biases of BM_AFFINE; otherwise unspecified */
    /* With two levels, [rows][supers]: each super-group's d and m, exact in the scale type. `scales` and `offsets`
     * then hold whole multiples of them, so decoding needs only those. */
    float *super_scales, *super_offsets;
    float tensor_scale;      /* as stored; 1 where the grid has none */
    float input_scale;       /* as stored, with static activations */
    const int32_t *group_of; /* [cols], borrowed; NULL unless a GPTQ source has its columns out of group order */
    void *scratch;           /* for whatever rounds, packs or unpacks this tile */
} bm_tile;

/* The memory that bm_tile_at needs. Nothing is kept in it between tiles. */
int64_t bm_tile_bytes(const bm_grid *grid, int64_t rows, int64_t cols);

/* Lays a tile out in `memory`, which came from bm_allocate. */
bm_tile bm_tile_at(void *memory, const bm_grid *grid, int64_t rows, int64_t cols);

/* Some rows of a tile, sharing its memory and its scratch. */
bm_tile bm_tile_rows(const bm_tile *tile, int64_t first, int64_t count);

/* Between two tiles of one grid and width. */
void bm_tile_copy_row(const bm_tile *to, int64_t to_row, const bm_tile *from, int64_t from_row);

/* Some of a tile's groups, all of one size and back to back: few enough to work on in the first-level cache. */
enum { BM_STRIP_GROUPS = 256 };
typedef struct bm_strip {
    int64_t group, weight; /* where it starts in `scales` and in `codes` */
    size_t groups, size;
} bm_strip;

/* Steps through the tile: `for (bm_strip strip = {0}; bm_tile_next_strip(tile, &strip);)`. */
bool bm_tile_next_strip(const bm_tile *tile, bm_strip *strip);

/* How to encode the strip's values, by the scales and offsets that the tile holds. A step that has vanished gives codes
 * of zero, not NaN. The result may borrow `steps`, which has room for a float a group. */
bm_coding bm_tile_coding_to_encode(const bm_tile *tile, bm_strip strip, float *steps);

/* Writes the values, [rows][cols]. Gives their largest magnitude, which is not finite if any value is not. */
float bm_tile_decode(const bm_kernels *kernels, const bm_tile *tile, float *values);

/* The same magnitude, for less where the codes tell it. `scratch` has room for the values. */
float bm_tile_peak(const bm_kernels *kernels, const bm_tile *tile, float *scratch);

/* No NaN is. */
bool bm_all_within(float least, float most, const float *values, size_t count);

/* Puts a tile on another grid of the same values (bm_scheme_same_values) without touching its codes: rounds the scales
 * to the new type and turns the tensor and input scales round. False, leaving the tile as it was, if the grid's limits
 * cannot hold it. */
bool bm_tile_regrid(const bm_kernels *kernels, bm_tile *tile, const bm_grid *grid);
