/* Candidate scales for one panel, shared by the roundings that search. */
#pragma once

#include "rounding/supers.h"
#include "scheme/tile.h"

enum { BM_CANDIDATE_LANES = BM_MOST_CANDIDATES * BM_PANEL_ROWS };

typedef struct bm_candidates {
    const bm_kernels *kernels;
    const bm_grid *grid;
    float tensor_scale;
    bm_trials trials; /* the panel, and the arrays below as the kernels take them */
    float lows[BM_PANEL_ROWS], highs[BM_PANEL_ROWS];
    float super_scales[BM_PANEL_ROWS], super_offsets[BM_PANEL_ROWS]; /* of the rows' super-groups, with two levels */

    /* [trials.count][BM_PANEL_ROWS]. A step is a scale under the tensor scale. */
    float scales[BM_CANDIDATE_LANES], steps[BM_CANDIDATE_LANES];
    float zero_points[BM_CANDIDATE_LANES], biases[BM_CANDIDATE_LANES];
    float errors[BM_CANDIDATE_LANES];
} bm_candidates;

/* Sets the tile's tensor scale, with room for groups whose peak is better put on 4 than on 6. */
void bm_candidates_prepare_tile(bm_tile *tile, float peak);

/* For a tile so prepared. */
void bm_candidates_start(bm_candidates *candidates, const bm_kernels *kernels, const bm_tile *tile);

/* Transposes `rows` rows of `size` values into a panel, and fills the panel's other rows with zeros. */
void bm_fill_panel(const bm_kernels *kernels, const float *values, int64_t stride, int64_t rows, int64_t size,
                   float *panel);

/* Takes up a panel and its columns' weights, both borrowed, and finds its rows' ranges. */
void bm_candidates_take(bm_candidates *candidates, const float *panel, const float *weights, size_t size);

/* With two levels, takes up the super-scales that the tile holds over one group of some rows. */
void bm_candidates_take_supers(bm_candidates *candidates, const bm_tile *tile, int64_t first_row, int64_t rows,
                               int64_t group);

/* Lists candidates that the grid can store, each with its weighted error. */
void bm_candidates_propose(bm_candidates *candidates);

/* Lists the candidates of OptiQ's search, whose scales and biases are yet to be rounded to their type. */
void bm_candidates_propose_optiq(bm_candidates *candidates);

/* Leaves for each row only the `count` candidates with the least error. */
void bm_candidates_keep_best(bm_candidates *candidates, size_t count);

/* Writes the first candidate to one group of some rows of the tile. False if it is not finite. */
bool bm_candidates_store(const bm_candidates *candidates, int64_t first_row, int64_t rows, int64_t group,
                         bm_tile *tile);

/* The reverse: makes what was stored the one candidate. For integers, as only they come in large groups. */
void bm_candidates_recall(bm_candidates *candidates, const bm_tile *tile, int64_t first_row, int64_t rows,
                          int64_t group);

/* bm_settle_scale, for many at once. */
void bm_settle_scales(const bm_kernels *kernels, const bm_grid *grid, float *scales, size_t count);
