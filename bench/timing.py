"""What the benchmarks share: their options, their stand-in models, and timing a command."""

import argparse
import json
import os
import platform
import resource
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"
CACHE = Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache", "bitmill")
MEMORY = Path("/dev/shm" if Path("/dev/shm").is_dir() else tempfile.gettempdir())

# mlx-lm converts no model without one.
LEAST_TOKENIZER = {"added_tokens": [], "model": {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}}
SLICES = {
    "trinity-large": "--layers 0,6,7 --experts 10",  # BF16
    "deepseek-v4-flash": "--layers 0,2,3 --experts 16",  # FP8
    "glm-5.3-flash": "--layers 0,3,4 --experts 10",  # FP8
}


@dataclass(frozen=True)
class Run:
    seconds: float
    cpu_seconds: float
    peak_bytes: int  # at least the few megabytes of this script, which the command was forked from
    written_bytes: int
    printed: str


def whole_path(path: str) -> Path:
    """Timed commands run in another folder."""
    return Path(path).absolute()


def new_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, default=2, help="(%(default)s)")
    parser.add_argument("--bitmill", type=whole_path, default=os.getenv("BITMILL", f"{ROOT}/build/bitmill"))
    return parser


def add_run_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--runs", type=int, default=5, help="rounds of alternating runs (%(default)s)")
    parser.add_argument("--scratch", type=whole_path, default=MEMORY, help="where output goes (%(default)s)")


def add_clock_option(parser: argparse.ArgumentParser) -> None:
    choice: dict[str, Any] = {"dest": "clock", "const": cpu_seconds, "default": time.perf_counter}
    parser.add_argument("--cpu-time", action="store_const", help="count CPU seconds, on a busy machine", **choice)


def cpu_seconds() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines() if sys.platform == "linux" else []
    return next((line.split(": ")[1] for line in lines if line.startswith("model name")), platform.machine())


def python_of(environment: str) -> str:
    return subprocess.check_output([ROOT / "scripts/environment", environment], text=True).strip() + "/bin/python"


def make_slice(name: str) -> Path:
    folder, partial = CACHE / "slices" / name, CACHE / "slices" / f"{name}.partial"
    if not folder.exists():
        if not SHARED.is_dir():
            sys.exit("the standard cases are skipped, because ../shared is absent; name a model's folder")
        print(f"Making {folder}", file=sys.stderr)
        shutil.rmtree(partial, ignore_errors=True)
        synth = [python_of("tools"), f"{SHARED}/tools/synth.py", f"{SHARED}/models/{name}.json", str(partial)]
        subprocess.run([*synth, "--vocab", "16384", *SLICES[name].split()], stdout=sys.stderr, check=True)
        (partial / "tokenizer.json").write_text(json.dumps(LEAST_TOKENIZER))
        partial.rename(folder)
    return folder


def timed(command: Sequence[object], scratch: Path) -> Run:
    """The command's last argument will be the folder to write. It runs in `scratch`, for tools that leave logs."""
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        output, printed, complaints = (Path(folder, name) for name in ("out", "stdout", "stderr"))
        words = [str(word) for word in (*command, output)]
        with printed.open("w") as stdout, complaints.open("w") as stderr:
            before = time.perf_counter()
            child = subprocess.Popen(words, stdout=stdout, stderr=stderr, cwd=folder)
            _, child.returncode, usage = os.wait4(child.pid, 0)
            seconds = time.perf_counter() - before
        if child.returncode:
            sys.exit(f"{shlex.join(words)} failed:\n{complaints.read_text()}")
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        written = sum(path.stat().st_size for path in output.rglob("*") if path.is_file())
        return Run(seconds, usage.ru_utime + usage.ru_stime, peak, written, printed.read_text())


def alternate(rounds: int, *contenders: Callable[[], float]) -> list[list[float]]:
    """Each one's seconds in each round. One more round goes first, to fill the caches."""
    table = [[contender() for contender in contenders] for _ in range(rounds + 1)]
    return [list(column) for column in zip(*table[1:], strict=True)]


@dataclass(frozen=True)
class Ratio:
    """Of times that were taken side by side."""

    above: Sequence[float]
    below: Sequence[float]

    @property
    def each(self) -> list[float]:
        return [above / below for above, below in zip(self.above, self.below, strict=True)]

    @property
    def typical(self) -> float:
        return median(self.each)

    def __str__(self) -> str:
        return f"**{self.typical:.2f}** ({min(self.each):.2f} to {max(self.each):.2f})"


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_heading(*cells: str) -> None:
    print()
    print_row(*cells)
    print("|---" * len(cells) + "|")


def verdict(target: object, met: bool) -> str:
    return f"{target} {'met' if met else 'MISSED'}"
