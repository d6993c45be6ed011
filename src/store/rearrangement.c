#include "store/rearrangement.h"

#include "base/pattern.h"
#include "base/sizes.h"

#include <stdio.h>

const bm_rearrangement *bm_rearrangement_of(const bm_rearrangements *list, const char *tensor) {
    for (size_t i = 0; i < list->count; i++)
        if (bm_glob_match(list->items[i].tensors, tensor))
            return &list->items[i];
    return NULL;
}

bool bm_order_fits(const bm_order *order, int64_t count) {
    int64_t end = order->first + order->outer * order->inner * order->unit;
    return order->period ? end <= order->period && count % order->period == 0 : end <= count;
}

void bm_order_apply(const bm_order *order, const float *from, float *to, int64_t count) {
    for (int64_t at = 0, run = 0; at < count; at += run) {
        int64_t place = bm_order_place(order, at, &run);
        run = bm_min(run, count - at);
        memcpy(to + place, from + at, (size_t)run * sizeof *to);
    }
}

static bool reshape(const bm_reshaping *shape, bm_tensor *tensor) {
    int64_t elements = bm_tensor_elements(tensor), given = 1;
    for (int axis = 0; axis < shape->rank; axis++)
        if (shape->sizes[axis] > 0 && !bm_checked_multiply(given, shape->sizes[axis], &given))
            return false;
    tensor->rank = shape->rank;
    for (int axis = 0; axis < shape->rank; axis++)
        tensor->shape[axis] = shape->sizes[axis] > 0 ? shape->sizes[axis] : elements / given;
    return !tensor->block_id && bm_tensor_elements(tensor) == elements;
}

bool bm_rearrange_tensor(const bm_rearrangements *list, bool stored, bm_tensor *tensor, bm_error *err) {
    const bm_rearrangement *rule = bm_rearrangement_of(list, tensor->name);
    if (!rule)
        return true;
    const bm_reshaping *shape = stored ? &rule->stored : &rule->published;
    if (shape->rank && !reshape(shape, tensor))
        return bm_fail(err, BITMILL_ERROR_INPUT, "the shape of %s does not agree with the model's settings",
                       tensor->name);
    if (rule->rows.outer && !(tensor->rank && tensor->bytes && bm_order_fits(&rule->rows, tensor->shape[0])))
        return bm_fail(err, BITMILL_ERROR_INPUT, "the rows of %s are not whole heads, by the model's settings",
                       tensor->name);
    tensor->row_order = rule->rows.outer ? &rule->rows : NULL;
    return true;
}

bm_cut_text bm_cut_name(const char *beside, const char *leaf) {
    int length = (int)strlen(beside);
    for (int dots = 0; length > 0 && dots < 2;)
        dots += beside[--length] == '.';
    bm_cut_text name;
    snprintf(name.text, sizeof name.text, "%.*s.%s.weight", length, beside, leaf);
    return name;
}

/* Of the cuts before `end`, in one repeat. */
static int64_t rows_before(const bm_rearrangement *rule, int end) {
    int64_t rows = 0;
    for (int cut = 0; cut < end; cut++)
        for (int run = 0; run < BM_MOST_RUNS; run++)
            rows += rule->cuts[cut].runs[run];
    return rows;
}

int64_t bm_cut_rows(const bm_rearrangement *rule, int cut) {
    return rule->repeats *
           (cut < 0 ? rows_before(rule, rule->cut_count) : rows_before(rule, cut + 1) - rows_before(rule, cut));
}

int64_t bm_cut_source_row(const bm_rearrangement *rule, int cut, int64_t row) {
    int64_t first = rows_before(rule, cut);
    const int64_t *run = rule->cuts[cut].runs;
    for (; row >= rule->repeats * *run; run++) {
        row -= rule->repeats * *run;
        first += *run;
    }
    return row / *run * rows_before(rule, rule->cut_count) + first + row % *run;
}

int64_t bm_cut_grain(const bm_rearrangement *rule) {
    int64_t grain = 0;
    for (int cut = 0; cut < rule->cut_count; cut++)
        for (int run = 0; run < BM_MOST_RUNS; run++)
            for (int64_t other = rule->cuts[cut].runs[run]; other;) {
                int64_t rest = grain % other;
                grain = other;
                other = rest;
            }
    return grain;
}
