#include "model/arithmetic.h"

#include "base/pattern.h"
#include "base/sizes.h"

#include <math.h>

/* Settings that say nothing beyond those that are worked out from them, as globs. */
static const char *const SPENT[] = {"*rope.theta",          "*rope.share",   "*rope.*length", "*rope.scaling.*",
                                    "*rope.type",           "*rope.alpha",   "*rope.factor",  "*rope.divisors",
                                    "*rope.rounded_ramp",   "*.scale_width", "*.expansion",   "experts.shared.count",
                                    "experts.shared.width", "model.longest", "*.scope"};

bool bm_arithmetic_agrees(const bm_json *a, const bm_json *b) {
    double x = bm_json_real(a, NAN), y = bm_json_real(b, NAN);
    if (bm_json_type_of(a) != BM_JSON_ARRAY) /* a divisor of BM_STILL leaves a frequency that is all but 0 */
        return fabs(x - y) <= 1e-5 * fabs(x) + 1 / BM_STILL || bm_json_equal(a, b);
    for (size_t i = 0; i < bm_json_count(a); i++)
        if (!bm_arithmetic_agrees(bm_json_at(a, i), bm_json_at(b, i)))
            return false;
    return bm_json_count(a) == bm_json_count(b);
}

static bool is_spent(const char *key) {
    for (size_t i = 0; i < BM_COUNT(SPENT); i++)
        if (bm_glob_match(SPENT[i], key))
            return true;
    return false;
}

const char *bm_arithmetic_difference(const bm_json *a, const bm_json *b, const char *after) {
    for (int side = 0; side < 2; side++)
        for (bm_json_member m = bm_json_first(side ? b : a); m.key; m = bm_json_next(m)) {
            if (!after && !(side && bm_json_has(a, m.key)) && !is_spent(m.key) &&
                !bm_arithmetic_agrees(m.value, bm_json_get(side ? a : b, m.key)))
                return m.key;
            after = bm_equal(after, m.key) ? NULL : after;
        }
    return NULL;
}
