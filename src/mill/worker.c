#include "mill/worker.h"

#include <stdlib.h>

void bm_worker_free(bm_worker *worker) {
    bm_reader_free(worker->reader);
    for (int kind = 0; kind < BM_READER_BUFFERS; kind++)
        free(worker->buffers[kind].data);
}

bool bm_worker_flush(bm_worker *worker, bm_error *err) {
    bm_deferred *deferred = &worker->deferred;
    if (deferred->item && !bm_output_write_packed(worker->output, deferred->item, &deferred->packed, err))
        return false;
    deferred->item = NULL;
    return true;
}

bool bm_flush_if_free(bm_worker *worker, bm_error *err) {
    return !worker->deferred.item || bm_output_is_busy(worker->output, worker->deferred.item) ||
           bm_worker_flush(worker, err);
}

bool bm_worker_write(bm_worker *worker, const bm_piece *piece, const bm_packed *packed, bm_error *err) {
    if (!bm_worker_flush(worker, err))
        return false;
    if (!worker->defers || !bm_output_is_busy(worker->output, piece->item))
        return bm_output_write_packed(worker->output, piece->item, packed, err);
    bm_buffer full = worker->buffers[BM_STAGING_BUFFER];
    worker->buffers[BM_STAGING_BUFFER] = worker->buffers[BM_DEFERRED_BUFFER];
    worker->buffers[BM_DEFERRED_BUFFER] = full;
    worker->deferred = (bm_deferred){piece->item, piece->task, *packed};
    return true;
}

void bm_note_loss(const bm_worker *worker, const bm_item *item, bm_fidelity fidelity) {
    atomic_char *loss = worker->losses ? &worker->losses[item - worker->plan->items.items] : NULL;
    char known = loss ? atomic_load(loss) : BM_REQUANTIZED;
    while (known < (char)fidelity && !atomic_compare_exchange_weak(loss, &known, (char)fidelity)) {
    }
}

bool bm_fail_too_large(const bm_worker *worker, const bm_piece *piece, const char *what, bm_dtype dtype,
                       bm_error *err) {
    const bm_tensor *tensor = bm_matrix_origin(bm_piece_slab(piece))->parts[0];
    bool cast = piece->item->action == BM_CAST; /* `keep` would be cast too */
    return bm_fail(err, BITMILL_ERROR_INPUT, "%s: %s has values too large for %s%s; spare it with --set %s",
                   bm_store_file_of(worker->plan->source->store, tensor), tensor->name, what, bm_dtype_name(dtype),
                   bm_quote("%s=%s", piece->item->weight->module.name, cast ? "f32" : "keep").text);
}
