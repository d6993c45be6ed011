/* A fixed set of threads that run numbered tasks. */
#pragma once

#include "base/error.h"

typedef struct bm_pool bm_pool;

/* `worker` is the thread's number, below bm_pool_size. It is never in two tasks of one call at once, so it can pick
 * scratch memory. */
typedef bool bm_task(void *context, int64_t index, int worker, bm_error *err);

/* The calling thread counts as one of `threads`. */
bm_pool *bm_pool_new(int threads, bm_error *err);
void bm_pool_free(bm_pool *pool);
int bm_pool_size(const bm_pool *pool);

/* Runs tasks 0 to count - 1, starting them in that order, and waits. After a failure no more start, and the error is
 * that of the lowest failed task. A task may call this in turn, and threads with nothing else to do then help it. */
bool bm_pool_run(bm_pool *pool, int64_t count, bm_task *task, void *context, bm_error *err);

/* The same on workers 0 to `workers` - 1 only, when memory does not stretch to all. Not for a task to call. */
bool bm_pool_run_on(bm_pool *pool, int workers, int64_t count, bm_task *task, void *context, bm_error *err);

/* Work that cannot fail, on items `first` to `end` - 1. */
typedef void bm_chore(void *context, int64_t first, int64_t end);

/* As bm_allocate, but the threads of the pool, which may be NULL, make the pages resident. */
void *bm_allocate_with(bm_pool *pool, int64_t bytes, bm_error *err);

/* Shares `count` items out, `size` at a time. With no pool, the caller does them all. */
void bm_pool_share(bm_pool *pool, int64_t count, int64_t size, bm_chore *chore, void *context);
