#include "engine/waves.h"

#include "base/sizes.h"
#include "base/sort.h"

#include <stdlib.h>

enum {
    ROUNDING_ROWS = 3,
    RANK_EXPERTS = 8, /* with fewer between two meetings, ranks wait long for each other */
    SMALL_WAVE = 32   /* the end of a larger one leaves threads idle for little of its time */
};

/* A token meets one expert of a wave, on average. Experts that share a wave cannot cancel each other's errors. */
static bm_routes routing_of(const bm_pass *pass, const bm_step *step) {
    const int64_t chosen = step->in[BM_IN_CHOICES].width;
    return (bm_routes){.tokens = pass->sequences * pass->length,
                       chosen,
                       step->experts,
                       bm_ceil_div(step->experts, chosen),
                       pass->filler_rows};
}

int64_t bm_waves_floats(const bm_pass *pass, const bm_step *step, int threads) {
    const bm_routes routing = routing_of(pass, step);
    return bm_max(pass->streams, 1) * bm_routes_floats(&routing) + threads * step->out.width;
}

bool bm_waves_open(bm_waves *waves, const bm_tape *choices, const bm_tape *shares, bm_error *err) {
    bool ok = true;
    for (int s = 0; ok && s < waves->streams; s++) {
        waves->routings[s] = routing_of(waves->pass, waves->step);
        waves->routings[s].space = waves->pass->loader->space;
        ok = bm_routes_read(&waves->routings[s], &choices[s], &shares[s], err);
    }
    return ok;
}

void bm_waves_close(bm_waves *waves) {
    for (int s = 0; s < waves->streams; s++)
        bm_routes_free(&waves->routings[s]);
}

int64_t bm_waves_most_rows(const bm_waves *waves) {
    int64_t most = 0;
    for (int s = 0; s < waves->streams; s++)
        for (int32_t expert = 0; expert < waves->step->experts; expert++)
            most = bm_max(most, bm_routes_rows(&waves->routings[s], expert).count);
    return most;
}

/* ---- Results ---- */

typedef struct {
    int32_t expert;
    int64_t rows;
    int rank; /* that runs it */
} task;

typedef struct bm_running_waves {
    const bm_waves *waves;
    bm_expert_work *work;
    void *context;
    const bm_tape *sums;
    int workers;
    int64_t size;                    /* experts in a wave; 1 where nothing runs at once and no hook can tell */
    bm_tape results[BM_MAX_STREAMS]; /* the routed rows of the wave's experts, in their order */

    task *tasks;   /* every expert, wave by wave, and in each those with the most rows first */
    int32_t start; /* the first of them in the pool's current call */
    bool overlaps; /* all are in one call, so a thread that has no more of one wave starts on the next */

    atomic_int finished; /* experts, which wait for earlier waves before they count */
    pthread_mutex_t lock;
    pthread_cond_t changed;
    int32_t added, failed; /* the first expert of the first wave that is not in the sums; and that has failed */
} running;

static int32_t first_of(const running *r, int32_t expert) {
    return (int32_t)bm_round_down(expert, r->size);
}

static int32_t end_of(const running *r, int32_t first) {
    return (int32_t)bm_min(first + r->size, r->waves->step->experts);
}

static int64_t rows_between(const bm_routes *routing, int64_t first, int64_t end) {
    int64_t rows = 0;
    for (int64_t expert = first; expert < bm_min(end, routing->experts); expert++)
        rows += routing->routed[expert];
    return rows;
}

/* The most routed rows in a wave of this size. */
static int64_t wave_rows(const bm_routes *routing, int64_t size) {
    int64_t most = 0;
    for (int64_t first = 0; first < routing->experts; first += size)
        most = bm_max(most, rows_between(routing, first, first + size));
    return most;
}

static bm_tape results_of(const running *r, int stream, int32_t expert) {
    const bm_routes *routing = &r->waves->routings[stream];
    return bm_tape_part(&r->results[stream], rows_between(routing, first_of(r, expert), expert),
                        routing->routed[expert]);
}

typedef struct {
    const bm_tape *sum;
    float gain;
    bm_expert_rows rows;
} adding;

static bool add_stretch(void *context, int64_t first, const bm_view *views, bm_error *err) {
    const adding *a = context;
    return bm_tape_add_rows(a->sum, a->rows.tokens + first, a->gain, a->rows.shares + first, views[0], err);
}

static bool add_results(const running *r, int32_t first, bm_error *err) {
    bool ok = true;
    for (int s = 0; s < r->waves->streams; s++)
        for (int32_t expert = first; ok && expert < end_of(r, first); expert++) {
            const bm_tape results = results_of(r, s, expert);
            adding a = {&r->sums[s], r->waves->step->gain, bm_routes_rows(&r->waves->routings[s], expert)};
            ok = !results.rows || bm_sweep_run(&(bm_sweep){{&results}, .on_device = true}, add_stretch, &a, err);
        }
    return bm_device_finish(&r->sums->space->device, ok, err);
}

/* ---- Running ---- */

bool bm_waves_wait(const bm_waves *waves, int32_t expert, bm_error *err) {
    running *r = waves->running;
    const int32_t first = first_of(r, expert);
    pthread_mutex_lock(&r->lock);
    while (r->added < first && r->failed >= first)
        pthread_cond_wait(&r->changed, &r->lock);
    const bool ok = r->added >= first;
    pthread_mutex_unlock(&r->lock);
    return ok || bm_fail(err, BITMILL_CANCELLED, "an earlier expert has failed"); /* the pool reports that one */
}

/* The last of a wave to finish adds it. */
static bool finish_expert(running *r, int32_t expert, bool ok, bm_error *err) {
    const int32_t first = first_of(r, expert), end = end_of(r, first);
    const bool last = ok && atomic_fetch_add(&r->finished, 1) + 1 == end;
    ok = ok && (!last || add_results(r, first, err));
    pthread_mutex_lock(&r->lock);
    if (!ok)
        r->failed = (int32_t)bm_min(r->failed, first);
    else if (last)
        r->added = end;
    pthread_cond_broadcast(&r->changed);
    pthread_mutex_unlock(&r->lock);
    return ok;
}

static bool run_expert(void *context, int64_t index, int worker, bm_error *err) {
    running *r = context;
    const task *one = &r->tasks[r->start + index];
    const bm_team *team = r->waves->pass->team;
    if (team && one->rank != team->ranks.own)
        return true;
    bm_tape results[BM_MAX_STREAMS];
    for (int s = 0; s < r->waves->streams; s++)
        results[s] = results_of(r, s, one->expert);
    const bm_device *device = &r->sums->space->device;
    const bool ok = bm_device_use_queue(device, worker, err) &&
                    bm_device_finish(device, r->work(r->context, one->expert, worker, results, err), err);
    return r->overlaps ? finish_expert(r, one->expert, ok && bm_waves_wait(r->waves, one->expert, err), err) : ok;
}

static int by_rows(const void *a, const void *b) {
    const task *x = a, *y = b;
    return x->rows != y->rows ? (x->rows < y->rows ? 1 : -1) : x->expert - y->expert;
}

/* The rank with the least work among the `count` tasks that are dealt already; of equals, not the leader. Rounding an
 * expert takes about as long as ROUNDING_ROWS tokens for each of its inputs. */
static int idlest_rank(const bm_waves *waves, const task *dealt, int32_t count) {
    const int64_t fixed = waves->pass->in_waves ? ROUNDING_ROWS * waves->step->out.width : 1;
    int64_t least = INT64_MAX;
    int idlest = BM_LEADER;
    for (int rank = 0; waves->pass->team && rank < waves->pass->team->ranks.count; rank++) {
        int64_t work = 0;
        for (const task *one = dealt; one < dealt + count; one++)
            work += one->rank == rank ? fixed + one->rows : 0;
        idlest = work <= least ? rank : idlest;
        least = bm_min(least, work);
    }
    return idlest;
}

static bool exchange_results(const running *r, bm_error *err) {
    const bm_pass *pass = r->waves->pass;
    bool ok = true;
    for (const task *one = r->tasks + r->start; one < r->tasks + end_of(r, r->start); one++)
        for (int s = 0; ok && s < r->waves->streams; s++) {
            const bm_tape results = results_of(r, s, one->expert);
            ok = bm_tape_send(&results, one->rank, BM_ALL_RANKS, err);
        }
    int64_t largest = pass->team->largest;
    float *buffer = NULL;
    ok = ok && bm_team_highest(pass->team, &largest, err) &&
         (buffer = bm_take(r->sums->space, bm_ceil_div(largest, sizeof *buffer), err)) &&
         bm_team_deliver(pass->team, buffer, pass->hook.receive, pass->hook.context, err);
    bm_give(r->sums->space, buffer);
    return ok;
}

/* A hook that sees experts one by one sees them in order, and has waves of one. */
static void list_tasks(const running *r) {
    for (int32_t first = 0; first < r->waves->step->experts; first = end_of(r, first)) {
        for (int32_t i = first; i < end_of(r, first); i++)
            r->tasks[i] = (task){i, .rows = bm_routes_rows(r->waves->routings, i).count};
        bm_sort(r->tasks + first, (size_t)(end_of(r, first) - first), sizeof *r->tasks, by_rows);
        for (int32_t i = first; i < end_of(r, first); i++)
            r->tasks[i].rank = idlest_rank(r->waves, r->tasks + first, i - first);
    }
}

static bool run_all(running *r, bm_error *err) {
    bm_pool *pool = r->sums->space->machine->pool;
    const int32_t experts = r->waves->step->experts;
    list_tasks(r);
    if (!bm_device_finish(&r->sums->space->device, true, err))
        return false;
    if (r->overlaps)
        return bm_pool_run_on(pool, r->workers, experts, run_expert, r, err);
    bool ok = true;
    for (; ok && r->start < experts; r->added = r->start = end_of(r, r->start))
        ok = bm_pool_run_on(pool, r->workers, end_of(r, r->start) - r->start, run_expert, r, err) &&
             (!r->waves->pass->team || exchange_results(r, err)) && add_results(r, r->start, err);
    return ok;
}

/* ---- Threads and memory ---- */

/* A loader that is still filling, or replaces operands, serves one thread. */
static bool can_run_at_once(const bm_pass *pass) {
    const bm_hook *hook = &pass->hook;
    const bm_loader *loader = pass->loader;
    return (!loader->kept || loader->preloaded) && !loader->substitute &&
           (hook->at_once || !(hook->product || hook->gradient || hook->expert_output));
}

/* Ranks meet after each wave. */
static bool may_overlap(const bm_waves *waves) {
    return !waves->pass->team && waves->routings->wave <= SMALL_WAVE;
}

/* Only experts that cancel each other's errors need the routing's own size. */
static int64_t wave_size(const bm_waves *waves) {
    const bm_pass *pass = waves->pass;
    return bm_max(waves->routings->wave, pass->team && !pass->in_waves ? RANK_EXPERTS * pass->team->ranks.count : 1);
}

static int widen(const bm_waves *waves, bm_thread_needs needs, int64_t width) {
    bm_workspace *space = waves->pass->loader->space;
    const int64_t size = wave_size(waves);
    int64_t results = 0;
    for (int s = 0; s < waves->streams; s++)
        results += bm_claim_bytes(wave_rows(&waves->routings[s], size) * width);
    const int64_t own = may_overlap(waves) ? waves->step->experts
                                           : bm_ceil_div(size, waves->pass->team ? waves->pass->team->ranks.count : 1);
    return bm_workspace_widen(space, (int)bm_min(bm_pool_size(space->machine->pool), own), needs,
                              results + waves->pass->loader->left_free);
}

bool bm_waves_run(bm_waves *waves, bm_thread_needs needs, bm_expert_work *work, void *context, const bm_tape *sums,
                  bm_error *err) {
    const bm_pass *pass = waves->pass;
    bm_workspace *space = pass->loader->space;
    const int32_t experts = waves->step->experts;
    needs.reserve += pass->hook.needs.reserve;
    needs.outside += pass->hook.needs.outside;
    running r = {waves,
                 work,
                 context,
                 sums,
                 .workers = can_run_at_once(pass) ? widen(waves, needs, sums->width) : 1,
                 .lock = PTHREAD_MUTEX_INITIALIZER,
                 .changed = PTHREAD_COND_INITIALIZER,
                 .failed = experts};
    r.overlaps = r.workers > 1 && may_overlap(waves);
    waves->running = &r;
    r.size = pass->in_waves || pass->team || r.workers > 1 ? wave_size(waves) : 1;
    bool ok = (r.tasks = bm_allocate(experts, sizeof *r.tasks, err)) != NULL;
    for (int s = 0; ok && s < waves->streams; s++)
        ok = bm_tape_open_on_device(&r.results[s], space, wave_rows(&waves->routings[s], r.size), sums->width, err);
    ok = ok && run_all(&r, err);
    waves->running = NULL;
    pthread_cond_destroy(&r.changed);
    for (int s = 0; s < waves->streams; s++)
        bm_tape_close(&r.results[s]);
    free(r.tasks);
    bm_workspace_narrow(space, r.workers, needs);
    return ok;
}
