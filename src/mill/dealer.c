#include "mill/dealer.h"

#include "base/sizes.h"

#include <pthread.h>
#include <stdlib.h>

/* What is known of the items that share a tensor scale. */
typedef struct scale_group {
    int64_t unmeasured; /* tasks */
    double measure;
} scale_group;

typedef struct hand {
    int lane;
    int64_t held[2]; /* tasks that it began and may not have finished */
} hand;

struct bm_dealer {
    const bm_schedule *schedule;
    pthread_mutex_t lock; /* guards all below */
    pthread_cond_t measured;
    int64_t next[BM_LANES];
    scale_group *groups;
    int64_t failed_task;
    bm_error failure;
    int threads;
    hand hands[];
};

bm_dealer *bm_dealer_new(const bm_schedule *schedule, int threads, bool spread, bm_error *err) {
    bm_dealer *dealer = bm_allocate_zeroed(1, sizeof *dealer + (size_t)threads * sizeof(hand), err);
    if (!dealer || !(dealer->groups = bm_allocate_zeroed((int64_t)schedule->steps.count, sizeof(scale_group), err))) {
        free(dealer);
        return NULL;
    }
    pthread_mutex_init(&dealer->lock, NULL);
    pthread_cond_init(&dealer->measured, NULL);
    dealer->schedule = schedule;
    dealer->failed_task = BM_NO_TASK;
    dealer->threads = threads;
    for (int lane = 0; lane < schedule->lane_count; lane++)
        dealer->next[lane] = schedule->lanes[lane].tasks.first;
    for (int i = 0; i < threads; i++)
        dealer->hands[i] = (hand){spread ? i * schedule->lane_count / threads : 0, {BM_NO_TASK, BM_NO_TASK}};
    for (size_t i = 0; i < schedule->steps.count; i++)
        if (schedule->steps.items[i].measures)
            dealer->groups[schedule->steps.items[i].group].unmeasured += schedule->steps.items[i].tasks;
    return dealer;
}

void bm_dealer_free(bm_dealer *dealer) {
    if (!dealer)
        return;
    pthread_cond_destroy(&dealer->measured);
    pthread_mutex_destroy(&dealer->lock);
    free(dealer->groups);
    free(dealer);
}

/* A thread whose lane has run out joins the next that has not. */
static int64_t take(bm_dealer *dealer, hand *self) {
    const bm_schedule *schedule = dealer->schedule;
    for (int tries = 0; tries < schedule->lane_count; tries++, self->lane = (self->lane + 1) % schedule->lane_count)
        if (dealer->next[self->lane] < schedule->lanes[self->lane].tasks.end)
            return dealer->next[self->lane]++;
    return BM_NO_TASK;
}

int64_t bm_dealer_next(bm_dealer *dealer, int thread, int64_t unfinished) {
    hand *self = &dealer->hands[thread];
    pthread_mutex_lock(&dealer->lock);
    int64_t task = dealer->failed_task == BM_NO_TASK ? take(dealer, self) : BM_NO_TASK;
    self->held[0] = unfinished;
    self->held[1] = task;
    pthread_mutex_unlock(&dealer->lock);
    return task;
}

void bm_dealer_report(bm_dealer *dealer, const bm_step *step, double measure) {
    scale_group *group = &dealer->groups[step->group];
    pthread_mutex_lock(&dealer->lock);
    group->measure = measure > group->measure ? measure : group->measure;
    if (!--group->unmeasured)
        pthread_cond_broadcast(&dealer->measured);
    pthread_mutex_unlock(&dealer->lock);
}

/* A lane's tasks start in order, so those that measure the group are running or done. */
bool bm_dealer_await(bm_dealer *dealer, const bm_step *step, double *measure) {
    const scale_group *group = &dealer->groups[step->group];
    pthread_mutex_lock(&dealer->lock);
    while (group->unmeasured && dealer->failed_task == BM_NO_TASK)
        pthread_cond_wait(&dealer->measured, &dealer->lock);
    bool known = !group->unmeasured;
    *measure = group->measure;
    pthread_mutex_unlock(&dealer->lock);
    return known;
}

void bm_dealer_fail(bm_dealer *dealer, int64_t task, const bm_error *cause) {
    pthread_mutex_lock(&dealer->lock);
    if (dealer->failed_task == BM_NO_TASK || task < dealer->failed_task) {
        dealer->failed_task = task;
        dealer->failure = *cause;
    }
    pthread_cond_broadcast(&dealer->measured);
    pthread_mutex_unlock(&dealer->lock);
}

bool bm_dealer_succeeded(const bm_dealer *dealer, bm_error *err) {
    if (dealer->failed_task != BM_NO_TASK)
        *err = dealer->failure;
    return dealer->failed_task == BM_NO_TASK;
}

static int64_t earliest_unfinished(const bm_dealer *dealer, int lane) {
    int64_t earliest = dealer->next[lane];
    for (const hand *one = dealer->hands; one < dealer->hands + dealer->threads; one++)
        for (size_t i = 0; i < BM_COUNT(one->held); i++)
            if (one->held[i] >= dealer->schedule->lanes[lane].tasks.first)
                earliest = bm_min(earliest, one->held[i]);
    return earliest;
}

void bm_dealer_progress(bm_dealer *dealer, int64_t rows[BM_LANES]) {
    const bm_schedule *schedule = dealer->schedule;
    pthread_mutex_lock(&dealer->lock);
    for (int lane = 0; lane < schedule->lane_count; lane++)
        rows[lane] = bm_schedule_rows_before(schedule, &schedule->lanes[lane], earliest_unfinished(dealer, lane));
    pthread_mutex_unlock(&dealer->lock);
}
