"""The models and plans that test_sglang_table.py gives to SGLang."""

from dataclasses import replace
from pathlib import Path

from peers.tiny_configs import CASES, Config
from peers.tiny_models import tiny_model
from peers.vllm_table import CT, FORMATS, WIDTHS, in_format, resized, schemes

# What SGLang needs of a config besides: it assumes what is true of the real models.
ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
SETTINGS: dict[str, Config] = {
    "bailing_hybrid": {"moe_router_enable_expert_bias": True},
    "bailing_moe": ROPE,
    "deepseek_v3": {"moe_layer_freq": 1},
    "deepseek_v32": {"moe_layer_freq": 1},
    "llada2_moe": ROPE | {"use_bias": False, "use_qkv_bias": False, "embedding_dropout": 0.0},
    "olmoe": {"num_key_value_heads": 4},
    "qwen3_moe": {"mlp_only_layers": []},
}
TOWERS: dict[str, Config] = {
    "glm5_next": {"swiglu_limit": 10.0},
    "qwen3_5": {"deepstack_visual_indexes": []},
    "qwen3_5_moe": {"deepstack_visual_indexes": []},
}


def source(model: str, width: str) -> Path:
    case = CASES[model]
    config = resized(case.config, *WIDTHS[width]) | SETTINGS.get(case.config["model_type"], {})
    if model in TOWERS:
        config["vision_config"] = config["vision_config"] | TOWERS[model]
    if model == "glm5_next":
        config["text_config"]["linear_attn_config"] = config["text_config"]["linear_attn_config"] | {"kda_layers": [0]}
    return tiny_model(f"{model}-{width}", replace(case, config=config))[0]


MODELS = [
    "afmoe", "bailing_hybrid", "bailing_moe", "deepseek_v3", "deepseek_v32", "deepseek_v4", "glm4_moe", "glm4_moe_lite",
    "glm5_next", "gpt2", "gpt_oss", "granitemoe", "llada2_moe", "llama", "llama4", "mixtral", "olmoe", "qwen2",
    "qwen2_moe", "qwen3", "qwen3_5", "qwen3_5_moe", "qwen3_moe", "qwen3_next", "qwen3_vl_moe",
]  # fmt: skip
USUAL = ["", *(f"--format {name}" for name in FORMATS[1:])]

INTEGERS = "int4-g32 int8-g64 int4-channel uint4-g64 uint4-channel int3-g64"
EVERY_SCHEME = [
    *(plan for name in FORMATS[:3] for plan in schemes(name, INTEGERS)),
    *schemes("awq", "int4-g32 uint4-channel"),
    *schemes(CT, "fp8 fp8:a16 fp8:dynamic fp8-channel fp8-channel:a16 fp8-block fp8-block:a16 int8-channel:dynamic"),
    *schemes(CT, "nvfp4 nvfp4-a4 mxfp4 mxfp4:dynamic mxfp8 mxfp8:dynamic"),
    *schemes("modelopt", "nvfp4-a4 fp8 fp8-channel fp8-block mxfp8"),
]
MIXED = [
    *(f"--format {name} {plan}" for name in FORMATS for plan in ("--set *.0.*=keep", "--tp 2")),
    *(f"--format {name} --scheme int8-g64 --set expert=int4-g32 --set mlp=int4-g32" for name in FORMATS[:3]),
    *(f"--format {name} --target-bpw 9" for name in FORMATS[:3]),
    *schemes(CT, "fp8-channel fp8-block", "--set attention="),
    *schemes("modelopt", "fp8 fp8-block fp8-channel", "--set attention="),
    *in_format("modelopt", "--scheme fp8 --set attention=fp8-block", "--scheme bf16 --kv-cache fp8", "--kv-cache fp8"),
    *in_format(CT, "--kv-cache fp8"),
]
HEADS = [
    *(f"--format {name} --set head=int4-g64" for name in FORMATS[:3]),
    *schemes(CT, "fp8-channel fp8-block nvfp4 mxfp4", "--set head="),
    *schemes("modelopt", "nvfp4 fp8", "--set head="),
]
SHAPED = [*(f"--format {name} --scheme int4-g32" for name in FORMATS[:4]), *schemes(CT, "nvfp4"), "--format modelopt"]
SHARED = [
    *(f"--format {name} --set shared-expert=keep" for name in (CT, "autoround", "modelopt")),
    *schemes(CT, "int8-g128", "--set shared-expert="),
]
LATENT = [
    *schemes(CT, "fp8 fp8-channel fp8-block nvfp4"),
    *schemes(CT, "uint4-g128 mxfp4", "--set expert=int4-g128 --scheme "),
    *schemes("autoround", "uint4-g128"),
    *schemes("modelopt", "fp8"),
    *schemes("modelopt", "fp8-block", "--set attention="),
]

# A model, its widths, and the options.
TABLE = [
    *((model, "even", plan) for model in MODELS for plan in USUAL),
    *((model, "even", plan) for model in ("llama", "qwen3_moe") for plan in EVERY_SCHEME + MIXED),
    *(("llama", "even", plan) for plan in HEADS),
    *(("llama", "odd-hidden", plan) for plan in SHAPED),
    *(("qwen3_moe", width, plan) for width in ("odd-hidden", "odd-experts") for plan in SHAPED),
    *((model, "even", plan) for model in ("glm4_moe", "qwen3_next", "qwen3_5_moe") for plan in SHARED),
    *(("deepseek_v3", "even", plan) for plan in LATENT),
    *((model, "even", f"--format {CT} --scheme fp8-channel") for model in ("gpt2", "bailing_hybrid", "glm5_next")),
    *(("gpt_oss", width, "") for width in ("odd-hidden", "odd-experts")),
    *(
        (model, "even", "--kv-cache fp8")
        for model in ("qwen2", "qwen3", "qwen3_5", "qwen3_next", "glm4_moe", "mixtral")
    ),
    *(("glm5_next", "even", f"--format {name} --set attention=bf16") for name in (CT, "modelopt")),
    ("gpt_oss", "even", "--tp 2"),
]

# Refusals that filling cannot confirm, since only a kernel fails or the numbers come out wrong. They were read in the
# source: AFMoE's experts, which it multiplies without their scales, and Marlin's tiles for experts.
ONLY_KERNELS_FAIL = {
    ("afmoe", "even", "--format modelopt"),
    ("qwen3_moe", "odd-hidden", f"--format {CT} --scheme int4-g32"),
    ("qwen3_moe", "odd-experts", f"--format {CT} --scheme int4-g32"),
    ("qwen3_moe", "odd-experts", "--format gptq --scheme int4-g32"),
}
