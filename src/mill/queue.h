/* Hands a schedule's tasks to threads, and knows at any moment which are done. Its lock is taken once or twice a task,
 * for a few instructions. */
#pragma once

#include "mill/schedule.h"

enum { BM_NO_TASK = -1 };

typedef struct bm_queue bm_queue;

/* With `spread`, threads begin in different lanes. Without it, tasks start in the order of their numbers. */
bm_queue *bm_queue_new(const bm_schedule *schedule, int threads, bool spread, bm_error *err);
void bm_queue_free(bm_queue *queue);

/* Counts the thread's earlier tasks as done, but for `unfinished`, and gives its next. BM_NO_TASK at the end, or once
 * any has failed. */
int64_t bm_queue_next(bm_queue *queue, int thread, int64_t unfinished);

/* The end of a task that measures. */
void bm_queue_report(bm_queue *queue, const bm_task_group *task_group, double measure);

/* Waits for the largest measure of the task group's scale set. False if some task failed first. */
bool bm_queue_await(bm_queue *queue, const bm_task_group *task_group, double *measure);

/* Hands out no more tasks. Of several failures, that of the earliest task is kept. */
void bm_queue_fail(bm_queue *queue, int64_t task, const bm_error *cause);

/* When all threads have stopped: false, with that failure, if there was one. */
bool bm_queue_succeeded(const bm_queue *queue, bm_error *err);

/* How many rows from the start of each lane are written. */
void bm_queue_progress(bm_queue *queue, int64_t rows[BM_LANES]);
