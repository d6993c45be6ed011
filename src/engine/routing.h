/* One stream's tokens, sorted by the routed experts that they chose. */
#pragma once

#include "engine/tape.h"

/* An expert's rows: its tokens in their order, and then any filler rows. */
typedef struct bm_expert_rows {
    int64_t routed, count;
    const int32_t *tokens; /* [count] */
    const float *shares;   /* [count]: 0 for a filler row */

    /* [routed] each. */
    const int32_t *choices; /* the place of the token's first choice of this expert, in [tokens][chosen] */
    const int32_t *company; /* how many experts of this one's wave the token has chosen */
} bm_expert_rows;

/* The caller fills the first part and zeroes the rest. */
typedef struct bm_routes {
    bm_workspace *space;
    int64_t tokens, chosen, experts;
    int64_t wave;        /* experts in each */
    int64_t filler_rows; /* an expert with fewer tokens is given others, up to this many rows */

    float *memory;
    const float *choices;     /* [tokens][chosen]: a number that is no expert's counts for nothing */
    int64_t *routed, *starts; /* [experts] and [experts + 1]: each one's tokens, and its first row in the lists */
    int32_t *row_tokens, *row_choices, *row_company;
    float *row_shares;
} bm_routes;

/* The reserve that it takes. */
int64_t bm_routes_floats(const bm_routes *routing);

/* From two tapes of [tokens][chosen]. bm_routes_free follows, whatever happens. */
bool bm_routes_read(bm_routes *routing, const bm_tape *choices, const bm_tape *shares, bm_error *err);
void bm_routes_free(bm_routes *routing);

bm_expert_rows bm_routes_rows(const bm_routes *routing, int32_t expert);
