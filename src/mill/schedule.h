/* The mill's tasks: each a piece to measure or to write. An item is measured a little before it is written, so that no
 * thread waits for the result and the second read comes from the page cache.
 *
 * A place in the work is a row number, counted through all the plan's items. A part's rows are cut into lanes where the
 * output's file changes, so that threads can spread over files. Tasks start in order within a lane, and lanes owe each
 * other nothing. Journals count rows by lane, so the cuts belong to their format. */
#pragma once

#include "mill/piece.h"
#include "plan/parts.h"

typedef struct bm_lane {
    int64_t origin;   /* its first row */
    bm_interval rows; /* those that are left to write */
    bm_interval tasks;
} bm_lane;

/* The tasks that measure one item, or that write it. */
typedef struct bm_task_group {
    const bm_item *item;
    bm_cuts cuts;
    bool measures;
    int32_t lane;
    int32_t scale_set; /* the same for a lane's items that share a tensor scale; below the count of task groups */
    int64_t first_task, tasks;
    int64_t first_row; /* of the item that it writes, or of the next to be written */
} bm_task_group;

typedef struct bm_schedule {
    BM_LIST(bm_task_group) task_groups;
    bm_lane lanes[BM_LANES];
    int lane_count;
    int64_t tasks; /* numbered through the lanes in turn */
    int64_t bytes; /* of the source, for the rows to write */
} bm_schedule;

/* The share of the work to schedule. All parts have about the same bytes to read, by bounds that depend on the plan
 * alone. */
typedef struct bm_assignment {
    int part, parts;     /* from 0, of how many */
    const int64_t *done; /* [BM_LANES]: rows to leave out at the start of each lane */
} bm_assignment;

/* Release with free(schedule.task_groups.items). */
bool bm_schedule_make(bm_schedule *schedule, const bm_plan *plan, bm_assignment assignment, bm_allowance allowance,
                      bm_error *err);

/* Gives the task's task group, and fills `piece`, which is empty if it lies outside its lane's rows. */
const bm_task_group *bm_schedule_task(const bm_schedule *schedule, int64_t task, bm_piece *piece);

/* How many of a lane's rows are written once its tasks before this one are done. */
int64_t bm_schedule_rows_before(const bm_schedule *schedule, const bm_lane *lane, int64_t task);
