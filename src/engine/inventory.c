#include "engine/inventory.h"

#include "base/schema.h"
#include "source/purpose.h"

/* Buffers that loaders compute for themselves, and the scales of a KV cache or of activations, by their last segment.
 */
static const char IDLE[] = "inv_freq cos_cached sin_cached k_scale v_scale q_scale kv_scale prob_scale k_zero_point "
                           "v_zero_point q_zero_point k_bias v_bias output_scale activation_scale";

static bool is_wrapped(const bm_source *source) {
    return source->text_config != source->config;
}

/* Layers past the config's number predict further tokens if they have the projection that such a layer needs, or if the
 * config promises some. Otherwise the config has too few. */
static bool has_mtp_layers(const bm_source *source) {
    for (size_t i = 0; i < BM_PROMISE_COUNT; i++)
        if (BM_PROMISES[i].role == BM_ROLE_MTP && bm_source_setting(source, BM_PROMISES[i].key, 0))
            return true;
    return bm_source_in_layer(source, source->layer_count, "eh_proj.weight") != NULL;
}

/* What stands outside the layers, and is not a tower's by its role, may still belong to a wrapper or to a task. */
static bool is_of_language_model(const bm_source *source, const bm_module *module, bool has_mtp) {
    if (module->role == BM_ROLE_MTP)
        return !has_mtp && bm_starts_with(module->name, source->layer_prefix);
    if (module->layer >= 0 || module->role == BM_ROLE_HEAD)
        return true;
    if (bm_role_is_tower(module->role))
        return false;
    bm_name trunk = bm_source_trunk(source);
    bool in_trunk = *trunk.text && bm_starts_with(module->name, trunk.text);
    return is_wrapped(source) ? in_trunk && !bm_equal(trunk.text, "model.")
                              : in_trunk || bm_source_purpose(source) == BM_PREDICTS_TOKENS;
}

/* A sound checkpoint may hold more than the description knows of, if a wrapper or code of its own loads it. */
static bool has_own_code(const bm_source *source, const bm_forward *forward) {
    return bm_json_count(bm_json_get(source->config, "auto_map")) || !forward->whole;
}

void bm_report_strays(bm_builder *b, const bm_forward *forward) {
    const bm_source *source = b->network->source;
    if (b->failed || (b->listener && has_own_code(source, forward)))
        return;
    const char *type = bm_json_get_string(source->text_config, "model_type");
    bool has_mtp = has_mtp_layers(source);
    for (size_t i = 0; !b->failed && i < source->weights.count; i++) {
        const bm_weight *weight = &source->weights.items[i];
        const bm_module *module = &weight->module;
        if (b->used[i] || weight == source->head || bm_has_word(IDLE, bm_after_last(module->name, '.')) ||
            !is_of_language_model(source, module, has_mtp))
            continue;
        if (b->strays)
            b->strays[i] = true;
        bm_report_mismatch(b, BM_TENSOR_STRAY, module->name, "has no place in a model of type %.100s with this config",
                           type ? type : source->family->name);
    }
}

void bm_report_prefix(const bm_source *source, const bm_forward *forward, bm_mismatch_listener *listener,
                      void *context) {
    const bm_json *prefixes = bm_json_get(forward->section, "prefixes");
    if (!bm_json_count(prefixes) || !source->layer_prefix || has_own_code(source, forward) ||
        bm_json_lists(prefixes, source->layer_prefix))
        return;
    listener(context, BM_PREFIX_UNKNOWN, bm_name_of("%s*", source->layer_prefix).text,
             bm_name_of("is a name that no loader of this family takes; its \"prefixes\" put the layers under %.200s",
                        bm_json_string(bm_json_at(prefixes, 0)))
                 .text);
}

const char *bm_doubt_of_description(const bm_source *source, const bm_forward *forward) {
    if (!source->family->known)
        return "its family is new to bitmill";
    if (!forward->section || !forward->stated)
        return "its family file has no \"forward\" section";
    if (source->store->container->own_model_code)
        return "the consumers of an aligned container have model code of their own";
    if (source->family->wrapped && source->embedding &&
        !bm_starts_with(source->embedding->module.name, bm_source_trunk(source).text))
        return "its wrapper is new to bitmill, and holds the layers apart from the embedding";
    if (bm_source_is_draft(source))
        return "it is a draft model, whose tensors differ from its type's";
    for (size_t i = 0; i < source->stored.count; i++)
        if (source->stored.items[i].fault)
            return "some of its modules cannot be decoded";
    return NULL;
}
