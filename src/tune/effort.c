#include "tune/effort.h"

#include "base/text.h"

const bm_effort BM_EFFORT_FAST = {.name = "fast"};

/* An unfinished folder's file of gradients is laid out by the blocks here. */
const bm_effort BM_EFFORT_NORMAL = {.name = "normal",
                                    .whole_damage = true,
                                    .gradients = true,
                                    .token_cap = 1000,
                                    .token_floor = 0.1F,
                                    .token_power = 0.6F,
                                    .damping = 0.6F,
                                    .cancelling = 0.7F,
                                    .cancel_damping = 1.5F,
                                    .gradient_power = 1,
                                    .row_damping = 1,
                                    .dense = {.block = 1024, .waves = 32},
                                    .expert = {.block = 256, .waves = 8},
                                    .filler_rows = 512};

const bm_effort *bm_effort_find(const char *name, bm_error *err) {
    if (!name || bm_equal(name, BM_EFFORT_NORMAL.name))
        return &BM_EFFORT_NORMAL;
    if (bm_equal(name, BM_EFFORT_FAST.name))
        return &BM_EFFORT_FAST;
    if (bm_equal(name, "high"))
        bm_error_set(err, BITMILL_ERROR_USAGE,
                     "this bitmill has no effort high, which would train the scales; use normal");
    else
        bm_error_set(err, BITMILL_ERROR_USAGE, "expected one of " BM_EFFORT_CHOICES ", not '%.100s'", name);
    return NULL;
}
