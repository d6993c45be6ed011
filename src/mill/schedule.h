/* The mill's tasks in the order that they start: each a piece to measure or to write. An item is measured a little
 * before it is written, so that no thread waits for the result and the second read comes from the page cache.
 *
 * A place in the work is a row number, counted through all the plan's items. */
#pragma once

#include "mill/piece.h"

typedef struct bm_span {
    int64_t first, end;
} bm_span;

/* Part `part` of `parts`, from 0. All have about the same bytes to read, and the bounds depend on the plan alone. */
bm_span bm_span_of_part(const bm_plan *plan, int part, int parts);

typedef struct bm_step {
    const bm_item *item;
    bm_cuts cuts;
    bool measures;
    int64_t first_task, tasks;
    int64_t first_row; /* of the item that it writes, or of the next to be written */
} bm_step;

typedef struct bm_schedule {
    BM_LIST(bm_step) steps;
    bm_span span;
    int64_t tasks;
    int64_t bytes; /* of the source, for the rows to write */
} bm_schedule;

/* Release with free(schedule.steps.items). */
bool bm_schedule_make(bm_schedule *schedule, const bm_plan *plan, bm_span span, bm_allowance allowance, bm_error *err);

/* Gives the task's step, and fills `piece`, which is empty if it lies outside the span. */
const bm_step *bm_schedule_task(const bm_schedule *schedule, int64_t task, bm_piece *piece);

/* The row before which all is written once the tasks before this one are done. */
int64_t bm_schedule_row(const bm_schedule *schedule, int64_t task);

/* The source's bytes for one row. */
int64_t bm_row_cost(const bm_item *item);
