/* Each operation against sums in double precision, on shapes that cross its tiles, and on any number of threads. */
#include "unit.h"

#include "base/memory.h"
#include "kernels/numbers.h"
#include "matrix/algebra.h"
#include "matrix/int16.h"

#include <math.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static bm_pool *pool;
static bool had_core_type;

/* Values in [-1, 1), in rows that are longer in memory than they seem. */
static bm_view random_view(int64_t rows, int64_t cols, bool transposed) {
    static uint32_t state = 1;
    bm_error err;
    bm_view view = {NULL, rows, cols, (transposed ? rows : cols) + 3, transposed};
    int64_t count = (transposed ? cols : rows) * view.stride;
    view.data = bm_allocate(count, sizeof(float), &err);
    assert_non_null(view.data);
    for (int64_t i = 0; i < count; i++)
        view.data[i] = (float)((state = state * 1664525 + 1013904223) >> 8) / (1 << 23) - 1;
    return view;
}

static bm_view copy_of(bm_view view) {
    bm_view copy = random_view(view.rows, view.cols, view.transposed);
    memcpy(copy.data, view.data, (size_t)((view.transposed ? view.cols : view.rows) * view.stride) * sizeof(float));
    return copy;
}

static void assert_same_bits_and_free(bm_view a, bm_view b) {
    assert_memory_equal(a.data, b.data, (size_t)((a.transposed ? a.cols : a.rows) * a.stride) * sizeof(float));
    free(a.data);
    free(b.data);
}

/* On a sample of the elements, in every tile. */
static void assert_product_within(bm_view a, bm_view b, bm_view expected, double tolerance) {
    for (int64_t i = 0; i < expected.rows * expected.cols; i += 1 + expected.rows * expected.cols / 3001) {
        int64_t r = i / expected.cols, c = i % expected.cols;
        double sum = 0;
        for (int64_t k = 0; k < a.cols; k++)
            sum += (double)*bm_view_at(a, r, k) * *bm_view_at(b, k, c);
        assert_true(fabs(sum - *bm_view_at(expected, r, c)) < tolerance);
    }
}

static void assert_product(bm_view a, bm_view b, bm_view expected) {
    assert_product_within(a, b, expected, 1e-3);
}

/* Six times the usual error of a sum of so many products of values in [-1, 1). */
static double int16_tolerance(int64_t terms) {
    return 1e-4 + 6 * 2.4e-4 * sqrt((double)terms) / 3;
}

static void clear_upper(bm_view square) {
    for (int64_t r = 0; r < square.rows; r++)
        for (int64_t c = r + 1; c < square.cols; c++)
            *bm_view_at(square, r, c) = 0;
}

/* A copy whose values are exact in `type`, if that is a float. */
static bm_view rounded(bm_view view, bm_dtype type) {
    bm_view copy = copy_of(view);
    for (int64_t i = 0; type != BM_I16 && i < view.rows * view.cols; i++) {
        float *value = bm_view_at(copy, i / view.cols, i % view.cols);
        *value = bm_round_to(*value, type);
    }
    return copy;
}

static void multiply_in_every_layout(bm_dtype type) {
    const int64_t shapes[][3] = {{530, 600, 37}, {1, 700, 65}, {9, 1, 4}, {3, 5, 0}, {20, 33, 1601}};
    bm_error err;
    for (int i = 0; i < 5 * 8; i++) {
        const int64_t *shape = shapes[i / 8];
        bm_view a = random_view(shape[0], shape[2], i & 1), b = random_view(shape[2], shape[1], i & 2);
        bm_view out = random_view(shape[0], shape[1], i & 4);
        out.data[0] = NAN;
        bm_view alone = copy_of(out), seen_a = rounded(a, type), seen_b = rounded(b, type);
        for (int pass = 0; pass < 2; pass++) {
            assert_true(bm_multiply_as(type, pool, 0.5F, a, b, (float)pass, out, &err));
            assert_true(bm_multiply_as(type, NULL, 0.5F, a, b, (float)pass, alone, &err));
        }
        assert_product_within(seen_a, seen_b, out, type == BM_I16 ? int16_tolerance(shape[2]) : 1e-3);
        assert_same_bits_and_free(out, alone);
        free(a.data), free(b.data), free(seen_a.data), free(seen_b.data);
    }
}

static void products_in_every_layout(void **state) {
    (void)state;
    multiply_in_every_layout(BM_F32);
}

static void need_products(bm_dtype type) {
    if (bm_products_load(type)) {
        print_message("skipped: no %s products, since %s\n", bm_dtype_name(type), bm_products_load(type));
        skip();
    }
}

static void bf16_products_are_those_of_rounded_operands(void **state) {
    (void)state;
    need_products(BM_BF16);
    multiply_in_every_layout(BM_BF16);
    bm_error err;
    bm_view x = random_view(900, 600, false), seen = rounded(x, BM_BF16), square = random_view(600, 600, false);
    assert_true(bm_gram_as(BM_BF16, pool, 1, x, 0, square, &err));
    bm_mirror_lower(pool, square);
    assert_product(bm_view_transpose(seen), seen, square);
    free(x.data), free(seen.data), free(square.data);
}

static void int16_products_are_near_the_exact_ones(void **state) {
    (void)state;
    need_products(BM_I16);
    multiply_in_every_layout(BM_I16);
    bm_error err;
    bm_view x = random_view(901, 600, false), square = random_view(600, 600, false);
    assert_true(bm_gram_as(BM_I16, pool, 1, x, 0, square, &err));
    bm_mirror_lower(pool, square);
    assert_product_within(bm_view_transpose(x), x, square, int16_tolerance(x.rows));
    free(x.data), free(square.data);
}

/* Results of every height and width near a patch's, with nothing written beyond them. */
static void every_variant_of_int16_products_keeps_to_its_edges(void **state) {
    (void)state;
    need_products(BM_I16);
    for (int variant = BM_INT16_AVX2; variant <= (int)bm_int16_best(); variant++)
        for (int64_t i = 0; i < 4 * 50; i++) {
            const int64_t rows = 1 + i / 4, cols = 1 + i / 4 * 7 % 50, terms = 1 + i * 37 % 420;
            bm_view a = random_view(rows, terms, i & 1), b = random_view(terms, cols, i & 2);
            bm_view around = random_view(rows + 1, cols, false), before = copy_of(around);
            const bm_view out = bm_view_rows(around, 0, rows);
            assert_true(bm_int16_multiply((bm_int16_variant)variant, 1, a, b, 0, out, false));
            assert_product_within(a, b, out, int16_tolerance(terms));
            for (int64_t row = 0; row < rows; row++)
                memcpy(bm_view_at(before, row, 0), bm_view_at(out, row, 0), (size_t)cols * sizeof(float));
            assert_same_bits_and_free(around, before);
            free(a.data), free(b.data);
        }
}

/* The parts start and end inside slabs, and one has an odd number of rows. */
static void any_part_of_a_packed_square_multiplies(void **state) {
    (void)state;
    need_products(BM_I16);
    enum { SIDE = 801, ROWS = 19 };
    const int64_t parts[][4] = {{0, SIDE, 0, SIDE}, {368, 433, 304, 64}, {400, 32, 384, 16}, {784, 17, 16, 100}};
    bm_error err;
    bm_view square = random_view(SIDE, SIDE, false);
    for (int trial = 0; trial < 4 * (int)bm_int16_best(); trial++) {
        const int i = trial % 4;
        const bm_view b = bm_view_part(square, parts[i][0], parts[i][1], parts[i][2], parts[i][3]);
        bm_view a = random_view(ROWS, b.rows, false), out = random_view(ROWS, b.cols, false);
        bm_int16_square *packed = bm_int16_square_new((bm_int16_variant)(1 + trial / 4), pool, square, i > 0, &err);
        assert_true(packed && bm_int16_multiply_square(a, packed, parts[i][0], parts[i][2], out, &err));
        assert_product_within(a, b, out, int16_tolerance(b.rows));
        free(packed), free(a.data), free(out.data);
    }
    free(square.data);
}

/* Rows that are equal throughout make the largest sums, and rows with one value the largest terms. */
static void int16_products_keep_any_size_and_pass_on_what_is_not_finite(void **state) {
    (void)state;
    need_products(BM_I16);
    enum { TERMS = 384 };
    const float sizes[] = {0, 1e-15F, -1, 1e15F, NAN, INFINITY};
    bm_error err;
    for (int i = 0; i < 4 * (int)(sizeof sizes / sizeof *sizes); i++) {
        const float size = sizes[i / 4], terms = i & 2 ? 1 : TERMS;
        bm_view a = random_view(2, TERMS, i & 1), out = random_view(2, 2, false);
        for (int64_t k = 0; k < TERMS; k++)
            *bm_view_at(a, 0, k) = (float)k < terms ? size : 0, *bm_view_at(a, 1, k) = 1;
        assert_true(bm_multiply_as(BM_I16, NULL, 1, a, bm_view_transpose(a), 0, out, &err));
        assert_float_equal(*bm_view_at(out, 1, 1), TERMS, 1e-3 * TERMS);
        if (isfinite(size))
            assert_true(fabsf(*out.data - terms * size * size) <= 1e-3F * terms * size * size);
        else
            assert_false(isfinite(*bm_view_at(out, 0, 1)));
        free(a.data), free(out.data);
    }
}

static bm_view positive_matrix(int64_t n) {
    bm_view x = random_view(50, n, false), square = random_view(n, n, false);
    bm_gram(pool, 1, x, 0, square);
    bm_mirror_lower(pool, square);
    assert_product(bm_view_transpose(x), x, square);
    for (int64_t i = 0; i < n; i++)
        *bm_view_at(square, i, i) += 5;
    free(x.data);
    return square;
}

static void factors_and_solves(void **state) {
    (void)state;
    const int64_t n = 555;
    bm_view square = positive_matrix(n), lower = copy_of(square), alone = copy_of(square);
    assert_true(bm_cholesky(pool, lower) && bm_cholesky(NULL, alone));
    bm_view clean = copy_of(lower);
    clear_upper(clean);
    assert_product(clean, bm_view_transpose(clean), square);

    for (int i = 0; i < 4; i++) {
        bm_view sides = random_view(n, 300, i & 1), solved = copy_of(sides);
        bm_solve_triangular(pool, i & 2 ? bm_view_transpose(lower) : lower, solved);
        assert_product(i & 2 ? bm_view_transpose(clean) : clean, solved, sides);
        free(sides.data);
        free(solved.data);
    }
    assert_same_bits_and_free(lower, alone);
    free(square.data), free(clean.data);
}

static void refuses_what_has_no_factor(void **state) {
    (void)state;
    const float faults[] = {-1e6F, NAN, INFINITY};
    for (int i = 0; i < 3; i++) {
        bm_view square = positive_matrix(200);
        *bm_view_at(square, 190, 7) = faults[i];
        assert_false(bm_cholesky(pool, square));
        free(square.data);
    }
}

enum { THREADS = 300, ROWS = 128, DEPTH = 32768 };

static void square_into_share(void *context, int64_t share, int64_t end) {
    (void)end;
    static atomic_int arrived;
    for (arrived++; arrived < THREADS;)
        sched_yield();
    const bm_view factor = ((bm_view *)context)[0], out = ((bm_view *)context)[1];
    bm_multiply(NULL, 1, factor, bm_view_transpose(factor), 0, bm_view_rows(out, share * factor.rows, factor.rows));
}

/* OpenBLAS has buffers for only so many callers at once. Beyond them it prints, and may crash. */
static void a_crowd_of_threads_multiplies_in_silence(void **state) {
    (void)state;
    bm_error err;
    bm_pool *crowd = bm_pool_new(THREADS, &err);
    FILE *printed = tmpfile();
    assert_true(crowd && printed);
    bm_view factor = random_view(ROWS, DEPTH, false), out = random_view((int64_t)THREADS * ROWS, ROWS, false);
    int standard_error = dup(STDERR_FILENO);
    dup2(fileno(printed), STDERR_FILENO);
    bm_pool_share(crowd, THREADS, 1, square_into_share, (bm_view[]){factor, out});
    dup2(standard_error, STDERR_FILENO);
    close(standard_error);
    assert_int_equal(lseek(fileno(printed), 0, SEEK_END), 0);
    for (int64_t share = 1; share < THREADS; share++)
        assert_memory_equal(out.data, bm_view_at(out, share * ROWS, 0), ROWS * sizeof(float));
    fclose(printed);
    free(factor.data);
    free(out.data);
    bm_pool_free(crowd);
}

static void loading_leaves_the_environment_alone(void **state) {
    (void)state;
    assert_string_equal(getenv("OPENBLAS_NUM_THREADS"), "7");
    assert_int_equal(getenv("OPENBLAS_CORETYPE") != NULL, had_core_type);
    assert_null(getenv("OMP_PROC_BIND"));
}

int main(void) {
    bm_error err;
    setenv("OPENBLAS_NUM_THREADS", "7", 1);
    unsetenv("OMP_PROC_BIND");
    had_core_type = getenv("OPENBLAS_CORETYPE") != NULL;
    if (!bm_algebra_load(&err) || !(pool = bm_pool_new(3, &err)))
        fail_msg("%s", err.message);
    const struct CMUnitTest tests[] = {cmocka_unit_test(products_in_every_layout),
                                       cmocka_unit_test(bf16_products_are_those_of_rounded_operands),
                                       cmocka_unit_test(int16_products_are_near_the_exact_ones),
                                       cmocka_unit_test(every_variant_of_int16_products_keeps_to_its_edges),
                                       cmocka_unit_test(int16_products_keep_any_size_and_pass_on_what_is_not_finite),
                                       cmocka_unit_test(any_part_of_a_packed_square_multiplies),
                                       cmocka_unit_test(factors_and_solves),
                                       cmocka_unit_test(refuses_what_has_no_factor),
                                       cmocka_unit_test(a_crowd_of_threads_multiplies_in_silence),
                                       cmocka_unit_test(loading_leaves_the_environment_alone)};
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    bm_pool_free(pool);
    return failures;
}
