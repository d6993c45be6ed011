/* Older GPTQ tools saved a bias of zeros with every matrix that they quantized. GPTQ's loaders pass over those for
 * which a model has no place, and other formats' loaders stop at them, so they are no part of the model. */
#include "source/survey.h"

#include "base/sizes.h"

/* The keys by which a config gives biases to a role's matrices. */
static const char *const SWITCHES[BM_ROLE_COUNT] = {
    [BM_ROLE_ATTENTION] = "attention_bias qkv_bias use_qkv_bias add_qkv_bias use_bias bias",
    [BM_ROLE_LINEAR_ATTENTION] = "attention_bias use_qkv_bias use_bias bias",
    [BM_ROLE_MLP] = "mlp_bias use_bias bias",
    [BM_ROLE_EXPERT] = "use_bias bias",
    [BM_ROLE_SHARED_EXPERT] = "mlp_bias use_bias bias",
    [BM_ROLE_HEAD] = "lm_head_bias"};

static bool has_no_place(const bm_source *source, const bm_module *bias) {
    if (!SWITCHES[bias->role] || bm_family_has(source->family, BM_SET_BIASED, bias->name))
        return false;
    for (bm_json_member m = bm_json_first(source->text_config); m.key; m = bm_json_next(m))
        if (bm_json_boolean(m.value, false) && bm_has_word(SWITCHES[bias->role], m.key))
            return false;
    return true;
}

static bool is_suspect(const bm_survey *survey, const bm_module *module) {
    if (module->is_matrix || !bm_ends_with(module->name, ".bias"))
        return false;
    int64_t owner =
        bm_map_get(&survey->by_tensor, bm_name_of("%.*s.weight", bm_parent_length(module->name), module->name).text);
    return owner >= 0 && survey->source->stored.items[owner].format && has_no_place(survey->source, module);
}

static bool is_zeros(const bm_store *store, const bm_tensor *tensor, bool *zeros, bm_error *err) {
    uint8_t bytes[32768];
    *zeros = true;
    for (int64_t at = 0; *zeros && at < tensor->bytes; at += (int64_t)sizeof bytes) {
        int64_t count = bm_min(sizeof bytes, tensor->bytes - at);
        if (!bm_store_read(store, tensor, at, bytes, count, err))
            return false;
        *zeros = !bytes[0] && !memcmp(bytes, bytes + 1, (size_t)count - 1);
    }
    return true;
}

bool bm_survey_drop_idle_biases(bm_survey *survey, bm_observer *observer, bm_error *err) {
    bm_source *source = survey->source;
    /* A checker must see them where they would stop the loader. */
    if (!source->family->known || (source->naming && source->store->tolerant) ||
        source->store->container->self_describing)
        return true;
    bm_tally idle = {0};
    size_t kept = 0;
    for (size_t i = 0; i < source->weights.count; i++) {
        const bm_weight *weight = &source->weights.items[i];
        bool zeros = false;
        if (is_suspect(survey, &weight->module) && !is_zeros(source->store, weight->stored->parts[0], &zeros, err))
            return false;
        if (zeros)
            bm_tally_add(&idle, weight->module.name);
        else
            source->weights.items[kept++] = *weight;
    }
    source->weights.count = kept;
    if (idle.count)
        bm_note(observer, "passed over, as biases of zeros for which the model has no place: %s",
                bm_tally_show(&idle).text);
    return true;
}
