"""Running the command under test: $BITMILL, or else build/bitmill."""

import json
import os
import re
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

from support.places import ROOT

BITMILL = Path(os.getenv("BITMILL") or ROOT / "build/bitmill").absolute()
TIME_LIMIT = 1800

# By default a sanitizer exits with 1, which would pass for a refusal.
for _variable in ("ASAN_OPTIONS", "LSAN_OPTIONS", "UBSAN_OPTIONS"):
    os.environ[_variable] = "exitcode=99:" + os.getenv(_variable, "")

Result = subprocess.CompletedProcess[str]


def execute(*words: object, status: int | None = 0, **options: Any) -> Result:
    """Runs any program and asserts its exit status, unless `status` is None. `options` go to subprocess.run."""
    command = [str(word) for word in words]
    options.setdefault("timeout", TIME_LIMIT)
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    result = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace", **options)
    assert status in (None, result.returncode), (
        f"{' '.join(command)}\nexited with {result.returncode}, not {status}\n{result.stdout}\n{result.stderr}"
    )
    return result


def bitmill(*arguments: object, status: int | None = 0, **options: Any) -> Result:
    return execute(BITMILL, *arguments, status=status, **options)


def bitmill_json(*arguments: object, **options: Any) -> dict[str, Any]:
    return json.loads(bitmill(*arguments, "--json", **options).stdout)


def quantize(model: Path, output: Path, *arguments: object) -> Path:
    """Returns `output`, having checked that the sizes predicted are the sizes written."""
    result = bitmill_json("quantize", model, "-o", output, *arguments)
    weights = [*output.glob("*.safetensors"), *output.glob("weights.bin")]
    assert result["file_bytes"] == sum(path.stat().st_size for path in weights)
    return output


def refusal(*arguments: object, status: int = 1, **options: Any) -> str:
    """The messages of a run that must fail."""
    return bitmill(*arguments, status=status, **options).stderr


@cache
def tight_cap(mebibytes: int) -> str:
    """A value for --memory that leaves a job as little room under AddressSanitizer, whose own memory counts too."""
    return f"{mebibytes + 16 * (b'__asan_init' in BITMILL.read_bytes())}MiB"


def run_measured(*words: object, status: int | None = 0) -> tuple[Result, int]:
    """Runs a program and gives its peak resident bytes too. A child of Python would be charged Python's own peak."""
    with tempfile.NamedTemporaryFile("r") as report:
        if sys.platform == "darwin":
            result = execute("/usr/bin/time", "-l", "-o", report.name, *words, status=status)
            return result, int(re.findall(r"(\d+) +maximum resident", report.read())[0])
        result = execute("time", "-f", "%M", "-o", report.name, *words, status=status)
        return result, int(report.read().split()[-1]) * 1024


def peak_memory(*words: object) -> int:
    return run_measured(*words)[1]


def tool(name: str) -> Path:
    """The program made from tests/unit/NAME.c, in the same build as the command."""
    return BITMILL.parent / "tests/unit" / name
