/* Where a model's parameters and bytes are: one row for each role, scheme and reason. */
#pragma once

#include "base/json.h"
#include "base/memory.h"
#include "model/module.h"
#include "scheme/scheme.h"

typedef struct bm_share {
    bm_role role;
    bm_scheme_text scheme;
    const char *reason; /* borrowed; NULL for none */
    int64_t modules, parameters, bytes;
} bm_share;

typedef BM_LIST(bm_share) bm_shares;

/* Adds to the row with the same role, scheme and reason. */
bool bm_shares_add(bm_shares *shares, bm_share share, bm_error *err);

/* Puts the rows under "roles", and frees them. */
void bm_shares_finish(bm_shares *shares, bm_json *result);

/* The table of a result's "roles". */
void bm_shares_show(const bm_json *result, bm_text *out);
