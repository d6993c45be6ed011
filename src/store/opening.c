#include "store/opening.h"

#include "base/quantity.h"
#include "base/sizes.h"
#include "base/sort.h"
#include "base/system.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

enum { SPARE_DESCRIPTORS = 256 };

bool bm_opening_flaw(const bm_opening *opening, bm_flaw_kind kind, const char *subject, bm_error *err,
                     const char *format, ...) {
    bm_store *store = opening->store;
    bm_flaw *flaw = &store->flaws[kind];
    if (flaw->count++)
        return true;
    char message[sizeof err->message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    if (!opening->tolerant && kind <= BM_FLAW_DUPLICATE_TENSOR)
        return bm_fail(err, BITMILL_ERROR_INPUT, "%s", message);
    flaw->subject = bm_arena_copy(&store->arena, subject, err);
    flaw->message = bm_arena_copy(&store->arena, message, err);
    return flaw->subject && flaw->message;
}

const bm_input *bm_opening_add_file(const bm_opening *opening, const char *name, bm_error *err) {
    bm_store *store = opening->store;
    bm_allow_open_files((int64_t)store->files.count + SPARE_DESCRIPTORS);
    bm_input *input = BM_PUSH(&store->files, err);
    bool ok = input && bm_input_open(input, &store->place, name, err) && bm_input_refuse_pointer(input, err);
    return ok ? input : NULL;
}

/* ---- One tensor's entry ---- */

static void scan_dtype(bm_scan *scan, bm_tensor *tensor) {
    const char *name = bm_scan_string(scan);
    if (!scan->failed && !bm_dtype_from_name(name, &tensor->dtype))
        bm_scan_fail(scan, "tensor %s has the unknown dtype '%.40s'", tensor->name, name);
}

static void scan_shape(bm_scan *scan, bm_tensor *tensor) {
    for (bm_scan_open(scan, '['); bm_scan_item(scan);) {
        if (tensor->rank == BM_MAX_RANK)
            bm_scan_fail(scan, "tensor %s has more than the limit of %d dimensions", tensor->name, BM_MAX_RANK);
        else
            tensor->shape[tensor->rank++] = bm_scan_count(scan);
    }
}

static void scan_span(bm_scan *scan, bm_tensor *tensor) {
    int64_t ends[2] = {0}, count = 0;
    for (bm_scan_open(scan, '['); bm_scan_item(scan); count++)
        ends[count > 0] = bm_scan_count(scan);
    if (count != 2 || ends[1] < ends[0])
        bm_scan_fail(scan, "tensor %s: expected \"data_offsets\" to be a start and an end that is not before it",
                     tensor->name);
    tensor->offset = ends[0];
    tensor->bytes = ends[1] - ends[0];
}

static void scan_offset(bm_scan *scan, bm_tensor *tensor) {
    tensor->offset = bm_scan_count(scan);
}

static void scan_bytes(bm_scan *scan, bm_tensor *tensor) {
    tensor->bytes = bm_scan_count(scan);
}

typedef struct {
    const char *key;
    void (*scan)(bm_scan *scan, bm_tensor *tensor);
} field;

enum { MOST_FIELDS = 4 };

static const field BY_ENDS[] = {{"dtype", scan_dtype}, {"shape", scan_shape}, {"data_offsets", scan_span}, {0}};
static const field BY_SIZE[] = {
    {"dtype", scan_dtype}, {"shape", scan_shape}, {"offset", scan_offset}, {"bytes", scan_bytes}, {0}};

static void scan_fields(bm_scan *scan, const field *fields, bm_tensor *tensor) {
    bool seen[MOST_FIELDS] = {0};
    for (bm_scan_open(scan, '{'); bm_scan_member(scan);) {
        size_t i = 0;
        while (fields[i].key && !bm_scan_key_is(scan, fields[i].key))
            i++;
        if (!fields[i].key) {
            bm_scan_skip(scan);
        } else if (seen[i]) {
            bm_scan_fail(scan, "tensor %s has \"%s\" twice", tensor->name, fields[i].key);
        } else {
            seen[i] = true;
            fields[i].scan(scan, tensor);
        }
    }
    for (size_t i = 0; fields[i].key; i++)
        if (!seen[i])
            bm_scan_fail(scan, "tensor %s has no \"%s\"", tensor->name, fields[i].key);
}

/* Far beyond any file, and low enough that sums of offsets and products of any of a tensor's sizes cannot overflow. */
static const int64_t LARGEST_SIZE = (int64_t)1 << 56;

static void check_size(bm_scan *scan, const bm_tensor *tensor) {
    int64_t bits = bm_dtype_bits(tensor->dtype);
    bool fits = tensor->offset <= LARGEST_SIZE, empty = false;
    for (int i = 0; i < tensor->rank; i++) {
        empty |= tensor->shape[i] == 0;
        fits = fits && bm_checked_multiply(bits, bm_max(tensor->shape[i], 1), &bits) && bits <= LARGEST_SIZE;
    }
    bits = empty ? 0 : bits;
    if (fits && bits % 8 == 0 && bits / 8 == tensor->bytes)
        return;
    bm_shown shape = bm_show_shape(tensor->shape, tensor->rank);
    const char *dtype = bm_dtype_name(tensor->dtype);
    if (!fits)
        bm_scan_fail(scan, "tensor %s: its offset, or its shape %s, is too large for any file", tensor->name,
                     shape.text);
    else if (bits % 8)
        bm_scan_fail(scan, "tensor %s: %s %s does not fill whole bytes", tensor->name, dtype, shape.text);
    else
        bm_scan_fail(scan, "tensor %s: %s %s takes %s bytes, but it is given %s", tensor->name, dtype, shape.text,
                     bm_show_count(bits / 8).text, bm_show_count(tensor->bytes).text);
}

void bm_opening_scan_tensor(const bm_opening *opening, bm_scan *scan, int32_t file) {
    bm_store *store = opening->store;
    if (scan->key.length > BM_MAX_NAME_BYTES) {
        bm_scan_fail(scan, "the name of tensor %.100s... is longer than the limit of %d bytes", scan->key.data,
                     BM_MAX_NAME_BYTES);
        return;
    }
    const char *name = bm_arena_copy(&store->arena, bm_text_string(&scan->key), scan->err);
    bm_tensor *tensor = name ? BM_PUSH(&store->tensors, scan->err) : NULL;
    scan->failed = !tensor;
    if (!tensor)
        return;
    *tensor = (bm_tensor){.name = name, .file = file};
    scan_fields(scan, store->container->gapless ? BY_ENDS : BY_SIZE, tensor);
    if (!scan->failed)
        check_size(scan, tensor);
    else if (!strstr(scan->err->message, name))
        bm_error_set(
            scan->err, scan->err->status, "%s of tensor %s", (bm_error[]) { *scan->err } -> message, name);
}

/* ---- The tensors together ---- */

static int compare_spans(const void *left, const void *right) {
    const bm_tensor *a = left, *b = right;
    if (a->offset != b->offset)
        return a->offset < b->offset ? -1 : 1;
    return (a->bytes > b->bytes) - (a->bytes < b->bytes);
}

/* `tensors` are in order of their offsets, and the last ends after the file. */
static bool drop_cut_tensors(const bm_opening *opening, const bm_input *file, size_t first, bm_error *err) {
    bm_tensors *tensors = &opening->store->tensors;
    const bm_tensor *last = &tensors->items[tensors->count - 1];
    while (tensors->count > first &&
           tensors->items[tensors->count - 1].offset + tensors->items[tensors->count - 1].bytes > file->size)
        tensors->count--;
    return bm_opening_flaw(opening, BM_FLAW_SHORT_FILE, file->name, err,
                           "%s: truncated: it has %s of %s bytes, which cuts tensor %s; download or copy it again",
                           file->path, bm_show_count(file->size).text, bm_show_count(last->offset + last->bytes).text,
                           tensors->items[tensors->count].name);
}

bool bm_opening_check_spans(const bm_opening *opening, const bm_input *file, size_t first, int64_t start,
                            bm_error *err) {
    bm_store *store = opening->store;
    bool packed = store->container->gapless;
    if (store->tensors.count > first && !bm_sort_under_cap(store->tensors.items + first, store->tensors.count - first,
                                                           sizeof(bm_tensor), compare_spans, err))
        return false;
    int64_t end = start;
    for (size_t i = first; i < store->tensors.count; i++) {
        bm_tensor *tensor = &store->tensors.items[i];
        tensor->offset += start;
        if (tensor->offset < end)
            return bm_fail(err, BITMILL_ERROR_INPUT, "%s: tensor %s overlaps tensor %s; the file is damaged",
                           file->path, tensor->name, tensor[-1].name);
        if (packed && tensor->offset > end)
            return bm_fail(err, BITMILL_ERROR_INPUT,
                           "%s: a gap of %s bytes lies before tensor %s, which safetensors forbids", file->path,
                           bm_show_count(tensor->offset - end).text, tensor->name);
        end = tensor->offset + tensor->bytes;
    }
    if (packed && end < file->size)
        return bm_fail(err, BITMILL_ERROR_INPUT, "%s: %s bytes follow the last tensor; the file is damaged", file->path,
                       bm_show_count(file->size - end).text);
    return end <= file->size || drop_cut_tensors(opening, file, first, err);
}

static int compare_names(const void *left, const void *right) {
    const bm_tensor *a = left, *b = right;
    int order = bm_compare_naturally(a->name, b->name);
    return order ? order : a->file - b->file;
}

static bool report_duplicate(const bm_opening *opening, const bm_tensor *kept, const bm_tensor *again, bm_error *err) {
    const char *path = bm_store_file_of(opening->store, again);
    if (kept->file == again->file)
        return bm_fail(err, BITMILL_ERROR_INPUT, "%s: tensor %s is listed twice; the file is damaged", path,
                       kept->name);
    return bm_opening_flaw(opening, BM_FLAW_DUPLICATE_TENSOR, kept->name, err,
                           "%s: tensor %s is also in %s; remove the shards that are left from another save", path,
                           kept->name, opening->store->files.items[kept->file].name);
}

bool bm_opening_sort(const bm_opening *opening, bm_error *err) {
    bm_store *store = opening->store;
    bm_tensor *tensors = store->tensors.items;
    if (!bm_sort_under_cap(tensors, store->tensors.count, sizeof *tensors, compare_names, err))
        return false;
    size_t kept = 0;
    for (size_t i = 0; i < store->tensors.count; i++) {
        if (kept && bm_equal(tensors[kept - 1].name, tensors[i].name)) {
            if (!report_duplicate(opening, &tensors[kept - 1], &tensors[i], err))
                return false;
            continue;
        }
        tensors[kept] = tensors[i];
        if (!bm_map_put(&store->by_name, tensors[kept].name, (int64_t)kept, err))
            return false;
        kept++;
    }
    store->tensors.count = kept;
    return true;
}
