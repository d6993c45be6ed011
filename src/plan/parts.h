/* Sharing a plan among the runs of --part. The rows of all its items are counted end to end, and each part gets a
 * stretch of them that costs as much to read as any other's. */
#pragma once

#include "plan/plan.h"

typedef struct bm_interval {
    int64_t first, end;
} bm_interval;

/* `part` counts from 0. */
bm_interval bm_rows_of_part(const bm_plan *plan, int part, int parts);

/* The source's bytes for one row. */
int64_t bm_row_cost(const bm_item *item);
