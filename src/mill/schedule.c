#include "mill/schedule.h"

#include "base/sizes.h"

#include <stdlib.h>

/* Counts the runs of the span's items that go to one file. Given that count as `runs`, it also makes the lanes, each of
 * as many runs as the others or one more. */
static int64_t walk_runs(const bm_plan *plan, bm_interval span, int64_t runs, bm_schedule *schedule) {
    int64_t seen = 0, row = 0, file = -1;
    for (const bm_item *item = plan->items.items; item < plan->items.items + plan->items.count; item++) {
        bm_interval rows = {bm_max(row, span.first), bm_min(row + bm_item_rows(item), span.end)};
        row += bm_item_rows(item);
        if (rows.first >= rows.end)
            continue;
        seen += bm_item_file(plan, item) != file;
        file = bm_item_file(plan, item);
        int lane = runs ? (int)((seen - 1) * bm_min(runs, BM_LANES) / runs) : -1;
        if (lane == schedule->lane_count)
            schedule->lanes[schedule->lane_count++] = (bm_lane){.origin = rows.first, .rows = rows};
        if (lane >= 0)
            schedule->lanes[lane].rows.end = rows.end;
    }
    return seen;
}

static int64_t pieces_per_slab(const bm_task_group *task_group) {
    return bm_ceil_div(task_group->item->slabs->rows, task_group->cuts.piece);
}

typedef struct builder {
    bm_schedule *schedule;
    const bm_plan *plan;
    bm_allowance allowance;
    int32_t *next;       /* for each item, the next that shares its tensor scale, or 0 */
    int32_t *scale_sets; /* by leader: 1 more than the task group that began to measure it in this lane, or 0 */
    int32_t lane;
    int64_t row; /* the first of the item to be written next */
} builder;

static bool add_task_group(builder *work, const bm_item *item, bool measures, bm_error *err) {
    bm_schedule *schedule = work->schedule;
    bm_task_group *task_group = BM_PUSH(&schedule->task_groups, err);
    if (!task_group)
        return false;
    *task_group = (bm_task_group){item,
                                  bm_cuts_for(work->plan, item, work->allowance),
                                  measures,
                                  work->lane,
                                  .scale_set = work->scale_sets[item->leader] - 1,
                                  .first_task = schedule->tasks,
                                  .tasks = 1,
                                  .first_row = work->row};
    if (!measures || !bm_item_has_measure(item))
        task_group->tasks = item->slab_count * pieces_per_slab(task_group);
    schedule->tasks += task_group->tasks;
    return true;
}

static bool add_measures(builder *work, const bm_item *item, bm_error *err) {
    int32_t member = item->leader;
    if (work->scale_sets[member] || !bm_item_needs_measure(item))
        return true;
    work->scale_sets[member] = (int32_t)work->schedule->task_groups.count + 1;
    do {
        if (!add_task_group(work, &work->plan->items.items[member], true, err))
            return false;
    } while ((member = work->next[member]));
    return true;
}

static bool add_task_groups(builder *work, bm_interval *left, bm_error *err) {
    const bm_item *end = work->plan->items.items + work->plan->items.count;
    for (const bm_item *item = work->plan->items.items; item < end && work->row < left->end; item++) {
        int64_t rows = bm_item_rows(item), skipped = bm_max(0, left->first - work->row);
        if (skipped < rows) {
            if (skipped) { /* a journal from another release may have been cut elsewhere */
                skipped = bm_cut_before(work->plan, item, skipped);
                left->first = work->row + skipped;
            }
            bool followed = work->row + rows < left->end;
            if (!add_measures(work, item, err) || (followed && !add_measures(work, item + 1, err)) ||
                !add_task_group(work, item, false, err))
                return false;
            work->schedule->bytes += (bm_min(rows, left->end - work->row) - skipped) * bm_row_cost(item);
        }
        work->row += rows;
    }
    return true;
}

static bool fill_lane(builder *work, int64_t done, bm_error *err) {
    bm_lane *lane = &work->schedule->lanes[work->lane];
    lane->rows.first += bm_min(bm_max(done, 0), lane->rows.end - lane->origin);
    lane->tasks.first = work->schedule->tasks;
    work->row = 0;
    memset(work->scale_sets, 0, work->plan->items.count * sizeof *work->scale_sets);
    bool ok = lane->rows.first == lane->rows.end || add_task_groups(work, &lane->rows, err);
    lane->tasks.end = work->schedule->tasks;
    return ok;
}

bool bm_schedule_make(bm_schedule *schedule, const bm_plan *plan, bm_assignment assignment, bm_allowance allowance,
                      bm_error *err) {
    int64_t count = (int64_t)plan->items.count;
    builder work = {schedule, plan, allowance, .next = bm_allocate_zeroed(count, sizeof(int32_t), err),
                    .scale_sets = bm_allocate(count, sizeof(int32_t), err)};
    bm_interval span = bm_rows_of_part(plan, assignment.part, assignment.parts);
    *schedule = (bm_schedule){0};
    walk_runs(plan, span, walk_runs(plan, span, 0, schedule), schedule);
    for (int64_t i = count; work.next && i-- > 0;) {
        int32_t leader = plan->items.items[i].leader;
        if (leader != i) {
            work.next[i] = work.next[leader];
            work.next[leader] = (int32_t)i;
        }
    }
    bool ok = work.next && work.scale_sets;
    for (; ok && work.lane < schedule->lane_count; work.lane++)
        ok = fill_lane(&work, assignment.done[work.lane], err);
    free(work.next);
    free(work.scale_sets);
    return ok;
}

const bm_task_group *bm_schedule_task(const bm_schedule *schedule, int64_t task, bm_piece *piece) {
    size_t low = 0, high = schedule->task_groups.count;
    while (high - low > 1) {
        size_t middle = low + (high - low) / 2;
        *(schedule->task_groups.items[middle].first_task <= task ? &low : &high) = middle;
    }
    const bm_task_group *task_group = &schedule->task_groups.items[low];
    int64_t index = task - task_group->first_task, slab = index / pieces_per_slab(task_group),
            rows = task_group->item->slabs->rows;
    int64_t first = index % pieces_per_slab(task_group) * task_group->cuts.piece,
            end = bm_min(first + task_group->cuts.piece, rows);
    if (!task_group->measures) {
        bm_interval left = schedule->lanes[task_group->lane].rows;
        first = bm_max(first, left.first - task_group->first_row - slab * rows);
        end = bm_min(end, left.end - task_group->first_row - slab * rows);
    }
    *piece = (bm_piece){task_group->item, task_group->cuts, slab, bm_min(first, end), bm_max(0, end - first), task};
    return task_group;
}

int64_t bm_schedule_rows_before(const bm_schedule *schedule, const bm_lane *lane, int64_t task) {
    if (task >= lane->tasks.end)
        return lane->rows.end - lane->origin;
    bm_piece piece;
    const bm_task_group *task_group = bm_schedule_task(schedule, task, &piece);
    int64_t row =
        task_group->first_row + (task_group->measures ? 0 : piece.slab * piece.item->slabs->rows + piece.first);
    return bm_min(bm_max(row, lane->rows.first), lane->rows.end) - lane->origin;
}
