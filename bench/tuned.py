"""Times `--rounding tuned` against AutoRound's 200 steps, on the same cores and the same 64 x 512 tokens.

    "$(scripts/environment peers)/bin/python" bench/tuned.py MODEL --text FILE

AutoRound would take hours, so it is timed on a few steps of a few blocks and scaled up to 200 steps of all of them.
That leaves out its loading, its passes between blocks and its packing, all in its favour. bitmill is timed whole,
held-out scoring included. Where the CPU multiplies BF16, AutoRound gets the faster of that and float32.

With `--baseline`, it times `--effort fast` against the same job of a release from before there were efforts, in place
of AutoRound. Exits with 1 if a target is missed.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import torch
from auto_round import AutoRound
from auto_round.algorithms.quantization.sign_round.sign_sgd import SignSGD
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import timing

WINDOWS, WINDOW, STEPS, BATCH = 64, 512, 200, 8
TIMES_FASTER, SHARE_OF_BASELINE = 8, 0.8


def autoround_step(options: argparse.Namespace, clock: Callable[[], float], dtype: torch.dtype) -> float:
    """The median time from one of its optimizer's steps to the next."""
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    ids = torch.tensor(tokenizer(options.text.read_text(), add_special_tokens=False).input_ids[: BATCH * WINDOW])
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype, num_hidden_layers=options.blocks)
    moments: list[float] = []
    step = SignSGD.step

    def timed_step(*arguments: Any, **keywords: Any) -> Any:
        moments.append(clock())
        return step(*arguments, **keywords)

    SignSGD.step = timed_step
    data = {"dataset": list(ids.reshape(BATCH, 1, WINDOW)), "nsamples": BATCH, "seqlen": WINDOW, "batch_size": BATCH}
    plain = {"amp": dtype != torch.float32, "enable_torch_compile": False, "device_map": "cpu"}
    AutoRound(model, tokenizer, bits=4, group_size=64, iters=options.steps, **data, **plain).quantize()
    SignSGD.step = step
    blocks = [moments[first : first + options.steps] for first in range(0, len(moments), options.steps)]
    return median(later - earlier for block in blocks for earlier, later in pairwise(block))


def bitmill_run(options: argparse.Namespace, bitmill: Path, *more: object) -> float:
    with tempfile.TemporaryDirectory() as folder:
        how = ["--format", "autoround", "--scheme", "int4-g64", "--text", options.text, "--windows", WINDOWS, *more]
        command = [bitmill, "quantize", options.model, "-o", f"{folder}/out", *how, "--threads", options.threads]
        before: float = options.clock()
        subprocess.run([str(word) for word in command], stdout=sys.stderr, check=True)
        after: float = options.clock()
        return after - before


def against_baseline(options: argparse.Namespace) -> bool:
    old, new = bitmill_run(options, options.baseline), bitmill_run(options, options.bitmill, "--effort", "fast")
    print(f"baseline: {old:.0f} s; bitmill: {new:.0f} s, {new / old:.2f} of that (target {SHARE_OF_BASELINE})")
    return new / old <= SHARE_OF_BASELINE


def against_autoround(options: argparse.Namespace) -> bool:
    torch.set_num_threads(options.threads)
    dtypes = [torch.float32, torch.bfloat16] if torch.cpu._is_avx512_bf16_supported() else [torch.float32]
    steps = {dtype: autoround_step(options, options.clock, dtype) for dtype in dtypes}
    print("AutoRound's step:", ", ".join(f"{seconds:.2f} s in {dtype}" for dtype, seconds in steps.items()))
    step, layers = min(steps.values()), AutoConfig.from_pretrained(options.model).num_hidden_layers
    theirs: float = step * STEPS * layers
    print(f"AutoRound: {theirs:.0f} s for {STEPS} steps of {layers} blocks", flush=True)
    ours = bitmill_run(options, options.bitmill, "--effort", options.effort)
    print(f"bitmill: {ours:.0f} s, {theirs / ours:.1f} times faster (target {TIMES_FASTER})")
    return theirs / ours >= TIMES_FASTER


def main() -> int:
    parser = timing.new_parser(__doc__)
    timing.add_clock_option(parser)
    parser.add_argument("model", type=Path)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--effort", default="normal")
    parser.add_argument("--blocks", type=int, default=2, help="of AutoRound's to time (%(default)s)")
    parser.add_argument("--steps", type=int, default=4, help="in each of them (%(default)s)")
    parser.add_argument("--baseline", type=timing.whole_path, help="an older bitmill")
    options = parser.parse_args()
    return 0 if (against_baseline if options.baseline else against_autoround)(options) else 1


if __name__ == "__main__":
    sys.exit(main())
