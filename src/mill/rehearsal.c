#include "mill/rehearsal.h"

#include "base/sizes.h"
#include "mill/piece.h"
#include "mill/rounder.h"
#include "mill/ruin.h"

#include <math.h>
#include <stdlib.h>

enum { WINDOW_BYTES = 1024 * 1024 };

typedef struct rehearsal rehearsal;
typedef bool visitor(const rehearsal *work, bm_worker *worker, const bm_piece *matrix, bm_error *err);

struct rehearsal {
    const bm_plan *plan;
    const bm_machine *machine;
    bm_worker *workers;
    int count;
    bm_ruin *ruin;
    double *peaks; /* by item. In the end a leader's is that of all the items that share its tensor scale */
    visitor *visit;
};

static bool measure(const rehearsal *work, bm_worker *worker, const bm_piece *matrix, bm_error *err) {
    double peak = 0, *own = &work->peaks[matrix->item - work->plan->items.items];
    if (!bm_piece_measure(worker, matrix, &peak, err))
        return false;
    *own = fmax(*own, peak);
    return bm_ruin_add(work->ruin, matrix->item, matrix->slab, &(bm_erasure){.peak = (float)peak}, err);
}

static bool round_sample(const rehearsal *work, bm_worker *worker, const bm_piece *matrix, bm_error *err) {
    const bm_item *item = matrix->item;
    worker->seen = (bm_erasure){0};
    for (int64_t row = 0; row < matrix->count; row += matrix->cuts.least) {
        bm_tile tile = bm_tile_at(worker->buffers[BM_TILE_BUFFER].data, &item->encoding.grid,
                                  bm_min(matrix->cuts.least, matrix->count - row), item->slabs->cols);
        if (bm_sample_meets(matrix->count, row, tile.rows) &&
            !bm_round_rows(worker, matrix, row, work->peaks[item->leader], &tile, err))
            return false;
    }
    worker->seen.rows = matrix->count;
    return bm_ruin_add(work->ruin, item, matrix->slab, &worker->seen, err);
}

static bool visit_item(void *context, int64_t index, int worker, bm_error *err) {
    const rehearsal *work = context;
    const bm_item *item = &work->plan->items.items[index];
    for (int64_t slab = 0; item->action == BM_ROUND && slab < item->slab_count; slab++) {
        bm_piece matrix = {item, bm_cuts_for(work->plan, item, (bm_allowance){0}), slab, .count = item->slabs->rows};
        if (!work->visit(work, &work->workers[worker], &matrix, err) ||
            !bm_progress_add(work->machine->observer, 0, err))
            return false;
    }
    return true;
}

static bool visit_matrices(rehearsal *work, visitor *visit, bm_error *err) {
    work->visit = visit;
    return bm_pool_run_on(work->machine->pool, work->count, (int64_t)work->plan->items.count, visit_item, work, err);
}

/* As many as fit into half of the room, each with buffers for any item. */
static bool make_workers(rehearsal *work, bm_error *err) {
    const bm_plan *plan = work->plan;
    int64_t most[BM_BUFFER_KINDS] = {0}, each = 0;
    for (const bm_item *item = plan->items.items; item < plan->items.items + plan->items.count; item++)
        if (item->action == BM_ROUND)
            bm_piece_needs(plan, item, (bm_allowance){.window = WINDOW_BYTES}, most);
    for (int kind = 0; kind < BM_BUFFER_KINDS; kind++)
        each += most[kind];
    const int64_t fitting = bm_machine_room(work->machine) / 2 / bm_max(each, 1);
    const int count = (int)bm_max(bm_min(fitting, bm_pool_size(work->machine->pool)), 1);
    bool ok = (work->workers = bm_allocate_zeroed(count, sizeof *work->workers, err)) != NULL;
    while (ok && work->count < count) {
        bm_worker *worker = &work->workers[work->count++];
        *worker = (bm_worker){.plan = plan, .kernels = work->machine->kernels};
        ok = (worker->reader = bm_reader_new(plan->source->store, worker->kernels, WINDOW_BYTES, err)) != NULL;
        for (int kind = 0; ok && kind < BM_READER_BUFFERS; kind++)
            ok = bm_buffer_reserve(&worker->buffers[kind], most[kind], err);
    }
    return ok;
}

bool bm_rehearse_rounding(const bm_plan *plan, const bm_machine *machine, bm_error *err) {
    rehearsal work = {plan, .machine = machine};
    bool ok = (work.ruin = bm_ruin_new(plan, machine->observer, err)) &&
              (work.peaks = bm_allocate_zeroed((int64_t)plan->items.count, sizeof *work.peaks, err)) &&
              make_workers(&work, err) && visit_matrices(&work, measure, err);
    for (size_t i = 0; ok && i < plan->items.count; i++) {
        double *shared = &work.peaks[plan->items.items[i].leader];
        *shared = fmax(*shared, work.peaks[i]);
    }
    ok = ok && visit_matrices(&work, round_sample, err) && bm_ruin_conclude(work.ruin, err);
    for (int i = 0; i < work.count; i++)
        bm_worker_free(&work.workers[i]);
    free(work.workers);
    bm_ruin_free(work.ruin);
    free(work.peaks);
    return ok;
}
