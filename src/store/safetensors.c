/* Safetensors as a container: shards that each have a JSON header and no gaps, and an index. */
#include "store/safetensors.h"

#include "base/sizes.h"
#include "base/sort.h"
#include "store/named_files.h"
#include "store/opening.h"

#define DEFAULT_SHARD_SIZE ((int64_t)5000000000)

enum { WIDEST_ELEMENT = 8 };

static bool has_ending(const bm_place *place, const char *suffix) {
    for (size_t i = 0; i < place->names.count; i++)
        if (bm_ends_with(place->names.items[i], suffix))
            return true;
    return false;
}

/* A lone file may have any name that is not another container's. */
static bool detect(const bm_store *store) {
    const bm_place *place = &store->place;
    const char *named = bm_named_main_file(store->config);
    if (place->only)
        return !BM_CONTAINER_ALIGNED.detect(store) && !BM_CONTAINER_GGUF.detect(store);
    return (named && bm_place_has(place, named)) || has_ending(place, ".safetensors") ||
           has_ending(place, ".safetensors.index.json");
}

/* A module's parts stay in one shard. Gives the number of shards, after which comes the file for what is set aside. */
static int32_t assign_shards(bm_placing *list, size_t count, int64_t limit) {
    int64_t used = 0;
    int32_t shard = 0;
    for (bm_placing *module = list; module < list + count; module += module->part_count) {
        int64_t bytes = 0;
        for (int part = 0; !module->aside && part < module->part_count; part++)
            bytes += module[part].tensor.bytes;
        if (used && bytes > bm_max(0, limit - used)) {
            shard++;
            used = 0;
        }
        used += bytes;
        for (int part = 0; part < module->part_count; part++)
            module[part].tensor.file = shard;
    }
    for (size_t i = 0; i < count; i++)
        if (list[i].aside)
            list[i].tensor.file = shard + 1;
    return shard + 1;
}

/* The largest power of two, up to the widest element, that divides the tensor's size. */
static int64_t size_class(const bm_placing *entry) {
    int64_t bytes = entry->tensor.bytes | WIDEST_ELEMENT;
    return bytes & -bytes;
}

/* There are no gaps in a safetensors file, so tensors of odd sizes go last, where they misalign no other. */
static int compare_in_shards(const void *left, const void *right) {
    const bm_placing *a = left, *b = right;
    if (a->tensor.file != b->tensor.file)
        return a->tensor.file - b->tensor.file;
    if (size_class(a) != size_class(b))
        return (int)(size_class(b) - size_class(a));
    return (a->sequence > b->sequence) - (a->sequence < b->sequence);
}

static bool add_file(bm_placement *layout, const char *name, bm_placing *list, size_t count, const bm_json *metadata,
                     bm_error *err) {
    bm_planned_file *file = name ? BM_PUSH(layout->files, err) : NULL;
    if (!file)
        return false;
    file->name = name;
    bm_safetensors_header_of(&list->tensor, sizeof *list, count, metadata, &file->header);
    file->bytes = (int64_t)file->header.length;
    for (size_t i = 0; i < count; i++) {
        list[i].tensor.offset = file->bytes;
        file->bytes += list[i].tensor.bytes;
    }
    return bm_text_check(&file->header, err) &&
           (file->header.length <= BM_JSON_MAX_BYTES ||
            bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                    "%s would hold too many tensors for a safetensors header; lower --shard-size", name));
}

static bool lay_out(bm_placement *layout, bm_error *err) {
    bm_placing *list = layout->placings.items;
    size_t count = layout->placings.count, first = 0;
    int32_t shards = assign_shards(list, count, layout->shard_size ? layout->shard_size : DEFAULT_SHARD_SIZE);
    bm_json *metadata = bm_json_new_object();
    bm_json_put_string(metadata, "format", layout->framework);
    layout->alignment = 0;
    bool ok = bm_json_check(metadata, err) && bm_sort_under_cap(list, count, sizeof *list, compare_in_shards, err);
    for (int32_t file = 0; ok && (file < shards || first < count); file++) {
        size_t end = first;
        while (end < count && list[end].tensor.file == file)
            end++;
        const char *name =
            file == shards ? list[first].aside
            : shards == 1  ? "model.safetensors"
                           : bm_arena_format(layout->arena, err, "model-%05d-of-%05d.safetensors", file + 1, shards);
        ok = add_file(layout, name, list + first, end - first, metadata, err);
        first = end;
    }
    bm_json_free(metadata);
    return ok;
}

const bm_container BM_CONTAINER_SAFETENSORS = {
    .name = "safetensors",
    .gapless = true,
    .mendable = true,
    .entry_bytes = 80,
    .detect = detect,
    .open = bm_read_shards,
    .lay_out = lay_out,
    .index = BM_SAFETENSORS_INDEX,
    .write_index = bm_safetensors_index,
};
