#include "engine/architecture.h"

#include <math.h>

/* Keys that a type of model heeds only if its defaults have them. A model that was converted from another type often
 * keeps the old one's, and its own code passes over them. */
static const char OWN_KEYS[] = "use_sliding_window max_window_layers global_attn_every_n_layers mup_enabled "
                               "attention_multiplier embedding_multiplier residual_multiplier logits_scaling "
                               "swiglu_limit swiglu_alpha";

#define QWEN_WINDOW "'use_sliding_window': false, 'sliding_window': 4096"
#define GROUPED_ROUTER "'scoring_func': 'sigmoid', 'routed_scaling_factor': 2.5, 'n_group': 8, 'topk_group': 4"

/* In `defaults`, ' stands for ". Three keys are ours, for constants of the models' code: latent_norm_eps,
 * router_logit_bias and swiglu_shift. */
static const bm_architecture ARCHITECTURES[] = {
    {"llama", {bm_grouped_attention, "self_attn"}, "mlp", .defaults = ""},
    {"mistral", {bm_grouped_attention, "self_attn"}, "mlp", BM_WINDOWED, .defaults = "'sliding_window': 4096"},
    {"mixtral",
     {bm_grouped_attention, "self_attn"},
     "block_sparse_moe",
     BM_WINDOWED,
     .defaults = "'rope_theta': 1e6, 'rms_norm_eps': 1e-5"},
    {"qwen2", {bm_grouped_attention, "self_attn"}, "mlp", .defaults = QWEN_WINDOW ", 'max_window_layers': 28"},
    {"qwen3",
     {bm_grouped_attention, "self_attn"},
     "mlp",
     BM_HEAD_NORMS,
     .defaults = QWEN_WINDOW ", 'max_window_layers': 28, 'head_dim': 128"},
    {"qwen3_moe",
     {bm_grouped_attention, "self_attn"},
     "mlp",
     BM_HEAD_NORMS,
     .defaults = QWEN_WINDOW ", 'norm_topk_prob': false"},
    {"qwen3_5_moe qwen3_5_moe_text",
     {bm_grouped_attention, "self_attn"},
     "mlp",
     BM_HEAD_NORMS | BM_NORMS_FROM_ONE | BM_GATE_IN_QUERY | BM_SHARED_EXPERT_GATE,
     .linear_attention = {bm_gated_delta_net, "linear_attn"},
     .defaults = "'partial_rotary_factor': 0.25"},
    {"granitemoe",
     {bm_grouped_attention, "self_attn"},
     "block_sparse_moe",
     .defaults = "'attention_multiplier': 1, 'embedding_multiplier': 1, 'residual_multiplier': 1, 'logits_scaling': 1"},
    {"gpt_oss",
     {bm_grouped_attention, "self_attn"},
     "mlp",
     BM_SINKS | BM_WINDOWED,
     .defaults = "'sliding_window': 128, 'global_attn_every_n_layers': 2, 'rope_theta': 150000, "
                 "'rms_norm_eps': 1e-5, 'router_logit_bias': true, 'swiglu_limit': 7, 'swiglu_alpha': 1.702, "
                 "'swiglu_shift': 1, 'rope_parameters': {'rope_type': 'yarn', 'factor': 32, 'truncate': false, "
                 "'original_max_position_embeddings': 4096}"},
    {"afmoe",
     {bm_grouped_attention, "self_attn"},
     "mlp",
     BM_HEAD_NORMS | BM_OUTPUT_GATE | BM_WINDOWED | BM_ROPE_ONLY_IN_WINDOW | BM_CHOICE_BIAS,
     BM_SANDWICH,
     .defaults = "'sliding_window': 1024, 'global_attn_every_n_layers': 4, 'scoring_func': 'sigmoid', "
                 "'rms_norm_eps': 1e-5, 'mup_enabled': false, 'num_shared_experts': 2"},
    {"llada2_moe",
     {bm_grouped_attention, "attention"},
     "mlp",
     BM_FUSED_QKV | BM_HEAD_NORMS | BM_CHOICE_BIAS | BM_DIFFUSION,
     .defaults = "'scoring_func': 'sigmoid', 'block_size': 32, 'partial_rotary_factor': 0.5"},
    {"deepseek_v3",
     {bm_latent_attention, "self_attn"},
     "mlp",
     BM_CHOICE_BIAS,
     .defaults = GROUPED_ROUTER ", 'latent_norm_eps': 1e-6, 'n_shared_experts': 1"},
    {"bailing_hybrid",
     {bm_latent_attention, "attention"},
     "mlp",
     BM_OUTPUT_GATE | BM_CHOICE_BIAS,
     .linear_attention = {bm_kimi_delta_attention, "attention"},
     .defaults = GROUPED_ROUTER ", 'latent_norm_eps': 1e-6, 'n_shared_experts': 1, 'rope_theta': 6e6"},
    {"glm5_next glm5_next_text",
     {bm_latent_attention, "self_attn"},
     "mlp",
     BM_INDEXER | BM_CHOICE_BIAS,
     BM_HYPER_MEAN,
     .linear_attention = {bm_kimi_delta_attention, "self_attn"},
     .defaults = "'scoring_func': 'sigmoid', 'rms_norm_eps': 1e-5, 'swiglu_limit': 10, "
                 "'routed_scaling_factor': 2.5, 'n_shared_experts': 1"},
    {"deepseek_v4",
     {bm_compressed_attention, "attn"},
     "ffn",
     BM_CHOICE_BIAS,
     BM_HYPER_LEARNED,
     .defaults = "'scoring_func': 'sqrtsoftplus', 'swiglu_limit': 10, 'n_shared_experts': 1, "
                 "'routed_scaling_factor': 1.5"},
};

const bm_architecture *bm_architecture_for(const char *type) {
    for (size_t i = 0; type && i < BM_COUNT(ARCHITECTURES); i++)
        if (bm_has_word(ARCHITECTURES[i].types, type))
            return &ARCHITECTURES[i];
    return NULL;
}

bool bm_is_own_key(const char *key) {
    return bm_has_word(OWN_KEYS, key);
}

void bm_architecture_list(bm_text *out) {
    for (size_t i = 0; i < BM_COUNT(ARCHITECTURES); i++)
        bm_text_format(out, "%s%.*s", i ? ", " : "", (int)strcspn(ARCHITECTURES[i].types, " "), ARCHITECTURES[i].types);
}

static bool is_hyper(const bm_architecture *architecture) {
    return architecture->residual == BM_HYPER_MEAN || architecture->residual == BM_HYPER_LEARNED;
}

bm_value bm_build_entry(bm_builder *b, const bm_architecture *architecture, bm_value embedded) {
    if (!bm_flag_or(b, "is_causal", true) && !b->network->block)
        bm_refuse(b, "is_causal", "false");
    float factor = bm_flag_or(b, "mup_enabled", false) ? sqrtf((float)embedded.width) : 1;
    factor = bm_real_or(b, "embedding_multiplier", factor);
    return bm_scaled(b, embedded, factor, is_hyper(architecture) ? bm_size(b, "hc_mult") : 1);
}

/* The names of what surrounds a sublayer. */
typedef struct {
    const char *norm, *sandwich_before, *sandwich_after, *hyper;
} surroundings;

static const surroundings OF_ATTENTION = {"input_layernorm|attn_norm", "input_layernorm", "post_attention_layernorm",
                                          "hc_attn"};
static const surroundings OF_FEED_FORWARD = {"post_attention_layernorm|ffn_norm", "pre_mlp_layernorm",
                                             "post_mlp_layernorm", "hc_ffn"};

static bm_value sublayer(bm_builder *b, bm_named_block block, bm_value x, const char *norm, bm_value onto) {
    x = bm_rms_norm(b, x, norm);
    size_t outer = bm_enter(b, block.scope);
    x = block.build(b, x, onto);
    bm_leave(b, outer);
    return x;
}

static bm_value connect(bm_builder *b, bm_residual kind, bm_named_block block, const surroundings *names, bm_value x) {
    const bm_value none = {0};
    if (kind == BM_PRE_NORM)
        return sublayer(b, block, x, names->norm, x);
    if (kind == BM_SANDWICH)
        return bm_sum(b, x, bm_rms_norm(b, sublayer(b, block, x, names->sandwich_before, none), names->sandwich_after));
    bm_value weights = bm_hyper_weights(b, x, names->hyper, false);
    return bm_hyper_write(b, x, weights, sublayer(b, block, bm_hyper_read(b, x, weights), names->norm, none));
}

bm_value bm_build_layer(bm_builder *b, const bm_architecture *architecture, bm_value residual) {
    bm_named_block mixer = architecture->attention;
    if (architecture->linear_attention.build) {
        size_t outer = bm_enter(b, architecture->linear_attention.scope);
        mixer = bm_has(b, "A_log") ? architecture->linear_attention : mixer;
        bm_leave(b, outer);
    }
    residual = connect(b, architecture->residual, mixer, &OF_ATTENTION, residual);
    bm_named_block feed_forward = {bm_feed_forward, architecture->feed_forward};
    return connect(b, architecture->residual, feed_forward, &OF_FEED_FORWARD, residual);
}

bm_value bm_build_exit(bm_builder *b, const bm_architecture *architecture, bm_value residual) {
    if (bm_flag_or(b, "norm_head", false))
        bm_refuse(b, "norm_head", "true");
    if (is_hyper(architecture)) {
        bool learned = architecture->residual == BM_HYPER_LEARNED;
        residual = bm_hyper_read(b, residual, learned ? bm_hyper_weights(b, residual, "hc_head", true) : (bm_value){0});
    }
    b->network->logit_scale = 1 / bm_real_or(b, "logits_scaling", 1);
    return bm_rms_norm(b, residual, "norm");
}
