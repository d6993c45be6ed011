"""Times tuned rounding on one thread, on several, and on several ranks of MPI, and compares their bytes.

    python3 bench/sharing.py MODEL --text FILE [--layers 2] [--windows 16] [--only threads]

It takes the model's first layers. The targets are for the time until the weights are written: the score that follows
is taken by one rank, and with so few layers its head counts for much more than in a whole model. Ranks get one core
each, and need a build with -DBITMILL_MPI=ON. Separate jobs, one on each core, show the most that the machine gives.
Exits with 1 if the bytes differ or a target is missed.
"""

import argparse
import hashlib
import json
import re
import shlex
import shutil
import struct
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import timing

TARGETS = {"threads": 0.925, "ranks": 0.8}  # of the number of cores


def write_first_layers(model: Path, layers: int, folder: Path) -> Path:
    folder.mkdir()
    for path in model.iterdir():
        if path.suffix in {".json", ".txt", ".model", ".jinja"} and not path.name.endswith(".index.json"):
            shutil.copyfile(path, folder / path.name)
    config = json.loads((model / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": layers}))
    header, places, end = {}, [], 0
    for path in sorted(model.glob("*.safetensors")):
        with path.open("rb") as file:
            (length,) = struct.unpack("<Q", file.read(8))
            entries = json.loads(file.read(length))
        entries.pop("__metadata__", None)
        for name, entry in entries.items():
            layer = re.search(r"\.layers\.(\d+)\.", name)
            if not layer or int(layer[1]) < layers:
                first, last = entry["data_offsets"]
                header[name] = entry | {"data_offsets": [end, end := end + last - first]}
                places.append((path, 8 + length + first, last - first))
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as out:
        out.write(struct.pack("<Q", len(text)) + text)
        for path, offset, size in places:
            with path.open("rb") as file:
                file.seek(offset)
                out.write(file.read(size))
    return folder


def run(launcher: list[str], threads: int, options: argparse.Namespace, model: Path) -> tuple[float, float, str]:
    """Its seconds until the weights are written and until it ends, and a digest of the weights."""
    output = Path(tempfile.mkdtemp(dir=model.parent))
    how = [*shlex.split(options.job), "--text", options.text, "--windows", options.windows, "--threads", threads]
    command = [
        *launcher,
        options.bitmill,
        "quantize",
        model,
        "-o",
        output,
        "-q",
        *how,
        *(["--part", "auto"] if launcher else []),
    ]
    before = time.time()
    subprocess.run([str(word) for word in command], stdout=subprocess.DEVNULL, check=True)
    seconds = time.time() - before
    weights = sorted(path for path in output.iterdir() if path.suffix in {".safetensors", ".gguf"})
    written = max(path.stat().st_mtime for path in weights) - before
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in weights)).hexdigest()
    shutil.rmtree(output)
    return written, seconds, digest


def main() -> int:
    parser = timing.new_parser(__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--layers", type=int, default=2, help="(%(default)s)")
    parser.add_argument("--windows", type=int, default=16, help="(%(default)s)")
    parser.add_argument("--job", default="--format autoround --scheme int4-g64", help="(%(default)s)")
    parser.add_argument("--mpirun", default="mpirun", help="with any options of its own (%(default)s)")
    parser.add_argument("--only", choices=TARGETS)
    options = parser.parse_args()
    cores, sound = options.threads, True
    ways = {"threads": ([], cores), "ranks": ([*shlex.split(options.mpirun), "-n", str(cores)], 1)}
    with tempfile.TemporaryDirectory() as folder:
        model = write_first_layers(options.model, options.layers, Path(folder, "model"))
        alone, whole, digest = run([], 1, options, model)
        timing.print_heading("Run", "Seconds", "Speed", "Target", "With the score", "Bytes")
        timing.print_row("one thread", f"{alone:.1f}", 1, "", 1, "")
        for name in [options.only] if options.only else ways:
            seconds, scored, own = run(*ways[name], options, model)
            met = alone / seconds >= TARGETS[name] * cores
            cells = f"{seconds:.1f}", f"**{alone / seconds:.2f}**", timing.verdict(TARGETS[name] * cores, met)
            same = "the same" if own == digest else "DIFFERENT"
            timing.print_row(f"{cores} {name}", *cells, f"{whole / scored:.2f}", same)
            sound &= met and own == digest
        with ThreadPoolExecutor(cores) as pool:
            jobs = list(pool.map(lambda _: run([], 1, options, model), range(cores)))
        most, most_scored = sum(alone / job[0] for job in jobs), sum(whole / job[1] for job in jobs)
        timing.print_row(f"{cores} separate jobs", "", f"{most:.2f}", "", f"{most_scored:.2f}", "")
    return 0 if sound else 1


if __name__ == "__main__":
    sys.exit(main())
