"""Times `bitmill ladder` against a separate `quantize` for each size, and compares their weights.

    python3 bench/ladder.py MODEL --text FILE

Each side calibrates, tunes and scores. Exits with 1 if the ladder takes over 70% of the CPU time, or if a size differs
from its separate run by a byte.
"""

import filecmp
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import timing

TARGET = 0.7


def timed(*words: object) -> tuple[float, Any]:
    before = timing.cpu_seconds()
    printed = subprocess.check_output([*map(str, words), "--json", "--quiet"], text=True)
    return timing.cpu_seconds() - before, json.loads(printed)


def same_weights(first: Path, second: Path) -> bool:
    files = [path for path in first.iterdir() if path.suffix in (".safetensors", ".gguf")]
    return bool(files) and all(filecmp.cmp(path, second / path.name, shallow=False) for path in files)


def main() -> int:
    parser = timing.new_parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("--text", required=True)
    parser.add_argument("--format", default="mlx", help="(%(default)s)")
    parser.add_argument("--sizes", default="3,4,6,8", help="widths in bits (%(default)s)")
    parser.add_argument("--windows", type=int, default=64, help="(%(default)s)")
    parser.add_argument("-o", "--output", type=Path, help="a new folder in which to keep the ladder")
    options = parser.parse_args()
    how = [options.model, "--format", options.format, "--text", options.text, "--windows", options.windows]
    how += ["--threads", options.threads]
    apart, same = 0.0, True
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.output or Path(scratch, "ladder")
        together, result = timed(options.bitmill, "ladder", *how, "--sizes", options.sizes, "-o", folder)
        timing.print_heading("Size", "CPU seconds alone", "KL in the ladder", "KL alone", "Weights")
        for rung in result["models"]:
            output = Path(scratch, rung["name"])
            seconds, alone = timed(options.bitmill, "quantize", *how, "--bits", rung["size"], "-o", output)
            equal = same_weights(output, Path(rung["output"]))
            apart, same = apart + seconds, same and equal
            scores = f"{rung['kl']:#.3g}", f"{alone['quality']['kl']:#.3g}"
            timing.print_row(rung["name"], f"{seconds:.0f}", *scores, "the same" if equal else "DIFFERENT")
    met = together <= TARGET * apart
    print(f"\nThe ladder: {together:.0f} CPU seconds against {apart:.0f}, or {together / apart:.1%}", end=" ")
    print(f"({timing.verdict(f'{TARGET:.0%}', met)}), on {timing.processor()}")
    return 0 if met and same else 1


if __name__ == "__main__":
    sys.exit(main())
