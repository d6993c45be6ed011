"""Holds bitmill's GGUF files against llama-quantize's, in damage or in time.

    PYTHON=$(scripts/environment peers)/bin/python
    $PYTHON bench/llama_quantize.py quality MODEL Q4_K_M Q2_K --calibration FILE --evaluation FILE --work FOLDER
    $PYTHON bench/llama_quantize.py speed MODEL

llama-quantize is the packaged one, with its encoders compiled for this CPU and allowed to reorder sums, which makes
it faster. Both tools get the same imatrix, and tuned rounding the same text. Files are kept in FOLDER,
so a run that is stopped goes on. `speed` exits with 1 if it misses a target.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import timing
from timing import Ratio, Run, alternate, print_heading, print_row, timed, verdict

sys.path.append(str(timing.ROOT / "tests"))
from support.converter import source_tree
from support.llama import llama_cpp

CPU_SHARE_TARGET, MEMORY = 0.2, "256MiB"
REORDERED_SUMS = ("-fno-math-errno", "-fassociative-math", "-fno-signed-zeros", "-fno-trapping-math")

# Each way that bitmill rounds, and which of llama-quantize's files it is held against.
RIVALS = {"none": "none", "weighted": "imatrix", "tuned": "imatrix", "fitted": "imatrix"}


def run(*command: object) -> str:
    return subprocess.check_output([str(word) for word in command], text=True)


def converter(model: Path) -> list[object]:
    """A command that lacks its output."""
    return [sys.executable, source_tree() / "convert_hf_to_gguf.py", model, "--outtype", "bf16", "--outfile"]


def llama_quantize(folder: Path) -> list[object]:
    """A command that lacks its arguments. The encoders are built in `folder`."""
    ggml, encoders = source_tree() / "ggml", folder / "encoders.so"
    if not encoders.exists():
        flags = ["-O3", "-march=native", "-DNDEBUG", "-fPIC", "-shared", *REORDERED_SUMS]
        run("cc", *flags, f"-I{ggml}/include", f"-I{ggml}/src", ggml / "src/ggml-quants.c", "-o", encoders, "-lm")
    return ["env", f"LD_PRELOAD={encoders}", llama_cpp() / "bin/llama-quantize"]


class Files:
    """Makes each file of the work folder when it is first asked for."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.text = ["--text", options.calibration, "--windows", options.windows]

    def bitmill(self, *arguments: object) -> dict[str, Any]:
        return json.loads(run(self.options.bitmill, *arguments, "--threads", self.options.threads, "--json", "--quiet"))

    def imatrix(self) -> Path:
        path = self.options.work / "imatrix.gguf"
        if not path.exists():
            self.bitmill("calibrate", self.options.model, "-o", path, *self.text)
        return path

    def floats(self) -> Path:
        path = self.options.work / "BF16.gguf"
        if not path.exists():
            run(*converter(self.options.model), path.with_suffix(".partial"))
            path.with_suffix(".partial").rename(path)
        return path

    def theirs(self, preset: str, data: str) -> Path:
        path = self.options.work / f"theirs-{preset}-{data}.gguf"
        if not path.exists():
            imatrix = ["--imatrix", self.imatrix()] if data == "imatrix" else []
            arguments = [*imatrix, self.floats(), path.with_suffix(".partial"), preset, self.options.threads]
            run(*llama_quantize(self.options.work), *arguments)
            path.with_suffix(".partial").rename(path)
        return path

    def ours(self, preset: str, way: str) -> Path:
        path = self.options.work / f"ours-{preset}-{way}.gguf"
        if not path.exists():
            size = ["--target-size", self.theirs(preset, RIVALS[way]).stat().st_size]
            types = size if way == "fitted" else ["--scheme", preset]
            data = [] if way == "none" else ["--stats", self.imatrix()] if way == "weighted" else self.text
            self.bitmill("quantize", self.options.model, "-o", path, *types, *data)
        return path


def quality(options: argparse.Namespace) -> bool:
    options.work.mkdir(parents=True, exist_ok=True)
    files = Files(options)
    cases = [(preset, way) for preset in options.presets for way in options.ways]
    pairs = [(files.ours(preset, way), files.theirs(preset, RIVALS[way])) for preset, way in cases]
    scored = list(dict.fromkeys(path for pair in pairs for path in pair))
    text = ["--text", options.evaluation, "--windows", options.scored_windows]
    models = files.bitmill("eval", *scored, "--source", options.model, *text)["models"]
    kl = {path: model["kl"] for path, model in zip(scored, models, strict=True)}
    print_heading("Preset", "bitmill's way", "Its bytes", "llama-quantize's", "Its KL", "llama-quantize's", "Ratio")
    for (preset, way), (ours, theirs) in zip(cases, pairs, strict=True):
        sizes = (f"{path.stat().st_size:,}" for path in (ours, theirs))
        print_row(preset, way, *sizes, f"{kl[ours]:#.3g}", f"{kl[theirs]:#.3g}", f"**{kl[ours] / kl[theirs]:.2f}**")
    return True


def quantize(options: argparse.Namespace, preset: str) -> Run:
    settings = ["--format", "gguf", "--scheme", preset, "--memory", MEMORY, "--threads", options.threads, "--json"]
    return timed([options.bitmill, "quantize", options.model, *settings, "-o"], options.scratch)


def their_cpu_seconds(options: argparse.Namespace) -> tuple[float, float]:
    """Of the converter, and of llama-quantize."""
    with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
        floats, command = Path(folder, "BF16.gguf"), llama_quantize(Path(folder))
        start = timing.cpu_seconds()
        run(*converter(options.model), floats)
        between = timing.cpu_seconds()
        run(*command, floats, os.devnull, "Q4_K_M", options.threads)
        return between - start, timing.cpu_seconds() - between


def speed(options: argparse.Namespace) -> bool:
    """The peer's run is long, so it stands between two of bitmill's."""
    first, theirs, second = quantize(options, "Q4_K_M"), their_cpu_seconds(options), quantize(options, "Q4_K_M")
    ours = (first.cpu_seconds + second.cpu_seconds) / 2
    share, peak = ours / sum(theirs), json.loads(second.printed)["peak_memory"]
    met = [share <= CPU_SHARE_TARGET]
    print(f"{timing.processor()}, {options.threads} threads, output in {options.scratch}")
    print_heading("Preset", "Converter, CPU s", "llama-quantize", "bitmill", "Its share", "Its peak, MiB", "Target")
    seconds = (f"{figure:.1f}" for figure in (*theirs, ours))
    print_row("Q4_K_M", *seconds, f"**{share:.2f}**", f"{peak / 2**20:.0f}", verdict(CPU_SHARE_TARGET, met[0]))
    print_heading("Preset", "bitmill over cp", "Target")
    copy = partial(timed, ["cp", "-RL", options.model], options.scratch)
    for preset in ("Q8_0", "Q4_0"):
        write = partial(quantize, options, preset)
        ratio = Ratio(*alternate(options.runs, *(lambda job=job: job().seconds for job in (write, copy))))
        met.append(ratio.typical < 1)
        print_row(preset, ratio, verdict(1, met[-1]))
    return all(met)


def main() -> int:
    parser = timing.new_parser(__doc__)
    measures = parser.add_subparsers(required=True)
    of_quality, of_speed = measures.add_parser("quality"), measures.add_parser("speed")
    for subparser, measure in ((of_quality, quality), (of_speed, speed)):
        subparser.add_argument("model", type=timing.whole_path)
        subparser.set_defaults(measure=measure)
    timing.add_run_options(of_speed)
    of_quality.add_argument("presets", nargs="+")
    for name in ("calibration", "evaluation", "work"):
        of_quality.add_argument(f"--{name}", type=timing.whole_path, required=True)
    of_quality.add_argument("--ways", nargs="+", choices=RIVALS, default=list(RIVALS), help="fitted: tuned, to a size")
    of_quality.add_argument("--windows", type=int, default=64, help="of calibration text (%(default)s)")
    of_quality.add_argument("--scored-windows", type=int, default=16, help="(%(default)s)")
    options = parser.parse_args()
    return 0 if options.measure(options) else 1


if __name__ == "__main__":
    sys.exit(main())
