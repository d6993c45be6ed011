#include "plan/item.h"

#include "format/packing/packing.h"
#include "scheme/recast.h"
#include "scheme/translate.h"

bm_draft bm_draft_of(bm_name tensor, const bm_weight *weight, const bm_matrix *slabs, int64_t count, bool stacked) {
    bm_draft draft = {.tensor = tensor, .weight = weight, .slabs = slabs, .slab_count = count};
    if (stacked)
        draft.shape[draft.rank++] = count;
    draft.shape[draft.rank++] = slabs->rows;
    if (weight->module.is_matrix)
        draft.shape[draft.rank++] = slabs->cols;
    return draft;
}

bm_name bm_plan_name_under(const bm_plan *plan, const bm_convention *convention, const bm_module *module) {
    if (plan->source->as_stored)
        return bm_module_tensor(module);
    const bm_naming *naming = bm_family_naming(plan->source->family, convention);
    bm_text renamed = {0};
    bm_naming_rename(naming, module->block ? bm_naming_stack(naming, module).text : bm_module_tensor(module).text,
                     &renamed);
    bm_name name = bm_name_of("%s", bm_text_string(&renamed));
    bm_text_free(&renamed);
    return name;
}

bool bm_plan_rename(const bm_plan *plan, const bm_weight *weight, bm_name *tensor, bm_error *err) {
    bm_text renamed = {0};
    bm_naming_rename(bm_plan_naming_of(plan, weight), tensor->text, &renamed);
    bool ok = bm_text_check(&renamed, err);
    if (ok && bm_plan_naming(plan) && plan->format->convention->renames_all && bm_equal(tensor->text, renamed.data))
        ok =
            bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                    "%s: %s has no name for %s; pass --drop %s if the model runs without it", plan->source->store->path,
                    plan->format->convention->runtime, tensor->text, bm_quote("%s", weight->module.name).text);
    *tensor = bm_name_of("%s", bm_text_string(&renamed));
    bm_text_free(&renamed);
    return ok;
}

/* Whether the slab's stored bytes, or codes and scales, are what the scheme asks for. */
static bool passes_through(const bm_plan *plan, const bm_matrix *slab, bm_scheme scheme) {
    if (slab->interleaved && bm_scheme_is_packed(scheme))
        return passes_through(plan, &slab->pieces[0], scheme) && passes_through(plan, &slab->pieces[1], scheme);
    if (!bm_matrix_is_direct(slab))
        return false;
    bm_scheme stored = slab->stored->encoding.grid.scheme;
    if (!bm_scheme_same_values(stored, scheme) && !bm_scheme_recasts(scheme, stored) &&
        !(plan->options->converts && bm_scheme_holds(scheme, stored)))
        return false;
    if (scheme.kind == BM_PLAIN)
        return slab->row_step == 1;
    return !slab->stored->reordered && !scheme.decoded &&
           (scheme.block_rows <= 1 || (slab->row_step == 1 && slab->first_row % scheme.block_rows == 0));
}

static bool encode(bm_plan *plan, const bm_draft *draft, bm_item *item, bm_error *err) {
    bm_scheme scheme = bm_plan_choice(plan, draft->weight)->scheme;
    const char *tensor = draft->tensor.text, *suffix = bm_ends_with(tensor, ".weight") ? ".weight" : "";
    bool passes = true;
    for (int64_t i = 0; i < item->slab_count; i++)
        passes &= passes_through(plan, &item->slabs[i], scheme);
    if (!(item->name = bm_arena_copy_prefix(&plan->arena, tensor, strlen(tensor) - strlen(suffix), err)))
        return false;
    if (scheme.kind == BM_PLAIN) {
        item->encoding = bm_encoding_plain(scheme.dtype, suffix);
        item->action = passes ? BM_COPY : BM_CAST;
        return true;
    }
    if (bm_plan_keeps_foreign(plan, draft->weight) && bm_scheme_equal(scheme, bm_weight_scheme(draft->weight))) {
        item->encoding = draft->weight->stored->encoding;
        item->action = BM_REPACK;
        return true;
    }
    bool recasts = passes && bm_scheme_recasts(scheme, bm_matrix_origin(item->slabs)->encoding.grid.scheme);
    bm_request request = bm_plan_request(plan, &draft->weight->module, scheme,
                                         passes && !recasts ? &bm_matrix_origin(item->slabs)->encoding : NULL);
    request.rows = item->slabs->rows;
    request.cols = item->slabs->cols;
    passes = passes && plan->format->encode(&request, &item->encoding, err) &&
             (!recasts || item->encoding.grid.tensor_scale);
    item->action = passes ? BM_REPACK : BM_ROUND;
    request.kept = NULL;
    if (plan->options->casts && bm_scheme_is_integer(scheme) &&
        plan->format->quantizes_ends) /* MLX computes in its scales' type */
        return plan->format->encode(&request, &item->encoding, err) || bm_fail_within(err, "%s", item->name);
    return item->action == BM_REPACK || plan->format->encode(&request, &item->encoding, err) ||
           bm_fail_within(err, "%s", item->name);
}

bool bm_plan_add_item(bm_plan *plan, const bm_draft *draft, bm_error *err) {
    bm_matrix *slabs = bm_arena_allocate(&plan->arena, (size_t)draft->slab_count, sizeof *slabs, err);
    bm_item *item = slabs ? BM_PUSH(&plan->items, err) : NULL;
    if (!item)
        return false;
    *item = (bm_item){.weight = draft->weight,
                      .slabs = memcpy(slabs, draft->slabs, (size_t)draft->slab_count * sizeof *slabs),
                      .slab_count = draft->slab_count,
                      .expert = draft->expert,
                      .interleaved = draft->interleaved,
                      .slab_rows = draft->slab_rows,
                      .rank = draft->rank,
                      .leader = (int32_t)plan->items.count - 1,
                      .halved = bm_plan_halves(plan, draft->weight),
                      .aside = bm_plan_sets_aside(plan, draft->weight)};
    memcpy(item->shape, draft->shape, sizeof item->shape);
    return encode(plan, draft, item, err);
}

int64_t bm_item_bytes(const bm_plan *plan, const bm_item *item) {
    int64_t bytes = 0;
    for (int part = 0; part < item->encoding.part_count; part++)
        bytes += plan->tensors.items[item->tensors[part]].bytes;
    return bytes;
}
