#include "base/quantity.h"
#include "base/sizes.h"
#include "format/list.h"
#include "plan/steps.h"

#include <stdlib.h>

enum { SMALLEST_AFFINE_GROUP = 32 };

bool bm_plan_latent_split(const bm_plan *plan, const bm_weight *weight, bm_latent_split *split, bm_error *err) {
    const bm_source *source = plan->source;
    *split = (bm_latent_split){0};
    if (!bm_plan_halves(plan, weight))
        return true;
    *split = (bm_latent_split){
        bm_source_setting(source, "num_attention_heads", 0),
        {bm_source_setting(source, "qk_nope_head_dim", 0), bm_source_setting(source, "v_head_dim", 0)}};
    return (split->rows[0] && split->rows[1] &&
            split->heads * (split->rows[0] + split->rows[1]) == weight->module.rows) ||
           bm_fail(err, BITMILL_ERROR_INPUT,
                   "%s: %s has %s rows; expected num_attention_heads x (qk_nope_head_dim + v_head_dim) of config.json",
                   source->store->path, weight->module.name, bm_show_count(weight->module.rows).text);
}

static bool loads_as_published(const bm_plan *plan, const bm_weight *weight, bm_scheme scheme, bm_error *err) {
    const bm_family *family = plan->source->family;
    const bm_module *module = &weight->module;
    bool has_loaders = bm_format_runtime(plan->format) || plan->format == bm_format_of_floats();
    if (scheme.decoded) {
        bool restacked = module->block && has_loaders && bm_family_publishes_stacks(family);
        return !(restacked || bm_family_has(family, BM_SET_TRANSPOSED, bm_module_tensor(module).text)) ||
               bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                       "its loaders take floats only stacked or transposed, which \":decoded\" does not write; "
                       "quantize without it, and convert the result to dense");
    }
    return !(has_loaders && plan->source->tied && weight == plan->source->embedding) ||
           bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                   "the head is tied to it, and outside MLX loaders cannot share a packed embedding");
}

/* Whether the model's loaders could take the weight in this scheme, whatever the format holds. */
static bool family_allows(const bm_plan *plan, const bm_weight *weight, bm_scheme scheme, bm_error *err) {
    const bm_naming *naming = bm_plan_naming_of(plan, weight);
    if (!naming)
        return plan->source->as_stored || loads_as_published(plan, weight, scheme, err);
    const bm_convention *convention = naming->convention;
    if (scheme.decoded || weight->module.block)
        return true;
    if (weight->module.role == BM_ROLE_HEAD && convention->plain_head_key &&
        bm_json_get_boolean(plan->source->text_config, convention->plain_head_key, false))
        return bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                       "config.json sets \"%s\", so %s would divide the head's packed codes by their norm",
                       convention->plain_head_key, convention->runtime);
    return !bm_plan_names_in(plan, weight, BM_NAMING_FLOAT) ||
           bm_fail(err, BITMILL_ERROR_UNSUPPORTED, "%s holds it as a plain parameter, which cannot be quantized",
                   bm_role_is_sense(weight->module.role) ? convention->tower_target : convention->runtime);
}

bm_request bm_plan_request(const bm_plan *plan, const bm_module *module, bm_scheme scheme, const bm_encoding *kept) {
    bool has_bias = scheme.kind == BM_NVFP4 && plan->format->container->self_describing &&
                    bm_source_find(plan->source, bm_name_of("%s.bias", module->name).text);
    return (bm_request){module,      module->rows, module->cols,    scheme,  plan->base,
                        plan->dtype, kept,         &plan->metadata, has_bias};
}

static bool can_store(const bm_plan *plan, const bm_weight *weight, bm_scheme scheme, const bm_encoding *kept,
                      bm_error *err) {
    const bm_module *module = &weight->module;
    bm_request request = bm_plan_request(plan, module, scheme, kept);
    bm_encoding encoding;
    bm_latent_split split;
    if (!family_allows(plan, weight, scheme, err) || !bm_plan_latent_split(plan, weight, &split, err))
        return false;
    bm_request keys = request;
    keys.rows = module->cols;
    keys.cols = split.rows[0];
    return plan->format->encode(&request, &encoding, err) &&
           (!split.heads || plan->format->encode(&keys, &encoding, err));
}

bool bm_plan_can_store(const bm_plan *plan, const bm_weight *weight, bm_scheme scheme, bm_error *err) {
    return can_store(plan, weight, scheme, NULL, err);
}

bool bm_plan_can_keep(const bm_plan *plan, const bm_weight *weight, bm_scheme scheme, bm_error *err) {
    return can_store(plan, weight, scheme, &weight->stored->encoding, err);
}

bool bm_plan_would_load(const bm_plan *plan, const bm_weight *weight, bm_scheme scheme, int ranks) {
    const bm_module *module = &weight->module;
    bm_target target = bm_plan_target(plan, bm_plan_runtime(plan));
    target.ranks = ranks;
    int64_t stack = plan->format->experts == BM_EXPERTS_SEPARATE ? 0 : module->stack;
    bm_entry entry = {module->name, module, scheme, stack, module->rows, module->cols};
    bm_error ignored;
    return !target.runtime || bm_target_accepts(&target, &entry, &ignored);
}

size_t bm_kv_scale_owner(const bm_module *module, int *which) {
    size_t length = strlen(module->name), owner = 0;
    const bm_format *format = NULL;
    for (size_t i = 0; !module->is_matrix && bm_ends_with(module->name, "_scale") && (format = bm_format_at(i)); i++) {
        for (int side = 0; side < 2 && format->kv_scales[side]; side++) {
            bm_name ending = bm_name_of(".%s", format->kv_scales[side]);
            size_t rest = length - strlen(ending.text);
            if (bm_ends_with(module->name, ending.text) && (!owner || rest < owner)) {
                owner = rest;
                *which = side;
            }
        }
    }
    return owner;
}

/* Why the output has no place for the weight, or NULL. */
static const char *homeless(const bm_plan *plan, const bm_weight *weight) {
    const bm_source *source = plan->source;
    int which = 0;
    if (bm_kv_scale_owner(&weight->module, &which) && !plan->fp8_kv_cache)
        return "the output has no FP8 KV cache";
    if (plan->format->convention && !plan->format->convention->aside_file && bm_role_is_tower(weight->module.role))
        return bm_role_is_sense(weight->module.role)
                   ? "the file holds the language model alone (images and sound need an mmproj file)"
                   : "the file holds the language model alone";
    if (!bm_plan_naming_of(plan, weight) || weight->module.block)
        return NULL;
    if (weight == source->head && source->tied && !bm_plan_needs_head(plan))
        return "it is tied to the embedding";
    return bm_plan_names_in(plan, weight, BM_NAMING_DROP) ? "the runtime computes it anew, or has it among its settings"
                                                          : NULL;
}

void bm_plan_drop_homeless(bm_plan *plan, bm_observer *observer) {
    bm_tally dropped = {0};
    const char *first_reason = NULL;
    for (size_t i = 0; i < plan->source->weights.count; i++) {
        const char *reason = plan->choices[i].dropped ? NULL : homeless(plan, &plan->source->weights.items[i]);
        if (!reason)
            continue;
        plan->choices[i] = (bm_choice){.reason = reason, .dropped = true, .rank = BM_RANK_FORCED};
        first_reason = first_reason ? first_reason : reason;
        bm_tally_add(&dropped, plan->source->weights.items[i].module.name);
    }
    if (dropped.count)
        bm_note(observer, "left out, as %s: %s", first_reason, bm_tally_show(&dropped).text);
}

/* ---- Units ---- */

int32_t *bm_plan_find_units(const bm_plan *plan, bm_error *err) {
    const bm_source *source = plan->source;
    int32_t *units = bm_allocate((int64_t)source->weights.count, sizeof *units, err);
    bm_map firsts = {0};
    for (size_t i = 0; units && i < source->weights.count; i++) {
        const bm_module *module = &source->weights.items[i].module;
        const char *unit = plan->format->fuses_units                       ? module->fused
                           : module->joined && bm_plan_tower_runtime(plan) ? module->joined
                           : plan->format->experts != BM_EXPERTS_SEPARATE  ? module->stacked
                                                                           : NULL;
        bool member = unit && module->is_matrix && !plan->choices[i].dropped;
        int64_t first = member ? bm_map_get(&firsts, unit) : -1;
        units[i] = (int32_t)(first < 0 ? (int64_t)i : first);
        if (member && first < 0 && !bm_map_put(&firsts, unit, (int64_t)i, err)) {
            free(units);
            units = NULL;
        }
    }
    bm_map_free(&firsts);
    return units;
}

static bool outranks(const bm_choice *a, const bm_choice *b) {
    return a->rank != b->rank ? a->rank > b->rank : bm_scheme_width(a->wish) > bm_scheme_width(b->wish);
}

static void follow(bm_choice *choice, const bm_choice *leader, const bm_weight *weight, bm_tally *changed) {
    if (bm_scheme_equal(choice->wish, leader->wish))
        return;
    if (bm_scheme_is_quantized(choice->wish) || bm_scheme_is_quantized(leader->wish))
        bm_tally_add(changed, weight->module.name);
    *choice = *leader;
}

/* A tiny gate is no reason to keep the large matrices that it is fused with in floats. */
static void lead_gates(bm_plan *plan, const int32_t *units) {
    for (size_t i = 0; i < plan->source->weights.count; i++)
        if (bm_plan_follows_unit(plan, (size_t)units[i]) && !bm_plan_follows_unit(plan, i))
            plan->choices[units[i]] = plan->choices[i];
    for (size_t i = 0; i < plan->source->weights.count; i++)
        if (bm_plan_follows_unit(plan, i))
            plan->choices[i] = plan->choices[units[i]];
}

/* Every member takes the wish of the latest rule among them, or where one rule gave several, the widest. */
static bm_tally unite(bm_plan *plan, const int32_t *units) {
    const bm_weight *weights = plan->source->weights.items;
    bm_tally changed = {0};
    for (size_t i = 0; i < plan->source->weights.count; i++) {
        bm_choice *first = &plan->choices[units[i]];
        if (outranks(&plan->choices[i], first)) {
            follow(first, &plan->choices[i], &weights[units[i]], &changed);
            first->rank = plan->choices[i].rank;
        }
    }
    for (size_t i = 0; i < plan->source->weights.count; i++)
        follow(&plan->choices[i], &plan->choices[units[i]], &weights[i], &changed);
    return changed;
}

/* ---- What the format can store ---- */

static bool fail_unstorable(const bm_plan *plan, const bm_weight *weight, const bm_choice *choice, bm_error *err) {
    return bm_fail_within(err, "%s: %s cannot be %s in %s, as %s asks",
                          bm_store_file_of(plan->source->store, weight->stored->parts[0]), weight->module.name,
                          bm_scheme_show(choice->wish).text, plan->format->name,
                          choice->rank == BM_RANK_DEFAULT ? "the main scheme" : choice->reason);
}

/* What the family's file has against the wish in a runtime that is to load the output, if floats are the remedy. */
static const bm_limit *float_limit(const bm_plan *plan, const bm_module *module, bm_scheme wish, bm_target *target) {
    const bm_runtime *asked = plan->options->runtime ? plan->options->runtime : bm_plan_tower_runtime(plan);
    for (size_t i = 0; (target->runtime = asked ? (i ? NULL : asked) : bm_format_runtime_at(plan->format, i)); i++) {
        const bm_limit *limit = bm_target_limit(target, module, wish);
        if (limit && limit->keeps_floats)
            return limit;
    }
    return NULL;
}

/* What the user or a recipe for this format asked for by name stands, and the runtime's verdict then refuses it. */
static void keep_floats(bm_plan *plan, bm_observer *observer) {
    bm_tally kept = {0};
    bm_name cause = {{0}};
    bm_target target = bm_plan_target(plan, NULL);
    for (size_t i = 0; i < plan->source->weights.count; i++) {
        const bm_module *module = &plan->source->weights.items[i].module;
        bm_choice *choice = &plan->choices[i];
        bool named = choice->demanded || (choice->entry && plan->options->recipe_format == plan->format);
        const bm_limit *limit = choice->dropped || named || !bm_scheme_is_packed(choice->wish)
                                    ? NULL
                                    : float_limit(plan, module, choice->wish, &target);
        if (!limit)
            continue;
        if (!kept.count)
            cause = bm_name_of("%s: %s", bm_runtime_release(target.runtime), limit->why);
        bm_tally_add(&kept, module->name);
        *choice = (bm_choice){.reason = "the runtime does not load it so", .rank = BM_RANK_FORCED};
    }
    if (kept.count)
        bm_note(observer, "%s: not quantized, for %s", bm_tally_show(&kept).text, cause.text);
}

/* A rule for a whole tower is not refused for the few matrices that no rule could quantize: most towers have some. */
static bool is_beyond_any_scheme(const bm_plan *plan, const bm_weight *weight) {
    return bm_role_is_sense(weight->module.role) && bm_plan_naming_of(plan, weight) &&
           (weight->module.cols % SMALLEST_AFFINE_GROUP || bm_plan_names_in(plan, weight, BM_NAMING_FLOAT));
}

/* A group size that someone chose is never changed or passed over; a default gives way. */
static bool keep_unstorable(bm_plan *plan, bm_observer *observer, bm_error *err) {
    bm_tally kept = {0};
    bm_error first_cause = {0};
    size_t stored = 0, first = 0;
    for (size_t i = 0; i < plan->source->weights.count; i++) {
        const bm_weight *weight = &plan->source->weights.items[i];
        bm_choice *choice = &plan->choices[i];
        if (choice->dropped || !bm_scheme_is_quantized(choice->wish))
            continue;
        if (bm_plan_can_store(plan, weight, choice->wish, err)) {
            stored++;
            continue;
        }
        bool misfit = choice->wish.group && weight->module.cols % choice->wish.group;
        if (!is_beyond_any_scheme(plan, weight) &&
            (choice->demanded || (misfit && plan->options->group_given && weight->module.role != BM_ROLE_ROUTER)))
            return fail_unstorable(plan, weight, choice, err);
        if (!kept.count) {
            first_cause = *err;
            first = i;
        }
        bm_tally_add(&kept, weight->module.name);
        choice->rank = BM_RANK_FORCED;
    }
    if (kept.count && !stored) {
        *err = first_cause;
        plan->choices[first].rank = plan->options->recipe_decides ? BM_RANK_RECIPE : BM_RANK_DEFAULT;
        return fail_unstorable(plan, &plan->source->weights.items[first], &plan->choices[first], err);
    }
    for (size_t i = 0; i < plan->source->weights.count; i++)
        if (plan->choices[i].rank == BM_RANK_FORCED && bm_scheme_is_quantized(plan->choices[i].wish))
            plan->choices[i] = (bm_choice){.reason = "the format cannot quantize it", .rank = BM_RANK_FORCED};
    if (kept.count)
        bm_warn(observer, "not quantized: %s, because %s", bm_tally_show(&kept).text, first_cause.message);
    return true;
}

bool bm_plan_is_precise(const bm_plan *plan, const bm_weight *weight) {
    if (plan->source->as_stored && (!weight->module.is_matrix || weight->module.role == BM_ROLE_OTHER))
        return true;
    return weight->dtype == BM_F32 && bm_weight_scheme(weight).kind == BM_PLAIN &&
           ((plan->source->dtype != BM_F32 && !bm_plan_exports(plan)) ||
            bm_family_has(plan->source->family, BM_SET_PRECISE, bm_module_tensor(&weight->module).text));
}

static bool needs_f32(const bm_plan *plan, const bm_weight *weight) {
    if (plan->source->as_stored && weight->rank > 1)
        return false;
    return plan->format->convention && plan->format->convention->f32_vectors &&
           bm_dtype_is_plain_float(weight->dtype) &&
           (!weight->module.is_matrix || weight->module.role == BM_ROLE_ROUTER || weight->module.rows == 1);
}

/* A router takes another scheme if a rule names it. */
static bool widen_vectors(bm_plan *plan, bm_error *err) {
    for (size_t i = 0; i < plan->source->weights.count; i++) {
        const bm_weight *weight = &plan->source->weights.items[i];
        bm_choice *choice = &plan->choices[i];
        bool ruled = choice->demanded && choice->wish.kind != BM_KEEP;
        if (choice->dropped || !needs_f32(plan, weight) || (ruled && weight->module.is_matrix))
            continue;
        if (ruled && !bm_scheme_equal(choice->wish, bm_scheme_plain(BM_F32))) {
            bm_error_set(err, BITMILL_ERROR_UNSUPPORTED, "%s takes only f32 for what is no matrix",
                         plan->format->convention->runtime);
            return fail_unstorable(plan, weight, choice, err);
        }
        *choice = (bm_choice){
            .wish = bm_scheme_plain(BM_F32), .reason = "the runtime takes it as F32", .rank = BM_RANK_RECIPE};
    }
    return true;
}

static bm_scheme plain_form(const bm_plan *plan, const bm_weight *weight) {
    bm_dtype dtype = weight->dtype;
    if (bm_scheme_is_quantized(bm_weight_scheme(weight)))
        return bm_scheme_plain(plan->dtype);
    if ((plan->options->casts || bm_plan_exports(plan)) && bm_dtype_is_plain_float(dtype) &&
        !bm_plan_is_precise(plan, weight))
        dtype = plan->dtype;
    if (dtype == BM_I64 && bm_plan_names_in(plan, weight, BM_NAMING_INT32))
        dtype = BM_I32;
    return bm_scheme_plain(dtype);
}

/* No manifest declares such a module, so its tensors alone must tell its scheme, as those of floating-point codes do.
 */
bool bm_plan_keeps_foreign(const bm_plan *plan, const bm_weight *weight) {
    bm_scheme stored = bm_weight_scheme(weight);
    bm_error ignored;
    return bm_plan_sets_aside(plan, weight) && bm_scheme_is_packed(stored) && !bm_scheme_is_integer(stored) &&
           weight->module.is_matrix && !weight->module.stack && bm_matrix_is_direct(&weight->matrix) &&
           !bm_plan_can_keep(plan, weight, stored, &ignored);
}

bm_scheme bm_plan_kept_form(const bm_plan *plan, const bm_weight *weight) {
    bm_scheme stored = bm_weight_scheme(weight);
    if (bm_plan_keeps_foreign(plan, weight))
        return stored;
    bool split = bm_plan_halves(plan, weight), joined = !weight->matrix.stored;
    if (joined && bm_plan_cuts_in_two(plan, weight)) /* the two can stay if they are in one scheme */
        split = weight->matrix.piece_count == 2 &&
                bm_scheme_equal(weight->stored->encoding.grid.scheme,
                                bm_matrix_origin(&weight->matrix.pieces[1])->encoding.grid.scheme);
    bm_error ignored;
    bool stays = bm_scheme_is_quantized(stored) && weight->module.is_matrix && !weight->stored->reordered &&
                 split == joined && can_store(plan, weight, stored, &weight->stored->encoding, &ignored);
    bm_target target = bm_plan_target(plan, NULL);
    stays = stays && !float_limit(plan, &weight->module, stored, &target);
    return stays && (plan->options->converts || bm_plan_would_load(plan, weight, stored, 1)) ? stored
                                                                                             : plain_form(plan, weight);
}

static void resolve(const bm_plan *plan, const bm_weight *weight, bm_choice *choice) {
    bm_scheme stored = bm_weight_scheme(weight), with_activations = choice->wish;
    bm_error ignored;
    with_activations.activations = stored.activations;
    if (!choice->literal && stored.activations == BM_ACTIVATIONS_STATIC &&
        bm_scheme_same_values(stored, choice->wish) && bm_plan_can_store(plan, weight, with_activations, &ignored))
        choice->wish = with_activations;
    choice->scheme = choice->wish.kind == BM_KEEP ? bm_plan_kept_form(plan, weight) : choice->wish;
}

/* A source may hold a unit's members in different schemes. Kept, they are then all widened. */
static void level_units(bm_plan *plan, const int32_t *units) {
    for (int pass = 0; pass < 2; pass++) {
        for (size_t i = 0; i < plan->source->weights.count; i++) {
            bm_choice *pair[] = {&plan->choices[i], &plan->choices[units[i]]};
            if (bm_scheme_equal(pair[0]->scheme, pair[1]->scheme))
                continue;
            for (size_t side = 0; side < BM_COUNT(pair); side++) {
                if (pair[side]->wish.kind != BM_KEEP && pair[!side]->scheme.activations == BM_ACTIVATIONS_STATIC)
                    pair[side]->wish = pair[side]->scheme = pair[!side]->scheme;
                else if (pair[side]->wish.kind == BM_KEEP && bm_scheme_is_quantized(pair[side]->scheme))
                    pair[side]->scheme = bm_scheme_plain(plan->dtype);
            }
        }
    }
}

bool bm_plan_settle(bm_plan *plan, bm_observer *observer, bm_error *err) {
    bm_plan_drop_homeless(plan, observer);
    int32_t *units = widen_vectors(plan, err) ? bm_plan_find_units(plan, err) : NULL;
    if (!units)
        return false;
    lead_gates(plan, units);
    bm_tally changed = unite(plan, units);
    if (changed.count)
        bm_warn(observer, "%s: given the scheme of the modules that %s runtimes %s", bm_tally_show(&changed).text,
                plan->format->name, plan->format->fuses_units ? "fuse them with" : "stack or join them with");
    keep_floats(plan, observer);
    bool ok = keep_unstorable(plan, observer, err);
    changed = ok ? unite(plan, units) : (bm_tally){0};
    if (changed.count)
        bm_warn(observer, "not quantized either, since a unit is quantized whole or not at all: %s",
                bm_tally_show(&changed).text);
    for (size_t i = 0; ok && i < plan->source->weights.count; i++)
        resolve(plan, &plan->source->weights.items[i], &plan->choices[i]);
    if (ok)
        level_units(plan, units);
    free(units);
    return ok;
}
