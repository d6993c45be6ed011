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

static double squared_error(bm_scheme scheme) {
    if (!bm_scheme_is_integer(scheme))
        return FLOAT_ERROR[scheme.kind];
    double group = scheme.group ? scheme.group : USUAL_ROW;
    double step = SPAN[scheme.kind] * pow(group / USUAL_GROUP, RANGE_EXPONENT) / ((1 << scheme.bits) - 1);
    return step * step / 12;
}

double bm_scheme_noise(bm_scheme scheme) {
    double error = squared_error(scheme) * (scheme.activations == BM_ACTIVATIONS_FLOAT ? 1 : 2);
    return pow(error / squared_error(bm_scheme_integer(BM_AFFINE, 4, USUAL_GROUP)), DAMAGE_EXPONENT);
}
