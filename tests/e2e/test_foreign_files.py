"""Files that other tools write and read, and that bitmill must not take for damaged."""

import json
from pathlib import Path

import pytest

from support.command import bitmill_json, refusal
from support.miniature import miniature
from support.tensors import Tensor


@pytest.mark.parametrize("dtype", ["F8_E4M3FNUZ", "F8_E5M2FNUZ"])
def test_fnuz_types_are_known_and_refused_by_name_only_to_decode(tmp_path: Path, dtype: str) -> None:
    model, matrix = miniature(), "model.layers.0.mlp.up_proj.weight"
    model.tensors[matrix] = Tensor("F8_E5M2", model.tensors[matrix].raw.astype("u1"))
    weights = model.save(tmp_path / "model") / "model.safetensors"
    data = weights.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = data[8:end].replace(b"F8_E5M2", dtype.encode())
    weights.write_bytes(len(header).to_bytes(8, "little") + header + data[end:])
    assert f"holds {dtype} codes" in refusal("quantize", weights.parent, "--format", "mlx", "-o", tmp_path / "out")


def test_a_repeated_key_of_a_config_keeps_its_last_value(tmp_path: Path) -> None:
    config = miniature().save(tmp_path / "model") / "config.json"
    config.write_text('{"model_type": "other", "extra": {"a": [1], "a": 2},' + config.read_text()[1:])
    result = bitmill_json("quantize", config.parent, "--format", "mlx", "-o", tmp_path / "out")
    assert result["family"] == "llama" and 'the key "a" appears twice' in result["warnings"][0]
    written, expected = (tmp_path / "out/config.json").read_text(), json.loads(config.read_text())
    assert written.count('"model_type"') == 1 and json.loads(written)["extra"] == expected["extra"]
