#include "measure/merging.h"

#include "base/sizes.h"
#include "base/sort.h"
#include "base/system.h"
#include "measure/statistics.h"

#include <math.h>
#include <stdlib.h>

typedef struct {
    const bm_text_share *shares;
    bm_store **stores;
    int count;
    bm_file file;
    bm_expert_use *use;
} merger;

static bool read_share(const merger *m, int share, const char *name, int64_t index, void *row, int64_t bytes,
                       bm_error *err) {
    const bm_tensor *tensor = bm_store_find(m->stores[share], name);
    if (!tensor)
        return bm_fail(err, BITMILL_ERROR_INPUT, "%s lacks %s, which the other parts have", m->shares[share].path,
                       name);
    return bm_store_read(m->stores[share], tensor, index * bytes, row, bytes, err);
}

/* Of a tensor named "layers.N...". */
static int32_t layer_of(const bm_tensor *tensor) {
    return (int32_t)strtol(tensor->name + strlen("layers."), NULL, 10);
}

static bool add_counts(merger *m, const bm_tensor *tensor, bm_error *err) {
    for (int64_t expert = 0; expert < tensor->shape[0]; expert++) {
        int64_t total = 0, tokens = 0;
        for (int share = 0; share < m->count; share++, total += tokens)
            if (!read_share(m, share, tensor->name, expert, &tokens, sizeof tokens, err))
                return false;
        bm_expert_use_add(m->use, layer_of(tensor), (int32_t)expert, total);
        if (!bm_file_write(&m->file, tensor->offset + expert * (int64_t)sizeof total, &total, sizeof total, err))
            return false;
    }
    return true;
}

/* Means are weighted by the tokens behind them, an expert's by its own. All other figures are peaks. */
static bool merge_row(const merger *m, const bm_tensor *tensor, int64_t index, float *row, double *merged,
                      bm_error *err) {
    int64_t width = tensor->shape[tensor->rank - 1], bytes = width * (int64_t)sizeof *row, total = 0;
    bool mean = bm_ends_with(tensor->name, ".mean_square") || bm_ends_with(tensor->name, ".saliency");
    memset(merged, 0, (size_t)width * sizeof *merged);
    for (int share = 0; share < m->count; share++) {
        int64_t tokens = m->shares[share].tokens;
        if (!read_share(m, share, tensor->name, index, row, bytes, err) ||
            (tensor->rank == 2 && !read_share(m, share, bm_statistic_of_layer(layer_of(tensor), "experts.tokens").text,
                                              index, &tokens, sizeof tokens, err)))
            return false;
        for (int64_t c = 0; c < width; c++)
            merged[c] = mean ? merged[c] + (double)row[c] * (double)tokens : fmax(merged[c], row[c]);
        total += tokens;
    }
    for (int64_t c = 0; c < width; c++)
        row[c] = (float)(mean ? merged[c] / (double)bm_max(total, 1) : merged[c]);
    return bm_file_write(&m->file, tensor->offset + index * bytes, row, bytes, err);
}

static bool merge_figures(const merger *m, const bm_tensor *tensor, bm_error *err) {
    int64_t width = tensor->shape[tensor->rank - 1];
    float *row = bm_allocate(width, sizeof *row, err);
    double *merged = bm_allocate(width, sizeof *merged, err);
    bool ok = row && merged;
    for (int64_t index = 0; ok && index < (tensor->rank == 2 ? tensor->shape[0] : 1); index++)
        ok = merge_row(m, tensor, index, row, merged, err);
    free(row);
    free(merged);
    return ok;
}

static int compare_offsets(const void *left, const void *right) {
    const bm_tensor *a = left, *b = right;
    return (a->offset > b->offset) - (a->offset < b->offset);
}

/* The merged file is laid out as the first share's. */
static bool write_merged(merger *m, const bm_source *source, const char *path, bm_error *err) {
    const bm_tensors *first = &m->stores[0]->tensors;
    bm_tensors tensors = {bm_allocate((int64_t)first->count, sizeof(bm_tensor), err), first->count, first->count};
    if (!tensors.items)
        return false;
    memcpy(tensors.items, first->items, first->count * sizeof(bm_tensor));
    bm_sort(tensors.items, tensors.count, sizeof(bm_tensor), compare_offsets);
    int64_t tokens = 0;
    for (int share = 0; share < m->count; share++)
        tokens += m->shares[share].tokens;
    bool ok = bm_statistics_create(&m->file, path, source, &tensors, tokens, err);
    for (const bm_tensor *tensor = tensors.items; ok && tensor < tensors.items + tensors.count; tensor++)
        ok = tensor->dtype == BM_I64 ? add_counts(m, tensor, err) : merge_figures(m, tensor, err);
    free(tensors.items);
    return ok && bm_file_sync(&m->file, err);
}

bool bm_merge_statistics(const bm_source *source, const bm_text_share *shares, int count, const char *path,
                         bm_expert_use *use, bm_error *err) {
    *use = (bm_expert_use){0};
    merger m = {shares, bm_allocate_zeroed(count, sizeof(bm_store *), err), count, .use = use};
    bool ok = m.stores != NULL;
    bm_allow_open_files((int64_t)source->store->files.count + count + 256);
    for (int share = 0; ok && share < count; share++) {
        bm_statistics *checked = bm_statistics_open(shares[share].path, source, NULL, err);
        ok = checked && (m.stores[share] = bm_store_open(shares[share].path, NULL, err));
        bm_statistics_close(checked);
    }
    ok = ok && write_merged(&m, source, path, err);
    for (int share = 0; m.stores && share < count; share++)
        bm_store_close(m.stores[share]);
    free(m.stores);
    bm_file_close(&m.file);
    return ok;
}
