"""Loads a checkpoint strictly in a real runtime, and returns the log-probability of each token after the first."""

import json
import multiprocessing
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from support.decoding import decode_folder, stack_experts
from support.places import ROOT, python
from support.tensors import Array, read_folder

PASSAGE = ROOT / "tests/peers/passage.txt"


def tokenize(model: Path, count: int, text: Path = PASSAGE) -> list[int]:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    tokens = tokenizer.encode(text.read_text(encoding="utf-8"), add_special_tokens=False).ids
    assert len(tokens) >= count
    return tokens[:count]


def perplexity(scores: Array) -> float:
    return float(np.exp(-scores.mean()))


def _pick(logits: Array, tokens: list[int]) -> Array:
    shifted = logits - logits.max(axis=1, keepdims=True)
    return shifted[np.arange(len(tokens) - 1), tokens[1:]] - np.log(np.exp(shifted).sum(axis=1))


def in_mlx(checkpoint: Path, tokens: list[int]) -> Array:
    import mlx.core as mx
    from mlx_lm.utils import load_model

    mx.disable_compile()  # on a CPU it needs a C++ compiler
    model, config = load_model(checkpoint, strict=True)
    # This release of mlx-lm infers a module's settings from its tensors; earlier ones trust the config.
    for path, module in model.named_modules():
        if "scales" in module:
            declared = config["quantization"].get(path, config["quantization"])
            stored = (module.bits, module.group_size, module.mode)
            assert stored == (declared["bits"], declared["group_size"], declared.get("mode", "affine")), path
    model.set_dtype(mx.float32)  # the only type in which every module runs on a CPU
    return _pick(np.array(model(mx.array([tokens[:-1]]))[0]), tokens)


def _in_torch(loaded: tuple[Any, Mapping[str, Any]], tokens: list[int]) -> Array:
    import torch

    model, report = loaded
    faults = {kind: sorted(names)[:5] for kind, names in report.items() if names}
    assert not faults, f"transformers would go on with random weights: {faults}"
    with torch.no_grad():
        return _pick(model(torch.tensor([tokens[:-1]]), use_cache=False).logits[0].float().numpy(), tokens)


def _load_in_transformers(checkpoint: Path, tokens: list[int], dtype: str | None) -> Array:
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(checkpoint)
    settings = getattr(config, "quantization_config", {})
    method = settings.get("quant_method", "")
    if method in ("gptq", "awq"):
        settings["backend"] = {"gptq": "torch", "awq": "torch_awq"}[method]  # the others compile C++ on first use
    dtype = dtype or ("bfloat16" if method == "compressed-tensors" else "float16")  # what each decodes to
    options = {"dtype": dtype, "device_map": "cpu", "output_loading_info": True}
    return _in_torch(AutoModelForCausalLM.from_pretrained(checkpoint, config=config, **options), tokens)


def _in_own_process(load: Callable[..., Array], *arguments: object) -> Array:
    """The loaders of quantized models patch transformers for every later model."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["transformers.models.llama.modeling_llama", "transformers.quantizers"])
    with ProcessPoolExecutor(1, context) as process:
        return process.submit(load, *arguments).result()


def in_transformers(checkpoint: Path, tokens: list[int], dtype: str | None = None) -> Array:
    return _in_own_process(_load_in_transformers, checkpoint, tokens, dtype)


def _run_tower(checkpoint: Path) -> Array:
    import torch
    from transformers import AutoModelForImageTextToText

    model, report = AutoModelForImageTextToText.from_pretrained(checkpoint, dtype="bfloat16", output_loading_info=True)
    assert not any(report.values()), report
    tower = model.config.vision_config
    size = (16, tower.in_channels * tower.temporal_patch_size * tower.patch_size**2)
    patches = torch.from_numpy(np.random.default_rng(0).normal(size=size)).bfloat16()
    with torch.no_grad():
        return np.array(model.model.visual(patches, torch.tensor([[1, 4, 4]])).pooler_output.float())


def image_features(checkpoint: Path) -> Array:
    """What a Qwen model's vision tower makes of 4 by 4 random patches, in transformers."""
    return _in_own_process(_run_tower, checkpoint)


@cache
def _vllm() -> subprocess.Popen[str]:
    """It ends with its input, when this process does."""
    command = [str(python("vllm")), "-m", "peers.vllm_scores"]
    return subprocess.Popen(command, cwd=ROOT / "tests", stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def in_vllm(checkpoint: Path, tokens: list[int], stock: bool = False) -> Array:
    """See vllm_scores.py for what this proves."""
    server = _vllm()
    assert server.stdin and server.stdout
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps([str(checkpoint.absolute()), tokens, stock, folder]), file=server.stdin, flush=True)
        status = next(line for line in server.stdout if line.startswith("status"))
        assert status == "status 0\n", Path(folder, "log").read_text()[-5000:]
        return np.array(json.loads(Path(folder, "scores.json").read_text()))


RUNTIMES: dict[str, Callable[[Path, list[int]], Array]] = {
    "mlx": in_mlx,
    "transformers": in_transformers,
    "vllm": in_vllm,
}


def as_decoded(checkpoint: Path, source: Path, tokens: list[int]) -> Array:
    """What a runtime should give: the source's own architecture in float32, on weights decoded by support.decoding."""
    import torch
    import transformers

    arrays = decode_folder(checkpoint)
    for (layer, part), stack in stack_experts(arrays).items():
        for block in ("mlp", "block_sparse_moe"):
            names = (f"{part}_proj", {"gate": "w1", "up": "w3", "down": "w2"}[part])
            prefix = f"model.layers.{layer}.{block}"
            arrays |= {f"{prefix}.experts.{e}.{name}.weight": w for e, w in enumerate(stack) for name in names}
            arrays[f"{prefix}.{part}"] = stack

    def weight(name: str) -> Array:
        if name in arrays:
            return arrays[name]
        block, _, module = name.removesuffix(".weight").rpartition(".")
        if module == "input_linear":
            return np.concatenate([arrays.pop(f"{block}.gate"), arrays.pop(f"{block}.up")], axis=1)
        assert module == "output_linear", f"{name} is missing"
        return arrays[f"{block}.down"]

    state = {name: torch.from_numpy(np.require(weight(name), requirements=["C", "W"])) for name in read_folder(source)}
    arrays.clear()
    config = transformers.AutoConfig.from_pretrained(source)
    architecture = getattr(transformers, config.architectures[0])
    options = {"config": config, "state_dict": state, "dtype": "float32", "output_loading_info": True}
    return _in_torch(architecture.from_pretrained(None, **options), tokens)
