/* Orders and factorises a Hessian. Only its diagonal comes to the host. */
#include "rounding/hessian.h"

#include "base/memory.h"
#include "base/sizes.h"
#include "base/sort.h"

#include <stdlib.h>

enum { DAMPING_TRIES = 20, DAMPING_GROWTH = 4, LEAST_NARROW_COLS = 128 };
#define LEAST_RAISED_DAMPING 1e-3f

typedef struct column {
    float group_strength, strength;
    int64_t group, index;
} column;

static int compare_floats(const void *a, const void *b) {
    float x = *(const float *)a, y = *(const float *)b;
    return (x > y) - (x < y);
}

static int compare_columns(const void *a, const void *b) {
    const column *x = a, *y = b;
    if (x->group != y->group) {
        int by_strength = compare_floats(&x->group_strength, &y->group_strength);
        return by_strength ? by_strength : x->group < y->group ? -1 : 1;
    }
    int by_strength = compare_floats(&x->strength, &y->strength);
    return by_strength ? by_strength : (x->index > y->index) - (x->index < y->index);
}

/* `strengths` is the Hessian's diagonal, and `size` that of a group. */
static bool order_columns(const float *strengths, int64_t cols, int64_t size, int32_t *order, bm_error *err) {
    column *columns = bm_allocate(cols, sizeof *columns, err);
    if (!columns)
        return false;
    for (int64_t first = 0; first < cols; first += size) {
        float strongest = 0;
        for (int64_t i = first; i < bm_min(first + size, cols); i++)
            strongest = fmaxf(strongest, strengths[i]);
        for (int64_t i = first; i < bm_min(first + size, cols); i++)
            columns[i] = (column){strongest, strengths[i], first / size, i};
    }
    bm_sort(columns, (size_t)cols, sizeof *columns, compare_columns);
    for (int64_t i = 0; i < cols; i++)
        order[i] = (int32_t)columns[i].index;
    free(columns);
    return true;
}

static void list_blocks(bm_tuner *tuner, const int32_t *order, int64_t size) {
    for (int64_t start = 0; start < tuner->cols;) {
        int64_t group = order[start] / size, width = bm_min(size, tuner->cols - group * size);
        for (int64_t done = 0; done < width; done += BM_SWEEP_COLUMNS)
            tuner->blocks[tuner->block_count++] =
                (bm_column_block){start + done, bm_min(BM_SWEEP_COLUMNS, width - done), group, start, width};
        start += width;
    }
}

float bm_positive_median(float *values, int64_t count) {
    size_t kept = 0;
    for (int64_t i = 0; i < count; i++)
        if (values[i] > 0)
            values[kept++] = values[i];
    bm_sort(values, kept, sizeof *values, compare_floats);
    return kept ? values[kept / 2] : 1;
}

/* The diagonal goes by way of `pivots`, with NaN for any row that is not finite. */
static bool fetch_strengths(const bm_tuner *tuner, bm_view hessian, float *strengths, bm_error *err) {
    const bm_device *device = &tuner->device;
    const bm_view diagonal = bm_view_of(tuner->factors.pivots, tuner->cols, 1);
    if (!bm_device_assign(device, diagonal, bm_view_diagonal(hessian), err) ||
        !bm_device_apply(device, (bm_row_op){BM_ROWS_FLAG, diagonal, .a = hessian}, err) ||
        !bm_device_download(device, strengths, diagonal.data, tuner->cols * (int64_t)sizeof(float), err))
        return false;
    return bm_all_within(-FLT_MAX, FLT_MAX, strengths, (size_t)tuner->cols) ||
           bm_fail(err, BITMILL_ERROR_INPUT,
                   "its inputs on the calibration text are not finite; see whether the source model runs, with "
                   "`bitmill eval`");
}

static bool put_in_order(bm_tuner *tuner, bm_view hessian, int64_t size, float *median, bm_error *err) {
    const int64_t cols = tuner->cols;
    const bm_factors *factors = &tuner->factors;
    float *strengths = bm_allocate(cols, sizeof *strengths, err);
    int32_t *order = strengths ? bm_allocate(cols, sizeof *order, err) : NULL;
    bool ok = order && fetch_strengths(tuner, hessian, strengths, err) &&
              order_columns(strengths, cols, size, order, err) &&
              bm_device_upload(&tuner->device, factors->order, order, cols * (int64_t)sizeof *order, err) &&
              bm_device_apply(&tuner->device,
                              (bm_row_op){BM_ROWS_GATHER, bm_tuner_view(tuner, factors->hessian), hessian,
                                          .places = factors->order, .columns = factors->order},
                              err);
    if (ok) {
        list_blocks(tuner, order, size);
        *median = bm_positive_median(strengths, cols); /* the mean would be that of a few huge channels */
    }
    free(strengths);
    free(order);
    return ok;
}

static bool raise_diagonal(const bm_tuner *tuner, float *square, float amount, bm_error *err) {
    const bm_view diagonal = bm_view_diagonal(bm_tuner_view(tuner, square));
    return bm_device_apply(&tuner->device,
                           (bm_row_op){BM_ROWS_COMBINE, diagonal, diagonal, .alpha = 1, .shift = amount}, err);
}

/* Adds `*damping` medians to the diagonal, raising that until the factorisation succeeds. */
static bool factorise(const bm_tuner *tuner, float median, float *damping, float *factor, bm_error *err) {
    const bm_row_op copy = {BM_ROWS_LOWER, bm_tuner_view(tuner, factor),
                            .a = bm_tuner_view(tuner, tuner->factors.hessian)};
    for (int tries = 0; tries < DAMPING_TRIES; tries++) {
        bool positive = false;
        if (!bm_device_apply(&tuner->device, copy, err) || !raise_diagonal(tuner, factor, *damping * median, err) ||
            !bm_device_cholesky(&tuner->device, copy.out, &positive, err))
            return false;
        if (positive)
            return true;
        *damping = fmaxf(*damping * DAMPING_GROWTH, LEAST_RAISED_DAMPING);
    }
    return bm_fail(err, BITMILL_ERROR_INPUT,
                   "its inputs on the calibration text are too uneven to tune with; use "
                   "--rounding weighted");
}

/* Turns the Cholesky factor L into F = L / diag L and pivots = (diag L)². */
static bool split_off_pivots(const bm_tuner *tuner, bm_error *err) {
    const bm_device *device = &tuner->device;
    const float *pivots = tuner->factors.pivots;
    const bm_view factor = bm_tuner_view(tuner, tuner->factors.feedback), roots = bm_view_of(pivots, tuner->cols, 1);
    const bm_view divisors = bm_view_repeat(pivots, tuner->cols, tuner->cols);
    return bm_device_assign(device, roots, bm_view_diagonal(factor), err) &&
           bm_device_apply(device, (bm_row_op){BM_ROWS_LOWER, factor, factor, .b = divisors}, err) &&
           bm_device_apply(device, (bm_row_op){BM_ROWS_COMBINE, roots, roots, .alpha = 1, .factors = pivots}, err);
}

static bool sum_blocks(const bm_tuner *tuner, bm_error *err) {
    bool ok = true;
    for (const bm_column_block *block = tuner->blocks; ok && block < tuner->blocks + tuner->block_count; block++)
        ok = bm_device_apply(&tuner->device,
                             (bm_row_op){BM_ROWS_SUM,
                                         bm_view_of(tuner->factors.bias_pushes + block->first, 1, block->size),
                                         .a = bm_tuner_corner(tuner, tuner->factors.hessian, block)},
                             err);
    return ok;
}

bool bm_tuner_narrows(const bm_device *device, bool narrow, int64_t cols, int32_t group) {
    return narrow && cols >= LEAST_NARROW_COLS && cols % BM_INT16_LANES == 0 && group % BM_INT16_LANES == 0 &&
           bm_device_is_cpu(device) && bm_int16_is_faster();
}

static bool make_narrow_copies(bm_tuner *tuner, bm_error *err) {
    bm_pool *pool = bm_device_pool(&tuner->device);
    const bm_factors *factors = &tuner->factors;
    return (tuner->narrow_hessian =
                bm_int16_square_new(bm_int16_best(), pool, bm_tuner_view(tuner, factors->hessian), false, err)) &&
           (tuner->narrow_feedback =
                bm_int16_square_new(bm_int16_best(), pool, bm_tuner_view(tuner, factors->feedback), true, err));
}

static bool prepare(bm_tuner *tuner, bm_view hessian, int64_t size, bm_error *err) {
    bm_tuning *tuning = &tuner->tuning;
    float median = 1;
    return put_in_order(tuner, hessian, size, &median, err) &&
           factorise(tuner, median, &tuning->damping, tuner->factors.feedback, err) &&
           (!tuner->canceller || factorise(tuner, median, &tuning->cancel_damping, tuner->canceller, err)) &&
           split_off_pivots(tuner, err) &&
           raise_diagonal(tuner, tuner->factors.hessian, tuning->damping * median, err) && sum_blocks(tuner, err);
}

bm_tuner *bm_tuner_new(const bm_device *device, const float *hessian, int64_t cols, int32_t group, bm_tuning tuning,
                       bm_error *err) {
    bm_tuner *tuner = bm_allocate_zeroed(1, sizeof *tuner, err);
    if (!tuner)
        return NULL;
    *tuner = (bm_tuner){*device, tuning, .cols = cols};
    bm_factors *factors = &tuner->factors;
    if ((tuner->blocks = bm_allocate(cols, sizeof *tuner->blocks, err)) &&
        (factors->order = bm_device_allocate(device, cols, sizeof *factors->order, err)) &&
        (factors->pivots = bm_device_allocate(device, cols, sizeof(float), err)) &&
        (factors->bias_pushes = bm_device_allocate(device, cols, sizeof(float), err)) &&
        (factors->hessian = bm_device_allocate(device, cols * cols, sizeof(float), err)) &&
        (factors->feedback = bm_device_allocate(device, cols * cols, sizeof(float), err)) &&
        (tuning.cancelling == 0 || (tuner->canceller = bm_device_allocate(device, cols * cols, sizeof(float), err))) &&
        prepare(tuner, bm_view_of(hessian, cols, cols), group && group < cols ? group : cols, err) &&
        (!bm_tuner_narrows(device, tuning.narrow, cols, group) || make_narrow_copies(tuner, err)))
        return tuner;
    bm_tuner_free(tuner);
    return NULL;
}

void bm_tuner_free(bm_tuner *tuner) {
    if (!tuner)
        return;
    const bm_factors *factors = &tuner->factors;
    void *const held[] = {factors->order,   factors->pivots,   factors->bias_pushes,
                          factors->hessian, factors->feedback, tuner->canceller};
    for (size_t i = 0; i < BM_COUNT(held); i++)
        bm_device_release(&tuner->device, held[i]);
    free(tuner->narrow_hessian);
    free(tuner->narrow_feedback);
    free(tuner->blocks);
    free(tuner);
}
