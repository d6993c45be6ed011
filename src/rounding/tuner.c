/* Orders and factorises a Hessian. */
#include "rounding/tuner.h"

#include "base/memory.h"
#include "base/sizes.h"
#include "base/sort.h"

#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

enum { DAMPING_TRIES = 20, DAMPING_GROWTH = 4, CHORE_ROWS = 32 };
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

static bool order_columns(bm_tuner *tuner, const float *hessian, int64_t size, bm_error *err) {
    const int64_t cols = tuner->cols;
    column *columns = bm_allocate(cols, sizeof *columns, err);
    if (!columns)
        return false;
    for (int64_t first = 0; first < cols; first += size) {
        float strongest = 0;
        for (int64_t i = first; i < bm_min(first + size, cols); i++)
            strongest = fmaxf(strongest, hessian[i * cols + i]);
        for (int64_t i = first; i < bm_min(first + size, cols); i++)
            columns[i] = (column){strongest, hessian[i * cols + i], first / size, i};
    }
    bm_sort(columns, (size_t)cols, sizeof *columns, compare_columns);
    for (int64_t i = 0; i < cols; i++)
        tuner->order[i] = columns[i].index;
    free(columns);
    return true;
}

static void list_blocks(bm_tuner *tuner, int64_t size) {
    for (int64_t start = 0; start < tuner->cols;) {
        int64_t group = tuner->order[start] / size, width = bm_min(size, tuner->cols - group * size);
        for (int64_t done = 0; done < width; done += BM_SWEEP_COLUMNS)
            tuner->blocks[tuner->block_count++] =
                (bm_block){start + done, bm_min(BM_SWEEP_COLUMNS, width - done), group, start, width};
        start += width;
    }
}

/* A step that goes over a square matrix row by row. */
typedef struct square_work {
    const bm_tuner *tuner;
    const float *from;
    float *to;
    atomic_bool not_finite;
} square_work;

static void copy_lower(void *context, int64_t first, int64_t end) {
    square_work *work = context;
    const int64_t cols = work->tuner->cols;
    bool finite = true;
    for (int64_t row = first; row < end; row++) {
        for (int64_t at = row * cols; at <= row * cols + row; at++) {
            work->to[at] = work->from[at];
            finite &= isfinite(work->from[at]) != 0;
        }
        memset(work->to + row * cols + row + 1, 0, (size_t)(cols - row - 1) * sizeof(float));
    }
    if (!finite)
        atomic_store(&work->not_finite, true);
}

static void gather_in_order(void *context, int64_t first, int64_t end) {
    const square_work *work = context;
    const int64_t cols = work->tuner->cols, *order = work->tuner->order;
    for (int64_t row = first; row < end; row++)
        for (int64_t col = 0; col < cols; col++)
            work->to[row * cols + col] = work->from[order[row] * cols + order[col]];
}

static void divide_by_pivots(void *context, int64_t first, int64_t end) {
    const square_work *work = context;
    const int64_t cols = work->tuner->cols;
    for (int64_t row = first; row < end; row++)
        for (int64_t col = 0; col <= row; col++)
            work->to[row * cols + col] = work->from[row * cols + col] / work->tuner->pivots[col];
}

/* False if the chore met a number that is not finite. */
static bool over_rows(bm_pool *pool, const bm_tuner *tuner, bm_chore *chore, const float *from, float *to) {
    square_work work = {.tuner = tuner, .from = from, .to = to};
    bm_pool_share(pool, tuner->cols, CHORE_ROWS, chore, &work);
    return !atomic_load(&work.not_finite);
}

/* Of the inputs that were ever seen; the mean would be that of a few huge channels. */
static float median_strength(const bm_tuner *tuner, float *room) {
    size_t count = 0;
    for (int64_t i = 0; i < tuner->cols; i++)
        if (tuner->hessian[i * tuner->cols + i] > 0)
            room[count++] = tuner->hessian[i * tuner->cols + i];
    bm_sort(room, count, sizeof *room, compare_floats);
    return count ? room[count / 2] : 1;
}

/* Adds `*damping` medians to the diagonal, raising that until the factorisation succeeds. */
static bool factorise(bm_pool *pool, const bm_tuner *tuner, float median, float *damping, float *factor,
                      bm_error *err) {
    const int64_t cols = tuner->cols;
    for (int tries = 0; tries < DAMPING_TRIES; tries++) {
        over_rows(pool, tuner, copy_lower, tuner->hessian, factor);
        for (int64_t i = 0; i < cols; i++)
            factor[i * cols + i] += *damping * median;
        if (bm_cholesky(pool, bm_view_of(factor, cols, cols)))
            return true;
        *damping = fmaxf(*damping * DAMPING_GROWTH, LEAST_RAISED_DAMPING);
    }
    return bm_fail(err, BITMILL_ERROR_INPUT,
                   "its inputs on the calibration text are too uneven to tune with; use "
                   "--rounding weighted");
}

static void split_off_pivots(bm_pool *pool, bm_tuner *tuner) {
    const int64_t cols = tuner->cols;
    for (int64_t i = 0; i < cols; i++)
        tuner->pivots[i] = tuner->feedback[i * cols + i];
    over_rows(pool, tuner, divide_by_pivots, tuner->feedback, tuner->feedback);
    for (int64_t i = 0; i < cols; i++)
        tuner->pivots[i] *= tuner->pivots[i];
}

/* The Hessian goes by way of `feedback`, made whole there so that each row is gathered from one row. */
static bool prepare(bm_pool *pool, bm_tuner *tuner, const float *hessian, int64_t size, bm_error *err) {
    if (!over_rows(pool, tuner, copy_lower, hessian, tuner->feedback))
        return bm_fail(err, BITMILL_ERROR_INPUT,
                       "its inputs on the calibration text are not finite; see whether the source model runs, with "
                       "`bitmill eval`");
    if (!order_columns(tuner, hessian, size, err))
        return false;
    list_blocks(tuner, size);
    bm_mirror_lower(pool, bm_view_of(tuner->feedback, tuner->cols, tuner->cols));
    over_rows(pool, tuner, gather_in_order, tuner->feedback, tuner->hessian);
    const float median = median_strength(tuner, tuner->pivots);
    bm_tuning *tuning = &tuner->tuning;
    if (!factorise(pool, tuner, median, &tuning->damping, tuner->feedback, err) ||
        (tuner->canceller && !factorise(pool, tuner, median, &tuning->cancel_damping, tuner->canceller, err)))
        return false;
    split_off_pivots(pool, tuner);
    for (int64_t i = 0; i < tuner->cols; i++)
        tuner->hessian[i * tuner->cols + i] += tuning->damping * median;
    return true;
}

bm_tuner *bm_tuner_new(bm_pool *pool, const float *hessian, int64_t cols, int32_t group, bm_tuning tuning,
                       bm_error *err) {
    bm_tuner *tuner = bm_allocate_zeroed(1, sizeof *tuner, err);
    if (!tuner)
        return NULL;
    tuner->tuning = tuning;
    tuner->cols = cols;
    if ((tuner->blocks = bm_allocate(cols, sizeof *tuner->blocks, err)) &&
        (tuner->order = bm_allocate(cols, sizeof *tuner->order, err)) &&
        (tuner->pivots = bm_allocate(cols, sizeof(float), err)) &&
        (tuner->hessian = bm_allocate(cols * cols, sizeof(float), err)) &&
        (tuner->feedback = bm_allocate(cols * cols, sizeof(float), err)) &&
        (tuning.cancelling == 0 || (tuner->canceller = bm_allocate(cols * cols, sizeof(float), err))) &&
        prepare(pool, tuner, hessian, group && group < cols ? group : cols, err))
        return tuner;
    bm_tuner_free(tuner);
    return NULL;
}

void bm_tuner_free(bm_tuner *tuner) {
    if (!tuner)
        return;
    free(tuner->blocks);
    free(tuner->order);
    free(tuner->pivots);
    free(tuner->hessian);
    free(tuner->feedback);
    free(tuner->canceller);
    free(tuner);
}
