#include "check/difference.h"

#include "base/sizes.h"

#include <math.h>
#include <stdlib.h>

enum { BLOCK_ELEMENTS = 64 * 1024, BLOCK_ROWS = 32 };

/* MLX's nvfp4 has no tensor scale, and rightly rounds a block below this to zero. */
static const float LEAST_NVFP4_BLOCK = 6.0F / 1024;

static int64_t block_rows(int64_t cols) {
    return bm_round_up(bm_ceil_div(BLOCK_ELEMENTS, cols), BLOCK_ROWS);
}

int64_t bm_comparer_bytes(int64_t cols) {
    return 2 * block_rows(cols) * cols * (int64_t)sizeof(float);
}

static void judge_groups(const float *values, const float *source, int64_t count, int64_t group, float rms, int64_t at,
                         bm_difference *difference) {
    for (int64_t start = 0; start + group <= count; start += group) {
        float peak = 0, source_peak = 0, worst = 0;
        for (int64_t i = start; i < start + group; i++) {
            float size = fabsf(values[i]), source_size = fabsf(source[i]), error = fabsf(values[i] - source[i]);
            peak = size > peak ? size : peak;
            source_peak = source_size > source_peak ? source_size : source_peak;
            worst = error > worst ? error : worst;
        }
        if (difference->erased_group < 0 && peak == 0 && source_peak > rms && source_peak > LEAST_NVFP4_BLOCK)
            difference->erased_group = at + start;
        if (difference->wild_group < 0 && worst > 1.5F * source_peak + 2 * rms)
            difference->wild_group = at + start;
    }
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

bool bm_compare_matrices(bm_comparer *comparer, const bm_matrix *model, const bm_matrix *source, int64_t group,
                         float addend, bm_observer *observer, bm_difference *difference, bm_error *err) {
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
            !bm_progress_add(observer, count, err))
            return false;
        float rms = add_sums(values, source_values, count, addend, difference);
        if (group)
            judge_groups(values, source_values, count, group, rms, row * model->cols, difference);
        else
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
