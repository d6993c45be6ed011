/* The quick products with which a model writes its own text, against sums in double precision. */
#include "unit.h"

#include "base/memory.h"
#include "kernels/numbers.h"
#include "matrix/halves.h"
#include "matrix/int8.h"

#include <math.h>
#include <stdlib.h>

static bm_error err;

/* Values in [-1, 1), in rows that are longer in memory than they seem. */
static bm_view random_view(int64_t rows, int64_t cols, uint32_t state) {
    const bm_view view = {bm_allocate(rows * (cols + 3), sizeof(float), &err), rows, cols, cols + 3, false};
    assert_non_null(view.data);
    for (int64_t i = 0; i < rows * view.stride; i++)
        view.data[i] = (float)((state = state * 1664525 + 1013904223) >> 8) / (1 << 23) - 1;
    return view;
}

/* `out` was random_view(…, 3), and has had half of a b added to it or put there. */
static void assert_product(bm_view a, bm_view b, bm_view out, bool added, double tolerance) {
    const bm_view before = random_view(out.rows, out.cols, 3);
    for (int64_t r = 0; r < out.rows; r++)
        for (int64_t c = 0; c < out.stride; c++) {
            double sum = added || c >= out.cols ? before.data[r * out.stride + c] : 0;
            for (int64_t k = 0; c < out.cols && k < a.cols; k++)
                sum += 0.5 * *bm_view_at(a, r, k) * *bm_view_at(b, k, c);
            assert_true(fabs(sum - out.data[r * out.stride + c]) <= (c < out.cols ? tolerance : 0));
        }
    free(before.data);
}

static bm_view multiply(bm_int8_variant variant, bm_pool *pool, bm_view x, bm_view matrix, bool adding) {
    const bm_view out = random_view(x.rows, matrix.rows, 3);
    float *packed = bm_allocate(bm_int8_matrix_floats(matrix.rows, matrix.cols), sizeof *packed, &err);
    float *scratch = bm_allocate(bm_int8_scratch_floats(x.rows, x.cols), sizeof *scratch, &err);
    bm_int8_pack(pool, matrix, packed);
    bm_int8_multiply(variant, pool, 0.5F, x, packed, adding, out, scratch);
    free(packed);
    free(scratch);
    return out;
}

static void every_variant_gives_the_same_near_product(void **state) {
    (void)state;
    static const int64_t SHAPES[][3] = {{1, 1, 1}, {15, 33, 65}, {8, 64, 128}, {3, 50, 7}, {70, 300, 1000}};
    if (bm_int8_best() == BM_INT8_NONE)
        skip();
    bm_pool *pool = bm_pool_new(3, &err);
    for (int i = 0; i < 5; i++) {
        const bm_view x = random_view(SHAPES[i][0], SHAPES[i][2], 1), matrix = random_view(SHAPES[i][1], x.cols, 2);
        const bm_view first = multiply(BM_INT8_BASE, NULL, x, matrix, i % 2);
        assert_product(x, bm_view_transpose(matrix), first, i % 2,
                       0.0125 * sqrt((double)x.cols)); /* 5 deviations, with steps of 1/53 and 1/44 */
        for (bm_int8_variant variant = BM_INT8_BASE; variant <= bm_int8_best(); variant++) {
            const bm_view out = multiply(variant, pool, x, matrix, i % 2);
            assert_memory_equal(out.data, first.data, (size_t)(out.rows * out.stride) * sizeof(float));
            free(out.data);
        }
        free(first.data);
        free(x.data);
        free(matrix.data);
    }
    bm_pool_free(pool);
}

static void extremes_neither_saturate_nor_hide(void **state) {
    (void)state;
    if (bm_int8_best() == BM_INT8_NONE)
        skip();
    float inputs[4][64], weights[64];
    for (int i = 0; i < 64; i++) {
        weights[i] = inputs[0][i] = inputs[2][i] = inputs[3][i] = 1;
        inputs[1][i] = 0;
    }
    inputs[2][9] = NAN;
    inputs[3][9] = INFINITY;
    for (bm_int8_variant variant = BM_INT8_BASE; variant <= bm_int8_best(); variant++) {
        const bm_view out = multiply(variant, NULL, bm_view_of(inputs[0], 4, 64), bm_view_of(weights, 1, 64), false);
        assert_true(fabsf(out.data[0] - 32) < 1e-4F && *bm_view_at(out, 1, 0) == 0);
        assert_false(isfinite(*bm_view_at(out, 2, 0)) || isfinite(*bm_view_at(out, 3, 0)));
        free(out.data);
    }
}

/* Strands that are as long as they may be, and parallel, make the largest sums of either sign. */
static void sums_in_16_bits_come_out_right(void **state) {
    (void)state;
    if (bm_int8_best() == BM_INT8_NONE)
        skip();
    for (int filled = 1; filled <= 64; filled++) {
        float rows[2][64] = {0};
        for (int i = 0; i < filled; i++)
            rows[1][i] = -(rows[0][i] = 1);
        const bm_view x = bm_view_of(rows[0], 2, 64);
        for (bm_int8_variant variant = BM_INT8_BASE; variant <= bm_int8_best(); variant++) {
            const bm_view out = multiply(variant, NULL, x, x, false);
            assert_product(x, bm_view_transpose(x), out, false, 0.02 * filled);
            free(out.data);
        }
    }
}

static void a_matrix_in_halves_multiplies_as_it_grows(void **state) {
    (void)state;
    if (bm_int8_best() == BM_INT8_NONE)
        skip();
    enum { TERMS = 37, COLS = 21, WIDE = 2 * BM_HALVES_LANES };
    const bm_view b = random_view(TERMS, COLS, 2), turned = random_view(COLS, TERMS, 2);
    for (int i = 0; i < 2 * 9; i++) {
        uint32_t *words = bm_allocate_zeroed(bm_halves_words(TERMS, COLS), sizeof *words, &err);
        const bm_halves matrix = i % 2 ? bm_halves_by_terms(words, COLS) : bm_halves_by_columns(words, TERMS);
        for (int at = 0; at < (i % 2 ? TERMS : COLS); at++)
            if (i % 2)
                bm_halves_put_term(matrix, at, bm_view_at(b, at, 0), COLS);
            else
                bm_halves_put_column(matrix, at, bm_view_at(turned, at, 0), TERMS);
        const bm_view a = random_view(1 + i / 2, TERMS + 1, 1), out = random_view(a.rows, WIDE, 3);
        bm_halves_multiply(a, matrix, out, words);
        for (int64_t at = 0; at < out.rows * WIDE; at++) {
            const int64_t row = at / WIDE, col = at % WIDE;
            double sum = 0;
            for (int term = 0; col < COLS && term < TERMS; term++)
                sum += *bm_view_at(a, row, term) *
                       bm_round_to(i % 2 ? *bm_view_at(b, term, col) : *bm_view_at(turned, col, term), BM_BF16);
            assert_true(fabs(sum - *bm_view_at(out, row, col)) < 1e-5);
        }
        free(words), free(a.data), free(out.data);
    }
    free(b.data), free(turned.data);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(every_variant_gives_the_same_near_product),
                                       cmocka_unit_test(extremes_neither_saturate_nor_hide),
                                       cmocka_unit_test(sums_in_16_bits_come_out_right),
                                       cmocka_unit_test(a_matrix_in_halves_multiplies_as_it_grows)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
