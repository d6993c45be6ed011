#include "base/pool.h"

#include "base/cap.h"
#include "base/memory.h"
#include "base/sizes.h"
#include "base/thread.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

enum { STACK_BYTES = 2 << 20 }; /* macOS would give 512 KiB */

typedef struct {
    bm_task *task;
    void *context;
    bm_cap *cap; /* the caller's */
    int64_t count;
    int workers;
    atomic_int_fast64_t next;
    int64_t failed_index; /* `count` while none has failed; guarded by the pool's lock, as is `err` */
    bm_error *err;
    bool shortage; /* guarded likewise */
} batch;

typedef struct {
    bm_pool *pool;
    pthread_t thread;
    int number;
} worker;

struct bm_pool {
    pthread_mutex_t lock;
    pthread_cond_t posted, drained;
    batch *current;      /* NULL once the caller has run out of tasks, so that late risers stay out */
    uint64_t generation; /* counts batches */
    int busy;            /* threads inside the batch, the caller aside */
    bool closing;
    int size;
    worker workers[]; /* number 0 is the caller */
};

static void drain(bm_pool *pool, batch *work, int number) {
    bm_error err;
    for (int64_t index; (index = atomic_fetch_add(&work->next, 1)) < work->count;) {
        if (work->task(work->context, index, number, &err))
            continue;
        atomic_store(&work->next, work->count);
        pthread_mutex_lock(&pool->lock);
        if (index < work->failed_index) {
            work->failed_index = index;
            *work->err = err;
        }
        pthread_mutex_unlock(&pool->lock);
    }
}

static void *serve(void *argument) {
    const worker *self = argument;
    bm_pool *pool = self->pool;
    bm_thread_make_plain();
    pthread_mutex_lock(&pool->lock);
    for (uint64_t seen = 0; !pool->closing;) {
        batch *work = pool->current;
        if (!work || seen == pool->generation || self->number >= work->workers) {
            pthread_cond_wait(&pool->posted, &pool->lock);
            continue;
        }
        seen = pool->generation;
        pool->busy++;
        pthread_mutex_unlock(&pool->lock);
        bm_cap_set_current(work->cap);
        drain(pool, work, self->number);
        bm_cap_set_current(NULL);
        pthread_mutex_lock(&pool->lock);
        work->shortage |= bm_shortage();
        bm_shortage_set(false);
        if (--pool->busy == 0)
            pthread_cond_signal(&pool->drained);
    }
    pthread_mutex_unlock(&pool->lock);
    return NULL;
}

bm_pool *bm_pool_new(int threads, bm_error *err) {
    bm_pool *pool = bm_allocate_zeroed(1, sizeof *pool + (size_t)threads * sizeof(worker), err);
    if (!pool)
        return NULL;
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->posted, NULL);
    pthread_cond_init(&pool->drained, NULL);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    int cause = 0;
    for (pool->size = 1; pool->size < threads && !cause; pool->size += !cause) {
        worker *next = &pool->workers[pool->size];
        *next = (worker){.pool = pool, .number = pool->size};
        cause = pthread_create(&next->thread, &attributes, serve, next);
    }
    pthread_attr_destroy(&attributes);
    if (!cause)
        return pool;
    bm_error_set_system(err, cause, "cannot start %d threads (lower --threads)", threads);
    bm_pool_free(pool);
    return NULL;
}

void bm_pool_free(bm_pool *pool) {
    if (!pool)
        return;
    pthread_mutex_lock(&pool->lock);
    pool->closing = true;
    pthread_cond_broadcast(&pool->posted);
    pthread_mutex_unlock(&pool->lock);
    for (int i = 1; i < pool->size; i++)
        pthread_join(pool->workers[i].thread, NULL);
    pthread_cond_destroy(&pool->drained);
    pthread_cond_destroy(&pool->posted);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}

int bm_pool_size(const bm_pool *pool) {
    return pool->size;
}

bool bm_pool_run_on(bm_pool *pool, int workers, int64_t count, bm_task *task, void *context, bm_error *err) {
    batch work = {.task = task,
                  .context = context,
                  .cap = bm_cap_current(),
                  .count = count,
                  .workers = workers,
                  .failed_index = count,
                  .err = err};
    pthread_mutex_lock(&pool->lock);
    pool->current = &work;
    pool->generation++;
    if (count > 1)
        pthread_cond_broadcast(&pool->posted);
    pthread_mutex_unlock(&pool->lock);

    drain(pool, &work, 0);

    pthread_mutex_lock(&pool->lock);
    pool->current = NULL;
    while (pool->busy)
        pthread_cond_wait(&pool->drained, &pool->lock);
    pthread_mutex_unlock(&pool->lock);
    bm_shortage_set(bm_shortage() || work.shortage);
    return work.failed_index == count;
}

bool bm_pool_run(bm_pool *pool, int64_t count, bm_task *task, void *context, bm_error *err) {
    return bm_pool_run_on(pool, pool->size, count, task, context, err);
}

typedef struct {
    bm_chore *chore;
    void *context;
    int64_t count, size;
} sharing;

static bool do_share(void *context, int64_t index, int number, bm_error *err) {
    (void)number, (void)err;
    const sharing *work = context;
    work->chore(work->context, index * work->size, bm_min(work->count, (index + 1) * work->size));
    return true;
}

void bm_pool_share(bm_pool *pool, int64_t count, int64_t size, bm_chore *chore, void *context) {
    bm_error never;
    if (pool && count > size)
        bm_pool_run(pool, bm_ceil_div(count, size), do_share, &(sharing){chore, context, count, size}, &never);
    else if (count > 0)
        chore(context, 0, count);
}
