"""The models and plans that test_vllm_table.py gives to vLLM."""

from dataclasses import replace
from pathlib import Path

from peers.tiny_configs import CASES, FAMILIES, UNRUN, Config
from peers.tiny_models import tiny_model

# The hidden size, and the width of experts. Marlin's expert kernels need a hidden size that is a multiple of 128, and a
# width that is one of the group.
WIDTHS = {"even": (256, 256), "odd-hidden": (192, 128), "odd-experts": (256, 96)}


# What vLLM needs of a config besides: keys that the real models have, and heads of the widths that its kernels take.
LATENT_HEADS = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
SETTINGS: dict[str, Config] = {
    "afmoe": {"n_group": 1, "topk_group": 1},
    "bailing_hybrid": LATENT_HEADS | {"use_bias": False, "num_attention_heads": 4, "num_key_value_heads": 4},
    "bailing_moe": {"use_bias": False, "embedding_dropout": 0.0, "use_rmsnorm": True},
    "deepseek_v2": LATENT_HEADS,
    "deepseek_v3": LATENT_HEADS,
    "deepseek_v32": LATENT_HEADS | {"index_head_dim": 128},
    "deepseek_v4": {"head_dim": 512, "qk_rope_head_dim": 64, "index_head_dim": 128, "topk_method": "noaux_tc"},
    "glm4_moe_lite": LATENT_HEADS,
    "glm4v_moe_text": {"use_qk_norm": False},
    "glm4v_text": {"attention_bias": True},
    "glm_moe_dsa": LATENT_HEADS | {"index_head_dim": 128},
    "kimi_linear": LATENT_HEADS,
    "step3p5": {
        "use_moe_router_bias": True,
        "moe_router_activation": "sigmoid",
        "need_fp32_gate": True,
        "norm_expert_weight": True,
        "attention_other_setting": None,
        "att_impl_type": "GQA",
        "swiglu_limits": [0.0, 7.0],
    },
    "longcat_flash": LATENT_HEADS | {"head_dim": 64},
    "mimo_v2_flash": {"swa_v_head_dim": 128, "head_dim": 192, "swa_head_dim": 192, "attention_bias": False},
    "glm5_next_text": {"mhc": True, "index_head_dim": 128, "indexer_rope_interleave": True, "topk_method": "noaux_tc"},
}
SETTINGS["deepseek_v4"]["num_attention_heads"] = 2
ARCHITECTURES = {
    "bailing_moe": "BailingMoeV2ForCausalLM",
    "lingv3_tts": "LingV3TTSForConditionalGeneration",
    "phimoe": "PhiMoEForCausalLM",
}
# Gemma 3n's towers need timm, and vLLM reads Step 3.7's by keys that only its publisher's code keeps.
# Both language models have rows.
MODELS = {name: case for name, case in (FAMILIES | UNRUN).items() if name not in ("gemma3n", "step3p7")}


def resized(config: Config, hidden: int, experts: int) -> Config:
    config = config | SETTINGS.get(config["model_type"], {})
    if config["model_type"] in ARCHITECTURES:
        config["architectures"] = [ARCHITECTURES[config["model_type"]]]
    narrow = config.get("intermediate_size") == 64  # where it is the experts' width
    sizes = {
        "hidden_size": hidden,
        "n_embd": hidden,
        "intermediate_size": experts if narrow else 512,
        "intermediate_size_mlp": 512,
        "moe_intermediate_size": experts,
        "moe_shared_expert_intermediate_size": experts,
        "shared_expert_intermediate_size": 256,
        "kv_lora_rank": 128,
        "v_head_dim": 128,
        "linear_key_head_dim": 64,
        "ssm_state_size": 128,
        "mamba_d_state": 128,
        "conv_dim": hidden,
        "block_dim": hidden,
        "mamba_d_head": hidden // 4,
        "mamba_d_ssm": 2 * hidden,
        "ffn_hidden_size": 512,
        "expert_ffn_hidden_size": experts,
    }
    result: Config = {key: sizes.get(key, value) for key, value in config.items()}
    for key in config.keys() & {"text_config", "llm_config"}:
        result[key] = resized(config[key], hidden, experts)
    if "out_hidden_size" in config.get("vision_config", {}):
        result["vision_config"] = config["vision_config"] | {"out_hidden_size": hidden}
    if config.get("num_attention_heads") == 6:
        result |= {"num_attention_heads": 4, "head_dim": hidden // 4}
    if "mrope_section" in (config.get("rope_scaling") or {}):
        result["rope_scaling"] = config["rope_scaling"] | {"mrope_section": [hidden // 8 - 16, 8, 8]}
    if config["model_type"] == "mamba2":
        result |= {"head_dim": hidden // 4, "state_size": 128, "intermediate_size": 2 * hidden}
    if config["model_type"] in ("glm4v_text", "glm4v_moe_text"):
        result["rope_parameters"] = config["rope_parameters"] | {"mrope_section": [hidden // 16 - 8, 4, 4]}
    if "n_head" in config:
        result["n_head"] = 4
    return result


def source(model: str, width: str) -> Path:
    case = CASES[model]
    return tiny_model(f"{model}-{width}", replace(case, config=resized(case.config, *WIDTHS[width])))[0]


def in_format(name: str, *plans: str) -> list[str]:
    return [f"--format {name} {plan}".strip() for plan in plans]


def schemes(name: str, names: str, option: str = "--scheme ") -> list[str]:
    return in_format(name, *(option + scheme for scheme in names.split()))


CT = "compressed-tensors"
FORMATS = (CT, "autoround", "gptq", "awq", "modelopt")
MIXED = "--scheme int8-g64 --set mlp=int4-g32 --set shared-expert=int4-g32 --set expert=int4-g32"
ONE_KEPT = "--set *.0.*=keep"

# For every model, at every width.
USUAL = ["", *(f"--format {name}" for name in FORMATS), *(f"--format {name} {MIXED}" for name in FORMATS[:3])]

# For every model, at the even width.
WIDE = [
    "--format dense",
    *(f"--format {name} {plan}" for name in FORMATS for plan in (ONE_KEPT, "--set attention=keep", "--tp 2")),
    *(f"--format {name} --set expert=keep --set mlp=keep" for name in FORMATS),
    *(f"--format {name} --target-bpw 9" for name in (CT, "autoround", "gptq", "modelopt")),
    *schemes(CT, "uint4-g64 int3-g64 fp8-channel fp8-block nvfp4 mxfp4 int8-channel:dynamic"),
    *schemes("autoround", "uint4-g64 int3-g64"),
    *schemes("modelopt", "fp8 mxfp8"),
    *in_format(CT, "--set attention=fp8-block", "--kv-cache fp8", "--set embedding=int8-g64"),
    *in_format("modelopt", "--set attention=fp8", "--kv-cache fp8"),
    *(f"--format {name} --set head=int4-g64" for name in FORMATS[:3]),
    *in_format("modelopt", "--set head=nvfp4"),
    *(f"--set {role}=int8-g32" for role in ("router", "gate", "indexer", "vision")),
]

# For a dense model and one with experts, at every width.
INTEGERS = " ".join(f"{kind}{bits}-g32" for kind in ("int", "uint") for bits in range(2, 9))
INTEGERS += " int4-g16 int4-g64 int4-g256 int3-g16 int8-g64 int4-channel int8-channel uint4-channel int3-channel"
FP8 = " ".join(kind + mode for kind in ("fp8", "fp8-channel", "fp8-block") for mode in (":a16", ":dynamic", ":static"))
FP4 = "nvfp4 nvfp4-a4 mxfp4 mxfp4:dynamic mxfp8 mxfp8:dynamic"
EVERY_SCHEME = [
    *(plan for name in FORMATS[:3] for plan in schemes(name, INTEGERS)),
    *schemes("awq", "int4-g32 uint4-g64 uint4-g256 uint4-channel"),  # groups of 16 load, and then no kernel takes them
    *schemes(CT, f"{FP8} {FP4} int8-channel:dynamic int8-tensor:dynamic int8-tensor int4-g32:f32 fp8-block32x32"),
    *schemes("modelopt", f"{FP8} {FP4}"),
]

# For those two, at the even width.
ENDS = [
    *schemes(CT, f"int3-g64 uint4-g64 int4-channel {FP8} {FP4} int8-channel:dynamic", "--set head="),
    *schemes(CT, "int3-g64 uint4-g64 int4-g64 int4-channel fp8-channel:a16 nvfp4", "--set embedding="),
    *schemes("modelopt", f"{FP8} nvfp4-a4 mxfp8", "--set head="),
    *schemes("autoround", "int3-g64", "--set head="),
    *(f"--format {name} --scheme bf16 --kv-cache fp8" for name in (CT, "modelopt")),
]

TWO = ("llama", "olmoe")
TWO_SCHEMES = "--scheme int8-g32 --set *.0.mlp.experts.*=int4-g32"

# Each is a model, a width and a plan.
Row = tuple[str, str, str]

# One for each rule that a family's defaults do not reach.
RULES: list[Row] = [
    ("olmoe", "odd-hidden", f"--format gptq {MIXED}"),
    ("olmoe", "odd-hidden", f"--format gptq {TWO_SCHEMES}"),
    ("olmoe", "even", f"--format gptq {TWO_SCHEMES}"),
    ("olmoe", "odd-hidden", f"--format autoround {TWO_SCHEMES}"),
    ("olmoe", "odd-hidden", "--format gptq --target-bpw 7"),
    ("olmoe", "even", "--format gptq --scheme int8-g128 --set attention=keep --tp 4"),
    ("olmoe", "even", "--format awq --set attention=keep --tp 4"),
    ("olmoe", "even", "--scheme int3-g64"),
    ("olmoe", "even", "--scheme int4-channel"),
    ("olmoe", "even", "--scheme fp8:dynamic"),
    ("llama", "even", "--format modelopt --scheme bf16 --kv-cache fp8"),
    ("llama", "even", "--format gptq --set head=int4-g64"),
    ("llama", "even", "--set embedding=uint4-g64"),
    ("qwen3_moe", "even", "--set router=int8-g32"),
    ("deepseek_v3", "even", "--format modelopt --kv-cache fp8"),
    ("llama4", "even", "--format gptq"),
    ("llama4", "even", "--format gptq --set attention=int4-g64"),
    ("gpt2", "even", "--format modelopt"),
    ("exaone_moe", "even", "--format modelopt"),
    ("exaone_moe", "even", "--format modelopt --set head=nvfp4 --set attention=fp8"),
    ("gpt2", "even", f"--format gptq {MIXED}"),
    ("gpt_oss", "even", "--format gptq"),
    ("deepseek_v4", "even", "--scheme fp8-block"),
    ("deepseek_v4", "even", "--set *.wo_a=int4-g64"),
    ("bailing_hybrid", "even", "--format gptq"),
    ("granitemoehybrid", "odd-hidden", "--format gptq"),
    ("granitemoehybrid", "even", "--format modelopt --set attention=fp8"),
    ("nemotron_h", "even", "--format awq --tp 2"),
    ("kimi_linear", "even", "--set expert=keep"),
]

WHOLE: list[Row] = [
    *((model, width, plan) for model in MODELS for width in WIDTHS for plan in USUAL if plan or width != "even"),
    *((model, "even", plan) for model in MODELS for plan in WIDE),
    *((model, width, plan) for model in TWO for width in WIDTHS for plan in EVERY_SCHEME),
    *((model, "even", plan) for model in TWO for plan in ENDS),
]
