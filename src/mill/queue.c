#include "mill/queue.h"

#include "base/sizes.h"

#include <pthread.h>
#include <stdlib.h>

/* What is known of the items that share a tensor scale. */
typedef struct shared_scale {
    int64_t unmeasured; /* tasks */
    double measure;
} shared_scale;

typedef struct hand {
    int lane;
    int64_t held[2]; /* tasks that it began and may not have finished */
} hand;

struct bm_queue {
    const bm_schedule *schedule;
    pthread_mutex_t lock; /* guards all below */
    pthread_cond_t measured;
    int64_t next[BM_LANES];
    shared_scale *scale_sets;
    int64_t failed_task;
    bm_error failure;
    int threads;
    hand hands[];
};

bm_queue *bm_queue_new(const bm_schedule *schedule, int threads, bool spread, bm_error *err) {
    bm_queue *queue = bm_allocate_zeroed(1, sizeof *queue + (size_t)threads * sizeof(hand), err);
    if (!queue ||
        !(queue->scale_sets = bm_allocate_zeroed((int64_t)schedule->task_groups.count, sizeof(shared_scale), err))) {
        free(queue);
        return NULL;
    }
    pthread_mutex_init(&queue->lock, NULL);
    pthread_cond_init(&queue->measured, NULL);
    queue->schedule = schedule;
    queue->failed_task = BM_NO_TASK;
    queue->threads = threads;
    for (int lane = 0; lane < schedule->lane_count; lane++)
        queue->next[lane] = schedule->lanes[lane].tasks.first;
    for (int i = 0; i < threads; i++)
        queue->hands[i] = (hand){spread ? i * schedule->lane_count / threads : 0, {BM_NO_TASK, BM_NO_TASK}};
    for (size_t i = 0; i < schedule->task_groups.count; i++)
        if (schedule->task_groups.items[i].measures)
            queue->scale_sets[schedule->task_groups.items[i].scale_set].unmeasured +=
                schedule->task_groups.items[i].tasks;
    return queue;
}

void bm_queue_free(bm_queue *queue) {
    if (!queue)
        return;
    pthread_cond_destroy(&queue->measured);
    pthread_mutex_destroy(&queue->lock);
    free(queue->scale_sets);
    free(queue);
}

/* A thread whose lane has run out joins the next that has not. */
static int64_t take(bm_queue *queue, hand *self) {
    const bm_schedule *schedule = queue->schedule;
    for (int tries = 0; tries < schedule->lane_count; tries++, self->lane = (self->lane + 1) % schedule->lane_count)
        if (queue->next[self->lane] < schedule->lanes[self->lane].tasks.end)
            return queue->next[self->lane]++;
    return BM_NO_TASK;
}

int64_t bm_queue_next(bm_queue *queue, int thread, int64_t unfinished) {
    hand *self = &queue->hands[thread];
    pthread_mutex_lock(&queue->lock);
    int64_t task = queue->failed_task == BM_NO_TASK ? take(queue, self) : BM_NO_TASK;
    self->held[0] = unfinished;
    self->held[1] = task;
    pthread_mutex_unlock(&queue->lock);
    return task;
}

void bm_queue_report(bm_queue *queue, const bm_task_group *task_group, double measure) {
    shared_scale *shared = &queue->scale_sets[task_group->scale_set];
    pthread_mutex_lock(&queue->lock);
    shared->measure = measure > shared->measure ? measure : shared->measure;
    if (!--shared->unmeasured)
        pthread_cond_broadcast(&queue->measured);
    pthread_mutex_unlock(&queue->lock);
}

/* A lane's tasks start in order, so those that measure the group are running or done. */
bool bm_queue_await(bm_queue *queue, const bm_task_group *task_group, double *measure) {
    const shared_scale *shared = &queue->scale_sets[task_group->scale_set];
    pthread_mutex_lock(&queue->lock);
    while (shared->unmeasured && queue->failed_task == BM_NO_TASK)
        pthread_cond_wait(&queue->measured, &queue->lock);
    bool known = !shared->unmeasured;
    *measure = shared->measure;
    pthread_mutex_unlock(&queue->lock);
    return known;
}

void bm_queue_fail(bm_queue *queue, int64_t task, const bm_error *cause) {
    pthread_mutex_lock(&queue->lock);
    if (queue->failed_task == BM_NO_TASK || task < queue->failed_task) {
        queue->failed_task = task;
        queue->failure = *cause;
    }
    pthread_cond_broadcast(&queue->measured);
    pthread_mutex_unlock(&queue->lock);
}

bool bm_queue_succeeded(const bm_queue *queue, bm_error *err) {
    if (queue->failed_task != BM_NO_TASK)
        *err = queue->failure;
    return queue->failed_task == BM_NO_TASK;
}

static int64_t earliest_unfinished(const bm_queue *queue, int lane) {
    int64_t earliest = queue->next[lane];
    for (const hand *one = queue->hands; one < queue->hands + queue->threads; one++)
        for (size_t i = 0; i < BM_COUNT(one->held); i++)
            if (one->held[i] >= queue->schedule->lanes[lane].tasks.first)
                earliest = bm_min(earliest, one->held[i]);
    return earliest;
}

void bm_queue_progress(bm_queue *queue, int64_t rows[BM_LANES]) {
    const bm_schedule *schedule = queue->schedule;
    pthread_mutex_lock(&queue->lock);
    for (int lane = 0; lane < schedule->lane_count; lane++)
        rows[lane] = bm_schedule_rows_before(schedule, &schedule->lanes[lane], earliest_unfinished(queue, lane));
    pthread_mutex_unlock(&queue->lock);
}
