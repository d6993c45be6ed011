/* The damage that a plan is predicted to do, as KL divergence in nats a token: each weight's sensitivity times its
 * scheme's noise. Measured sensitivities make it an estimate; those by rule make it good only for comparing. */
#pragma once

#include "plan/plan.h"

/* Fills one number for each of the source's weights, from roles, depths and sizes alone. */
bool bm_sensitivity_by_rule(const bm_source *source, double *sensitivity, bm_error *err);

/* Of storing the weight so. Nothing is lost where the source has that scheme already. */
double bm_weight_damage(const bm_plan *plan, const bm_weight *weight, bm_scheme scheme);

static inline double bm_plan_weight_damage(const bm_plan *plan, const bm_weight *weight) {
    const bm_choice *choice = bm_plan_choice(plan, weight);
    return choice->dropped ? 0 : bm_weight_damage(plan, weight, choice->scheme);
}

double bm_plan_damage(const bm_plan *plan);

typedef struct bm_curve_point {
    int64_t file_bytes;
    double damage;
} bm_curve_point;

typedef BM_LIST(bm_curve_point) bm_curve;

/* Appends the least damage at each size, smallest first, that the plan's format, runtime and rules allow. */
bool bm_plan_curve(const bm_plan *plan, bm_curve *curve, bm_error *err);
