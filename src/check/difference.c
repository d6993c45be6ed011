#include "check/difference.h"

#include "base/sizes.h"

#include <math.h>
#include <stdlib.h>

enum { BLOCK_ELEMENTS = 64 * 1024, BLOCK_ROWS = 32 };
enum { MOST_SMOOTHING = 8 }; /* as a power of two */

#define ALONG 0.8 /* the cosine between a group's errors and its weights */
#define ALONE 20  /* times the root mean square of the errors in the rest of its row */

/* MLX's nvfp4 has no tensor scale, and rightly rounds a block below this to zero. */
static const float LEAST_NVFP4_BLOCK = 6.0F / 1024;

static int64_t block_rows(int64_t cols) {
    return bm_round_up(bm_ceil_div(BLOCK_ELEMENTS, cols), BLOCK_ROWS);
}

int64_t bm_comparer_bytes(int64_t cols) {
    return 2 * block_rows(cols) * cols * (int64_t)sizeof(float);
}

/* Tuned rounding moves a few rows far, all along them and in no direction that the source has. A wrong scale moves a
 * group along itself, and a wrong offset moves it alone. `excess` is that of its worst error over what rounding gives.
 */
static bool is_out_of_line(const float *values, const float *source, int64_t cols, int64_t start, int64_t group,
                           float excess) {
    double others = 0, own = 0, source_squares = 0, product = 0;
    for (int64_t i = 0; i < cols; i++) {
        const double error = (double)values[i] - source[i];
        const bool inside = i >= start && i < start + group;
        others += inside ? 0 : error * error;
        own += inside ? error * error : 0;
        source_squares += inside ? (double)source[i] * source[i] : 0;
        product += inside ? error * source[i] : 0;
    }
    return fabs(product) > ALONG * sqrt(own * source_squares) ||
           (cols > group && excess > ALONE * sqrt(others / (double)(cols - group)));
}

/* One row, which starts at element `at`. */
static void judge_groups(const float *values, const float *source, int64_t cols, int64_t group, float rms, int64_t at,
                         bm_difference *difference) {
    float most_excess = 0;
    int64_t wildest = 0;
    for (int64_t start = 0; start + group <= cols; start += group) {
        float peak = 0, source_peak = 0, worst = 0;
        for (int64_t i = start; i < start + group; i++) {
            float size = fabsf(values[i]), source_size = fabsf(source[i]), error = fabsf(values[i] - source[i]);
            peak = size > peak ? size : peak;
            source_peak = source_size > source_peak ? source_size : source_peak;
            worst = error > worst ? error : worst;
        }
        if (difference->erased_group < 0 && peak == 0 && source_peak > rms && source_peak > LEAST_NVFP4_BLOCK)
            difference->erased_group = at + start;
        const float excess = worst - (1.5F * source_peak + 2 * rms);
        wildest = excess > most_excess ? start : wildest;
        most_excess = fmaxf(excess, most_excess);
    }
    if (difference->wild_group < 0 && most_excess > 0 &&
        is_out_of_line(values, source, cols, wildest, group, most_excess))
        difference->wild_group = at + wildest;
}

static void judge_copy(const float *values, const float *source, int64_t count, float slack, int64_t at,
                       bm_difference *difference) {
    for (int64_t i = 0; i < count; i++) {
        if (values[i] == source[i])
            continue;
        difference->first_unequal = difference->unequal++ ? difference->first_unequal : at + i;
        difference->beyond_rounding += fabsf(values[i] - source[i]) > (fabsf(source[i]) + slack) / 256 + 0x1p-24F;
    }
}

/* Gives the source's root mean square. */
static float add_sums(float *values, const float *source, int64_t count, float addend, bm_difference *difference) {
    double sum = 0, squares = 0, source_squares = 0, product = 0;
    for (int64_t i = 0; i < count; i++) {
        values[i] += addend;
        double error = (double)values[i] - source[i];
        sum += error;
        squares += error * error;
        source_squares += (double)source[i] * source[i];
        product += (double)values[i] * source[i];
    }
    difference->count += (double)count;
    difference->error_sum += sum;
    difference->error_squares += squares;
    difference->source_squares += source_squares;
    difference->product += product;
    return (float)sqrt(source_squares / (double)count);
}

double bm_relative_error(const bm_difference *difference) {
    return sqrt(difference->error_squares / fmax(difference->source_squares, 1e-30));
}

static void smooth_row(const bm_smoothing *smoothing, int64_t row, const float *values, float *source, int64_t cols) {
    double squares = 0, source_squares = 0;
    for (int64_t i = 0; i < cols; i++) {
        source[i] *= smoothing->columns ? smoothing->columns[i] : 1;
        squares += (double)values[i] * values[i];
        source_squares += (double)source[i] * source[i];
    }
    if (!smoothing->rows)
        return;
    const double power = rint(log2(source_squares / squares) / 2);
    smoothing->rows[row] = fabs(power) <= MOST_SMOOTHING ? (float)exp2(power) : 1;
    for (int64_t i = 0; i < cols; i++)
        source[i] /= smoothing->rows[row];
}

bool bm_compare_matrices(bm_comparer *comparer, const bm_matrix *model, const bm_matrix *source, int64_t group,
                         float addend, const bm_smoothing *smoothing, bm_observer *observer, bm_difference *difference,
                         bm_error *err) {
    *difference = (bm_difference){.first_unequal = -1, .erased_group = -1, .wild_group = -1};
    int64_t step = block_rows(model->cols);
    float slack = model->addend != 0 || source->addend != 0 || model->function ||
                  source->function; /* it was rounded with 1 added, or as a rate */
    for (int i = 0; i < 2; i++)
        if (!bm_buffer_reserve(&comparer->values[i], step * model->cols * (int64_t)sizeof(float), err))
            return false;
    float *values = comparer->values[0].data, *source_values = comparer->values[1].data;
    for (int64_t row = 0; row < model->rows; row += step) {
        int64_t rows = bm_min(step, model->rows - row), count = rows * model->cols;
        if (!bm_read_values(comparer->readers[0], model, row, rows, values, NULL, err) ||
            !bm_read_values(comparer->readers[1], source, row, rows, source_values, NULL, err) ||
            !bm_progress_add(observer, smoothing ? 0 : count, err))
            return false;
        for (int64_t i = 0; smoothing && i < rows; i++)
            smooth_row(smoothing, row + i, values + i * model->cols, source_values + i * model->cols, model->cols);
        float rms = add_sums(values, source_values, count, addend, difference);
        for (int64_t at = 0; group && at < count; at += model->cols)
            judge_groups(values + at, source_values + at, model->cols, group, rms, row * model->cols + at, difference);
        if (!group)
            judge_copy(values, source_values, count, slack, row * model->cols, difference);
    }
    return true;
}

void bm_comparer_free(bm_comparer *comparer) {
    for (int i = 0; i < 2; i++) {
        bm_reader_free(comparer->readers[i]);
        free(comparer->values[i].data);
    }
}
