/* A self-describing model that no family describes, under its own names and in its own layouts. That is all that a new
 * file in the same container needs: llama.cpp only multiplies by the matrices that are named here, and so takes them in
 * any type. What it does with another tensor is unknown, and that one stays as it is. */
#include "base/sizes.h"
#include "source/survey.h"

/* Anything smaller on either side is a gate, and costs nothing to keep. */
enum { SMALLEST_SIDE = 32 };

/* By what follows the layer's number, or by the whole name. */
static const struct {
    bm_role role;
    int rank;
    const char *leaves;
} MATRICES[] = {
    {BM_ROLE_EMBEDDING, 2, "token_embd"},
    {BM_ROLE_HEAD, 2, "output"},
    {BM_ROLE_ATTENTION, 2,
     "attn_q attn_k attn_v attn_qkv attn_output attn_gate attn_qkv_gate attn_q_a attn_q_b attn_kv attn_kv_a_mqa "
     "attn_kv_b attn_output_a attn_output_b attn_o cross_attn_q cross_attn_k cross_attn_v cross_attn_o"},
    {BM_ROLE_ATTENTION, 3, "attn_k_b attn_v_b"},
    {BM_ROLE_LINEAR_ATTENTION, 2,
     "ssm_in ssm_x ssm_out shortconv.in_proj shortconv.out_proj time_mix_key time_mix_value time_mix_receptance "
     "time_mix_gate time_mix_output"},
    {BM_ROLE_MLP, 2,
     "ffn_gate ffn_up ffn_down ffn_latent_up ffn_latent_down channel_mix_key channel_mix_value channel_mix_receptance "
     "per_layer_token_embd nextn.eh_proj nextn.embed_tokens nextn.shared_head_head"},
    {BM_ROLE_ROUTER, 2, "ffn_gate_inp"},
    {BM_ROLE_EXPERT, 3, "ffn_gate_exps ffn_up_exps ffn_down_exps ffn_gate_up_exps"},
    {BM_ROLE_SHARED_EXPERT, 2, "ffn_gate_shexp ffn_up_shexp ffn_down_shexp"},
};

static bm_role role_of(const bm_weight *weight, const char *leaf) {
    const bm_stored *stored = weight->stored;
    for (size_t i = 0; weight->module.is_matrix && i < BM_COUNT(MATRICES); i++)
        if (MATRICES[i].rank == weight->rank && bm_has_word(MATRICES[i].leaves, leaf))
            return MATRICES[i].role != BM_ROLE_EXPERT && bm_role_is_body(MATRICES[i].role) &&
                           bm_min(stored->rows, stored->cols) < SMALLEST_SIDE
                       ? BM_ROLE_GATE
                       : MATRICES[i].role;
    return strstr(leaf, "norm") && !bm_stored_is_quantized(stored) ? BM_ROLE_NORM : BM_ROLE_OTHER;
}

static bm_projection projection_of(const char *leaf) {
    return bm_starts_with(leaf, "ffn_gate")   ? BM_GATE
           : bm_starts_with(leaf, "ffn_up")   ? BM_UP
           : bm_starts_with(leaf, "ffn_down") ? BM_DOWN
                                              : BM_NO_PROJECTION;
}

static bool make_stack(bm_source *source, bm_weight *weight, const char *leaf, bm_error *err) {
    bm_module *module = &weight->module;
    module->stack = (int32_t)bm_min(weight->stored->stack, INT32_MAX);
    module->leaf = leaf;
    module->stacked = module->name;
    weight->stack_stride = weight->stored->rows;
    weight->matrix = bm_matrix_rows(weight->matrix, 0, weight->stored->rows, 1);
    module->block = bm_arena_copy_prefix(&source->arena, module->name, (size_t)bm_parent_length(module->name), err);
    return module->block != NULL;
}

bool bm_survey_take_as_stored(bm_survey *survey, size_t index, bm_error *err) {
    bm_source *source = survey->source;
    const bm_stored *stored = &source->stored.items[index];
    bm_weight *weight = BM_PUSH(&source->weights, err);
    if (!weight || !bm_survey_start_weight(survey, stored, survey->tensors[index], weight, err))
        return false;
    bm_module *module = &weight->module;
    const char *start = NULL, *end = NULL, *prefix = source->layer_prefix;
    int64_t layer = bm_first_number(module->name, &start, &end);
    const char *leaf = layer < 0 ? module->name : end + 1;
    bool quantized = bm_stored_is_quantized(stored);
    module->layer = layer >= 0 && prefix && bm_starts_with(module->name, prefix) ? (int32_t)layer : -1;
    module->is_matrix = quantized || (*module->suffix && (weight->rank == 2 || weight->rank == 3) &&
                                      bm_dtype_is_plain_float(weight->dtype));
    module->role = role_of(weight, leaf);
    module->is_matrix &=
        module->role != BM_ROLE_NORM && (quantized || module->role != BM_ROLE_OTHER || weight->rank == 2);
    module->is_linear = module->is_matrix && module->role != BM_ROLE_EMBEDDING;
    if (module->is_matrix)
        weight->matrix = bm_matrix_of(stored);
    if (bm_role_is_body(module->role))
        module->projection = projection_of(leaf);
    if (module->role == BM_ROLE_EXPERT && !make_stack(source, weight, leaf, err))
        return false;
    module->writes_residual = module->projection == BM_DOWN || bm_has_word("attn_output ssm_out", leaf);
    module->rows = weight->matrix.rows;
    module->cols = weight->matrix.cols;
    if (module->is_matrix && module->role == BM_ROLE_OTHER && bm_min(module->rows, module->cols) >= SMALLEST_SIDE)
        bm_tally_add(&source->doubtful, module->name);
    return true;
}

bool bm_survey_forget_naming(bm_source *source, bm_error *err) {
    static const char *const FOR_PRESETS[][2] = {{"attention.head_count", "num_attention_heads"},
                                                 {"attention.head_count_kv", "num_key_value_heads"}};
    bm_store *store = source->store;
    const char *architecture = bm_json_get_string(store->metadata.values, "general.architecture");
    source->as_stored = true;
    source->family->known = false;
    source->naming = NULL;
    for (size_t i = 0; i < store->tensors.count; i++) {
        if (!bm_rearrange_tensor(&store->metadata.rearrangements, true, &store->tensors.items[i], err))
            return false;
        store->tensors.items[i].row_order = NULL;
    }
    store->metadata.rearrangements.count = 0;
    for (size_t i = 0; architecture && i < BM_COUNT(FOR_PRESETS); i++) {
        const bm_json *value =
            bm_json_get(store->metadata.values, bm_name_of("%.100s.%s", architecture, FOR_PRESETS[i][0]).text);
        if (value)
            bm_json_put_copy(store->config, FOR_PRESETS[i][1], value);
    }
    return bm_json_check(store->config, err);
}
