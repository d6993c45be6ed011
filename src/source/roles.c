#include "base/sizes.h"
#include "source/doubts.h"
#include "source/survey.h"

#include <stdlib.h>

enum { MOST_VOCABULARY_PADDING = 1024 };

int64_t bm_first_number(const char *name, const char **start, const char **end) {
    for (const char *segment = name; segment;) {
        size_t digits = strspn(segment, "0123456789");
        if (digits && digits < 10 && segment[digits] == '.') {
            *start = segment;
            *end = segment + digits;
            return strtol(segment, NULL, 10);
        }
        segment = strchr(segment, '.');
        segment = segment ? segment + 1 : NULL;
    }
    return -1;
}

bool bm_survey_beside(const bm_survey *survey, const char *name, const char *leaf) {
    int parent = bm_parent_length(name);
    return bm_map_get(&survey->by_tensor, bm_name_of("%.*s.%s.weight", parent, name, leaf).text) >= 0 ||
           bm_map_get(&survey->by_tensor, bm_name_of("%.*s.%s", parent, name, leaf).text) >= 0;
}

bm_role bm_survey_role(const bm_survey *survey, const char *name, bool towers) {
    const bm_family *family = survey->source->family;
    for (size_t i = 0; i < family->roles.count; i++) {
        const bm_role_rule *rule = &family->roles.items[i];
        if (bm_role_is_tower(rule->role) == towers && bm_regex_search(rule->pattern, name) &&
            (!rule->beside || bm_survey_beside(survey, name, rule->beside)))
            return rule->role;
    }
    return BM_ROLE_OTHER;
}

/* A lone member is no unit: an attention gate called gate_proj has no up_proj to be fused with. */
static bool joins(const bm_survey *survey, const char *name, const bm_unit_rule *unit) {
    if (!bm_unit_has(unit, bm_after_last(name, '.')))
        return false;
    int present = 0;
    for (size_t i = 0; i < bm_json_count(unit->members); i++)
        present += bm_survey_beside(survey, name, bm_json_string(bm_json_at(unit->members, i)));
    return present > 1;
}

/* A rename's "*+layers" has left, say, "3+layers" in the name. */
static const char *with_sum(bm_source *source, const char *name, bm_error *err) {
    static const char SUM[] = "+layers";
    const char *end = strstr(name, SUM), *start = end;
    while (end && start > name && start[-1] != '.')
        start--;
    if (!end)
        return bm_arena_copy(&source->arena, name, err);
    const int64_t layer = bm_min(strtol(start, NULL, 10), INT32_MAX) + bm_source_setting(source, BM_LAYER_KEYS, 0);
    return bm_arena_format(&source->arena, err, "%.*s%lld%s", (int)(start - name), name, (long long)layer,
                           end + strlen(SUM));
}

static bool rename_for(bm_source *source, const char *runtime, const char *own, const char **renamed, bm_error *err) {
    bm_text name = {0};
    bool ok = !bm_targets_rename(&source->family->targets, runtime, own, &name) ||
              (bm_text_check(&name, err) && (*renamed = with_sum(source, name.data, err)));
    bm_text_free(&name);
    return ok;
}

static bool find_renamed(const bm_survey *survey, bm_module *module, bm_error *err) {
    return rename_for(survey->source, "vllm", module->fused ? module->fused : module->name, &module->renamed, err) &&
           rename_for(survey->source, "transformers", module->block ? module->block : module->name,
                      &module->renamed_by_transformers, err);
}

static bool find_units(const bm_survey *survey, bm_module *module, bm_error *err) {
    bm_source *source = survey->source;
    for (size_t i = 0; i < source->family->units.count; i++) {
        const bm_unit_rule *unit = &source->family->units.items[i];
        const char **name = unit->alias ? &module->fused_alias : &module->fused;
        if (*name || !joins(survey, module->name, unit))
            continue;
        const char *last = bm_json_string(bm_json_at(unit->members, bm_json_count(unit->members) - 1));
        module->is_followed |= !unit->alias && !bm_equal(bm_after_last(module->name, '.'), last);
        if (!(*name = bm_arena_format(&source->arena, err, "%.*s.%s", bm_parent_length(module->name), module->name,
                                      unit->name)))
            return false;
    }
    return true;
}

static bool find_joined(const bm_survey *survey, const bm_naming *naming, const char *path, bm_module *module,
                        bm_error *err) {
    for (size_t i = 0; !module->block && !bm_role_is_tower(module->role) && i < naming->units.count; i++) {
        const bm_json *rule = naming->units.items[i];
        const bm_unit_rule unit = {bm_json_get_string(rule, "name"), bm_json_get(rule, "members"), false};
        if (joins(survey, module->name, &unit))
            return (module->joined = bm_arena_format(&survey->source->arena, err, "%.*s.%s", bm_parent_length(path),
                                                     path, unit.name)) != NULL;
    }
    return true;
}

static bool find_path(bm_survey *survey, const bm_naming *naming, bm_module *module, bm_error *err) {
    bm_source *source = survey->source;
    const char **paths = module->paths[naming->convention - BM_CONVENTIONS];
    bm_text *path = &survey->scratch;
    bm_text_clear(path);
    bm_naming_rename(naming,
                     module->block ? bm_naming_stack(naming, module).text : bm_name_of("%s.weight", module->name).text,
                     path);
    if (!bm_text_check(path, err))
        return false;
    if (bm_ends_with(path->data, ".weight"))
        path->data[path->length - strlen(".weight")] = 0;
    bm_name halves[3];
    if (!module->block && bm_naming_halves(naming, path->data, 0, halves))
        return (paths[0] = bm_arena_copy(&source->arena, halves[1].text, err)) &&
               (paths[1] = bm_arena_copy(&source->arena, halves[2].text, err));
    if (!bm_naming_has(naming, BM_NAMING_LATENT, bm_module_tensor(module).text))
        return (paths[0] = bm_arena_copy(&source->arena, path->data, err)) &&
               find_joined(survey, naming, paths[0], module, err);
    for (size_t i = 0; i < BM_COUNT(naming->convention->halves); i++)
        if (!(paths[i] = bm_arena_format(&source->arena, err, "%.*s.%s", bm_parent_length(path->data), path->data,
                                         naming->convention->halves[i])))
            return false;
    return true;
}

static bool find_paths(bm_survey *survey, bm_module *module, bm_error *err) {
    for (int i = 0; i < BM_CONVENTION_COUNT; i++) {
        const bm_naming *naming = &survey->source->family->namings[i];
        bool wanted = BM_CONVENTIONS[i].has_paths ||
                      (!module->block && bm_naming_has(naming, BM_NAMING_LATENT, bm_module_tensor(module).text));
        if (wanted && !find_path(survey, naming, module, err))
            return false;
    }
    return true;
}

static void place_in_model(const bm_survey *survey, bm_module *module, bm_role role) {
    const char *prefix = survey->source->layer_prefix, *start = NULL, *end = NULL;
    bm_role tower = bm_survey_role(survey, module->name, true);
    int64_t layer = bm_first_number(module->name, &start, &end);
    if (layer >= 0 && !(prefix && start == module->name + strlen(prefix) && bm_starts_with(module->name, prefix)))
        layer = -1;
    if (tower == BM_ROLE_OTHER && layer >= survey->layer_limit)
        tower = BM_ROLE_MTP;
    module->role = tower == BM_ROLE_OTHER ? role : tower;
    module->layer = tower == BM_ROLE_OTHER ? (int32_t)layer : -1;
}

bool bm_survey_describe(bm_survey *survey, bm_module *module, bm_role role, bm_error *err) {
    bm_source *source = survey->source;
    const bm_family *family = source->family;
    bm_name tensor = bm_module_tensor(module);
    place_in_model(survey, module, role);
    if (module->block &&
        !(module->stacked = bm_arena_format(&source->arena, err, "%s.%s", module->block, module->leaf)))
        return false;
    if (!module->is_matrix)
        return true;
    if (role == BM_ROLE_MLP || role == BM_ROLE_SHARED_EXPERT)
        module->projection = bm_family_projection(family, bm_after_last(module->name, '.'));
    module->is_linear = role != BM_ROLE_EMBEDDING && !bm_family_has(family, BM_SET_BARE, tensor.text);
    module->splits_inputs = module->projection == BM_DOWN || bm_family_has(family, BM_SET_SPLITS_INPUTS, tensor.text);
    module->writes_residual =
        module->projection == BM_DOWN || bm_family_has(family, BM_SET_WRITES_RESIDUAL, tensor.text);
    module->is_replicated = role == BM_ROLE_ROUTER || bm_family_has(family, BM_SET_REPLICATED, tensor.text);
    module->fused = module->block;
    module->is_followed = module->block && module->projection == BM_GATE;
    return (module->block || find_units(survey, module, err)) && find_renamed(survey, module, err) &&
           find_paths(survey, module, err);
}

typedef struct dimensions {
    int64_t hidden, vocabulary, experts; /* 0 where neither config nor tensors tell */
    bool has_embedding, has_head;
    bool tied;       /* the config says so, and so no head need be stored */
    bm_map mixtures; /* the parents of experts' blocks, where that is not the whole layer */
    bool turned;     /* some matrix is stored [inputs, outputs], and so any may be */
} dimensions;

/* Outside the layers of a model with towers, what looks like a layer's matrix may be of a tower with a new name. */
static bm_role guess_outside(const bm_source *source, bm_role role) {
    for (size_t i = 0; i < BM_PROMISE_COUNT; i++)
        if (BM_PROMISES[i].role != BM_ROLE_MTP && bm_json_count(bm_json_get(source->config, BM_PROMISES[i].key)))
            return BM_ROLE_OTHER;
    return role;
}

static bm_role guess_end(const bm_module *module, const dimensions *model) {
    static const char *const OUTPUT_WORDS[] = {"head", "out", "unembed", "logit", NULL};
    bool spans_vocabulary = model->vocabulary && module->rows >= model->vocabulary &&
                            module->rows < model->vocabulary + MOST_VOCABULARY_PADDING &&
                            (!model->hidden || module->cols == model->hidden);
    if (!spans_vocabulary)
        return BM_ROLE_OTHER;
    if (!model->has_embedding && !bm_contains_any(module->name, OUTPUT_WORDS))
        return BM_ROLE_EMBEDDING;
    bool by_chance = model->tied && !bm_contains_any(module->name, OUTPUT_WORDS);
    return model->has_head || by_chance ? BM_ROLE_OTHER : BM_ROLE_HEAD;
}

/* Whether it lies in a module of the layer that also holds routed experts. */
static bool is_beside_experts(const bm_module *module, const dimensions *model) {
    for (int length = bm_parent_length(module->name); length > 0;
         length = bm_parent_length(bm_name_of("%.*s", length, module->name).text))
        if (bm_map_get_prefix(&model->mixtures, module->name, (size_t)length) >= 0)
            return true;
    return false;
}

/* A router has a row for each expert. Some families call every block a mixer, whether it attends or holds experts. */
static bool routes(const bm_module *module, const dimensions *model, bool attends) {
    bool of_an_mlp = module->projection != BM_NO_PROJECTION && (module->projection != BM_GATE || module->fused);
    if (module->rows != model->experts || (model->hidden && module->cols != model->hidden) || of_an_mlp)
        return false;
    return !attends || bm_has_word("gate router", bm_after_last(module->name, '.')) ||
           strstr(module->name, ".router.") || strstr(module->name, ".gate.") || is_beside_experts(module, model);
}

static bm_role guess_within_layer(const bm_module *module, const dimensions *model) {
    static const char *const ATTENTION_WORDS[] = {"att", "mixer", NULL};
    bool attends = module->role == BM_ROLE_ATTENTION || bm_contains_any(module->name, ATTENTION_WORDS);
    bool reads_stream = !model->hidden || module->cols == model->hidden;
    if (model->turned)
        return BM_ROLE_OTHER;
    if (routes(module, model, attends))
        return BM_ROLE_ROUTER;
    if (module->rows < BM_SMALLEST_GUESSED_SIDE || module->cols < BM_SMALLEST_GUESSED_SIDE)
        return BM_ROLE_GATE;
    if (module->role != BM_ROLE_OTHER || !(reads_stream || module->rows == model->hidden))
        return module->role;
    return attends ? BM_ROLE_ATTENTION : BM_ROLE_MLP;
}

static bool is_guessable(const bm_module *module) {
    return module->is_matrix && !module->block &&
           (module->role == BM_ROLE_OTHER || module->role == BM_ROLE_MLP || module->role == BM_ROLE_ATTENTION ||
            module->role == BM_ROLE_EXPERT);
}

/* A bias has one element for each output. */
static bool is_turned(const bm_survey *survey, const bm_module *module) {
    int64_t bias = bm_map_get(&survey->by_tensor, bm_name_of("%s.bias", module->name).text);
    return bias >= 0 && module->rows != module->cols &&
           bm_tensor_elements(survey->source->stored.items[bias].parts[0]) == module->cols;
}

static bool add_mixture(bm_source *source, const bm_module *expert, bm_map *mixtures, bm_error *err) {
    size_t length = (size_t)bm_parent_length(expert->block);
    if (expert->layer < 0 || expert->expert > 0 || bm_map_get_prefix(mixtures, expert->block, length) >= 0)
        return true;
    const char *parent = bm_arena_copy_prefix(&source->arena, expert->block, length, err);
    return parent && (length < strlen(source->layer_prefix) || !strchr(parent + strlen(source->layer_prefix), '.') ||
                      bm_map_put(mixtures, parent, 0, err));
}

static bool take_dimensions(const bm_survey *survey, dimensions *model, bm_error *err) {
    bm_source *source = survey->source;
    model->hidden = bm_source_setting(source, BM_HIDDEN_KEYS, 0);
    model->vocabulary = bm_source_setting(source, "vocab_size padded_vocab_size n_vocab", 0);
    model->tied = bm_json_get_boolean(source->text_config, "tie_word_embeddings", false);
    for (size_t i = 0; i < source->weights.count; i++) {
        const bm_module *module = &source->weights.items[i].module;
        model->has_embedding |= module->role == BM_ROLE_EMBEDDING;
        model->has_head |= module->role == BM_ROLE_HEAD;
        model->turned |=
            !source->family->known && module->layer >= 0 && is_guessable(module) && is_turned(survey, module);
        if (!module->block)
            continue;
        model->experts = bm_max(model->experts, bm_max(module->expert + 1, module->stack));
        if (!add_mixture(source, module, &model->mixtures, err))
            return false;
    }
    if (!model->experts)
        model->experts = bm_source_setting(source, BM_EXPERT_KEYS, 0);
    source->turned = model->turned;
    return true;
}

bool bm_survey_guess(bm_survey *survey, bm_error *err) {
    bm_source *source = survey->source;
    dimensions model = {0};
    bool ok = take_dimensions(survey, &model, err);
    for (size_t i = 0; ok && i < source->weights.count; i++) {
        bm_weight *weight = &source->weights.items[i];
        bm_module *module = &weight->module;
        if (is_guessable(module) && (!source->family->known || module->role == BM_ROLE_OTHER ||
                                     (source->family->wrapped && module->layer < 0))) {
            bm_role role = module->layer >= 0              ? guess_within_layer(module, &model)
                           : module->role == BM_ROLE_OTHER ? guess_end(module, &model)
                                                           : guess_outside(source, module->role);
            model.has_embedding |= role == BM_ROLE_EMBEDDING;
            model.has_head |= role == BM_ROLE_HEAD;
            ok = role == module->role || bm_survey_describe(survey, module, role, err);
        }
        if (bm_weight_is_doubtful(weight))
            bm_tally_add(&source->doubtful, module->name);
    }
    bm_map_free(&model.mixtures);
    return ok;
}
