/* The steps of bm_plan_make, in order. Private to this folder. */
#pragma once

#include "plan/plan.h"

/* Who decided. A rule's rank is BM_RANK_RULES plus its index. */
enum { BM_RANK_DEFAULT, BM_RANK_RECIPE, BM_RANK_RULES, BM_RANK_FORCED = INT32_MAX };

/* describe.c: the metadata of a self-describing container, which counts in its size; and its name and number. */
bool bm_plan_describe(bm_plan *plan, bm_observer *observer, bm_error *err);
bool bm_plan_label(bm_plan *plan, bm_placement *placement, bm_error *err);

/* The chat template in its index file, if that is to be kept. */
bool bm_plan_write_chat(bm_plan *plan, bm_observer *observer, bm_error *err);

/* choose.c: each weight's wish, from defaults, the recipe or an allocator, and then the rules. */
bool bm_plan_choose(bm_plan *plan, bm_observer *observer, bm_error *err);

/* convert.c: the wishes of a conversion, and its main scheme, in place of the defaults. */
bool bm_plan_choose_conversion(bm_plan *plan, bm_error *err);

/* fit.c: replaces the wishes that no rule fixed by those that best fill the target. */
bool bm_plan_fit(bm_plan *plan, bm_observer *observer, bm_error *err);

/* settle.c: from wishes to schemes that the format can store and on which units agree. */
bool bm_plan_settle(bm_plan *plan, bm_observer *observer, bm_error *err);

/* Whether the format can store the weight so. If not, the error says why, without naming it. */
bool bm_plan_can_store(const bm_plan *plan, const bm_weight *weight, bm_scheme scheme, bm_error *err);

/* The same with the source's codes and scales. */
bool bm_plan_can_keep(const bm_plan *plan, const bm_weight *weight, bm_scheme scheme, bm_error *err);

/* What to ask the format for a matrix. `kept` is as in bm_request. */
bm_request bm_plan_request(const bm_plan *plan, const bm_module *module, bm_scheme scheme, const bm_encoding *kept);

/* items.c: the output's modules under the format's names. */
bool bm_plan_list_items(bm_plan *plan, bm_error *err);

/* layout.c: their tensors, files and offsets. */
bool bm_plan_lay_out(bm_plan *plan, bm_error *err);

/* documents.c: the config and manifests, and whether the runtime would load it all. */
bool bm_plan_compose(bm_plan *plan, bm_observer *observer, bm_error *err);

/* refusals.c: refuses as unsound a plan that drops what loaders need, or that quantizes nothing. */
bool bm_plan_vet(const bm_plan *plan, bm_observer *observer, bm_error *err);

/* verdict.c: without --runtime, finds whether the weights that are kept call for another than the format's usual one.
 */
void bm_plan_choose_runtime(bm_plan *plan);

/* coverage.c: refuses as unsound a plan that keeps most of the layers' weights in floats unasked. */
bool bm_plan_vet_coverage(const bm_plan *plan, bm_observer *observer, bm_error *err);

/* verdict.c: refuses as unsound an output that would not load. */
bool bm_plan_consult_runtimes(bm_plan *plan, const bm_contents *contents, bm_observer *observer, bm_error *err);

/* remarks.c: what the user should know, before planning and after it. */
void bm_plan_remark_on_source(const bm_plan *plan, bm_observer *observer);
void bm_plan_remark_on_output(const bm_plan *plan, bm_observer *observer);

/* ---- What several steps ask ---- */

/* The runtime that was asked about, or else the format's usual one or its stand-in. NULL if no stock one loads the
 * format, or if the usual one has no such model. */
const bm_runtime *bm_plan_runtime(const bm_plan *plan);

static inline bm_target bm_plan_target(const bm_plan *plan, const bm_runtime *runtime) {
    int ranks = plan->options->ranks;
    return (bm_target){runtime, plan->format, plan->source->family, plan->source->config, ranks ? ranks : 1};
}

/* Undoes the listing of items and their layout. */
void bm_plan_forget_layout(bm_plan *plan);

/* Whether the output goes without this whole part of the model, so that its config must not promise it. */
bool bm_plan_leaves_out(const bm_plan *plan, bm_role role);

/* Drops the weights for which the output has no place. */
void bm_plan_drop_homeless(bm_plan *plan, bm_observer *observer);

/* Gives for each weight the first weight of its unit; where experts are stacked, a stack is one. The caller frees it.
 */
int32_t *bm_plan_find_units(const bm_plan *plan, bm_error *err);

/* Whether the weight is a gate that nothing has decided on, which takes the scheme of what it is fused with. */
static inline bool bm_plan_follows_unit(const bm_plan *plan, size_t index) {
    return plan->source->weights.items[index].module.role == BM_ROLE_GATE &&
           plan->choices[index].rank == BM_RANK_DEFAULT;
}

/* Whether it is F32 on purpose, as any F32 tensor of a 16-bit model is, or of a use that is unknown. Only a rule casts
 * it. */
bool bm_plan_is_precise(const bm_plan *plan, const bm_weight *weight);

/* Whether bm_plan_runtime, if there is one, takes the weight in this scheme on so many GPUs. */
bool bm_plan_would_load(const bm_plan *plan, const bm_weight *weight, bm_scheme scheme, int ranks);

/* What `keep` stores. A quantized module stays so wherever the format can hold its codes and scales, and the runtime
 * loads them. */
bm_scheme bm_plan_kept_form(const bm_plan *plan, const bm_weight *weight);

/* The runtime that was named or that the model calls for, if it runs towers under a naming; otherwise NULL. */
static inline const bm_runtime *bm_plan_tower_runtime(const bm_plan *plan) {
    const bm_runtime *runtime = plan->stand_in ? plan->stand_in : plan->options->runtime;
    return bm_runtime_runs_towers(runtime) ? runtime : NULL;
}

/* The matrix's tensor, or its stack's, as that convention names it. */
bm_name bm_plan_name_under(const bm_plan *plan, const bm_convention *convention, const bm_module *module);

/* Whether the source is self-describing and the output is not, so that what was widened to F32 for it is narrowed. */
static inline bool bm_plan_exports(const bm_plan *plan) {
    return plan->source->store->container->self_describing && !plan->format->container->self_describing;
}

/* A key of that runtime's section of the family's file. */
static inline bool bm_plan_tower_flag(const bm_plan *plan, const char *key) {
    const bm_runtime *runtime = bm_plan_tower_runtime(plan);
    return runtime && bm_targets_flag(&plan->source->family->targets, bm_runtime_name(runtime), key);
}

/* The naming that the weight is written under. A tower that the runtime never opens keeps its published names. */
static inline const bm_naming *bm_plan_naming_of(const bm_plan *plan, const bm_weight *weight) {
    bm_role role = weight->module.role;
    bool opened = !bm_role_is_tower(role) || (bm_role_is_sense(role) && bm_plan_tower_runtime(plan));
    return opened ? bm_plan_naming(plan) : NULL;
}

/* Whether the weight is set aside, in a file that the runtime never opens. */
static inline bool bm_plan_sets_aside(const bm_plan *plan, const bm_weight *weight) {
    return bm_plan_naming(plan) && !bm_plan_naming_of(plan, weight);
}

/* Whether it is set aside in its source's own encoding, which the format lacks, so as not to be widened. */
bool bm_plan_keeps_foreign(const bm_plan *plan, const bm_weight *weight);

/* Whether the weight is in that set of its naming. */
static inline bool bm_plan_names_in(const bm_plan *plan, const bm_weight *weight, bm_naming_set set) {
    const bm_naming *naming = bm_plan_naming_of(plan, weight);
    return naming && bm_naming_has(naming, set, bm_module_tensor(&weight->module).text);
}

/* Whether its naming cuts the matrix between its rows, by a rule of "halves". */
static inline bool bm_plan_cuts_in_two(const bm_plan *plan, const bm_weight *weight) {
    return bm_naming_path(bm_plan_naming_of(plan, weight), &weight->module, 1) &&
           !bm_plan_names_in(plan, weight, BM_NAMING_LATENT);
}

/* Whether it splits the matrix by head. */
static inline bool bm_plan_halves(const bm_plan *plan, const bm_weight *weight) {
    return bm_naming_path(bm_plan_naming_of(plan, weight), &weight->module, 1) && !bm_plan_cuts_in_two(plan, weight) &&
           !bm_plan_tower_flag(plan, "whole_latent");
}

/* Whether the runtime builds a head, and fills it with the embedding's codes whatever is stored. */
static inline bool bm_plan_copies_head(const bm_plan *plan) {
    return bm_plan_tower_flag(plan, "copies_head");
}

static inline bool bm_plan_needs_head(const bm_plan *plan) {
    return bm_plan_naming(plan) && bm_plan_naming(plan)->needs_head;
}

/* How a naming cuts a matrix by head: `rows[0]` rows for keys, to be transposed, and then `rows[1]` for values. */
typedef struct bm_latent_split {
    int64_t heads, rows[2];
} bm_latent_split;

/* `heads` is 0 if the weight is not cut. */
bool bm_plan_latent_split(const bm_plan *plan, const bm_weight *weight, bm_latent_split *split, bm_error *err);

/* For a K or V scale of an FP8 cache, the length of its attention module's name, and in `which` 0 or 1. Otherwise 0. */
size_t bm_kv_scale_owner(const bm_module *module, int *which);
