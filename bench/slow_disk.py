"""Shows how much of a slow disk's time a layer-by-layer pass hides behind its arithmetic. Linux only.

    python3 bench/slow_disk.py MODEL --text FILE [--baseline OLDER_BITMILL]

It times `calibrate` from the page cache, and then from a simulated disk that takes two thirds as long for the model.
"""

import os
import subprocess
import tempfile
import time
from pathlib import Path

import timing


def main() -> None:
    parser = timing.new_parser(__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--text", required=True)
    parser.add_argument("--windows", type=int, default=8, help="of 512 tokens (%(default)s)")
    parser.add_argument("--baseline")
    options = parser.parse_args()
    size = sum(path.stat().st_size for path in options.model.glob("*.safetensors"))

    with tempfile.TemporaryDirectory() as folder:
        disk = f"{folder}/slow_disk.so"
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", Path(__file__).with_suffix(".c"), "-o", disk], check=True)

        def seconds(bitmill: object, **environment: str) -> float:
            command = [bitmill, "calibrate", options.model, "-o", f"{folder}/statistics", "--text", options.text]
            command += ["--windows", options.windows, "--threads", options.threads, "--force", "--quiet"]
            started = time.perf_counter()
            subprocess.run(list(map(str, command)), env=os.environ | environment, check=True, stdout=subprocess.DEVNULL)
            return time.perf_counter() - started

        timing.print_heading("Build", "Cached, s", "Disk alone, s", "From the disk, s", "Hidden")
        for name, bitmill in (("bitmill", options.bitmill), ("baseline", options.baseline)):
            if bitmill:
                cached = seconds(bitmill)
                reading = cached * 2 / 3
                slow = seconds(bitmill, LD_PRELOAD=disk, SLOW_DISK_RATE=str(size / reading))
                hidden = 1 - (slow - cached) / reading
                timing.print_row(name, f"{cached:.1f}", f"{reading:.1f}", f"{slow:.1f}", f"{hidden:.0%}")


if __name__ == "__main__":
    main()
