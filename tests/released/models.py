"""The inputs of the released fixtures. They come from a hash, so that no library's version changes a byte of them."""

import hashlib
import json
import os
from pathlib import Path

import numpy as np

from support.tensors import Array, Tensor, read_folder, write_file

LAYERS, EXPERTS, TOKENS = 2, 2, 96
# A journal knows its source by this time of change.
CHANGED_AT = 1_700_000_000
TEXT = "--text text.jsonl --windows 4 --window 16"


def _draw(name: str, *shape: int) -> Array:
    """Heavy-tailed, and exact in F32."""
    data = hashlib.shake_128(name.encode()).digest(2 * int(np.prod(shape)))
    left, right = np.frombuffer(data, np.int8).astype(np.float32).reshape(2, *shape)
    return (left + 0.5) * (right + 0.5) / 2**16


def _shapes(family: str, width: int) -> dict[str, tuple[int, ...]]:
    block = {f"self_attn.{letter}_proj": (width, width) for letter in "qkvo"} | {
        "llama": {f"mlp.{part}_proj": (width, width) for part in ("gate", "up", "down")},
        "granitemoe": {
            "block_sparse_moe.router.layer": (EXPERTS, width),
            "block_sparse_moe.input_linear": (EXPERTS, 2 * width, width),
            "block_sparse_moe.output_linear": (EXPERTS, width, width),
        },
    }[family]
    block |= {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    ends = {"model.embed_tokens": (TOKENS, width), "lm_head": (TOKENS, width), "model.norm": (width,)}
    return ends | {f"model.layers.{n}.{module}": shape for n in range(LAYERS) for module, shape in block.items()}


def _save(folder: Path, family: str, width: int) -> None:
    config = {
        "model_type": family,
        "architectures": [{"llama": "LlamaForCausalLM", "granitemoe": "GraniteMoeForCausalLM"}[family]],
        "hidden_size": width,
        "intermediate_size": width,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "vocab_size": TOKENS,
        "hidden_act": "silu",
        "max_position_embeddings": 64,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
    }
    if family == "granitemoe":
        config |= {"num_local_experts": EXPERTS, "num_experts_per_tok": 2, "attention_multiplier": 0.125}
        config |= {"embedding_multiplier": 1.0, "residual_multiplier": 1.0, "logits_scaling": 1.0}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {
        f"{module}.weight": Tensor.of(_draw(module, *shape) + (len(shape) == 1), "BF16")
        for module, shape in _shapes(family, width).items()
    }
    os.utime(write_file(folder / "model.safetensors", tensors), (CHANGED_AT, CHANGED_AT))


def save_inputs(folder: Path) -> None:
    _save(folder / "llama", "llama", 128)
    _save(folder / "granitemoe", "granitemoe", 128)
    _save(folder / "narrow", "llama", 64)
    _save(folder / "narrow-moe", "granitemoe", 64)
    ids = [byte % TOKENS for byte in hashlib.shake_128(b"text").digest(256)]
    (folder / "text.jsonl").write_text(json.dumps({"input_ids": ids}) + "\n")


def digest_of(output: Path, prefix: str = "") -> str:
    """Of the names, types, shapes and bytes of the tensors whose names start so."""
    digest = hashlib.sha256()
    for name, tensor in sorted(read_folder(output).items()):
        if name.startswith(prefix):
            digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode() + tensor.raw.tobytes())
    return digest.hexdigest()[:16]
