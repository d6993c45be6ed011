#include "plan/item.h"

#include "format/packing.h"

bm_draft bm_draft_of(bm_name tensor, const bm_weight *weight, const bm_matrix *slabs, int64_t count, bool stacked) {
    bm_draft draft = {.tensor = tensor, .weight = weight, .slabs = slabs, .slab_count = count};
    if (stacked)
        draft.shape[draft.rank++] = count;
    draft.shape[draft.rank++] = slabs->rows;
    if (weight->module.is_matrix)
        draft.shape[draft.rank++] = slabs->cols;
    return draft;
}

bool bm_plan_rename(const bm_plan *plan, const bm_weight *weight, bm_name *tensor, bm_error *err) {
    if (!bm_plan_as_mlx(plan, weight))
        return true;
    bm_text renamed = {0};
    bm_family_to_mlx(plan->source->family, tensor->text, &renamed);
    bool ok = bm_text_check(&renamed, err);
    *tensor = bm_name_of("%s", bm_text_string(&renamed));
    bm_text_free(&renamed);
    return ok;
}

/* Whether the slab's stored codes and scales are what the item is to hold. */
static bool passes_through(const bm_matrix *slab, const bm_grid *grid) {
    const bm_grid *stored = bm_matrix_is_direct(slab) ? &slab->stored->encoding.grid : NULL;
    if (!stored || !bm_scheme_same_values(stored->scheme, grid->scheme))
        return false;
    if (grid->scheme.kind == BM_PLAIN)
        return slab->row_step == 1;
    int64_t block = grid->scheme.block_rows;
    return !slab->stored->reordered && !grid->scheme.decoded && (grid->tensor_scale || !stored->tensor_scale) &&
           (block <= 1 || (slab->row_step == 1 && slab->first_row % block == 0));
}

static bm_action action_for(const bm_item *item) {
    bool passes = true, plain = item->encoding.grid.scheme.kind == BM_PLAIN;
    for (int64_t i = 0; i < item->slab_count; i++)
        passes &= passes_through(&item->slabs[i], &item->encoding.grid);
    return plain ? (passes ? BM_COPY : BM_CAST) : (passes ? BM_REPACK : BM_ROUND);
}

static bool encode(bm_plan *plan, const bm_draft *draft, bm_item *item, bm_error *err) {
    bm_scheme scheme = bm_plan_choice(plan, draft->weight)->scheme;
    const char *suffix = bm_ends_with(draft->tensor.text, ".weight") ? ".weight" : "";
    bm_request request = {
        &draft->weight->module, draft->slabs->rows, draft->slabs->cols, scheme, plan->base, plan->dtype};
    item->name =
        bm_arena_copy_prefix(&plan->arena, draft->tensor.text, strlen(draft->tensor.text) - strlen(suffix), err);
    if (!item->name)
        return false;
    if (scheme.kind == BM_PLAIN) {
        item->encoding = bm_encoding_plain(scheme.dtype, suffix);
        return true;
    }
    return plan->format->encode(&request, &item->encoding, err) || bm_fail_within(err, "%s", item->name);
}

bool bm_plan_add_item(bm_plan *plan, const bm_draft *draft, bm_error *err) {
    bm_matrix *slabs = bm_arena_allocate(&plan->arena, (size_t)draft->slab_count, sizeof *slabs, err);
    bm_item *item = slabs ? BM_PUSH(&plan->items, err) : NULL;
    if (!item)
        return false;
    *item = (bm_item){.weight = draft->weight,
                      .slabs = memcpy(slabs, draft->slabs, (size_t)draft->slab_count * sizeof *slabs),
                      .slab_count = draft->slab_count,
                      .rank = draft->rank,
                      .leader = (int32_t)plan->items.count - 1,
                      .aside = plan->format->naming == BM_NAMES_MLX && !bm_plan_as_mlx(plan, draft->weight)};
    memcpy(item->shape, draft->shape, sizeof item->shape);
    if (!encode(plan, draft, item, err))
        return false;
    item->action = action_for(item);
    return true;
}

int64_t bm_item_bytes(const bm_plan *plan, const bm_item *item) {
    int64_t bytes = 0;
    for (int part = 0; part < item->encoding.part_count; part++)
        bytes += plan->tensors.items[item->tensors[part]].bytes;
    return bytes;
}
