"""Times `bitmill quantize` beside the floor, `cp -r` and the peers, and measures peak memory.

    python3 bench/quantize.py --peers               the standard cases, on 2 GB slices that ../shared can make
    python3 bench/quantize.py MODEL                 the standard formats on any local model
    python3 bench/quantize.py MODEL --job "--format mlx --bits 3"
    python3 bench/quantize.py --beside OLD/bitmill  against another build instead

The source is in the page cache and the output goes to memory, so no disk is measured. Runs alternate, and a ratio is
the median over the rounds. The floor reads the source and writes as many bytes as bitmill does, on as many threads,
with no arithmetic. A peer's time leaves out Python's start and its imports; bitmill's is its whole process. Exits with
1 if a case misses a target.
"""

import argparse
import json
import os
import shlex
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

import timing
from timing import Ratio, Run, alternate, print_heading, print_row, timed, verdict

PEER_SPEED_TARGET, PEER_MEMORY_TARGET = 20, 10
FLOOR_READ, FLOOR_PIECE = 256 << 10, 2 << 20


@dataclass(frozen=True)
class Case:
    model: str
    job: str
    target: float | None  # the most time allowed, in units of the floor's
    peers: tuple[str, ...] = ()  # jobs of peer.py that write the same scheme


INT4_PEERS = ("auto-round W4A16", "llm-compressor W4A16")
INTEGER_TARGET, NVFP4_TARGET = 1.6, 2.2
STANDARD = [
    Case("trinity-large", "--format mlx", INTEGER_TARGET, ("mlx-lm",)),
    Case("trinity-large", "--format autoround", INTEGER_TARGET, INT4_PEERS),
    Case("trinity-large", "--format awq", INTEGER_TARGET),
    Case("trinity-large", "--format compressed-tensors", INTEGER_TARGET),
    Case("trinity-large", "--format modelopt --scheme nvfp4", NVFP4_TARGET, ("llm-compressor NVFP4A16",)),
    Case("deepseek-v4-flash", "--format int4-map", INTEGER_TARGET),
    Case("glm-5.3-flash", "--format modelopt --scheme nvfp4", NVFP4_TARGET),
]


def floor_seconds(source: Path, written_bytes: int, options: argparse.Namespace) -> float:
    """Each thread takes every so many pieces of the source, and writes that piece's share of one output file."""
    sizes = {os.open(path, os.O_RDONLY): path.stat().st_size for path in source.glob("*.safetensors")}
    pieces = [(file, first) for file, size in sizes.items() for first in range(0, size, FLOOR_PIECE)]
    share = bytes(written_bytes // len(pieces))

    def move(output: int, thread: int) -> None:
        buffer = bytearray(FLOOR_READ)
        for index in range(thread, len(pieces), options.threads):
            file, first = pieces[index]
            for offset in range(first, first + FLOOR_PIECE, FLOOR_READ):
                os.preadv(file, [buffer], offset)
            os.pwrite(output, share, index * len(share))

    with tempfile.TemporaryFile(dir=options.scratch) as output, ThreadPoolExecutor(options.threads) as pool:
        before = time.perf_counter()
        list(pool.map(partial(move, output.fileno()), range(options.threads)))
        os.fsync(output.fileno())
        seconds = time.perf_counter() - before
    for file in sizes:
        os.close(file)
    return seconds


def quantize(case: Case, source: Path, options: argparse.Namespace) -> Run:
    settings = [*shlex.split(case.job), "--threads", options.threads, "--json", "--quiet"]
    settings += ["--cpu", options.cpu] if options.cpu else []
    return timed([options.bitmill, "quantize", source, *settings, "-o"], options.scratch)


def peak_of(run: Run) -> int:
    return int(json.loads(run.printed)["peak_memory"])


def against_floor(case: Case, source: Path, options: argparse.Namespace) -> bool:
    first = quantize(case, source, options)
    copying, floor, ours = alternate(
        options.runs,
        lambda: timed(["cp", "-RL", source], options.scratch).seconds,
        lambda: floor_seconds(source, first.written_bytes, options),
        lambda: quantize(case, source, options).seconds,
    )
    met = case.target is None or Ratio(ours, floor).typical <= case.target
    figures = f"{median(floor):.2f}", Ratio(ours, floor), f"{Ratio(ours, copying).typical:.2f}"
    outcome = "" if case.target is None else verdict(case.target, met)
    print_row(source.name, f"`{case.job}`", *figures, f"{peak_of(first) / 2**20:.0f}", outcome)
    return met


def against_peer(case: Case, peer: str, source: Path, options: argparse.Namespace) -> bool:
    """A peer's run is long, so each stands between two of bitmill's."""
    command = ["env", f"OMP_NUM_THREADS={options.threads}", timing.python_of("peers"), timing.ROOT / "bench/peer.py"]
    ours, theirs = [quantize(case, source, options)], []
    for _ in range(options.peer_runs):
        theirs.append(timed([*command, peer, options.threads, source], options.scratch))
        ours.append(quantize(case, source, options))
    their_seconds = median(float(run.printed.split()[-1]) for run in theirs)
    their_peak = min(run.peak_bytes for run in theirs)
    speed, memory = their_seconds / median(run.seconds for run in ours), their_peak / max(map(peak_of, ours))
    met = speed >= PEER_SPEED_TARGET and memory >= PEER_MEMORY_TARGET
    figures = f"{their_seconds:.1f}", f"{median(run.seconds for run in theirs):.1f}", f"{their_peak / 2**20:.0f}"
    targets = verdict(f"{PEER_SPEED_TARGET} and {PEER_MEMORY_TARGET}", met)
    print_row(f"`{case.job}`", peer, *figures, f"**{speed:.0f}**", f"**{memory:.0f}**", targets)
    return met


def against_build(case: Case, source: Path, options: argparse.Namespace) -> None:
    other = argparse.Namespace(**vars(options) | {"bitmill": options.beside})
    theirs, ours = alternate(
        options.runs, lambda: quantize(case, source, other).seconds, lambda: quantize(case, source, options).seconds
    )
    print_row(source.name, f"`{case.job}`", f"{median(theirs):.2f}", Ratio(ours, theirs))


def list_work(options: argparse.Namespace) -> list[tuple[Case, Path]]:
    if not options.model:
        return [(case, timing.make_slice(case.model)) for case in STANDARD]
    peers = {case.job: case.peers for case in reversed(STANDARD)}
    jobs = options.job or dict.fromkeys(case.job for case in STANDARD)
    return [(Case("", job, None, peers.get(job, ())), options.model) for job in jobs]


def main() -> int:
    parser = timing.new_parser(__doc__)
    timing.add_run_options(parser)
    parser.add_argument("model", type=timing.whole_path, nargs="?")
    parser.add_argument("--job", action="append", help="bitmill's options, in quotes; repeatable")
    parser.add_argument("--cpu", help="bitmill's kernels, such as avx2 (the best that the CPU has)")
    parser.add_argument("--peers", action="store_true", help="time the peers too, which takes minutes")
    parser.add_argument("--peer-runs", type=int, default=1, help="(%(default)s)")
    parser.add_argument("--beside", type=timing.whole_path, help="another build of the command to compare with")
    options = parser.parse_args()
    if options.job and not options.model:
        parser.error("--job needs a model")
    work = list_work(options)
    print(f"{timing.processor()}, {options.threads} threads, {options.runs} rounds, output in {options.scratch}")
    if options.beside:
        print_heading("Source", "Job", "The other build, s", "This one over that")
        for case, source in work:
            against_build(case, source, options)
        return 0
    print_heading("Source", "Job", "Floor, s", "bitmill over the floor", "Over cp", "Peak, MiB", "Target")
    met = [against_floor(case, source, options) for case, source in work]
    if options.peers:
        print_heading(
            "Job", "Peer", "Its time, s", "With imports", "Its peak, MiB", "Speed-up", "Less memory", "Targets"
        )
        met += [against_peer(case, peer, source, options) for case, source in work for peer in case.peers]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
