#include "mill/rounder.h"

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

bool bm_round_rows(bm_worker *worker, const bm_piece *piece, int64_t first, double measure, bm_tile *tile,
                   bm_error *err) {
    const bm_matrix *slab = bm_piece_slab(piece);
    bm_scheme stored = bm_matrix_origin(slab)->encoding.grid.scheme;
    bm_dtype exact_in =
        stored.kind == BM_PLAIN && slab->stored && slab->addend == 0 && slab->factor == 0 ? stored.dtype : BM_F32;
    bm_sample sample;
    sample.routed = piece->item->weight->module.block != NULL;
    if (!bm_read_values(worker->reader, slab, first, tile->rows, bm_worker_values(worker), &worker->seen.peak, err))
        return false;
    bm_sample_take(&sample, bm_worker_values(worker), slab->rows, first, tile);
    if (!round_values(worker, exact_in, (float)measure, tile))
        return bm_fail_too_large(worker, piece, "scales in ", tile->grid->scale_type, err);
    bm_sample_compare(&sample, worker->kernels, tile, bm_worker_values(worker), &worker->seen);
    worker->seen.rows += tile->rows;
    return true;
}
