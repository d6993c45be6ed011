"""The config.json of a tiny model of each family, spelled as its publisher spells it. Their parts are in tiny_parts."""

# ruff: noqa: C408, F403, F405 (settings read better without quotes, and a row may use any part)
from collections.abc import Iterable
from typing import Any

import pytest

from peers.tiny_parts import *

# One for each family and each way of storing it. These are also quantized.
FAMILIES = {
    "llama": Case(config("llama", WIDE_HEADS, scaled("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **SHORT))),
    "mistral": Case(config("mistral", sliding_window=None)),
    "qwen2": Case(config("qwen2", tie_word_embeddings=True)),
    "qwen3": Case(config("qwen3", WIDE_HEADS)),
    "qwen3_moe": Case(
        config(
            "qwen3_moe",
            EXPERTS,
            WIDE_HEADS,
            num_experts=5,
            norm_topk_prob=True,
            decoder_sparse_step=1,
            mlp_only_layers=[0],
        )
    ),
    "qwen3_5": Case(
        wrapped(
            "qwen3_5", "text_config", QWEN3_5_TEXT | dict(model_type="qwen3_5_text", num_experts=0), vision_config=TOWER
        )
    ),
    "qwen3_5_moe": Case(wrapped("qwen3_5_moe", "text_config", QWEN3_5_TEXT, vision_config=TOWER)),
    "ernie4_5": Case(config("ernie4_5", WIDE_HEADS, use_bias=True, tie_word_embeddings=True)),
    "mixtral": Case(config("mixtral", LOCAL_EXPERTS)),
    "granitemoe": Case(GRANITE_MOE),
    "deepseek_v3": Case(DEEPSEEK_V3),
    "deepseek_v3-fp8": Case(DEEPSEEK_V3 | dict(quantization_config=FP8), r"_proj(_with_mqa)?\.weight"),
    "gpt_oss": Case(GPT_OSS),
    "gpt_oss-mxfp4": Case(GPT_OSS | dict(quantization_config=dict(quant_method="mxfp4")), r"experts\.\w+_proj$"),
    "afmoe": Case(AFMOE),
    "deepseek_v4": Case(DEEPSEEK_V4 | dict(expert_dtype="fp8"), DEEPSEEK_V4_PACKED, length=147, in_mlx=False),
    "deepseek_v4-fp4": Case(DEEPSEEK_V4 | dict(expert_dtype="fp4"), DEEPSEEK_V4_PACKED, length=147, in_mlx=False),
    "glm5_next": Case(
        wrapped(
            "glm5_next",
            "text_config",
            GLM5_TEXT,
            vision_config=TOWER | dict(projection_intermediate_size=64),
            quantization_config=FP8,
        ),
        r"layers.*(mlp\..*_proj|q_[ab]_proj|with_mqa)\.weight",
        in_mlx=False,
    ),
    "llada2_moe": Case(LLADA2 | dict(expert_capacity=4), length=48, in_mlx=False),
    "bailing_hybrid": Case(BAILING_HYBRID),
    "lingv3_tts": Case(wrapped("lingv3_tts", "llm_config", BAILING_HYBRID), in_mlx=False),
    "qwen2_moe": Case(config("qwen2_moe", EXPERTS, num_experts=5, shared_expert_intermediate_size=128)),
    "olmoe": Case(config("olmoe", intermediate_size=64, num_experts=5, num_experts_per_tok=2)),
    "qwen3_next": Case(
        QWEN3_5_TEXT | QWEN3_MOE_LAYERS | dict(model_type="qwen3_next", partial_rotary_factor=0.25, norm_topk_prob=True)
    ),
    "qwen3_vl_moe": Case(
        wrapped(
            "qwen3_vl_moe",
            "text_config",
            config("qwen3_vl_moe_text", QWEN3_MOE_LAYERS, norm_topk_prob=True),
            vision_config=DEEP_TOWER,
        )
    ),
    "glm4_moe": Case(config("glm4_moe", GROUPED, WIDE_HEADS, GLM4_MOE, partial_rotary_factor=0.5)),
    "glm4_moe_lite": Case(DEEPSEEK_V3 | dict(model_type="glm4_moe_lite", rope_scaling=None)),
    "smollm3": Case(config("smollm3", no_rope_layers=[0, 1], tie_word_embeddings=True)),
    "granite": Case(config("granite", GRANITE_KEYS, attention_bias=False, mlp_bias=False)),
    "seed_oss": Case(config("seed_oss", WIDE_HEADS, attention_bias=True)),
    "gemma2": Case(GEMMA2),
    "gemma3_text": Case(GEMMA3),
    "gemma3": Case(
        wrapped(
            "gemma3",
            "text_config",
            GEMMA3,
            vision_config=ENCODER | SIGLIP,
            mm_tokens_per_image=4,
            vocab_size=VOCABULARY,
            tie_word_embeddings=True,
        )
    ),
    "llama4": Case(wrapped("llama4", "text_config", LLAMA4_TEXT, vision_config=LLAMA4_TOWER)),
    "gemma4_text": Case(GEMMA4),
    "gemma4": Case(wrapped("gemma4", "text_config", GEMMA4 | GEMMA4_EXPERTS, **GEMMA4_WRAPPER)),
    "ministral3": Case(MINISTRAL3),
    "mistral3": Case(wrapped("mistral3", "text_config", MINISTRAL3, vision_config=ENCODER | PIXTRAL)),
    "mistral4": Case(wrapped("mistral3", "text_config", MISTRAL4, vision_config=ENCODER | PIXTRAL)),
    "dots1": Case(config("dots1", GROUPED, n_routed_experts=12, n_shared_experts=1, sliding_window=None)),
    "qwen2_5_vl": Case(
        config("qwen2_5_vl", rope_scaling=dict(type="mrope", mrope_section=[4, 6, 6]), vision_config=TOWER)
    ),
    "qwen3_vl": Case(wrapped("qwen3_vl", "text_config", config("qwen3_vl_text", WIDE_HEADS), vision_config=DEEP_TOWER)),
    "phi3": Case(config("phi3", partial_rotary_factor=0.75, original_max_position_embeddings=256)),
    "glm4": Case(config("glm4", WIDE_HEADS, attention_bias=True, partial_rotary_factor=0.5)),
    "olmo2": Case(config("olmo2")),
    "olmo3": Case(OLMO3),
    "deepseek_v2": Case(DEEPSEEK_V2),
    "minimax_m2": Case(
        config(
            "minimax_m2",
            LOCAL_EXPERTS,
            WIDE_HEADS,
            rotary_dim=32,
            shared_intermediate_size=0,
            scoring_func="sigmoid",
            use_routing_bias=True,
        )
    ),
    "nemotron_h": Case(NEMOTRON_H),
    "nemotron_h_latent": Case(
        NEMOTRON_H | dict(num_hidden_layers=2, hybrid_override_pattern="*E", moe_latent_size=128)
    ),
    "granitemoehybrid": Case(GRANITE_HYBRID),
    "lfm2": Case(config("lfm2", LFM2, LFM2_WIDTHS)),
    "lfm2_moe": Case(
        config("lfm2_moe", LFM2, EXPERTS, num_experts=5, num_dense_layers=1, use_expert_bias=True, norm_topk_prob=True)
    ),
    "gemma4_small": Case(wrapped("gemma4", "text_config", GEMMA4_SMALL, **GEMMA4_WRAPPER)),
    "gemma3n_text": Case(GEMMA3N, in_mlx=False),
    "gemma3n": Case(wrapped("gemma3n", "text_config", GEMMA3N, tie_word_embeddings=True)),
    "cohere": Case(config("cohere", COHERE, use_qk_norm=True)),
    "cohere2": Case(config("cohere2", COHERE, sliding_window=11, sliding_window_pattern=2)),
    "hunyuan_v1_dense": Case(config("hunyuan_v1_dense", HUNYUAN)),
    "hunyuan_v1_moe": Case(
        config("hunyuan_v1_moe", HUNYUAN, intermediate_size=64, num_experts=5, moe_topk=[2, 3]), in_mlx=False
    ),
    "apertus": Case(
        config(
            "apertus",
            scaled("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **SHORT),
            hidden_act="xielu",
            mlp_bias=False,
            attention_bias=False,
            post_norm=False,
            qk_norm=True,
        )
    ),
    "phimoe": Case(PHIMOE),
    "deepseek_v32": Case(DEEPSEEK_V32),
    "glm_moe_dsa": Case(GLM_MOE_DSA),
    "kimi_linear": Case(KIMI_LINEAR),
    "mimo_v2_flash": Case(MIMO),
    "step3p5": Case(STEP3P5),
    "step3p7": Case(wrapped("step3p7", "text_config", STEP3P5, vision_config=STEP_TOWER), in_mlx=False),
    "longcat_flash": Case(LONGCAT),
    "jamba": Case(JAMBA),
    "bamba": Case(config("bamba", MAMBA_HEADS, attn_layer_indices=[1]), in_mlx=False),
    "falcon_h1": Case(FALCON_H1),
    "mamba": Case(MAMBA_ALONE | dict(model_type="mamba", state_size=16, tie_word_embeddings=True)),
    "mamba2": Case(MAMBA2 | dict(tie_word_embeddings=False, time_step_limit=[0.0, float("inf")])),
    "glm": Case(config("glm", WIDE_HEADS, attention_bias=True, partial_rotary_factor=1.0)),  # mlx-lm turns all
    "helium": Case(config("helium", head_dim=32, attention_bias=False, mlp_bias=False)),
    "cwm": Case(config("cwm", WIDE_HEADS, WINDOW_FIRST, scaled("linear")), in_mlx=False),
    "youtu": Case(config("youtu", LATENT, qk_rope_head_dim=32, v_head_dim=96), in_mlx=False),
    "starcoder2": Case(config("starcoder2", hidden_act="gelu_pytorch_tanh", norm_epsilon=1e-4)),
    "stablelm": Case(config("stablelm", use_qkv_bias=True, partial_rotary_factor=0.5, layer_norm_eps=1e-4)),
    "nemotron": Case(config("nemotron", hidden_act="relu2", norm_eps=1e-4, partial_rotary_factor=0.25)),
    "phi": Case(config("phi", hidden_act="gelu_new", partial_rotary_factor=0.25, layer_norm_eps=1e-4)),
    "exaone_moe": Case(EXAONE_MOE | dict(is_moe_layer=[False, True])),
    "arcee": Case(config("arcee", hidden_act="relu2"), in_mlx=False),
    "ernie4_5_moe": Case(
        config("ernie4_5_moe", moe_intermediate_size=64, moe_k=2, moe_num_experts=5, use_bias=False), in_mlx=False
    ),
    "exaone4": Case(
        config(
            "exaone4",
            head_dim=32,
            rope_scaling=None,
            sliding_window=11,
            num_hidden_layers=4,
            sliding_window_pattern="LLLG",
            layer_types=["sliding_attention"] * 3 + ["full_attention"],
        )
    ),
    "gemma": Case(config("gemma", WIDE_HEADS, hidden_act="gelu", tie_word_embeddings=True)),
    "glm4v": Case(wrapped("glm4v", "text_config", GLM4V_TEXT, vision_config=TOWER), in_mlx=False),
    "glm4v_moe": Case(wrapped("glm4v_moe", "text_config", GLM4V_MOE_TEXT, vision_config=TOWER), in_mlx=False),
    "ministral": Case(
        config("ministral", WIDE_HEADS, sliding_window=11, layer_types=OLMO3["layer_types"]), in_mlx=False
    ),
    "gemma4_unified": Case(
        GEMMA4
        | dict(
            model_type="gemma4_unified_text",
            num_hidden_layers=4,
            num_kv_shared_layers=2,
            layer_types=PER_LAYER["layer_types"],
        ),
        in_mlx=False,
    ),
    "solar_open": Case(
        config(
            "solar_open",
            EXPERTS,
            WIDE_HEADS,
            n_routed_experts=5,
            routed_scaling_factor=2.0,
            n_shared_experts=1,
            first_k_dense_replace=0,
            norm_topk_prob=True,
            partial_rotary_factor=1.0,
        )
    ),
}
RUN = FAMILIES

ROUTER_KEYS = ("routed_scaling_factor", "n_group", "topk_group")

# Settings that change the forward pass and nothing about the files.
SETTINGS = {
    "llama-linear": Case(config("llama", rope_scaling=dict(type="linear", factor=3.0))),
    "llama-dynamic": Case(config("llama", scaled("dynamic"))),
    "llama-longrope": Case(config("llama", scaled("longrope", original_max_position_embeddings=64, **LONG_ROPE))),
    "llama-yarn": Case(config("llama", scaled("yarn", **YARN))),
    "llama-biases": Case(config("llama", attention_bias=True, mlp_bias=True, num_key_value_heads=6)),
    "llama-rope-parameters": Case(config("llama", rope_parameters=dict(rope_type="default", rope_theta=90.0))),
    "mistral-window": Case(config("mistral", WIDE_HEADS, sliding_window=11)),
    "mistral-yarn": Case(config("mistral", scaled("yarn", attention_factor=1.5, **YARN), sliding_window=None)),
    "mixtral-window": Case(config("mixtral", LOCAL_EXPERTS, sliding_window=11)),
    "qwen2-window": Case(config("qwen2", LATER_WINDOWS)),
    "qwen2-window-off": Case(config("qwen2", LATER_WINDOWS, use_sliding_window=False)),
    "qwen3-window-yarn": Case(config("qwen3", WIDE_HEADS, LATER_WINDOWS, scaled("yarn", **SHORT))),
    "qwen3_moe-unnormalised": Case(config("qwen3_moe", EXPERTS, WIDE_HEADS, num_experts=5, decoder_sparse_step=2)),
    "deepseek_v3-full-query": Case(DEEPSEEK_V3 | dict(q_lora_rank=None, rope_scaling=None, norm_topk_prob=False)),
    "gpt_oss-clamped": Case(GPT_OSS | scaled("yarn", truncate=False, **YARN) | dict(swiglu_limit=1.25)),
    "llada2_moe-groups": Case(LLADA2, length=48),
    "llama-foreign-keys": Case(config("llama", LATER_WINDOWS, GRANITE_KEYS, swiglu_limit=0.5, mup_enabled=True)),
    "llama-foreign-layers": Case(
        config("llama", layer_types=["sliding_attention"] * 2, sliding_window=11, partial_rotary_factor=0.5)
    ),
    "mixtral-foreign-keys": Case(config("mixtral", LOCAL_EXPERTS, norm_topk_prob=False, routed_scaling_factor=2.5)),
    "llada2_moe-nine-tenths": Case(LLADA2 | dict(head_dim=80, partial_rotary_factor=0.9), length=48),
    "mistral-foreign-keys": Case(config("mistral", LATER_WINDOWS, use_sliding_window=False)),
    "qwen3_moe-window": Case(config("qwen3_moe", EXPERTS, WIDE_HEADS, LATER_WINDOWS, num_experts=5)),
    "llama-empty-scaling": Case(config("llama", rope_scaling={}, rope_parameters=dict(rope_type="linear", factor=3.0))),
    "llama-outer-length": Case(config("llama", scaled("yarn", **YARN), original_max_position_embeddings=128)),
    "deepseek_v3-defaults": Case(without(DEEPSEEK_V3, *ROUTER_KEYS) | dict(n_routed_experts=16)),
    "gpt_oss-defaults": Case(without(GPT_OSS, "rope_scaling", "rope_theta")),
    "bailing_hybrid-defaults": Case(without(BAILING_HYBRID, "rope_theta", "routed_scaling_factor")),
    "llama4-chunks": Case(
        LLAMA4_TEXT | dict(attention_chunk_size=20, no_rope_layers=[], moe_layers=[0], use_qk_norm=False)
    ),
    "exaone4-unwindowed": Case(config("exaone4", sliding_window=None, layer_types=["full_attention"] * 2)),
    "smollm3-interval": Case(config("smollm3", no_rope_layer_interval=2)),
    "gemma2-window": Case(
        without(GEMMA2, "attn_logit_softcapping", "final_logit_softcapping") | dict(sliding_window=11)
    ),
    "qwen2_vl": Case(
        config(
            "qwen2_vl",
            rope_scaling=dict(type="mrope", mrope_section=[4, 6, 6]),
            vision_config=dict(depth=1, embed_dim=64, hidden_size=WIDTH, num_heads=2, patch_size=2),
        )
    ),
    "phi3-longrope": Case(
        config(
            "phi3",
            rope_scaling=LONG_ROPE | dict(type="longrope"),
            original_max_position_embeddings=64,
            sliding_window=11,
        )
    ),
    "phi3-yarn-is-longrope": Case(
        config("phi3", rope_scaling=LONG_ROPE | dict(type="yarn"), original_max_position_embeddings=64)
    ),
    "deepseek_v2-lite": Case(DEEPSEEK_V2 | dict(topk_method="greedy", q_lora_rank=None)),
    "nemotron_h-least-step": Case(NEMOTRON_H | dict(time_step_min=0.1, use_bias=True)),
    "granitemoehybrid-dense": Case(
        GRANITE_HYBRID | dict(num_local_experts=0, position_embedding_type="rope", mamba_n_groups=2)
    ),
    "lfm2-numbered": Case(without(config("lfm2", LFM2, conv_bias=True, full_attn_idxs=[0]), "layer_types")),
    "bailing_hybrid-full-query": Case(BAILING_HYBRID | dict(q_lora_rank=None)),
    "bailing_hybrid-clamped": Case(
        BAILING_HYBRID | dict(expert_swiglu_limit_list=[0, 0.75], share_expert_swiglu_limit_list=[None, 1.25])
    ),
    "deepseek_v32-sparse": Case(DEEPSEEK_V32 | dict(index_topk=12)),
    "glm_moe_dsa-shared": Case(GLM_MOE_DSA | dict(index_topk=12, num_hidden_layers=4, index_topk_pattern="FSFS")),
    "glm_moe_dsa-every-third": Case(
        GLM_MOE_DSA | dict(index_topk=12, num_hidden_layers=5, index_topk_freq=3, index_skip_topk_offset=1)
    ),
    "mimo_v2_flash-window": Case(MIMO | dict(sliding_window_size=11)),
    "glm-half-turned": Case(config("glm", WIDE_HEADS)),
    "phimoe-longrope": Case(PHIMOE | dict(rope_scaling=PHIMOE_ROPE, original_max_position_embeddings=64)),
    "jamba-two-experts": Case(JAMBA | dict(num_experts_per_tok=2)),
    "jamba-dense": Case(JAMBA | dict(num_experts=1, mamba_dt_rank="auto", attn_layer_offset=1, mamba_proj_bias=True)),
    "falcon_h1-norm-first": Case(FALCON_H1 | dict(mamba_norm_before_gate=True, mamba_n_groups=2)),
    "falcon_h1-tied": Case(FALCON_H1 | dict(tie_word_embeddings=True, embedding_multiplier=1.7, ssm_in_multiplier=0.7)),
    "falcon_h1-no-norm": Case(FALCON_H1 | dict(mamba_rms_norm=False, mamba_d_ssm=None, mamba_d_head="auto")),
    "stablelm-parallel": Case(config("stablelm", use_parallel_residual=True)),
    "phi-head-norms": Case(config("phi", hidden_act="gelu_new", qk_layernorm=True)),
    "gemma3n_text-unscaled": Case(GEMMA3N | dict(altup_correct_scale=False, intermediate_size=320)),
}


# Families that bitmill names for mlx-lm but does not run.
UNRUN = {
    "bailing_moe": Case(
        {key: value for key, value in LLADA2.items() if key not in ("block_size", "architectures")}
        | dict(model_type="bailing_moe")
    ),
    "gpt2": Case(
        dict(model_type="gpt2", vocab_size=VOCABULARY, n_embd=WIDTH, n_head=6, n_layer=2, n_positions=64, n_ctx=64)
        | dict(layer_norm_epsilon=1e-5)
    ),
}

CASES = RUN | SETTINGS | UNRUN

# Families whose arithmetic and layout others have too. CI holds their logits against transformers and mlx-lm, and
# leaves the slower tests of them to `long`.
VARIANTS = """deepseek_v2 ernie4_5 gemma3 gemma3_text gemma4_text glm4 glm4_moe glm4_moe_lite granite granitemoehybrid
lfm2_moe llama4 minimax_m2 ministral3 mistral3 nemotron_h_latent olmo2 olmo3 olmoe phi3 qwen2_5_vl qwen2_moe qwen3_next
qwen3_vl qwen3_vl_moe seed_oss smollm3 dots1 mistral4 gemma4_small gemma3n cohere cohere2 hunyuan_v1_dense
hunyuan_v1_moe deepseek_v32 glm_moe_dsa kimi_linear mimo_v2_flash step3p5 step3p7 bamba falcon_h1 mamba mamba2 glm
helium cwm youtu starcoder2 stablelm nemotron phi exaone_moe arcee ernie4_5_moe exaone4 gemma glm4v glm4v_moe
ministral solar_open gemma4_unified gemma3n_text apertus phimoe longcat_flash jamba"""


def is_variant(name: str) -> bool:
    return name in VARIANTS.split()


def variants_long(names: Iterable[str]) -> list[Any]:
    return [pytest.param(name, marks=[pytest.mark.long] if is_variant(name) else []) for name in names]
