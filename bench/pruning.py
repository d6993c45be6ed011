"""Scores ways of choosing the experts to keep, and pruning against fewer bits at the same size.

    "$(scripts/environment tools)/bin/python" bench/pruning.py MODEL --calibration FILE --evaluation FILE \\
        --work FOLDER --keep 24 --sizes 420MB,500MB

It gathers statistics once, writes every candidate into the folder, and scores them all in one `eval`. What the folder
has already is not made again. The model must not route in groups. Exits with 1 unless saliency is the best choice.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

import timing


def bitmill(options: argparse.Namespace, *words: object) -> Any:
    command = [str(word) for word in (options.bitmill, *words, "--threads", options.threads, "--json")]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def tokens_by_layer(statistics: Path) -> dict[str, Any]:
    data = statistics.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    return {
        name.split(".")[1]: np.frombuffer(data[start:][slice(*entry["data_offsets"])], np.int64)
        for name, entry in json.loads(data[8:start]).items()
        if name.endswith(".experts.tokens")
    }


def write(options: argparse.Namespace, name: str, *how: object) -> Path:
    folder: Path = options.work / name.replace(" ", "-").replace(",", "")
    if not (folder / "config.json").exists():
        bitmill(options, "quantize", options.model, "-o", folder, *how)
    return folder


def write_choices(options: argparse.Namespace, statistics: Path) -> dict[str, Path]:
    """In floats. The other choices are edits of the saved plan."""
    path = options.work / "plan.json"
    how = ("--format", "dense", "--keep-experts", options.keep, "--stats", statistics)
    bitmill(options, "plan", options.model, *how, "-o", path, "--force")
    plan, random = json.loads(path.read_text()), np.random.default_rng(0)
    folders = {"by saliency": write(options, "by saliency", "--recipe", path)}
    tokens = tokens_by_layer(statistics)
    orders = {
        "the most used": {layer: np.argsort(-counts, kind="stable") for layer, counts in tokens.items()},
        "at random": {layer: random.permutation(len(counts)) for layer, counts in tokens.items()},
    }
    for name, order in orders.items():
        kept = {layer: ",".join(map(str, experts[: options.keep])) for layer, experts in order.items()}
        path.write_text(json.dumps(plan | {"kept_experts": kept}))
        folders[name] = write(options, name, "--recipe", path)
    return folders


def write_sizes(options: argparse.Namespace, statistics: Path) -> dict[str, Path]:
    counts = {"all experts": (), f"{options.keep} experts": ("--keep-experts", options.keep)}
    how = ("--format", "mlx", "--stats", statistics, "--target-size")
    return {
        f"{size}, {label}": write(options, f"{size}, {label}", *how, size, *keep)
        for size in options.sizes.split(",")
        for label, keep in counts.items()
        if size
    }


def main() -> int:
    parser = timing.new_parser(__doc__)
    parser.add_argument("model")
    for name in ("calibration", "evaluation", "work"):
        parser.add_argument(f"--{name}", type=timing.whole_path, required=True)
    parser.add_argument("--keep", type=int, required=True, help="experts in each layer")
    parser.add_argument("--sizes", default="", help="of the mlx files to compare, with commas between")
    parser.add_argument("--calibration-windows", type=int, default=16, help="(%(default)s)")
    parser.add_argument("--windows", type=int, default=4, help="to score (%(default)s)")
    options = parser.parse_args()

    statistics = options.work / "statistics.safetensors"
    if not statistics.exists():
        text = ("--text", options.calibration, "--windows", options.calibration_windows)
        bitmill(options, "calibrate", options.model, "-o", statistics, *text)
    choices = write_choices(options, statistics)
    folders = choices | write_sizes(options, statistics)
    text = ("--text", options.evaluation, "--windows", options.windows)
    scores = bitmill(options, "eval", *folders.values(), "--source", options.model, *text)["models"]
    print("| Checkpoint | Bytes | KL | Its error |\n|---|--:|--:|--:|")
    for name, score in zip(folders, scores, strict=True):
        print(f"| {name} | {score['file_bytes']:,} | {score['kl']:.3f} | {score['kl_standard_error']:.3f} |")
    return int(any(score["kl"] <= scores[0]["kl"] for score in scores[1 : len(choices)]))


if __name__ == "__main__":
    sys.exit(main())
