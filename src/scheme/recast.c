#include "scheme/recast.h"

#include "base/sizes.h"
#include "kernels/numbers.h"

#include <math.h>

#define LEAST_SCALE 0x1p-9F
#define MOST_SCALE 0x1p8F
#define LEAST_FACTOR 0x1p-100 /* so that its reciprocal, and every step under it, is a normal F32 */

double bm_recast_factor(float peak) {
    return peak > 0 ? fmax(exp2(ceil(log2((double)peak / BM_E2M1_MAX))) / MOST_SCALE, LEAST_FACTOR) : 0;
}

void bm_tile_recast(const bm_tile *from, double factor, bm_tile *to) {
    const int64_t size = bm_grid_group_size(to->grid, to->cols), coarse = bm_grid_group_size(from->grid, to->cols);
    factor = factor > 0 ? factor : 1;
    to->tensor_scale = (float)(to->grid->tensor_scale == BM_TENSOR_SCALE_DIVIDES ? 1 / factor : factor);
    memcpy(to->codes, from->codes, (size_t)(to->rows * to->cols));
    for (int64_t row = 0; row < to->rows; row++) {
        for (int64_t group = 0; group < to->groups; group++) {
            const double wanted = from->scales[row * from->groups + group * size / coarse] / factor;
            const float scale = bm_round_to((float)fmin(fmax(wanted, LEAST_SCALE), MOST_SCALE), BM_F8_E4M3);
            uint8_t *codes = to->codes + row * to->cols + group * size;
            to->scales[row * to->groups + group] = scale;
            for (int64_t i = 0; scale != wanted && i < bm_min(size, to->cols - group * size); i++)
                codes[i] = bm_to_e2m1((float)(bm_from_e2m1(codes[i]) * wanted / scale));
        }
    }
}
