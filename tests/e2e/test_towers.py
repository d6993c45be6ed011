"""Towers and MTP layers in MLX: which runtime a model is for, what is set aside, and what a size counts."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from support.command import bitmill, bitmill_json, quantize, refusal
from support.models import HIDDEN, Model, make_model
from support.tensors import Tensor, differences, read_file, read_folder

TOWER = "model.vision_model.encoder.layers.0.mlp"


def sighted(kind: str = "idefics3", tower: str = TOWER, trunk: str = "model.text_model.") -> Model:
    model = make_model()
    model.config = {"model_type": kind, "text_config": model.config, "vision_config": {"hidden_size": 256}}
    model.tensors = {name.replace("model.", trunk): tensor for name, tensor in model.tensors.items()}
    model.linear(f"{tower}.fc1", 1040, 256)
    model.linear(f"{tower}.fc2", 256, 1040)  # which no group divides
    return model


def llava() -> Model:
    return sighted("llava", "model.vision_tower.encoder.layers.0.mlp", "model.language_model.")


def with_fp8_mtp() -> Model:
    model = make_model()
    model.config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    for name in ("mtp.fc", "mtp.layers.0.mlp.experts.0.up_proj", "mtp.layers.0.mlp.experts.1.up_proj"):
        model.tensors[f"{name}.weight"] = Tensor.of(
            model.random.integers(0, 120, (320, 2 * HIDDEN), np.uint8), "F8_E4M3"
        )
        model.put(f"{name}.weight_scale_inv", 1 + np.abs(model.draw(3, -(-2 * HIDDEN // 128))), "F32")
    return model


def errors(*arguments: object) -> list[dict[str, Any]]:
    return [row for row in bitmill_json("check", *arguments, status=None)["findings"] if row["severity"] == "error"]


@pytest.mark.parametrize(
    ("options", "command", "aside"),
    [
        ("--format mlx", "mlx_vlm.generate", False),
        ("--runtime mlx-vlm", "mlx_vlm.generate", False),
        ("--runtime mlx", "mlx_lm.generate", True),
        ("--format mlx --drop vision", "mlx_lm.generate", False),
    ],
)
def test_the_runtime_of_a_vision_model(options: str, command: str, aside: bool, tmp_path: Path) -> None:
    result = bitmill_json("quantize", llava().save(tmp_path / "source"), "-o", tmp_path / "out", *options.split())
    assert result["load_command"].split()[0] == command
    assert (tmp_path / "out/unloaded.safetensors").exists() == aside == ("unloaded_bytes" in result)


def test_what_is_not_shown_to_load(tmp_path: Path) -> None:
    source = sighted().save(tmp_path / "source")
    assert "--runtime mlx-vlm" in refusal("quantize", source, "-o", tmp_path / "out", "--runtime", "mlx")
    other_text = sighted()
    other_text.config["text_config"]["model_type"] = "mistral"
    for name, model in {"new": sighted("new_vl"), "other": other_text}.items():
        how = ["-o", tmp_path / f"{name}-out", "--runtime", "mlx-vlm"]
        result = bitmill_json("quantize", model.save(tmp_path / name), *how)
        assert result["load_command"] is None and "unverified" in result["loading"]


def test_a_rule_for_a_tower_passes_over_what_no_group_divides(tmp_path: Path) -> None:
    source, out = sighted().save(tmp_path / "source"), tmp_path / "out"
    assert "fc2" in bitmill("quantize", source, "-o", out, "--format", "mlx", "--set", "vision=affine8-g64").stderr
    packed = [name for name in read_folder(out) if name.startswith("vision_model") and name.endswith("scales")]
    assert packed == ["vision_model.encoder.layers.0.mlp.fc1.scales"]
    assert errors(out, "--source", source) == []


def test_overrides_under_names_that_mlx_vlm_does_not_look_up(tmp_path: Path) -> None:
    """As in a model that keeps the published names, which mlx-vlm renames only in its tensors."""
    model = sighted()
    model.config["model_type"] = "new_vl"
    out = quantize(
        model.save(tmp_path / "source"), tmp_path / "out", "--format", "mlx", "--set", "embedding=affine8-g64"
    )
    config = json.loads((out / "config.json").read_text())
    (out / "config.json").write_text(json.dumps(config | {"model_type": "idefics3"}))
    for options in (["--runtime", "mlx-vlm"], []):
        (found,) = errors(out, *options)
        assert found["kind"] == "C3" and '"language_model.embed_tokens"' in found["message"]
    bitmill("check", out, "--fix", "-o", tmp_path / "mended")
    assert errors(tmp_path / "mended", "--runtime", "mlx-vlm") == []
    assert (
        json.loads((tmp_path / "mended/config.json").read_text())["quantization"]["language_model.embed_tokens"]["bits"]
        == 8
    )


@pytest.mark.parametrize("command", ["quantize", "convert"])
def test_mtp_layers_are_not_widened(command: str, tmp_path: Path) -> None:
    model = with_fp8_mtp()
    source, out = model.save(tmp_path / "source"), tmp_path / "out"
    bitmill(command, source, "-o", out, "--format", "mlx")
    mtp = {name: tensor for name, tensor in model.tensors.items() if name.startswith("mtp.")}
    assert differences(read_file(out / "unloaded.safetensors"), mtp) == []
    assert errors(out, "--source", source) == []
    for name, start in {"direct": source, "back": out}.items():
        bitmill("convert", start, "-o", tmp_path / name, "--format", "dense")
    direct, back = (
        {n: t for n, t in read_folder(tmp_path / name).items() if "mtp" in n} for name in ("direct", "back")
    )
    assert back and differences(back, direct) == []


@pytest.mark.parametrize("target", ["--target-size 900kB", "--target-bpw 4.2"])
@pytest.mark.parametrize(("model", "role"), [(with_fp8_mtp, "mtp"), (llava, "vision")])
def test_what_is_set_aside_counts_against_no_size(model: Any, role: str, target: str, tmp_path: Path) -> None:
    how = [model().save(tmp_path / "source"), "--runtime", "mlx", *target.split()]
    kept, dropped = bitmill_json("plan", *how), bitmill_json("plan", *how, "--drop", role)
    assert kept["file_bytes"] - kept["unloaded_bytes"] == dropped["file_bytes"]


@pytest.mark.parametrize("runtime", ["mlx-vlm", "transformers"])
def test_towers_are_narrowed_only_if_nothing_else_fits(runtime: str, tmp_path: Path) -> None:
    how = [sighted().save(tmp_path / "source"), "--runtime", runtime]
    message = refusal("plan", *how, "--set", "vision=keep", "--target-size", 1000)
    least = int(message.split(" is ")[1].split()[0].replace(",", ""))
    for size, bits in ((least, "keep"), (least - 1, "8")):
        plan = bitmill_json("plan", *how, "--target-size", size)
        assert plan["file_bytes"] <= size
        assert bits in next(module["scheme"] for module in plan["modules"] if module["name"] == f"{TOWER}.fc1")
