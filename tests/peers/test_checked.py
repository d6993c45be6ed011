"""`check` passes the vendors' own files, and real runtimes load what it has mended."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from peers.runtimes import RUNTIMES, as_decoded
from peers.vendors import vendor_output
from support.command import bitmill, bitmill_json
from support.faults import FAULTS
from support.models import VOCABULARY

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


# No stock runtime loads the int4 map, and the test model's tower is not a whole one.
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
