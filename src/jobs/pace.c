#include "jobs/pace.h"

#include "base/memory.h"
#include "base/sizes.h"
#include "base/system.h"
#include "engine/random.h"
#include "matrix/int8.h"
#include "measure/disturbed.h"
#include "rounding/gptq.h"

#include <math.h>
#include <stdlib.h>

enum { SIDE = 512, PACKED_ROWS = 32, TRIES = 2 };

#define FLOATS_A_SECOND 3e9 /* from memory to one core */

typedef struct {
    const bm_machine *machine;
    const bm_grid *grid;
    int64_t threads; /* that multiply at once, since they slow each other */
    float *in, *out; /* [threads * SIDE][SIDE] each. The first square of `in` is random, in (-1, 1) */
    double least;    /* seconds of the quickest try */
} timing;

static int64_t timed_threads(const bm_pool *pool) {
    return bm_min(bm_pool_size(pool), 7);
}

int64_t bm_timing_bytes(const bm_machine *machine, bm_dtype products) {
    enum { ONEDNN_MIB = 16 };
    return (1 + timed_threads(machine->pool) + (products == BM_BF16 ? ONEDNN_MIB : 0)) * BM_MIB;
}

static void finish_try(timing *t, double started) {
    t->least = fmin(t->least, bm_seconds() - started);
}

/* ---- Each takes its tries, and gives the amount that one thread does in one. ---- */

static double time_products(timing *t, bm_dtype operands) {
    bm_error ignored;
    for (int i = 0; i < TRIES; i++) {
        const double started = bm_seconds();
        if (bm_multiply_as(operands, t->machine->pool, 1, bm_view_of(t->in, t->threads * SIDE, SIDE),
                           bm_view_transpose(bm_view_of(t->in, SIDE, SIDE)), 0,
                           bm_view_of(t->out, t->threads * SIDE, SIDE), &ignored))
            finish_try(t, started);
    }
    return 2.0 * SIDE * SIDE * SIDE;
}

/* The product, the packed matrix and the scratch all lie in `out`. */
static double time_packed(timing *t, bm_dtype operands) {
    (void)operands;
    float *packed = t->out + PACKED_ROWS * SIDE, *scratch = packed + bm_int8_matrix_floats(SIDE, SIDE);
    bm_int8_pack(NULL, bm_view_of(t->in, SIDE, SIDE), packed);
    for (int i = 0; i < 4 * TRIES; i++) {
        const double started = bm_seconds();
        bm_int8_multiply(bm_int8_best(), NULL, 1, bm_view_of(t->in, PACKED_ROWS, SIDE), packed, false,
                         bm_view_of(t->out, PACKED_ROWS, SIDE), scratch);
        finish_try(t, started);
    }
    return 2.0 * PACKED_ROWS * SIDE * SIDE;
}

static double time_vector(timing *t, bm_dtype operands) {
    (void)operands;
    for (int i = 0; i < 4 * TRIES; i++) {
        const double started = bm_seconds();
        t->machine->kernels->exponentiate(t->out, t->in, 1, SIDE * SIDE / 4);
        finish_try(t, started);
    }
    return SIDE * SIDE / 4.0;
}

/* Inputs that are correlated give the descent something to do. The tile takes the Hessian's place in `out`. */
static double time_rounding(timing *t, bm_dtype operands) {
    (void)operands;
    const bm_device device = bm_cpu_device(t->machine->pool, t->machine->kernels);
    const bm_view hessian = bm_view_of(t->out, BM_TIMED_COLS, BM_TIMED_COLS);
    const bm_scheme scheme = t->grid->scheme;
    bm_error ignored;
    bm_gram(NULL, 1, bm_view_of(t->in, BM_TIMED_COLS, BM_TIMED_COLS), 0, hessian);
    bm_mirror_lower(NULL, hessian);
    bm_tuner *tuner =
        bm_tuner_new(&device, hessian.data, BM_TIMED_COLS, scheme.group, bm_tuning_for(scheme, false), &ignored);
    for (int i = 0; tuner && i < TRIES; i++) {
        bm_tile tile = bm_tile_at(t->out, t->grid, BM_TUNER_ROWS, BM_TIMED_COLS);
        const double started = bm_seconds();
        if (bm_round_tuned(t->machine->kernels, tuner, t->in + SIDE * SIDE / 2, NULL, 1, &tile, &ignored))
            finish_try(t, started);
    }
    bm_tuner_free(tuner);
    return BM_TUNER_ROWS * BM_TIMED_COLS;
}

static const struct {
    double (*time)(timing *t, bm_dtype operands);
    bm_dtype operands;
} KINDS[BM_WORK_MEMORY] = {
    [BM_WORK_F32] = {time_products, BM_F32},  [BM_WORK_BF16] = {time_products, BM_BF16},
    [BM_WORK_I16] = {time_products, BM_I16},  [BM_WORK_I8] = {time_packed, BM_I8},
    [BM_WORK_VECTOR] = {time_vector, BM_F32}, [BM_WORK_ROUNDING] = {time_rounding, BM_F32},
};

bm_work_kind bm_work_of_products(bm_dtype operands) {
    bm_work_kind kind = BM_WORK_F32;
    while (KINDS[kind].operands != operands)
        kind++;
    return kind;
}

/* On one thread. Other programs disturb a try, so long work is worth more of them. */
static double seconds_of(timing *t, bm_work_kind kind, double amount) {
    enum { LONG_SECONDS = 2, MOST_ROUNDS = 5 };
    double seconds = INFINITY;
    t->least = 1;
    for (int round = 0; round < MOST_ROUNDS && seconds > LONG_SECONDS; round++) {
        const double timed = KINDS[kind].time(t, KINDS[kind].operands);
        seconds = amount / timed * t->least;
    }
    return seconds;
}

/* A timing fails only for want of memory, and then so does the job. */
double bm_work_seconds(const bm_work *work, const bm_machine *machine, double serial) {
    const bm_grid usual = bm_trial_grid(4);
    timing t = {machine, work->grid ? work->grid : &usual, .threads = timed_threads(machine->pool)};
    bm_error ignored;
    if (!(t.in = bm_allocate_zeroed(2 * t.threads * SIDE * SIDE, sizeof *t.in, &ignored)))
        return 0;
    t.out = t.in + t.threads * SIDE * SIDE;
    uint64_t seed = 1;
    for (int i = 0; i < SIDE * SIDE; i++)
        t.in[i] = (float)(bm_random(&seed) - bm_random(&seed));
    double seconds = work->amounts[BM_WORK_MEMORY] / FLOATS_A_SECOND;
    for (int kind = 0; kind < (int)BM_COUNT(KINDS); kind++)
        seconds += work->amounts[kind] > 0 ? seconds_of(&t, (bm_work_kind)kind, work->amounts[kind]) : 0;
    free(t.in);
    return seconds * (serial + (1 - serial) / bm_pool_size(machine->pool));
}
