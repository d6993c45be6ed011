/* The order of a model's definition, which manifests follow, and the indexes over it. */
#include "base/sizes.h"
#include "base/sort.h"
#include "source/survey.h"

#include <stdlib.h>

enum { MOST_EXPERTS_IN_ALL = 1000000 };

static int section_of(const bm_module *module) {
    if (module->layer >= 0)
        return 1;
    return module->role == BM_ROLE_EMBEDDING ? 0
           : module->role == BM_ROLE_NORM    ? 2
           : module->role == BM_ROLE_HEAD    ? 3
                                             : 4;
}

/* Queries, keys and values in that order, then the rest, and the output projection last. */
static int step_within_role(const bm_module *module) {
    static const char INPUTS[] = "qkv";
    if (module->projection != BM_NO_PROJECTION)
        return module->projection;
    if (module->role != BM_ROLE_ATTENTION && module->role != BM_ROLE_LINEAR_ATTENTION)
        return BM_PROJECTION_COUNT;
    const char *leaf = bm_after_last(module->name, '.');
    const char *input = *leaf ? strchr(INPUTS, *leaf) : NULL;
    return !module->is_matrix ? 5 : module->writes_residual ? 4 : input ? (int)(input - INPUTS) : 3;
}

/* A block's experts stay together, one expert after another. */
static int compare_weights(const void *left, const void *right) {
    const bm_module *a = &((const bm_weight *)left)->module, *b = &((const bm_weight *)right)->module;
    int order = section_of(a) - section_of(b);
    order = order ? order : a->layer - b->layer;
    order = order ? order : (int)a->role - (int)b->role;
    order = order ? order : bm_compare_naturally(a->block ? a->block : "", b->block ? b->block : "");
    order = order ? order : a->expert - b->expert;
    order = order || (a->layer < 0 && !a->block) ? order : step_within_role(a) - step_within_role(b);
    order = order ? order : bm_compare_naturally(a->name, b->name);
    return order ? order : strcmp(a->suffix, b->suffix);
}

static int32_t *expert_slot(const bm_source *source, int32_t layer, bool bias, bm_projection projection,
                            int32_t expert) {
    return &source->experts[(((int64_t)layer * 2 + bias) * BM_PROJECTION_COUNT + projection) * source->expert_count +
                            expert];
}

static bool is_routed(const bm_module *module) {
    return module->block && module->layer >= 0 && module->projection != BM_NO_PROJECTION;
}

static bool index_experts(bm_source *source, bm_error *err) {
    int64_t most_experts = 0; /* in any block, those of MTP layers too */
    for (size_t i = 0; i < source->weights.count; i++) {
        const bm_module *module = &source->weights.items[i].module;
        source->layer_count = (int32_t)bm_max(source->layer_count, module->layer + 1);
        most_experts = bm_max(most_experts, module->block ? bm_max(module->expert + 1, module->stack) : 0);
        if (is_routed(module))
            source->expert_count = (int32_t)bm_max(source->expert_count, bm_max(module->expert + 1, module->stack));
    }
    int64_t places = (int64_t)source->layer_count * source->expert_count;
    if (source->layer_count > BM_MAX_LAYERS || most_experts > BM_MAX_EXPERTS || places > MOST_EXPERTS_IN_ALL)
        return bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                       "%s: its tensors' names give %d layers and %d experts in a layer, over the limit of %d layers, "
                       "%d experts in one, or %d in all",
                       source->store->path, source->layer_count, (int)most_experts, BM_MAX_LAYERS, BM_MAX_EXPERTS,
                       MOST_EXPERTS_IN_ALL);
    int64_t slots = places * 2 * BM_PROJECTION_COUNT;
    if (!(source->experts = bm_allocate(slots, sizeof *source->experts, err)))
        return false;
    memset(source->experts, -1, (size_t)slots * sizeof *source->experts);
    for (size_t i = 0; i < source->weights.count; i++) {
        const bm_module *module = &source->weights.items[i].module;
        int32_t first = module->stack ? 0 : module->expert, end = module->stack ? module->stack : first + 1;
        for (int32_t expert = first; is_routed(module) && expert < end; expert++)
            *expert_slot(source, module->layer, !module->is_matrix, module->projection, expert) = (int32_t)i;
    }
    return true;
}

/* Of two embeddings, the tokens' is the one of the vocabulary's height, or else the taller; the other is positions'. */
static int64_t rank_as_end(const bm_source *source, const bm_weight *weight) {
    return weight->module.rows == bm_source_setting(source, "vocab_size", 0) ? INT64_MAX : weight->module.rows;
}

static void find_ends(bm_source *source) {
    for (size_t i = 0; i < source->weights.count; i++) {
        const bm_weight *weight = &source->weights.items[i];
        bm_role role = weight->module.role;
        const bm_weight **end = role == BM_ROLE_EMBEDDING ? &source->embedding
                                : role == BM_ROLE_HEAD    ? &source->head
                                                          : NULL;
        if (end && weight->module.is_matrix && (!*end || rank_as_end(source, weight) > rank_as_end(source, *end)))
            *end = weight;
    }
    bool outer = bm_json_get_boolean(source->config, "tie_word_embeddings", !source->head);
    source->tied = source->embedding && bm_json_get_boolean(source->text_config, "tie_word_embeddings", outer);
}

/* NULL if none knows other spellings. */
static const bm_naming *naming_with_aliases(const bm_family *family) {
    for (int i = 0; i < BM_CONVENTION_COUNT; i++)
        if (family->namings[i].aliases.count)
            return &family->namings[i];
    return NULL;
}

static bool index_aliases(bm_source *source, bm_error *err) {
    const bm_naming *naming = naming_with_aliases(source->family);
    bm_text name = {0};
    bool ok = true;
    for (size_t i = 0; ok && naming && i < source->weights.count; i++) {
        const bm_module *module = &source->weights.items[i].module;
        if (module->block)
            continue;
        bm_text_clear(&name);
        bm_naming_rename(naming, bm_module_tensor(module).text, &name);
        const char *key = bm_text_check(&name, err) ? bm_arena_copy(&source->arena, name.data, err) : NULL;
        ok = key && bm_map_put(&source->by_alias, key, (int64_t)i, err);
    }
    bm_text_free(&name);
    return ok;
}

const bm_weight *bm_source_find_alias(const bm_source *source, const char *name) {
    bm_text renamed = {0};
    bm_naming_rename(naming_with_aliases(source->family), name, &renamed);
    int64_t index = bm_map_get(&source->by_alias, bm_text_string(&renamed));
    bm_text_free(&renamed);
    return index < 0 ? NULL : &source->weights.items[index];
}

bool bm_survey_order(bm_source *source, bm_error *err) {
    if (!bm_sort_under_cap(source->weights.items, source->weights.count, sizeof(bm_weight), compare_weights, err))
        return false;
    for (size_t i = source->weights.count; i-- > 0;) {
        const bm_module *module = &source->weights.items[i].module;
        const char *tensor = bm_arena_format(&source->arena, err, "%s%s", module->name, module->suffix);
        if (!tensor || !bm_map_put(&source->by_name, tensor, (int64_t)i, err))
            return false;
    }
    find_ends(source);
    return index_aliases(source, err) && index_experts(source, err);
}

const bm_weight *bm_source_expert(const bm_source *source, int32_t layer, int32_t expert, bm_projection projection,
                                  bool bias, bm_matrix *matrix) {
    if (layer < 0 || layer >= source->layer_count || expert < 0 || expert >= source->expert_count)
        return NULL;
    int32_t index = *expert_slot(source, layer, bias, projection, expert);
    if (index < 0)
        return NULL;
    const bm_weight *weight = &source->weights.items[index];
    *matrix = bm_weight_matrix(weight, weight->module.stack ? expert : 0);
    return weight;
}
