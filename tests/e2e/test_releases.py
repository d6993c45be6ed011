"""Configs as models' makers write them: FP8's spellings, ModelOpt over an FP8 release, and draft models."""

import json
from pathlib import Path

import pytest

from support.command import bitmill_json, quantize, refusal
from support.editing import release_in_fp8
from support.models import DENSE_WIDTH, HIDDEN, make_model
from support.peaks import made_up_peaks
from support.tensors import read_folder


def release(folder: Path, family: str = "llama", fmt: str = "e4m3") -> Path:
    model = make_model(family)
    release_in_fp8(model)
    model.config["quantization_config"]["fmt"] = fmt
    return model.save(folder)


def schemes(source: Path, *options: object) -> dict[str, set[str]]:
    found: dict[str, set[str]] = {}
    for module in bitmill_json("plan", source, *options)["modules"]:
        found.setdefault(module["role"], set()).add(module["scheme"])
    return found


@pytest.mark.parametrize("fmt", ["float8_e4m3fn", "torch.float8_e4m3fn", "e4m3fn", "F8_E4M3", "fp8_e4m3"])
def test_every_spelling_of_e4m3_is_read_alike(tmp_path: Path, fmt: str) -> None:
    usual, other = (
        quantize(release(tmp_path / name, fmt=name), tmp_path / f"{name}-out", "--format", "dense")
        for name in ("e4m3", fmt)
    )
    assert (other / "model.safetensors").read_bytes() == (usual / "model.safetensors").read_bytes()


@pytest.mark.parametrize("fmt", ["e5m2", "float8_e4m3fnuz"])
def test_another_type_is_refused_by_name(tmp_path: Path, fmt: str) -> None:
    assert fmt in refusal("plan", release(tmp_path, fmt=fmt), "--format", "dense")


@pytest.fixture
def overlay(tmp_path: Path) -> Path:
    settings = {
        "quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128],
        "quant_algo": "MIXED_PRECISION", "ignore": ["*.self_attn.*", "lm_head"],
        "quantized_layers": {f"model.layers.{i}.mlp.experts": {"quant_algo": "NVFP4"} for i in range(2)},
    }  # fmt: skip
    path = tmp_path / "recipe.json"
    path.write_text(json.dumps({"quantization_config": settings}))
    return path


def test_what_modelopt_ignores_in_an_fp8_release_keeps_its_codes(tmp_path: Path, overlay: Path) -> None:
    source = release(tmp_path / "source", "qwen3_moe")
    out = quantize(source, tmp_path / "out", "--recipe", overlay, *made_up_peaks(source))
    before, after = read_folder(source), read_folder(out)
    for name in (name for name in before if ".self_attn." in name and name.endswith("_proj.weight")):
        assert after[name].dtype == "F8_E4M3"
        assert after[name].raw.tobytes() == before[name].raw.tobytes()
    assert after["model.layers.0.mlp.experts.0.up_proj.weight"].dtype == "U8"
    assert after["lm_head.weight"].dtype == "BF16"
    assert bitmill_json("check", out, "--runtime", "vllm")["errors"] == 0


def test_such_a_recipe_gives_the_same_schemes_from_floats_and_when_saved(tmp_path: Path, overlay: Path) -> None:
    source = make_model("qwen3_moe").save(tmp_path / "source")
    found = schemes(source, "--recipe", overlay, "-o", tmp_path / "plan.json")
    assert (found["attention"], found["expert"]) == ({"fp8-block"}, {"nvfp4-a4"})
    assert schemes(source, "--recipe", tmp_path / "plan.json") == found


def test_a_float_draft_model_is_ignored_under_its_fused_names_too(tmp_path: Path) -> None:
    model = make_model()
    for leaf in "qkv":
        model.linear(f"mtp.layers.0.self_attn.{leaf}_proj", HIDDEN, HIDDEN)
    for leaf in ("gate", "up"):
        model.linear(f"mtp.layers.0.mlp.{leaf}_proj", DENSE_WIDTH, HIDDEN)
    out = quantize(model.save(tmp_path / "source"), tmp_path / "out", "--runtime", "sglang")
    fused = ["mtp.layers.0.self_attn.qkv_proj", "mtp.layers.0.mlp.gate_up_proj"]

    def remarks() -> list[str]:
        report = bitmill_json("check", out, "--runtime", "sglang")
        return [found["severity"] for found in report["findings"] if "draft" in json.dumps(found)]

    assert not remarks()
    config = json.loads((out / "config.json").read_text())
    for name in fused:
        config["quantization_config"]["ignore"].remove(name)
    (out / "config.json").write_text(json.dumps(config))
    assert remarks() == ["note"]
