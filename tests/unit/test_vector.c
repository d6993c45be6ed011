#include "unit.h"

#include "matrix/vector.h"

#include <float.h>
#include <math.h>

static void exponentials_are_close_over_the_whole_range(void **state) {
    (void)state;
    enum { COUNT = 17001 };
    static float x[COUNT], y[COUNT];
    for (int i = 0; i < COUNT; i++)
        x[i] = (float)(i - 8600) / 100;
    BM_PORTABLE.exponentiate(y, x, 0, COUNT);
    for (int i = 0; i < COUNT; i++)
        assert_true(fabs(y[i] / exp((double)x[i]) - 1) < 2 * FLT_EPSILON);
}

static void a_masked_logit_gets_nothing_and_a_nan_spreads(void **state) {
    (void)state;
    float x[] = {-INFINITY, 1000, 1000, -1e30F}, spoiled[] = {1, NAN, 2};
    bm_softmax(&BM_PORTABLE, x, 4, -INFINITY);
    assert_memory_equal(x, ((float[]){0, 0.5F, 0.5F, 0}), sizeof x);
    bm_softmax(&BM_PORTABLE, spoiled, 3, -INFINITY);
    assert_true(isnan(spoiled[0]) && isnan(spoiled[2]));
}

static void a_sink_takes_its_share(void **state) {
    (void)state;
    float x[] = {3, 3, 3};
    bm_softmax(&BM_PORTABLE, x, 3, 3);
    assert_true(x[0] == 0.25F && x[2] == 0.25F);
}

static void the_largest_and_the_peak_pass_over_nans(void **state) {
    (void)state;
    const float x[] = {-3, NAN, -0.5F, -NAN, -7};
    assert_true(BM_PORTABLE.largest(x, 5) == -0.5F);
    assert_true(BM_PORTABLE.largest(x, 0) == -INFINITY);
    assert_true(BM_PORTABLE.peak(x, 5) == 7);
}

static void the_earlier_of_equals_is_chosen_first(void **state) {
    (void)state;
    float places[3];
    bm_choose_largest((float[]){1, 5, 2, 5, -INFINITY, 2, 0}, 7, 3, places);
    assert_memory_equal(places, ((float[]){1, 3, 2}), sizeof places);
    bm_choose_largest((float[]){NAN, NAN, NAN, NAN}, 4, 3, places);
    assert_memory_equal(places, ((float[]){0, 1, 2}), sizeof places);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(exponentials_are_close_over_the_whole_range),
        cmocka_unit_test(a_masked_logit_gets_nothing_and_a_nan_spreads),
        cmocka_unit_test(a_sink_takes_its_share),
        cmocka_unit_test(the_largest_and_the_peak_pass_over_nans),
        cmocka_unit_test(the_earlier_of_equals_is_chosen_first),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
