"""Times `bitmill eval` against transformers in float32 on the same cores, and checks that they agree.

    "$(scripts/environment peers)/bin/python" bench/eval.py MODEL... --text FILE

bitmill's time is its whole process: start, tokenizing and reading weights included. transformers' is only its forward
passes and losses, with the model already loaded. The last column is the arithmetic in the model's matrices over
bitmill's time, as a share of what PyTorch reaches on one large product. Exits with 1 if bitmill is the slower.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

import timing

WINDOW, BATCH, PRODUCT_SIDE = 512, 4, 2048


def timed(work: Callable[[], float], clock: Callable[[], float]) -> tuple[float, float]:
    before = clock()
    result = work()
    return clock() - before, result


def product_rate(clock: Callable[[], float]) -> float:
    """Operations a second: the best of a few tries."""
    square = torch.randn(PRODUCT_SIDE, PRODUCT_SIDE)
    return 2 * PRODUCT_SIDE**3 / min(timed(lambda: float((square @ square)[0, 0]), clock)[0] for _ in range(6))


def operations_per_token(model: Any) -> float:
    """Two for each weight that a token meets, in the layers and the head. Attention's own products are left out."""
    used = getattr(model.config, "num_experts_per_tok", 1)
    layers = sum(
        w[0].numel() * used if w.ndim == 3 else w.numel() for w in model.model.layers.parameters() if w.ndim > 1
    )
    return 2.0 * (layers + model.get_output_embeddings().weight.numel())


@torch.no_grad()
def measure(folder: Path, options: argparse.Namespace, clock: Callable[[], float]) -> bool:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokens = tokenizer.encode(options.text.read_text(), add_special_tokens=False).ids
    ids = torch.tensor(tokens[: options.windows * WINDOW]).reshape(options.windows, WINDOW)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    settings = ["--text", options.text, "--windows", options.windows, "--threads", options.threads, "--json", "--quiet"]
    command = [str(word) for word in (options.bitmill, "eval", folder, *settings)]

    def theirs() -> float:
        losses = [model(batch, labels=batch, use_cache=False).loss * len(batch) for batch in ids.split(BATCH)]
        return float((torch.stack(losses).sum() / len(ids)).exp())

    def ours() -> float:
        return float(json.loads(subprocess.check_output(command))["perplexity"])

    pairs = [(timed(theirs, clock), timed(ours, clock)) for _ in range(options.runs)]
    their_seconds, our_seconds = (median(pair[side][0] for pair in pairs) for side in (0, 1))
    ratio = median(peer[0] / own[0] for peer, own in pairs)
    share = ids.numel() * operations_per_token(model) / our_seconds / product_rate(clock)
    (_, their_perplexity), (_, our_perplexity) = pairs[0]
    print(
        f"| {folder.name} | {their_perplexity:.4f} | {our_perplexity:.4f} | {their_seconds:.1f} | {our_seconds:.1f} "
        f"| **{ratio:.2f}** | {share:.0%} |",
        flush=True,
    )
    return ratio >= 1 and abs(our_perplexity / their_perplexity - 1) < 0.002


def main() -> int:
    parser = timing.new_parser(__doc__)
    timing.add_clock_option(parser)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--windows", type=int, default=16, help="(%(default)s)")
    parser.add_argument("--runs", type=int, default=3, help="pairs of runs (%(default)s)")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    clock = options.clock
    kind = "CPU" if clock is timing.cpu_seconds else "wall"
    print(f"{options.windows} x {WINDOW} tokens, {options.threads} threads, {kind} time\n")
    print("| Model | Their perplexity | Ours | transformers, s | bitmill, s | Speed-up | Share of the product rate |")
    print("|---" * 7 + "|")
    missed = [folder for folder in options.models if not measure(folder, options, clock)]
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
