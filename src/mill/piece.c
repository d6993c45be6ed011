#include "mill/piece.h"

#include "base/sizes.h"
#include "format/packing/packing.h"
#include "mill/repack.h"
#include "mill/rounder.h"
#include "scheme/recast.h"
#include "source/decoder.h"

#include <math.h>
#include <stdlib.h>

enum { LARGEST_EXACT_INTEGER = 1 << 24 };

#define F16_OVERFLOW 65520.0F
#define BF16_OVERFLOW 0x1.FFp127F

/* What is stored for an activation or cache scale that no data informed, which takes --allow-unsound. */
#define DATA_FREE_SCALE 1.0F

#define E4M3_LARGEST 448.0F

static bool is_packed(const bm_item *item) {
    return bm_scheme_is_packed(item->encoding.grid.scheme);
}

static bm_packed packed_rows(const bm_item *item, int64_t first, int64_t count) {
    return (bm_packed){&item->encoding, bm_item_rows(item), item->slabs->cols, first, count, {0}};
}

static void own_needs(const bm_item *item, bm_cuts cuts, int64_t bytes[BM_READER_BUFFERS]) {
    const bm_grid *grid = &item->encoding.grid;
    int64_t rows = item->slabs->rows, cols = item->slabs->cols, weights = bm_min(cuts.tile, rows) * cols;
    bm_packed packed = packed_rows(item, 0, bm_min(cuts.write, rows));
    bytes[BM_VALUES_BUFFER] = weights * (int64_t)sizeof(float);
    bytes[BM_IMPORTANCE_BUFFER] = cols * (int64_t)sizeof(float);
    bytes[BM_TILE_BUFFER] = grid->scheme.kind == BM_PLAIN ? 0 : bm_tile_bytes(grid, bm_min(cuts.pack, rows), cols);
    bytes[BM_SPARE_TILE_BUFFER] = 0;
    if (item->action == BM_REPACK) {
        bytes[BM_SPARE_TILE_BUFFER] =
            bm_max(bytes[BM_TILE_BUFFER],
                   bm_tile_bytes(&bm_matrix_origin(item->slabs)->encoding.grid, bm_min(cuts.tile, rows), cols));
        const bool decodes = !is_packed(item) || bm_item_needs_measure(item);
        bytes[BM_VALUES_BUFFER] =
            ((decodes ? weights : cols) + cols) * (int64_t)sizeof(float); /* two rows are compared */
    }
    if (item->action == BM_CAST)
        bytes[BM_SPARE_TILE_BUFFER] = bytes[BM_VALUES_BUFFER];
    bytes[BM_STAGING_BUFFER] =
        is_packed(item) ? bm_packed_bytes(&packed) : weights * bm_dtype_bits(item->encoding.parts[0].dtype) / 8;
    bytes[BM_DEFERRED_BUFFER] = 0; /* it changes places with the staging buffer */
}

void bm_piece_needs(const bm_plan *plan, const bm_item *item, bm_allowance allowance, int64_t bytes[BM_BUFFER_KINDS]) {
    int64_t own[BM_BUFFER_KINDS];
    own_needs(item, bm_cuts_for(plan, item, allowance), own);
    own[BM_DEFERRED_BUFFER] = allowance.defers ? own[BM_STAGING_BUFFER] : 0;
    own[BM_READER_BUFFERS] =
        item->action == BM_COPY || bm_item_is_cache_scale(item) ? 0 : bm_reader_bytes(item->slabs, allowance.window);
    for (int kind = 0; kind < BM_BUFFER_KINDS; kind++)
        bytes[kind] = bm_max(bytes[kind], own[kind]);
}

static bool reserve(bm_worker *worker, const bm_piece *piece, bm_error *err) {
    int64_t bytes[BM_READER_BUFFERS];
    own_needs(piece->item, piece->cuts, bytes);
    for (int kind = 0; kind < BM_READER_BUFFERS; kind++)
        if (!bm_buffer_reserve(&worker->buffers[kind], bytes[kind], err))
            return false;
    return true;
}

/* ---- Codes ---- */

static float input_scale_of(const bm_worker *worker, const bm_item *item) {
    float peak = worker->statistics ? bm_statistics_input_peak(worker->statistics, &item->weight->module) : 0;
    return peak > 0 && item->encoding.grid.scheme.activations == BM_ACTIVATIONS_STATIC
               ? bm_grid_input_scale(&item->encoding.grid, peak)
               : DATA_FREE_SCALE;
}

static bool fill_tile(bm_worker *worker, const bm_piece *piece, int64_t first, int64_t rows, double measure,
                      bm_tile *tile, bm_error *err) {
    const bm_item *item = piece->item;
    *tile = bm_tile_at(worker->buffers[BM_TILE_BUFFER].data, &item->encoding.grid, rows, item->slabs->cols);
    for (int64_t row = 0; row < rows; row += piece->cuts.tile) {
        bm_tile part = bm_tile_rows(tile, row, bm_min(piece->cuts.tile, rows - row));

        if (!(item->action == BM_REPACK ? bm_repack_rows : bm_round_rows)(worker, piece, first + row, measure, &part,
                                                                          err))
            return false;
        tile->tensor_scale = part.tensor_scale;
        tile->input_scale = bm_item_inherits_input_scale(item) ? part.input_scale : input_scale_of(worker, item);
    }
    return true;
}

static bool pack_and_write(bm_worker *worker, const bm_piece *piece, double measure, bm_error *err) {
    const bm_item *item = piece->item;
    int64_t above = piece->slab * item->slabs->rows, end = piece->first + piece->count;
    bm_packed packed = packed_rows(item, above + piece->first, piece->count);
    bm_packed_place(&packed, worker->buffers[BM_STAGING_BUFFER].data);
    bool done = false;
    if (item->action == BM_REPACK && !bm_repack_bands(worker, piece, &packed, &done, err))
        return false;
    for (int64_t row = piece->first; !done && row < end; row += piece->cuts.pack) {
        bm_tile tile;
        if (!bm_flush_if_free(worker, err) ||
            !fill_tile(worker, piece, row, bm_min(piece->cuts.pack, end - row), measure, &tile, err))
            return false;
        bm_pack(worker->kernels, &tile, above + row, &packed);
        if (worker->losses && item->action == BM_REPACK &&
            !bm_repack_prove(worker, piece, &tile, above + row, &packed, err))
            return false;
    }
    return bm_worker_write(worker, piece, &packed, err);
}

static bool write_packed(bm_worker *worker, const bm_piece *piece, double measure, bm_error *err) {
    bm_piece some = *piece;
    for (int64_t end = piece->first + piece->count; some.first < end; some.first += some.count) {
        some.count = bm_min(piece->cuts.write, end - some.first);
        /* Deferring the last write may have left another staging buffer in its place. */
        if (!reserve(worker, piece, err) || !pack_and_write(worker, &some, measure, err))
            return false;
    }
    return true;
}

/* ---- Plain tensors ---- */

/* Leaves the values of floats in their buffer. A matrix must be finite. Other tensors may hold infinities, as masks and
 * bounds do, but no NaN. */
static bool copy_rows(bm_worker *worker, const bm_piece *piece, int64_t first, int64_t rows, void *bytes,
                      bm_error *err) {
    const bm_matrix *slab = bm_piece_slab(piece);
    const bm_tensor *tensor = slab->stored->parts[0];
    const bm_store *store = worker->plan->source->store;
    int64_t start = (slab->first_row + first) * slab->width, count = rows * slab->width,
            bits = bm_dtype_bits(tensor->dtype);
    float *values = bm_worker_values(worker);
    if (!bm_store_read(store, tensor, start * bits / 8, bytes, count * bits / 8, err))
        return false;
    if (!bm_dtype_is_plain_float(tensor->dtype))
        return true;
    float peak = worker->kernels->widen[tensor->dtype](bytes, values, (size_t)count);
    for (int64_t i = 0; !isfinite(peak) && i < count; i++)
        if (isnan(values[i]) || (isinf(values[i]) && piece->item->weight->module.is_matrix))
            return bm_fail_not_finite(store, slab->stored, start + i, values[i], err);
    return bm_reader_watch_floats(worker->reader, slab->stored, peak, values, err);
}

static bool narrow(const bm_worker *worker, const bm_piece *piece, float peak, int64_t count, void *bytes,
                   bm_error *err) {
    bm_dtype dtype = piece->item->encoding.parts[0].dtype;
    const float *values = bm_worker_values(worker);
    bool integers = dtype == BM_I32 || dtype == BM_I64;
    float limit = integers           ? LARGEST_EXACT_INTEGER
                  : dtype == BM_F16  ? F16_OVERFLOW
                  : dtype == BM_BF16 ? BF16_OVERFLOW
                                     : INFINITY;
    if (peak >= limit)
        return bm_fail_too_large(worker, piece, "", dtype, err);
    if (!integers)
        worker->kernels->narrow[dtype](values, bytes, (size_t)count);
    for (int64_t i = 0; dtype == BM_I32 && i < count; i++)
        ((int32_t *)bytes)[i] = (int32_t)values[i];
    for (int64_t i = 0; dtype == BM_I64 && i < count; i++)
        ((int64_t *)bytes)[i] = (int64_t)values[i];
    if (worker->losses && !integers && piece->item->action == BM_CAST) {
        float *again = worker->buffers[BM_SPARE_TILE_BUFFER].data;
        worker->kernels->widen[dtype](bytes, again, (size_t)count);
        if (memcmp(again, values, (size_t)count * sizeof *again) != 0)
            bm_note_loss(worker, piece->item, BM_ROUNDED);
    }
    return true;
}

static bool may_hold_infinities(const bm_piece *piece) {
    const bm_matrix *slab = bm_piece_slab(piece);
    return !piece->item->weight->module.is_matrix && bm_matrix_is_direct(slab) && slab->row_step == 1 &&
           slab->stored->encoding.grid.scheme.kind == BM_PLAIN &&
           bm_dtype_is_plain_float(slab->stored->parts[0]->dtype);
}

/* `peak` is the largest finite magnitude. */
static bool read_to_cast(bm_worker *worker, const bm_piece *piece, int64_t first, int64_t rows, float *peak,
                         bm_error *err) {
    float *values = bm_worker_values(worker);
    if (!may_hold_infinities(piece))
        return bm_read_values(worker->reader, bm_piece_slab(piece), first, rows, values, peak, err);
    if (!copy_rows(worker, piece, first, rows, worker->buffers[BM_SPARE_TILE_BUFFER].data, err))
        return false;
    for (int64_t i = 0; i < rows * bm_piece_slab(piece)->cols; i++)
        *peak = isfinite(values[i]) && fabsf(values[i]) > *peak ? fabsf(values[i]) : *peak;
    return true;
}

static bool cast_rows(bm_worker *worker, const bm_piece *piece, int64_t first, int64_t rows, double measure,
                      void *bytes, bm_error *err) {
    float peak = 0;
    bm_tile tile;
    if (piece->item->action == BM_CAST ? !read_to_cast(worker, piece, first, rows, &peak, err)
                                       : !fill_tile(worker, piece, first, rows, measure, &tile, err))
        return false;
    if (piece->item->action == BM_CAST)
        bm_erasure_add(&worker->seen, &(bm_erasure){rows, .peak = peak});
    else
        peak = bm_tile_decode(worker->kernels, &tile, bm_worker_values(worker));
    return narrow(worker, piece, peak, rows * piece->item->slabs->cols, bytes, err);
}

static bool write_plain(bm_worker *worker, const bm_piece *piece, double measure, bm_error *err) {
    const bm_item *item = piece->item;
    int64_t row_bits = item->slabs->cols * bm_dtype_bits(item->encoding.parts[0].dtype),
            end = piece->first + piece->count;
    void *bytes = worker->buffers[BM_STAGING_BUFFER].data;
    if (!bm_worker_flush(worker, err))
        return false;
    for (int64_t row = piece->first; row < end; row += piece->cuts.tile) {
        int64_t rows = bm_min(piece->cuts.tile, end - row),
                offset = (piece->slab * item->slabs->rows + row) * row_bits / 8;
        if (!(item->action == BM_COPY ? copy_rows(worker, piece, row, rows, bytes, err)
                                      : cast_rows(worker, piece, row, rows, measure, bytes, err)) ||
            !bm_output_write(worker->output, item->tensors[0], offset, bytes, rows * row_bits / 8, err))
            return false;
    }
    return true;
}

/* ---- Single numbers ---- */

static bool write_number(bm_worker *worker, const bm_item *item, int part, float value, bm_error *err) {
    bm_dtype dtype = item->encoding.parts[part].dtype;
    uint8_t bytes[sizeof value];
    worker->kernels->narrow[dtype](&value, bytes, 1);
    return bm_output_write(worker->output, item->tensors[part], 0, bytes, bm_dtype_bytes(dtype), err);
}

bool bm_piece_write_input_scale(bm_worker *worker, const bm_piece *piece, bm_error *err) {
    int part = bm_encoding_find(&piece->item->encoding, BM_INPUT_SCALE);
    return part < 0 || piece->slab || piece->first ||
           write_number(worker, piece->item, part, input_scale_of(worker, piece->item), err);
}

static bool write_cache_scale(bm_worker *worker, const bm_item *item, bm_error *err) {
    float peaks[2] = {0};
    if (worker->statistics)
        bm_statistics_cache_peaks(worker->statistics, item->weight->module.layer, &peaks[0], &peaks[1]);
    float peak = peaks[item->action == BM_VALUE_SCALE];
    return write_number(worker, item, 0, peak > 0 ? peak / E4M3_LARGEST : DATA_FREE_SCALE, err);
}

bool bm_piece_write(bm_worker *worker, const bm_piece *piece, double measure, bm_error *err) {
    if (bm_item_is_cache_scale(piece->item))
        return write_cache_scale(worker, piece->item, err);
    if (piece->item->action == BM_ROUND)
        bm_note_loss(worker, piece->item, BM_REQUANTIZED);
    return reserve(worker, piece, err) && bm_load_importance(worker, piece, err) &&
           (is_packed(piece->item) ? write_packed : write_plain)(worker, piece, measure, err);
}

bool bm_item_needs_measure(const bm_item *item) {
    if (item->action == BM_REPACK)
        return bm_item_has_measure(item) || item->encoding.grid.tensor_scale != BM_NO_TENSOR_SCALE;
    return item->action == BM_ROUND && bm_grid_needs_peak(&item->encoding.grid);
}

bool bm_piece_measure(bm_worker *worker, const bm_piece *piece, double *measure, bm_error *err) {
    const bm_matrix *slab = bm_piece_slab(piece);
    if (!reserve(worker, piece, err))
        return false;
    if (bm_item_has_measure(piece->item))
        return bm_repack_measure(worker, piece, measure, err);
    float peak = 0;
    for (int64_t row = 0; row < piece->count; row += piece->cuts.tile)
        if (!bm_read_peak(worker->reader, slab, piece->first + row, bm_min(piece->cuts.tile, piece->count - row),
                          bm_worker_values(worker), &peak, err))
            return false;
    *measure = fmax(*measure, piece->item->action == BM_REPACK ? bm_recast_factor(peak) : peak);
    return true;
}
