"""Times a model's writing of its own calibration text, against another build of bitmill, in tokens a CPU second.

    python3 bench/writing.py MODEL --baseline OLDER_BITMILL

Each runs `calibrate`, and is stopped when its statistics file appears, so loading the model counts and the pass over
the text does not. Exits with 1 if bitmill is not three times faster.
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import timing

WINDOW, TARGET = 512, 3


def spent() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def tokens_a_second(bitmill: object, model: str, windows: int, threads: int) -> float:
    before = spent()
    with tempfile.TemporaryDirectory() as folder:
        command = [bitmill, "calibrate", model, "-o", f"{folder}/statistics.safetensors", "--windows", windows]
        with subprocess.Popen([str(word) for word in (*command, "--threads", threads, "--quiet")]) as run:
            while not any(Path(folder).iterdir()):
                if run.poll() is not None:
                    sys.exit(f"{bitmill} failed")
                time.sleep(0.02)
            run.kill()
    return windows * WINDOW / (spent() - before)


def main() -> None:
    parser = timing.new_parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("--baseline", required=True)
    parser.add_argument("--windows", type=int, nargs="+", default=[8, 64], help=f"of {WINDOW} tokens (%(default)s)")
    options = parser.parse_args()

    timing.print_heading("Windows", "Baseline", "bitmill", "Ratio")
    ratios = []
    for windows in options.windows:
        old, new = (
            tokens_a_second(build, options.model, windows, options.threads)
            for build in (options.baseline, options.bitmill)
        )
        ratios.append(new / old)
        timing.print_row(str(windows), f"{old:.0f}", f"{new:.0f}", f"{new / old:.1f}")
    sys.exit(min(ratios) < TARGET)


if __name__ == "__main__":
    main()
