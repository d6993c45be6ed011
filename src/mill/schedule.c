#include "mill/schedule.h"

#include "base/sizes.h"

#include <stdlib.h>

int64_t bm_row_cost(const bm_item *item) {
    return bm_max(1, bm_weight_share(item->weight, item->slabs->cols));
}

/* The last row of the item, up to `row`, at which a piece can start. */
static int64_t cut_before(const bm_plan *plan, const bm_item *item, int64_t row) {
    int64_t within = row % item->slabs->rows;
    return row - within + bm_round_down(within, bm_cuts_for(plan, item, (bm_allowance){0}).pack);
}

static int64_t row_at_share(const bm_plan *plan, int64_t total, int part, int parts) {
    int64_t bytes = part == parts ? total : total / parts * part, row = 0;
    for (const bm_item *item = plan->items.items; item < plan->items.items + plan->items.count; item++) {
        if (bytes < bm_item_rows(item) * bm_row_cost(item))
            return row + cut_before(plan, item, bytes / bm_row_cost(item));
        bytes -= bm_item_rows(item) * bm_row_cost(item);
        row += bm_item_rows(item);
    }
    return row;
}

bm_span bm_span_of_part(const bm_plan *plan, int part, int parts) {
    int64_t total = 0;
    for (const bm_item *item = plan->items.items; item < plan->items.items + plan->items.count; item++)
        total += bm_item_rows(item) * bm_row_cost(item);
    return (bm_span){row_at_share(plan, total, part, parts), row_at_share(plan, total, part + 1, parts)};
}

static int64_t pieces_per_slab(const bm_step *step) {
    return bm_ceil_div(step->item->slabs->rows, step->cuts.piece);
}

typedef struct builder {
    bm_schedule *schedule;
    const bm_plan *plan;
    bm_allowance allowance;
    int32_t *next;  /* for each item, the next that shares its tensor scale, or 0 */
    bool *measured; /* by leader */
    int64_t row;    /* the first of the item to be written next */
} builder;

static bool add_step(builder *work, const bm_item *item, bool measures, bm_error *err) {
    bm_schedule *schedule = work->schedule;
    bm_step *step = BM_PUSH(&schedule->steps, err);
    if (!step)
        return false;
    *step = (bm_step){item, bm_cuts_for(work->plan, item, work->allowance), measures, schedule->tasks, 1, work->row};
    if (!measures || item->action != BM_REPACK) /* a stored tensor scale comes with any row */
        step->tasks = item->slab_count * pieces_per_slab(step);
    schedule->tasks += step->tasks;
    return true;
}

static bool add_measures(builder *work, const bm_item *item, bm_error *err) {
    int32_t member = item->leader;
    if (work->measured[member] || !bm_item_needs_measure(item))
        return true;
    work->measured[member] = true;
    do {
        if (!add_step(work, &work->plan->items.items[member], true, err))
            return false;
    } while ((member = work->next[member]));
    return true;
}

static bool add_steps(builder *work, bm_error *err) {
    bm_schedule *schedule = work->schedule;
    const bm_item *end = work->plan->items.items + work->plan->items.count;
    for (const bm_item *item = work->plan->items.items; item < end && work->row < schedule->span.end; item++) {
        int64_t rows = bm_item_rows(item), skipped = bm_max(0, schedule->span.first - work->row);
        if (skipped < rows) {
            if (skipped) { /* a journal from another release may have been cut elsewhere */
                skipped = cut_before(work->plan, item, skipped);
                schedule->span.first = work->row + skipped;
            }
            bool followed = work->row + rows < schedule->span.end;
            if (!add_measures(work, item, err) || (followed && !add_measures(work, item + 1, err)) ||
                !add_step(work, item, false, err))
                return false;
            schedule->bytes += (bm_min(rows, schedule->span.end - work->row) - skipped) * bm_row_cost(item);
        }
        work->row += rows;
    }
    return true;
}

bool bm_schedule_make(bm_schedule *schedule, const bm_plan *plan, bm_span span, bm_allowance allowance, bm_error *err) {
    int64_t count = (int64_t)plan->items.count;
    builder work = {schedule,
                    plan,
                    allowance,
                    bm_allocate_zeroed(count, sizeof(int32_t), err),
                    bm_allocate_zeroed(count, sizeof(bool), err),
                    0};
    *schedule = (bm_schedule){.span = span};
    for (int64_t i = count; work.next && i-- > 0;) {
        int32_t leader = plan->items.items[i].leader;
        if (leader != i) {
            work.next[i] = work.next[leader];
            work.next[leader] = (int32_t)i;
        }
    }
    bool ok = work.next && work.measured && add_steps(&work, err);
    free(work.next);
    free(work.measured);
    return ok;
}

const bm_step *bm_schedule_task(const bm_schedule *schedule, int64_t task, bm_piece *piece) {
    size_t low = 0, high = schedule->steps.count;
    while (high - low > 1) {
        size_t middle = low + (high - low) / 2;
        *(schedule->steps.items[middle].first_task <= task ? &low : &high) = middle;
    }
    const bm_step *step = &schedule->steps.items[low];
    int64_t index = task - step->first_task, slab = index / pieces_per_slab(step), rows = step->item->slabs->rows;
    int64_t first = index % pieces_per_slab(step) * step->cuts.piece, end = bm_min(first + step->cuts.piece, rows);
    if (!step->measures) {
        first = bm_max(first, schedule->span.first - step->first_row - slab * rows);
        end = bm_min(end, schedule->span.end - step->first_row - slab * rows);
    }
    *piece = (bm_piece){step->item, step->cuts, slab, bm_min(first, end), bm_max(0, end - first)};
    return step;
}

int64_t bm_schedule_row(const bm_schedule *schedule, int64_t task) {
    if (task >= schedule->tasks)
        return schedule->span.end;
    bm_piece piece;
    const bm_step *step = bm_schedule_task(schedule, task, &piece);
    int64_t row = step->first_row + (step->measures ? 0 : piece.slab * piece.item->slabs->rows + piece.first);
    return bm_min(bm_max(row, schedule->span.first), schedule->span.end);
}
