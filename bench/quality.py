"""Quantizes a model by each scheme and rounding, scores every result against it, and prints a table of KL.

    python3 bench/quality.py MODEL --calibration FILE --evaluation FILE --work FOLDER [--plot docs/quality.svg]

Outputs and scores are kept in FOLDER, so a run that is stopped goes on. Needs nothing but Python.
"""

import argparse
import json
import math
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
COLOURS = {"nearest": "#8a8f98", "weighted": "#d9822b", "tuned": "#2a7de1"}

Scores = dict[str, dict[str, float]]  # by scheme, then rounding


def bitmill(options: argparse.Namespace, *arguments: object) -> dict[str, Any]:
    command = [options.bitmill, *arguments, "--threads", options.threads, "--json", "--quiet"]
    return json.loads(subprocess.check_output([str(word) for word in command]))


def make(options: argparse.Namespace, scheme: str, rounding: str) -> Path:
    output, statistics = options.work / f"{scheme}-{rounding}", options.work / "statistics.safetensors"
    if (output / "config.json").exists():
        return output
    text = ["--text", options.calibration, "--windows", options.windows]
    if rounding == "weighted" and not statistics.exists():
        bitmill(options, "calibrate", options.model, "-o", statistics, *text)
    data = {"nearest": [], "weighted": ["--stats", statistics], "tuned": [*text, "--effort", options.effort]}[rounding]
    result = bitmill(options, "quantize", options.model, "-o", output, *SCHEMES[scheme].split(), *data)
    print(f"{output.name}: {result['seconds']:.1f} s, {result.get('quality', '')}", file=sys.stderr)
    return output


def score(options: argparse.Namespace) -> Scores:
    saved = options.work / "scores.json"
    scores: Scores = json.loads(saved.read_text()) if saved.exists() else {}
    wanted = [(s, r) for s in options.schemes for r in options.roundings if r not in scores.get(s, {})]
    if wanted:
        outputs = [make(options, scheme, rounding) for scheme, rounding in wanted]
        result = bitmill(options, "eval", *outputs, "--source", options.model, "--text", options.evaluation)
        for (scheme, rounding), model in zip(wanted, result["models"], strict=True):
            scores.setdefault(scheme, {})[rounding] = model["kl"]
        saved.write_text(json.dumps(scores, indent=2))
    return {scheme: scores[scheme] for scheme in SCHEMES if scheme in scores}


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
        parts.append(f'<circle cx="{230 + 100 * place}" cy="16" r="6" fill="{colour}"/>')
        parts.append(f'<text x="{242 + 100 * place}" y="20">{rounding}</text>')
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
    parser.add_argument("--schemes", nargs="+", choices=SCHEMES, default=list(SCHEMES))
    parser.add_argument("--roundings", nargs="+", choices=COLOURS, default=list(COLOURS))
    parser.add_argument("--effort", default="normal", help="of tuned rounding; use a --work folder for each")
    parser.add_argument("--windows", type=int, default=64, help="of calibration text (%(default)s)")
    parser.add_argument("--plot", type=Path, help="an SVG file to write")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    scores = score(options)
    print("| Scheme |", " | ".join(f"`{rounding}`" for rounding in COLOURS), "|\n" + "|---" * 4 + "|")
    for scheme, row in scores.items():
        print(f"| `{scheme}` |", " | ".join(f"{row[name]:#.3g}" if name in row else "-" for name in COLOURS), "|")
    if options.plot:
        options.plot.write_text(plot(scores))


if __name__ == "__main__":
    main()
