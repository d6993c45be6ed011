"""Times `bitmill check`, without --source, against `cp -r` of the checkpoint that it reads.

    python3 bench/check.py            outputs of the 2 GB Trinity slice that ../shared can make
    python3 bench/check.py MODEL      outputs of any local model

The checkpoint and the copy are both in memory. Runs of the two alternate, and the ratio is the median over those pairs.
Exits with 1 if a case misses its target. Needs nothing but Python.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from quantize import ROOT, SHARED, make_slice, processor, timed

TARGET = 1.5
# Every byte is read of a checkpoint in FP8 or in floats, and of the others only the scales and floats.
JOBS = ("mlx", "gptq", "modelopt", "compressed-tensors --scheme fp8-channel", "dense")


def seconds_to_check(bitmill: Path, checkpoint: Path, threads: int) -> float:
    before = time.perf_counter()
    subprocess.run([bitmill, "check", checkpoint, "--threads", str(threads)], capture_output=True, check=True)
    return time.perf_counter() - before


def measure(job: str, source: Path, options: argparse.Namespace) -> bool:
    """Prints a row, and returns whether the target is met."""
    with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
        checkpoint = Path(folder, "checkpoint")
        quantize = [options.bitmill, "quantize", source, "-o", checkpoint, "--format", *job.split()]
        subprocess.run(quantize, capture_output=True, check=True)
        pairs = [
            (
                timed(["cp", "-RL", str(checkpoint)], options.scratch).seconds,
                seconds_to_check(options.bitmill, checkpoint, options.threads),
            )
            for _ in range(options.runs)
        ]
    ratios = [ours / theirs for theirs, ours in pairs]
    times = " | ".join(f"{median(column):.2f}" for column in zip(*pairs, strict=True))
    verdict = "met" if median(ratios) <= TARGET else "MISSED"
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(f"| `{job}` | {times} | **{median(ratios):.2f}** ({spread}) | {TARGET} {verdict} |", flush=True)
    return median(ratios) <= TARGET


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
    print("| Format | cp, s | check, s | Time over cp | Target |\n" + "|---" * 5 + "|")
    missed = [job for job in JOBS if not measure(job, source, options)]
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
