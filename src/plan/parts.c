#include "plan/parts.h"

#include "base/sizes.h"
#include "plan/cuts.h"

int64_t bm_row_cost(const bm_item *item) {
    return bm_max(1, bm_weight_share(item->weight, item->slabs->cols));
}

static int64_t row_at_share(const bm_plan *plan, int64_t total, int part, int parts) {
    int64_t bytes = part == parts ? total : total / parts * part, row = 0;
    for (const bm_item *item = plan->items.items; item < plan->items.items + plan->items.count; item++) {
        if (bytes < bm_item_rows(item) * bm_row_cost(item))
            return row + bm_cut_before(plan, item, bytes / bm_row_cost(item));
        bytes -= bm_item_rows(item) * bm_row_cost(item);
        row += bm_item_rows(item);
    }
    return row;
}

bm_interval bm_rows_of_part(const bm_plan *plan, int part, int parts) {
    int64_t total = 0;
    for (const bm_item *item = plan->items.items; item < plan->items.items + plan->items.count; item++)
        total += bm_item_rows(item) * bm_row_cost(item);
    return (bm_interval){row_at_share(plan, total, part, parts), row_at_share(plan, total, part + 1, parts)};
}
