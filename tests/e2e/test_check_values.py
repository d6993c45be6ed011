"""Damage that shows without a source: `check` names it, and `convert` passes on none that is an error."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from support.command import bitmill, bitmill_json, quantize, refusal
from support.decoding import decode_folder
from support.editing import edit_json
from support.faults import DOWN, EXPERT, FAULTS, NORM, each, poke, tensors
from support.folders import read_json
from support.models import make_model
from support.tensors import Tensor, read_folder, read_header, relative_error


def made(folder: Path, job: str) -> Path:
    family, *options = job.split()
    return quantize(make_model(family).save(folder / "source"), folder / "model", "--format", *options)


def found(folder: Path, *options: object) -> list[tuple[str, str, str]]:
    rows: list[dict[str, Any]] = bitmill_json("check", folder, *options, status=None)["findings"]
    return [(row["severity"], row["kind"], row["tensor"]) for row in rows if row["kind"] not in ("P2", "S1", "G2")]


def assert_not_converted(model: Path, named: str, *targets: str) -> None:
    for target in targets:
        out = model.parent / target
        assert named in refusal("convert", model, "-o", out, "--format", target)
        assert not (out / "config.json").exists()


def with_static_scales(folder: Path) -> Path:
    """ModelOpt's NVFP4, with input scales as a calibration leaves them."""
    model = made(folder, "qwen3_moe modelopt --scheme nvfp4-a4 --windows 2 --window 32")
    each("input_scale", lambda scale: 0.002)(model)
    return model


@pytest.mark.parametrize(
    ("job", "suffix", "same"),
    [
        ("llama compressed-tensors --scheme nvfp4", "weight_global_scale", "modelopt"),
        ("llama modelopt", "weight_scale_2", "compressed-tensors"),
        ("llama modelopt --scheme fp8-channel", "weight_scale", "compressed-tensors"),
    ],
)
def test_scales_stored_as_their_reciprocals(tmp_path: Path, job: str, suffix: str, same: str) -> None:
    model = made(tmp_path, job)
    assert found(model) == []
    each(suffix, lambda scale: 1 / scale)(model)
    assert [row[:2] for row in found(model)] == [("error", "V2")]
    assert_not_converted(model, "weights of up to", same, "dense")
    assert bitmill_json("convert", model, "-o", tmp_path / "out", "--format", same, "--allow-unsound")["unsound"]


@pytest.mark.parametrize(
    ("job", "codes", "value"),
    [
        ("llama gptq", "qweight", 0),
        ("llama awq", "qweight", -1),
        ("llama mlx", "weight", 0),
        ("llama dense", "weight", 0),
    ],
)
def test_a_matrix_whose_codes_are_all_alike(tmp_path: Path, job: str, codes: str, value: int) -> None:
    model = made(tmp_path, job)
    poke(f"{DOWN}.{codes}", value, slice(None))(model)
    assert found(model) == [("warning", "V2", f"{DOWN}.{codes}")]


@pytest.mark.parametrize("value", [1e-40, 3e38])
def test_an_input_scale_that_cannot_be_inverted(tmp_path: Path, value: float) -> None:
    model = with_static_scales(tmp_path)
    assert found(model) == []
    poke(f"{EXPERT}.input_scale", value)(model)
    assert found(model) == [("error", "V1", f"{EXPERT}.input_scale")]
    assert_not_converted(model, f"{EXPERT}.input_scale", "compressed-tensors", "modelopt")
    assert not [
        row
        for row in bitmill_json("check", model, "--fix", "-o", tmp_path / "mended")["remaining"]
        if row["kind"] != "P2"
    ]


def test_input_scales_stored_as_their_reciprocals(tmp_path: Path) -> None:
    model = with_static_scales(tmp_path)
    each("input_scale", lambda scale: 1 / scale)(model)
    assert [row[:2] for row in found(model)] == [("warning", "V2")]


@pytest.mark.parametrize(
    ("job", "tensor", "value"),
    [
        ("llama compressed-tensors --scheme nvfp4", f"{DOWN}.weight_global_scale", 1e-40),
        ("llama modelopt", f"{DOWN}.weight_scale_2", 1e-40),
        ("llama modelopt", f"{DOWN}.weight_scale_2", -1),
        ("llama modelopt", f"{DOWN}.weight_scale", 0x90),
        ("llama modelopt", f"{DOWN}.weight_scale", 0x7F),
        ("llama modelopt --scheme fp8-channel", f"{DOWN}.weight", 0xFF),
        ("llama gptq", f"{DOWN}.scales", np.nan),
        ("llama gptq", f"{DOWN}.scales", 60000),
        ("llama mlx", f"{DOWN}.biases", 0x4E00),
        ("llama gptq", NORM, 0x7F80),
    ],
)
def test_convert_passes_on_no_value_that_is_an_error(tmp_path: Path, job: str, tensor: str, value: float) -> None:
    model = made(tmp_path, job)
    poke(tensor, value)(model)
    assert ("error", "V2") in [row[:2] for row in found(model)]
    assert_not_converted(model, tensor.rpartition(".")[0], job.split()[1], "dense")


@pytest.mark.parametrize("value", [0, -1, 1e-40, np.inf])
def test_a_cache_scale_must_be_usable(tmp_path: Path, value: float) -> None:
    model = made(tmp_path, "llama modelopt")
    name = "model.layers.1.self_attn.k_proj.k_scale"
    scales = {f"model.layers.{n}.self_attn.{x}_proj.{x}_scale": Tensor.of(0.02, "F32") for n in (0, 1) for x in "kv"}
    tensors(lambda found: found.update(scales | {name: Tensor.of(value, "F32")}))(model)
    (model / "hf_quant_config.json").unlink()
    with edit_json(model / "config.json") as config:
        config["quantization_config"]["kv_cache_scheme"] = {"dynamic": False, "num_bits": 8, "type": "float"}
    assert found(model) == [("error", "V2", name)]
    assert_not_converted(model, name, "modelopt")


@pytest.mark.sampled
@pytest.mark.parametrize("name", [name for name, fault in FAULTS.items() if "--" not in fault.options])
def test_convert_mends_or_refuses_each_planted_fault(tmp_path: Path, name: str) -> None:
    """What it writes must be the sound model again: an error that is merely no longer visible is passed on."""
    _, sound, faulty = FAULTS[name].make(tmp_path)
    if bitmill("convert", faulty, "-o", tmp_path / "out", "--format", "dense", status=None).returncode == 0:
        assert bitmill_json("check", tmp_path / "out")["errors"] == 0
        after, before = decode_folder(tmp_path / "out"), decode_folder(sound)
        assert all(relative_error(after[name], before[name]) < 0.3 for name in before.keys() & after.keys())


def erase(path: Path, start: int, end: int | None = None) -> None:
    with path.open("r+b") as file:
        file.seek(start)
        file.write(bytes((end or os.path.getsize(path)) - start))


@pytest.mark.sampled
@pytest.mark.parametrize("job", ["llama dense", "qwen3_moe dense", "llama gptq", "llama mlx"])
@pytest.mark.parametrize("span", [(0.5, 1), (0.2, 0.7), (0.97, 1)])
def test_a_download_with_a_hole(tmp_path: Path, job: str, span: tuple[float, float]) -> None:
    model = made(tmp_path, job)
    size = os.path.getsize(model / "model.safetensors")
    erase(model / "model.safetensors", int(size * span[0]) | 13, int(size * span[1]))
    assert ("error", "P1", "model.safetensors") in found(model)
    for command in ("convert", "quantize"):
        assert "did not finish" in refusal(command, model, "-o", tmp_path / "out", "--format", "dense")
    assert "did not finish" in refusal("check", model, "--fix", "-o", tmp_path / "out")


def test_a_shard_of_which_only_the_header_came(tmp_path: Path) -> None:
    model = make_model().save(tmp_path / "model", shards=2)
    shard = model / "model-00002-of-00002.safetensors"
    erase(shard, read_header(shard)[1])
    assert ("error", "P1", shard.name) in found(model)


def test_a_downloaders_mark(tmp_path: Path) -> None:
    model = make_model().save(tmp_path / "model")
    (model / "model.safetensors.aria2").write_text("x")
    assert found(model, "--headers") == [("error", "P1", "model.safetensors")]
    assert ".aria2" in refusal("quantize", model, "-o", tmp_path / "out", "--format", "mlx")


@pytest.mark.parametrize("target", ["dense", "mlx", "modelopt"])
def test_zeros_that_a_model_has_are_no_hole(tmp_path: Path, target: str) -> None:
    model = make_model("qwen3_moe")
    for name, tensor in model.tensors.items():
        if "layers.1.mlp.experts.2." in name or "layers.0.self_attn.o_proj" in name:
            tensor.raw[...] = 0
        elif "embed" in name or "lm_head" in name or "up_proj" in name:
            tensor.raw[-100:] = 0
    out = quantize(model.save(tmp_path / "source"), tmp_path / "out", "--format", target)
    assert bitmill_json("check", out)["errors"] == 0


def test_scales_that_marlin_drops_are_counted(tmp_path: Path) -> None:
    model = made(tmp_path, "llama modelopt")
    each(f"{DOWN}.weight_scale", lambda bits: np.where(np.arange(bits.size).reshape(bits.shape) < 5, 3, bits))(model)
    (note,) = [row for row in bitmill_json("check", model)["findings"] if row["kind"] == "V2"]
    assert note["severity"] == "note" and note["message"].startswith("5 of")


@pytest.mark.parametrize(("bits", "severity"), [(4, "note"), (3, "warning")])
def test_mlxs_usual_embedding_earns_no_warning(tmp_path: Path, bits: int, severity: str) -> None:
    model = made(tmp_path, f"llama mlx --bits {bits}")
    assert [row["severity"] for row in bitmill_json("check", model)["findings"] if row["kind"] == "S1"] == [severity]


def test_an_absent_mtp_layer_is_no_longer_promised(tmp_path: Path) -> None:
    _, _, faulty = FAULTS["no MTP"].make(tmp_path)
    assert "MTP" in bitmill("convert", faulty, "-o", tmp_path / "out", "--format", "gptq").stderr
    assert read_json(tmp_path / "out/config.json")["num_nextn_predict_layers"] == 0


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({}, ()),
        ({"attention_bias": True}, ("q_proj", "k_proj", "v_proj", "o_proj")),
        ({"model_type": "qwen2"}, ("q_proj", "k_proj", "v_proj")),
    ],
)
def test_biases_of_zeros_that_a_tool_added_are_left_out(
    tmp_path: Path, settings: dict[str, Any], kept: tuple[str, ...]
) -> None:
    def add(found: dict[str, Tensor]) -> None:
        for name in [name for name in found if name.endswith(".scales")]:
            found[name.replace("scales", "bias")] = Tensor.of(np.zeros(found[name].shape[1]), "F16")

    model = made(tmp_path, "llama gptq")
    tensors(add)(model)
    with edit_json(model / "config.json") as config:
        config.update(settings)
    for target in ("mlx", "dense"):
        bitmill("convert", model, "-o", tmp_path / target, "--format", target)
        biases = {name for name in read_folder(tmp_path / target) if name.endswith(".bias")}
        assert biases == {f"model.layers.{layer}.self_attn.{leaf}.bias" for layer in (0, 1) for leaf in kept}
        assert bitmill_json("check", tmp_path / target, "--source", model)["errors"] == 0
