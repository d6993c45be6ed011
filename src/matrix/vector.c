#include "matrix/vector.h"

#include <math.h>

void bm_softmax(const bm_kernels *kernels, float *x, int64_t count, float sink) {
    float top = fmaxf(kernels->largest(x, count), sink);
    kernels->scale(x, x, 1 / (kernels->exponentiate(x, x, top, count) + bm_exponential(sink - top)), count);
}

void bm_choose_largest(const float *x, int64_t count, int64_t wanted, float *places) {
    for (int64_t i = 0; i < count; i++) {
        int64_t slot = i < wanted ? i : wanted;
        for (; slot > 0 && x[i] > x[(int64_t)places[slot - 1]]; slot--)
            if (slot < wanted)
                places[slot] = places[slot - 1];
        if (slot < wanted)
            places[slot] = (float)i;
    }
}

void bm_softmax_backward(const bm_kernels *kernels, const float *shares, float *gradient, int64_t count) {
    const float mean = kernels->dot(shares, gradient, count);
    for (int64_t i = 0; i < count; i++)
        gradient[i] = shares[i] * (gradient[i] - mean);
}
