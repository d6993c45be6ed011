/* The CUDA kernels' own source, run by a simulator of a GPU's threads, against the CPU's code. */
#include "../unit/tiles.h"

#include "cuda/launch.h"
#include "rounding/band_cpu.h"
#include "rounding/comparison.h"
#include "rounding/gptq.h"
#include "rounding/search.h"
#include "simulator/threads.h"

enum { ROWS = 3, TOKENS = 100, COLS = 288 };

static bool apply(void *session, const bm_row_op *op, bm_error *err) {
    return !bm_launch_row_op(session, op) || bm_fail(err, BITMILL_ERROR_IO, "row operation %d deadlocks", op->kind);
}

static bool round_band(void *session, int step, const struct bm_band *band, bm_error *err) {
    return !bm_launch_band_step(session, step, band) || bm_fail(err, BITMILL_ERROR_IO, "band step %d deadlocks", step);
}

static bool round_on_cpu(void *session, int step, const struct bm_band *band, bm_error *err) {
    (void)session, (void)err;
    bm_band_run_on_cpu((bm_band_step)step, band);
    return true;
}

static bool multiply_in_f32(void *session, bm_dtype type, float alpha, bm_view a, bm_view b, float beta, bm_view out,
                            bm_error *err) {
    (void)session, (void)type;
    return bm_multiply_as(BM_F32, NULL, alpha, a, b, beta, out, err);
}

static void row_operations_pass_the_trial_at_start_up(void **state) {
    (void)state;
    bm_error err;
    const bm_kernels kernels = kernels_of(NULL);
    bm_driver driver = *bm_cpu_device(NULL, &BM_PORTABLE).driver;
    driver.multiply = multiply_in_f32;
    driver.apply = apply;
    driver.round = round_on_cpu;
    if (!bm_algebra_load(&err) || !bm_compare_with_cpu(&(bm_device){.driver = &driver}, &kernels, &err))
        fail_msg("%s", err.message);
}

static bm_tile round_on(const bm_device *device, const bm_grid *grid) {
    static float hessian[COLS * COLS];
    bm_error err;
    const bm_kernels kernels = kernels_of(NULL);
    float peak = 0, *inputs = new_values(1, BELL, TOKENS * COLS, &peak),
          *values = new_values(2, BELL, ROWS * COLS, &peak);
    bm_multiply(NULL, 1, bm_view_transpose(bm_view_of(inputs, TOKENS, COLS)), bm_view_of(inputs, TOKENS, COLS), 0,
                bm_view_of(hessian, COLS, COLS));
    bm_tile tile = new_tile(grid, ROWS, COLS);
    bm_tuner *tuner = bm_tuner_new(device, hessian, COLS, grid->scheme.group, bm_tuning_for(grid->scheme, false), &err);
    if (!tuner || !bm_round_tuned(&kernels, tuner, values, NULL, peak, &tile, &err))
        fail_msg("%s: %s", bm_scheme_show(grid->scheme).text, err.message);
    bm_tuner_free(tuner);
    free(inputs);
    free(values);
    return tile;
}

static void band_steps_give_the_bits_of_the_cpu_on_every_grid(void **state) {
    (void)state;
    bm_error err;
    assert_true(bm_algebra_load(&err));
    const bm_device cpu = bm_cpu_device(NULL, &BM_PORTABLE);
    bm_driver driver = *cpu.driver;
    const bm_device simulated = {.driver = &driver, .kernels = cpu.kernels};
    driver.round = round_band;
    for (size_t g = 0; g < BM_COUNT(TEST_GRIDS); g++) {
        const bm_grid grid = test_grid(g);
        if (!bm_search_covers(&grid))
            continue;
        threads_run_backward = g % 2;
        bm_tile wanted = round_on(&cpu, &grid), found = round_on(&simulated, &grid);
        assert_same_tiles(&wanted, &found);
        free(wanted.codes);
        free(found.codes);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(row_operations_pass_the_trial_at_start_up),
        cmocka_unit_test(band_steps_give_the_bits_of_the_cpu_on_every_grid),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
