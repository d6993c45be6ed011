#include "rounding/rules.h"

#include "kernels/numbers.h"
#include "kernels/wide.h"

#define AUTOROUND_LEAST_SCALE (168 * 0x1p-24f) /* 1e-5 in F16 */

static float top_of(const bm_rule_args *r) {
    return bm_scheme_top(r->grid->scheme);
}

static float middle_of(const bm_rule_args *r) {
    return (float)(1 << (r->grid->scheme.bits - 1));
}

static float largest_element(const bm_rule_args *r) {
    return bm_traits_of(r->grid->scheme.kind)->largest;
}

static void round_to(const bm_rule_args *r, float *values, bm_dtype dtype) {
    if (dtype != BM_F32)
        r->kernels->round_to[dtype](values, r->count);
}

static void include_zero(bm_rule_args *r) {
    for (size_t i = 0; i < r->count; i++) {
        r->lows[i] = bm_lesser(r->lows[i], 0);
        r->highs[i] = bm_greater(r->highs[i], 0);
    }
}

/* Each scale becomes the group's largest magnitude over `divisor`. */
static void divide_peaks(bm_rule_args *r, float divisor) {
    for (size_t i = 0; i < r->count; i++)
        r->scales[i] = bm_greater(fabsf(r->lows[i]), fabsf(r->highs[i])) / divisor;
}

static void replace_zero_scales(bm_rule_args *r, float replacement) {
    for (size_t i = 0; i < r->count; i++)
        r->scales[i] = r->scales[i] == 0 ? replacement : r->scales[i];
}

static void mlx_affine(bm_rule_args *r) {
    const float top = top_of(r);
    for (size_t i = 0; i < r->count; i++) {
        float low = r->lows[i], high = r->highs[i];
        float step = bm_greater((high - low) / top, 1e-7f);
        bool from_low = fabsf(low) > fabsf(high);
        float edge = from_low ? low : high, scale = from_low ? step : -step;
        float steps_to_zero = bm_rint(edge / scale), fitted = edge / steps_to_zero;
        r->scales[i] = steps_to_zero != 0 ? fitted : scale;
        r->offsets[i] = steps_to_zero != 0 ? edge : 0;
    }
}

/* MLX's and ModelOpt's: the least power of two that clips nothing. */
static void ceiling_power(bm_rule_args *r) {
    divide_peaks(r, largest_element(r));
    if (r->grid->rule == BM_RULE_MLX)
        round_to(r, r->scales, r->grid->input_type);
    for (size_t i = 0; i < r->count; i++) {
        float power = bm_float_of((bm_bits_of(r->scales[i]) + 0x7FFFFF) & BM_INFINITY_BITS);
        r->scales[i] = r->scales[i] <= 0x1p-127f ? 0x1p-127f : power;
    }
}

static void mlx_nvfp4(bm_rule_args *r) {
    divide_peaks(r, BM_E2M1_MAX);
    round_to(r, r->scales, BM_F8_E4M3);
}

static void autoround_int(bm_rule_args *r) {
    const float inverse_middle = 1 / middle_of(r);
    include_zero(r);
    for (size_t i = 0; i < r->count; i++)
        r->scales[i] = (r->highs[i] < -r->lows[i] ? -r->lows[i] : -r->highs[i]) * inverse_middle;
    round_to(r, r->scales, r->grid->scale_type);
    for (size_t i = 0; i < r->count; i++) {
        float magnitude = bm_greater(fabsf(r->scales[i]), AUTOROUND_LEAST_SCALE);
        r->scales[i] = r->scales[i] < 0 ? -magnitude : magnitude;
    }
}

/* Where a zero point is below what the format can store, raises it and widens the step so that the top still fits. */
static void raise_zero_points(bm_rule_args *r) {
    const float least = (float)r->grid->least_zero_point;
    for (size_t i = 0; least > 0 && i < r->count; i++) {
        if (r->offsets[i] < least) {
            r->offsets[i] = least;
            r->scales[i] =
                bm_greater(bm_round_to(r->highs[i] / (top_of(r) - least), r->grid->scale_type), r->scales[i]);
        }
    }
}

static void autoround_uint(bm_rule_args *r) {
    const float top = top_of(r);
    include_zero(r);
    for (size_t i = 0; i < r->count; i++)
        r->scales[i] = (r->highs[i] - r->lows[i]) / top;
    round_to(r, r->scales, r->grid->scale_type);
    for (size_t i = 0; i < r->count; i++) {
        r->scales[i] = bm_greater(r->scales[i], AUTOROUND_LEAST_SCALE);
        r->offsets[i] = bm_lesser(bm_rint(fabsf(r->lows[i]) / r->scales[i]), top);
    }
    raise_zero_points(r);
}

/* compressed-tensors holds scales in the weights' type, and replaces a zero by that type's epsilon. */
static void compressed_settle_scales(bm_rule_args *r) {
    bm_dtype type = r->grid->scale_type;
    round_to(r, r->scales, type);
    replace_zero_scales(r, type == BM_BF16 ? 0x1p-7f : type == BM_F16 ? 0x1p-10f : 0x1p-23f);
}

static void compressed_int(bm_rule_args *r) {
    divide_peaks(r, top_of(r) / 2);
    compressed_settle_scales(r);
}

static void compressed_uint(bm_rule_args *r) {
    const float top = top_of(r), middle = middle_of(r);
    const bm_dtype type = r->grid->input_type;
    include_zero(r);
    for (size_t i = 0; i < r->count; i++)
        r->scales[i] = r->highs[i] - r->lows[i];
    round_to(r, r->scales, type);
    for (size_t i = 0; i < r->count; i++)
        r->scales[i] /= top;
    round_to(r, r->scales, r->grid->scale_type);
    for (size_t i = 0; i < r->count; i++) {
        float quotient = r->lows[i] / r->scales[i];
        r->offsets[i] = isnan(quotient) ? -middle : quotient;
    }
    round_to(r, r->offsets, type);
    for (size_t i = 0; i < r->count; i++)
        r->offsets[i] = -middle - r->offsets[i];
    round_to(r, r->offsets, type);
    for (size_t i = 0; i < r->count; i++)
        r->offsets[i] = bm_rint(bm_clamp(r->offsets[i], -middle, middle - 1)) + middle;
    compressed_settle_scales(r);
    raise_zero_points(r);
}

static void compressed_fp8(bm_rule_args *r) {
    divide_peaks(r, BM_E4M3_MAX);
    compressed_settle_scales(r);
}

/* The peak's power of two, or the next from 1.75 times it, over the element type's largest power of two.
 * The vendor rounds an F16's bits, which among subnormals gives the least normal number or none. */
static void compressed_power(bm_rule_args *r) {
    const float shrink = 1 / bm_float_of(bm_bits_of(largest_element(r)) & BM_INFINITY_BITS);
    const float least_power = r->grid->input_type == BM_F16 ? 0x1p-14f : 0;
    divide_peaks(r, 1);
    for (size_t i = 0; i < r->count; i++) {
        float power = bm_float_of((bm_bits_of(r->scales[i]) + 0x200000) & BM_INFINITY_BITS);
        r->scales[i] =
            r->scales[i] < 0.75f * least_power ? 1 : bm_greater(bm_greater(power, least_power) * shrink, 0x1p-127f);
    }
}

static void compressed_nvfp4(bm_rule_args *r) {
    const float tensor_scale = r->tensor_scale;
    divide_peaks(r, BM_E2M1_MAX);
    round_to(r, r->scales, r->grid->input_type);
    for (size_t i = 0; i < r->count; i++)
        r->scales[i] *= tensor_scale;
    round_to(r, r->scales, BM_F8_E4M3);
    replace_zero_scales(r, 0.125f);
}

static void modelopt_fp8(bm_rule_args *r) {
    divide_peaks(r, BM_E4M3_MAX);
    round_to(r, r->scales, r->grid->scale_type);
    replace_zero_scales(r, 1);
}

static void modelopt_nvfp4(bm_rule_args *r) {
    divide_peaks(r, BM_E2M1_MAX * r->tensor_scale);
    for (size_t i = 0; i < r->count; i++)
        r->scales[i] = r->scales[i] == 0 ? 1 : bm_greater(r->scales[i], 0x1p-9f);
    round_to(r, r->scales, BM_F8_E4M3);
}

/* llama.cpp's Q4_0 and Q5_0 put the peak on the lowest code, whatever its sign. Q8_0 has no such spare code. */
static void ggml_int(bm_rule_args *r) {
    const float inverse_middle = 1 / middle_of(r);
    if (r->grid->least_code)
        divide_peaks(r, middle_of(r) - 1);
    else
        for (size_t i = 0; i < r->count; i++)
            r->scales[i] = (r->highs[i] < -r->lows[i] ? -r->lows[i] : -r->highs[i]) * inverse_middle;
    round_to(r, r->scales, r->grid->scale_type);
}

static void ggml_affine(bm_rule_args *r) {
    const float top = top_of(r);
    for (size_t i = 0; i < r->count; i++) {
        r->scales[i] = (r->highs[i] - r->lows[i]) / top;
        r->offsets[i] = r->lows[i];
    }
    round_to(r, r->scales, r->grid->scale_type);
    round_to(r, r->offsets, r->grid->scale_type);
    for (size_t i = 0; i < r->count; i++) /* a bias that overflows is reported by way of its scale */
        r->scales[i] = isfinite(r->offsets[i]) ? r->scales[i] : INFINITY;
}

/* The power of two that puts the peak between 4 and 8. */
static void ggml_power(bm_rule_args *r) {
    divide_peaks(r, 4);
    for (size_t i = 0; i < r->count; i++)
        r->scales[i] = bm_greater(bm_float_of(bm_bits_of(r->scales[i]) & BM_INFINITY_BITS), 0x1p-127f);
}

/* The rules that divide most, for the smallest groups, run in the widest vectors at hand. */
#define WIDE_RULE(name)                               \
    BM_WIDEN(name, (bm_rule_args * ruling), (ruling)) \
    static void wide_##name(bm_rule_args *ruling) {   \
        BM_WIDEST(ruling->kernels, name)(ruling);     \
    }

WIDE_RULE(mlx_affine)
WIDE_RULE(autoround_uint)
WIDE_RULE(compressed_nvfp4)
WIDE_RULE(modelopt_nvfp4)

typedef void rule(bm_rule_args *ruling);

void bm_apply_rule(bm_rule_args *ruling) {
    static rule *const OF_NVFP4[] = {[BM_NO_TENSOR_SCALE] = mlx_nvfp4,
                                     [BM_TENSOR_SCALE_MULTIPLIES] = wide_modelopt_nvfp4,
                                     [BM_TENSOR_SCALE_DIVIDES] = wide_compressed_nvfp4};
    static rule *const OF_KIND[BM_KIND_COUNT][2] = {
        /* the usual rule, and compressed-tensors' */
        [BM_INT] = {autoround_int, compressed_int},       [BM_UINT] = {wide_autoround_uint, compressed_uint},
        [BM_AFFINE] = {wide_mlx_affine, wide_mlx_affine}, [BM_FP8] = {modelopt_fp8, compressed_fp8},
        [BM_MXFP4] = {ceiling_power, compressed_power},   [BM_MXFP8] = {ceiling_power, compressed_power},
    };
    static rule *const OF_GGML[BM_KIND_COUNT] = {
        [BM_INT] = ggml_int, [BM_AFFINE] = ggml_affine, [BM_MXFP4] = ggml_power};
    const bm_grid *grid = ruling->grid;
    if (grid->scheme.kind == BM_NVFP4)
        OF_NVFP4[grid->tensor_scale](ruling);
    else if (grid->rule == BM_RULE_GGML)
        OF_GGML[grid->scheme.kind](ruling);
    else if (grid->scheme.kind == BM_FP8 && grid->scale_type == BM_F8_E8M0)
        ceiling_power(ruling);
    else
        OF_KIND[grid->scheme.kind][grid->rule == BM_RULE_COMPRESSED_TENSORS](ruling);
}

bm_coding bm_rule_coding(const bm_tile *tile, bm_strip strip, float *steps) {
    const bm_grid *grid = tile->grid;
    bm_coding coding = bm_tile_coding_to_encode(tile, strip, steps);
    bool compressed = grid->rule == BM_RULE_COMPRESSED_TENSORS;
    if (compressed && grid->scale_type != BM_F8_E4M3 && !grid->scheme.f32_scales)
        coding.working_type = grid->input_type;
    coding.zero_point_first = compressed && bm_scheme_has_zero_points(grid->scheme);
    if (grid->rule == BM_RULE_MLX && grid->scale_type == BM_F8_E8M0 && grid->input_type == BM_F16) {
        for (size_t g = 0; g < strip.groups; g++) /* where the scale vanished in F16, only signs are kept */
            steps[g] = coding.scales[g] < 0x1p-24f ? 1 : coding.scales[g];
        coding.scales = steps;
    }
    return coding;
}

static bool round_to_finite(const bm_kernels *kernels, float *values, int64_t count, bm_dtype dtype) {
    return isfinite(kernels->round_to[dtype](values, (size_t)count));
}

bool bm_round_inputs(const bm_kernels *kernels, float *values, bm_dtype exact_in, const bm_tile *tile) {
    bm_dtype type = tile->grid->input_type;
    return type == exact_in || type == BM_F32 || round_to_finite(kernels, values, tile->rows * tile->cols, type);
}

bool bm_round_affine(const bm_kernels *kernels, bm_tile *tile) {
    return round_to_finite(kernels, tile->scales, tile->rows * tile->groups, tile->grid->scale_type) &&
           round_to_finite(kernels, tile->offsets, tile->rows * tile->groups, tile->grid->scale_type);
}
