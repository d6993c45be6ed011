/* How much work tuned rounding does, and the constants of its method. docs/reference/rounding.md uses them. */
#pragma once

#include "base/error.h"

#define BM_EFFORT_CHOICES "fast|normal|high"

/* How the rows of a matrix are rounded against each other. */
typedef struct bm_row_cuts {
    int64_t block; /* the most rows in one block of G; rows of different blocks are taken to be independent */
    int64_t turns; /* the most turns in which a block's rows are rounded */
} bm_row_cuts;

typedef struct bm_effort {
    const char *name;
    bool whole_damage; /* the second stream also bears what is not tuned: FP8, split matrices, activations and caches */
    bool trains;       /* the scales and norms, once all is rounded */
    bool gradients;    /* there is a backward pass. The rest is for that, and for the matrices that it reaches */

    /* A token counts (min(s / median s, token_cap) + token_floor) ^ token_power times, s being its squared gradient. */
    float token_cap, token_floor, token_power;

    float damping, cancelling, cancel_damping; /* as in bm_tuning */

    /* G = Σ g gᵀ / |g| ^ gradient_power, plus `row_damping` medians of its diagonal. */
    float gradient_power, row_damping;
    bm_row_cuts dense, expert; /* the latter for routed gate and up projections, whose G is each their own */
    int64_t filler_rows;       /* an expert with fewer tokens than this also takes others' gradients into its G */
} bm_effort;

/* The default first; ended by NULL. */
extern const bm_effort *const BM_EFFORTS[];

/* NULL names the default. Gives NULL for a name that there is no effort of. */
const bm_effort *bm_effort_find(const char *name, bm_error *err);
