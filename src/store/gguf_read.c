/* Opening GGUF files. No count is trusted: everything that one counts takes bytes, and the header has a limit. */
#include "store/gguf.h"

#include "base/blocks.h"
#include "base/pattern.h"
#include "base/quantity.h"
#include "base/sizes.h"

enum { FIRST_READ = 64 * 1024, MOST_KEYS = 65536, MOST_TENSORS = 1 << 20, LARGEST_ALIGNMENT = 1 << 24 };

#define LARGEST_SIZE ((int64_t)1 << 56)

/* Of each type that has a fixed size. */
static const int VALUE_BYTES[BM_META_TYPES] = {
    [BM_META_U8] = 1,  [BM_META_I8] = 1,   [BM_META_U16] = 2, [BM_META_I16] = 2, [BM_META_U32] = 4, [BM_META_I32] = 4,
    [BM_META_F32] = 4, [BM_META_BOOL] = 1, [BM_META_U64] = 8, [BM_META_I64] = 8, [BM_META_F64] = 8};

/* The header's length is stated nowhere, so more of the file is read as it is needed. After a failure, every call gives
 * nothing. */
typedef struct cursor {
    const bm_input *file;
    bm_text head; /* the start of the file */
    size_t at;
    bm_map keys;
    bool failed;
    bm_error *err;
} cursor;

static void refuse(cursor *c, const char *what) {
    if (!c->failed)
        bm_error_set(c->err, BITMILL_ERROR_INPUT, "%s: %s; download or copy it again", c->file->path, what);
    c->failed = true;
}

/* Valid until the next call. */
static bm_span take(cursor *c, uint64_t bytes) {
    int64_t limit = bm_min(c->file->size, BM_JSON_MAX_BYTES), held = (int64_t)c->head.length;
    if (bytes > (uint64_t)limit - c->at)
        refuse(c, limit == c->file->size ? "truncated or damaged: it ends within its GGUF header"
                                         : "damaged: its header would pass the limit of 100 MB");
    int64_t end = (int64_t)(c->at + bytes);
    if (!c->failed && end > held) {
        int64_t more = bm_min(limit, bm_max(end, held + held / 2 + FIRST_READ)) - held;
        bm_text_repeat(&c->head, 0, (size_t)more);
        c->failed =
            !bm_text_check(&c->head, c->err) || !bm_input_read(c->file, held, c->head.data + held, more, c->err);
    }
    if (c->failed || !bytes)
        return (bm_span){"", 0};
    c->at = (size_t)end;
    return (bm_span){c->head.data + c->at - bytes, (size_t)bytes};
}

static uint64_t take_number(cursor *c, int bytes) {
    uint64_t number = 0;
    bm_span span = take(c, (uint64_t)bytes);
    memcpy(&number, span.data, span.length);
    return number;
}

static bm_span take_string(cursor *c) {
    return take(c, take_number(c, sizeof(uint64_t)));
}

static const char *take_name(cursor *c, bm_arena *arena) {
    bm_span name = take_string(c);
    if (!name.length || name.length > BM_MAX_NAME_BYTES || memchr(name.data, 0, name.length))
        refuse(c, "damaged: a name is empty, too long, or no text");
    const char *copy = c->failed ? NULL : bm_arena_copy_prefix(arena, name.data, name.length, c->err);
    c->failed = !copy;
    return copy ? copy : "";
}

static bm_metadata_type take_type(cursor *c) {
    uint64_t type = take_number(c, sizeof(uint32_t));
    if (type >= BM_META_TYPES)
        refuse(c, "damaged: a key has a value of an unknown type");
    return c->failed ? BM_META_U8 : (bm_metadata_type)type;
}

/* ---- Keys ---- */

static void read_list(cursor *c, const char *key, bm_metadata *metadata) {
    bm_metadata_type type = take_type(c);
    uint64_t count = take_number(c, sizeof(uint64_t));
    size_t start = c->at;
    if (type == BM_META_LIST || count > BM_JSON_MAX_BYTES)
        refuse(c, "damaged: a list holds lists, or is longer than a header can be");
    for (uint64_t i = 0; type == BM_META_STRING && !c->failed && i < count; i++)
        take_string(c);
    take(c, count * (uint64_t)VALUE_BYTES[type]);
    bm_metadata_list *list = c->failed ? NULL : bm_metadata_add_list(metadata, key, type, c->err);
    if (list) {
        list->count = (int64_t)count;
        list->offset = (int64_t)start;
        bm_text_append_bytes(&list->bytes, c->head.data + start, c->at - start);
    }
    c->failed = !list || !bm_text_check(&list->bytes, c->err);
}

static bm_json *read_value(cursor *c, bm_metadata_type type) {
    if (type == BM_META_STRING) {
        bm_span string = take_string(c);
        bm_text copy = {0};
        bm_text_append_bytes(&copy, string.data, string.length);
        bm_json *json = copy.failed ? NULL : bm_json_new_string(bm_text_string(&copy));
        bm_text_free(&copy);
        return json;
    }
    union {
        uint64_t bits;
        int32_t i32;
        float f32;
        double f64;
    } value = {take_number(c, VALUE_BYTES[type])};
    if (type == BM_META_F32 || type == BM_META_F64)
        return bm_json_new_real(type == BM_META_F32 ? value.f32 : value.f64);
    if (type == BM_META_BOOL)
        return bm_json_new_boolean(value.bits != 0);
    int64_t sign = type == BM_META_I8 ? 0x80 : type == BM_META_I16 ? 0x8000 : 0;
    return bm_json_new_integer(type == BM_META_I32 ? value.i32 : ((int64_t)value.bits ^ sign) - sign);
}

static void read_key(cursor *c, bm_metadata *metadata) {
    const char *key = take_name(c, &metadata->arena);
    bm_metadata_type type = take_type(c);
    if (bm_map_get(&c->keys, key) >= 0)
        refuse(c, "damaged: a key appears twice");
    c->failed = c->failed || !bm_map_put(&c->keys, key, 0, c->err);
    if (type == BM_META_LIST) {
        read_list(c, key, metadata);
        return;
    }
    size_t start = c->at;
    bm_json_put(metadata->values, key, read_value(c, type));
    char *bytes = c->failed ? NULL : bm_arena_allocate(&metadata->arena, c->at - start, 1, c->err);
    bm_metadata_entry *entry = bytes ? BM_PUSH(&metadata->as_read, c->err) : NULL;
    c->failed = !entry;
    if (entry)
        *entry = (bm_metadata_entry){key, type, {memcpy(bytes, c->head.data + start, c->at - start), c->at - start}};
}

bool bm_gguf_lacks_merges(const bm_metadata *metadata) {
    return bm_equal(bm_json_get_string(metadata->values, "tokenizer.ggml.model"), "gpt2") &&
           !bm_equal(bm_json_get_string(metadata->values, "tokenizer.ggml.pre"), "kimi-k2") &&
           !bm_metadata_find_list(metadata, "tokenizer.ggml.merges", BM_META_STRING);
}

/* ---- Tensors ---- */

static void settle_type(cursor *c, bm_tensor *tensor, uint64_t id) {
    const bm_block_type *block = bm_block_type_by_id((int64_t)id);
    int64_t *last = &tensor->shape[tensor->rank - 1];
    int dtype = 0;
    while (dtype < BM_DTYPE_COUNT && bm_gguf_type_of((bm_dtype)dtype) != (int64_t)id)
        dtype++;
    if (!block && dtype == BM_DTYPE_COUNT) {
        bm_error_set(c->err, BITMILL_ERROR_UNSUPPORTED, "%s: tensor %s has the type %llu, which bitmill does not know",
                     c->file->path, tensor->name, (unsigned long long)id);
        c->failed = true;
        return;
    }
    if (block && *last % block->weights)
        refuse(c, "damaged: a tensor's rows are not whole blocks of its type");
    tensor->dtype = block ? BM_U8 : (bm_dtype)dtype;
    tensor->block_id = (uint16_t)(block ? block->id : 0);
    *last = block ? *last / block->weights * block->bytes : *last;
    tensor->bytes = bm_dtype_bytes(tensor->dtype);
    for (int axis = 0; !c->failed && axis < tensor->rank; axis++)
        if (!bm_checked_multiply(tensor->bytes, tensor->shape[axis], &tensor->bytes) ||
            tensor->bytes > LARGEST_SIZE / 16)
            refuse(c, "damaged: a tensor is too large for any file");
}

/* Its offset must be `*end`, which it moves on. */
static void read_tensor(cursor *c, bm_store *store, int64_t alignment, int64_t *end) {
    bm_tensor tensor = {.name = take_name(c, &store->arena), .file = (int32_t)store->files.count - 1};
    uint64_t rank = take_number(c, sizeof(uint32_t));
    if (!rank || rank > BM_GGUF_MAX_RANK)
        refuse(c, "damaged: a tensor has no dimensions, or more than 4");
    tensor.rank = c->failed ? 0 : (int32_t)rank;
    for (int axis = tensor.rank; axis-- > 0;) {
        tensor.shape[axis] = (int64_t)take_number(c, sizeof(uint64_t));
        if (tensor.shape[axis] <= 0 || tensor.shape[axis] > LARGEST_SIZE)
            refuse(c, "damaged: a tensor is empty, or too large for any file");
    }
    uint64_t type = take_number(c, sizeof(uint32_t));
    tensor.offset = (int64_t)take_number(c, sizeof(uint64_t));
    if (tensor.offset != *end || tensor.offset > LARGEST_SIZE)
        refuse(c, "damaged: a tensor does not start where the one before it ends");
    if (!c->failed)
        settle_type(c, &tensor, type);
    bm_tensor *added = c->failed ? NULL : BM_PUSH(&store->tensors, c->err);
    c->failed = !added;
    if (added) {
        *added = tensor;
        *end = bm_round_up(*end + tensor.bytes, alignment);
    }
}

/* ---- Files ---- */

/* `earlier` splits have so many tensors. */
static void read_counts(cursor *c, size_t earlier, uint64_t *tensors, uint64_t *keys) {
    if (!bm_span_equal(take(c, 4), (bm_span){"GGUF", 4}))
        refuse(c, "it does not start with \"GGUF\"");
    uint64_t version = take_number(c, sizeof(uint32_t));
    if (!c->failed && version != 2 && version != 3) {
        bm_error_set(c->err, BITMILL_ERROR_UNSUPPORTED,
                     "%s: bitmill reads GGUF versions 2 and 3, little-endian, and this is %llu", c->file->path,
                     (unsigned long long)version);
        c->failed = true;
    }
    *tensors = take_number(c, sizeof(uint64_t));
    *keys = take_number(c, sizeof(uint64_t));
    if (*tensors > MOST_TENSORS - earlier || *keys > MOST_KEYS)
        refuse(c, "damaged: it counts more than the limit of 1,048,576 tensors or 65,536 keys");
}

static bool read_file(const bm_opening *opening, const char *name, bm_metadata *metadata, bm_error *err) {
    bm_store *store = opening->store;
    cursor c = {.file = bm_opening_add_file(opening, name, err), .err = err};
    if (!c.file || !bm_json_check(metadata->values = bm_json_new_object(), err))
        return false;
    uint64_t tensors = 0, keys = 0;
    read_counts(&c, store->tensors.count, &tensors, &keys);
    for (uint64_t i = 0; !c.failed && i < keys; i++)
        read_key(&c, metadata);
    int64_t alignment = bm_json_get_integer(metadata->values, "general.alignment", BM_GGUF_ALIGNMENT), end = 0;
    if (alignment <= 0 || alignment > LARGEST_ALIGNMENT || (alignment & (alignment - 1)))
        refuse(&c, "damaged: its alignment is not a power of two");
    size_t first = store->tensors.count;
    for (uint64_t i = 0; !c.failed && i < tensors; i++)
        read_tensor(&c, store, alignment, &end);
    bm_text_free(&c.head);
    bm_map_free(&c.keys);
    return !c.failed && bm_json_check(metadata->values, err) &&
           (!tensors || bm_opening_check_spans(opening, c.file, first, bm_round_up((int64_t)c.at, alignment), err));
}

static bool read_split(const bm_opening *opening, const char *first, int64_t number, int64_t count, bm_error *err) {
    bm_store *store = opening->store;
    const char *name =
        bm_arena_format(&store->arena, err, "%.*s-%05lld%s", (int)(strlen(first) - BM_GGUF_SPLIT_TAIL), first,
                        (long long)number + 1, first + strlen(first) - BM_GGUF_SPLIT_TAIL + strlen("-00001"));
    if (!name)
        return false;
    if (!bm_place_has(&store->place, name))
        return bm_opening_flaw(opening, BM_FLAW_MISSING_FILE, name, err,
                               "%s: the split %s is missing; download it again", store->place.label, name);
    bm_metadata own = {0};
    bool ok =
        read_file(opening, name, &own, err) &&
        ((bm_json_get_integer(own.values, "split.no", -1) == number &&
          bm_json_get_integer(own.values, "split.count", 0) == count) ||
         bm_fail(err, BITMILL_ERROR_INPUT, "%s: %s is not the split that its name says", store->place.label, name));
    bm_metadata_free(&own);
    return ok;
}

bool bm_gguf_open(const bm_opening *opening, bm_error *err) {
    bm_store *store = opening->store;
    const char *name = bm_gguf_find_model(store, err);
    store->framework = "gguf";
    if (!name || !read_file(opening, name, &store->metadata, err))
        return false;
    int64_t splits = bm_json_get_integer(store->metadata.values, "split.count", 1);
    if (splits > 1 && (splits > UINT16_MAX || !bm_glob_match(BM_GGUF_FIRST_SPLIT, name) ||
                       bm_json_get_integer(store->metadata.values, "split.no", 0)))
        return bm_fail(err, BITMILL_ERROR_INPUT,
                       "%s is one of %s splits; give the first, under its name that has -00001-of- in it", store->path,
                       bm_show_count(splits).text);
    for (int64_t number = 1; number < splits; number++)
        if (!read_split(opening, name, number, splits, err))
            return false;
    int64_t promised = bm_json_get_integer(store->metadata.values, "split.tensors.count", -1);
    if (splits > 1 && promised >= 0 && promised != (int64_t)store->tensors.count &&
        !store->flaws[BM_FLAW_MISSING_FILE].count && !store->flaws[BM_FLAW_SHORT_FILE].count)
        return bm_fail(
            err, BITMILL_ERROR_INPUT,
            "%s: its splits hold %s tensors, and should hold %s; some are of another file, so download all again",
            store->path, bm_show_count((int64_t)store->tensors.count).text, bm_show_count(promised).text);
    return bm_opening_sort(opening, err);
}
