#include "store/index.h"

#include "base/cap.h"
#include "base/quantity.h"
#include "base/sort.h"

#include <stdlib.h>

/* A byte of an index costs a job at most this many, through the headers, the plan, its manifest and the result. */
enum { COST_PER_BYTE = 48 };

typedef bool entry_visitor(void *context, const char *tensor, const char *file, bm_error *err);

static bool walk(bm_index *index, entry_visitor *visit, void *context, bm_error *err) {
    bm_scan scan = bm_scan_start(bm_span_of(&index->text), index->input.path, err);
    size_t entries = 0;
    for (bm_scan_open(&scan, '{'); bm_scan_member(&scan);) {
        if (bm_scan_key_is(&scan, "weight_map")) {
            for (bm_scan_open(&scan, '{'); bm_scan_member(&scan); entries++) {
                const char *file = bm_scan_string(&scan);
                while (bm_starts_with(file, "./"))
                    file += 2;
                scan.failed = scan.failed || !visit(context, bm_text_string(&scan.key), file, err);
            }
        } else if (bm_scan_key_is(&scan, "metadata")) {
            bm_json *metadata = bm_scan_value(&scan);
            index->total_size = bm_json_get_integer(metadata, "total_size", -1);
            bm_json_free(metadata);
        } else {
            bm_scan_skip(&scan);
        }
    }
    if (!entries)
        bm_scan_fail(&scan, "expected a \"weight_map\" from tensors to their files");
    return bm_scan_finish(&scan);
}

static bool collect_file(void *context, const char *tensor, const char *file, bm_error *err) {
    bm_index *index = context;
    if (bm_map_get(&index->first_tensor, file) >= 0)
        return true;
    if (!bm_path_is_contained(file))
        return bm_fail(err, BITMILL_ERROR_INPUT,
                       "%s: tensor %.512s is put in '%.300s', which leaves the model's folder", index->input.path,
                       tensor, file);
    const char **name = BM_PUSH(&index->files, err), **example = BM_PUSH(&index->examples, err);
    return name && example && (*name = bm_arena_copy(&index->arena, file, err)) &&
           (*example = bm_arena_copy(&index->arena, tensor, err)) &&
           bm_map_put(&index->first_tensor, *name, (int64_t)index->examples.count - 1, err);
}

bool bm_index_load(bm_index *index, const bm_place *place, const char *name, bm_error *err) {
    index->total_size = -1;
    if (!bm_input_open(&index->input, place, name, err))
        return false;
    bm_cap_foresee(index->input.size * COST_PER_BYTE);
    if (!bm_input_read_text(&index->input, BM_JSON_MAX_BYTES, &index->text, err) ||
        !walk(index, collect_file, index, err))
        return false;
    bm_sort(index->files.items, index->files.count, sizeof *index->files.items, bm_compare_strings);
    return true;
}

void bm_index_free(bm_index *index) {
    bm_input_close(&index->input);
    bm_text_free(&index->text);
    free(index->files.items);
    free(index->examples.items);
    bm_map_free(&index->first_tensor);
    bm_arena_free(&index->arena);
}

const char *bm_index_example(const bm_index *index, const char *file) {
    return index->examples.items[bm_map_get(&index->first_tensor, file)];
}

typedef struct {
    const bm_opening *opening;
    const char *path;
    bool *indexed; /* by position in the store's tensors */
} comparison;

static bool compare_entry(void *context, const char *name, const char *file, bm_error *err) {
    const comparison *c = context;
    const bm_store *store = c->opening->store;
    const bm_tensor *tensor = bm_store_find(store, name);
    if (!tensor)
        return bm_opening_flaw(c->opening, BM_FLAW_MISSING_TENSOR, name, err,
                               "%s: tensor %.512s should be in %.300s, but no file holds it; the index and the shards "
                               "are from different saves, so download the model again",
                               c->path, name, file);
    c->indexed[tensor - store->tensors.items] = true;
    const char *actual = store->files.items[tensor->file].name;
    return bm_equal(actual, file) ||
           bm_opening_flaw(c->opening, BM_FLAW_MISPLACED_TENSOR, name, err,
                           "%s: tensor %s is listed under %.300s, but is in %s", c->path, name, file, actual);
}

static bool compare_total(const bm_index *index, const bm_opening *opening, bm_error *err) {
    const bm_store *store = opening->store;
    uint64_t data = 0, files = 0, stated = (uint64_t)index->total_size;
    for (size_t i = 0; i < store->tensors.count; i++)
        data += (uint64_t)store->tensors.items[i].bytes;
    for (size_t i = 0; i < store->files.count; i++)
        files += (uint64_t)store->files.items[i].size;
    return index->total_size < 0 || stated == data || stated == files ||
           bm_opening_flaw(opening, BM_FLAW_TOTAL_SIZE, index->input.name, err,
                           "%s: total_size is %s, but the tensors take %s bytes", index->input.path,
                           bm_show_count(index->total_size).text, bm_show_count((int64_t)data).text);
}

bool bm_index_compare(bm_index *index, const bm_opening *opening, bm_error *err) {
    const bm_tensors *tensors = &opening->store->tensors;
    comparison c = {opening, index->input.path, bm_allocate_zeroed((int64_t)tensors->count, sizeof(bool), err)};
    bool ok = c.indexed && walk(index, compare_entry, &c, err);
    for (size_t i = 0; ok && i < tensors->count; i++)
        ok = c.indexed[i] ||
             bm_opening_flaw(opening, BM_FLAW_UNINDEXED_TENSOR, tensors->items[i].name, err,
                             "%s: tensor %s is not in the index, but is read all the same",
                             bm_store_file_of(opening->store, &tensors->items[i]), tensors->items[i].name);
    free(c.indexed);
    return ok && compare_total(index, opening, err);
}
