/* What a layer lacks, judged by the model's other layers, for a model whose tensors no "forward" section lists.
 *
 * Layers with the same tensors are of one *kind*. Hybrid models have several kinds, but each then has tensors that the
 * others lack. A kind that only lacks what another has is suspect, and the rules below say when it is surely damaged.
 */
#include "check/steps.h"

#include "base/sizes.h"
#include "source/doubts.h"

#include <stdlib.h>

enum { MOST_KINDS = 16 }; /* a model with more has no two layers alike by design */

enum { ATTENDS = 1, FEEDS = 2 };

typedef struct kind {
    const bm_weight *first, *end; /* the weights of its first layer */
    int32_t layer, count;         /* that layer, and how many are of the kind */
    int32_t tensors;              /* routed experts count as one */
    int32_t biases;
    unsigned sublayers;
    bool has_experts;
} kind;

typedef struct comparison {
    bm_audit *audit;
    const bm_source *model;
    kind kinds[MOST_KINDS];
    int kind_count;
    bool outputs_counted; /* outline.c has reported what lacks an output projection */
    int8_t *kind_of;      /* [layer_count]; -1 for a layer with no tensors */
} comparison;

/* Buffers, and scales of activations and of the KV cache, come and go with the tool that saved the model. */
static bool counts(const bm_weight *weight) {
    const char *name = weight->module.name;
    return !weight->module.block && !bm_ends_with(name, "_scale") && !bm_ends_with(name, ".inv_freq");
}

/* "self_attn.q_proj.weight" */
static bm_name name_in_layer(const bm_source *model, const bm_module *module) {
    return bm_name_of("%s%s", strchr(module->name + strlen(model->layer_prefix), '.') + 1, module->suffix);
}

static bool has(const bm_source *model, const kind *layer, const bm_weight *like) {
    return bm_source_in_layer(model, layer->layer, name_in_layer(model, &like->module).text) != NULL;
}

static bool is_within(const bm_source *model, const kind *part, const kind *whole) {
    for (const bm_weight *weight = part->first; weight < part->end; weight++)
        if (counts(weight) && !has(model, whole, weight))
            return false;
    return whole->has_experts || !part->has_experts;
}

static unsigned sublayer_of(const bm_weight *weight) {
    bm_role role = weight->module.role;
    if (!(weight->module.is_matrix || bm_weight_is_doubtful(weight)) || !bm_role_is_body(role))
        return 0;
    return role == BM_ROLE_ATTENTION || role == BM_ROLE_LINEAR_ATTENTION ? ATTENDS : FEEDS;
}

static kind describe(const bm_source *model, const bm_weight *first) {
    kind layer = {.first = first, .end = first, .layer = first->module.layer};
    for (; layer.end < model->weights.items + model->weights.count && layer.end->module.layer == layer.layer;
         layer.end++) {
        layer.tensors += counts(layer.end) || (layer.end->module.block && !layer.has_experts);
        layer.biases += bm_ends_with(layer.end->module.name, ".bias");
        layer.has_experts |= layer.end->module.block != NULL;
        layer.sublayers |= sublayer_of(layer.end);
    }
    return layer;
}

/* False if there are too many kinds. */
static bool sort_layers(comparison *work) {
    const bm_source *model = work->model;
    for (const bm_weight *weight = model->weights.items; weight < model->weights.items + model->weights.count;) {
        kind layer = describe(model, weight);
        weight = layer.end;
        if (layer.layer < 0)
            continue;
        int k = 0;
        while (k < work->kind_count &&
               !(work->kinds[k].tensors == layer.tensors && is_within(model, &layer, &work->kinds[k])))
            k++;
        if (k == MOST_KINDS)
            return false;
        if (k == work->kind_count)
            work->kinds[work->kind_count++] = layer;
        work->kinds[k].count++;
        work->kind_of[layer.layer] = (int8_t)k;
    }
    return true;
}

/* Whether every list in the config that has an entry for each layer says the same of these two. */
static bool are_set_alike(const bm_source *model, int32_t a, int32_t b) {
    for (bm_json_member m = bm_json_first(model->text_config); m.key; m = bm_json_next(m))
        if (bm_json_type_of(m.value) == BM_JSON_ARRAY && bm_json_count(m.value) >= (size_t)model->layer_count &&
            !bm_json_equal(bm_json_at(m.value, (size_t)a), bm_json_at(m.value, (size_t)b)))
            return false;
    return true;
}

static bool config_tells_apart(const comparison *work, const kind *part, const kind *whole) {
    for (int32_t layer = 0; layer < work->model->layer_count; layer++)
        if (work->kind_of[layer] == whole - work->kinds && are_set_alike(work->model, part->layer, layer))
            return false;
    return true;
}

/* The smallest kind that has all that `part` has, and more. */
static const kind *find_whole(const comparison *work, const kind *part) {
    const kind *best = NULL;
    for (const kind *other = work->kinds; other < work->kinds + work->kind_count; other++)
        if (other->tensors > part->tensors && (!best || other->tensors < best->tensors) &&
            is_within(work->model, part, other))
            best = other;
    return best;
}

/* Whether the layer has other tensors of the module that would hold this one. */
static bool has_parent(const bm_source *model, const kind *layer, const bm_weight *absent) {
    bm_name name = name_in_layer(model, &absent->module);
    if (*absent->module.suffix)
        name.text[bm_parent_length(name.text)] = 0;
    size_t length = (size_t)bm_parent_length(name.text);
    for (const bm_weight *weight = layer->first; length && weight < layer->end; weight++)
        if (strncmp(name_in_layer(model, &weight->module).text, name.text, length + 1) == 0)
            return true;
    return false;
}

/* `odd` says that no other layer is like `part`, and that the config gives no reason. */
static bool is_surely_lost(const comparison *work, const kind *part, const kind *whole, const bm_weight *absent,
                           bool odd) {
    const bm_module *module = &absent->module;
    bool in_mlp = module->projection != BM_NO_PROJECTION, closes = module->is_matrix && module->writes_residual;
    if (closes && work->outputs_counted)
        return false;
    if (has_parent(work->model, part, absent) && (in_mlp || closes))
        return !part->has_experts == !whole->has_experts;
    if (module->role == BM_ROLE_ROUTER && module->is_matrix && part->has_experts)
        return true;
    /* A layer that reuses an earlier one's keys and values has no matrices for them. */
    if (!odd || (module->role == BM_ROLE_ATTENTION && bm_source_setting(work->model, "num_kv_shared_layers", 0)))
        return false;
    /* A first layer often does without a norm or a mix with earlier layers, and one layer may have extras. */
    bool usual_bias = bm_ends_with(module->name, ".bias") && (whole->count > 1 || whole->biases > 1);
    return (part->layer > 0 && whole->count > 1) ||
           ((module->fused || usual_bias) && has_parent(work->model, part, absent));
}

static bool keeps_norms(const bm_source *model, const kind *part, const kind *whole) {
    for (const bm_weight *weight = whole->first; weight < whole->end; weight++) {
        bm_name name = bm_name_of("%s", weight->module.name + strlen(model->layer_prefix));
        bool of_the_layer = strchr(name.text, '.') == strrchr(name.text, '.');
        if (weight->module.role == BM_ROLE_NORM && of_the_layer && !has(model, part, weight))
            return false;
    }
    return true;
}

static void compare(const comparison *work, const kind *part, const kind *whole) {
    const bm_source *model = work->model;
    bm_findings *findings = &work->audit->findings;
    bm_name layer = bm_name_of("%s%d", model->layer_prefix, part->layer);
    bool odd = part->count == 1 && !config_tells_apart(work, part, whole), routes = false;
    unsigned lost = whole->sublayers & ~part->sublayers;
    if (lost && (odd || keeps_norms(model, part, whole))) {
        bm_report(findings, BM_PART_MISSING, BM_ERROR, layer.text, "this layer has no %s, which layer %d has",
                  lost & FEEDS ? "MLP" : "attention", whole->layer);
        return;
    }
    for (const bm_weight *weight = part->first; weight < part->end; weight++)
        routes |= weight->module.role == BM_ROLE_ROUTER;
    if (routes && whole->has_experts && !part->has_experts)
        bm_report(findings, BM_PART_MISSING, BM_ERROR, layer.text, "this layer has a router, but no experts");
    for (const bm_weight *weight = whole->first; weight < whole->end; weight++)
        if (counts(weight) && !has(model, part, weight) && is_surely_lost(work, part, whole, weight, odd))
            bm_report(findings, BM_PART_MISSING, BM_ERROR,
                      bm_name_of("%s.%s", layer.text, name_in_layer(model, &weight->module).text).text,
                      "it is absent, and layer %d, which is otherwise the same, has it", whole->layer);
}

bool bm_check_siblings(bm_audit *audit, bm_error *err) {
    const bm_source *model = audit->model;
    if (model->layer_count < 2)
        return true;
    comparison work = {.audit = audit, .model = model, .kind_of = bm_allocate(model->layer_count, 1, err)};
    if (!work.kind_of)
        return false;
    work.outputs_counted = bm_found(&audit->findings, BM_PART_MISSING) > 0;
    memset(work.kind_of, -1, (size_t)model->layer_count);
    bool sorted = sort_layers(&work);
    for (const kind *part = work.kinds; sorted && part < work.kinds + work.kind_count; part++) {
        const kind *whole = find_whole(&work, part);
        if (whole)
            compare(&work, part, whole);
    }
    free(work.kind_of);
    return true;
}
