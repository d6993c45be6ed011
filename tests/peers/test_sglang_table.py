"""What `--runtime sglang` accepts, SGLang's own loader fills whole; and what it refuses really fails there."""

import json
import subprocess
from functools import cache
from pathlib import Path

import pytest

from peers.sglang_table import ONLY_KERNELS_FAIL, TABLE, source
from support.command import bitmill_json
from support.peaks import made_up_peaks
from support.places import ROOT, python
from support.recipes import WITHOUT_FUSED_NAMES

pytestmark = pytest.mark.long

QUICKLY = ("--rounding", "nearest", "--allow-unsound")


@cache
def sglang() -> subprocess.Popen[str]:
    """It ends with its input, when this process does."""
    command = [str(python("sglang")), "-m", "peers.sglang_fill"]
    return subprocess.Popen(command, cwd=ROOT / "tests", stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def trace_of_fault(checkpoint: Path, ranks: int) -> str:
    """Empty if the checkpoint loads whole."""
    server = sglang()
    assert server.stdin and server.stdout
    print(json.dumps([str(checkpoint), ranks]), file=server.stdin, flush=True)
    answer = json.loads(next(line for line in server.stdout if line.startswith("answer ")).removeprefix("answer "))
    return str(answer["trace"] or answer["fault"])


@pytest.mark.parametrize(("model", "width", "plan"), TABLE)
def test_the_verdict_is_sglangs_own(tmp_path: Path, model: str, width: str, plan: str) -> None:
    folder, words = source(model, width), plan.split()
    options = ["--runtime", "sglang", *words]
    refusal = [cause for cause in bitmill_json("plan", folder, *options).get("unsound", []) if "SGLang" in cause]
    is_static = any(word.rpartition("=")[2] in ("fp8", "nvfp4-a4") for word in words)
    calibration = ("--windows", 1, "--window", 8) if is_static else ()
    bitmill_json("quantize", folder, "-o", tmp_path / "out", *options, *QUICKLY, *calibration)
    fault = trace_of_fault(tmp_path / "out", 2 if "--tp" in words else 1)
    if (model, width, plan) in ONLY_KERNELS_FAIL:
        assert refusal and not fault
    else:
        assert bool(refusal) == bool(fault), refusal or fault


@pytest.mark.parametrize(
    ("name", "runtime"),
    [(name, "sglang") for name in WITHOUT_FUSED_NAMES]
    + [(name, "vllm") for name in WITHOUT_FUSED_NAMES if name != "modelopt-kept"],  # which vLLM misreads too
)
def test_a_recipe_without_fused_names_loads_only_when_mended(tmp_path: Path, name: str, runtime: str) -> None:
    recipe = tmp_path / "recipe.json"
    recipe.write_text(json.dumps(WITHOUT_FUSED_NAMES[name]))
    options = [
        "--recipe",
        recipe,
        "--runtime",
        runtime,
        "--rounding",
        "nearest",
        *made_up_peaks(source("llama", "even")),
    ]
    bitmill_json("quantize", source("llama", "even"), "-o", tmp_path / "out", *options)
    fault = trace_of_fault(tmp_path / "out", 1)
    assert bool(fault) == (runtime != "sglang"), fault
