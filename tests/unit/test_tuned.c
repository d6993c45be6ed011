#include "tiles.h"

#include "base/sizes.h"
#include "kernels/kernels.h"
#include "matrix/algebra.h"
#include "matrix/int16.h"
#include "rounding/gptq.h"
#include "rounding/search.h"
#include "rounding/two_sided.h"

enum { ROWS = 2 * BM_TUNER_ROWS + 5, COLS = 288, TOKENS = 600, THEMES = 24, WEIGHTS = ROWS * COLS };

/* A matrix, and inputs that are correlated and of uneven strength. */
static struct {
    bm_kernels kernels;
    bm_device cpu;
    float *values, peak;
    float inputs[TOKENS * COLS], hessian[COLS * COLS], strengths[COLS];
} problem;

static int set_up(void **state) {
    (void)state;
    static float themes[THEMES * COLS], mixes[TOKENS * THEMES];
    bm_error err;
    dice d = {1};
    assert_true(bm_algebra_load(&err));
    problem.kernels = kernels_of(NULL);
    problem.cpu = bm_cpu_device(NULL, &BM_PORTABLE);
    problem.values = new_values(2, BELL, WEIGHTS, &problem.peak);
    roll_values(&d, BELL, themes, BM_COUNT(themes));
    roll_values(&d, BELL, mixes, BM_COUNT(mixes));
    roll_values(&d, BELL, problem.inputs, BM_COUNT(problem.inputs));
    const bm_view inputs = bm_view_of(problem.inputs, TOKENS, COLS);
    bm_multiply(NULL, 1000, bm_view_of(mixes, TOKENS, THEMES), bm_view_of(themes, THEMES, COLS), 50, inputs);
    for (size_t i = 0; i < BM_COUNT(problem.inputs); i++)
        problem.inputs[i] *= i % COLS % 37 == 5 ? 6.0f : 1;
    bm_gram(NULL, 1.0f / TOKENS, inputs, 0, bm_view_of(problem.hessian, COLS, COLS));
    bm_mirror_lower(NULL, bm_view_of(problem.hessian, COLS, COLS));
    for (int i = 0; i < COLS; i++)
        problem.strengths[i] = problem.hessian[i * COLS + i];
    return 0;
}

static int tear_down(void **state) {
    (void)state;
    free(problem.values);
    return 0;
}

/* The squared distance of the tile's outputs from those of `wanted`. */
static double output_error(const bm_tile *tile, const float *wanted) {
    static float difference[WEIGHTS], outputs[TOKENS * ROWS];
    bm_tile_decode(&problem.kernels, tile, difference);
    for (int i = 0; i < WEIGHTS; i++)
        difference[i] -= wanted[i];
    bm_multiply(NULL, 1, bm_view_of(problem.inputs, TOKENS, COLS),
                bm_view_transpose(bm_view_of(difference, ROWS, COLS)), 0, bm_view_of(outputs, TOKENS, ROWS));
    double sum = 0;
    for (size_t i = 0; i < BM_COUNT(outputs); i++)
        sum += (double)outputs[i] * outputs[i];
    return sum;
}

static bm_tile tuned(const bm_grid *grid, const float *hessian, const float *drift, bm_tuning tuning) {
    bm_error err;
    bm_tile tile = new_tile(grid, ROWS, COLS);
    bm_tuner *tuner = bm_tuner_new(&problem.cpu, hessian, COLS, grid->scheme.group, tuning, &err);
    assert_non_null(tuner);
    assert_true(bm_round_tuned(&problem.kernels, tuner, problem.values, drift, problem.peak, &tile, &err));
    assert_on_grid(&tile);
    bm_tuner_free(tuner);
    return tile;
}

static double tuned_error(const bm_grid *grid, const float *drift, const float *wanted, bm_tuning tuning) {
    bm_tile tile = tuned(grid, problem.hessian, drift, tuning);
    double error = output_error(&tile, wanted);
    free(tile.codes);
    return error;
}

static void each_step_lowers_the_output_error(void **state) {
    (void)state;
    for (size_t g = 0; g < BM_COUNT(TEST_GRIDS); g++) {
        const bm_grid grid = test_grid(g);
        if (!bm_search_covers(&grid))
            continue;
        bm_tile tile = new_tile(&grid, ROWS, COLS);
        assert_true(bm_round_search(&problem.kernels, problem.values, BM_BF16, problem.peak, problem.strengths, &tile));
        double weighted = output_error(&tile, problem.values);
        double swept = tuned_error(&grid, NULL, problem.values, (bm_tuning){.damping = 0.01f});
        double descended = tuned_error(&grid, NULL, problem.values, (bm_tuning){.damping = 0.01f, .descents = 2});
        if (!(swept < 0.6 * weighted && descended < swept))
            fail_msg("%s: weighted %g, swept %g, descended %g", TEST_GRIDS[g].scheme, weighted, swept, descended);
        free(tile.codes);
    }
}

/* The outputs fall short by what other weights would add, so cancelling all of the drift finds those weights. */
static void drift_is_cancelled(void **state) {
    (void)state;
    static float drift[WEIGHTS];
    float peak, *wanted = new_values(3, BELL, WEIGHTS, &peak);
    bm_multiply(NULL, 1, bm_view_of(wanted, ROWS, COLS), bm_view_of(problem.hessian, COLS, COLS), 0,
                bm_view_of(drift, ROWS, COLS));
    for (int i = 0; i < WEIGHTS; i++)
        wanted[i] += problem.values[i];
    const bm_grid grid = grid_of(BM_RULE_MLX, "affine8-g64");
    const bm_tuning all = {.damping = 0.01f, .cancelling = 1, .cancel_damping = 1e-4f, .descents = 1};
    bm_tuning half = all;
    half.cancelling = 0.5f;
    double none = tuned_error(&grid, NULL, wanted, all);
    assert_float_equal(tuned_error(&grid, drift, wanted, half) / none, 0.25, 0.005);
    assert_true(tuned_error(&grid, drift, wanted, all) < 1e-3 * none);
    free(wanted);
}

/* The copies are used, for the bytes differ, and the error is that of F32 to within chance. */
static void narrow_copies_of_the_hessian_cost_nothing(void **state) {
    (void)state;
    if (!bm_int16_is_faster()) {
        print_message("skipped: this CPU gains nothing by 16-bit products\n");
        skip();
    }
    const bm_grid grid = grid_of(BM_RULE_AUTOROUND, "int4-g32");
    bm_tuning tuning = bm_tuning_for(grid.scheme, false);
    const double exact = tuned_error(&grid, NULL, problem.values, tuning);
    tuning.narrow = true;
    const double narrow = tuned_error(&grid, NULL, problem.values, tuning);
    assert_true(narrow != exact);
    assert_float_equal(narrow / exact, 1, 0.03);
}

/* The regression of the rounded matrix's outputs on those of the original. */
static double gain_of(const bm_grid *grid, bool closes_block) {
    static float decoded[WEIGHTS];
    bm_tuning tuning = bm_tuning_for(grid->scheme, closes_block);
    tuning.damping = 1e-4f;
    bm_tile tile = tuned(grid, problem.hessian, NULL, tuning);
    bm_tile_decode(&problem.kernels, &tile, decoded);
    free(tile.codes);
    double both = 0, original = 0;
    for (const float *x = problem.inputs; x < problem.inputs + BM_COUNT(problem.inputs); x += COLS) {
        for (int at = 0; at < WEIGHTS; at += COLS) {
            double wanted = BM_PORTABLE.dot(x, problem.values + at, COLS);
            both += wanted * BM_PORTABLE.dot(x, decoded + at, COLS);
            original += wanted * wanted;
        }
    }
    return both / original;
}

static void coarse_rows_keep_their_gain(void **state) {
    (void)state;
    const bm_grid grids[] = {grid_of(BM_RULE_MLX, "affine2-g32"), grid_of(BM_RULE_AUTOROUND, "int2-g32")};
    for (size_t g = 0; g < BM_COUNT(grids); g++) {
        double shrunken = gain_of(&grids[g], true), restored = gain_of(&grids[g], false);
        if (!(shrunken < 0.995 && fabs(restored - 1) < 0.001))
            fail_msg("grid %zu: a gain of %g became %g", g, shrunken, restored);
    }
}

static void bytes_depend_on_neither_threads_nor_tiles_nor_level(void **state) {
    (void)state;
    bm_error err;
    const bm_kernels scalar = kernels_of("scalar");
    const bm_grid grid = grid_of(BM_RULE_MODELOPT, "nvfp4");
    const bm_tuning tuning = bm_tuning_for(grid.scheme, false);
    const float *drift = problem.values;
    bm_tile alone = tuned(&grid, problem.hessian, drift, tuning), shared = new_tile(&grid, ROWS, COLS);
    bm_tile top = bm_tile_rows(&shared, 0, BM_TUNER_ROWS), rest = bm_tile_rows(&shared, top.rows, ROWS - top.rows);
    bm_pool *pool = bm_pool_new(3, &err);
    const bm_device threaded = bm_cpu_device(pool, &BM_PORTABLE);
    bm_tuner *tuner = bm_tuner_new(&threaded, problem.hessian, COLS, grid.scheme.group, tuning, &err);
    const int64_t skip = top.rows * COLS;
    assert_true(bm_round_tuned(&scalar, tuner, problem.values, drift, problem.peak, &top, &err));
    assert_true(
        bm_round_tuned(&problem.kernels, tuner, problem.values + skip, drift + skip, problem.peak, &rest, &err));
    shared.tensor_scale = rest.tensor_scale;
    assert_same_tiles(&alone, &shared);
    bm_tuner_free(tuner);
    bm_pool_free(pool);
    free(alone.codes);
    free(shared.codes);
}

/* No token at all, one token, and a matrix that rounding errors have left indefinite. */
static void poor_hessians_still_give_sound_weights(void **state) {
    (void)state;
    static float hessian[COLS * COLS];
    const bm_grid grid = grid_of(BM_RULE_AUTOROUND, "int4-g32");
    bm_tile searched = new_tile(&grid, ROWS, COLS);
    assert_true(bm_round_search(&problem.kernels, problem.values, BM_BF16, problem.peak, NULL, &searched));
    for (int kind = 0; kind < 3; kind++) {
        if (kind == 1)
            bm_gram(NULL, 1, bm_view_of(problem.inputs, 1, COLS), 0, bm_view_of(hessian, COLS, COLS));
        if (kind == 2)
            hessian[COLS] = 1e4f;
        bm_mirror_lower(NULL, bm_view_of(hessian, COLS, COLS));
        bm_tile tile = tuned(&grid, hessian, NULL, (bm_tuning){.damping = kind == 1 ? 0.5f : 0, .descents = 1});
        double ratio = tile_error(&tile, problem.values, NULL) / tile_error(&searched, problem.values, NULL);
        assert_true(ratio < (kind ? 1.5 : 1.001));
        free(tile.codes);
    }
    free(searched.codes);
}

static void numbers_that_are_not_finite_are_refused(void **state) {
    (void)state;
    static float hessian[COLS * COLS], spoiled[WEIGHTS];
    bm_error err;
    const bm_grid grid = grid_of(BM_RULE_AUTOROUND, "int4-g32");
    hessian[COLS] = NAN;
    assert_null(bm_tuner_new(&problem.cpu, hessian, COLS, 32, bm_tuning_for(grid.scheme, false), &err));
    assert_contains(err.message, "inputs on the calibration text are not finite");

    bm_tuner *tuner = bm_tuner_new(&problem.cpu, problem.hessian, COLS, 32, bm_tuning_for(grid.scheme, false), &err);
    bm_tile tile = new_tile(&grid, ROWS, COLS);
    spoiled[WEIGHTS - 1] = INFINITY;
    assert_false(bm_round_tuned(&problem.kernels, tuner, problem.values, spoiled, 1, &tile, &err));
    assert_contains(err.message, "outputs on the calibration text are not finite");
    spoiled[WEIGHTS - 1] = 1e9f;
    assert_false(bm_round_tuned(&problem.kernels, tuner, spoiled, NULL, 1e9f, &tile, &err));
    assert_contains(err.message, "too large for F16 scales");
    bm_tuner_free(tuner);
    free(tile.codes);
}

/* ---- Both sides. G is two blocks, the second short, each with a few strong directions. ---- */

enum { BLOCK = 80, DIRECTIONS = 3 };

static bm_tile two_sided(const bm_grid *grid, const bm_device *device, const float *directions, const float *drift,
                         bm_tuning tuning, int64_t turns) {
    static float square[BLOCK * BLOCK];
    bm_error err;
    bm_tile tile = new_tile(grid, ROWS, COLS);
    bm_tuner *tuner = bm_tuner_new(device, problem.hessian, COLS, grid->scheme.group, tuning, &err);
    bm_coupling *coupling = bm_coupling_new(device, ROWS, BLOCK, turns, true, &err);
    for (int64_t first = 0; first < ROWS; first += BLOCK) {
        const int64_t size = bm_min(BLOCK, ROWS - first);
        const bm_view own = bm_view_cols(bm_view_of(directions, DIRECTIONS, ROWS), first, size);
        bm_multiply(NULL, 1, bm_view_transpose(own), own, 0, bm_view_of(square, size, size));
        assert_true(bm_coupling_add_block(coupling, square, 0.3f, &err));
    }
    assert_true(
        bm_round_two_sided(&problem.kernels, tuner, coupling, problem.values, drift, problem.peak, &tile, &err));
    assert_on_grid(&tile);
    bm_coupling_free(coupling);
    bm_tuner_free(tuner);
    return tile;
}

/* The squared error of the outputs along those directions. It frees the tile. */
static double error_along(bm_tile tile, const float *directions) {
    static float difference[WEIGHTS], along[DIRECTIONS * COLS], outputs[TOKENS * DIRECTIONS];
    bm_tile_decode(&problem.kernels, &tile, difference);
    problem.kernels.accumulate(difference, problem.values, -1, WEIGHTS);
    bm_multiply(NULL, 1, bm_view_of(directions, DIRECTIONS, ROWS), bm_view_of(difference, ROWS, COLS), 0,
                bm_view_of(along, DIRECTIONS, COLS));
    bm_multiply(NULL, 1, bm_view_of(problem.inputs, TOKENS, COLS),
                bm_view_transpose(bm_view_of(along, DIRECTIONS, COLS)), 0, bm_view_of(outputs, TOKENS, DIRECTIONS));
    free(tile.codes);
    return problem.kernels.dot(outputs, outputs, BM_COUNT(outputs));
}

static void rows_make_up_for_each_other(void **state) {
    (void)state;
    float peak, *directions = new_values(4, BELL, DIRECTIONS * ROWS, &peak);
    for (size_t g = 0; g < BM_COUNT(TEST_GRIDS); g++) {
        const bm_grid grid = test_grid(g);
        const bm_tuning tuning = bm_tuning_for(grid.scheme, true);
        if (!bm_search_covers(&grid))
            continue;
        double alone = error_along(tuned(&grid, problem.hessian, NULL, tuning), directions);
        double together = error_along(two_sided(&grid, &problem.cpu, directions, NULL, tuning, 5), directions);
        if (!(together < 0.4 * alone))
            fail_msg("%s: alone %g, together %g", TEST_GRIDS[g].scheme, alone, together);
    }
    free(directions);
}

/* Products of other shapes may tip a weight over, so the errors are compared, and not the bytes. */
static void one_turn_is_one_sided_rounding(void **state) {
    (void)state;
    static float drift[WEIGHTS];
    float peak, *directions = new_values(4, BELL, DIRECTIONS * ROWS, &peak),
                *more = new_values(3, BELL, WEIGHTS, &peak);
    bm_multiply(NULL, 1, bm_view_of(more, ROWS, COLS), bm_view_of(problem.hessian, COLS, COLS), 0,
                bm_view_of(drift, ROWS, COLS));
    const bm_grid grid = grid_of(BM_RULE_MLX, "affine8-g64");
    const bm_tuning tuning = bm_tuning_for(grid.scheme, false);
    double alone = error_along(tuned(&grid, problem.hessian, drift, tuning), directions);
    assert_float_equal(error_along(two_sided(&grid, &problem.cpu, directions, drift, tuning, 1), directions) / alone, 1,
                       0.01);
    free(directions);
    free(more);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_step_lowers_the_output_error),
        cmocka_unit_test(drift_is_cancelled),
        cmocka_unit_test(rows_make_up_for_each_other),
        cmocka_unit_test(one_turn_is_one_sided_rounding),
        cmocka_unit_test(narrow_copies_of_the_hessian_cost_nothing),
        cmocka_unit_test(coarse_rows_keep_their_gain),
        cmocka_unit_test(bytes_depend_on_neither_threads_nor_tiles_nor_level),
        cmocka_unit_test(poor_hessians_still_give_sound_weights),
        cmocka_unit_test(numbers_that_are_not_finite_are_refused),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
