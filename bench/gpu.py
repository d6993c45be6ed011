"""Times `--rounding tuned --device cuda` beside llm-compressor's GPTQ on the same card, and beside bitmill on the CPU.

    "$(scripts/environment peers)/bin/python" bench/gpu.py [dense] [experts]

The models are a few layers of random weights in real shapes. Both tools round them to int4 in groups of 128,
on the same 64 x 512 random tokens. bitmill is timed whole: its start, the GPU's, and held-out scoring. The peer is
timed from loading the model to the end of its rounding, without its imports or its saving.
"""

import json
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import timing

WINDOWS, HELD_WINDOWS, WINDOW, VOCABULARY = 64, 4, 512, 4096
HEADS = {"num_attention_heads": 32, "head_dim": 128}
SHAPES: dict[str, dict[str, Any]] = {
    "dense": {  # of Llama 3 8B
        "model_type": "llama",
        "num_hidden_layers": 4,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
    },
    "experts": {  # of Qwen3-30B-A3B
        "model_type": "qwen3_moe",
        "num_hidden_layers": 2,
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "num_key_value_heads": 4,
    },
}


def make_model(name: str, folder: Path) -> Path:
    config = AutoConfig.for_model(**SHAPES[name], **HEADS, vocab_size=VOCABULARY)
    with torch.device("cuda"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    (folder / "tokenizer.json").write_text(json.dumps(timing.LEAST_TOKENIZER))
    return folder


def peer_seconds(folder: Path, ids: list[list[int]]) -> float:
    data = Dataset.from_dict({"input_ids": ids, "attention_mask": [[1] * WINDOW] * len(ids)})
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"), pad_token="a")
    recipe = GPTQModifier(targets="Linear", scheme="W4A16", ignore=["lm_head", "re:.*mlp.gate$"])
    before = time.perf_counter()
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    oneshot(model=model, processor=tokenizer, dataset=data, recipe=recipe, num_calibration_samples=len(ids))
    torch.cuda.synchronize()
    return time.perf_counter() - before


def main() -> None:
    parser = timing.new_parser(__doc__)
    parser.add_argument("models", nargs="*", default=list(SHAPES))
    parser.add_argument("--no-cpu", action="store_true", help="leave out bitmill on the CPU")
    options = parser.parse_args()
    torch.manual_seed(0)
    ids = torch.randint(VOCABULARY, (WINDOWS + HELD_WINDOWS, WINDOW)).tolist()
    print(f"{torch.cuda.get_device_name()}; {options.threads} threads of {timing.processor()}")
    timing.print_heading("Model", "Effort", "bitmill", "Peer", "Peer over bitmill", "CPU over GPU", "Peak host memory")
    for name in options.models:
        with tempfile.TemporaryDirectory() as temporary:
            scratch = Path(temporary)
            model, text = make_model(name, scratch / "model"), scratch / "text.jsonl"
            text.write_text("".join(json.dumps({"input_ids": window}) + "\n" for window in ids))
            command = [options.bitmill, "quantize", model, "--format", "compressed-tensors", "--scheme", "int4-g128"]
            command += ["--text", text, "--windows", WINDOWS, "--threads", options.threads, "--json"]
            peer = peer_seconds(model, ids[:WINDOWS])
            torch.cuda.empty_cache()
            for effort in ("fast", "normal"):
                gpu = timing.timed([*command, "--effort", effort, "--device", "cuda", "-o"], scratch)
                cpu = None if options.no_cpu else timing.timed([*command, "--effort", effort, "-o"], scratch)
                timing.print_row(
                    name,
                    effort,
                    f"{gpu.seconds:.1f} s",
                    f"{peer:.1f} s",
                    f"{peer / gpu.seconds:.2f}",
                    f"{cpu.seconds / gpu.seconds:.2f}" if cpu else "not run",
                    f"{json.loads(gpu.printed)['peak_memory'] / 2**30:.1f} GiB",
                )


if __name__ == "__main__":
    main()
