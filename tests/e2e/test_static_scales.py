"""The scales of static activations and of an FP8 KV cache are calibrated or refused, and never 1.0 unasked."""

import json
from pathlib import Path

import numpy as np
import pytest

from support.command import BITMILL, bitmill, bitmill_json, peak_memory, quantize, refusal, tight_cap
from support.forward import Forward, lively_model, save_ids
from support.hub import NAME, serving
from support.models import HIDDEN, make_model
from support.tensors import read_folder

FEW = ["--windows", 2, "--window", 32]
STATIC = ["--format", "modelopt", "--scheme", "fp8"]
CACHE = ["--format", "modelopt", "--scheme", "fp8-channel", "--kv-cache", "fp8"]


def scales(folder: Path) -> dict[str, float]:
    endings = (".input_scale", ".input_global_scale", ".k_scale", ".v_scale")
    return {name: tensor.values.item() for name, tensor in read_folder(folder).items() if name.endswith(endings)}


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize("format_name", ["modelopt", "compressed-tensors"])
def test_with_no_data_the_model_writes_its_own(tmp_path: Path, family: str, format_name: str) -> None:
    source = lively_model(family).save(tmp_path / "source")
    how = ["--format", format_name, "--scheme", "nvfp4-a4", "--set", "attention=fp8", "--kv-cache", "fp8"]
    result = bitmill_json("quantize", source, "-o", tmp_path / "out", *how, *FEW)
    found = scales(tmp_path / "out")
    origins = {"calibrated": len(found), "calibrated_on": "own text", "from_source": 0, "uncalibrated": 0}
    assert (result["static_scales"], result["rounding"], result["warnings"]) == (origins, "nearest", [])
    assert f"{len(found)} calibrated on text that the model wrote" in (tmp_path / "out/README.md").read_text()
    assert 1 not in found.values()
    assert sum(name.endswith(("k_scale", "v_scale")) for name in found) == 4

    bitmill("calibrate", source, "-o", tmp_path / "statistics", *FEW)
    given = ["--stats", tmp_path / "statistics", "--rounding", "nearest"]
    assert "calibrated from a statistics file" in bitmill("quantize", source, "-o", tmp_path / "b", *how, *given).stdout
    assert scales(tmp_path / "b") == found


def test_scales_from_own_text_fit_other_text(tmp_path: Path) -> None:
    model = lively_model()
    found = scales(quantize(model.save(tmp_path / "source"), tmp_path / "out", *STATIC))
    forward = Forward.of(model)
    forward.run(save_ids(tmp_path / "text.jsonl", 4, 128))
    ratios = [scale * 448 / np.abs(forward.inputs[name.rpartition(".")[0]]).max() for name, scale in found.items()]
    assert len(ratios) == 14
    assert 0.8 < min(ratios) <= max(ratios) < 4  # it saw 16 times the tokens


def test_an_expert_that_saw_no_token_takes_its_layers_scale(tmp_path: Path) -> None:
    source = lively_model("mixtral").save(tmp_path / "source")
    (tmp_path / "text.jsonl").write_text(json.dumps({"input_ids": [5] * 8}))
    text = ["--text", tmp_path / "text.jsonl", "--windows", 1, "--window", 8]
    assert bitmill_json("calibrate", source, "-o", tmp_path / "statistics", *text)["experts"]["with_no_tokens"]
    found = scales(quantize(source, tmp_path / "out", *STATIC, *text, "--rounding", "nearest"))
    of_layer = {found[f"model.layers.0.block_sparse_moe.experts.{expert}.w2.input_scale"] for expert in range(4)}
    assert len(of_layer) == 1
    assert 1 not in of_layer


@pytest.mark.parametrize(("how", "advice"), [(STATIC, "such as fp8-channel"), (CACHE, "without the FP8 KV cache")])
def test_a_family_without_a_forward_pass_is_refused(tmp_path: Path, how: list[str], advice: str) -> None:
    model = make_model()
    model.config["model_type"] = "novel"
    source, out = model.save(tmp_path / "source"), tmp_path / "out"
    said = refusal("quantize", source, "-o", out, *how)
    assert "no forward pass" in said
    assert advice in said
    assert not out.exists()
    assert any(advice in warning for warning in bitmill_json("plan", source, *how)["warnings"])

    result = bitmill_json("quantize", source, "-o", out, *how, "--allow-unsound")
    assert sum(advice in warning for warning in result["unsound"]) == 1
    assert set(scales(out).values()) == {1}
    assert result["static_scales"]["uncalibrated"] == len(scales(out))
    assert "not calibrated, and set to 1.0" in (out / "README.md").read_text()


@pytest.mark.parametrize("rounding", ["nearest", "weighted", "tuned"])
def test_a_tower_is_beyond_the_forward_pass(tmp_path: Path, rounding: str) -> None:
    model = lively_model()
    model.linear("vision_tower.blocks.0.attn.proj", HIDDEN, HIDDEN)
    how = ["--format", "modelopt", "--scheme", "nvfp4-a4", "--rounding", rounding, *FEW]
    command = ["quantize", model.save(tmp_path / "source"), "-o", tmp_path / "out", *how]
    assert "--set vision=nvfp4" in refusal(*command, "--set", "vision=nvfp4-a4")
    assert not (tmp_path / "out").exists()
    assert bitmill_json(*command, "--set", "vision=nvfp4")["static_scales"]["calibrated"] == 14


@pytest.mark.parametrize("rounding", ["nearest", "tuned"])
def test_inputs_that_were_always_zero_give_no_scale(tmp_path: Path, rounding: str) -> None:
    model = lively_model()
    model.put("model.layers.1.post_attention_layernorm.weight", np.zeros(HIDDEN))
    how = ["--format", "modelopt", "--scheme", "nvfp4-a4", "--rounding", rounding, *FEW]
    said = refusal("quantize", model.save(tmp_path / "source"), "-o", tmp_path / "out", *how)
    assert "the forward pass has no model.layers.1.mlp." in said
    assert not (tmp_path / "out/config.json").exists()


@pytest.mark.unsanitized
def test_calibration_keeps_to_the_cap_or_asks_for_text(tmp_path: Path) -> None:
    source, cap = lively_model().save(tmp_path / "source"), tight_cap(32)
    command = ["quantize", source, "-o", tmp_path / "out", *STATIC, "--threads", 1]
    said = refusal(*command, "--memory", cap)
    assert "--text FILE" in said
    assert any("--text FILE" in line for line in bitmill_json("plan", source, *STATIC, "--memory", cap)["warnings"])
    enough = int(said.partition("takes about ")[2].partition("MiB")[0])
    assert peak_memory(BITMILL, *command, "--memory", f"{enough}MiB") <= enough << 20
    assert 1 not in scales(tmp_path / "out").values()


def test_parts_and_a_hub_give_the_same_scales(tmp_path: Path) -> None:
    source, how = lively_model().save(tmp_path / "source"), [*STATIC, "--kv-cache", "fp8", *FEW]
    expected = scales(quantize(source, tmp_path / "whole", *how))
    for part in ("2/2", "1/2"):
        bitmill("quantize", source, "-o", tmp_path / "parts", *how, "--part", part)
    assert scales(tmp_path / "parts") == expected
    with serving(tmp_path / "home") as hub:
        hub.publish(source)
        assert "text that the model writes" in bitmill("plan", NAME, *how, env=hub.environment()).stderr
        assert hub.sent < 30_000
        bitmill("quantize", NAME, "-o", tmp_path / "fetched", *how, env=hub.environment())
        assert hub.sent < 1.1 * (source / "model.safetensors").stat().st_size
    assert scales(tmp_path / "fetched") == expected


def test_convert_carries_scales_and_makes_none_up(tmp_path: Path) -> None:
    source = lively_model().save(tmp_path / "source")
    theirs = quantize(source, tmp_path / "theirs", *STATIC, "--kv-cache", "fp8", *FEW)
    result = bitmill_json("convert", theirs, "-o", tmp_path / "out", "--format", "compressed-tensors")
    assert result["static_scales"] == {"calibrated": 0, "calibrated_on": None, "from_source": 18, "uncalibrated": 0}
    assert sorted(scales(tmp_path / "out").values()) == sorted(scales(theirs).values())


def test_a_declared_cache_without_scales_is_not_passed_on(tmp_path: Path) -> None:
    source = lively_model().save(tmp_path / "source")
    theirs = quantize(source, tmp_path / "theirs", *CACHE, *FEW)
    bare = make_model()
    bare.tensors = {name: tensor for name, tensor in read_folder(theirs).items() if name not in scales(theirs)}
    bare.config = json.loads((theirs / "config.json").read_text())
    out = tmp_path / "out"
    result = bitmill_json("convert", bare.save(tmp_path / "bare"), "-o", out, "--format", "compressed-tensors")
    assert any("FP8 KV cache without scales" in note for note in result["notes"])
    assert not scales(out)
    assert json.loads((out / "config.json").read_text())["quantization_config"]["kv_cache_scheme"] is None
