#include "scheme/noise.h"

#include <math.h>

enum { USUAL_GROUP = 64, USUAL_ROW = 4096 };

/* A group's range grows slowly with its size, and KL a little faster than the squared error. */
#define RANGE_EXPONENT 0.15
#define DAMAGE_EXPONENT 1.15

/* Integers: the span of the grid in standard deviations, in groups of 64. Others: the relative squared error. */
static const double SPAN[BM_KIND_COUNT] = {[BM_INT] = 5.2, [BM_UINT] = 5.0, [BM_AFFINE] = 4.9};
static const double FLOAT_ERROR[BM_KIND_COUNT] = {
    [BM_FP8] = 0.0007, [BM_NVFP4] = 0.009, [BM_MXFP4] = 0.014, [BM_MXFP8] = 0.00073, [BM_NONLINEAR] = 0.0076};

/* The same after a search, which clips the ends. So the span holds one step for each level, not one fewer. */
static const double SEARCHED_SPAN[BM_KIND_COUNT] = {[BM_INT] = 5.05, [BM_UINT] = 4.8, [BM_AFFINE] = 4.55};
static const double SEARCHED_FLOAT_ERROR[BM_KIND_COUNT] = {
    [BM_FP8] = 0.0014, [BM_NVFP4] = 0.0063, [BM_MXFP4] = 0.0125, [BM_MXFP8] = 0.0014, [BM_NONLINEAR] = 0.0059};

#define SEARCHED_EXPONENT 1.05
#define COARSE_SCALES 1.2 /* what scales of 4 bits multiply the error by */

static double error_of_steps(bm_scheme scheme, double span, int steps) {
    double group = scheme.group ? scheme.group : USUAL_ROW;
    double step = span * pow(group / USUAL_GROUP, RANGE_EXPONENT) / steps;
    return step * step / 12;
}

static double plain_error(bm_scheme scheme) {
    return bm_scheme_is_integer(scheme) ? error_of_steps(scheme, SPAN[scheme.kind], (1 << scheme.bits) - 1)
                                        : FLOAT_ERROR[scheme.kind];
}

/* FP8 is rounded plainly among tuned matrices, so its error counts double. */
double bm_scheme_searched_error(bm_scheme scheme) {
    if (!bm_scheme_is_integer(scheme))
        return SEARCHED_FLOAT_ERROR[scheme.kind];
    return error_of_steps(scheme, SEARCHED_SPAN[scheme.kind], 1 << scheme.bits) *
           (scheme.super_group && scheme.scale_bits <= 4 ? COARSE_SCALES : 1);
}

/* GGUF's types are nearly all searched, whatever the rounding. */
double bm_scheme_noise(bm_scheme scheme, bool tuned) {
    double (*error_of)(bm_scheme) = tuned || scheme.in_blocks ? bm_scheme_searched_error : plain_error;
    double error = error_of(scheme) * (scheme.activations == BM_ACTIVATIONS_FLOAT ? 1 : 2);
    return pow(error / error_of(bm_scheme_integer(BM_AFFINE, 4, USUAL_GROUP)),
               tuned ? SEARCHED_EXPONENT : DAMAGE_EXPONENT);
}
