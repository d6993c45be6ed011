"""Mixed manifests for a Llama, as vendors write them: they name q, k and v, and not the module that fuses them."""

from typing import Any

QKV = [f"model.layers.0.self_attn.{letter}_proj" for letter in "qkv"]
AUTOROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 128, "sym": True}
LAYERS = {name: {"quant_algo": "FP8"} for name in QKV} | {"model.layers.0.mlp.down_proj": {"quant_algo": "NVFP4"}}

WITHOUT_FUSED_NAMES: dict[str, dict[str, Any]] = {
    "autoround-wider": AUTOROUND | {"extra_config": {name: {"bits": 8} for name in QKV}},
    "autoround-kept": AUTOROUND | {"extra_config": {name: {"bits": 16} for name in QKV}},
    "autoround-pattern": AUTOROUND | {"extra_config": {r".*\.[qkv]_proj": {"bits": 8}}},
    "modelopt-mixed": {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": LAYERS}},
    "modelopt-kept": {
        "quantization": {"quant_algo": "NVFP4", "exclude_modules": ["lm_head", "*.q_proj", "*.k_proj", "*.v_proj"]}
    },
}
