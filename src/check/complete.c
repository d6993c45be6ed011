/* Whether everything is there that the config promises, that siblings have, or that the source had. */
#include "check/steps.h"

#include "base/sizes.h"
#include "runtime/loader.h"
#include "source/purpose.h"

static bool has_role(const bm_source *source, bm_role role) {
    for (size_t i = 0; i < source->weights.count; i++)
        if (source->weights.items[i].module.role == role)
            return true;
    return false;
}

static bool promises(const bm_source *source, size_t row) {
    const bm_json *value = bm_json_get(source->text_config, BM_PROMISES[row].key);
    value = value ? value : bm_json_get(source->config, BM_PROMISES[row].key);
    return bm_json_integer(value, 0) > 0 || bm_json_count(value);
}

static bool promises_role(const bm_source *source, bm_role role) {
    for (size_t i = 0; i < BM_PROMISE_COUNT; i++)
        if (BM_PROMISES[i].role == role && promises(source, i))
            return true;
    return false;
}

/* A module that cannot be decoded is reported as such, and is not missing as well. */
static bool is_faulty(const bm_source *model, const char *module) {
    for (size_t i = 0; i < model->stored.count; i++)
        if (model->stored.items[i].fault && bm_starts_with(model->stored.items[i].name, module))
            return true;
    return false;
}

/* Such a runtime has no place for MTP, and bitmill sets all towers aside for it in a file of their own, or
 * leaves them out. */
static bool is_left_out_by_naming(const bm_source *model, bm_role role) {
    const char *aside = model->naming ? model->naming->convention->aside_file : NULL;
    return model->naming &&
           (role == BM_ROLE_MTP || (bm_role_is_tower(role) && (!aside || bm_store_has_file(model->store, aside))));
}

static void check_promises(bm_audit *audit) {
    const bm_source *model = audit->model, *original = audit->original;
    for (size_t i = 0; !model->store->container->own_model_code && i < BM_PROMISE_COUNT; i++) {
        bm_role role = BM_PROMISES[i].role;
        if (!promises(model, i) || has_role(model, role))
            continue;
        bool inherited = original && !has_role(original, role);
        bm_severity severity = is_left_out_by_naming(model, role)   ? BM_NOTE
                               : inherited || !model->family->known ? BM_WARNING
                                                                    : BM_ERROR;
        bm_report(&audit->findings, role == BM_ROLE_MTP ? BM_NO_MTP : BM_PART_MISSING, severity, BM_PROMISES[i].key,
                  "config.json has \"%s\", but there are no %s tensors%s", BM_PROMISES[i].key, BM_ROLE_NAMES[role],
                  inherited ? ", nor are there in the source" : "");
    }
}

/* A classifier's head has no role of its own, and goes by many names: score, classifier, qa_outputs, v_head. */
static bool has_other_head(const bm_source *model) {
    for (size_t i = 0; i < model->weights.count; i++)
        if (model->weights.items[i].module.layer < 0 && model->weights.items[i].module.role == BM_ROLE_OTHER)
            return true;
    return false;
}

static void check_embedding_and_head(bm_audit *audit) {
    const bm_source *model = audit->model;
    if (model->store->container->own_model_code)
        return;
    bm_purpose purpose = bm_source_purpose(model);
    if (!model->embedding)
        bm_report(&audit->findings, BM_PART_MISSING, BM_ERROR, "embedding", "there is no token embedding");
    const bm_json *tied = bm_json_get(model->config, "tie_word_embeddings");
    tied = tied ? tied : bm_json_get(model->text_config, "tie_word_embeddings");
    if (purpose == BM_PREDICTS_TOKENS && !model->head && !bm_json_boolean(tied, true))
        bm_report(&audit->findings, BM_PART_MISSING, BM_ERROR, "lm_head",
                  "\"tie_word_embeddings\" is false, but there is no head");
    if (purpose == BM_CLASSIFIES && !model->head && !has_other_head(model))
        bm_report(&audit->findings, BM_PART_MISSING, BM_ERROR, "score",
                  "\"architectures\" names a classifier, but there is no head");
}

static void check_layers(bm_audit *audit) {
    const bm_source *model = audit->model;
    int64_t layers = bm_source_setting(model, BM_LAYER_KEYS, 0), next = 0;
    for (size_t i = 0; model->layer_prefix && i <= model->weights.count; i++) {
        int64_t layer = i < model->weights.count ? model->weights.items[i].module.layer : bm_min(layers, 4096);
        for (; next < layer; next++)
            bm_report(&audit->findings, BM_PART_MISSING, BM_ERROR,
                      bm_name_of("%s%lld", model->layer_prefix, (long long)next).text,
                      "this layer has no tensors, and the model should have %lld layers",
                      (long long)bm_max(layers, layer));
        next = bm_max(next, layer + 1);
    }
}

/* Every block that reads the residual stream has a matrix that writes it back, and the last layer is followed by a
 * norm. */
static void check_ends(bm_audit *audit) {
    const bm_source *model = audit->model;
    const bm_module *reader[BM_ROLE_COUNT] = {0};
    bool writes[BM_ROLE_COUNT] = {0}, norms[2] = {0}; /* outside the layers, and within */
    for (size_t i = 0; i < model->weights.count; i++) {
        const bm_module *module = &model->weights.items[i].module;
        bm_role role = module->role == BM_ROLE_LINEAR_ATTENTION ? BM_ROLE_ATTENTION : module->role;
        norms[module->layer >= 0] |= role == BM_ROLE_NORM;
        if (module->is_matrix && (role == BM_ROLE_ATTENTION || module->projection != BM_NO_PROJECTION) &&
            module->layer >= 0) {
            reader[role] = reader[role] ? reader[role] : module;
            writes[role] |= module->writes_residual;
        }
        if (module->writes_residual && !bm_role_is_body(role)) /* a family file may give it any role */
            writes[module->projection == BM_NO_PROJECTION ? BM_ROLE_ATTENTION : BM_ROLE_MLP] = true;
        if (i + 1 < model->weights.count && model->weights.items[i + 1].module.layer == module->layer)
            continue;
        for (int r = 0; r < BM_ROLE_COUNT; r++)
            if (reader[r] && !writes[r])
                bm_report(&audit->findings, BM_PART_MISSING, BM_ERROR,
                          bm_name_of("%.*s", bm_parent_length(reader[r]->name), reader[r]->name).text,
                          "it has no output projection");
        memset(reader, 0, sizeof reader);
        memset(writes, 0, sizeof writes);
    }
    if (norms[1] && !norms[0])
        bm_report(&audit->findings, BM_PART_MISSING, BM_ERROR, "norm",
                  "the layers have norms, but none follows the last");
}

/* What follows the layer's number, from the dot on; NULL for experts, and outside the layers. */
static const char *name_within_layer(const bm_source *model, const bm_module *module) {
    return module->layer < 0 || module->block ? NULL : strchr(module->name + strlen(model->layer_prefix), '.');
}

/* A tensor that every layer but one has. Hybrid models differ in more layers than that, or in the first or last. */
static bool check_odd_layers(bm_audit *audit, bm_error *err) {
    const bm_source *model = audit->model;
    const int64_t layers = model->layer_count, one = (int64_t)1 << 32;
    bm_map seen = {0}; /* to `one` for each layer that has it, plus the sum of those layers' numbers */
    bool ok = true;
    for (size_t i = 0; ok && layers >= 4 && i < model->weights.count; i++) {
        const bm_module *module = &model->weights.items[i].module;
        const char *within = name_within_layer(model, module);
        ok = !within || bm_map_put(&seen, within, bm_max(bm_map_get(&seen, within), 0) + one + module->layer, err);
    }
    for (size_t i = 0; ok && layers >= 4 && i < model->weights.count; i++) {
        const bm_module *module = &model->weights.items[i].module;
        const char *within = module->layer ? NULL : name_within_layer(model, module);
        int64_t tally = within ? bm_map_get(&seen, within) : 0, absent = layers * (layers - 1) / 2 - tally % one;
        if (tally / one != layers - 1 || absent >= layers - 1)
            continue;
        bm_name name = bm_name_of("%s%lld%s", model->layer_prefix, (long long)absent, within);
        if (!is_faulty(model, name.text))
            bm_report(&audit->findings, BM_PART_MISSING, BM_WARNING, name.text,
                      "it is absent, and every other layer has it");
    }
    bm_map_free(&seen);
    return ok;
}

/* `seen` is a weight of the layer's experts: every expert should have its like. */
static void check_siblings(bm_audit *audit, const bm_module *seen, int32_t experts) {
    for (int32_t expert = 0; expert < experts; expert++) {
        bm_matrix matrix;
        if (bm_source_expert(audit->model, seen->layer, expert, seen->projection, !seen->is_matrix, &matrix))
            continue;
        bm_name name = bm_name_of("%s.%d.%s%s", seen->block, expert, seen->leaf, seen->is_matrix ? "" : ".bias");
        if (!bm_found(&audit->findings, BM_UNDECODABLE) || !is_faulty(audit->model, name.text))
            bm_report(&audit->findings, BM_NO_EXPERT, BM_ERROR, name.text,
                      "it is absent, and the layer should have %d experts", experts);
    }
}

static void check_experts(bm_audit *audit) {
    const bm_source *model = audit->model;
    int64_t promised = bm_source_setting(model, BM_EXPERT_KEYS, 0);
    int32_t experts = (int32_t)bm_max(model->expert_count, bm_min(promised, 65536)), layer = -1;
    unsigned done = 0; /* by projection and bias, within `layer` */
    for (size_t i = 0; i < model->weights.count; i++) {
        const bm_module *module = &model->weights.items[i].module;
        if (!module->block || module->layer < 0 || module->projection == BM_NO_PROJECTION)
            continue;
        unsigned bit = 1U << (2 * module->projection + module->is_matrix);
        done = module->layer == layer ? done : 0;
        layer = module->layer;
        if (!(done & bit))
            check_siblings(audit, module, experts);
        done |= bit;
    }
    for (size_t i = 0; model->declaration && i < audit->entries.count; i++) {
        const bm_entry *entry = &audit->entries.items[i];
        if (bm_lacks_input_scale(audit, entry))
            bm_report(&audit->findings, BM_NO_INPUT_SCALE, BM_ERROR, entry->name,
                      "it has no input scale, but its activations are declared static");
    }
}

bool bm_lacks_input_scale(const bm_audit *audit, const bm_entry *entry) {
    if (!entry->module->block || entry->stack || !audit->model->declaration || !bm_scheme_is_packed(entry->scheme) ||
        entry->scheme.activations == BM_ACTIVATIONS_STATIC)
        return false;
    bm_scheme declared = bm_resolve_as(audit->model->declaration, NULL, entry).verdict.scheme;
    return declared.activations == BM_ACTIVATIONS_STATIC && bm_scheme_same_values(declared, entry->scheme);
}

/* ---- Against the source ---- */

static bm_severity severity_of_loss(const bm_audit *audit, const bm_weight *weight) {
    const bm_source *model = audit->model;
    const bm_module *module = &weight->module;
    bm_name tensor = bm_module_tensor(module);
    bool by_design =
        is_left_out_by_naming(model, module->role) || bm_naming_has(model->naming, BM_NAMING_DROP, tensor.text);
    bool no_weight = bm_ends_with(tensor.text, "_scale") || bm_ends_with(tensor.text, ".inv_freq") ||
                     (!module->is_matrix && weight->rank == 4 && bm_ends_with(tensor.text, ".bias")); /* a mask */
    if (by_design || no_weight)
        return BM_NOTE;
    bool on_purpose = bm_role_is_tower(module->role) && promises_role(audit->original, module->role) &&
                      !promises_role(model, module->role);
    return on_purpose || model->store->container->own_model_code ? BM_WARNING : BM_ERROR;
}

static bool check_lost(bm_audit *audit, bm_error *err) {
    const bm_source *original = audit->original;
    bool any_faulty = bm_found(&audit->findings, BM_UNDECODABLE);
    for (size_t i = 0; original && i < original->weights.count; i++) {
        const bm_weight *weight = &original->weights.items[i], **place = NULL;
        const bm_module *module = &weight->module;
        bm_matrix matrix;
        if (bm_counterpart(audit->model, weight, 0, &matrix) &&
            (original->tied || weight != original->head || audit->model->head))
            continue;
        if (any_faulty && is_faulty(audit->model, module->stack ? module->block : module->name))
            continue;
        bm_severity severity = severity_of_loss(audit, weight);
        bm_report(&audit->findings, BM_TENSOR_LOST, severity, bm_module_tensor(module).text,
                  "the source has it, and this checkpoint has nothing for it");
        if (severity == BM_ERROR && !(place = BM_PUSH(&audit->lost, err)))
            return false;
        if (place)
            *place = weight;
    }
    return true;
}

bool bm_check_complete(bm_audit *audit, bm_error *err) {
    if (!audit->model->config)
        bm_report_skipped(&audit->findings, "whether it holds all that its config promises: T1",
                          "there is no config.json");
    check_promises(audit);
    check_layers(audit);
    check_experts(audit);
    bool described = false; /* if not, patterns that most models share must do */
    if (!bm_check_described(audit, &described, err))
        return false;
    if (audit->model->family->known && !bm_found(&audit->findings, BM_UNDECODABLE)) {
        check_embedding_and_head(audit);
        if (!described)
            check_ends(audit);
    }
    return (described || audit->original || check_odd_layers(audit, err)) && check_lost(audit, err);
}
