"""Files that other tools write and read, and that bitmill must not take for damaged."""

from pathlib import Path

import pytest

from support.command import bitmill_json, refusal
from support.miniature import miniature
from support.tensors import Tensor


@pytest.mark.parametrize("dtype", ["F8_E4M3FNUZ", "F8_E5M2FNUZ"])
def test_fnuz_types_are_known_and_refused_by_name_only_to_decode(tmp_path: Path, dtype: str) -> None:
    def saved_with(name: str, like: str) -> Path:
        model = miniature()
        model.tensors[name] = Tensor("F8_E5M2", model.tensors[like].raw.astype("u1"))
        weights = model.save(tmp_path / name) / "model.safetensors"
        data = weights.read_bytes()
        end = 8 + int.from_bytes(data[:8], "little")
        header = data[8:end].replace(b"F8_E5M2", dtype.encode())
        weights.write_bytes(len(header).to_bytes(8, "little") + header + data[end:])
        return weights.parent

    bitmill_json("quantize", saved_with("model.codes", "model.norm.weight"), "--format", "mlx", "-o", tmp_path / "out")
    assert dtype.encode() in (tmp_path / "out/model.safetensors").read_bytes()

    matrix = "model.layers.0.mlp.up_proj.weight"
    model = saved_with(matrix, matrix)
    bitmill_json("inspect", model)
    assert dtype in refusal("quantize", model, "--format", "mlx", "-o", tmp_path / "refused")
