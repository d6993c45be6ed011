#include "tiles.h"

#include "rounding/nearest.h"
#include "rounding/search.h"

enum { ROWS = 37, COLS = 288, WEIGHTS = ROWS * COLS };

typedef enum rounding { NEAREST, SEARCH, WEIGHTED, OPTIQ, ROUNDINGS } rounding;

static const float *column_weights(void) {
    static float weights[COLS];
    dice d = {5};
    for (int i = 0; i < COLS; i++)
        weights[i] = i % 50 == 7 ? 0 : powf(30, roll_bell(&d));
    return weights;
}

static bool round_rows(rounding how, const bm_kernels *kernels, const float *values, float peak, bm_tile *tile) {
    static float copy[WEIGHTS];
    memcpy(copy, values, (size_t)(tile->rows * tile->cols) * sizeof *copy);
    if (how == NEAREST || how == OPTIQ)
        return (how == NEAREST ? bm_round_nearest : bm_round_optiq)(kernels, copy, BM_F32, peak, tile);
    return bm_round_search(kernels, copy, BM_F32, peak, how == WEIGHTED ? column_weights() : NULL, tile);
}

static double error_of(rounding how, const bm_grid *grid, flavour kind, const float *weights) {
    const bm_kernels kernels = kernels_of(NULL);
    float peak, *values = new_values(1, kind, WEIGHTS, &peak);
    bm_tile tile = new_tile(grid, ROWS, COLS);
    assert_true(round_rows(how, &kernels, values, peak, &tile));
    double error = tile_error(&tile, values, weights);
    free(tile.codes);
    free(values);
    return error;
}

/* One tile on the best level, against two on the portable one. */
static void check_same_everywhere(rounding how, const bm_grid *grid, flavour kind) {
    const bm_kernels best = kernels_of(NULL), scalar = kernels_of("scalar");
    const int64_t rows = 19, cut = grid->scheme.block_rows > 1 ? grid->scheme.block_rows : 3;
    float peak, *values = new_values(kind, kind, rows * COLS, &peak);
    bm_tile whole = new_tile(grid, rows, COLS), parts = new_tile(grid, rows, COLS);
    bm_tile top = bm_tile_rows(&parts, 0, cut), rest = bm_tile_rows(&parts, cut, rows - cut);
    bool fits = round_rows(how, &best, values, peak, &whole);
    assert_true(fits || kind == ANY_FINITE);
    assert_int_equal(fits, round_rows(how, &scalar, values, peak, &top) &&
                               round_rows(how, &scalar, values + cut * COLS, peak, &rest));
    parts.tensor_scale = top.tensor_scale;
    if (fits) {
        assert_on_grid(&whole);
        assert_same_tiles(&whole, &parts);
    }
    free(whole.codes);
    free(parts.codes);
    free(values);
}

static void tiles_are_on_their_grid_and_the_same_everywhere(void **state) {
    (void)state;
    for (size_t g = 0; g < BM_COUNT(TEST_GRIDS); g++) {
        const bm_grid grid = test_grid(g);
        for (int kind = 0; kind < FLAVOURS; kind++) {
            check_same_everywhere(NEAREST, &grid, (flavour)kind);
            check_same_everywhere((rounding)(SEARCH + (g + (size_t)kind) % 3), &grid, (flavour)kind);
        }
    }
}

/* Against the variance of BELL, 0.02², a uniform grid over ±2.5 deviations errs by about 2.1 / 4^bits. No
 * rounding of normal values gets below 1 / 4^bits, searched or not. */
static void plain_rounding_errs_as_its_width_predicts(void **state) {
    (void)state;
    for (size_t g = 0; g < BM_COUNT(TEST_GRIDS); g++) {
        const bm_grid grid = test_grid(g);
        int bits = bm_grid_element(&grid) == BM_E4M3 ? 6 : grid.scheme.bits;
        double share = error_of(NEAREST, &grid, BELL, NULL) / (WEIGHTS * 4e-4) * pow(4, bits);
        if (!(share > (bm_scheme_is_always_searched(grid.scheme) ? 1 : 1.3) && share < 5))
            fail_msg("%s under rule %d errs by %g / 4^bits", TEST_GRIDS[g].scheme, grid.rule, share);
    }
}

static void searches_err_less_by_their_own_measure(void **state) {
    (void)state;
    for (size_t g = 0; g < BM_COUNT(TEST_GRIDS); g++) {
        const bm_grid grid = test_grid(g);
        for (flavour kind = BELL; kind <= HEAVY_TAILS && bm_search_covers(&grid); kind++) {
            double plain = error_of(NEAREST, &grid, kind, NULL), searched = error_of(SEARCH, &grid, kind, NULL);
            double blind = error_of(SEARCH, &grid, kind, column_weights());
            double weighted = error_of(WEIGHTED, &grid, kind, column_weights());
            if (!(searched <= plain && weighted < blind && error_of(OPTIQ, &grid, kind, NULL) <= plain))
                fail_msg("%s under rule %d: plain %g, searched %g; under weights, blind %g, weighted %g",
                         TEST_GRIDS[g].scheme, grid.rule, plain, searched, blind, weighted);
        }
    }
}

static void a_matrix_of_zeros_stays_zero(void **state) {
    (void)state;
    static const float NOTHING[WEIGHTS];
    const bm_kernels kernels = kernels_of(NULL);
    for (size_t g = 0; g < BM_COUNT(TEST_GRIDS); g++) {
        const bm_grid grid = test_grid(g);
        bm_tile tile = new_tile(&grid, ROWS, COLS);
        for (int how = 0; how < ROUNDINGS; how++) {
            assert_true(round_rows((rounding)how, &kernels, NOTHING, 0, &tile));
            assert_on_grid(&tile);
            assert_true(tile_error(&tile, NOTHING, NULL) == 0);
        }
        free(tile.codes);
    }
}

static void scales_that_overflow_are_refused(void **state) {
    (void)state;
    const bm_kernels kernels = kernels_of(NULL);
    const bm_grid grid = grid_of(BM_RULE_AUTOROUND, "int4-g32");
    const float values[64] = {[40] = 1e7f};
    bm_tile tile = new_tile(&grid, 1, 64);
    for (int how = 0; how < ROUNDINGS; how++)
        assert_false(round_rows((rounding)how, &kernels, values, 1e7f, &tile));
    free(tile.codes);
}

/* The row and the bytes that ModelOpt gives for it. No other test here runs that tool's arithmetic on ties. */
static void nvfp4_ties_fall_as_modelopt_has_them(void **state) {
    (void)state;
    const bm_kernels kernels = kernels_of(NULL);
    const bm_grid grid = grid_of(BM_RULE_MODELOPT, "nvfp4");
    const float values[32] = {6, -6, .25f, .75f, 1.25f, 1.75f, 2.5f, 3.5f, 5, -.25f, -.125f, -0.0f, 0, 1, -3, 4.5f};
    const uint8_t expected[16] = {0xf7, 0x20, 0x42, 0x64, 0x86, 0x08, 0x20, 0x6d};
    uint8_t packed[16];
    bm_tile tile = new_tile(&grid, 1, 32);
    assert_true(round_rows(NEAREST, &kernels, values, 6, &tile));
    kernels.pack(tile.codes, 32, 4, packed);
    assert_memory_equal(packed, expected, sizeof expected);
    assert_true(tile.scales[0] == 448 && tile.scales[1] == 1);
    assert_int_equal(bm_bits_of(tile.tensor_scale), 0x3B124925);
    free(tile.codes);
}

static uint32_t digest(uint32_t hash, const void *bytes, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        hash = hash * 31 + ((const uint8_t *)bytes)[i];
    return hash;
}

/* Digests of what `quantize_best` of mlx-optiq 0.7.7 makes of these matrices: words, then scales and biases as F32.
 * That package cannot be installed beside the other peers. */
static void optiq_search_gives_the_vendors_bytes(void **state) {
    (void)state;
    static const struct {
        flavour kind;
        const char *scheme;
        uint32_t digest;
    } CASES[] = {
        {BELL, "affine2-g32", 0xC00F45F1},
        {BELL, "affine3-g32", 0xF74EB38A},
        {HEAVY_TAILS, "affine2-g32", 0xEB9B1D4A},
        {HEAVY_TAILS, "affine3-g32", 0xABF7AF58},
    };
    static uint8_t words[WEIGHTS];
    const bm_kernels kernels = kernels_of(NULL);
    for (size_t i = 0; i < BM_COUNT(CASES); i++) {
        const bm_grid grid = grid_of(BM_RULE_MLX, CASES[i].scheme);
        float peak, *values = new_values(1, CASES[i].kind, WEIGHTS, &peak);
        bm_tile tile = new_tile(&grid, ROWS, COLS);
        assert_true(round_rows(OPTIQ, &kernels, values, peak, &tile));
        kernels.pack(tile.codes, WEIGHTS, grid.scheme.bits, words);
        const int64_t scale_bytes = ROWS * tile.groups * (int64_t)sizeof(float);
        uint32_t hash = digest(0, words, WEIGHTS * grid.scheme.bits / 8);
        assert_int_equal(digest(digest(hash, tile.scales, scale_bytes), tile.offsets, scale_bytes), CASES[i].digest);
        free(tile.codes);
        free(values);
    }
}

static void regridding_keeps_values_or_refuses(void **state) {
    (void)state;
    const bm_kernels kernels = kernels_of(NULL);
    const bm_grid modelopt = grid_of(BM_RULE_MODELOPT, "nvfp4"), divided = grid_of(BM_RULE_COMPRESSED_TENSORS, "nvfp4");
    float peak, *values = new_values(1, BELL, WEIGHTS, &peak);
    bm_tile tile = new_tile(&modelopt, ROWS, COLS);
    assert_true(round_rows(NEAREST, &kernels, values, peak, &tile));
    tile.input_scale = bm_grid_input_scale(&modelopt, 12);
    double error = tile_error(&tile, values, NULL);
    assert_true(bm_tile_regrid(&kernels, &tile, &divided));
    assert_float_equal(tile_error(&tile, values, NULL) / error, 1, 1e-5);
    assert_float_equal(tile.input_scale, 6 * 448 / 12.0, 1e-3);
    free(tile.codes);

    const bm_grid turned = grid_of(BM_RULE_AUTOROUND, "int4-g32"),
                  upright = grid_of(BM_RULE_COMPRESSED_TENSORS, "int4-g32");
    tile = new_tile(&turned, ROWS, COLS);
    assert_true(round_rows(NEAREST, &kernels, values, peak, &tile));
    assert_false(bm_tile_regrid(&kernels, &tile, &upright));
    assert_ptr_equal(tile.grid, &turned);
    free(tile.codes);
    free(values);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(tiles_are_on_their_grid_and_the_same_everywhere),
        cmocka_unit_test(plain_rounding_errs_as_its_width_predicts),
        cmocka_unit_test(searches_err_less_by_their_own_measure),
        cmocka_unit_test(a_matrix_of_zeros_stays_zero),
        cmocka_unit_test(scales_that_overflow_are_refused),
        cmocka_unit_test(nvfp4_ties_fall_as_modelopt_has_them),
        cmocka_unit_test(optiq_search_gives_the_vendors_bytes),
        cmocka_unit_test(regridding_keeps_values_or_refuses),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
