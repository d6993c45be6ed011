/* The mill's tasks in the order that they start: each a piece to measure or to write. An item is measured a little
 * before it is written, so that no thread waits for the result and the second read comes from the page cache. */
#pragma once

#include "mill/piece.h"

typedef struct bm_step {
    const bm_item *item;
    bm_cuts cuts;
    bool measures;
    int64_t first_task, tasks;
} bm_step;

typedef struct bm_schedule {
    BM_LIST(bm_step) steps;
    int64_t tasks;
} bm_schedule;

/* Release with free(schedule.steps.items). */
bool bm_schedule_make(bm_schedule *schedule, const bm_plan *plan, bm_allowance allowance, bm_error *err);

/* Gives the task's step, and fills `piece`. */
const bm_step *bm_schedule_task(const bm_schedule *schedule, int64_t task, bm_piece *piece);
