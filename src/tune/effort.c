#include "tune/effort.h"

#include "base/text.h"

/* An unfinished folder's file of gradients is laid out by the blocks here. */
#define WITH_GRADIENTS                                                                                    \
    .whole_damage = true, .gradients = true, .token_cap = 1000, .token_floor = 0.1F, .token_power = 0.6F, \
    .damping = 0.6F, .cancelling = 0.7F, .cancel_damping = 1.5F, .gradient_power = 1, .row_damping = 1,   \
    .dense = {.block = 1024, .turns = 32}, .expert = {.block = 256, .turns = 8}, .filler_rows = 512

static const bm_effort FAST = {.name = "fast"};
static const bm_effort NORMAL = {.name = "normal", WITH_GRADIENTS};
static const bm_effort HIGH = {.name = "high", .trains = true, WITH_GRADIENTS};

const bm_effort *const BM_EFFORTS[] = {&NORMAL, &FAST, &HIGH, NULL};

const bm_effort *bm_effort_find(const char *name, bm_error *err) {
    for (const bm_effort *const *effort = BM_EFFORTS; *effort; effort++)
        if (!name || bm_equal(name, (*effort)->name))
            return *effort;
    bm_error_set(err, BITMILL_ERROR_USAGE, "expected one of " BM_EFFORT_CHOICES ", not '%.100s'", name);
    return NULL;
}
