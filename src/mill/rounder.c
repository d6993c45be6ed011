#include "mill/rounder.h"

#include "kernels/numbers.h"
#include "rounding/nearest.h"
#include "rounding/search.h"

static bool round_values(const bm_worker *worker, bm_dtype exact_in, float peak, bm_tile *tile) {
    const bm_method_traits *method = &BM_METHODS[worker->plan->options->method];
    if (method->round)
        return method->round(worker->kernels, bm_worker_values(worker), exact_in, peak, tile);
    return bm_round_search(worker->kernels, bm_worker_values(worker), exact_in, peak, worker->importance, tile);
}

bool bm_load_importance(bm_worker *worker, const bm_piece *piece, bm_error *err) {
    const bm_item *item = piece->item;
    const bm_module *module = &item->weight->module;
    float *importance = worker->buffers[BM_IMPORTANCE_BUFFER].data;
    bool weighted = worker->statistics && worker->plan->options->method >= BM_WEIGHTED && item->action == BM_ROUND &&
                    !bm_item_has_other_inputs(item);
    worker->importance = weighted ? importance : NULL;
    if (!weighted)
        return true;
    const bm_order *order = item->slabs->column_order;
    float *published = order ? bm_worker_values(worker) : importance;
    int32_t expert = item->expert + (item->slab_rows ? 0 : (int32_t)piece->slab);
    if (!bm_statistics_importance(worker->statistics, module, expert, published, err))
        return false;
    if (order)
        bm_order_apply(order, published, importance, module->cols);
    return true;
}

/* Plain rounding of 16-bit rows as they are stored. False leaves them to `round_widened`, which words every error. */
static bool round_as_stored(bm_worker *worker, const bm_matrix *slab, int64_t first, float peak, bm_tile *tile,
                            bm_sample *sample, bool *failed, bm_error *err) {
    const bm_weights weights = {bm_worker_values(worker), bm_matrix_stored_type(slab), INFINITY};
    float largest = 0;
    if (worker->plan->options->method != BM_NEAREST || !bm_nearest_takes_halves(tile->grid, weights.type))
        return false;
    *failed = !bm_read_as_stored(worker->reader, slab, first, tile->rows, bm_worker_values(worker), err);
    if (*failed || !bm_round_halves(worker->kernels, weights.data, weights.type, peak, tile, &largest))
        return false;
    bm_sample_take(sample, weights, slab->rows, first, tile);
    worker->seen.peak = bm_greater(largest, worker->seen.peak);
    return true;
}

static bool round_widened(bm_worker *worker, const bm_piece *piece, int64_t first, float peak, bm_tile *tile,
                          bm_sample *sample, bm_error *err) {
    const bm_matrix *slab = bm_piece_slab(piece);
    bm_scheme stored = bm_matrix_origin(slab)->encoding.grid.scheme;
    bm_dtype exact_in =
        stored.kind == BM_PLAIN && slab->stored && slab->addend == 0 && slab->factor == 0 ? stored.dtype : BM_F32;
    if (!bm_read_values(worker->reader, slab, first, tile->rows, bm_worker_values(worker), &worker->seen.peak, err))
        return false;
    bm_sample_take(sample, (bm_weights){bm_worker_values(worker), BM_F32, INFINITY}, slab->rows, first, tile);
    return round_values(worker, exact_in, peak, tile) ||
           bm_fail_too_large(worker, piece, "scales in ", tile->grid->scale_type, err);
}

bool bm_round_rows(bm_worker *worker, const bm_piece *piece, int64_t first, double measure, bm_tile *tile,
                   bm_error *err) {
    bm_sample sample;
    bool failed = false;
    sample.routed = piece->item->weight->module.block != NULL;
    if (!round_as_stored(worker, bm_piece_slab(piece), first, (float)measure, tile, &sample, &failed, err) &&
        (failed || !round_widened(worker, piece, first, (float)measure, tile, &sample, err)))
        return false;
    bm_sample_compare(&sample, worker->kernels, tile, bm_worker_values(worker), &worker->seen);
    worker->seen.rows += tile->rows;
    return true;
}
