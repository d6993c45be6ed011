/* A self-describing file as a recipe. Its header gives each tensor's type, and nothing more of it is read. */
#pragma once

#include "plan/plan.h"

/* Takes the store into the options, with its format, its preset and its commonest type. */
void bm_typed_recipe_adopt(bm_plan_options *options, bm_store *store);

/* The file's tensor that stands for the weight, or NULL. */
const bm_tensor *bm_typed_recipe_find(const bm_plan *plan, const bm_weight *weight);

/* `keep` for a type that bitmill does not write. */
bm_scheme bm_tensor_scheme(const bm_tensor *tensor);

/* Once the rules have spoken: refuses the types that bitmill does not write, and warns where the two models differ. */
bool bm_typed_recipe_vet(const bm_plan *plan, bm_observer *observer, bm_error *err);
