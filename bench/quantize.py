"""Times `bitmill quantize` against `cp -r` of its source, and measures its peak memory.

    python3 bench/quantize.py                       the standard cases, on 2 GB slices that ../shared can make
    python3 bench/quantize.py MODEL                 the standard formats on any local model
    python3 bench/quantize.py MODEL --job "--format mlx --bits 3"

The source is in the page cache and the output goes to memory, so no disk is measured. Runs of the two alternate, and
the ratio is the median over those pairs. Exits with 1 if a case misses its target. Needs nothing but Python.
"""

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
from dataclasses import dataclass
from pathlib import Path
from statistics import median

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"

SLICES = {
    "trinity-large": "--layers 0,6,7 --experts 10",  # BF16
    "deepseek-v4-flash": "--layers 0,2,3 --experts 16",  # FP8
    "glm-5.3-flash": "--layers 0,3,4 --experts 10",  # FP8
}


@dataclass(frozen=True)
class Case:
    model: str
    job: str
    target: float | None  # the most time allowed, in units of cp's


STANDARD = [
    Case("trinity-large", "--format mlx", 1.0),
    Case("trinity-large", "--format autoround", 1.0),
    Case("trinity-large", "--format awq", 1.0),
    Case("trinity-large", "--format modelopt --scheme nvfp4", 1.5),
    Case("deepseek-v4-flash", "--format int4-map", 2.0),
    Case("glm-5.3-flash", "--format modelopt --scheme nvfp4", 2.5),
]


@dataclass(frozen=True)
class Run:
    seconds: float
    cpu_seconds: float
    printed: str


def make_slice(name: str, folder: Path) -> Path:
    if not (folder / name).exists():
        print(f"Making {folder / name}", file=sys.stderr)
        tools = subprocess.check_output([ROOT / "scripts/environment", "tools"], text=True).strip()
        partial = folder / f"{name}.partial"
        shutil.rmtree(partial, ignore_errors=True)
        synth = [f"{tools}/bin/python", f"{SHARED}/tools/synth.py", f"{SHARED}/models/{name}.json", str(partial)]
        subprocess.run([*synth, "--vocab", "16384", *SLICES[name].split()], stdout=sys.stderr, check=True)
        partial.rename(folder / name)
    return folder / name


def children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def timed(command: list[str], scratch: Path) -> Run:
    """The command's last argument will be the folder to write."""
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        cpu_before, before = children_cpu_seconds(), time.perf_counter()
        run = subprocess.run([*command, f"{folder}/out"], capture_output=True, text=True)
        if run.returncode:
            sys.exit(f"{shlex.join(command)} failed:\n{run.stderr}")
        return Run(time.perf_counter() - before, children_cpu_seconds() - cpu_before, run.stdout)


def measure(case: Case, source: Path, options: argparse.Namespace) -> bool:
    """Prints a row, and returns whether the target is met."""
    copy = ["cp", "-RL", str(source)]
    settings = [*shlex.split(case.job), "--threads", str(options.threads), "--json", "--quiet"]
    quantize = [str(options.bitmill), "quantize", str(source), *settings, "-o"]
    pairs = [(timed(copy, options.scratch), timed(quantize, options.scratch)) for _ in range(options.runs + 1)]
    pairs = pairs[1:]  # the first only fills the cache
    ratios = [ours.seconds / theirs.seconds for theirs, ours in pairs]
    met = case.target is None or median(ratios) <= case.target
    cells = [
        source.name,
        f"`{case.job}`",
        f"{median(theirs.seconds for theirs, _ in pairs):.2f}",
        f"{median(ours.seconds for _, ours in pairs):.2f}",
        f"{median(ours.cpu_seconds for _, ours in pairs):.2f}",
        f"{max(json.loads(ours.printed)['peak_memory'] for _, ours in pairs) / 2**20:.0f}",
        f"**{median(ratios):.2f}** ({min(ratios):.2f} to {max(ratios):.2f})",
        "" if case.target is None else f"{case.target} {'met' if met else 'MISSED'}",
    ]
    print("|", " | ".join(cells), "|", flush=True)
    return met


def processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines() if sys.platform == "linux" else []
    return next((line.split(": ")[1] for line in lines if line.startswith("model name")), platform.machine())


def main() -> int:
    cache = Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache", "bitmill/slices")
    memory = Path("/dev/shm" if Path("/dev/shm").is_dir() else tempfile.gettempdir())
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, nargs="?")
    parser.add_argument("--job", action="append", help="bitmill's options, in quotes; repeatable")
    parser.add_argument("--runs", type=int, default=5, help="pairs of runs (%(default)s)")
    parser.add_argument("--threads", type=int, default=2, help="(%(default)s)")
    parser.add_argument("--bitmill", type=Path, default=os.getenv("BITMILL", ROOT / "build/bitmill"))
    parser.add_argument("--scratch", type=Path, default=memory, help="where output goes (%(default)s)")
    parser.add_argument("--slices", type=Path, default=cache, help="where slices are kept (%(default)s)")
    options = parser.parse_args()
    if options.job and not options.model:
        parser.error("--job needs a model")
    if not options.model and not SHARED.is_dir():
        parser.error("the standard cases are skipped, because ../shared is absent; name a model's folder")

    if options.model:
        jobs = options.job or dict.fromkeys(case.job for case in STANDARD)
        work = [(Case("", job, None), options.model) for job in jobs]
    else:
        work = [(case, make_slice(case.model, options.slices)) for case in STANDARD]
    print(f"{processor()}, {options.threads} threads, {options.runs} pairs of runs, output in {options.scratch}\n")
    print("| Source | Job | cp, s | bitmill, s | CPU, s | Peak, MiB | Time over cp | Target |\n" + "|---" * 8 + "|")
    missed = [case for case, source in work if not measure(case, source, options)]
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
