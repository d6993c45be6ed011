#include "base/pool.h"

#include "base/cap.h"
#include "base/memory.h"
#include "base/sizes.h"
#include "base/thread.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

enum { STACK_BYTES = 2 << 20 }; /* macOS would give 512 KiB */

/* The tasks of one call. */
typedef struct batch {
    bm_task *task;
    void *context;
    bm_cap *cap; /* the caller's */
    int64_t count;
    int workers;
    const struct batch *parent; /* whose task made the call, or NULL */
    atomic_int_fast64_t next;

    /* Guarded by the pool's lock. */
    struct batch *later;
    int helpers;          /* threads inside it, the caller aside */
    int64_t failed_index; /* `count` while none has failed */
    bm_error *err;
    bool shortage;
} batch;

typedef struct {
    bm_pool *pool;
    pthread_t thread;
    int number;
} worker;

struct bm_pool {
    pthread_mutex_t lock;
    pthread_cond_t posted;  /* idle threads wait for this */
    pthread_cond_t changed; /* and callers for this: a batch was posted, or its last helper left */
    batch *oldest;          /* of those whose callers are still taking tasks */
    bool closing;
    int size;
    worker workers[]; /* number 0 is the caller */
};

/* The task that a thread is in. */
typedef struct {
    const bm_pool *pool;
    const batch *work;
    int number;
} place;

static _Thread_local place here;

static void drain(bm_pool *pool, batch *work, int number) {
    const place before = here;
    bm_error err;
    here = (place){pool, work, number};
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
    here = before;
}

static bool descends(const batch *work, const batch *ancestor) {
    while (work && work != ancestor)
        work = work->parent;
    return work == ancestor;
}

/* Works on the oldest batch that has tasks left, since its tasks are the largest. False if there is none. With an
 * `ancestor`, only on what that is waiting for. The lock is held before and after. */
static bool help(bm_pool *pool, const batch *ancestor, int number) {
    batch *work = pool->oldest;
    while (work && !(number < work->workers && atomic_load(&work->next) < work->count && descends(work, ancestor)))
        work = work->later;
    if (!work)
        return false;
    work->helpers++;
    pthread_mutex_unlock(&pool->lock);
    bm_cap *own = bm_cap_set_current(work->cap);
    drain(pool, work, number);
    bm_cap_set_current(own);
    pthread_mutex_lock(&pool->lock);
    work->shortage |= bm_shortage();
    if (--work->helpers == 0)
        pthread_cond_broadcast(&pool->changed);
    return true;
}

static void *serve(void *argument) {
    const worker *self = argument;
    bm_pool *pool = self->pool;
    bm_thread_make_plain();
    pthread_mutex_lock(&pool->lock);
    while (!pool->closing) {
        if (!help(pool, NULL, self->number))
            pthread_cond_wait(&pool->posted, &pool->lock);
        bm_shortage_set(false);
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
    pthread_cond_init(&pool->changed, NULL);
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
    pthread_cond_destroy(&pool->changed);
    pthread_cond_destroy(&pool->posted);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}

int bm_pool_size(const bm_pool *pool) {
    return pool->size;
}

/* The link that leads to `work`, or for NULL the last one. */
static batch **link_to(bm_pool *pool, const batch *work) {
    batch **link = &pool->oldest;
    while (*link != work)
        link = &(*link)->later;
    return link;
}

bool bm_pool_run_on(bm_pool *pool, int workers, int64_t count, bm_task *task, void *context, bm_error *err) {
    const place from = here.pool == pool ? here : (place){0};
    batch work = {task, context, bm_cap_current(), count, workers, from.work, .failed_index = count, .err = err};
    if (count <= 1 || pool->size == 1) {
        drain(pool, &work, from.number);
        return work.failed_index == count;
    }
    pthread_mutex_lock(&pool->lock);
    *link_to(pool, NULL) = &work;
    pthread_cond_broadcast(&pool->posted);
    pthread_cond_broadcast(&pool->changed);
    pthread_mutex_unlock(&pool->lock);

    drain(pool, &work, from.number);

    pthread_mutex_lock(&pool->lock);
    *link_to(pool, &work) = work.later;
    while (work.helpers)
        if (!help(pool, &work, from.number))
            pthread_cond_wait(&pool->changed, &pool->lock);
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
