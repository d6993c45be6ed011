#include "source/decoder.h"

#include "base/quantity.h"
#include "base/sizes.h"
#include "kernels/numbers.h"

#include <math.h>
#include <stdlib.h>

/* Weights decoded at once: small enough to stay in the second-level cache, large enough to pay for a system call. */
enum { CHUNK = 64 * 1024 };

void bm_decoder_free(bm_decoder *decoder) {
    free(decoder->bytes.data);
    free(decoder->tile.data);
}

bool bm_fail_not_finite(const bm_store *store, const bm_stored *stored, int64_t index, float value, bm_error *err) {
    const bm_tensor *tensor = stored->parts[0];
    bool quantized = bm_stored_is_quantized(stored);
    int64_t logical[] = {stored->stack, stored->rows, stored->cols}, place[BM_MAX_RANK] = {0};
    const int64_t *shape = quantized ? logical + !stored->stack : tensor->shape;
    int rank = quantized ? 3 - !stored->stack : tensor->rank;
    for (int axis = rank; axis-- > 0; index /= shape[axis])
        place[axis] = index % shape[axis];
    return bm_fail(err, BITMILL_ERROR_INPUT,
                   "%s: %s %s %s at %s; expected a finite number. The checkpoint is damaged: download it again, or "
                   "leave the tensor out with --drop",
                   bm_store_file_of(store, tensor), tensor->name, quantized ? "with its scales decodes to" : "holds",
                   isnan(value) ? "NaN" : "infinity", bm_show_shape(place, rank).text);
}

static bool note_peak(const bm_decoder *decoder, const bm_stored *stored, int64_t first, const float *values,
                      float largest, float *peak, bm_error *err) {
    if (isfinite(largest)) {
        *peak = largest > *peak ? largest : *peak;
        return true;
    }
    int64_t at = 0;
    while (isfinite(values[at]))
        at++;
    return bm_fail_not_finite(decoder->store, stored, first + at, values[at], err);
}

#define WIDEN_FROM(type)                           \
    for (int64_t i = 0; i < count; i++)            \
        values[i] = (float)((const type *)raw)[i]; \
    return true

/* The types that no kernel reads. False for those that are not real numbers of whole bytes. */
static bool widen_rare(bm_dtype dtype, const void *raw, float *values, int64_t count) {
    switch (dtype) {
    case BM_F64:
        WIDEN_FROM(double);
    case BM_BOOL:
    case BM_U8:
        WIDEN_FROM(uint8_t);
    case BM_I8:
        WIDEN_FROM(int8_t);
    case BM_U16:
        WIDEN_FROM(uint16_t);
    case BM_I16:
        WIDEN_FROM(int16_t);
    case BM_U32:
        WIDEN_FROM(uint32_t);
    case BM_I32:
        WIDEN_FROM(int32_t);
    case BM_U64:
        WIDEN_FROM(uint64_t);
    case BM_I64:
        WIDEN_FROM(int64_t);
    default:
        return false;
    }
}

bool bm_decode_elements(bm_decoder *decoder, const bm_stored *stored, int64_t first, int64_t count, float *values,
                        float *peak, bm_error *err) {
    const bm_tensor *tensor = stored->parts[0];
    int64_t size = bm_dtype_bytes(tensor->dtype);
    bool rare = (int)tensor->dtype >= BM_KERNEL_DTYPES;
    decoder->loaded = NULL;
    for (int64_t done = 0; done < count; done += CHUNK) {
        int64_t part = bm_min(CHUNK, count - done);
        float *to = values + done;
        void *raw = tensor->dtype == BM_F32 ? to : bm_buffer_reserve(&decoder->bytes, CHUNK * size, err);
        if (!raw || !bm_store_read(decoder->store, tensor, (first + done) * size, raw, part * size, err))
            return false;
        if (rare && !widen_rare(tensor->dtype, raw, to, part))
            return bm_fail(err, BITMILL_ERROR_UNSUPPORTED, "%s: %s is %s, which can be copied but not read as numbers",
                           bm_store_file_of(decoder->store, tensor), tensor->name, bm_dtype_name(tensor->dtype));
        float largest = decoder->kernels->widen[rare ? BM_F32 : tensor->dtype](rare ? to : raw, to, (size_t)part);
        if (!note_peak(decoder, stored, first + done, to, largest, peak, err))
            return false;
    }
    return true;
}

/* The rows unpacked at once. */
static int64_t chunk_rows(const bm_stored *stored) {
    int64_t rows =
        bm_round_up(bm_max(1, CHUNK / stored->cols), bm_encoding_is_strided(&stored->encoding) ? BM_TURNED_ROWS : 1);
    return bm_round_up(rows, bm_read_alignment(&stored->encoding));
}

/* The rows loaded at once: as many as fill the window if they are scattered, and otherwise a few chunks. */
static int64_t load_rows(const bm_stored *stored, int64_t window_bytes) {
    int64_t row_bytes = bm_ceil_div(bm_encoded_bytes(&stored->encoding, 0, stored->rows, stored->cols), stored->rows);
    int64_t chunk = chunk_rows(stored);
    bool strided = bm_encoding_is_strided(&stored->encoding);
    return strided ? bm_max(chunk, bm_round_down(window_bytes / row_bytes, chunk)) : 2 * chunk;
}

int64_t bm_decoder_window_rows(const bm_stored *stored, int64_t window_bytes) {
    bool scattered = bm_stored_is_quantized(stored) && bm_encoding_is_strided(&stored->encoding);
    return scattered ? load_rows(stored, window_bytes) : 1;
}

static bm_packed packed_rows(const bm_stored *stored, int64_t first, int64_t count) {
    return (bm_packed){&stored->encoding,
                       bm_stored_rows(stored),
                       stored->cols,
                       first,
                       bm_min(count, bm_stored_rows(stored) - first),
                       {0}};
}

int64_t bm_decoder_bytes(const bm_stored *stored, int64_t window_bytes) {
    if (!bm_stored_is_quantized(stored))
        return CHUNK * bm_dtype_bytes(stored->parts[0]->dtype);
    bm_packed most = packed_rows(stored, 0, load_rows(stored, window_bytes));
    return bm_packed_bytes(&most) + bm_tile_bytes(&stored->encoding.grid, chunk_rows(stored), stored->cols);
}

static bool load_part(bm_decoder *decoder, const bm_stored *stored, int part, bm_error *err) {
    bm_region region = bm_packed_region(&decoder->packed, part);
    for (int64_t run = 0; run < region.runs; run++)
        if (!bm_store_read(decoder->store, stored->parts[part], region.offset + run * region.stride,
                           decoder->packed.data[part] + run * region.run_bytes, region.run_bytes, err))
            return false;
    return true;
}

static bool load(bm_decoder *decoder, const bm_stored *stored, int64_t first, int64_t count, bm_error *err) {
    bm_packed *packed = &decoder->packed;
    if (decoder->loaded == stored && first >= packed->first_row && first + count <= packed->first_row + packed->rows)
        return true;
    decoder->loaded = NULL;
    *packed = packed_rows(stored, first, load_rows(stored, decoder->window_bytes));
    if (!bm_buffer_reserve(&decoder->bytes, bm_packed_bytes(packed), err))
        return false;
    bm_packed_place(packed, decoder->bytes.data);
    for (int part = 0; part < stored->encoding.part_count; part++)
        if (!load_part(decoder, stored, part, err))
            return false;
    decoder->loaded = stored;
    return true;
}

bool bm_decoder_load(bm_decoder *decoder, const bm_stored *stored, int64_t first, int64_t *count, bm_error *err) {
    bool ok = load(decoder, stored, first, 1, err);
    *count = decoder->packed.first_row + decoder->packed.rows - first;
    return ok;
}

/* Symmetric weights are decoded about the midpoint, so zero points that are all alike can only be mislabelled. Where
 * they vary, runtimes disagree on the values. A checker reports that itself. */
static bool check_symmetry(const bm_decoder *decoder, const bm_stored *stored, const bm_tile *tile, bm_error *err) {
    int part = bm_scheme_is_symmetric(tile->grid->scheme) ? bm_encoding_find(&stored->encoding, BM_OFFSETS) : -1;
    return part < 0 || decoder->store->tolerant ||
           !memcmp(tile->offsets, tile->offsets + 1, (size_t)(tile->rows * tile->groups - 1) * sizeof(float)) ||
           bm_fail(err, BITMILL_ERROR_INPUT,
                   "%s: the zero points in %s vary, but the config declares symmetric weights; if they are "
                   "asymmetric, set \"sym\" to false there",
                   bm_store_file_of(decoder->store, stored->parts[part]), stored->parts[part]->name);
}

/* The tile's rows start at `first`, are aligned, and are no more than a chunk or already at hand. */
static bool unpack_into(bm_decoder *decoder, const bm_stored *stored, int64_t first, bm_tile *tile, bm_error *err) {
    if (!load(decoder, stored, first, tile->rows, err))
        return false;
    if (!bm_unpack(decoder->kernels, &decoder->packed, first, tile))
        return bm_fail(
            err, BITMILL_ERROR_INPUT,
            "%s: the group index of %s points outside its groups. The checkpoint is damaged: download it again",
            bm_store_file_of(decoder->store, stored->parts[0]), stored->name);
    return check_symmetry(decoder, stored, tile, err) &&
           (!decoder->watch || bm_watch_tile(decoder->watch, decoder->kernels, stored, tile, err));
}

/* Gives in `tile` some rows from `first`: at least one, and at most `count`. It lasts until the next call. */
static bool unpack_from(bm_decoder *decoder, const bm_stored *stored, int64_t first, int64_t count, bm_tile *tile,
                        bm_error *err) {
    const bm_grid *grid = &stored->encoding.grid;
    int64_t alignment = bm_read_alignment(&stored->encoding), start = bm_round_down(first, alignment);
    int64_t end =
        bm_min(bm_min(bm_round_up(first + count, alignment), start + chunk_rows(stored)), bm_stored_rows(stored));
    if (bm_encoding_scales_each_matrix(&stored->encoding)) /* a tile has one tensor scale */
        end = bm_min(end, bm_round_up(first + 1, stored->rows));
    if (!bm_buffer_reserve(&decoder->tile, bm_tile_bytes(grid, chunk_rows(stored), stored->cols), err))
        return false;
    bm_tile whole = bm_tile_at(decoder->tile.data, grid, end - start, stored->cols);
    if (!load(decoder, stored, start, whole.rows, err))
        return false;
    uint8_t *codes = bm_packed_codes(&decoder->packed, start);
    whole.codes = codes ? codes : whole.codes;
    if (!unpack_into(decoder, stored, start, &whole, err))
        return false;
    *tile = bm_tile_rows(&whole, first - start, bm_min(count, end - first));
    return true;
}

bool bm_decode_rows(bm_decoder *decoder, const bm_stored *stored, int64_t first, int64_t count, float *values,
                    float *peak, bm_error *err) {
    bm_tile tile;
    for (int64_t done = 0; done < count; done += tile.rows) {
        float *to = values + done * stored->cols;
        if (!unpack_from(decoder, stored, first + done, count - done, &tile, err) ||
            !note_peak(decoder, stored, (first + done) * stored->cols, to, bm_tile_decode(decoder->kernels, &tile, to),
                       peak, err))
            return false;
    }
    return true;
}

bool bm_decode_peak(bm_decoder *decoder, const bm_stored *stored, int64_t first, int64_t count, float *scratch,
                    float *peak, bm_error *err) {
    bm_tile tile;
    *peak = 0;
    for (int64_t done = 0; done < count; done += tile.rows) {
        if (!unpack_from(decoder, stored, first + done, count - done, &tile, err))
            return false;
        *peak = bm_raise_peak(*peak, bm_tile_peak(decoder->kernels, &tile, scratch));
    }
    return true;
}

static void copy_rows(const bm_tile *from, int64_t from_row, bm_tile *to, int64_t to_row, int64_t count) {
    size_t scale_bytes = (size_t)(count * from->groups) * sizeof(float);
    memcpy(to->codes + to_row * to->cols, from->codes + from_row * from->cols, (size_t)(count * from->cols));
    memcpy(to->scales + to_row * to->groups, from->scales + from_row * from->groups, scale_bytes);
    memcpy(to->offsets + to_row * to->groups, from->offsets + from_row * from->groups, scale_bytes);
    size_t super_bytes = (size_t)(count * from->supers) * sizeof(float);
    memcpy(to->super_scales + to_row * to->supers, from->super_scales + from_row * from->supers, super_bytes);
    memcpy(to->super_offsets + to_row * to->supers, from->super_offsets + from_row * from->supers, super_bytes);
}

bool bm_decode_codes(bm_decoder *decoder, const bm_stored *stored, int64_t first, int64_t step, bm_tile *tile,
                     int64_t spread, bm_error *err) {
    int64_t alignment = bm_read_alignment(&stored->encoding), count = bm_ceil_div(tile->rows, spread);
    bool consecutive = step == 1 && spread == 1;
    bool aligned = consecutive && first % alignment == 0 && tile->rows % alignment == 0;
    if (tile->cols < stored->cols || (aligned && tile->rows <= chunk_rows(stored)))
        return unpack_into(decoder, stored, first, tile, err);
    for (int64_t done = 0; done < count;) {
        bm_tile some;
        if (!unpack_from(decoder, stored, first + done * step, (count - done - 1) * step + 1, &some, err))
            return false;
        int64_t run = consecutive ? some.rows : 1;
        for (int64_t row = 0; row < some.rows; row += run * step, done += run)
            copy_rows(&some, row, tile, done * spread, run);
        tile->tensor_scale = some.tensor_scale;
        tile->input_scale = some.input_scale;
        tile->group_of = some.group_of;
    }
    return true;
}
