/* The parts and shapes that nearly every language model has, for one whose tensors no "forward" section lists. In a
 * family that is new, a part may go by any name, so it is missing only if no tensor is left that could be it. */
#include "check/steps.h"

#include "base/sizes.h"
#include "source/doubts.h"
#include "source/purpose.h"

static bool has_side(const bm_weight *weight, int64_t least, int64_t most) {
    for (int i = 0; weight->rank >= 2 && i < weight->rank; i++)
        if (weight->shape[i] >= least && weight->shape[i] <= most)
            return true;
    return false;
}

/* A classifier's head has no role of its own, and goes by many names: score, classifier, qa_outputs, v_head. */
static bool has_other_head(const bm_source *model) {
    for (size_t i = 0; i < model->weights.count; i++)
        if (model->weights.items[i].module.layer < 0 && model->weights.items[i].module.role == BM_ROLE_OTHER)
            return true;
    return false;
}

/* Whether a tensor of no certain role could be the embedding or the head. */
static bool may_hide_an_end(const bm_source *model) {
    int64_t vocabulary = bm_source_setting(model, "vocab_size", 0);
    if (model->family->known)
        return false;
    for (const bm_weight *weight = model->weights.items; weight < model->weights.items + model->weights.count; weight++)
        if (weight != model->embedding && weight != model->head && weight->module.layer < 0 &&
            !bm_role_is_tower(weight->module.role) && has_side(weight, vocabulary, INT64_MAX))
            return true;
    return !vocabulary || !model->layer_prefix || bm_source_purpose(model) != BM_PREDICTS_TOKENS ||
           !bm_json_count(bm_json_get(model->config, "architectures")) || bm_source_is_draft(model);
}

void bm_check_ends(bm_audit *audit) {
    const bm_source *model = audit->model;
    if (model->store->container->own_model_code || may_hide_an_end(model))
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

/* Every block that reads the residual stream has a matrix that writes it back. */
static void check_outputs(bm_audit *audit, const bm_weight *first, const bm_weight *end) {
    const bm_module *reader[BM_ROLE_COUNT] = {0};
    bool writes[BM_ROLE_COUNT] = {0}, known = audit->model->family->known;
    for (const bm_weight *weight = first; weight < end; weight++) {
        const bm_module *module = &weight->module;
        bm_role role = module->role == BM_ROLE_LINEAR_ATTENTION ? BM_ROLE_ATTENTION : module->role;
        bool in_mlp = module->projection != BM_NO_PROJECTION;
        if (module->is_matrix && (role == BM_ROLE_ATTENTION || in_mlp)) {
            reader[role] = reader[role] ? reader[role] : module;
            writes[role] |= module->writes_residual;
        }
        if (module->writes_residual && !(known && bm_role_is_body(role))) /* it may have been given any role */
            writes[in_mlp ? BM_ROLE_MLP : BM_ROLE_ATTENTION] = true;
        bool unnamed = module->is_matrix && bm_role_is_body(role) && !in_mlp && (module->block || !module->fused) &&
                       !(role == BM_ROLE_ATTENTION && module->writes_residual);
        if (!known && (unnamed || bm_weight_is_doubtful(weight)))
            return;
    }
    for (int role = 0; role < BM_ROLE_COUNT; role++)
        if (reader[role] && !writes[role])
            bm_report(&audit->findings, BM_PART_MISSING, BM_ERROR,
                      bm_name_of("%.*s", bm_parent_length(reader[role]->name), reader[role]->name).text,
                      "it has no output projection");
}

/* Layers that normalise their inputs are followed by one more norm. */
static void check_last_norm(bm_audit *audit) {
    const bm_source *model = audit->model;
    bool known = model->family->known, within = false, after = false;
    for (const bm_weight *weight = model->weights.items; weight < model->weights.items + model->weights.count;
         weight++) {
        const bm_module *module = &weight->module;
        if (module->layer >= 0)
            within |= known ? module->role == BM_ROLE_NORM : bm_ends_with(module->name, ".input_layernorm");
        else
            after |= module->role == BM_ROLE_NORM || (!known && module->role == BM_ROLE_OTHER && weight->rank == 1);
    }
    if (within && !after)
        bm_report(&audit->findings, BM_PART_MISSING, BM_ERROR, "norm",
                  "the layers have norms, but none follows the last");
}

static void check_sizes(bm_audit *audit) {
    const bm_source *model = audit->model;
    int64_t hidden = bm_source_setting(model, BM_HIDDEN_KEYS, 0);
    int64_t vocabulary = bm_source_setting(model, "vocab_size", 0);
    const bm_weight *misfit = NULL, *embedding = model->embedding;
    for (const bm_weight *weight = model->weights.items; weight < model->weights.items + model->weights.count;
         weight++) {
        if (weight->module.layer < 0 || !weight->module.is_matrix)
            continue;
        misfit = misfit ? misfit : weight;
        hidden = weight->module.rows == hidden || weight->module.cols == hidden ? 0 : hidden;
    }
    if (hidden && misfit)
        bm_report(&audit->findings, BM_WRONG_SHAPE, BM_ERROR, misfit->module.name,
                  "neither it nor any other matrix of the layers has a side of %lld, the config's hidden size",
                  (long long)hidden);
    if (embedding && embedding->module.rows < vocabulary && !may_hide_an_end(model))
        bm_report(&audit->findings, BM_WRONG_SHAPE, BM_ERROR, embedding->module.name,
                  "it has %lld rows, and \"vocab_size\" is %lld", (long long)embedding->module.rows,
                  (long long)vocabulary);
}

void bm_check_outline(bm_audit *audit) {
    const bm_source *model = audit->model;
    const bm_weight *end = model->weights.items + model->weights.count;
    for (const bm_weight *first = model->weights.items, *next = first; first < end; first = next) {
        while (next < end && next->module.layer == first->module.layer)
            next++;
        if (first->module.layer >= 0)
            check_outputs(audit, first, next);
    }
    check_last_norm(audit);
    if (!model->store->container->own_model_code)
        check_sizes(audit);
}
