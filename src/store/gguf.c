#include "store/gguf.h"

#include "base/blocks.h"
#include "base/sizes.h"

enum { VERSION = 3, MOST_SPLITS = 9999 };

int32_t bm_gguf_type_of(bm_dtype dtype) {
    static const struct {
        bm_dtype dtype;
        int32_t id;
    } PLAIN[] = {{BM_F32, 0},  {BM_F16, 1},  {BM_I8, 24},  {BM_I16, 25},
                 {BM_I32, 26}, {BM_I64, 27}, {BM_F64, 28}, {BM_BF16, 30}};
    for (size_t i = 0; i < BM_COUNT(PLAIN); i++)
        if (PLAIN[i].dtype == dtype)
            return PLAIN[i].id;
    return -1;
}

/* ---- The header ---- */

static void put_number(bm_text *out, uint64_t value, size_t bytes) {
    bm_text_append_bytes(out, &value, bytes);
}

static void put_key(bm_text *out, const char *key, bm_metadata_type type) {
    bm_metadata_append_string(out, (bm_span){key, strlen(key)});
    put_number(out, type, sizeof(uint32_t));
}

static void put_value(bm_text *out, const char *key, const bm_json *value) {
    float real = (float)bm_json_real(value, 0);
    switch (bm_json_type_of(value)) {
    case BM_JSON_BOOLEAN:
        put_key(out, key, BM_META_BOOL);
        put_number(out, bm_json_boolean(value, false), 1);
        break;
    case BM_JSON_INTEGER:
        put_key(out, key, BM_META_U32);
        put_number(out, (uint64_t)bm_json_integer(value, 0), sizeof(uint32_t));
        break;
    case BM_JSON_REAL:
        put_key(out, key, BM_META_F32);
        bm_text_append_bytes(out, &real, sizeof real);
        break;
    default:
        put_key(out, key, BM_META_STRING);
        bm_metadata_append_string(out, bm_span_of_json(value));
    }
}

static void put_list(bm_text *out, const bm_metadata_list *list) {
    put_key(out, list->key, BM_META_LIST);
    put_number(out, list->type, sizeof(uint32_t));
    put_number(out, (uint64_t)list->count, sizeof(uint64_t));
    bm_text_append_bytes(out, bm_text_string(&list->bytes), list->bytes.length);
}

/* The layout's own keys are not, since they are written anew. */
static bool is_inherited(const bm_metadata *metadata, const char *key) {
    bool own = bm_json_has(metadata->values, key) || bm_starts_with(key, "split.") ||
               bm_equal(key, "general.file_type") || bm_equal(key, "general.alignment");
    for (size_t i = 0; i < metadata->lists.count; i++)
        own |= bm_equal(metadata->lists.items[i].key, key);
    return !own;
}

static size_t put_inherited(const bm_metadata *metadata, bm_text *out) {
    const bm_metadata *source = metadata->inherited;
    size_t keys = 0;
    for (size_t i = 0; i < source->as_read.count; i++) {
        const bm_metadata_entry *entry = &source->as_read.items[i];
        if (!is_inherited(metadata, entry->key))
            continue;
        put_key(out, entry->key, entry->type);
        bm_text_append_bytes(out, entry->bytes.data, entry->bytes.length);
        keys++;
    }
    for (size_t i = 0; i < source->lists.count; i++) {
        if (!is_inherited(metadata, source->lists.items[i].key))
            continue;
        put_list(out, &source->lists.items[i]);
        keys++;
    }
    return keys;
}

/* Gives how many keys that makes. */
static size_t put_metadata(const bm_placement *placement, bm_text *out) {
    const bm_metadata *metadata = placement->metadata;
    size_t keys = 1 + metadata->lists.count;
    for (bm_json_member m = bm_json_first(metadata->values); m.key; m = bm_json_next(m)) {
        if (!bm_json_get(metadata->values, m.key))
            continue;
        put_value(out, m.key, m.value);
        keys++;
    }
    put_key(out, "general.file_type", BM_META_U32);
    put_number(out, (uint64_t)placement->file_type, sizeof(uint32_t));
    keys += metadata->inherited ? put_inherited(metadata, out) : 0;
    for (size_t i = 0; i < metadata->lists.count; i++)
        put_list(out, &metadata->lists.items[i]);
    return keys;
}

static size_t put_split(const bm_placement *placement, int32_t file, int32_t files, bm_text *out) {
    put_key(out, "split.no", BM_META_U16);
    put_number(out, (uint64_t)file, sizeof(uint16_t));
    put_key(out, "split.count", BM_META_U16);
    put_number(out, (uint64_t)files, sizeof(uint16_t));
    put_key(out, "split.tensors.count", BM_META_I32);
    put_number(out, placement->placings.count + bm_json_count(placement->metadata->vectors), sizeof(int32_t));
    return 3;
}

/* Gives the offset of the next tensor. */
static int64_t put_tensor(bm_text *out, const bm_tensor *tensor, int64_t offset) {
    const bm_block_type *block = tensor->block_id ? bm_block_type_by_id(tensor->block_id) : NULL;
    bm_metadata_append_string(out, (bm_span){tensor->name, strlen(tensor->name)});
    put_number(out, (uint64_t)tensor->rank, sizeof(uint32_t));
    for (int axis = tensor->rank; axis-- > 0;) {
        int64_t size = tensor->shape[axis];
        put_number(out, (uint64_t)(block && axis == tensor->rank - 1 ? size / block->bytes * block->weights : size),
                   sizeof(uint64_t));
    }
    put_number(out, (uint64_t)(block ? block->id : bm_gguf_type_of(tensor->dtype)), sizeof(uint32_t));
    put_number(out, (uint64_t)offset, sizeof(uint64_t));
    return bm_round_up(offset + tensor->bytes, BM_GGUF_ALIGNMENT);
}

static void align(bm_text *out) {
    bm_text_repeat(out, 0, (size_t)bm_round_up((int64_t)out->length, BM_GGUF_ALIGNMENT) - out->length);
}

static void put_vector(bm_text *out, const bm_json *numbers) {
    for (size_t i = 0; i < bm_json_count(numbers); i++)
        bm_text_append_bytes(out, &(float){(float)bm_json_real(bm_json_at(numbers, i), 0)}, sizeof(float));
    align(out);
}

/* The metadata's vectors are the first file's first tensors, and so their values can end the header. */
static void plan_file(const bm_placement *placement, bm_placing *list, size_t count, int32_t files,
                      bm_planned_file *file) {
    int32_t number = list->tensor.file;
    const bm_json *vectors = number ? NULL : placement->metadata->vectors;
    bm_text *out = &file->header;
    bm_text_append(out, "GGUF");
    put_number(out, VERSION, sizeof(uint32_t));
    put_number(out, count + bm_json_count(vectors), sizeof(uint64_t));
    size_t count_at = out->length;
    put_number(out, 0, sizeof(uint64_t));
    uint64_t keys = number ? 0 : put_metadata(placement, out);
    keys += files > 1 ? put_split(placement, number, files, out) : 0;
    if (!out->failed)
        memcpy(out->data + count_at, &keys, sizeof keys);

    int64_t offset = 0;
    for (bm_json_member m = bm_json_first(vectors); m.key; m = bm_json_next(m)) {
        int64_t floats = (int64_t)bm_json_count(m.value);
        offset =
            put_tensor(out, &(bm_tensor){m.key, BM_F32, .bytes = 4 * floats, .rank = 1, .shape = {floats}}, offset);
    }
    for (size_t i = 0; i < count; i++)
        offset = put_tensor(out, &list[i].tensor, offset);
    align(out);
    for (bm_json_member m = bm_json_first(vectors); m.key; m = bm_json_next(m))
        put_vector(out, m.value);
    file->bytes = (int64_t)out->length;
    for (size_t i = 0; i < count; i++) {
        list[i].tensor.offset = file->bytes;
        file->bytes = bm_round_up(file->bytes + list[i].tensor.bytes, BM_GGUF_ALIGNMENT);
    }
}

/* ---- Files ---- */

static bool admit(const bm_placement *placement, bm_tensor *tensor, bm_error *err) {
    if (strlen(tensor->name) > BM_GGUF_LONGEST_NAME || tensor->rank > BM_GGUF_MAX_RANK ||
        (!tensor->block_id && bm_gguf_type_of(tensor->dtype) < 0))
        return bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                       "GGUF cannot hold %s, which is %s in %d dimensions: it takes floats and signed integers, %d "
                       "dimensions, and names of %d bytes",
                       tensor->name, bm_dtype_name(tensor->dtype), tensor->rank, BM_GGUF_MAX_RANK,
                       BM_GGUF_LONGEST_NAME);
    return bm_rearrange_tensor(&placement->metadata->rearrangements, true, tensor, err);
}

/* One file, unless a size is given. */
static bool lay_out(bm_placement *placement, bm_error *err) {
    bm_placing *list = placement->placings.items;
    size_t count = placement->placings.count;
    int64_t used = 0;
    int32_t files = 1;
    for (bm_placing *placing = list; placing < list + count; placing++) {
        if (!admit(placement, &placing->tensor, err))
            return false;
        bool full = used && placement->shard_size && placing->tensor.bytes > placement->shard_size - used;
        used = (full ? 0 : used) + placing->tensor.bytes;
        files += full;
        placing->tensor.file = files - 1;
    }
    if (files > MOST_SPLITS)
        return bm_fail(err, BITMILL_ERROR_USAGE, "that would be over %d files; raise --shard-size", MOST_SPLITS);
    placement->alignment = 0;
    for (size_t first = 0, end = 0; first < count; first = end) {
        while (end < count && list[end].tensor.file == list[first].tensor.file)
            end++;
        bm_planned_file *file = BM_PUSH(placement->files, err);
        if (!file)
            return false;
        file->name = files == 1 ? bm_arena_format(placement->arena, err, "%s" BM_GGUF_ENDING, placement->stem)
                                : bm_arena_format(placement->arena, err, "%s-%05d-of-%05d" BM_GGUF_ENDING,
                                                  placement->stem, list[first].tensor.file + 1, files);
        plan_file(placement, list + first, end - first, files, file);
        if (!file->name || !bm_text_check(&file->header, err))
            return false;
    }
    return true;
}

/* For `ollama create`. It lists every split, and so also tells a later job which files are this model's. */
static void write_modelfile(const bm_tensor *tensors, size_t count, const char *const *file_names, int64_t parameters,
                            bm_text *out) {
    (void)parameters;
    bm_text_append(out, BM_MODELFILE_MARK "\n");
    for (int32_t file = 0; file <= tensors[count - 1].file; file++)
        bm_text_format(out, "FROM ./%s\n", file_names[file]);
}

const bm_container BM_CONTAINER_GGUF = {
    .name = "GGUF",
    .self_describing = true,
    .mendable = true,
    .ending = BM_GGUF_ENDING,
    .detect = bm_gguf_detect,
    .open = bm_gguf_open,
    .lay_out = lay_out,
    .index = BM_MODELFILE,
    .write_index = write_modelfile,
};
