"""SGLang's rules that span modules. tests/peers/test_sglang_table.py holds them against SGLang itself."""

import json
from pathlib import Path

import pytest

from support.command import bitmill_json
from support.models import make_model
from support.recipes import WITHOUT_FUSED_NAMES


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("qwen3_moe", "--format gptq --set *.0.mlp.experts.*=keep", "general setting"),
        ("qwen3_moe", "--format gptq --set *.0.mlp.experts.*=int8-g128", "general setting"),
        ("qwen3_moe", "--set attention=fp8-channel", "beside other packed integers"),
        ("qwen3_moe", "--scheme uint4-g128", "routed experts"),
        ("qwen3_moe", "--format gptq --scheme int4-g32 --tp 4", "multiple of"),
        ("qwen3_moe", "--kv-cache fp8", "KV cache"),
        ("llama", "--set attention=fp8-block", "no other scheme"),
        ("llama", "--scheme uint8-g128", "uint8-g128"),
        ("llama", "--format modelopt --scheme mxfp8", "mxfp8"),
        ("llama", "--format modelopt --set attention=fp8-block", "fp8-block"),
        ("llama", "--format modelopt --scheme bf16 --kv-cache fp8", "some NVFP4"),
    ],
)
def test_what_would_not_load_is_unsound(tmp_path: Path, family: str, options: str, cause: str) -> None:
    plan = bitmill_json("plan", make_model(family).save(tmp_path), "--runtime", "sglang", *options.split())
    assert cause in str(plan["unsound"])


@pytest.mark.parametrize(
    ("options", "key"),
    [("--format autoround --set mlp=int8-g128", "extra_config"), ("--format modelopt --set attention=fp8", "")],
)
def test_a_mixed_manifest_names_fused_modules(tmp_path: Path, options: str, key: str) -> None:
    plan = bitmill_json("plan", make_model().save(tmp_path), "--runtime", "sglang", *options.split())
    layers = plan["manifest"][key] if key else plan["manifest"]["quantization"]["quantized_layers"]
    assert not plan.get("unsound")
    assert layers["model.layers.0.mlp.gate_up_proj"] == layers["model.layers.0.mlp.up_proj"]


@pytest.mark.parametrize("name", WITHOUT_FUSED_NAMES)
def test_a_recipe_gains_the_fused_names_that_it_lacks(tmp_path: Path, name: str) -> None:
    source, recipe = make_model().save(tmp_path / "source"), tmp_path / "recipe.json"
    recipe.write_text(json.dumps(WITHOUT_FUSED_NAMES[name]))
    kept, mended = (bitmill_json("plan", source, "--recipe", recipe, "--runtime", r) for r in ("vllm", "sglang"))
    assert mended["modules"] == kept["modules"] and not mended.get("unsound")
    needed = "layers.0.self_attn.q_proj" if name == "modelopt-kept" else "layers.0.self_attn.qkv_proj"
    assert needed in json.dumps(mended["manifest"]) and needed not in json.dumps(kept["manifest"])


def test_a_plan_fitted_to_a_size_gives_gptqs_experts_one_scheme(tmp_path: Path) -> None:
    source = make_model("qwen3_moe").save(tmp_path)
    plan = bitmill_json("plan", source, "--runtime", "sglang", "--format", "gptq", "--target-bpw", 7)
    assert not plan.get("unsound")
    assert len({module["scheme"] for module in plan["modules"] if module["role"] == "expert"}) == 1
