#include "scheme/translate.h"

#include "base/sizes.h"

#include <math.h>
#include <string.h>

enum { FURTHEST_ZERO_POINT = 1024 }; /* no codes can be moved that far */

static bool divides(int32_t part, int32_t whole) {
    return !whole || (part && whole % part == 0);
}

bm_holding bm_scheme_holds(bm_scheme to, bm_scheme from) {
    if (!bm_scheme_is_quantized(from) || !bm_scheme_is_quantized(to))
        return BM_CANNOT_HOLD;
    if (bm_scheme_same_values(to, from))
        return BM_HOLDS;
    if (to.super_group || to.bits < from.bits || !divides(to.group, from.group) ||
        !divides(to.block_rows, from.block_rows))
        return BM_CANNOT_HOLD;
    if (bm_scheme_is_integer(from) && bm_scheme_is_integer(to)) {
        bool zero_is_free = bm_scheme_has_biases(to) || (bm_scheme_has_zero_points(to) && !bm_scheme_has_biases(from));
        return zero_is_free || bm_scheme_is_symmetric(from) || (bm_scheme_has_zero_points(from) && to.bits > from.bits)
                   ? BM_HOLDS
                   : BM_MAY_HOLD;
    }
    if (from.kind == BM_FP8 && (to.kind == BM_FP8 || to.kind == BM_MXFP8))
        return to.kind == BM_FP8 ? BM_HOLDS : BM_MAY_HOLD;
    return BM_CANNOT_HOLD;
}

static int32_t midpoint(bm_scheme scheme) {
    return 1 << (scheme.bits - 1);
}

/* How far from a whole zero point a scale and a bias can be only for having been rounded to their type. At 8 bits a
 * looser bound would take any bias, and move its group by up to half a step. */
static float rounding_slack(bm_dtype type, float bias, float zero) {
    if (type == BM_F16) /* small scales are subnormal there */
        return 0x1p-10F * fabsf(bias) + 0x1p-25F * (fabsf(zero) + 1);
    return (type == BM_BF16 ? 0x1p-7F : 0x1p-21F) * fabsf(bias);
}

/* The code that stands for zero; not finite if there is none. */
static float zero_point_of(bm_dtype type, float scale, float bias) {
    float zero = bias == 0 ? 0 : rintf(-bias / scale);
    return fabsf(zero * scale + bias) <= rounding_slack(type, bias, zero) ? zero : NAN;
}

/* Moves a group's codes so that its zero point is one that the grid allows. With a negated scale they can also be
 * mirrored, which lifts a zero point of 0 to the top. */
static bool move_zero(bm_tile *tile, int64_t group, int32_t zero) {
    const bm_grid *grid = tile->grid;
    int64_t size = bm_grid_group_size(grid, tile->cols), col = group % tile->groups * size;
    int64_t count = bm_min(size, tile->cols - col);
    uint8_t *codes = tile->codes + group / tile->groups * tile->cols + col;
    int32_t top = (1 << grid->scheme.bits) - 1, least = top, most = 0;
    for (int64_t i = 0; i < count; i++) {
        least = (int32_t)bm_min(least, codes[i]);
        most = (int32_t)bm_max(most, codes[i]);
    }
    for (int32_t sign = 1; sign >= (grid->signed_scales ? -1 : 1); sign -= 2) {
        int32_t lowest = sign > 0 ? least - zero : zero - most, highest = sign > 0 ? most - zero : zero - least;
        int32_t moved = bm_scheme_is_symmetric(grid->scheme) ? midpoint(grid->scheme)
                                                             : (int32_t)bm_max(-lowest, grid->least_zero_point);
        if (moved > top || moved + lowest < 0 || moved + highest > top)
            continue;
        for (int64_t i = 0; i < count; i++)
            codes[i] = (uint8_t)(moved + sign * (codes[i] - zero));
        tile->scales[group] *= (float)sign;
        tile->offsets[group] = (float)moved;
        return true;
    }
    return false;
}

static bool fit_zero_points(bm_tile *tile, bool may_move_codes) {
    const bm_scheme scheme = tile->grid->scheme;
    const float least = (float)(bm_scheme_is_symmetric(scheme) ? midpoint(scheme) : tile->grid->least_zero_point);
    const float most = bm_scheme_is_symmetric(scheme) ? least : (float)((1 << scheme.bits) - 1);
    const int64_t count = tile->rows * tile->groups;
    if (bm_all_within(least, most, tile->offsets, (size_t)count))
        return true;
    for (int64_t group = 0; group < count; group++) {
        float zero = tile->offsets[group];
        if (!(zero >= least && zero <= most) &&
            !(may_move_codes && fabsf(zero) < FURTHEST_ZERO_POINT && move_zero(tile, group, (int32_t)zero)))
            return false;
    }
    return true;
}

/* The tile's offsets are still those of `from`. */
static bool translate_offsets(const bm_grid *from, bm_tile *tile, bool may_move_codes) {
    const int64_t count = tile->rows * tile->groups;
    const bool had_biases = bm_scheme_has_biases(from->scheme), has_biases = bm_scheme_has_biases(tile->grid->scheme);
    const float middle = (float)midpoint(from->scheme), *scales = tile->scales;
    float *offsets = tile->offsets;
    for (int64_t i = 0; bm_scheme_is_symmetric(from->scheme) && i < count; i++)
        offsets[i] = middle;
    for (int64_t i = 0; had_biases && !has_biases && i < count; i++)
        offsets[i] = zero_point_of(from->scale_type, scales[i], offsets[i]);
    for (int64_t i = 0; has_biases && !had_biases && i < count; i++)
        offsets[i] = -offsets[i] * scales[i];
    return has_biases || fit_zero_points(tile, may_move_codes);
}

/* How many groups of `fine` make one of `coarse`. */
static int64_t split_of(const bm_tile *coarse, const bm_tile *fine) {
    return coarse->groups == 1 ? fine->groups : coarse->grid->scheme.group / fine->grid->scheme.group;
}

/* Gives each group of `to` the number of the group of `from` that it lies in. */
static void spread(const bm_tile *from, const float *numbers, const bm_tile *to, float *spread_numbers) {
    const int64_t split = split_of(from, to);
    if (split == 1) {
        memcpy(spread_numbers, numbers, (size_t)(to->rows * to->groups) * sizeof *numbers);
        return;
    }
    for (int64_t row = 0; row < to->rows; row++)
        for (int64_t first = 0; first < split; first++)
            for (int64_t group = first, source = row * from->groups; group < to->groups; group += split)
                spread_numbers[row * to->groups + group] = numbers[source++];
}

bool bm_tile_translate(const bm_kernels *kernels, const bm_tile *from, bm_tile *to) {
    const bm_grid *grid = to->grid;
    bm_grid unrounded = *grid;
    if (to->codes != from->codes)
        memcpy(to->codes, from->codes, (size_t)(to->rows * to->cols));
    to->tensor_scale = from->tensor_scale;
    to->input_scale = from->input_scale;
    memcpy(to->super_scales, from->super_scales, (size_t)(to->rows * to->supers) * sizeof(float));
    memcpy(to->super_offsets, from->super_offsets, (size_t)(to->rows * to->supers) * sizeof(float));
    spread(from, from->scales, to, to->scales);
    if (bm_scheme_has_offsets(from->grid->scheme))
        spread(from, from->offsets, to, to->offsets);
    if (bm_scheme_is_integer(grid->scheme) && !translate_offsets(from->grid, to, to->codes != from->codes))
        return false;
    unrounded.tensor_scale = from->grid->tensor_scale;
    to->grid = &unrounded;
    bool held = bm_tile_regrid(kernels, to, grid);
    to->grid = grid;
    return held;
}

/* The value of code 0, which a double holds exactly. */
static inline double origin_of(bm_scheme scheme, float scale, float offset) {
    return bm_scheme_has_biases(scheme)
               ? offset
               : -(double)(bm_scheme_is_symmetric(scheme) ? (float)midpoint(scheme) : offset) * scale;
}

/* Of `count` groups: those of `a` from `first`, and every `step`th of `b` from `b_first`. */
static inline bool same_groups(const bm_tile *a, int64_t first, const bm_tile *b, int64_t b_first, int64_t step,
                               int64_t count) {
    const bm_scheme one = a->grid->scheme, other = b->grid->scheme;
    bool same = true;
    for (int64_t i = first, j = b_first; i < first + count; i++, j += step)
        same &= (a->scales[i] == b->scales[j]) &
                (origin_of(one, a->scales[i], a->offsets[i]) == origin_of(other, b->scales[j], b->offsets[j]));
    return same;
}

static bool same_steps_and_origins(const bm_tile *a, const bm_tile *b) {
    const int64_t split = split_of(a, b), count = a->rows * a->groups;
    const size_t bytes = (size_t)count * sizeof(float);
    if (bm_scheme_same_values(a->grid->scheme, b->grid->scheme))
        return !memcmp(a->scales, b->scales, bytes) &&
               (!bm_scheme_has_offsets(a->grid->scheme) || !memcmp(a->offsets, b->offsets, bytes));
    if (!bm_scheme_is_integer(a->grid->scheme))
        return split == 1 && !memcmp(a->scales, b->scales, bytes);
    if (split == 1)
        return same_groups(a, 0, b, 0, 1, count);
    bool same = true;
    for (int64_t row = 0; row < a->rows; row++)
        for (int64_t first = 0; first < split; first++)
            same &= same_groups(a, row * a->groups, b, row * b->groups + first, split,
                                bm_ceil_div(b->groups - first, split));
    return same;
}

bool bm_tile_same_coding(const bm_tile *a, const bm_tile *b) {
    return a->grid->tensor_scale == b->grid->tensor_scale &&
           (!a->grid->tensor_scale || a->tensor_scale == b->tensor_scale) && !a->group_of == !b->group_of &&
           same_steps_and_origins(a, b) &&
           (a->codes == b->codes || !memcmp(a->codes, b->codes, (size_t)(a->rows * a->cols)));
}
