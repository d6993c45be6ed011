#include "mill/erasure.h"

#include "base/sizes.h"
#include "kernels/kernels.h"

#include <math.h>

/* A row with a weight of this size is never a dead one, whatever else its matrix holds. */
#define ORDINARY_WEIGHT 0x1p-8F

/* A smaller row is dead if its matrix holds a weight this many times its largest. */
#define DEAD_ROW_RATIO 16

/* The relative error at which a row counts as lost. Integers of few bits come near one half in their ordinary work. So
 * does the odd faint expert of a trained model under MLX's NVFP4, and the model is little the worse for it. */
static double lost_error(bm_scheme scheme, bool routed) {
    return routed || (bm_scheme_is_integer(scheme) && scheme.bits < 8) ? 0.95 : 0.45;
}

/* The sample's rows are the middles of equal bands. Gives -1 past the last. */
static int64_t sample_row(int64_t height, int64_t index) {
    int64_t bands = bm_min(height, BM_SAMPLE_ROWS);
    return index < bands ? (2 * index + 1) * height / (2 * bands) : -1;
}

static int64_t column_step(const bm_tile *tile) {
    return bm_ceil_div(tile->cols, BM_SAMPLE_COLS);
}

bool bm_sample_meets(int64_t height, int64_t first, int64_t count) {
    for (int64_t index = 0, row; (row = sample_row(height, index)) >= 0; index++)
        if (row >= first && row < first + count)
            return true;
    return false;
}

static float weight_at(bm_weights weights, int64_t index) {
    float value = 0;
    BM_PORTABLE.widen[weights.type]((const char *)weights.data + index * bm_dtype_bytes(weights.type), &value, 1);
    return value;
}

void bm_sample_take(bm_sample *sample, bm_weights weights, int64_t height, int64_t first, const bm_tile *tile) {
    const int64_t step = column_step(tile);
    sample->count = 0;
    for (int64_t index = 0, row; (row = sample_row(height, index)) >= 0 && row < first + tile->rows; index++) {
        if (row < first)
            continue;
        for (int64_t i = 0; i * step < tile->cols; i++)
            sample->values[sample->count][i] = weight_at(weights, (row - first) * tile->cols + i * step);
        sample->rows[sample->count++] = row - first;
    }
}

void bm_sample_compare(const bm_sample *sample, const bm_kernels *kernels, const bm_tile *tile, float *scratch,
                       bm_erasure *seen) {
    const int64_t step = column_step(tile);
    for (int index = 0; index < sample->count; index++) {
        bm_tile row = bm_tile_rows(tile, sample->rows[index], 1);
        bm_tile_decode(kernels, &row, scratch);
        double squares = 0, error_squares = 0;
        float peak = 0;
        for (int64_t i = 0; i * step < tile->cols; i++) {
            float value = sample->values[index][i];
            double error = (double)scratch[i * step] - value;
            squares += (double)value * value;
            error_squares += error * error;
            peak = fabsf(value) > peak ? fabsf(value) : peak;
        }
        seen->sampled++;
        if (peak == 0 || sqrt(error_squares / squares) < lost_error(tile->grid->scheme, sample->routed))
            continue;
        if (peak >= ORDINARY_WEIGHT) {
            seen->lost++;
        } else {
            seen->faint++;
            seen->faint_peaks += peak;
        }
    }
}

void bm_erasure_add(bm_erasure *sum, const bm_erasure *part) {
    *sum = (bm_erasure){.rows = sum->rows + part->rows,
                        .peak = fmaxf(sum->peak, part->peak),
                        .faint_peaks = sum->faint_peaks + part->faint_peaks,
                        .sampled = (int16_t)(sum->sampled + part->sampled),
                        .lost = (int16_t)(sum->lost + part->lost),
                        .faint = (int16_t)(sum->faint + part->faint)};
}

bool bm_is_erased(const bm_erasure *seen) {
    bool faint_are_dead =
        seen->peak >= ORDINARY_WEIGHT && DEAD_ROW_RATIO * seen->faint_peaks < seen->peak * (float)seen->faint;
    int lost = seen->lost + (faint_are_dead ? 0 : seen->faint);
    return lost && 2 * lost >= seen->sampled;
}
