"""JSON files that people edit or paste give the clean file's result, or a message that names the slip."""

import json
import shutil
from pathlib import Path

import pytest

from support.command import bitmill, bitmill_json, quantize, refusal
from support.models import make_model

PLAN = """{
  "bitmill_plan": 1,
  "format": "mlx",
  "scheme": "affine4-g64",
  "shard_size": 100000,
  "rules": ["mlp=affine3-g64"]
}
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return make_model("llama").save(tmp_path_factory.mktemp("model"))


def test_whole_numbers_may_have_a_point(model: Path, tmp_path: Path) -> None:
    sizes = []
    for text in (PLAN, PLAN.replace("1,", "1.0,").replace("100000", "1e5")):
        (tmp_path / "plan.json").write_text(text)
        result = bitmill_json("plan", model, "--recipe", tmp_path / "plan.json")
        sizes.append((result["files"], result["file_bytes"]))
    assert sizes[0] == sizes[1]
    assert sizes[0][0] > 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PLAN.replace("]", "],"), "line 7, column 1: not valid JSON: remove the comma after the last item"),
        (PLAN.replace('"]', '", ]'), "remove the comma after the last item"),
        (PLAN.replace('"mlx",', '"mlx", // for a Mac'), "line 3, column 20: not valid JSON: JSON has no comments"),
        (PLAN.replace('"mlx"', "“mlx”"), "line 3, column 13: not valid JSON: strings take straight double quotes"),
        (PLAN.replace("  ", "\u00a0 "), "line 2, column 1: not valid JSON: this is a no-break space"),
        ("<!doctype html>\n<html></html>", "this looks like a web page"),
        (" \n", "it is empty"),
        (PLAN.replace("1,", '"1",'), "without quotes"),
        (PLAN.replace("100000", "1.5"), "expected a whole number"),
    ],
)
def test_slips_are_named(model: Path, tmp_path: Path, text: str, message: str) -> None:
    (tmp_path / "plan.json").write_text(text, encoding="utf-8")
    assert message in refusal("plan", model, "--recipe", tmp_path / "plan.json")


def test_a_result_is_strict_json(model: Path, tmp_path: Path) -> None:
    source = shutil.copytree(model, tmp_path / "model")
    config = json.loads((source / "config.json").read_text()) | {"time_step_limit": [0.0, float("inf")]}
    (source / "config.json").write_text(json.dumps(config))
    assert json.loads(bitmill("plan", source, "--format", "mlx", "--json").stdout)["manifest"]["time_step_limit"] == [
        0,
        None,
    ]
    assert "Infinity" in (quantize(source, tmp_path / "out", "--format", "mlx") / "config.json").read_text()


def test_a_folder_without_its_weights_is_inspected_as_a_recipe(model: Path, tmp_path: Path) -> None:
    folder = quantize(model, tmp_path / "out", "--format", "awq")
    (folder / "model.safetensors").write_bytes(b"cut")
    assert "model.safetensors" in refusal("inspect", folder)
    (folder / "model.safetensors").unlink()
    result = bitmill_json("inspect", folder)
    assert (result["kind"], result["format"]) == ("manifest", "awq")
    assert "holds no weights" in result["warnings"][0]
