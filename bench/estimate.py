"""Holds the time that a tuned job announces first against the time that it takes.

    python3 bench/estimate.py MODEL... [--cpu-time --threads 1] [-- OPTIONS OF QUANTIZE]

Exits with 1 if one is off by more than 30%.
"""

import json
import re
import sys
import tempfile
from pathlib import Path

import timing

TOLERANCE = 0.3
UNITS = {"s": 1, "min": 60, "h": 3600}


def announced_seconds(notes: list[str]) -> float:
    said = re.findall(r"about ((?:[\d.]+ (?:s|min|h)\b ?)+)", "\n".join(notes))[0].split()
    return sum(float(amount) * UNITS[unit] for amount, unit in zip(said[::2], said[1::2], strict=True))


def main() -> None:
    parser = timing.new_parser(__doc__)
    parser.add_argument("models", type=timing.whole_path, nargs="+")
    parser.add_argument("--cpu-time", action="store_true", help="count CPU seconds a thread, on a busy machine")
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    options = parser.parse_args(sys.argv[1:split])
    how = ["--format", "mlx", "--rounding", "tuned", "--threads", options.threads, *sys.argv[split + 1 :], "--json"]

    timing.print_heading("Model", "Announced, s", "Real, s", "Ratio")
    ratios = []
    for model in options.models:
        run = timing.timed([options.bitmill, "quantize", model, *how, "-o"], Path(tempfile.gettempdir()))
        announced = announced_seconds(json.loads(run.printed)["notes"])
        real = run.cpu_seconds / options.threads if options.cpu_time else run.seconds
        ratios.append(announced / real)
        timing.print_row(model.name, f"{announced:.0f}", f"{real:.0f}", f"{announced / real:.2f}")
    sys.exit(any(abs(ratio - 1) > TOLERANCE for ratio in ratios))


if __name__ == "__main__":
    main()
