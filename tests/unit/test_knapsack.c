#include "unit.h"

#include "engine/random.h"
#include "plan/knapsack.h"

#include <math.h>

enum { UNITS = 60, OPTIONS = 6, LARGEST_UNIT = 8, MOST_BYTES = UNITS * LARGEST_UNIT * (OPTIONS + 1) };

/* As real units: each bit costs the same and leaves about a fifth of the damage, and sensitivities differ widely. */
static void draw(bm_unit *unit, uint64_t *seed) {
    int64_t size = 1 + (int64_t)(LARGEST_UNIT * bm_random(seed));
    double sensitivity = exp(5 * bm_random(seed));
    *unit = (bm_unit){.count = OPTIONS};
    for (int i = 0; i < OPTIONS; i++)
        unit->options[i] =
            (bm_option){.bytes = size * (i + 2), .damage = sensitivity * pow(0.2, i) * (0.5 + bm_random(seed))};
    bm_unit_prune(unit);
}

static double least_damage(const bm_units *units, int64_t budget) {
    static double best[MOST_BYTES + 1];
    memset(best, 0, sizeof best);
    for (const bm_unit *unit = units->items; unit < units->items + units->count; unit++) {
        for (int64_t bytes = budget; bytes >= 0; bytes--) {
            best[bytes] = INFINITY;
            for (const bm_option *option = unit->options; option < unit->options + unit->count; option++)
                if (option->bytes <= bytes)
                    best[bytes] = fmin(best[bytes], best[bytes - option->bytes] + option->damage);
        }
    }
    return best[budget];
}

static void test_it_is_within_the_budget_and_near_the_optimum(void **state) {
    (void)state;
    static bm_unit items[UNITS];
    bm_units units = {items, UNITS, UNITS};
    uint64_t seed = 1;
    for (int round = 0; round < 40; round++) {
        for (int i = 0; i < UNITS; i++)
            draw(&items[i], &seed);
        int64_t budget = (int64_t)((double)bm_units_bytes(&units) * (1 + 2 * bm_random(&seed)));
        bm_units_solve(&units, budget);
        assert_true(bm_units_bytes(&units) <= budget);
        assert_true(bm_units_damage(&units) <= 1.01 * least_damage(&units, budget));
    }
}

static void test_pruning_keeps_only_what_pays(void **state) {
    (void)state;
    bm_unit unit = {.count = 4,
                    .options = {{.bytes = 9, .damage = 1},
                                {.bytes = 4, .damage = 5},
                                {.bytes = 6, .damage = 5},
                                {.bytes = 4, .damage = 7}}};
    bm_unit_prune(&unit);
    assert_int_equal(unit.count, 2);
    assert_true(unit.options[0].bytes == 4 && unit.options[0].damage == 5 && unit.options[1].bytes == 9);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_it_is_within_the_budget_and_near_the_optimum),
                                       cmocka_unit_test(test_pruning_keeps_only_what_pays)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
