"""What the cases of tiny_configs are made of: runs of keys, and the longer configs whole.

Windows, pools, clamps and the original context of a RoPE scaling are short enough to change the logits of LENGTH
tokens. Sizes differ from each other where they can, so that a swapped pair shows.
"""

# ruff: noqa: C408 (settings read better without quotes)
from dataclasses import dataclass
from typing import Any

Config = dict[str, Any]

LENGTH, WIDTH, VOCABULARY = 51, 192, 288


@dataclass(frozen=True)
class Case:
    config: Config
    packed: str = ""  # a regex for the tensors that are published in FP8 or FP4
    length: int = LENGTH
    in_mlx: bool = True  # whether mlx-lm has the model


def config(model_type: str, *parts: Config, **settings: Any) -> Config:
    common = dict(
        model_type=model_type,
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=320,
        num_hidden_layers=2,
        num_attention_heads=6,
        num_key_value_heads=2,
        max_position_embeddings=256,
        hidden_act="silu",
        rms_norm_eps=1e-5,
        rope_theta=500.0,
        tie_word_embeddings=False,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=2,
    )
    return common | {key: value for part in parts for key, value in part.items()} | settings


def wrapped(model_type: str, key: str, text: Config, **settings: Any) -> Config:
    return {"model_type": model_type, "tie_word_embeddings": False, key: text} | settings


def without(settings: Config, *keys: str) -> Config:
    return {key: value for key, value in settings.items() if key not in keys}


def scaled(kind: str, factor: float = 8.0, **settings: Any) -> Config:
    return {"rope_scaling": {"rope_type": kind, "factor": factor} | settings}


SHORT = dict(original_max_position_embeddings=32)
YARN = SHORT | dict(beta_fast=4.0, beta_slow=1.0)
WIDE_HEADS = dict(num_attention_heads=4, head_dim=64)
EXPERTS = dict(moe_intermediate_size=64, num_experts_per_tok=2)
LOCAL_EXPERTS = dict(intermediate_size=64, num_local_experts=5, num_experts_per_tok=2)
SIGMOID = EXPERTS | dict(norm_topk_prob=True, routed_scaling_factor=2.0, first_k_dense_replace=1)
GROUPED = SIGMOID | dict(n_group=4, topk_group=2)
LATENT = dict(num_attention_heads=2, num_key_value_heads=2, q_lora_rank=128, kv_lora_rank=64, qk_nope_head_dim=64)
INDEXER = dict(index_n_heads=16, index_head_dim=32)  # with few heads, scores tie at zero
STREAMS = dict(hc_mult=4, hc_eps=1e-6, hc_sinkhorn_iters=20)
TOWER = dict(depth=1, hidden_size=64, intermediate_size=64, num_heads=2, out_hidden_size=WIDTH, patch_size=2)
FP8 = dict(quant_method="fp8", fmt="e4m3", activation_scheme="dynamic", weight_block_size=[128, 128])

DEEPSEEK_V3 = config(
    "deepseek_v3",
    GROUPED,
    LATENT,
    scaled("yarn", type="yarn", mscale=1.0, mscale_all_dim=0.7, **YARN),
    qk_rope_head_dim=32,
    v_head_dim=96,
    n_routed_experts=12,
    n_shared_experts=2,
    scoring_func="sigmoid",
    topk_method="noaux_tc",
)
DEEPSEEK_V4 = config(
    "deepseek_v4",
    EXPERTS,
    WIDE_HEADS,
    INDEXER,
    STREAMS,
    scaled("yarn", type="yarn", **YARN),
    num_hidden_layers=3,
    intermediate_size=64,  # transformers takes it for the experts' width
    num_key_value_heads=1,
    q_lora_rank=128,
    qk_rope_head_dim=16,
    o_groups=2,
    o_lora_rank=128,
    sliding_window=11,
    compress_ratios=[0, 4, 128],
    compress_rope_theta=2000.0,
    index_topk=5,
    n_routed_experts=5,
    n_shared_experts=1,
    num_hash_layers=1,
    num_nextn_predict_layers=0,
    norm_topk_prob=True,
    routed_scaling_factor=1.5,
    scoring_func="sqrtsoftplus",
    swiglu_limit=1.25,
    quantization_config=FP8 | dict(scale_fmt="ue8m0"),
)
DEEPSEEK_V4_PACKED = r"\.(w[123]|wq_[ab]|wo_[ab]|attn\.wkv)\.weight"
GLM5_TEXT = config(
    "glm5_next_text",
    SIGMOID,
    LATENT,
    INDEXER,
    STREAMS,
    layer_types=["linear_attention", "deepseek_sparse_attention"],
    mlp_layer_types=["dense", "sparse"],
    indexer_types=["full", "full"],
    linear_attn_config=dict(num_heads=2, head_dim=64, short_conv_kernel_size=4, gate_lower_bound=-5.0),
    qk_rope_head_dim=0,
    v_head_dim=96,
    mla_use_nope=True,
    index_topk=12,
    index_kpool=4,
    index_kpool_compress=True,
    index_kpool_always_select_tail=True,
    n_routed_experts=5,
    n_shared_experts=1,
    n_group=1,
    topk_group=1,
    num_nextn_predict_layers=0,
    scoring_func="sigmoid",
    swiglu_limit=1.25,
)
BAILING_HYBRID = config(
    "bailing_hybrid",
    GROUPED,
    LATENT,
    architectures=["BailingMoeV3ForCausalLM"],
    layer_group_size=2,
    head_dim=64,
    qk_rope_head_dim=32,
    v_head_dim=64,
    rope_interleave=True,
    gated_attention_proj_granularity_type="head_wise",
    short_conv_kernel_size=4,
    no_kda_lora=True,
    kda_safe_gate=True,
    kda_lower_bound=-5.0,
    use_qk_norm=True,
    num_experts=12,
    num_shared_experts=1,
    moe_shared_expert_intermediate_size=64,
    num_nextn_predict_layers=0,
    score_function="sigmoid",
    rms_norm_eps=1e-6,
)
LLADA2 = config(
    "llada2_moe",
    GROUPED,
    architectures=["LLaDA2MoeModelLM"],
    mask_token_id=7,
    head_dim=32,
    partial_rotary_factor=0.5,
    use_qk_norm=True,
    use_qkv_bias=False,
    num_experts=12,
    num_shared_experts=1,
    score_function="sigmoid",
    moe_router_enable_expert_bias=True,
    block_size=8,
)
AFMOE = config(
    "afmoe",
    EXPERTS,
    WIDE_HEADS,
    layer_types=["sliding_attention", "full_attention"],
    global_attn_every_n_layers=2,
    sliding_window=11,
    mup_enabled=True,
    num_dense_layers=1,
    num_experts=5,
    num_shared_experts=1,
    score_func="sigmoid",
    route_norm=True,
    route_scale=2.0,
)
QWEN3_5_TEXT = config(
    "qwen3_5_moe_text",
    EXPERTS,
    WIDE_HEADS,
    full_attention_interval=2,
    layer_types=["linear_attention", "full_attention"],
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    linear_key_head_dim=32,
    linear_value_head_dim=64,
    linear_conv_kernel_dim=4,
    num_experts=5,
    shared_expert_intermediate_size=128,
    rope_parameters=dict(rope_type="default", rope_theta=500.0, partial_rotary_factor=0.25, mrope_section=[4, 2, 2]),
)
GPT_OSS = config(
    "gpt_oss",
    LOCAL_EXPERTS,
    WIDE_HEADS,
    scaled("yarn", **YARN),
    attention_bias=True,
    layer_types=["sliding_attention", "full_attention"],
    sliding_window=11,
)
GRANITE_MOE = config(
    "granitemoe",
    LOCAL_EXPERTS,
    tie_word_embeddings=True,
    attention_bias=False,
    embedding_multiplier=6.0,
    attention_multiplier=0.125,
    residual_multiplier=0.7,
    logits_scaling=2.0,
)
LATER_WINDOWS = dict(use_sliding_window=True, sliding_window=11, max_window_layers=1)
LONG_ROPE: Config = dict(short_factor=[1 + n / 16 for n in range(16)], long_factor=[1.0 + n for n in range(16)])
QWEN3_MOE_LAYERS = EXPERTS | WIDE_HEADS | dict(num_experts=5, decoder_sparse_step=1, mlp_only_layers=[])
GLM4_MOE = dict(n_routed_experts=12, n_shared_experts=1, attention_bias=False, use_qk_norm=True, rope_scaling=None)
GRANITE_KEYS = dict(attention_multiplier=0.5, embedding_multiplier=3.0, residual_multiplier=0.5, logits_scaling=2.0)
GEMMA = WIDE_HEADS | dict(hidden_activation="gelu_pytorch_tanh", query_pre_attn_scalar=48, tie_word_embeddings=True)
GEMMA2 = config("gemma2", GEMMA, attn_logit_softcapping=2.0, final_logit_softcapping=3.0, sliding_window=64)
# mlx-lm rounds the root of the hidden size to BF16.
GEMMA3 = config(
    "gemma3_text",
    GEMMA,
    scaled("linear"),
    sliding_window=11,
    sliding_window_pattern=2,
    rope_local_base_freq=90.0,
    hidden_size=256,
)
SIGLIP = dict(model_type="siglip_vision_model", image_size=28, patch_size=14, vision_use_head=False)
PIXTRAL = dict(model_type="pixtral", image_size=28, patch_size=14, head_dim=32)
ENCODER = dict(hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
MINISTRAL3 = without(config("ministral3", WIDE_HEADS), "rope_theta")
MINISTRAL3["rope_parameters"] = YARN | dict(
    rope_type="yarn",
    type="yarn",
    rope_theta=500.0,
    factor=4.0,
    original_max_position_embeddings=64,
    llama_4_scaling_beta=0.1,
    mscale=1.0,
    mscale_all_dim=1.0,
)
MISTRAL4 = without(DEEPSEEK_V3, "rope_scaling", "rope_theta", "scoring_func", "topk_method") | dict(
    model_type="mistral4", rope_parameters=MINISTRAL3["rope_parameters"], n_group=1, topk_group=1
)
DEEP_TOWER = TOWER | dict(deepstack_visual_indexes=[0], num_position_embeddings=16)
OLMO3 = config(
    "olmo3",
    scaled("yarn", **YARN),
    rope_theta=500000.0,
    layer_types=["sliding_attention", "full_attention"],
    sliding_window=11,
)
DEEPSEEK_V2 = DEEPSEEK_V3 | dict(
    model_type="deepseek_v2", scoring_func="softmax", topk_method="group_limited_greedy", norm_topk_prob=False
)
NEMOTRON_H = config(
    "nemotron_h",
    GROUPED,
    WIDE_HEADS,
    num_hidden_layers=4,
    hybrid_override_pattern="M-*E",
    layer_norm_epsilon=1e-4,
    mamba_num_heads=8,
    mamba_head_dim=32,
    n_groups=2,
    ssm_state_size=32,
    conv_kernel=4,
    chunk_size=16,
    mamba_hidden_act="silu",
    mlp_hidden_act="relu2",
    use_conv_bias=True,
    use_bias=False,
    mamba_proj_bias=False,
    attention_bias=False,
    mlp_bias=False,
    n_routed_experts=12,
    n_shared_experts=1,
    moe_shared_expert_intermediate_size=128,
)
GRANITE_HYBRID = GRANITE_MOE | dict(
    model_type="granitemoehybrid",
    layer_types=["mamba", "attention"],
    position_embedding_type="nope",
    shared_intermediate_size=128,
    mamba_n_heads=8,
    mamba_d_head=48,
    mamba_expand=2,
    mamba_n_groups=1,
    mamba_d_state=32,
    mamba_d_conv=4,
    mamba_chunk_size=16,
    mamba_conv_bias=True,
    mamba_proj_bias=False,
)
LFM2 = dict(
    layer_types=["conv", "full_attention"], norm_eps=1e-4, conv_L_cache=3, conv_bias=False, tie_word_embeddings=True
)
LFM2_WIDTHS = dict(
    conv_dim=WIDTH,
    block_dim=WIDTH,
    block_ff_dim=384,
    block_multiple_of=64,
    block_ffn_dim_multiplier=1.0,
    block_auto_adjust_ff_dim=True,
)
LLAMA4_TEXT = config(
    "llama4_text",
    LOCAL_EXPERTS,
    WIDE_HEADS,
    num_hidden_layers=4,  # the fourth has no RoPE
    num_experts_per_tok=1,
    intermediate_size_mlp=320,
    interleave_moe_layer_step=2,
    attention_bias=False,
    attention_chunk_size=64,
    use_qk_norm=True,
    rope_scaling=None,
)
LLAMA4_TOWER = dict(hidden_size=64, intermediate_size=256, num_hidden_layers=1, num_attention_heads=2, image_size=28)
LLAMA4_TOWER |= dict(vision_output_dim=64, projector_input_dim=64, projector_output_dim=64)
GEMMA4 = without(GEMMA3, "rope_scaling", "rope_theta", "rope_local_base_freq", "query_pre_attn_scalar") | dict(
    model_type="gemma4_text",
    layer_types=["sliding_attention", "full_attention"],
    global_head_dim=128,
    num_global_key_value_heads=1,
    attention_k_eq_v=True,
    final_logit_softcapping=3.0,
    hidden_size_per_layer_input=0,
    num_kv_shared_layers=0,
    use_double_wide_mlp=False,
    rope_parameters=dict(
        sliding_attention=dict(rope_type="default", rope_theta=90.0),
        full_attention=dict(rope_type="proportional", rope_theta=500.0, partial_rotary_factor=0.25),
    ),
)
GEMMA4_EXPERTS = dict(enable_moe_block=True, num_experts=5, top_k_experts=2, moe_intermediate_size=64)
GEMMA4_TOWER = ENCODER | dict(num_key_value_heads=2, head_dim=32, patch_size=4, position_embedding_size=16)
GEMMA4_WRAPPER = dict(vision_config=GEMMA4_TOWER, audio_config=None, vocab_size=VOCABULARY, tie_word_embeddings=True)
PER_LAYER = dict(
    hidden_size_per_layer_input=64,
    vocab_size_per_layer_input=VOCABULARY,
    attention_k_eq_v=False,
    num_global_key_value_heads=None,
    num_hidden_layers=4,
    num_kv_shared_layers=2,
    layer_types=["sliding_attention", "full_attention"] * 2,
)
GLM4V_ROPE = dict(rope_type="default", rope_theta=500.0, partial_rotary_factor=0.5, mrope_section=[2, 3, 3])
GLM4V_TEXT = config("glm4v_text", rope_parameters=GLM4V_ROPE)
GLM4V_MOE_TEXT = GLM4V_TEXT | GROUPED | dict(model_type="glm4v_moe_text", n_routed_experts=12)
GEMMA4_SMALL = GEMMA4 | PER_LAYER | dict(use_double_wide_mlp=True)
GEMMA3N = without(GEMMA3, "query_pre_attn_scalar", "sliding_window_pattern") | dict(
    model_type="gemma3n_text",
    rope_scaling=None,
    num_hidden_layers=4,
    num_kv_shared_layers=2,
    layer_types=PER_LAYER["layer_types"],
    intermediate_size=[320, 256, 320, 384],
    activation_sparsity_pattern=[0.95, 0.6, 0.0, 0.0],
    hidden_size_per_layer_input=64,
    vocab_size_per_layer_input=256,
    final_logit_softcapping=3.0,
    altup_num_inputs=3,
    altup_active_idx=0,
    altup_coef_clip=120.0,
    altup_correct_scale=True,
    laurel_rank=64,
)
WINDOW_FIRST = dict(layer_types=["sliding_attention", "full_attention"], sliding_window=11)
COHERE = dict(layer_norm_eps=1e-4, logit_scale=0.75, tie_word_embeddings=True, head_dim=32)
HUNYUAN = WIDE_HEADS | dict(attention_bias=False, rope_scaling=dict(type="dynamic", alpha=50.0, factor=1.0))
DEEPSEEK_V32 = DEEPSEEK_V3 | INDEXER | dict(model_type="deepseek_v32", index_head_dim=64, index_topk=64)
GLM_MOE_DSA = without(DEEPSEEK_V32, "rope_scaling", "rope_theta") | dict(
    model_type="glm_moe_dsa",
    rope_parameters=dict(rope_type="default", rope_theta=500.0),
    moe_layer_freq=1,
    attention_bias=False,
)
KIMI_LINEAR = config(
    "kimi_linear",
    LATENT,
    q_lora_rank=None,
    head_dim=64,
    qk_rope_head_dim=32,
    v_head_dim=96,
    mla_use_nope=True,
    model_max_length=256,
    linear_attn_config=dict(num_heads=2, head_dim=64, short_conv_kernel_size=4, kda_layers=[1], full_attn_layers=[2]),
    moe_intermediate_size=64,
    first_k_dense_replace=1,
    num_experts=5,
    num_experts_per_token=2,
    num_shared_experts=1,
    routed_scaling_factor=2.0,
)
MIMO = without(config("mimo_v2_flash", GROUPED, WIDE_HEADS), "rms_norm_eps", "first_k_dense_replace") | dict(
    layernorm_epsilon=1e-5,
    hybrid_layer_pattern=[0, 1],
    moe_layer_freq=[0, 1],
    head_dim=96,
    v_head_dim=64,
    rope_theta=5e6,
    partial_rotary_factor=0.334,
    attention_value_scale=0.5,
    add_swa_attention_sink_bias=True,
    add_full_attention_sink_bias=False,
    sliding_window_size=64,
    swa_rope_theta=1e4,
    swa_num_attention_heads=4,
    swa_num_key_value_heads=4,
    swa_head_dim=96,
    swa_v_head_dim=64,
    n_routed_experts=12,
    n_shared_experts=None,
    scoring_func="sigmoid",
    topk_method="noaux_tc",
)
STEP3P5 = without(config("step3p5", WIDE_HEADS, WINDOW_FIRST), "num_key_value_heads") | dict(
    num_attention_groups=2,
    attention_other_setting=dict(
        attention_type="sliding_attention", num_attention_heads=8, num_attention_groups=2, head_dim=64
    ),
    use_head_wise_attn_gate=True,
    rope_theta=[90.0, 500.0],
    partial_rotary_factors=[1.0, 0.5],
    moe_layers_enum="1",
    moe_num_experts=5,
    moe_top_k=2,
    moe_intermediate_size=64,
    share_expert_dim=128,
    moe_router_scaling_factor=2.0,
    swiglu_limits=[0.0, 0.75],
    swiglu_limits_shared=[1.0, 1.25],
)
STEP_TOWER = ENCODER | dict(image_size=56, patch_size=14)
LONGCAT = without(config("longcat_flash", LATENT), "num_hidden_layers", "intermediate_size") | dict(
    num_layers=2,
    attention_method="MLA",
    attention_bias=False,
    head_dim=32,
    qk_rope_head_dim=32,
    v_head_dim=96,
    mla_scale_q_lora=True,
    mla_scale_kv_lora=True,
    ffn_hidden_size=320,
    expert_ffn_hidden_size=64,
    n_routed_experts=5,
    zero_expert_num=3,
    zero_expert_type="identity",
    moe_topk=3,
    routed_scaling_factor=2.0,
)
MAMBA_LAYERS = dict(mamba_d_state=32, mamba_d_conv=4, mamba_expand=2, mamba_conv_bias=True, mamba_proj_bias=False)
MAMBA_HEADS = MAMBA_LAYERS | dict(mamba_n_heads=8, mamba_d_head=48, mamba_n_groups=2, mamba_chunk_size=16)
JAMBA = config(
    "jamba",
    MAMBA_LAYERS,
    mamba_d_state=16,
    mamba_dt_rank=32,
    attn_layer_period=2,
    attn_layer_offset=0,
    expert_layer_period=2,
    expert_layer_offset=1,
    num_experts=4,
    num_experts_per_tok=4,  # mlx-lm makes their shares sum to 1, and Jamba does not
)
FALCON_H1 = config(
    "falcon_h1",
    MAMBA_HEADS,
    WIDE_HEADS,
    mamba_d_ssm=384,
    mamba_rms_norm=True,
    mamba_norm_before_gate=False,
    mamba_n_groups=1,  # mlx-lm normalises all groups together
    embedding_multiplier=2.0,  # powers of two are folded into BF16 matrices exactly
    lm_head_multiplier=0.5,
    attention_in_multiplier=2.0,
    attention_out_multiplier=0.5,
    key_multiplier=0.125,
    ssm_in_multiplier=0.5,
    ssm_out_multiplier=0.25,
    ssm_multipliers=[2.0, 4.0, 0.5, 1.0, 0.25],
    mlp_multipliers=[2.0, 0.25],
)
MAMBA_ALONE = dict(vocab_size=VOCABULARY, hidden_size=WIDTH, num_hidden_layers=2, layer_norm_epsilon=1e-5)
MAMBA_ALONE |= dict(
    expand=2, conv_kernel=4, use_bias=False, use_conv_bias=True, time_step_rank=32, intermediate_size=384
)
MAMBA2 = MAMBA_ALONE | dict(model_type="mamba2", num_heads=8, head_dim=48, state_size=32, n_groups=1, chunk_size=16)
PHIMOE = config("phimoe", LOCAL_EXPERTS, attention_bias=True, lm_head_bias=True, router_jitter_noise=0.2)
PHIMOE_ROPE = LONG_ROPE | dict(type="longrope", short_mscale=1.25, long_mscale=1.5, original_max_position_embeddings=64)
EXAONE_MOE = config("exaone_moe", GROUPED, WIDE_HEADS, WINDOW_FIRST, num_experts=12, num_shared_experts=1)
