/* Whether everything is there that the config promises, that siblings have, or that the source had. */
#include "check/steps.h"

#include "base/sizes.h"
#include "runtime/loader.h"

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

/* In a family that is new, a tower may go by any name. */
static bool may_hide_a_tower(const bm_source *model, bm_role role) {
    for (size_t i = 0; i < model->weights.count; i++) {
        const bm_weight *weight = &model->weights.items[i];
        if (weight->module.layer < 0 && weight->rank >= 2 && weight != model->embedding && weight != model->head)
            return true;
    }
    return role == BM_ROLE_MTP;
}

static void check_promises(bm_audit *audit) {
    const bm_source *model = audit->model, *original = audit->original;
    for (size_t i = 0; !model->store->container->own_model_code && i < BM_PROMISE_COUNT; i++) {
        bm_role role = BM_PROMISES[i].role;
        if (!promises(model, i) || has_role(model, role))
            continue;
        bool inherited = original && !has_role(original, role);
        bool unsure = !model->family->known && may_hide_a_tower(model, role);
        bm_severity severity = is_left_out_by_naming(model, role) ? BM_NOTE
                               : inherited || unsure              ? BM_WARNING
                                                                  : BM_ERROR;
        bm_report(&audit->findings, role == BM_ROLE_MTP ? BM_NO_MTP : BM_PART_MISSING, severity, BM_PROMISES[i].key,
                  "config.json has \"%s\", but there are no %s tensors%s", BM_PROMISES[i].key, BM_ROLE_NAMES[role],
                  inherited ? ", nor are there in the source" : "");
    }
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
    if (bm_found(&audit->findings, BM_UNDECODABLE))
        return check_lost(audit, err);
    bm_check_ends(audit);
    if (!described)
        bm_check_outline(audit);
    return (described || audit->original || bm_check_siblings(audit, err)) && check_lost(audit, err);
}
