/* Items become tensors, and tensors get their files and offsets. */
#include "base/sizes.h"
#include "base/sort.h"
#include "format/packing/packing.h"
#include "plan/steps.h"
#include "store/safetensors.h"

#include <stdlib.h>

#define DEFAULT_SHARD_SIZE ((int64_t)5000000000)

/* The page size of Apple silicon, so that Metal can map each tensor. */
enum { DEFAULT_ALIGNMENT = 16384, WIDEST_ELEMENT = 8 };

/* A tensor on its way to its place. */
typedef struct pending {
    bm_tensor tensor;
    bm_item *item;
    int part;
    size_t sequence;
} pending;

typedef BM_LIST(pending) pending_list;

static bool list_parts(bm_plan *plan, bm_item *item, pending_list *list, bm_error *err) {
    const bm_encoding *encoding = &item->encoding;
    for (int part = 0; part < encoding->part_count; part++) {
        pending *next = BM_PUSH(list, err);
        if (!next)
            return false;
        *next =
            (pending){.tensor = {.dtype = encoding->parts[part].dtype, .rank = item->rank}, item, part, list->count};
        bm_tensor *tensor = &next->tensor;
        memcpy(tensor->shape, item->shape, sizeof tensor->shape);
        if (bm_scheme_is_packed(encoding->grid.scheme))
            tensor->rank = bm_part_shape(encoding, part, item->rank == 3 ? item->shape[0] : 0,
                                         item->shape[item->rank - 2], item->shape[item->rank - 1], tensor->shape);
        tensor->bytes = bm_tensor_elements(tensor) * bm_dtype_bits(tensor->dtype) / 8;
        plan->bytes += tensor->bytes;
        if (!(tensor->name = bm_arena_format(&plan->arena, err, "%s%s", item->name, encoding->parts[part].suffix)))
            return false;
    }
    return true;
}

static bool refuse_duplicates(const bm_plan *plan, const pending_list *list, bm_error *err) {
    bm_map names = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < list->count; i++) {
        const char *name = list->items[i].tensor.name;
        int64_t other = bm_map_get(&names, name);
        if (other >= 0)
            ok = bm_fail(err, BITMILL_ERROR_INPUT, "%s: %s and %s would both be written as %s; --drop one of them",
                         plan->source->store->path, list->items[other].item->weight->module.name,
                         list->items[i].item->weight->module.name, name);
        else if (strlen(name) > BM_MAX_NAME_BYTES)
            ok = bm_fail(err, BITMILL_ERROR_INPUT, "%s: the name %s would be over %d bytes long",
                         plan->source->store->path, name, BM_MAX_NAME_BYTES);
        else
            ok = bm_map_put(&names, name, (int64_t)i, err);
    }
    bm_map_free(&names);
    return ok;
}

/* A module's parts stay in one shard. Gives the number of shards, after which comes the file for what is set aside. */
static int32_t assign_shards(const bm_plan *plan, pending_list *list) {
    int64_t limit = plan->wishes->shard_size ? plan->wishes->shard_size : DEFAULT_SHARD_SIZE, used = 0;
    int32_t shard = 0;
    for (size_t i = 0; i < list->count; i += (size_t)list->items[i].item->encoding.part_count) {
        const bm_item *item = list->items[i].item;
        int64_t bytes = 0;
        for (int part = 0; !item->aside && part < item->encoding.part_count; part++)
            bytes += list->items[i + (size_t)part].tensor.bytes;
        if (used && bytes > bm_max(0, limit - used)) {
            shard++;
            used = 0;
        }
        used += bytes;
        for (int part = 0; part < item->encoding.part_count; part++)
            list->items[i + (size_t)part].tensor.file = shard;
    }
    for (size_t i = 0; i < list->count; i++)
        if (list->items[i].item->aside)
            list->items[i].tensor.file = shard + 1;
    return shard + 1;
}

/* The largest power of two, up to the widest element, that divides the tensor's size. */
static int64_t size_class(const pending *entry) {
    int64_t bytes = entry->tensor.bytes | WIDEST_ELEMENT;
    return bytes & -bytes;
}

/* There are no gaps in a safetensors file, so tensors of odd sizes go last, where they misalign no other. */
static int compare_in_shards(const void *left, const void *right) {
    const pending *a = left, *b = right;
    if (a->tensor.file != b->tensor.file)
        return a->tensor.file - b->tensor.file;
    if (size_class(a) != size_class(b))
        return (int)(size_class(b) - size_class(a));
    return (a->sequence > b->sequence) - (a->sequence < b->sequence);
}

/* Quantized modules by name, each with its parts in turn; then every other tensor by name. */
static int compare_aligned(const void *left, const void *right) {
    const pending *a = left, *b = right;
    bool a_packed = a->item->encoding.part_count > 1, b_packed = b->item->encoding.part_count > 1;
    if (a_packed != b_packed)
        return b_packed - a_packed;
    int order = a_packed ? strcmp(a->item->name, b->item->name) : strcmp(a->tensor.name, b->tensor.name);
    return order ? order : a->part - b->part;
}

static bool adopt(bm_plan *plan, pending_list *list, int (*compare)(const void *, const void *), bm_error *err) {
    if (!bm_sort_under_cap(list->items, list->count, sizeof *list->items, compare, err))
        return false;
    for (size_t i = 0; i < list->count; i++) {
        bm_tensor *tensor = BM_PUSH(&plan->tensors, err);
        if (!tensor)
            return false;
        *tensor = list->items[i].tensor;
        list->items[i].item->tensors[list->items[i].part] = (int32_t)i;
    }
    return true;
}

static bool add_file(bm_plan *plan, const char *name, bm_tensor *tensors, size_t count, const bm_json *metadata,
                     bm_error *err) {
    bm_planned_file *file = name ? BM_PUSH(&plan->files, err) : NULL;
    if (!file)
        return false;
    int64_t alignment = metadata ? 1 : plan->alignment;
    file->name = name;
    if (metadata)
        bm_safetensors_header(tensors, count, metadata, &file->header);
    file->bytes = (int64_t)file->header.length;
    for (size_t i = 0; i < count; i++) {
        tensors[i].offset = file->bytes;
        file->bytes = bm_round_up(file->bytes + tensors[i].bytes, alignment);
    }
    plan->file_bytes += file->bytes;
    return bm_text_check(&file->header, err) &&
           (file->header.length <= BM_JSON_MAX_BYTES ||
            bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                    "%s would hold too many tensors for a safetensors header; lower --shard-size", name));
}

static bool add_shards(bm_plan *plan, int32_t shards, bm_error *err) {
    bm_json *metadata = bm_json_new_object();
    bm_json_put_string(metadata, "format", plan->format->metadata);
    bool ok = bm_json_check(metadata, err);
    size_t first = 0;
    for (int32_t file = 0; ok && (file < shards || first < plan->tensors.count); file++) {
        size_t end = first;
        while (end < plan->tensors.count && plan->tensors.items[end].file == file)
            end++;
        const char *name = file == shards ? BM_ASIDE_FILE
                           : shards == 1
                               ? "model.safetensors"
                               : bm_arena_format(&plan->arena, err, "model-%05d-of-%05d.safetensors", file + 1, shards);
        ok = add_file(plan, name, plan->tensors.items + first, end - first, metadata, err);
        first = end;
    }
    bm_json_free(metadata);
    return ok;
}

static bool place(bm_plan *plan, pending_list *list, bm_error *err) {
    if (plan->format->container == BM_ALIGNED) {
        plan->alignment = plan->wishes->alignment ? plan->wishes->alignment : DEFAULT_ALIGNMENT;
        return adopt(plan, list, compare_aligned, err) &&
               add_file(plan, "weights.bin", plan->tensors.items, plan->tensors.count, NULL, err);
    }
    int32_t shards = assign_shards(plan, list);
    return adopt(plan, list, compare_in_shards, err) && add_shards(plan, shards, err);
}

bool bm_plan_lay_out(bm_plan *plan, bm_error *err) {
    pending_list list = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < plan->items.count; i++) {
        bm_item *item = &plan->items.items[i];
        plan->parameters += bm_item_is_cache_scale(item) ? 0 : bm_item_rows(item) * item->slabs->cols;
        ok = list_parts(plan, item, &list, err);
    }
    if (ok && !list.count)
        ok = bm_fail(err, BITMILL_ERROR_INPUT, "%s: no tensor would be left to write; drop less",
                     plan->source->store->path);
    ok = ok && refuse_duplicates(plan, &list, err) && place(plan, &list, err);
    free(list.items);
    return ok;
}
