/* Items become tensors, and tensors get their files and offsets. */
#include "base/sizes.h"
#include "format/packing/packing.h"
#include "plan/steps.h"

#include <stdlib.h>

static bool list_parts(bm_plan *plan, bm_item *item, bm_placement *layout, bm_error *err) {
    const bm_encoding *encoding = &item->encoding;
    for (int part = 0; part < encoding->part_count; part++) {
        bm_placing *next = BM_PUSH(&layout->placings, err);
        if (!next)
            return false;
        *next = (bm_placing){.tensor = {.dtype = encoding->parts[part].dtype, .rank = item->rank},
                             .module = item->name,
                             .part = part,
                             .part_count = encoding->part_count,
                             .aside = item->aside ? plan->format->convention->aside_file : NULL,
                             .sequence = layout->placings.count,
                             .owner = item};
        bm_tensor *tensor = &next->tensor;
        memcpy(tensor->shape, item->shape, sizeof tensor->shape);
        if (bm_scheme_is_packed(encoding->grid.scheme))
            tensor->rank = bm_part_shape(encoding, part, item->rank == 3 ? item->shape[0] : 0,
                                         item->shape[item->rank - 2], item->shape[item->rank - 1], tensor->shape);
        tensor->bytes = bm_tensor_elements(tensor) * bm_dtype_bits(tensor->dtype) / 8;
        tensor->block_id = (uint16_t)(encoding->parts[part].block ? encoding->parts[part].block->id : 0);
        plan->bytes += tensor->bytes;
        plan->aside.bytes += item->aside ? tensor->bytes : 0;
        if (!(tensor->name = bm_arena_format(&plan->arena, err, "%s%s", item->name, encoding->parts[part].suffix)))
            return false;
    }
    return true;
}

static const char *origin_of(const bm_placing *placing) {
    return ((const bm_item *)placing->owner)->weight->module.name;
}

static bool refuse_duplicates(const bm_plan *plan, const bm_placing *list, size_t count, bm_error *err) {
    bm_map names = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < count; i++) {
        const char *name = list[i].tensor.name;
        int64_t other = bm_map_get(&names, name);
        if (other >= 0)
            ok = bm_fail(err, BITMILL_ERROR_INPUT, "%s: %s and %s would both be written as %s; --drop one of them",
                         plan->source->store->path, origin_of(&list[other]), origin_of(&list[i]), name);
        else if (strlen(name) > BM_MAX_NAME_BYTES)
            ok = bm_fail(err, BITMILL_ERROR_INPUT, "%s: the name %s would be over %d bytes long",
                         plan->source->store->path, name, BM_MAX_NAME_BYTES);
        else
            ok = bm_map_put(&names, name, (int64_t)i, err);
    }
    bm_map_free(&names);
    return ok;
}

static bool adopt(bm_plan *plan, const bm_placement *layout, bm_error *err) {
    for (size_t i = 0; i < layout->placings.count; i++) {
        const bm_placing *placing = &layout->placings.items[i];
        bm_tensor *tensor = BM_PUSH(&plan->tensors, err);
        if (!tensor)
            return false;
        *tensor = placing->tensor;
        ((bm_item *)placing->owner)->tensors[placing->part] = (int32_t)i;
    }
    for (size_t i = 0; i < plan->files.count; i++)
        plan->file_bytes += plan->files.items[i].bytes;
    if (layout->placings.items[layout->placings.count - 1].aside) /* its file is the last */
        plan->aside.file_bytes = plan->files.items[plan->files.count - 1].bytes;
    plan->alignment = layout->alignment;
    return true;
}

bool bm_plan_lay_out(bm_plan *plan, bm_error *err) {
    bm_placement layout = {.framework = plan->format->metadata,
                           .shard_size = plan->options->shard_size,
                           .alignment = plan->options->alignment,
                           .files = &plan->files,
                           .arena = &plan->arena};
    bool ok = true;
    for (size_t i = 0; ok && i < plan->items.count; i++) {
        bm_item *item = &plan->items.items[i];
        plan->parameters += bm_item_is_cache_scale(item) ? 0 : bm_item_rows(item) * item->slabs->cols;
        plan->aside.parameters += item->aside ? bm_item_rows(item) * item->slabs->cols : 0;
        ok = list_parts(plan, item, &layout, err);
    }
    if (ok && !layout.placings.count)
        ok = bm_fail(err, BITMILL_ERROR_INPUT, "%s: no tensor would be left to write; drop less",
                     plan->source->store->path);
    ok = ok && refuse_duplicates(plan, layout.placings.items, layout.placings.count, err) &&
         bm_plan_label(plan, &layout, err) && plan->format->container->lay_out(&layout, err) &&
         adopt(plan, &layout, err);
    free(layout.placings.items);
    return ok;
}
