/* From an adapter's modules to updates of the source's tensors, however those are named, turned, fused or stacked. */
#include "base/sizes.h"
#include "source/adapter/binding.h"
#include "source/survey.h"

/* An adapter has the names of the loaded model, which transformers may have changed from those on disk. One row of each
 * table is applied, and the first name that the source has counts. */
static const char *const TRUNKS[][2] = {
    {"*", "*"},
    {"model.language_model.*", "language_model.model.*"},
    {"model.language_model.*", "model.*"},
    {"language_model.model.*", "model.language_model.*"},
    {"model.*", "model.language_model.*"},
    {"model.*", "language_model.model.*"},
    {"model.*", "*"},
    {"model.vision_tower.*", "vision_tower.vision_model.*"},
    {"transformer.*", "*"},
    {"language_model.lm_head.*", "lm_head.*"},
    {"lm_head.*", "language_model.lm_head.*"},
    {"lm_head.*", "embed_out.*"},
    {"*", "model.*"},
};
static const char *const BLOCKS[][2] = {
    {"*", "*"},
    {"*.mlp.*", "*.block_sparse_moe.*"},
    {"*.forget_gate.*", "*.*"},
    {"*.self_attn.forget_gate.*", "*.attention.*"},
    {"*.self_attn.*", "*.attention.*"},
    {"*.self_attn.o_proj.*", "*.attention.dense.*"},
};

static const bm_weight *find_moved(const bm_binding *binding, bm_name name) {
    const bm_weight *found = NULL;
    bm_text moved = {0}, renamed = {0};
    for (size_t i = 0; !found && i < BM_COUNT(TRUNKS) * BM_COUNT(BLOCKS); i++) {
        const char *const *trunk = TRUNKS[i % BM_COUNT(TRUNKS)], *const *block = BLOCKS[i / BM_COUNT(TRUNKS)];
        bm_text_clear(&moved);
        bm_text_clear(&renamed);
        if (bm_rewrite(trunk[0], trunk[1], name.text, &moved) &&
            bm_rewrite(block[0], block[1], bm_text_string(&moved), &renamed))
            found = bm_source_find(binding->source, bm_text_string(&renamed));
    }
    bm_text_free(&moved);
    bm_text_free(&renamed);
    return found;
}

const bm_weight *bm_binding_find(const bm_binding *binding, const char *module, const char *suffix) {
    const bm_json *pairs = bm_targets_setting(&binding->source->family->targets, "transformers", "published_names");
    bm_name name = bm_name_of("%s%s", module, suffix);
    const bm_weight *found = find_moved(binding, name);
    bm_text renamed = {0};
    for (size_t i = 0; !found && i < bm_json_count(pairs); i++) {
        const bm_json *pair = bm_json_at(pairs, i);
        bm_text_clear(&renamed);
        if (bm_rewrite(bm_json_string(bm_json_at(pair, 0)), bm_json_string(bm_json_at(pair, 1)), name.text, &renamed))
            found = find_moved(binding, name = bm_name_of("%s", bm_text_string(&renamed)));
    }
    bm_text_free(&renamed);
    return found;
}

bool bm_binding_require(const bm_binding *binding, const bm_weight *weight, bm_error *err) {
    const char *model = binding->source->store->path;
    if (!weight)
        return bm_fail(err, BITMILL_ERROR_INPUT,
                       "%s has no weight to merge it into; give the model that the adapter was trained on, or merge "
                       "them with PEFT's merge_and_unload",
                       model);
    return !bm_stored_is_quantized(weight->stored) ||
           bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                   "%s holds %s as %s, which cannot be decoded for this adapter; start from what `bitmill convert "
                   "--format dense` makes of it",
                   model, weight->module.name, bm_scheme_show(bm_weight_scheme(weight)).text);
}

bm_name bm_show_shape_of(const bm_tensor *tensor) {
    bm_name shown = {{0}};
    for (int i = 0; i < tensor->rank; i++)
        shown = bm_name_of("%s%s%lld", shown.text, i ? ", " : "", (long long)tensor->shape[i]);
    return bm_name_of("[%s]", shown.text);
}

static bool fail_shapes(const bm_lora_pair *pair, const bm_weight *weight, bm_error *err) {
    const bm_tensor *tensor = weight->stored->parts[0];
    return bm_fail(err, BITMILL_ERROR_INPUT,
                   "its A of %s and B of %s do not fit %s, of %s; give the model that the adapter was trained on",
                   bm_show_shape_of(pair->a).text, bm_show_shape_of(pair->b).text, tensor->name,
                   bm_show_shape_of(tensor).text);
}

static bool overlap(const bm_axis *a, const bm_axis *b) {
    bool alternate = a->step == b->step && (a->first - b->first) % a->step;
    return !alternate && a->first <= b->first + (b->count - 1) * b->step &&
           b->first <= a->first + (a->count - 1) * a->step;
}

static bool add_update(const bm_binding *binding, const bm_stored *stored, bm_update update, bm_error *err) {
    const bm_tensor *tensor = stored->parts[0];
    bm_change *change = &binding->overlay->changes[tensor - binding->source->store->tensors.items];
    if (!bm_dtype_is_plain_float(tensor->dtype))
        return bm_fail(err, BITMILL_ERROR_UNSUPPORTED, "%s is %s, and an adapter is merged into BF16, F16 or F32",
                       tensor->name, bm_dtype_name(tensor->dtype));
    for (const bm_update *other = change->updates; other; other = other->next)
        if (overlap(&update.rows, &other->rows) && overlap(&update.cols, &other->cols))
            return bm_fail(err, BITMILL_ERROR_INPUT, "the adapter changes the same weights of %s twice", tensor->name);
    bm_update *kept = bm_arena_allocate(&binding->overlay->arena, 1, sizeof *kept, err);
    if (!kept)
        return false;
    *kept = update;
    kept->next = change->updates;
    change->updates = kept;
    return true;
}

/* A convolution's kernel counts among its inputs. */
static int64_t width_of(const bm_tensor *tensor) {
    return bm_tensor_elements(tensor) / tensor->shape[0];
}

static bm_factor factor_a(const bm_tensor *a, int64_t expert, int64_t rank) {
    return (bm_factor){a, expert * rank * width_of(a), 1, width_of(a)};
}

/* The experts take turns along B's rows, while each has its own rows of A. */
static bm_factor factor_b(const bm_tensor *b, int64_t expert, int64_t experts) {
    return (bm_factor){b, expert, width_of(b), experts};
}

/* One row, which is given whole. */
static bm_update row_update(int64_t row, int64_t width, const bm_tensor *values, int64_t start, float scale) {
    return (bm_update){.rows = {row, 1, 1, {0}},
                       .cols = {0, 1, width, {values, start, 1, 0}},
                       .width = width,
                       .rank = 1,
                       .scale = scale};
}

typedef struct product {
    bm_factor outputs, inputs;
    int64_t rank;
    float scale;
} product;

/* A view that is joined is so from whole pieces, one after another. */
static bool bind_view(const bm_binding *binding, const bm_matrix *view, product p, bm_error *err) {
    for (int32_t i = 0; i < view->piece_count; p.outputs.start += view->pieces[i++].rows * p.outputs.line_step)
        if (!bind_view(binding, &view->pieces[i], p, err))
            return false;
    bm_update update = {{view->first_row, view->row_step, view->rows, p.outputs},
                        {0, 1, view->cols, p.inputs},
                        .width = view->width,
                        .rank = p.rank,
                        .scale = p.scale};
    if (view->transposed) {
        update.rows = (bm_axis){view->first_row, view->row_step, view->cols, p.inputs};
        update.cols = (bm_axis){view->first_col, view->col_step, view->rows, p.outputs};
    }
    return !view->stored || add_update(binding, view->stored, update, err);
}

/* ---- Linear layers, embeddings and convolutions ---- */

static bool bind_bias(const bm_binding *binding, const bm_lora_pair *pair, float scale, bm_error *err) {
    const bm_weight *bias = bm_binding_find(binding, pair->module, ".bias");
    int64_t count = bm_tensor_elements(pair->bias);
    if (!bias || bm_tensor_elements(bias->stored->parts[0]) != count)
        return bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                       "its B has a bias, and the layer has none of that size to add it to, so it cannot be merged");
    return bm_binding_require(binding, bias, err) &&
           add_update(binding, bias->stored, row_update(0, count, pair->bias, 0, scale), err);
}

static bool bind_linear(const bm_binding *binding, const bm_lora_pair *pair, const bm_weight *weight, bm_error *err) {
    if (!bm_binding_require(binding, weight, err))
        return false;
    const bm_tensor *tensor = weight->stored->parts[0];
    if (tensor->rank < 2 || !tensor->bytes)
        return fail_shapes(pair, weight, err);
    bool viewed = binding->source->naming && weight->module.is_matrix; /* it may be split, or stacked in groups */
    if (binding->source->naming && !viewed && tensor->rank > 2)
        return bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                       "%s may have its axes in %s's order; start from the release that the adapter was trained on",
                       tensor->name, binding->source->naming->convention->library);
    int64_t rank = pair->a->shape[0], rows = viewed ? weight->matrix.rows : tensor->shape[0];
    int64_t width = viewed ? weight->matrix.cols : width_of(tensor);
    bm_axis outputs = {0, 1, pair->b->shape[0], factor_b(pair->b, 0, 1)};
    bm_axis inputs = {0, 1, width_of(pair->a), factor_a(pair->a, 0, rank)};
    /* PEFT goes by each layer's class, whatever "fan_in_fan_out" says, so that counts only where no family knows. */
    bool said = !binding->source->family->known && !bm_tensor_is_decoded(tensor) && weight != binding->source->head &&
                bm_json_get_boolean(binding->settings.config, "fan_in_fan_out", false);
    bool turned = pair->embeds || weight->matrix.transposed || (said && inputs.count == rows);
    bm_update update = {turned ? inputs : outputs, turned ? outputs : inputs, .width = width, .rank = rank};
    if (update.rows.count != rows || update.cols.count != width)
        return fail_shapes(pair, weight, err);
    const bm_name parameter = bm_name_of("%s.weight", pair->module);
    bool is_parameter = bm_lora_lists(&binding->settings, "target_parameters", parameter.text);
    if (!bm_lora_scale(&binding->settings, is_parameter ? parameter.text : pair->module, rank, &update.scale, err))
        return false;
    const product whole = {update.rows.factor, update.cols.factor, rank, update.scale};
    return (weight->matrix.pieces ? bind_view(binding, &weight->matrix, whole, err)
                                  : add_update(binding, weight->stored, update, err)) &&
           (!pair->bias || bind_bias(binding, pair, update.scale, err));
}

/* ---- Experts ---- */

static bool bind_expert(const bm_binding *binding, int32_t layer, int32_t expert, bm_projection projection,
                        const product *p, bm_error *err) {
    bm_matrix view, first;
    const bm_weight *weight = bm_source_expert(binding->source, layer, expert, projection, false, &view);
    if (!bm_binding_require(binding, weight, err))
        return false;
    if (!bm_source_expert(binding->source, layer, 0, projection, false, &first) || first.rows != view.rows ||
        first.cols != view.cols)
        return bm_fail(err, BITMILL_ERROR_INPUT, "%s has another shape than the layer's first expert",
                       weight->module.name);
    return bind_view(binding, &view, *p, err);
}

/* "….experts.17.up_proj", where the source has a stack or another spelling. */
static bool bind_one_expert(const bm_binding *binding, const bm_lora_pair *pair, int32_t layer, int32_t expert,
                            bm_error *err) {
    bm_projection projection = bm_family_projection(binding->source->family, bm_after_last(pair->module, '.'));
    bm_matrix view;
    const bm_weight *weight = projection == BM_NO_PROJECTION
                                  ? NULL
                                  : bm_source_expert(binding->source, layer, expert, projection, false, &view);
    if (!bm_binding_require(binding, weight, err))
        return false;
    if (view.rows != pair->b->shape[0] || view.cols != width_of(pair->a))
        return fail_shapes(pair, weight, err);
    product p = {factor_b(pair->b, 0, 1), factor_a(pair->a, 0, 0), .rank = pair->a->shape[0]};
    return bm_lora_scale(&binding->settings, pair->module, p.rank, &p.scale, err) &&
           bind_expert(binding, layer, expert, projection, &p, err);
}

/* The rule by which the family's floats hold gates, and so transformers does, though this source may not. */
static const bm_stack_rule *published_gates(const bm_binding *binding, const bm_weight *gate) {
    const bm_family *family = binding->source->family;
    bool as_published = gate->stack_rule && !bm_tensor_is_decoded(gate->stored->parts[0]);
    for (size_t i = 0; !as_published && i < family->stacks.count; i++)
        if (family->stacks.items[i].published && family->stacks.items[i].fused && !family->stacks.items[i].bias)
            return &family->stacks.items[i];
    return gate->stack_rule;
}

/* A stack's A is over its inputs or over its outputs, by the release of PEFT and the model's class. Shapes tell which,
 * unless the matrices are square; but then those of the layer's other stack do. */
static bool settle_square(const bm_binding *binding, const bm_lora_pair *pair, const bm_weight *gate, bool down,
                          bool *flipped, bm_error *err) {
    const char *name = pair->a->name;
    bm_name other =
        bm_name_of("%.*s%s.lora_A.weight", (int)(strstr(name, ".experts") ? strstr(name, ".experts") - name : 0), name,
                   down ? ".experts.base_layer" : ".experts");
    const bm_tensor *sibling = bm_store_find(binding->overlay->adapter, other.text);
    if (sibling && sibling != pair->a && sibling->rank == 2) {
        *flipped = (sibling->shape[1] == gate->module.cols) != down;
        return true;
    }
    /* Since 0.22, A is over the inputs of a stack that is [outputs][inputs], or whose class says that it is turned. */
    const char *version = bm_json_get_string(binding->settings.config, "peft_version");
    const bm_stack_rule *rule = published_gates(binding, gate);
    bool interleaved = rule && rule->interleaved;
    bool as_stored = gate->stack_rule && !bm_tensor_is_decoded(gate->stored->parts[0]);
    bool turned = as_stored ? gate->matrix.transposed : rule && rule->transposed;
    *flipped = false;
    return (version && bm_compare_naturally(version, "0.22") >= 0 && (!turned || interleaved)) ||
           bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                   "the experts are square, so nothing tells their inputs from their outputs; merge the adapter with "
                   "the release of PEFT that trained it");
}

/* All of a layer's experts: either their down projections, or their gates and ups as one. */
static bool bind_stack(const bm_binding *binding, const bm_lora_pair *pair, int32_t layer, bm_error *err) {
    bm_matrix view;
    const bm_weight *gate = bm_source_expert(binding->source, layer, 0, BM_GATE, false, &view);
    if (!bm_binding_require(binding, gate, err))
        return false;
    int32_t experts = binding->source->expert_count;
    int64_t hidden = view.cols, inner = view.rows, across_a = width_of(pair->a), across_b = pair->b->shape[0];
    int64_t other = across_a == hidden ? across_b : across_b == hidden ? across_a : 0;
    if ((other != inner && other != 2 * inner) || pair->a->shape[0] % experts)
        return fail_shapes(pair, gate, err);
    bool down = other == inner, flipped = (across_a == hidden) == down;
    const bm_stack_rule *rule = published_gates(binding, gate);
    bool interleaved = rule && rule->interleaved;
    const char *parameter = !bm_ends_with(pair->module, ".experts") ? "weight" : down ? "down_proj" : "gate_up_proj";
    product p = {.rank = pair->a->shape[0] / experts};
    bool ok =
        (other != hidden || settle_square(binding, pair, gate, down, &flipped, err)) &&
        bm_lora_scale(&binding->settings, bm_name_of("%s.%s", pair->module, parameter).text, p.rank, &p.scale, err);
    for (int32_t expert = 0; ok && expert < experts; expert++) {
        const bm_factor a = factor_a(pair->a, expert, p.rank), b = factor_b(pair->b, expert, experts);
        p.outputs = flipped ? a : b;
        p.inputs = flipped ? b : a;
        int64_t to_up = (interleaved ? 1 : inner) * p.outputs.line_step;
        p.outputs.line_step *= !down && interleaved ? 2 : 1;
        ok = bind_expert(binding, layer, expert, down ? BM_DOWN : BM_GATE, &p, err);
        p.outputs.start += to_up;
        ok = ok && (down || bind_expert(binding, layer, expert, BM_UP, &p, err));
    }
    return ok;
}

/* Whether the number that ends at `end` is that of one of the language model's layers. */
static bool is_in_layers(const bm_binding *binding, const char *module, const char *end) {
    static const char *const NORMS[] = {".input_layernorm.weight", ".post_attention_layernorm.weight",
                                        ".ffn_norm.weight"};
    for (size_t i = 0; i < BM_COUNT(NORMS); i++) {
        const bm_weight *norm =
            bm_binding_find(binding, bm_name_of("%.*s", (int)(end - module), module).text, NORMS[i]);
        if (norm)
            return norm->module.layer >= 0 && !bm_role_is_tower(norm->module.role);
    }
    return false;
}

int64_t bm_binding_layer(const bm_binding *binding, const char *module, const char **rest) {
    const char *start = NULL;
    int64_t layer = bm_first_number(module, &start, rest);
    return layer >= 0 && layer <= INT32_MAX && is_in_layers(binding, module, *rest) ? layer : -1;
}

bool bm_bind_pair(const bm_binding *binding, const bm_lora_pair *pair, bm_error *err) {
    if (pair->a->rank < 2 || pair->b->rank < 2 || !pair->a->bytes || !pair->b->bytes ||
        width_of(pair->b) != pair->a->shape[0])
        return bm_fail(err, BITMILL_ERROR_INPUT, "its A of %s and B of %s are not the factors of one matrix",
                       bm_show_shape_of(pair->a).text, bm_show_shape_of(pair->b).text);
    const bm_weight *weight = bm_binding_find(binding, pair->module, ".weight");
    const char *start = NULL, *end = NULL;
    int64_t layer = weight && !weight->module.stack ? -1 : bm_binding_layer(binding, pair->module, &end);
    if (layer < 0 || pair->bias || pair->embeds)
        return bind_linear(binding, pair, weight, err);
    if (weight || bm_ends_with(pair->module, ".experts"))
        return bind_stack(binding, pair, (int32_t)layer, err);
    const char *experts = strstr(end, ".experts.");
    int64_t expert = experts ? bm_first_number(experts + 1, &start, &end) : -1;
    return expert >= 0 && expert <= INT32_MAX ? bind_one_expert(binding, pair, (int32_t)layer, (int32_t)expert, err)
                                              : bm_binding_require(binding, NULL, err);
}

/* ---- Trained tokens ---- */

/* A list is the embedding's, and that of a head which is tied to it. */
static const bm_json *find_indices(const bm_binding *binding, const char *module, const bm_weight *weight) {
    const bm_json *indices = bm_json_get(binding->settings.config, "trainable_token_indices"), *embedding = NULL;
    if (bm_json_type_of(indices) != BM_JSON_OBJECT)
        return indices;
    for (bm_json_member m = bm_json_first(indices); m.key; m = bm_json_next(m)) {
        if (bm_lora_names(m.key, module))
            return m.value;
        if (binding->source->embedding && bm_lora_names(m.key, binding->source->embedding->module.name))
            embedding = m.value;
    }
    return weight == binding->source->head ? embedding : NULL;
}

bool bm_bind_tokens(const bm_binding *binding, const char *module, const bm_tensor *rows, bm_error *err) {
    const bm_weight *weight = bm_binding_find(binding, module, ".weight");
    if (!bm_binding_require(binding, weight, err))
        return false;
    const bm_tensor *tensor = weight->stored->parts[0];
    const bm_json *indices = find_indices(binding, module, weight);
    if (tensor->rank != 2 || rows->rank != 2 || !rows->bytes || rows->shape[1] != tensor->shape[1] ||
        rows->shape[0] != (int64_t)bm_json_count(indices))
        return bm_fail(err, BITMILL_ERROR_INPUT,
                       "its shape of %s is not a row of %s for each of \"trainable_token_indices\"",
                       bm_show_shape_of(rows).text, tensor->name);
    for (int64_t i = 0; i < rows->shape[0]; i++) {
        int64_t token = bm_json_integer(bm_json_at(indices, (size_t)i), -1);
        if (token < 0 || token >= tensor->shape[0])
            return bm_fail(err, BITMILL_ERROR_INPUT,
                           "%s has no row for the token %lld; save the adapter with save_embedding_layers=True",
                           tensor->name, (long long)token);
        bm_update update = row_update(token, rows->shape[1], rows, i * rows->shape[1], 1);
        update.overwrites = true;
        if (!add_update(binding, weight->stored, update, err))
            return false;
    }
    return true;
}
