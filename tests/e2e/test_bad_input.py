"""A damaged model gets one message that names the file, the tensor and the cause, and leaves no checkpoint."""

import json
import os
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from support.command import bitmill, quantize, refusal
from support.folders import INDEX, looks_whole, read_json
from support.models import HIDDEN, make_model
from support.tensors import framed, read_folder, read_header

SHARD = "model-00002-of-00002.safetensors"
MATRIX = "model.layers.1.mlp.up_proj.weight"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 269060552\n"


def assert_refused(source: Path, *words: str, format_name: str = "mlx") -> None:
    output = source.parent / "out"
    run = bitmill("quantize", source, "-o", output, "--format", format_name, "--quiet", status=1)
    (message,) = run.stderr.splitlines()
    assert [word for word in words if word.lower() not in message.replace(str(source.parent), "").lower()] == [], (
        message
    )
    assert run.stdout == ""
    assert not looks_whole(output)


def overwrite(name: str, data: bytes) -> Callable[[Path], object]:
    return lambda folder: (folder / name).write_bytes(data)


def link_to_nowhere(folder: Path) -> None:
    (folder / SHARD).unlink()
    (folder / SHARD).symlink_to("../blobs/gone")


def point_outside(folder: Path) -> None:
    (folder / SHARD).rename(folder.parent / SHARD)
    (folder / INDEX).write_text((folder / INDEX).read_text().replace(SHARD, f"../{SHARD}"))


DAMAGE: dict[str, tuple[Callable[[Path], object], list[str]]] = {
    "missing shard": (lambda folder: (folder / SHARD).unlink(), [SHARD, "missing"]),
    "empty shard": (overwrite(SHARD, b""), [SHARD]),
    "cut within the header": (lambda folder: os.truncate(folder / SHARD, 100), [SHARD, "header"]),
    "LFS pointer": (overwrite(SHARD, POINTER), [SHARD, "Git LFS"]),
    "LFS pointer for the tokenizer": (overwrite("tokenizer.json", POINTER), ["tokenizer.json", "Git LFS"]),
    "web page": (overwrite(SHARD, b"<!DOCTYPE html><title>Sign in</title>"), [SHARD, "not safetensors"]),
    "header over the limit": (overwrite(SHARD, struct.pack("<Q", 2**63) + b"{}"), [SHARD, "100,000,000"]),
    "header that is no JSON": (overwrite(SHARD, framed(b'{"a": ')), [SHARD, "header"]),
    "header nested too deep": (overwrite(SHARD, framed(b'{"a":' + b"[" * 100_000)), [SHARD]),
    "dangling link": (link_to_nowhere, [SHARD, "link"]),
    "index that leaves the folder": (point_outside, [INDEX, f"../{SHARD}"]),
    "config that is no JSON": (overwrite("config.json", b'{\n  "a": 1,\n  oops\n}'), ["config.json", "line 3"]),
    "config nested too deep": (overwrite("config.json", b'{"a":' * 100_000), ["config.json", "64"]),
    "config that is no object": (overwrite("config.json", b"[]"), ["config.json", "object"]),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_file(tmp_path: Path, kind: str) -> None:
    source = make_model().save(tmp_path / "source", shards=2)
    damage, words = DAMAGE[kind]
    damage(source)
    assert_refused(source, *words)


def test_a_truncated_shard(tmp_path: Path) -> None:
    source = make_model().save(tmp_path / "source", shards=2)
    os.truncate(source / SHARD, (source / SHARD).stat().st_size - 1)
    assert_refused(source, SHARD, list(read_header(source / SHARD)[0])[-1], "truncated")


@pytest.mark.parametrize(
    "changes",
    [
        {"dtype": "F17"},
        {"shape": [512, 255]},
        {"shape": [-512, -256]},
        {"shape": [2**62, 2**62]},
        {"data_offsets": [0, 2 * 512 * 256]},
        {"data_offsets": None},
    ],
    ids=str,
)
def test_a_bad_entry_in_a_header(tmp_path: Path, changes: dict[str, Any]) -> None:
    file = make_model().save(tmp_path / "source") / "model.safetensors"
    header, start = read_header(file)
    header[MATRIX] |= changes
    file.write_bytes(framed(header) + file.read_bytes()[start:])
    assert_refused(file.parent, file.name, MATRIX)


def test_a_tensor_that_only_the_index_has(tmp_path: Path) -> None:
    source = make_model().save(tmp_path / "source", shards=2)
    index = read_json(source / INDEX)
    index["weight_map"]["model.layers.2.mlp.up_proj.weight"] = SHARD
    (source / INDEX).write_text(json.dumps(index))
    assert_refused(source, SHARD, "model.layers.2.mlp.up_proj.weight")


@pytest.mark.parametrize("format_name", ["mlx", "autoround", "awq", "compressed-tensors", "modelopt", "int4-map"])
@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "infinit")])
def test_a_weight_that_is_no_number(tmp_path: Path, format_name: str, value: float, word: str) -> None:
    model = make_model()
    weights = model.tensors[MATRIX].values
    weights[-1, -3] = value
    model.put(MATRIX, weights)
    source = model.save(tmp_path / "source", shards=2)
    assert_refused(source, read_json(source / INDEX)["weight_map"][MATRIX], MATRIX, word, format_name=format_name)


def test_a_nan_in_a_transposed_stack(tmp_path: Path) -> None:
    model, name = make_model("gpt_oss"), "model.layers.1.mlp.experts.gate_up_proj"
    weights = model.tensors[name].values
    weights[2, 100, 7] = np.nan
    model.put(name, weights)
    assert_refused(model.save(tmp_path / "source"), "model.safetensors", name, "NaN")


def test_a_weight_too_large_for_its_scale(tmp_path: Path) -> None:
    model = make_model()
    model.put(MATRIX, model.tensors[MATRIX].values * 1e9)
    assert_refused(model.save(tmp_path / "source"), MATRIX, format_name="gptq")


def test_a_missing_expert(tmp_path: Path) -> None:
    model = make_model("qwen3_moe")
    del model.tensors["model.layers.1.mlp.experts.2.up_proj.weight"]
    job = ("quantize", model.save(tmp_path / "source"), "-o", tmp_path / "out", "--format", "mlx", "--allow-unsound")
    warning, error = bitmill(*job, status=1).stderr.splitlines()
    assert "is incomplete" in warning
    assert all(word in error for word in ("model.layers.1.mlp.experts", "up_proj"))
    assert not looks_whole(tmp_path / "out")


def test_experts_of_unequal_shapes_cannot_be_stacked(tmp_path: Path) -> None:
    model = make_model("qwen3_moe")
    model.linear("model.layers.1.mlp.experts.2.up_proj", 128, HIDDEN)
    assert_refused(model.save(tmp_path / "source"), "model.layers.1.mlp.experts.2.up_proj")


def test_a_model_with_only_pickles(tmp_path: Path) -> None:
    source = make_model().save(tmp_path / "source")
    (source / "model.safetensors").unlink()
    (source / "pytorch_model.bin").write_bytes(b"PK\x03\x04" + bytes(100))
    assert_refused(source, "pytorch_model.bin", "pickle", "safetensors")


def test_no_model_at_all(tmp_path: Path) -> None:
    assert_refused(tmp_path / "source", "source", "no such")
    (tmp_path / "source").mkdir()
    assert_refused(tmp_path / "source", "source", ".safetensors")


HOSTILE = 'a\x1b[2J\x07\r\n\u202e"\\%s%n<script>$(id)/../b'


def test_hostile_names_stay_text(tmp_path: Path) -> None:
    model = make_model()
    name = f"model.layers.0.mlp.{HOSTILE}"
    model.linear(name, HIDDEN, HIDDEN)
    model.config["model_type"] = HOSTILE
    source = model.save(tmp_path / "source \x1b[31m")
    output = quantize(source, tmp_path / "out", "--format", "mlx", "--set", "mlp=affine8-g32")
    assert f"{name}.scales" in read_folder(output)
    assert read_json(output / "config.json")["quantization"][name]["bits"] == 8
    assert {path.name for path in tmp_path.iterdir()} == {source.name, "out"}

    again = ["quantize", source, "-o", tmp_path / "out \x1b[31m", "--format", "mlx"]
    runs = [bitmill("inspect", source), bitmill("plan", source, "--format", "gptq"), bitmill(*again)]
    model.put(f"{name}.weight", np.full((HIDDEN, HIDDEN), np.nan))
    message = refusal("quantize", model.save(source), "-o", tmp_path / "other", "--format", "mlx", "--set", "mlp=mxfp4")
    assert "%s%n<script>" in message
    assert not set("\x1b\x07\u202e") & set(message + "".join(run.stdout + run.stderr for run in runs))


@pytest.mark.parametrize(
    ("lost", "words"),
    [("layers.1.", "should have 2 layers"), ("experts.3.", "should have 4 experts"), ("experts.1.up", "1.up_proj")],
)
def test_a_source_with_less_than_its_config_promises_is_refused(tmp_path: Path, lost: str, words: str) -> None:
    model = make_model("qwen3_moe")
    model.tensors = {name: tensor for name, tensor in model.tensors.items() if lost not in name}
    assert words in refusal("quantize", model.save(tmp_path / "source"), "-o", tmp_path / "out", "--format", "gptq")


def test_a_selector_that_cannot_be_decided_is_no_miss(tmp_path: Path) -> None:
    """It matches the head at once, and is given up on longer names."""
    source, rule = make_model().save(tmp_path / "source"), r"re:^lm_head|^(.*.*.*)+\d{3}=keep"
    run = bitmill("quantize", source, "-o", tmp_path / "out", "--format", "mlx", "--set", rule, status=1)
    assert "backtracks too much on model." in run.stderr
    assert not looks_whole(tmp_path / "out")
