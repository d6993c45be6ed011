"""Times `bitmill check` without --source, and exact `bitmill convert`, against `cp -r` of the checkpoint read.

    python3 bench/check.py            outputs of the 2 GB Trinity slice that ../shared can make
    python3 bench/check.py MODEL      outputs of any local model

The checkpoint and the copy are both in memory. Runs of the two alternate, and the ratio is the median over those pairs.
Exits with 1 if a case misses its target. Needs nothing but Python.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from quantize import ROOT, SHARED, make_slice, processor, timed

TARGET = 1.5
# What to write, and the formats that hold it exactly. `check` reads every byte of a checkpoint in FP8 or in floats, and
# of the others only the scales and floats.
JOBS = {
    "mlx": ["aligned"],
    "gptq": ["awq", "compressed-tensors", "mlx"],
    "awq": ["gptq"],
    "modelopt": [],
    "compressed-tensors --scheme fp8-channel": ["modelopt"],
    "dense": [],
}


def seconds_to_check(checkpoint: Path, options: argparse.Namespace) -> float:
    command = [options.bitmill, "check", checkpoint, "--threads", str(options.threads)]
    before = time.perf_counter()
    subprocess.run(command, capture_output=True, check=True)
    return time.perf_counter() - before


def seconds_to_convert(checkpoint: Path, target: str, options: argparse.Namespace) -> float:
    settings = ["--format", target, "--threads", str(options.threads), "--json"]
    run = timed([str(options.bitmill), "convert", str(checkpoint), *settings, "-o"], options.scratch)
    if not json.loads(run.printed)["exact"]:
        sys.exit(f"the conversion to {target} was not exact")
    return run.seconds


def compare(label: str, checkpoint: Path, ours: Callable[[], float], options: argparse.Namespace) -> bool:
    """Prints a row, and returns whether the target is met."""
    pairs = [(timed(["cp", "-RL", str(checkpoint)], options.scratch).seconds, ours()) for _ in range(options.runs)]
    ratios = [ours / theirs for theirs, ours in pairs]
    times = " | ".join(f"{median(column):.2f}" for column in zip(*pairs, strict=True))
    verdict = "met" if median(ratios) <= TARGET else "MISSED"
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(f"| {label} | {times} | **{median(ratios):.2f}** ({spread}) | {TARGET} {verdict} |", flush=True)
    return median(ratios) <= TARGET


def measure(job: str, source: Path, options: argparse.Namespace) -> bool:
    with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
        checkpoint = Path(folder, "checkpoint")
        quantize = [options.bitmill, "quantize", source, "-o", checkpoint, "--format", *job.split()]
        subprocess.run(quantize, capture_output=True, check=True)
        commands = {"`check`": partial(seconds_to_check, checkpoint, options)} | {
            f"`convert` to `{target}`": partial(seconds_to_convert, checkpoint, target, options) for target in JOBS[job]
        }
        met = [compare(f"`{job}` | {name}", checkpoint, command, options) for name, command in commands.items()]
        return all(met)


def main() -> int:
    cache = Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache", "bitmill/slices")
    memory = Path("/dev/shm" if Path("/dev/shm").is_dir() else tempfile.gettempdir())
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, nargs="?")
    parser.add_argument("--runs", type=int, default=5, help="pairs of runs (%(default)s)")
    parser.add_argument("--threads", type=int, default=2, help="(%(default)s)")
    parser.add_argument("--bitmill", type=Path, default=os.getenv("BITMILL", ROOT / "build/bitmill"))
    parser.add_argument("--scratch", type=Path, default=memory, help="where checkpoints go (%(default)s)")
    options = parser.parse_args()
    if not options.model and not SHARED.is_dir():
        parser.error("the standard model is skipped, because ../shared is absent; name a model's folder")
    source = options.model or make_slice("trinity-large", cache)
    print(f"{processor()}, {options.threads} threads, {options.runs} pairs of runs, {source.name}\n")
    print("| Checkpoint | Job | cp, s | bitmill, s | Time over cp | Target |\n" + "|---" * 6 + "|")
    missed = [job for job in JOBS if not measure(job, source, options)]
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
