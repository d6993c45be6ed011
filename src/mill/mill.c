#include "mill/mill.h"

#include "base/quantity.h"
#include "base/sizes.h"
#include "base/system.h"
#include "mill/lookahead.h"
#include "mill/queue.h"
#include "mill/ruin.h"

#include <stdlib.h>

/* Larger reads and writes gain nothing; below the fair size, scattered ones cost more than a thread brings. */
#define MOST_STAGING (32 * BM_MIB)
#define FAIR_STAGING (4 * BM_MIB)
#define LEAST_STAGING (256 * BM_KIB)

#define SECONDS_BETWEEN_RECORDS 2.0

/* How the memory is spent. */
typedef struct budget {
    bm_allowance allowance;
    int workers;
    bm_lookahead lookahead;
} budget;

typedef struct mill {
    const bm_milling *milling;
    bm_output *output;
    bm_watch watch;
    budget budget;
    bm_schedule schedule;
    bm_worker *workers;
    bm_queue *queue;
    bm_ruin *ruin;

    pthread_mutex_t recording; /* guards `recorded_at`; no thread waits for it */
    double recorded_at, record_seconds;
} mill;

static int64_t worker_bytes(const bm_plan *plan, bm_allowance allowance) {
    int64_t bytes[BM_BUFFER_KINDS] = {0}, total = 0;
    for (size_t i = 0; i < plan->items.count; i++)
        bm_piece_needs(plan, &plan->items.items[i], allowance, bytes);
    for (int kind = 0; kind < BM_BUFFER_KINDS; kind++)
        total += bytes[kind];
    /* A reader has several buffers, which different matrices may stretch; and the allocator does not always return a
     * buffer that was outgrown. */
    return total + bytes[BM_READER_BUFFERS] + (total - bytes[BM_READER_BUFFERS]) / 4 + 1;
}

/* A second staging buffer is the first thing to go when memory is short, and is of no use to a lone thread. */
static bm_allowance allowance_of(int64_t staging, int threads) {
    return (bm_allowance){.staging = staging, .window = staging / 2, .defers = threads > 1 && staging > FAIR_STAGING};
}

/* Buffers shrink to a fair size, then the threads grow fewer, and then the last one's buffers shrink on. */
static bool fit_memory(const bm_plan *plan, const bm_machine *machine, budget *fit, bm_error *err) {
    /* The schedule, and at the end the index. */
    int64_t fixed =
        (int64_t)(plan->items.count * 5 * sizeof(bm_task_group) + plan->tensors.count * 256) + bm_ruin_bytes(plan);
    int64_t room = bm_machine_room(machine) - fixed, each = 0, workers = 0;
    int threads = bm_pool_size(machine->pool);
    fit->lookahead = bm_lookahead_for(plan, room, worker_bytes(plan, allowance_of(LEAST_STAGING, threads)), threads);
    room -= fit->lookahead.memory;
    for (int64_t staging = MOST_STAGING; staging >= LEAST_STAGING; staging /= 2) {
        fit->allowance = allowance_of(staging, threads);
        each = worker_bytes(plan, fit->allowance);
        workers = bm_min(bm_min(threads, room / each), bm_lookahead_threads(&fit->lookahead, plan, fit->allowance));
        if (workers == threads || (staging <= FAIR_STAGING && workers > 0))
            break;
    }
    fit->workers = (int)bm_max(1, workers);
    return each <= room ||
           bm_machine_require(machine, fixed + each + fit->lookahead.memory,
                              fit->lookahead.memory ? "streaming this model" : "writing this model", err);
}

static bool read_record_seconds(double *seconds, bm_error *err) {
    const char *given = getenv("BITMILL_RECORD_SECONDS");
    *seconds = SECONDS_BETWEEN_RECORDS;
    return !given || !*given || bm_parse_positive(given, seconds, err) || bm_fail_within(err, "BITMILL_RECORD_SECONDS");
}

bool bm_mill_check(const bm_plan *plan, const bm_machine *machine, bm_error *err) {
    budget fit;
    double seconds = 0;
    return read_record_seconds(&seconds, err) && fit_memory(plan, machine, &fit, err);
}

static bool prepare(mill *work, bm_error *err) {
    const bm_milling *milling = work->milling;
    const bm_plan *plan = milling->plan;
    bm_progress_record progress = bm_output_progress(work->output);
    bm_assignment assignment = {milling->part, milling->parts, progress.rows};
    bool spread = !bm_store_is_remote(plan->source->store); /* what is fetched ahead comes in one order */
    if (!read_record_seconds(&work->record_seconds, err) || !fit_memory(plan, milling->machine, &work->budget, err) ||
        !bm_schedule_make(&work->schedule, plan, assignment, work->budget.allowance, err) ||
        !(work->queue = bm_queue_new(&work->schedule, work->budget.workers, spread, err)) ||
        !(work->ruin = bm_ruin_new(plan, milling->machine->observer, err)) ||
        !(work->workers = bm_allocate_zeroed(work->budget.workers, sizeof *work->workers, err)))
        return false;
    for (int i = 0; i < work->budget.workers; i++) {
        work->workers[i] = (bm_worker){.plan = plan,
                                       .output = work->output,
                                       .kernels = milling->machine->kernels,
                                       .statistics = milling->statistics,
                                       .losses = milling->losses,
                                       .defers = work->budget.allowance.defers};
        if (!(work->workers[i].reader =
                  bm_reader_new(plan->source->store, milling->machine->kernels, work->budget.allowance.window, err)))
            return false;
        bm_reader_watch(work->workers[i].reader, &work->watch);
    }
    work->watch.store = plan->source->store;
    work->watch.observer = milling->machine->observer;
    return bm_lookahead_start(&work->budget.lookahead, plan, &work->schedule, err);
}

static bool record(mill *work, bm_error *err) {
    bm_progress_record progress = bm_output_progress(work->output);
    bm_queue_progress(work->queue, progress.rows);
    for (size_t i = 0; work->milling->losses && i < work->milling->plan->items.count; i++)
        progress.fidelity = (int)bm_max(progress.fidelity, atomic_load(&work->milling->losses[i]));
    progress.fidelity = bm_ruin_is_found(work->ruin) ? BM_RUINED : progress.fidelity;
    return bm_output_record(work->output, progress, err);
}

static bool record_if_due(mill *work, bm_error *err) {
    if (pthread_mutex_trylock(&work->recording) != 0)
        return true;
    bool due = bm_seconds() - work->recorded_at >= work->record_seconds, ok = !due || record(work, err);
    if (due)
        work->recorded_at = bm_seconds();
    pthread_mutex_unlock(&work->recording);
    return ok;
}

static bool fail_task(mill *work, int64_t task, const bm_error *err) {
    bm_queue_fail(work->queue, task, err);
    return false;
}

/* False if the task is left undone: it failed, or another did that it had to wait for. */
static bool run_task(mill *work, bm_worker *worker, int64_t task) {
    bm_observer *observer = work->milling->machine->observer;
    bm_piece piece;
    bm_error err;
    double measure = 0;
    const bm_task_group *task_group = bm_schedule_task(&work->schedule, task, &piece);
    if (task_group->measures) {
        if (!bm_piece_measure(worker, &piece, &measure, &err) || !bm_progress_add(observer, 0, &err))
            return fail_task(work, task, &err);
        bm_queue_report(work->queue, task_group, measure);
        return true;
    }
    if (!piece.count)
        return true;
    bool tuned_tiles =
        work->milling->tuned_tiles && bm_tuned_tiles_has(work->milling->tuned_tiles, piece.item, piece.slab);
    if (!tuned_tiles && bm_item_needs_measure(piece.item) && !bm_queue_await(work->queue, task_group, &measure))
        return false;
    worker->seen = (bm_erasure){0};
    return ((tuned_tiles ? bm_piece_write_input_scale(worker, &piece, &err)
                         : bm_piece_write(worker, &piece, measure, &err)) &&
            bm_ruin_add(work->ruin, piece.item, piece.slab, &worker->seen, &err) &&
            bm_progress_add(observer, piece.count * bm_row_cost(piece.item), &err) && record_if_due(work, &err)) ||
           fail_task(work, task, &err);
}

/* Failures go to the queue, which stops the other threads. */
static bool run_thread(void *context, int64_t index, int unused, bm_error *err) {
    (void)unused;
    mill *work = context;
    bm_worker *worker = &work->workers[index];
    for (bool going = true; going;) {
        int64_t deferred = worker->deferred.item ? worker->deferred.task : BM_NO_TASK;
        int64_t task = bm_queue_next(work->queue, (int)index, deferred);
        if (task != BM_NO_TASK)
            going = run_task(work, worker, task);
        else
            going = deferred != BM_NO_TASK && (bm_worker_flush(worker, err) || fail_task(work, deferred, err));
    }
    return true;
}

static bool run(mill *work, bm_error *err) {
    const bm_machine *machine = work->milling->machine;
    int64_t rounded_again = 0, rescaled = 0;
    bm_error ignored;
    bm_progress_start(machine->observer, "writing", "bytes", work->schedule.bytes);
    work->recorded_at = bm_seconds();
    bm_pool_run_on(machine->pool, work->budget.workers, work->budget.workers, run_thread, work, &ignored);
    if (!bm_queue_succeeded(work->queue, err) || !bm_ruin_conclude(work->ruin, err)) {
        record(work, &ignored);
        return false;
    }
    for (int i = 0; i < work->budget.workers; i++) {
        rounded_again += work->workers[i].rows_rounded_again;
        rescaled += work->workers[i].rows_rescaled;
    }
    bm_lookahead_end(work->milling->plan);
    if (rescaled)
        bm_warn(machine->observer,
                "the source has fused modules with unequal tensor scales, so the block scales of %s rows were rounded "
                "again under the largest",
                bm_show_count(rescaled).text);
    if (rounded_again)
        bm_warn(machine->observer, "%s rows were rounded again, because %s cannot hold their scales or zero points",
                bm_show_count(rounded_again).text, work->milling->plan->format->name);
    return !(work->milling->losses || bm_ruin_is_found(work->ruin)) || record(work, err);
}

bool bm_mill_run(const bm_milling *milling, bm_output *output, bm_error *err) {
    mill work = {.milling = milling, .output = output, .recording = PTHREAD_MUTEX_INITIALIZER};
    bool ok = bm_output_progress(output).done || (prepare(&work, err) && run(&work, err));
    for (int i = 0; work.workers && i < work.budget.workers; i++)
        bm_worker_free(&work.workers[i]);
    bm_queue_free(work.queue);
    bm_ruin_free(work.ruin);
    pthread_mutex_destroy(&work.recording);
    free(work.workers);
    free(work.schedule.task_groups.items);
    return ok;
}
