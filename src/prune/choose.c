/* Which experts stay: by their saliency, or as in another checkpoint. */
#include "prune/prune.h"

#include "base/sizes.h"
#include "source/reader.h"

#include <math.h>
#include <stdlib.h>

enum { READ_AHEAD_BYTES = 1 << 20 };

static bool has_experts(const bm_source *source, int32_t layer) {
    return bm_source_expert(source, layer, 0, BM_DOWN, false, &(bm_matrix){0}) != NULL;
}

bool bm_statistics_rank_experts(const bm_statistics *statistics, const bm_source *source) {
    for (int32_t layer = 0; layer < source->layer_count; layer++)
        if (has_experts(source, layer) && !bm_statistics_have_saliency(statistics, layer))
            return false;
    return true;
}

typedef struct ranked {
    float saliency;
    int32_t expert;
} ranked;

static int by_number(const void *a, const void *b) {
    return ((const ranked *)a)->expert - ((const ranked *)b)->expert;
}

static int by_saliency(const void *a, const void *b) {
    const float left = ((const ranked *)a)->saliency, right = ((const ranked *)b)->saliency;
    return left == right ? by_number(a, b) : left > right ? -1 : 1;
}

static void keep_best(const float *saliency, bm_expert_counts counts, int32_t count, ranked *order, int32_t *kept) {
    const int32_t group = counts.experts / counts.groups, each = count / counts.groups;
    for (int32_t first = 0; first < counts.experts; first += group) {
        for (int32_t i = 0; i < group; i++)
            order[i] = (ranked){saliency[first + i], first + i};
        qsort(order, (size_t)group, sizeof *order, by_saliency);
        qsort(order, (size_t)each, sizeof *order, by_number);
        for (int32_t i = 0; i < each; i++)
            *kept++ = order[i].expert;
    }
}

int32_t *bm_choose_salient(const bm_source *source, const bm_statistics *statistics, int32_t count, bm_error *err) {
    bm_routers routers = {0};
    bm_expert_counts counts;
    float *saliency = NULL;
    ranked *order = NULL;
    int32_t *kept = NULL;
    bool ok = bm_find_expert_counts(source, &routers, &counts, err) &&
              (saliency = bm_allocate(counts.experts, sizeof *saliency, err)) &&
              (order = bm_allocate(counts.experts, sizeof *order, err)) &&
              (kept = bm_allocate_zeroed((int64_t)source->layer_count * count, sizeof *kept, err));
    for (size_t i = 0; ok && i < routers.count; i++) {
        const int32_t layer = routers.items[i].layer;
        if ((ok = bm_statistics_saliency(statistics, layer, saliency, err)))
            keep_best(saliency, counts, count, order, kept + (int64_t)layer * count);
    }
    free(routers.items);
    free(saliency);
    free(order);
    if (!ok)
        free(kept);
    return ok ? kept : NULL;
}

/* ---- As in another checkpoint ---- */

/* The model's matrix for this router of the original, if it has a row for each of its own experts. */
static const bm_matrix *counterpart(const bm_source *model, const bm_source *original, const bm_router *router) {
    const bm_weight *own = router->by_expert[0];
    const size_t skipped = strlen(bm_name_of("%s%d.", original->layer_prefix, router->layer).text);
    const bm_weight *other = bm_source_in_layer(model, router->layer, bm_module_tensor(&own->module).text + skipped);
    return other && other->matrix.rows == model->expert_count + router->idle &&
                   other->matrix.cols == own->matrix.cols && own->matrix.rows == original->expert_count + router->idle
               ? &other->matrix
               : NULL;
}

static float *read_router(const bm_source *source, const bm_matrix *matrix, const bm_kernels *kernels, bm_error *err) {
    bm_reader *reader = bm_reader_new(source->store, kernels, READ_AHEAD_BYTES, err);
    float *values = reader ? bm_allocate(matrix->rows * matrix->cols, sizeof *values, err) : NULL;
    bool ok = values && bm_read_values(reader, matrix, 0, matrix->rows, values, NULL, err);
    bm_reader_free(reader);
    if (!ok)
        free(values);
    return ok ? values : NULL;
}

/* Each row takes the nearest after the last one taken, among those that leave room in its group for the rest. */
static void match_rows(const bm_kernels *kernels, const float *rows, const float *whole, int64_t cols,
                       bm_expert_counts counts, int32_t count, int32_t *kept) {
    const int32_t group = counts.experts / counts.groups, each = count / counts.groups;
    for (int32_t i = 0; i < count; i++) {
        const int32_t start = i / each * group;
        float least = INFINITY;
        kept[i] = i % each ? kept[i - 1] + 1 : start;
        for (int32_t e = kept[i]; e <= start + group - each + i % each; e++) {
            const float *row = whole + e * cols;
            const float distance = kernels->dot(row, row, cols) - 2 * kernels->dot(row, rows + i * cols, cols);
            kept[i] = distance < least ? e : kept[i];
            least = fminf(least, distance);
        }
    }
}

static bool match_routers(const bm_source *original, const bm_source *model, const bm_routers *routers,
                          bm_expert_counts counts, const bm_kernels *kernels, int32_t *kept, bm_error *err) {
    bool ok = true;
    for (const bm_router *router = routers->items; ok && router < routers->items + routers->count; router++) {
        const bm_matrix *own = &router->by_expert[0]->matrix;
        float *whole = read_router(original, own, kernels, err);
        float *rows = whole ? read_router(model, counterpart(model, original, router), kernels, err) : NULL;
        if ((ok = rows != NULL))
            match_rows(kernels, rows, whole, own->cols, counts, model->expert_count,
                       kept + (int64_t)router->layer * model->expert_count);
        free(whole);
        free(rows);
    }
    return ok;
}

bool bm_source_prune_like(bm_source *original, const bm_source *model, const bm_kernels *kernels,
                          const bm_names *family_files, bm_error *err) {
    const int32_t count = model->expert_count;
    if (!count || count >= original->expert_count || bm_source_setting(model, BM_EXPERT_KEYS, count) != count)
        return true;
    bm_routers routers = {0};
    bm_expert_counts counts;
    bm_error why = {0};
    int32_t *kept = NULL;
    bool like = bm_find_expert_counts(original, &routers, &counts, &why) &&
                bm_check_expert_count(original, counts, count, &why);
    for (size_t i = 0; like && i < routers.count; i++)
        like = counterpart(model, original, &routers.items[i]) != NULL;
    like =
        like && (!kernels || ((kept = bm_allocate_zeroed((int64_t)original->layer_count * count, sizeof *kept, &why)) &&
                              match_routers(original, model, &routers, counts, kernels, kept, &why)));
    free(routers.items);
    like = like && bm_source_prune(original, count, kept, family_files, &why);
    free(kept);
    if (like || (why.status != BITMILL_ERROR_MEMORY && why.status != BITMILL_ERROR_IO))
        return like || bm_source_restore(original, family_files, err);
    *err = why;
    return false;
}
