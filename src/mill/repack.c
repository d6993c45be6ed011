#include "mill/repack.h"

#include "base/sizes.h"
#include "mill/rounder.h"
#include "scheme/plausible.h"
#include "scheme/recast.h"
#include "scheme/translate.h"

#include <math.h>

/* What rounding a scale and a bias to BF16, the coarsest of their types, can do to a value, as a share of its row's
 * largest. */
#define LAST_BIT 0x1p-6F

/* A band this large stays in the second-level cache, with its proof. */
enum { BAND_ROWS = 512, BAND_COLS = 128 };

static double tensor_factor(const bm_tile *tile) {
    return tile->grid->tensor_scale == BM_TENSOR_SCALE_DIVIDES ? 1.0 / tile->tensor_scale : tile->tensor_scale;
}

/* Puts rows under a larger tensor scale than their own, because runtimes take only one for a fused unit. */
static void share_tensor_scale(const bm_kernels *kernels, bm_tile *tile, double factor) {
    size_t count = (size_t)(tile->rows * tile->groups);
    double ratio = tensor_factor(tile) / factor;
    for (size_t i = 0; i < count; i++)
        tile->scales[i] = (float)(tile->scales[i] * ratio);
    kernels->round_to[tile->grid->scale_type](tile->scales, count);
    tile->tensor_scale = (float)(tile->grid->tensor_scale == BM_TENSOR_SCALE_DIVIDES ? 1 / factor : factor);
}

/* Among codes, only FP8's can be NaN. */
static bool is_finite(const bm_worker *worker, const bm_tile *tile) {
    const bm_kernels *kernels = worker->kernels;
    bm_scheme scheme = tile->grid->scheme;
    size_t count = (size_t)(tile->rows * tile->groups);
    if (bm_scheme_element(scheme) == BM_E4M3) {
        bool finite = true;
        for (int64_t r = 0; finite && r < tile->rows; r++) {
            const bm_tile row = bm_tile_rows(tile, r, 1);
            finite = isfinite(bm_tile_decode(kernels, &row, bm_worker_values(worker)));
        }
        return finite;
    }
    return isfinite(kernels->widen[BM_F32](tile->scales, tile->scales, count) * tensor_factor(tile)) &&
           (!bm_scheme_has_biases(scheme) || isfinite(kernels->widen[BM_F32](tile->offsets, tile->offsets, count)));
}

static bool check_scalar(const bm_store *store, const bm_stored *stored, bm_content content, float scale,
                         bm_error *err) {
    int part = bm_encoding_find(&stored->encoding, content);
    return part < 0 || bm_scale_is_invertible(scale) ||
           bm_fail(err, BITMILL_ERROR_INPUT,
                   "%s: %s is %g; expected a number above zero, with a reciprocal that F32 holds. `bitmill check` says "
                   "what can be mended",
                   bm_store_file_of(store, stored->parts[part]), stored->parts[part]->name, scale);
}

/* What comparing values would not show, and the output would inherit or lose. */
static bool check_passable(const bm_worker *worker, const bm_item *item, const bm_stored *stored, const bm_tile *tile,
                           bm_error *err) {
    const bm_store *store = worker->plan->source->store;
    if (tile->group_of && worker->plan->options->converts)
        return bm_fail(err, BITMILL_ERROR_INPUT,
                       "%s: the group index of %s is in activation order, but the config does not say so; set "
                       "\"desc_act\" to true there",
                       bm_store_file_of(store, stored->parts[0]), stored->name);
    return check_scalar(store, stored, BM_TENSOR_SCALE, tile->tensor_scale, err) &&
           (item->encoding.grid.scheme.activations != BM_ACTIVATIONS_STATIC ||
            check_scalar(store, stored, BM_INPUT_SCALE, tile->input_scale, err));
}

static bool spare_tile(bm_worker *worker, const bm_grid *grid, int64_t rows, int64_t cols, bm_tile *tile,
                       bm_error *err) {
    void *memory = bm_buffer_reserve(&worker->buffers[BM_SPARE_TILE_BUFFER], bm_tile_bytes(grid, rows, cols), err);
    if (memory)
        *tile = bm_tile_at(memory, grid, rows, cols);
    return memory != NULL;
}

static bool source_tile(bm_worker *worker, const bm_piece *piece, int64_t rows, bm_tile *tile, bm_error *err) {
    const bm_matrix *slab = bm_piece_slab(piece);
    return spare_tile(worker, &bm_matrix_origin(slab)->encoding.grid, rows, slab->cols, tile, err);
}

static bool read_codes(bm_worker *worker, const bm_piece *piece, int64_t first, bm_tile *tile, bm_error *err) {
    const bm_matrix *slab = bm_piece_slab(piece);
    bool ok = bm_read_codes(worker->reader, slab, first, tile, err) &&
              check_passable(worker, piece->item, bm_matrix_origin(slab), tile, err);
    if (!ok || is_finite(worker, tile))
        return ok;
    for (int64_t row = first; ok && row < first + tile->rows; row++) /* reading the values names the place */
        ok = bm_read_values(worker->reader, slab, row, 1, bm_worker_values(worker), NULL, err);
    return ok;
}

bool bm_repack_measure(bm_worker *worker, const bm_piece *piece, double *measure, bm_error *err) {
    bm_tile tile;
    if (!source_tile(worker, piece, 1, &tile, err) || !read_codes(worker, piece, piece->first, &tile, err))
        return false;
    *measure = fmax(*measure, tensor_factor(&tile));
    return true;
}

static bm_fidelity compare(const bm_worker *worker, const bm_tile *source, const bm_tile *made) {
    float *before = bm_worker_values(worker), *after = before + source->cols;
    bm_fidelity worst = BM_EXACT;
    if (bm_tile_same_coding(source, made))
        return worst;
    for (int64_t row = 0; row < source->rows; row++) {
        bm_tile rows[] = {bm_tile_rows(source, row, 1), bm_tile_rows(made, row, 1)};
        float peak = bm_tile_decode(worker->kernels, &rows[0], before);
        bm_tile_decode(worker->kernels, &rows[1], after);
        for (int64_t i = 0; i < source->cols; i++)
            after[i] -= before[i];
        float error = worker->kernels->widen[BM_F32](after, after, (size_t)source->cols);
        if (!(error <= LAST_BIT * peak))
            return BM_REQUANTIZED;
        worst = error > 0 ? BM_ROUNDED : worst;
    }
    return worst;
}

static bool accept_loss(const bm_worker *worker, const bm_piece *piece, const char *cause, bm_error *err) {
    const bm_plan *plan = worker->plan;
    const bm_tensor *tensor = bm_matrix_origin(bm_piece_slab(piece))->parts[0];
    bm_note_loss(worker, piece->item, BM_REQUANTIZED);
    return !plan->options->converts || plan->options->allows_loss ||
           bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                   "%s: %s would change in %s, because %s; pass --allow-loss, or convert to %s",
                   bm_store_file_of(plan->source->store, tensor), tensor->name, plan->format->name, cause,
                   bm_plan_exact_formats(plan, piece->item->weight).text);
}

static bool carry(const bm_worker *worker, const bm_piece *piece, const bm_tile *source, bm_tile *tile) {
    bm_fidelity fidelity =
        bm_tile_translate(worker->kernels, source, tile) ? compare(worker, source, tile) : BM_REQUANTIZED;
    if (fidelity == BM_ROUNDED)
        bm_note_loss(worker, piece->item, fidelity);
    return fidelity != BM_REQUANTIZED;
}

/* Row by row, so that which rows are rounded again does not depend on where tiles end. */
static bool carry_or_round(bm_worker *worker, const bm_piece *piece, int64_t first, double measure,
                           const bm_tile *source, bm_tile *tile, bm_error *err) {
    bool by_rows = tile->grid->scheme.block_rows == 1 && !bm_grid_needs_peak(tile->grid);
    if (!accept_loss(worker, piece, "its scales or zero points do not fit", err))
        return false;
    if (!by_rows)
        return bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                       "%s has scales that %s cannot hold; convert the model to dense, and quantize that",
                       piece->item->name, worker->plan->format->name);
    for (int64_t row = 0; row < tile->rows; row++) {
        bm_tile from = bm_tile_rows(source, row, 1), to = bm_tile_rows(tile, row, 1);
        if (!from.group_of && carry(worker, piece, &from, &to)) /* reading values may overwrite a group index */
            continue;
        worker->rows_rounded_again++;
        if (!bm_round_rows(worker, piece, first + row, measure, &to, err))
            return false;
    }
    tile->tensor_scale = 1;
    tile->input_scale = source->input_scale;
    return true;
}

static bool recast(bm_worker *worker, const bm_piece *piece, double factor, const bm_tile *source, bm_tile *tile,
                   bm_error *err) {
    bm_tile_recast(source, factor, tile);
    if (!worker->losses)
        return true;
    bm_fidelity fidelity = compare(worker, source, tile);
    bm_note_loss(worker, piece->item, fidelity);
    return fidelity != BM_REQUANTIZED || accept_loss(worker, piece, "its scales span more than 18 octaves", err);
}

bool bm_repack_rows(bm_worker *worker, const bm_piece *piece, int64_t first, double measure, bm_tile *tile,
                    bm_error *err) {
    bm_tile source;
    if (!source_tile(worker, piece, tile->rows, &source, err))
        return false;
    if (bm_scheme_recasts(tile->grid->scheme, source.grid->scheme))
        return read_codes(worker, piece, first, &source, err) && recast(worker, piece, measure, &source, tile, err);
    /* Codes seldom change, so they are unpacked where they will be packed from, and copied aside only if they must. */
    uint8_t *aside = source.codes;
    source.codes = tile->codes;
    if (!read_codes(worker, piece, first, &source, err))
        return false;
    if (source.grid->tensor_scale && !bm_encoding_scales_each_matrix(&piece->item->encoding) &&
        tensor_factor(&source) != measure) {
        share_tensor_scale(worker->kernels, &source, measure);
        worker->rows_rescaled += source.rows;
        if (!accept_loss(worker, piece, "its tensor scale is not that of the modules it is fused with", err))
            return false;
    }
    if (carry(worker, piece, &source, tile))
        return true;
    source.codes = memcpy(aside, tile->codes, (size_t)(tile->rows * tile->cols));
    return carry(worker, piece, &source, tile) || carry_or_round(worker, piece, first, measure, &source, tile, err);
}

bool bm_repack_prove(bm_worker *worker, const bm_piece *piece, const bm_tile *tile, int64_t row,
                     const bm_packed *packed, bm_error *err) {
    bm_tile again;
    if (!spare_tile(worker, tile->grid, tile->rows, tile->cols, &again, err))
        return false;
    again.first_col = tile->first_col;
    return (bm_unpack(worker->kernels, packed, row, &again) && compare(worker, tile, &again) == BM_EXACT) ||
           bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                   "%s does not decode to what was packed for %s. That is a fault in bitmill; please report it",
                   piece->item->name, worker->plan->format->name);
}

/* 0 if the piece cannot go in bands, or one would be larger than the tiles for which there is room. */
static int64_t band_cols(const bm_piece *piece) {
    const bm_matrix *slab = bm_piece_slab(piece);
    const bm_encoding *from = &bm_matrix_origin(slab)->encoding;
    int64_t alignment = bm_band_alignment(&piece->item->encoding) ? bm_band_alignment(from) : 0;
    int64_t cols = alignment ? bm_round_up(BAND_COLS, alignment) : 0;
    bool whole = slab->rows == bm_stored_rows(bm_matrix_origin(slab)) && piece->item->slab_count == 1;
    bool aligned = alignment && slab->cols % alignment == 0 && piece->first % bm_read_alignment(from) == 0;
    return whole && aligned && 2 * cols * BAND_ROWS <= bm_min(piece->cuts.pack, slab->rows) * slab->cols ? cols : 0;
}

static bool repack_band(bm_worker *worker, const bm_piece *piece, int64_t row, bm_tile *band, const bm_packed *packed,
                        bool *done, bm_error *err) {
    const bm_matrix *slab = bm_piece_slab(piece);
    bm_tile source;
    if (!spare_tile(worker, &bm_matrix_origin(slab)->encoding.grid, band->rows, band->cols, &source, err))
        return false;
    source.first_col = band->first_col;
    source.codes = band->codes;
    if (!bm_read_codes(worker->reader, slab, row, &source, err))
        return false;
    *done = !source.group_of && is_finite(worker, &source) && bm_tile_translate(worker->kernels, &source, band) &&
            bm_tile_same_coding(&source, band);
    if (*done)
        bm_pack(worker->kernels, band, row, packed);
    return !*done || !worker->losses || bm_repack_prove(worker, piece, band, row, packed, err);
}

bool bm_repack_bands(bm_worker *worker, const bm_piece *piece, const bm_packed *packed, bool *done, bm_error *err) {
    const bm_matrix *slab = bm_piece_slab(piece);
    const int64_t width = band_cols(piece), end = piece->first + piece->count;
    *done = width > 0;
    for (int64_t first = piece->first, held = 0; *done && first < end; first += held) {
        if (!bm_read_ahead_rows(worker->reader, slab, first, &held, err))
            return false;
        held = bm_min(held, end - first);
        for (int64_t col = 0; *done && col < slab->cols; col += width) {
            for (int64_t row = first; *done && row < first + held; row += BAND_ROWS) {
                bm_tile band = bm_tile_at(worker->buffers[BM_TILE_BUFFER].data, &piece->item->encoding.grid,
                                          bm_min(BAND_ROWS, first + held - row), bm_min(width, slab->cols - col));
                band.first_col = col;
                if (!bm_flush_if_free(worker, err) || !repack_band(worker, piece, row, &band, packed, done, err))
                    return false;
            }
        }
    }
    return true;
}
