"""Compares the two kinds of text that an instruct model can write to be tuned on, by KL on prose and on chat.

    python3 bench/own_text.py MODEL --prose FILE

The chats of chats.jsonl were written by a language model for this benchmark, and share no question with the built-in
prompts.
"""

import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import timing

KINDS = ("free", "answers")
SCORED_WINDOWS = 8


def main() -> None:
    parser = timing.new_parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("--prose", type=Path, required=True)
    parser.add_argument("--chats", type=Path, default=Path(__file__).with_name("chats.jsonl"))
    parser.add_argument("--windows", type=int, default=16, help="of 256 tokens, to tune on (%(default)s)")
    parser.add_argument("--effort", default="fast", help="(%(default)s)")
    options = parser.parse_args()

    def bitmill(*words: object) -> Any:
        command = [options.bitmill, *words, "--window", 256, "--threads", options.threads, "--json", "--quiet"]
        return json.loads(subprocess.check_output(list(map(str, command))))

    how = ["--format", "mlx", "--rounding", "tuned", "--effort", options.effort, "--windows", options.windows]
    with tempfile.TemporaryDirectory() as scratch:
        outputs = [Path(scratch, kind) for kind in KINDS]
        for output in outputs:
            bitmill("quantize", options.model, "-o", output, *how, "--own-text", output.name)
        timing.print_heading("KL on", "Tokens", *KINDS)
        for name, text in (("prose", options.prose), ("chat", options.chats)):
            scores = bitmill("eval", *outputs, "--source", options.model, "--text", text, "--windows", SCORED_WINDOWS)
            cells = [f"{model['kl']:.4f} ± {model['kl_standard_error']:.4f}" for model in scores["models"]]
            timing.print_row(name, scores["models"][0]["tokens"], *cells)


if __name__ == "__main__":
    main()
