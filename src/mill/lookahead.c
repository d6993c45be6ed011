#include "mill/lookahead.h"

#include "base/sizes.h"
#include "source/stretches.h"

#include <stdlib.h>

bm_lookahead bm_lookahead_for(const bm_plan *plan, int64_t room, int64_t reserved, int threads) {
    bm_lookahead lookahead = {0};
    if (!bm_store_is_remote(plan->source->store))
        return lookahead;
    for (const bm_item *item = plan->items.items; item < plan->items.items + plan->items.count; item++)
        lookahead.swept = bm_max(lookahead.swept, bm_matrix_swept_bytes(item->slabs));
    int64_t spare = bm_min(bm_max((room - reserved - lookahead.swept) / 2, BM_LEAST_READ_AHEAD), BM_MOST_READ_AHEAD);
    lookahead.memory = lookahead.swept + spare;
    lookahead.shape = bm_read_ahead_shape_for(lookahead.memory, lookahead.swept, threads);
    return lookahead;
}

int64_t bm_lookahead_threads(const bm_lookahead *lookahead, const bm_plan *plan, bm_allowance allowance) {
    if (!lookahead->memory)
        return INT64_MAX;
    int64_t task_bytes = bm_max(lookahead->swept, 1);
    for (const bm_item *item = plan->items.items; item < plan->items.items + plan->items.count; item++) {
        int64_t rows = bm_min(item->slabs->rows, bm_cuts_for(plan, item, allowance).piece);
        task_bytes = bm_max(task_bytes, rows * bm_row_cost(item));
    }
    /* Half the history is slack, for threads that lag and pieces that do not fill their slots. */
    return bm_max(lookahead->swept > 0, bm_read_ahead_history(lookahead->shape) / 2 / task_bytes);
}

bool bm_lookahead_start(const bm_lookahead *lookahead, const bm_plan *plan, const bm_schedule *schedule,
                        bm_error *err) {
    if (!lookahead->memory)
        return true;
    bm_store *store = plan->source->store;
    bm_stretches stretches = {0};
    bool ok = true;
    for (int64_t task = 0; ok && task < schedule->tasks; task++) {
        bm_piece piece;
        const bm_task_group *task_group = bm_schedule_task(schedule, task, &piece);
        if (!piece.count || (task_group->measures && bm_item_has_measure(piece.item)))
            continue;
        bm_matrix rows = bm_matrix_rows(piece.item->slabs[piece.slab], piece.first, piece.count, 1);
        ok = bm_matrix_add_stretches(store, &rows, &stretches, err);
    }
    ok = ok && bm_store_expect(store, &stretches, lookahead->shape, err);
    free(stretches.items);
    return ok;
}

void bm_lookahead_end(const bm_plan *plan) {
    bm_error unused;
    bm_store_expect(plan->source->store, &(bm_stretches){0}, (bm_read_ahead_shape){0}, &unused);
}
