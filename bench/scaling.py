"""Measures how `bitmill quantize` scales with threads, tensors and bytes, and how it reads from a cold cache.

    python3 bench/scaling.py [--job "--format mlx"]

It makes its own models, of up to 2 GB, under --models, which must be on the disk to be measured. Exits with 1 if a
target is missed. The cold cache needs Linux.
"""

import argparse
import json
import math
import mmap
import os
import random
import shlex
import struct
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import timing
from timing import Ratio, alternate, print_heading, print_row, timed, verdict

LAYERS, MEMORY_CAP, DIRECT_READ, DIRECT_DEPTH = 8, 256 << 20, 4 << 20, 8
THREAD_EFFICIENCY, GROWTH_TARGET, COLD_TARGET = 0.9, 10, 1.25


@dataclass(frozen=True)
class Sizes:
    experts: int
    hidden: int
    inner: int


FEW_TENSORS, MANY_TENSORS = Sizes(320, 128, 640), Sizes(3200, 128, 64)  # about 7,700 and 77,000, in 1.3 GB
FEW_BYTES, MANY_BYTES = Sizes(8, 1024, 512), Sizes(8, 2048, 2560)  # about 0.2 and 2 GB, in 267 tensors


def shapes_of(sizes: Sizes) -> dict[str, tuple[int, ...]]:
    """A Qwen3 mixture, with one head of attention."""
    hidden = sizes.hidden
    shapes = {"model.embed_tokens": (256, hidden), "lm_head": (256, hidden), "model.norm": (hidden,)}
    for layer in (f"model.layers.{number}" for number in range(LAYERS)):
        shapes |= {f"{layer}.self_attn.{letter}_proj": (128, hidden) for letter in "qkv"}
        shapes |= {f"{layer}.self_attn.{letter}_norm": (128,) for letter in "qk"}
        shapes |= {f"{layer}.{norm}_layernorm": (hidden,) for norm in ("input", "post_attention")}
        shapes |= {f"{layer}.self_attn.o_proj": (hidden, 128), f"{layer}.mlp.gate": (sizes.experts, hidden)}
        for expert in (f"{layer}.mlp.experts.{number}" for number in range(sizes.experts)):
            shapes |= {f"{expert}.{name}_proj": (sizes.inner, hidden) for name in ("gate", "up")}
            shapes[f"{expert}.down_proj"] = (hidden, sizes.inner)
    return shapes


def write_model(sizes: Sizes, parent: Path) -> Path:
    header, end, dice = {}, 0, random.Random(0)
    for name, shape in shapes_of(sizes).items():
        header[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end + 2 * math.prod(shape)]}
        end += 2 * math.prod(shape)
    text = json.dumps(header).encode()
    values = b"".join(struct.pack("<f", dice.gauss(0, 0.02))[2:] for _ in range(100_003))
    folder = Path(tempfile.mkdtemp(dir=parent))
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.writelines(values[: end - first] for first in range(0, end, len(values)))
        os.fsync(file.fileno())
    config = {"model_type": "qwen3_moe", "num_hidden_layers": LAYERS, "vocab_size": 256, "hidden_size": sizes.hidden}
    config |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 128, "num_experts_per_tok": 2}
    config |= {"num_experts": sizes.experts, "moe_intermediate_size": sizes.inner}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def seconds(options: argparse.Namespace, source: Path, threads: int, *more: str) -> float:
    settings = [*shlex.split(options.job), *more, "--threads", threads, "--memory", MEMORY_CAP, "--json", "--quiet"]
    run = timed([options.bitmill, "quantize", source, *settings, "-o"], options.scratch)
    if run.peak_bytes > MEMORY_CAP:
        sys.exit(f"a peak of {run.peak_bytes} bytes is over the cap")
    return run.seconds


def with_threads(options: argparse.Namespace, source: Path, label: str, *more: str) -> bool:
    one, many = alternate(options.runs, *(partial(seconds, options, source, n, *more) for n in (1, options.threads)))
    ratio, target = Ratio(one, many), THREAD_EFFICIENCY * options.threads
    print_row(f"Speed of {options.threads} threads over 1, {label}", ratio, verdict(target, ratio.typical >= target))
    return ratio.typical >= target


def with_growth(options: argparse.Namespace, small: Path, large: Path, what: str) -> bool:
    runs = (partial(seconds, options, source, options.threads) for source in (large, small))
    ratio = Ratio(*alternate(options.runs, *runs))
    print_row(f"Time for ten times the {what}", ratio, verdict(GROWTH_TARGET, ratio.typical <= GROWTH_TARGET))
    return ratio.typical <= GROWTH_TARGET


def disk_seconds(path: Path) -> float:
    """To read the file past the cache, with several large requests always in flight."""
    file = os.open(path, os.O_RDONLY | os.O_DIRECT)

    def read(thread: int) -> None:
        with mmap.mmap(-1, DIRECT_READ) as buffer:
            for offset in range(thread * DIRECT_READ, path.stat().st_size, DIRECT_DEPTH * DIRECT_READ):
                os.preadv(file, [buffer], offset)

    before = time.perf_counter()
    with ThreadPoolExecutor(DIRECT_DEPTH) as pool:
        list(pool.map(read, range(DIRECT_DEPTH)))
    os.close(file)
    return time.perf_counter() - before


def cold_seconds(options: argparse.Namespace, source: Path) -> float:
    with (source / "model.safetensors").open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return seconds(options, source, options.threads)


def from_cold(options: argparse.Namespace, source: Path) -> bool:
    """At best, a job takes as long as the slower of the disk and its own work."""
    disk, cold, warm = alternate(
        options.runs,
        partial(disk_seconds, source / "model.safetensors"),
        partial(cold_seconds, options, source),
        partial(seconds, options, source, options.threads),
    )
    ratio = Ratio(cold, list(map(max, disk, warm)))
    label = f"Cold time over the longer of the disk's ({min(disk):.2f} s) and the warm time ({min(warm):.2f} s)"
    print_row(label, ratio, verdict(COLD_TARGET, ratio.typical <= COLD_TARGET))
    return ratio.typical <= COLD_TARGET


def main() -> int:
    parser = timing.new_parser(__doc__)
    timing.add_run_options(parser)
    parser.add_argument("--job", default="--format mlx", help="bitmill's options, in quotes (%(default)s)")
    parser.add_argument("--models", type=timing.whole_path, default=timing.CACHE, help="(%(default)s)")
    options = parser.parse_args()
    options.models.mkdir(parents=True, exist_ok=True)
    print(f"{timing.processor()}, {options.runs} rounds of {options.job}, under --memory {MEMORY_CAP >> 20}MiB")
    with tempfile.TemporaryDirectory(dir=options.models) as folder:
        make = partial(write_model, parent=Path(folder))
        large = make(MANY_BYTES)
        print_heading("Measure", "Ratio", "Target")
        met = [
            with_threads(options, large, "into one file"),
            with_threads(options, large, "into several", "--shard-size", "100MB"),
            with_growth(options, make(FEW_BYTES), large, "bytes"),
            with_growth(options, make(FEW_TENSORS), make(MANY_TENSORS), "tensors"),
            sys.platform != "linux" or from_cold(options, large),
        ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
