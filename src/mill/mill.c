#include "mill/mill.h"

#include "base/quantity.h"
#include "base/sizes.h"
#include "mill/schedule.h"

#include <stdlib.h>

/* Beyond these, larger reads and writes gain nothing. */
#define MOST_STAGING (32 * BM_MIB)
#define LEAST_STAGING (256 * BM_KIB)

/* What is known of the items that share a tensor scale. */
typedef struct scale_group {
    int64_t unmeasured; /* tasks */
    float measure;
} scale_group;

struct bm_mill {
    const bm_plan *plan;
    const bm_machine *machine;
    bm_allowance allowance;
    bm_schedule schedule;
    int worker_count;
    bm_worker *workers;

    pthread_mutex_t lock; /* guards what follows; taken twice a piece, and only for items that are measured */
    pthread_cond_t measured;
    scale_group *groups; /* by the index of their leader */
    bool failed;
};

static int64_t worker_bytes(const bm_plan *plan, bm_allowance allowance) {
    int64_t bytes[BM_BUFFER_KINDS] = {0};
    for (size_t i = 0; i < plan->items.count; i++)
        bm_piece_needs(&plan->items.items[i], allowance, bytes);
    /* A reader has several buffers, and different matrices may stretch different ones. */
    return bytes[BM_VALUES_BUFFER] + bytes[BM_TILE_BUFFER] + bytes[BM_STAGING_BUFFER] + 2 * bytes[BM_READER_BUFFERS];
}

/* Buffers shrink first, and then the number of threads. */
static bool fit_memory(bm_mill *mill, bm_error *err) {
    const bm_plan *plan = mill->plan;
    /* The schedule, and at the end the index. */
    int64_t fixed =
        (int64_t)(plan->items.count * (4 * sizeof(bm_step) + sizeof(scale_group)) + plan->tensors.count * 256);
    int64_t room = bm_machine_room(mill->machine) - fixed, each = 0;
    int threads = bm_pool_size(mill->machine->pool);
    for (int64_t staging = MOST_STAGING; staging >= LEAST_STAGING; staging /= 2) {
        mill->allowance = (bm_allowance){.staging = staging, .window = staging / 2};
        each = worker_bytes(plan, mill->allowance);
        each += each / 4 + 1; /* the allocator does not always return a buffer that was outgrown */
        if (each <= room / threads)
            break;
    }
    mill->worker_count = (int)bm_max(1, bm_min(threads, room / each));
    return each <= room || bm_machine_require(mill->machine, fixed + each, "writing this model", err);
}

static bool make_workers(bm_mill *mill, bm_error *err) {
    if (!(mill->workers = bm_allocate_zeroed(mill->worker_count, sizeof *mill->workers, err)))
        return false;
    for (int i = 0; i < mill->worker_count; i++) {
        bm_worker *worker = &mill->workers[i];
        worker->plan = mill->plan;
        worker->kernels = mill->machine->kernels;
        if (!(worker->reader = bm_reader_new(mill->plan->source->store, worker->kernels, mill->allowance.window, err)))
            return false;
    }
    return true;
}

bm_mill *bm_mill_new(const bm_plan *plan, const bm_machine *machine, bm_error *err) {
    bm_mill *mill = bm_allocate_zeroed(1, sizeof *mill, err);
    if (!mill)
        return NULL;
    mill->plan = plan;
    mill->machine = machine;
    pthread_mutex_init(&mill->lock, NULL);
    pthread_cond_init(&mill->measured, NULL);
    if (fit_memory(mill, err) && make_workers(mill, err) &&
        bm_schedule_make(&mill->schedule, plan, mill->allowance, err) &&
        (mill->groups = bm_allocate_zeroed((int64_t)plan->items.count, sizeof *mill->groups, err)))
        return mill;
    bm_mill_free(mill);
    return NULL;
}

void bm_mill_free(bm_mill *mill) {
    if (!mill)
        return;
    for (int i = 0; mill->workers && i < mill->worker_count; i++) {
        bm_reader_free(mill->workers[i].reader);
        for (int kind = 0; kind < BM_READER_BUFFERS; kind++)
            free(mill->workers[i].buffers[kind].data);
    }
    pthread_cond_destroy(&mill->measured);
    pthread_mutex_destroy(&mill->lock);
    free(mill->workers);
    free(mill->groups);
    free(mill->schedule.steps.items);
    free(mill);
}

/* Progress counts the source's bytes. */
static int64_t row_cost(const bm_item *item) {
    return bm_max(1, bm_weight_share(item->weight, item->slabs->cols));
}

static bool measure_piece(bm_mill *mill, bm_worker *worker, const bm_piece *piece, bm_error *err) {
    scale_group *group = &mill->groups[piece->item->leader];
    float measure = 0;
    bool ok = bm_piece_measure(worker, piece, &measure, err);
    pthread_mutex_lock(&mill->lock);
    group->measure = measure > group->measure ? measure : group->measure;
    mill->failed |= !ok;
    if (!--group->unmeasured || !ok)
        pthread_cond_broadcast(&mill->measured);
    pthread_mutex_unlock(&mill->lock);
    return ok;
}

/* Tasks start in order, so those that measure the group are running or done. False if one of them failed. */
static bool await_measure(bm_mill *mill, const bm_item *item, float *measure) {
    const scale_group *group = &mill->groups[item->leader];
    pthread_mutex_lock(&mill->lock);
    while (group->unmeasured && !mill->failed)
        pthread_cond_wait(&mill->measured, &mill->lock);
    bool ok = !mill->failed;
    *measure = group->measure;
    pthread_mutex_unlock(&mill->lock);
    return ok;
}

static bool run_task(void *context, int64_t task, int worker, bm_error *err) {
    bm_mill *mill = context;
    bm_piece piece;
    float measure = 0;
    if (bm_schedule_task(&mill->schedule, task, &piece)->measures)
        return measure_piece(mill, &mill->workers[worker], &piece, err) &&
               bm_progress_add(mill->machine->observer, 0, err);
    if (bm_item_needs_measure(piece.item) && !await_measure(mill, piece.item, &measure))
        return true; /* the task that failed reports it */
    return bm_piece_write(&mill->workers[worker], &piece, measure, err) &&
           bm_progress_add(mill->machine->observer, piece.count * row_cost(piece.item), err);
}

bool bm_mill_run(bm_mill *mill, const bm_output *output, bm_error *err) {
    int64_t cost = 0, rounded_again = 0;
    for (size_t i = 0; i < mill->schedule.steps.count; i++) {
        const bm_step *step = &mill->schedule.steps.items[i];
        if (step->measures)
            mill->groups[step->item->leader].unmeasured += step->tasks;
        else
            cost += bm_item_rows(step->item) * row_cost(step->item);
    }
    for (int i = 0; i < mill->worker_count; i++)
        mill->workers[i].output = output;
    bm_progress_start(mill->machine->observer, "writing", "bytes", cost);
    if (!bm_pool_run_on(mill->machine->pool, mill->worker_count, mill->schedule.tasks, run_task, mill, err))
        return false;
    for (int i = 0; i < mill->worker_count; i++)
        rounded_again += mill->workers[i].rows_rounded_again;
    if (rounded_again)
        bm_warn(mill->machine->observer,
                "%s rows were rounded again, because %s cannot hold their scales or zero points",
                bm_show_count(rounded_again).text, mill->plan->format->name);
    return true;
}
