"""Writes one plan for vLLM, and sets bitmill's verdict on it beside what vLLM's loader does."""

import json
import subprocess
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from support.command import bitmill
from support.peaks import made_up_peaks
from support.places import ROOT, python


@dataclass(frozen=True)
class Trial:
    refusal: str  # why bitmill writes it only with --allow-unsound; empty if it is accepted
    fault: str  # why it did not load whole; empty if it did
    trace: str
    kernels: list[str]


@cache
def _server() -> subprocess.Popen[str]:
    """It ends with its input, when this process does."""
    command = [str(python("vllm-cuda")), "-m", "peers.vllm_fill"]
    return subprocess.Popen(command, cwd=ROOT / "tests", stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def fill_in_vllm(checkpoint: Path, ranks: int = 1) -> dict[str, Any]:
    """See vllm_fill.py."""
    server = _server()
    assert server.stdin and server.stdout
    print(json.dumps([str(checkpoint.absolute()), ranks]), file=server.stdin, flush=True)
    return json.loads(next(line for line in server.stdout if line.startswith("answer ")).removeprefix("answer "))


def attempt(source: Path, plan: str, output: Path) -> Trial | str:
    """Gives bitmill's message where the format cannot hold the plan, so that there is nothing to load."""
    words = plan.split()
    options = ["--runtime", "vllm", "--allow-unsound", "--json", *words, *made_up_peaks(source)]
    result = bitmill("quantize", source, "-o", output, *options, status=None)
    if result.returncode:
        assert result.returncode in (1, 2), result.stderr
        return result.stderr
    ranks = int(words[words.index("--tp") + 1]) if "--tp" in words else 1
    # Leaving most weights in floats is refused too, but that is no claim about vLLM.
    refusals = [one for one in json.loads(result.stdout).get("unsound", []) if "would stay in floats" not in one]
    return Trial("\n".join(refusals), **fill_in_vllm(output, ranks))
