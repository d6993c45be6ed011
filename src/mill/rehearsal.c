#include "mill/rehearsal.h"

#include "base/sizes.h"
#include "mill/piece.h"
#include "mill/rounder.h"
#include "mill/ruin.h"

#include <math.h>
#include <stdlib.h>

enum { WINDOW_BYTES = 1024 * 1024 };

typedef struct rehearsal {
    bm_worker worker;
    bm_ruin *ruin;
    double *peaks; /* by leader: of all the items that share a tensor scale */
} rehearsal;

static bool measure(rehearsal *work, const bm_piece *matrix, bm_error *err) {
    double peak = 0, *shared = &work->peaks[matrix->item->leader];
    if (!bm_piece_measure(&work->worker, matrix, &peak, err))
        return false;
    *shared = fmax(*shared, peak);
    return bm_ruin_add(work->ruin, matrix->item, matrix->slab, &(bm_erasure){.peak = (float)peak}, err);
}

/* Measuring has grown the worker's buffers to every item's needs. */
static bool round_sample(rehearsal *work, const bm_piece *matrix, bm_error *err) {
    bm_worker *worker = &work->worker;
    const bm_item *item = matrix->item;
    worker->seen = (bm_erasure){0};
    for (int64_t row = 0; row < matrix->count; row += matrix->cuts.tile) {
        bm_tile tile = bm_tile_at(worker->buffers[BM_TILE_BUFFER].data, &item->encoding.grid,
                                  bm_min(matrix->cuts.tile, matrix->count - row), item->slabs->cols);
        if (bm_sample_meets(matrix->count, row, tile.rows) &&
            !bm_round_rows(worker, matrix, row, work->peaks[item->leader], &tile, err))
            return false;
    }
    worker->seen.rows = matrix->count;
    return bm_ruin_add(work->ruin, item, matrix->slab, &worker->seen, err);
}

static bool visit_matrices(rehearsal *work, bool (*visit)(rehearsal *, const bm_piece *, bm_error *),
                           bm_observer *observer, bm_error *err) {
    const bm_plan *plan = work->worker.plan;
    for (const bm_item *item = plan->items.items; item < plan->items.items + plan->items.count; item++) {
        for (int64_t slab = 0; item->action == BM_ROUND && slab < item->slab_count; slab++) {
            bm_piece matrix = {item, bm_cuts_for(plan, item, (bm_allowance){0}), slab, .count = item->slabs->rows};
            if (!visit(work, &matrix, err) || !bm_progress_add(observer, 0, err))
                return false;
        }
    }
    return true;
}

bool bm_rehearse_rounding(const bm_plan *plan, const bm_machine *machine, bm_error *err) {
    rehearsal work = {.worker = {.plan = plan, .kernels = machine->kernels}};
    bool ok = (work.worker.reader = bm_reader_new(plan->source->store, machine->kernels, WINDOW_BYTES, err)) &&
              (work.ruin = bm_ruin_new(plan, machine->observer, err)) &&
              (work.peaks = bm_allocate_zeroed((int64_t)plan->items.count, sizeof *work.peaks, err)) &&
              visit_matrices(&work, measure, machine->observer, err) &&
              visit_matrices(&work, round_sample, machine->observer, err) && bm_ruin_conclude(work.ruin, err);
    bm_worker_free(&work.worker);
    bm_ruin_free(work.ruin);
    free(work.peaks);
    return ok;
}
