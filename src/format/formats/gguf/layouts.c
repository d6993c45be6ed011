/* A section's "layouts" as the store's rearrangements. A part of a layout that has a null in it does not apply. */
#include "format/formats/gguf/formulas.h"

#include "base/schema.h"
#include "base/sizes.h"
#include "model/settings.h"

static const bm_field LAYOUT_FIELDS[] = {{"rows", BM_JSON_OBJECT, false},    {"columns", BM_JSON_OBJECT, false},
                                         {"shape", BM_JSON_ARRAY, false},    {"published", BM_JSON_ARRAY, false},
                                         {"repeats", BM_JSON_STRING, false}, {"cuts", BM_JSON_ARRAY, false},
                                         {"joins", BM_JSON_ARRAY, false},    {0}};

static const bm_field ORDER_FIELDS[] = {{"period", BM_JSON_STRING, false}, {"first", BM_JSON_STRING, false},
                                        {"outer", BM_JSON_STRING, true},   {"inner", BM_JSON_STRING, true},
                                        {"unit", BM_JSON_STRING, false},   {0}};

typedef struct laying {
    const bm_formulas *formulas;
    bm_arena *arena;
    bool applies; /* no formula of the part in hand has been null, or out of range */
    bool failed;
    bm_error *err;
} laying;

/* `least` is also what an absent formula gives. */
static int64_t size_of(laying *l, const bm_json *written, int64_t least) {
    bm_json *value = NULL;
    l->failed = l->failed || !bm_formulas_value(l->formulas, written, &value, l->err);
    int64_t size = written ? bm_json_integer(value, INT64_MIN) : least;
    bm_json_free(value);
    l->applies &= size >= least && size <= BM_LARGEST_SETTING;
    return size;
}

static bm_order order_of(laying *l, const bm_json *written) {
    l->failed = l->failed || (written && !bm_json_conforms(written, ORDER_FIELDS, "an order", l->err));
    l->applies = written != NULL;
    bm_order order = {size_of(l, bm_json_get(written, "period"), 0), size_of(l, bm_json_get(written, "first"), 0),
                      size_of(l, bm_json_get(written, "outer"), 2), size_of(l, bm_json_get(written, "inner"), 2),
                      size_of(l, bm_json_get(written, "unit"), 1)};
    return l->applies ? order : (bm_order){0};
}

static bm_reshaping shape_of(laying *l, const bm_json *written) {
    bm_reshaping shape = {.rank = (int32_t)bm_min((int64_t)bm_json_count(written), BM_COUNT(shape.sizes))};
    l->applies = true;
    for (int axis = 0; axis < shape.rank; axis++)
        shape.sizes[axis] = size_of(l, bm_json_at(written, (size_t)axis), -1);
    return l->applies ? shape : (bm_reshaping){0};
}

/* Each is a list of formulas: its name, and then its runs. */
static void add_cuts(laying *l, const bm_json *layout, bm_rearrangement *rule) {
    rule->foreign = bm_json_has(layout, "joins");
    const bm_json *cuts = bm_json_get(layout, rule->foreign ? "joins" : "cuts");
    l->applies = true;
    rule->repeats = size_of(l, bm_json_get(layout, "repeats"), 1);
    for (size_t i = 0; !l->failed && i < bm_json_count(cuts); i++) {
        const bm_json *cut = bm_json_at(cuts, i);
        bm_json *leaf = NULL;
        if (i == BM_MOST_CUTS || bm_json_count(cut) < 2 || bm_json_count(cut) > 1 + BM_MOST_RUNS) {
            l->failed = !bm_fail(l->err, BITMILL_ERROR_INPUT, "there may be %d cuts, each a name and from 1 to %d runs",
                                 BM_MOST_CUTS, BM_MOST_RUNS);
            return;
        }
        l->failed =
            !bm_formulas_value(l->formulas, bm_json_at(cut, 0), &leaf, l->err) ||
            (bm_json_string(leaf) && !(rule->cuts[i].leaf = bm_arena_copy(l->arena, bm_json_string(leaf), l->err)));
        bm_json_free(leaf);
        l->applies &= rule->cuts[i].leaf != NULL;
        for (size_t run = 1; run < bm_json_count(cut); run++)
            rule->cuts[i].runs[run - 1] = size_of(l, bm_json_at(cut, run), 1);
    }
    rule->cut_count = l->applies ? (int32_t)bm_json_count(cuts) : 0;
}

static bool add_rearrangement(laying *l, bm_json_member layout, bm_metadata *metadata) {
    bm_rearrangement *rule =
        bm_json_conforms(layout.value, LAYOUT_FIELDS, "it", l->err) ? BM_PUSH(&metadata->rearrangements, l->err) : NULL;
    if (!rule)
        return false;
    *rule = (bm_rearrangement){
        .tensors = bm_arena_format(l->arena, l->err, "%s*.%s", l->formulas->naming->convention->layers, layout.key),
        .leaf = bm_arena_copy_prefix(l->arena, layout.key, (size_t)bm_parent_length(layout.key), l->err)};
    rule->rows = order_of(l, bm_json_get(layout.value, "rows"));
    rule->columns_back = rule->columns = order_of(l, bm_json_get(layout.value, "columns"));
    rule->columns_back.outer = rule->columns.inner;
    rule->columns_back.inner = rule->columns.outer;
    rule->stored = shape_of(l, bm_json_get(layout.value, "shape"));
    rule->published = shape_of(l, bm_json_get(layout.value, "published"));
    add_cuts(l, layout.value, rule);
    return rule->tensors && rule->leaf && !l->failed;
}

bool bm_gguf_add_rearrangements(const bm_formulas *f, bm_metadata *metadata, bm_error *err) {
    bm_json *layouts = bm_lineage_merged(f->naming, "layouts");
    laying l = {f, &metadata->arena, .err = err};
    bool ok = bm_json_check(layouts, err);
    metadata->rearrangements.count = 0;
    for (bm_json_member m = bm_json_first(layouts); ok && m.key; m = bm_json_next(m))
        ok = add_rearrangement(&l, m, metadata) || bm_fail_within(err, "the family's layout of %.100s", m.key);
    bm_json_free(layouts);
    return ok;
}
