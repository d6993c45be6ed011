/* The CUDA back end's calls of its libraries, on simulator/libraries.c, against plain loops. */
#include "../unit/tiles.h"

#include "device/device.h"
#include "rounding/comparison.h"

#include <cuda_runtime_api.h>

extern const bm_driver bitmill_driver;

enum { M = 5, N = 7, K = 3, SIDE = 9, PADDING = 2, FLOATS = SIDE * SIDE };

static bm_device gpu = {.driver = &bitmill_driver};
static bm_error err;

static int open_gpu(void **state) {
    (void)state;
    return !bm_algebra_load(&err) || !bitmill_driver.open(&gpu.session, 1, &gpu.facts, &err);
}

static int close_gpu(void **state) {
    (void)state;
    bitmill_driver.close(gpu.session);
    return simulated_things_held;
}

/* Small whole numbers, so that sums are exact, in rows that are padded with NaN. */
static bm_view matrix_in(float *memory, int rows, int cols, bool transposed) {
    static unsigned seed;
    const bm_view view = {memory, rows, cols, (transposed ? rows : cols) + PADDING, transposed};
    for (int i = 0; i < FLOATS; i++)
        memory[i] = NAN;
    for (int i = 0; i < rows * cols; i++)
        *bm_view_at(view, i / cols, i % cols) = (float)((seed = seed * 1103515245u + 12345u) >> 29) - 3;
    return view;
}

/* With a diagonal of 2, and zeros above it. */
static bm_view triangle_in(float *memory, int side) {
    const bm_view lower = matrix_in(memory, side, side, false);
    for (int r = 0; r < side; r++)
        for (int c = r; c < side; c++)
            *bm_view_at(lower, r, c) = r == c ? 2 : 0;
    return lower;
}

static void multiply_plainly(float alpha, bm_view a, bm_view b, float beta, bm_view out) {
    for (int r = 0; r < out.rows; r++)
        for (int c = 0; c < out.cols; c++) {
            *bm_view_at(out, r, c) *= beta;
            for (int k = 0; k < a.cols; k++)
                *bm_view_at(out, r, c) += alpha * *bm_view_at(a, r, k) * *bm_view_at(b, k, c);
        }
}

static void assert_alike(bm_view found, bm_view wanted, bool lower_only) {
    for (int r = 0; r < wanted.rows; r++)
        for (int c = 0; c < (lower_only ? r + 1 : wanted.cols); c++)
            assert_true(fabsf(*bm_view_at(found, r, c) - *bm_view_at(wanted, r, c)) < 1e-3f);
}

static void spoil_upper_triangle(bm_view square) {
    for (int r = 0; r < square.rows; r++)
        for (int c = r + 1; c < square.cols; c++)
            *bm_view_at(square, r, c) = NAN;
}

static void products_take_every_transposition(void **state) {
    (void)state;
    float memory[4][FLOATS];
    for (int turns = 0; turns < 8; turns++) {
        const bm_view a = matrix_in(memory[0], M, K, turns & 1), b = matrix_in(memory[1], K, N, turns & 2),
                      found = matrix_in(memory[2], M, N, turns & 4);
        bm_view wanted = found;
        wanted.data = memcpy(memory[3], memory[2], sizeof memory[2]);
        multiply_plainly(2, a, b, 3, wanted);
        assert_true(bm_device_multiply(&gpu, BM_F32, 2, a, b, 3, found, &err));
        assert_alike(found, wanted, false);

        /* A sum of no terms. */
        assert_true(
            bm_device_multiply(&gpu, BM_F32, 2, bm_view_of(a.data, M, 0), bm_view_of(b.data, 0, N), 1, found, &err));
        assert_alike(found, wanted, false);
    }
}

static void solving_undoes_a_product_and_reads_one_triangle(void **state) {
    (void)state;
    float memory[3][FLOATS];
    for (int turns = 0; turns < 4; turns++) {
        const bm_view lower = triangle_in(memory[0], M), triangle = turns & 1 ? bm_view_transpose(lower) : lower,
                      wanted = matrix_in(memory[1], M, N, false), found = matrix_in(memory[2], M, N, turns & 2);
        multiply_plainly(1, triangle, wanted, 0, found);
        spoil_upper_triangle(lower);
        assert_true(bm_device_solve(&gpu, triangle, found, &err));
        assert_alike(found, wanted, false);
    }
}

static void factorising_finds_the_lower_factor_or_says_that_there_is_none(void **state) {
    (void)state;
    float memory[2][FLOATS];
    bool positive = false;
    const bm_view wanted = triangle_in(memory[0], M), found = matrix_in(memory[1], M, M, false);
    multiply_plainly(1, wanted, bm_view_transpose(wanted), 0, found);
    spoil_upper_triangle(found);
    assert_true(bm_device_cholesky(&gpu, found, &positive, &err) && positive);
    assert_alike(found, wanted, true);
    *bm_view_at(found, M - 1, M - 1) = -1;
    assert_true(bm_device_cholesky(&gpu, found, &positive, &err) && !positive);
}

static void it_passes_the_trial_at_start_up(void **state) {
    (void)state;
    if (!bm_compare_with_cpu(&gpu, &BM_PORTABLE, &err))
        fail_msg("%s", err.message);
}

static bool work_in_a_session(void) {
    float memory[2][FLOATS];
    bool positive = false;
    bm_device own = {.driver = &bitmill_driver};
    if (!bitmill_driver.open(&own.session, 2, &own.facts, &err))
        return false;
    const bm_view lower = triangle_in(memory[0], M), square = matrix_in(memory[1], M, M, false);
    const bool ok = bm_device_multiply(&own, BM_F32, 1, lower, bm_view_transpose(lower), 0, square, &err) &&
                    bm_device_finish(&own, true, &err) && bm_device_use_queue(&own, 1, &err) &&
                    bm_device_cholesky(&own, square, &positive, &err) && bm_device_solve(&own, lower, square, &err);
    bm_device_close(&own);
    return ok;
}

static void a_call_that_fails_is_reported_and_leaves_nothing_behind(void **state) {
    (void)state;
    const int held = simulated_things_held;
    simulated_calls = 0;
    assert_true(work_in_a_session());
    for (failing_call = simulated_calls; failing_call; failing_call--) {
        simulated_calls = 0;
        err = (bm_error){0};
        assert_false(work_in_a_session());
        assert_int_equal(err.status, BITMILL_ERROR_MEMORY);
        assert_int_equal(simulated_things_held, held);
        assert_int_equal(cudaGetLastError(), cudaSuccess);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(products_take_every_transposition),
        cmocka_unit_test(solving_undoes_a_product_and_reads_one_triangle),
        cmocka_unit_test(factorising_finds_the_lower_factor_or_says_that_there_is_none),
        cmocka_unit_test(it_passes_the_trial_at_start_up),
        cmocka_unit_test(a_call_that_fails_is_reported_and_leaves_nothing_behind),
    };
    return cmocka_run_group_tests(tests, open_gpu, close_gpu);
}
