#include "store/pruning.h"

#include "base/sizes.h"

#include <stdlib.h>

enum { TABLE_BYTES = 16384 };

static bool index_tensors(bm_store *store, bm_error *err) {
    bm_map_free(&store->by_name);
    store->by_name = (bm_map){0};
    for (size_t i = 0; i < store->tensors.count; i++)
        if (!bm_map_put(&store->by_name, store->tensors.items[i].name, (int64_t)i, err))
            return false;
    return true;
}

bool bm_store_prune(bm_store *store, bm_pruning *pruning, bm_tensors tensors, bm_json *config, bm_error *err) {
    pruning->whole = store->tensors;
    pruning->whole_config = store->config;
    store->pruning = pruning;
    store->tensors = tensors;
    store->config = config;
    return index_tensors(store, err);
}

bool bm_store_unprune(bm_store *store, bm_error *err) {
    bm_pruning *pruning = store->pruning;
    if (!pruning)
        return true;
    const bm_tensors whole = pruning->whole;
    bm_json *config = pruning->whole_config;
    pruning->whole = store->tensors;
    pruning->whole_config = store->config;
    store->tensors = whole;
    store->config = config;
    store->pruning = NULL;
    bm_pruning_free(pruning);
    return index_tensors(store, err);
}

void bm_pruning_free(bm_pruning *pruning) {
    if (!pruning)
        return;
    free(pruning->whole.items);
    bm_json_free(pruning->whole_config);
    bm_arena_free(&pruning->arena);
    free(pruning);
}

const bm_tensor *bm_pruning_locate(const bm_store *store, const bm_tensor *tensor, int64_t *offset, int64_t *bytes) {
    const bm_pruning *pruning = store->pruning;
    if (!pruning)
        return tensor;
    const bm_pick *pick = &pruning->picks[tensor - store->tensors.items];
    if (!pick->slab_bytes)
        return pick->whole;
    const int64_t slab = *offset / pick->slab_bytes, within = *offset % pick->slab_bytes;
    const int64_t outer = slab / (pruning->count + pick->tail), first = slab % (pruning->count + pick->tail);
    const int64_t number = first < pruning->count ? pick->kept[first] : pruning->experts + first - pruning->count;
    int64_t end = first + 1;
    while (end < pruning->count && (end - first) * pick->slab_bytes - within < *bytes &&
           pick->kept[end] == pick->kept[end - 1] + 1)
        end++;
    *bytes = bm_min(*bytes, (end - first) * pick->slab_bytes - within);
    *offset = (outer * (pruning->experts + pick->tail) + number) * pick->slab_bytes + within;
    return pick->whole;
}

/* ---- Tables ---- */

static int compare_numbers(const void *a, const void *b) {
    return (*(const int32_t *)a > *(const int32_t *)b) - (*(const int32_t *)a < *(const int32_t *)b);
}

static bool has_number(const int64_t *row, int64_t width, int64_t number) {
    for (int64_t i = 0; i < width; i++)
        if (row[i] == number)
            return true;
    return false;
}

/* A kept expert takes its new number. One that is gone gives way to another that the token does not have yet, since
 * some runtimes count an expert once however often it is named. Starting from its own number spreads those evenly. */
static bool renumber(const bm_pruning *pruning, const bm_pick *pick, char *stored, size_t size) {
    int64_t before[BM_MOST_TABLE_WIDTH] = {0}, after[BM_MOST_TABLE_WIDTH];
    const int64_t width = pick->table_width;
    for (int64_t i = 0; i < width; i++) {
        memcpy(&before[i], stored + (size_t)i * size, size);
        if (before[i] < 0 || before[i] >= pruning->experts)
            return false;
        const int32_t *found = bsearch(&(int32_t){(int32_t)before[i]}, pick->kept, (size_t)pruning->count,
                                       sizeof *pick->kept, compare_numbers);
        after[i] = found ? found - pick->kept : -1;
    }
    for (int64_t i = 0; i < width; i++) {
        for (int64_t step = 0; after[i] < 0; step++) {
            int64_t other = (before[i] + step) % pruning->count;
            after[i] = has_number(after, width, other) ? -1 : other;
        }
        memcpy(stored + (size_t)i * size, &after[i], size);
    }
    return true;
}

static bool read_table(const bm_store *store, const bm_pick *pick, int64_t offset, char *data, int64_t bytes,
                       bm_whole_reading *read, bm_error *err) {
    char rows[TABLE_BYTES];
    const int64_t size = bm_dtype_bytes(pick->whole->dtype), row_bytes = pick->table_width * size;
    for (int64_t done = 0; done < bytes;) {
        const int64_t start = bm_round_down(offset + done, row_bytes), skipped = offset + done - start;
        const int64_t span =
            bm_min(bm_round_down(TABLE_BYTES, row_bytes), bm_round_up(skipped + bytes - done, row_bytes));
        if (!read(store, pick->whole, start, rows, span, err))
            return false;
        for (int64_t at = 0; at < span; at += row_bytes)
            if (!renumber(store->pruning, pick, rows + at, (size_t)size))
                return bm_fail(err, BITMILL_ERROR_INPUT,
                               "%s: row %lld of %s names an expert that is not among the %d; try bitmill check",
                               bm_store_file_of(store, pick->whole), (long long)((start + at) / row_bytes),
                               pick->whole->name, store->pruning->experts);
        const int64_t count = bm_min(span - skipped, bytes - done);
        memcpy(data + done, rows + skipped, (size_t)count);
        done += count;
    }
    return true;
}

bool bm_pruning_read(const bm_store *store, const bm_tensor *tensor, int64_t offset, void *data, int64_t bytes,
                     bm_whole_reading *read, bm_error *err) {
    const bm_pick *pick = &store->pruning->picks[tensor - store->tensors.items];
    if (pick->table_width)
        return read_table(store, pick, offset, data, bytes, read, err);
    for (int64_t done = 0, run = bytes; done < bytes; done += run, run = bytes - done) {
        int64_t at = offset + done;
        const bm_tensor *whole = bm_pruning_locate(store, tensor, &at, &run);
        if (!read(store, whole, at, (char *)data + done, run, err))
            return false;
    }
    return true;
}
