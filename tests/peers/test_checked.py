"""`check` passes the vendors' own files, and real runtimes load what it has mended."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from peers.runtimes import RUNTIMES, as_decoded, image_features
from peers.tiny_models import tiny_model
from peers.vendors import vendor_output
from support.command import bitmill, bitmill_json, quantize
from support.editing import edit_json
from support.faults import FAULTS
from support.folders import read_json
from support.models import VOCABULARY

MAP = "per_linear_quant.json"
QUICK = {"mlx-lm": "4", "auto-round": "model_free-4"}
LONG = {
    "mlx-lm": "3 mxfp4 mxfp8 nvfp4",
    "auto-round": "auto_awq-4 auto_gptq-4",
    "llmcompressor": "W4A16 W4A16_ASYM W8A16 FP8_DYNAMIC FP8_BLOCK NVFP4A16 MXFP4A16",
    "nvidia-modelopt": "W4A16_NVFP4 FP8_DEFAULT FP8_PER_CHANNEL_PER_TOKEN",
}


@pytest.mark.parametrize(
    ("tool", "variant"),
    [*QUICK.items(), *(pytest.param(tool, v, marks=pytest.mark.long) for tool in LONG for v in LONG[tool].split())],
)
def test_a_vendors_file_is_sound(tmp_path: Path, smol: Path, tool: str, variant: str) -> None:
    checkpoint = Path(shutil.copytree(vendor_output(tool, variant, smol), tmp_path / "checkpoint"))
    assert bitmill_json("check", checkpoint)["errors"] == 0
    if tool == "llmcompressor":  # it leaves saving the tokenizer to its caller
        for path in smol.glob("tokenizer*"):
            shutil.copy(path, checkpoint)
    assert bitmill_json("check", checkpoint, "--source", smol)["errors"] == 0


def runtime_for(name: str) -> str:
    job = FAULTS[name].job
    return "mlx" if "mlx" in job else "transformers" if name == "asymmetric label" or name == "3-bit label" else "vllm"


# The two that are left out have tests of their own, below.
MENDED = [name for name, fault in FAULTS.items() if fault.mends and name not in ("record", "no tower")]


@pytest.mark.parametrize(
    "name", [name if runtime_for(name) == "mlx" else pytest.param(name, marks=pytest.mark.long) for name in MENDED]
)
def test_a_runtime_loads_each_repair(tmp_path: Path, name: str) -> None:
    source, _, faulty = FAULTS[name].make(tmp_path)
    mended, runtime = tmp_path / "mended", runtime_for(name)
    bitmill("check", faulty, *FAULTS[name].arguments(source), "--fix", "-o", mended)
    for path in mended.glob("tokenizer*"):  # stand-ins, which no runtime could read
        path.unlink()
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=32).tolist()
    found, expected = RUNTIMES[runtime](mended, tokens), as_decoded(mended, source, tokens)
    # FP4 activations are rounded, and transformers computes in F16.
    allowed = 0.3 if "a4" in FAULTS[name].job else 0.01
    assert np.abs(found - expected).mean() < allowed * expected.std()


def test_a_mended_int4_map_loads_once_converted(tmp_path: Path) -> None:
    """No stock runtime loads the map itself."""
    source, sound, faulty = FAULTS["record"].make(tmp_path)
    bitmill("check", faulty, "--fix", "-o", tmp_path / "mended")
    assert read_json(tmp_path / "mended" / MAP) == read_json(sound / MAP)
    bitmill("convert", tmp_path / "mended", "--format", "mlx", "-o", tmp_path / "mlx")
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=32).tolist()
    found, expected = RUNTIMES["mlx"](tmp_path / "mlx", tokens), as_decoded(sound, source, tokens)
    assert np.abs(found - expected).mean() < 0.01 * expected.std()


def test_transformers_runs_a_restored_tower(tmp_path: Path) -> None:
    source = tiny_model("qwen3_5")[0]
    faulty = quantize(source, tmp_path / "faulty", "--format", "compressed-tensors", "--drop", "vision")
    with edit_json(faulty / "config.json") as config:  # so neither the tensors nor their exclusions are there
        config["vision_config"] = read_json(source / "config.json")["vision_config"]
    bitmill("check", faulty, status=1)
    bitmill("check", faulty, "--source", source, "--fix", "-o", tmp_path / "mended")
    found, expected = image_features(tmp_path / "mended"), image_features(source)
    assert expected.std() > 0 and np.array_equal(found, expected)
