#include "plan/damage.h"

#include "base/sizes.h"
#include "scheme/noise.h"

#include <math.h>
#include <stdlib.h>

/* What all the matrices of a role cost together at affine4-g64, in a model of middling size. A layer's routed experts
 * count as one MLP: each is used by only its share of the tokens, so a byte spent there buys that much less. */
static const double ROLE_DAMAGE[BM_ROLE_COUNT] = {
    [BM_ROLE_EMBEDDING] = 0.005, [BM_ROLE_ATTENTION] = 0.040, [BM_ROLE_LINEAR_ATTENTION] = 0.040,
    [BM_ROLE_INDEXER] = 0.005,   [BM_ROLE_GATE] = 0.010,      [BM_ROLE_MLP] = 0.060,
    [BM_ROLE_ROUTER] = 0.020,    [BM_ROLE_EXPERT] = 0.040,    [BM_ROLE_SHARED_EXPERT] = 0.020,
    [BM_ROLE_HEAD] = 0.025};

/* Values and a projection's outputs pass straight into the stream; queries and keys only move a softmax. */
static double share_within_role(const bm_module *module) {
    char first = *bm_after_last(module->name, '.');
    if (module->projection != BM_NO_PROJECTION)
        return module->projection == BM_DOWN ? 1.5 : 1;
    return module->writes_residual                            ? 1.5
           : first == 'v'                                     ? 2
           : first == 'q' && module->rows <= 2 * module->cols ? 0.5
                                                              : 1;
}

/* The first layers' errors pass through all the others, and the last ones' go straight to the head. */
static double share_by_depth(int32_t layer, int32_t layers) {
    return layer < 0 ? 1 : 0.8 + 1.5 * exp(-layer / 1.5) + 1.5 * exp(-(layers - 1 - layer) / 1.5);
}

bool bm_sensitivity_by_rule(const bm_source *source, double *sensitivity, bm_error *err) {
    /* By layer and role; the first row is for what lies outside the layers. */
    double(*totals)[BM_ROLE_COUNT] = bm_allocate_zeroed(source->layer_count + 1, sizeof *totals, err);
    if (!totals)
        return false;
    for (size_t i = 0; i < source->weights.count; i++) {
        const bm_module *module = &source->weights.items[i].module;
        sensitivity[i] = module->is_matrix ? share_within_role(module) : 0;
        totals[module->layer + 1][module->role] += sensitivity[i];
    }
    for (size_t i = 0; i < source->weights.count; i++) {
        const bm_weight *weight = &source->weights.items[i];
        const bm_module *module = &weight->module;
        double damage =
            ROLE_DAMAGE[module->role] + (source->tied && weight == source->embedding ? ROLE_DAMAGE[BM_ROLE_HEAD] : 0);
        if (module->is_matrix)
            sensitivity[i] *= damage * share_by_depth(module->layer, source->layer_count) /
                              totals[module->layer + 1][module->role] / (module->layer < 0 ? 1 : source->layer_count);
    }
    free(totals);
    return true;
}

double bm_weight_damage(const bm_plan *plan, const bm_weight *weight, bm_scheme scheme) {
    if (bm_scheme_same_values(scheme, bm_weight_scheme(weight)))
        return 0;
    return plan->sensitivity[weight - plan->source->weights.items] *
           bm_scheme_noise(scheme, plan->options->sensitivity_is_tuned);
}

double bm_plan_damage(const bm_plan *plan) {
    double damage = 0;
    for (size_t i = 0; i < plan->source->weights.count; i++)
        damage += bm_plan_weight_damage(plan, &plan->source->weights.items[i]);
    return damage;
}
