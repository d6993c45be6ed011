"""Statistics serve only the model that they are of, and only the jobs that they are enough for."""

from pathlib import Path

import numpy as np
import pytest

from support.command import bitmill, bitmill_json, quantize, refusal
from support.forward import lively_model, save_ids
from support.tensors import Tensor, read_file, read_header, write_file

ACTIVATIONS = ["--format", "modelopt", "--scheme", "nvfp4-a4"]
CACHE = ["--format", "modelopt", "--kv-cache", "fp8"]


def calibrated(folder: Path) -> tuple[Path, Path, list[object]]:
    model, path = lively_model("mixtral").save(folder / "model"), folder / "statistics"
    save_ids(folder / "text.jsonl", 2, 32)
    text: list[object] = ["--text", folder / "text.jsonl", "--windows", 2, "--window", 32]
    bitmill("calibrate", model, "-o", path, *text)
    return model, path, text


def rewrite(path: Path, words: str, factor: float | None = None) -> None:
    """Scales the tensors with these words in their names, or with no factor leaves them out."""
    tensors = read_file(path)
    for name in [name for name in tensors if words in name]:
        values = tensors.pop(name).values
        if factor is not None:
            tensors[name] = Tensor.of(values.astype(np.float64) * factor, "F32")
    write_file(path.with_name("draft"), tensors, read_header(path)[0]["__metadata__"]).replace(path)


@pytest.mark.parametrize(
    ("words", "factor", "how", "missing"),
    [
        ("experts.inner.peak", None, ACTIVATIONS, "layers.0.experts.inner.peak"),
        ("1.self_attn.o_proj.peak", 0, ACTIVATIONS, "model.layers.1.self_attn.o_proj.peak"),
        ("1.value_peak", None, CACHE, "layers.1.value_peak"),
        ("key_peak", 1e-44, CACHE, "layers.0.key_peak"),
    ],
)
@pytest.mark.parametrize("tuned", [False, True])
def test_no_scale_is_made_up(
    tmp_path: Path, words: str, factor: float | None, how: list[str], missing: str, tuned: bool
) -> None:
    model, path, text = calibrated(tmp_path)
    rewrite(path, words, factor)
    rounding = ["--rounding", "tuned", *text] if tuned else []
    assert f"no {missing}" in refusal("quantize", model, "-o", tmp_path / "out", "--stats", path, *how, *rounding)
    assert not (tmp_path / "out").exists()


def test_matrices_without_mean_squares_are_named(tmp_path: Path) -> None:
    model, path, _ = calibrated(tmp_path)
    command = ["quantize", model, "--format", "mlx", "--stats", path, "-o"]
    assert not bitmill_json(*command, tmp_path / "whole")["warnings"]
    rewrite(path, ".experts.")
    assert "no mean squares for" in " ".join(bitmill_json(*command, tmp_path / "part")["warnings"])


def test_another_model_of_the_same_name_and_shape(tmp_path: Path) -> None:
    _, path, _ = calibrated(tmp_path)
    other, norm = lively_model("mixtral"), "model.layers.1.input_layernorm.weight"
    other.put(norm, other.tensors[norm].values * 1.02)
    command = ["quantize", other.save(tmp_path / "other/model"), "-o", tmp_path / "out", "--format", "mlx"]
    assert "a model with other weights" in refusal(*command, "--stats", path)


@pytest.mark.parametrize("how", [["--format", "mlx", "--bits", "8"], ["--format", "dense", "--dtype", "f16"]])
def test_the_same_model_in_another_format(tmp_path: Path, how: list[str]) -> None:
    model, path, _ = calibrated(tmp_path)
    copy = quantize(model, tmp_path / "copy", *how)
    result = bitmill_json("quantize", copy, "-o", tmp_path / "out", "--format", "gptq", "--stats", path)
    assert result["rounding"] == "weighted"


def test_statistics_are_not_written_among_the_weights(tmp_path: Path) -> None:
    """Runtimes load every safetensors file of a folder."""
    model, _, text = calibrated(tmp_path)
    assert "lies in the source" in refusal("calibrate", model, "-o", model / "statistics.safetensors", *text)
