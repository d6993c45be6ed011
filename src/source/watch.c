#include "source/watch.h"

#include "model/module.h"
#include "scheme/plausible.h"

#include <math.h>

bool bm_stored_is_attention_scale(const bm_stored *stored) {
    const bm_tensor *tensor = stored->parts[0];
    return !stored->format && bm_tensor_elements(tensor) == 1 &&
           bm_has_word("k_scale v_scale q_scale kv_scale prob_scale", bm_after_last(tensor->name, '.'));
}

bool bm_stored_may_be_mask(const bm_stored *stored) {
    const bm_tensor *tensor = stored->parts[0];
    return !stored->format && tensor->rank != 3 && !bm_ends_with(tensor->name, ".weight") &&
           !bm_stored_is_attention_scale(stored);
}

static bool refuse(bm_watch *watch, const bm_tensor *tensor, const char *damage, bm_error *err) {
    return (!watch->observer->refuses_unsound && atomic_exchange(&watch->warned, true)) ||
           bm_unsound(watch->observer, err, BITMILL_ERROR_INPUT,
                      "%s: %s %s. The checkpoint is damaged: `bitmill check` says what can be mended",
                      bm_store_file_of(watch->store, tensor), tensor->name, damage);
}

static bool watch_scale(bm_watch *watch, const bm_tensor *tensor, float scale, bm_error *err) {
    return bm_scale_is_invertible(scale) ||
           refuse(watch, tensor,
                  bm_name_of("is %g; expected a number above zero, with a reciprocal that F32 holds", scale).text, err);
}

static bool any_sign(const float *values, size_t count) {
    uint32_t seen = 0;
    for (size_t i = 0; i < count; i++)
        seen |= bm_bits_of(values[i]);
    return seen >> 31;
}

/* Blocks hold their scales beside their codes. */
static const bm_tensor *part_of(const bm_stored *stored, bm_content content) {
    const int part = bm_encoding_find(&stored->encoding, content);
    return stored->parts[part < 0 ? 0 : part];
}

bool bm_watch_tile(bm_watch *watch, const bm_kernels *kernels, const bm_stored *stored, const bm_tile *tile,
                   bm_error *err) {
    const bm_grid *grid = tile->grid;
    size_t count = (size_t)(tile->rows * tile->groups);
    if (grid->tensor_scale && !watch_scale(watch, part_of(stored, BM_TENSOR_SCALE), tile->tensor_scale, err))
        return false;
    if ((grid->scale_type == BM_F8_E4M3 || !grid->scheme.block_rows) && any_sign(tile->scales, count))
        return refuse(watch, part_of(stored, BM_SCALES), "has a sign, which kernels take for a part of the number",
                      err);
    double reach = bm_grid_reach(grid, kernels->widen[BM_F32](tile->scales, tile->scales, count), tile->tensor_scale);
    if (bm_scheme_has_biases(grid->scheme))
        reach = fmax(reach, kernels->widen[BM_F32](tile->offsets, tile->offsets, count));
    return !isfinite(reach) || reach <= BM_LARGEST_WEIGHT || /* decoding names the place of a NaN */
           refuse(watch, stored->parts[0], bm_name_of("has scales that stand for weights of up to %.3g", reach).text,
                  err);
}

bool bm_watch_floats(bm_watch *watch, const bm_stored *stored, float peak, const float *values, bm_error *err) {
    if (bm_stored_is_attention_scale(stored))
        return watch_scale(watch, stored->parts[0], values[0], err);
    return isfinite(peak) || bm_stored_may_be_mask(stored) || refuse(watch, stored->parts[0], "holds an infinity", err);
}
