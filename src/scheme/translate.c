#include "scheme/translate.h"

#include "base/sizes.h"

#include <math.h>
#include <string.h>

static bool divides(int32_t part, int32_t whole) {
    return !whole || (part && whole % part == 0);
}

bm_holding bm_scheme_holds(bm_scheme to, bm_scheme from) {
    if (!bm_scheme_is_quantized(from) || !bm_scheme_is_quantized(to))
        return BM_CANNOT_HOLD;
    if (bm_scheme_same_values(to, from))
        return BM_HOLDS;
    if (to.bits < from.bits || !divides(to.group, from.group) || !divides(to.block_rows, from.block_rows))
        return BM_CANNOT_HOLD;
    if (bm_scheme_is_integer(from) && bm_scheme_is_integer(to)) {
        bool zero_is_free = to.kind == BM_AFFINE || (to.kind == BM_UINT && from.kind != BM_AFFINE);
        return zero_is_free || from.kind == BM_INT || (from.kind == BM_UINT && to.bits > from.bits) ? BM_HOLDS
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
static float zero_point_of(const bm_tile *tile, int64_t group) {
    bm_scheme scheme = tile->grid->scheme;
    if (scheme.kind != BM_AFFINE)
        return scheme.kind == BM_INT ? (float)midpoint(scheme) : tile->offsets[group];
    float scale = tile->scales[group], bias = tile->offsets[group], zero = bias == 0 ? 0 : rintf(-bias / scale);
    return fabsf(zero * scale + bias) <= rounding_slack(tile->grid->scale_type, bias, zero) ? zero : NAN;
}

/* Moves a group's codes so that its zero point is one that the grid allows. With a negated scale they can also be
 * mirrored, which lifts a zero point of 0 to the top. */
static bool move_zero(bm_tile *tile, int64_t group, uint8_t *codes, int64_t count, int32_t zero) {
    const bm_grid *grid = tile->grid;
    int32_t top = (1 << grid->scheme.bits) - 1, least = top, most = 0;
    for (int64_t i = 0; i < count; i++) {
        least = (int32_t)bm_min(least, codes[i]);
        most = (int32_t)bm_max(most, codes[i]);
    }
    for (int32_t sign = 1; sign >= (grid->signed_scales ? -1 : 1); sign -= 2) {
        int32_t lowest = sign > 0 ? least - zero : zero - most, highest = sign > 0 ? most - zero : zero - least;
        int32_t moved =
            grid->scheme.kind == BM_INT ? midpoint(grid->scheme) : (int32_t)bm_max(-lowest, grid->least_zero_point);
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

static bool translate_group(const bm_tile *from, int64_t source, bm_tile *to, int64_t group, uint8_t *codes,
                            int64_t count) {
    bm_scheme scheme = to->grid->scheme;
    to->scales[group] = from->scales[source];
    if (!bm_scheme_is_integer(scheme))
        return true;
    if (scheme.kind == BM_AFFINE) {
        to->offsets[group] = from->grid->scheme.kind == BM_AFFINE ? from->offsets[source]
                                                                  : -zero_point_of(from, source) * from->scales[source];
        return true;
    }
    float zero = to->offsets[group] = zero_point_of(from, source);
    bool allowed = scheme.kind == BM_INT
                       ? zero == (float)midpoint(scheme)
                       : zero >= (float)to->grid->least_zero_point && zero < (float)(1 << scheme.bits);
    return allowed || (fabsf(zero) < 1024 && move_zero(to, group, codes, count, (int32_t)zero));
}

static bool translate_groups(const bm_tile *from, bm_tile *to) {
    int64_t size = to->grid->scheme.group ? to->grid->scheme.group : to->cols;
    int64_t repeats = from->grid->scheme.group ? from->grid->scheme.group / size : to->groups;
    for (int64_t row = 0; row < to->rows; row++) {
        for (int64_t group = 0, source = row * from->groups, used = 0; group < to->groups; group++) {
            if (!translate_group(from, source, to, row * to->groups + group, to->codes + row * to->cols + group * size,
                                 bm_min(size, to->cols - group * size)))
                return false;
            if (++used == repeats) {
                used = 0;
                source++;
            }
        }
    }
    return true;
}

static bool has_offsets(bm_scheme scheme) {
    return scheme.kind == BM_UINT || scheme.kind == BM_AFFINE;
}

bool bm_tile_translate(const bm_kernels *kernels, const bm_tile *from, bm_tile *to) {
    const bm_grid *grid = to->grid;
    bm_grid unrounded = *grid;
    size_t scale_bytes = (size_t)(to->rows * to->groups) * sizeof(float);
    bool same = bm_scheme_same_values(from->grid->scheme, grid->scheme) &&
                grid->least_zero_point <= from->grid->least_zero_point;
    memcpy(to->codes, from->codes, (size_t)(to->rows * to->cols));
    to->tensor_scale = from->tensor_scale;
    to->input_scale = from->input_scale;
    if (same)
        memcpy(to->scales, from->scales, scale_bytes);
    if (same && has_offsets(grid->scheme))
        memcpy(to->offsets, from->offsets, scale_bytes);
    if (!same && !translate_groups(from, to))
        return false;
    unrounded.tensor_scale = from->grid->tensor_scale;
    to->grid = &unrounded;
    bool held = bm_tile_regrid(kernels, to, grid);
    to->grid = grid;
    return held;
}

static bool same_bits(const void *a, const void *b, size_t floats) {
    return memcmp(a, b, floats * sizeof(float)) == 0;
}

/* The value of code 0. */
static double origin_of(const bm_tile *tile, size_t group) {
    bm_scheme scheme = tile->grid->scheme;
    double offset = scheme.kind == BM_INT ? (double)midpoint(scheme) : tile->offsets[group];
    return scheme.kind == BM_AFFINE ? offset : -offset * tile->scales[group];
}

static bool same_origins(const bm_tile *a, const bm_tile *b, size_t groups) {
    if (a->grid->scheme.kind == b->grid->scheme.kind && a->grid->scheme.bits == b->grid->scheme.bits)
        return !has_offsets(a->grid->scheme) || same_bits(a->offsets, b->offsets, groups);
    bool same = bm_scheme_is_integer(a->grid->scheme) && bm_scheme_is_integer(b->grid->scheme);
    for (size_t group = 0; same && group < groups; group++)
        same = origin_of(a, group) == origin_of(b, group);
    return same;
}

bool bm_tile_same_coding(const bm_tile *a, const bm_tile *b) {
    size_t groups = (size_t)(a->rows * a->groups);
    return a->grid->scheme.group == b->grid->scheme.group && a->grid->tensor_scale == b->grid->tensor_scale &&
           (!a->grid->tensor_scale || a->tensor_scale == b->tensor_scale) && !a->group_of == !b->group_of &&
           same_bits(a->scales, b->scales, groups) && same_origins(a, b, groups) &&
           !memcmp(a->codes, b->codes, (size_t)(a->rows * a->cols));
}
