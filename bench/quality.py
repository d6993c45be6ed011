"""Quantizes a model by each row's options and each rounding, scores every result against it, and prints a table of KL.

    python3 bench/quality.py MODEL --calibration FILE --evaluation FILE --work FOLDER [--rows int4 int3] [--plot FILE]

Each cell is made, scored and saved in FOLDER before the next, so a run that is stopped goes on, within a cell too. The
table shows all that any run there has scored. A row of your own is NAME=OPTIONS. Needs nothing but Python.
"""

import argparse
import json
import math
import resource
import subprocess
import sys
from pathlib import Path
from typing import Any

import timing

SCHEMES = {
    "int4": "--format autoround --scheme int4-g64",
    "int3": "--format autoround --scheme int3-g64",
    "int2": "--format autoround --scheme int2-g64",
    "nvfp4": "--format modelopt --scheme nvfp4",
    "affine4": "--format mlx --scheme affine4-g64",
    "affine3": "--format mlx --scheme affine3-g64",
}
ROWS = SCHEMES | {
    "69MB": "--format mlx --target-size 69154880",  # SmolLM2-135M at the size of OptiQ's file
    "671MB": "--format mlx --target-size 671185401",  # granite-3.1-1b-a400m likewise
    "capped": "--format compressed-tensors --scheme int4-g64 --memory 1GiB",
}
COLOURS = {"nearest": "#8a8f98", "weighted": "#d9822b", "fast": "#7fb2ee", "normal": "#2a7de1", "high": "#2e9e6b"}

Scores = dict[str, dict[str, float]]  # by row, then rounding or effort


def bitmill(options: argparse.Namespace, *arguments: object) -> dict[str, Any]:
    command = [options.bitmill, *arguments, "--threads", options.threads, "--json", "--quiet"]
    return json.loads(subprocess.check_output([str(word) for word in command]))


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def make(options: argparse.Namespace, row: str, how: str, rounding: str) -> Path:
    """Whether a runtime loads the output is no matter here."""
    output, statistics = options.work / f"{row}-{rounding}", options.work / "statistics.safetensors"
    if (output / "README.md").exists() and not (output / "bitmill.unfinished").exists():
        return output
    text = ["--text", options.calibration, "--windows", options.windows]
    if rounding == "weighted" and not statistics.exists():
        bitmill(options, "calibrate", options.model, "-o", statistics, *text)
    plain = ["--rounding", rounding, *(text if "--target" in how else [])]
    data = {"nearest": plain, "weighted": [*plain, "--stats", statistics]}.get(rounding, [*text, "--effort", rounding])
    before = cpu_seconds()
    result = bitmill(options, "quantize", options.model, "-o", output, *how.split(), *data, "--allow-unsound")
    time = f"{cpu_seconds() - before:.0f} CPU s{' after resuming' if result['resumed'] else ''}"
    print(f"{output.name}: {result['file_bytes']} bytes, {time}, {result.get('quality', '')}", file=sys.stderr)
    return output


def score(options: argparse.Namespace) -> Scores:
    path = options.work / "scores.json"
    setting = [str(word) for word in (options.model, options.calibration, options.evaluation, options.windows)]
    saved: dict[str, Any] = json.loads(path.read_text()) if path.exists() else {"setting": setting, "scores": {}}
    if saved.get("setting") != setting:
        sys.exit(f"{options.work} has scores of another model or text; give another --work folder")
    scores: Scores = saved["scores"]
    for row, how in options.rows:
        for rounding in (name for name in options.roundings if name not in scores.get(row, {})):
            path.with_suffix(".new").write_text(json.dumps(saved, indent=2))
            path.with_suffix(".new").replace(path)  # so that an unscored output is known by its setting too
            output = make(options, row, how, rounding)
            result = bitmill(options, "eval", output, "--source", options.model, "--text", options.evaluation)
            scores.setdefault(row, {})[rounding] = result["kl"]
    path.write_text(json.dumps(saved, indent=2))
    return scores


def named_row(text: str) -> tuple[str, str]:
    name, _, how = text.partition("=")
    if not name.isalnum() or not (how or name in ROWS):
        raise argparse.ArgumentTypeError(f"expected NAME=OPTIONS, or one of {', '.join(ROWS)}")
    return name, how or ROWS[name]


def plot(scores: Scores) -> str:
    """A row of dots for each scheme, on a logarithmic axis. Its greys read on light and on dark."""
    values = [kl for row in scores.values() for kl in row.values()]
    low, high = math.log(min(values) / 1.4), math.log(max(values) * 1.4)
    bottom = 44 + 32 * len(scores)

    def across(kl: float) -> str:
        return f"{80 + 540 * (math.log(kl) - low) / (high - low):.1f}"

    parts = [f'<text x="350" y="{bottom + 38}" text-anchor="middle">KL from the source, in nats a token</text>']
    for tick in (step * 10.0**power for power in range(-4, 2) for step in (1, 2, 5)):
        if low < math.log(tick) < high:
            parts.append(f'<path d="M{across(tick)} 36V{bottom}" stroke="#888" stroke-opacity=".25"/>')
            parts.append(f'<text x="{across(tick)}" y="{bottom + 16}" text-anchor="middle">{tick:g}</text>')
    for place, (rounding, colour) in enumerate(COLOURS.items()):
        parts.append(f'<circle cx="{130 + 100 * place}" cy="16" r="6" fill="{colour}"/>')
        parts.append(f'<text x="{142 + 100 * place}" y="20">{rounding}</text>')
    for place, (scheme, row) in enumerate(scores.items()):
        y = 56 + 32 * place
        parts.append(f'<text x="70" y="{y + 4}" text-anchor="end">{scheme}</text>')
        parts.append(f'<path d="M{across(min(row.values()))} {y}H{across(max(row.values()))}" stroke="#888"/>')
        parts += [f'<circle cx="{across(kl)}" cy="{y}" r="6" fill="{COLOURS[name]}"/>' for name, kl in row.items()]
    frame = f'xmlns="http://www.w3.org/2000/svg" width="640" height="{bottom + 48}"'
    return "\n".join([f'<svg {frame} font-family="sans-serif" font-size="13" fill="#7d8590">', *parts, "</svg>\n"])


def main() -> None:
    parser = timing.new_parser(__doc__)
    parser.add_argument("model", type=Path)
    for name in ("calibration", "evaluation", "work"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--rows", nargs="+", type=named_row, default=list(SCHEMES.items()), help=", ".join(ROWS))
    parser.add_argument("--roundings", nargs="+", choices=COLOURS, default=list(COLOURS), help="efforts are tuned's")
    parser.add_argument("--windows", type=int, default=64, help="of calibration text (%(default)s)")
    parser.add_argument("--plot", type=Path, help="an SVG file to write")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    scores = score(options)
    print("| Row |", " | ".join(f"`{rounding}`" for rounding in COLOURS), "|\n" + "|---" * (1 + len(COLOURS)) + "|")
    for scheme, row in scores.items():
        print(f"| `{scheme}` |", " | ".join(f"{row[name]:#.3g}" if name in row else "-" for name in COLOURS), "|")
    if options.plot:
        options.plot.write_text(plot(scores))


if __name__ == "__main__":
    main()
