"""Times `bitmill check` without --source, and exact `bitmill convert`, against `cp -r` of the checkpoint read.

    python3 bench/check.py            outputs of the 2 GB Trinity slice that ../shared can make
    python3 bench/check.py MODEL      outputs of any local model

The checkpoint and the copy are both in memory. Runs of the two alternate, and the ratio is the median over those pairs.
Exits with 1 if a case misses its target. Needs nothing but Python.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import timing
from timing import Ratio, alternate, print_heading, print_row, timed, verdict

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
    run = timed([options.bitmill, "convert", checkpoint, *settings, "-o"], options.scratch)
    if not json.loads(run.printed)["exact"]:
        sys.exit(f"the conversion to {target} was not exact")
    return run.seconds


def compare(label: str, checkpoint: Path, ours: Callable[[], float], options: argparse.Namespace) -> bool:
    """Prints a row, and returns whether the target is met."""
    copying, own = alternate(options.runs, lambda: timed(["cp", "-RL", checkpoint], options.scratch).seconds, ours)
    ratio = Ratio(own, copying)
    print_row(label, f"{median(copying):.2f}", f"{median(own):.2f}", ratio, verdict(TARGET, ratio.typical <= TARGET))
    return ratio.typical <= TARGET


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
    parser = timing.new_parser(__doc__)
    timing.add_run_options(parser)
    parser.add_argument("model", type=timing.whole_path, nargs="?")
    options = parser.parse_args()
    source = options.model or timing.make_slice("trinity-large")
    print(f"{timing.processor()}, {options.threads} threads, {options.runs} pairs of runs, {source.name}")
    print_heading("Checkpoint", "Job", "cp, s", "bitmill, s", "Time over cp", "Target")
    missed = [job for job in JOBS if not measure(job, source, options)]
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
