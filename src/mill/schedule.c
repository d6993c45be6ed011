#include "mill/schedule.h"

#include "base/sizes.h"

#include <stdlib.h>

static int64_t pieces_per_slab(const bm_step *step) {
    return bm_ceil_div(step->item->slabs->rows, step->cuts.piece);
}

static bool add_step(bm_schedule *schedule, const bm_item *item, bool measures, bm_allowance allowance, bm_error *err) {
    if (!item->slabs->rows)
        return true;
    bm_step *step = BM_PUSH(&schedule->steps, err);
    if (!step)
        return false;
    *step = (bm_step){item, bm_cuts_for(item, allowance), measures, schedule->tasks, 1};
    if (!measures || item->action != BM_REPACK) /* a stored tensor scale comes with any row */
        step->tasks = item->slab_count * pieces_per_slab(step);
    schedule->tasks += step->tasks;
    return true;
}

/* For each item, the next that shares its tensor scale, or 0. */
static int32_t *link_groups(const bm_plan *plan, bm_error *err) {
    int32_t *next = bm_allocate_zeroed((int64_t)plan->items.count, sizeof *next, err);
    for (size_t i = plan->items.count; next && i-- > 0;) {
        int32_t leader = plan->items.items[i].leader;
        if (leader != (int32_t)i) {
            next[i] = next[leader];
            next[leader] = (int32_t)i;
        }
    }
    return next;
}

bool bm_schedule_make(bm_schedule *schedule, const bm_plan *plan, bm_allowance allowance, bm_error *err) {
    const bm_item *items = plan->items.items;
    int32_t *next = link_groups(plan, err);
    bool ok = next != NULL;
    size_t ahead = 0, last_measured = 0;
    for (size_t i = 0; ok && i < plan->items.count; i++) {
        for (; ok && ahead < plan->items.count && (ahead <= i || last_measured <= i); ahead++) {
            if (items[ahead].leader != (int32_t)ahead)
                continue;
            size_t member = ahead;
            do {
                if (bm_item_needs_measure(&items[member]))
                    ok = add_step(schedule, &items[member], true, allowance, err);
            } while (ok && (member = (size_t)next[member]));
            last_measured = ahead;
        }
        ok = ok && add_step(schedule, &items[i], false, allowance, err);
    }
    free(next);
    return ok;
}

const bm_step *bm_schedule_task(const bm_schedule *schedule, int64_t task, bm_piece *piece) {
    size_t low = 0, high = schedule->steps.count;
    while (high - low > 1) {
        size_t middle = low + (high - low) / 2;
        *(schedule->steps.items[middle].first_task <= task ? &low : &high) = middle;
    }
    const bm_step *step = &schedule->steps.items[low];
    int64_t index = task - step->first_task, first = index % pieces_per_slab(step) * step->cuts.piece;
    *piece = (bm_piece){step->item, step->cuts, index / pieces_per_slab(step), first,
                        bm_min(step->cuts.piece, step->item->slabs->rows - first)};
    return step;
}
