"""Llama and Mixtral in numpy and float64, written apart from the engine, and files of token ids to run them on."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from support.models import VOCABULARY, Model, make_model
from support.tensors import Array


def lively_model(family: str = "llama", tied: bool = False) -> Model:
    """A made-up model whose channels differ in size, as a real one's do, and whose logits spread by about 2."""
    model = make_model(family)
    for name, tensor in list(model.tensors.items()):
        if name.endswith("layernorm.weight"):
            model.put(name, np.exp(model.random.standard_normal(tensor.shape)) / 2)
        elif "embed_tokens" in name or "lm_head" in name:
            model.put(name, tensor.values * (40 if "embed" in name else 5))
    if tied:
        model.config["tie_word_embeddings"] = True
        del model.tensors["lm_head.weight"]
    return model


def save_ids(path: Path, windows: int, window: int, seed: int = 0) -> Array:
    """Writes a --text file of random tokens, and returns them as [windows, window]."""
    ids = np.random.default_rng(seed).integers(0, VOCABULARY, (windows, window))
    path.write_text(json.dumps({"input_ids": ids.ravel().tolist()}) + "\n")
    return ids


def log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


@dataclass
class Forward:
    """After `run`, the other fields hold what it met on the way."""

    config: Mapping[str, Any]
    weights: Mapping[str, Array]
    inputs: dict[str, Array] = field(default_factory=dict)  # by module, [tokens, inputs]
    cached: list[tuple[Array, Array]] = field(default_factory=list)  # each layer's keys and values
    residuals: list[Array] = field(default_factory=list)
    added: dict[str, Array] = field(default_factory=dict)  # by expert, what it added for each of its tokens

    @staticmethod
    def of(model: Model) -> "Forward":
        return Forward(model.config, {name: tensor.values for name, tensor in model.tensors.items()})

    def _linear(self, module: str, x: Array) -> Array:
        self.inputs[module] = x.reshape(-1, x.shape[-1])
        return x @ self.weights[f"{module}.weight"].T

    def _cache(self, block: str, keys: Array, values: Array) -> tuple[Array, Array]:
        self.cached.append((keys, values))
        return keys, values

    def _norm(self, module: str, x: Array) -> Array:
        size = np.sqrt((x**2).mean(-1, keepdims=True) + self.config["rms_norm_eps"])
        return x / size * self.weights[f"{module}.weight"]

    def _rotate(self, x: Array) -> Array:
        half = x.shape[-1] // 2
        angles = np.arange(x.shape[-2])[:, None] * self.config["rope_theta"] ** (-np.arange(half) / half)
        turned = (x[..., :half] + 1j * x[..., half:]) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag], -1)

    def _attention(self, block: str, x: Array) -> Array:
        windows, length, width = len(x), x.shape[1], self.config["head_dim"]
        q, k, v = (
            self._linear(f"{block}.{p}_proj", x).reshape(windows, length, -1, width).swapaxes(1, 2) for p in "qkv"
        )
        q, k = self._rotate(q), self._rotate(k)
        k, v = self._cache(block, k, v)
        k, v = (part.repeat(q.shape[1] // part.shape[1], 1) for part in (k, v))
        blocks = np.arange(length) // self.config.get("block_size", 1)
        logits = np.where(blocks[:, None] >= blocks, q @ k.swapaxes(2, 3) / np.sqrt(width), -np.inf)
        heads = np.exp(log_softmax(logits)) @ v
        return self._linear(f"{block}.o_proj", heads.swapaxes(1, 2).reshape(windows, length, -1))

    def _glu(self, block: str, names: str, x: Array) -> Array:
        gate, up, down = (f"{block}.{name}" for name in names.split())
        g = self._linear(gate, x)
        return self._linear(down, g / (1 + np.exp(-g)) * self._linear(up, x))

    def _mixture(self, block: str, x: Array) -> Array:
        logits = self._linear(f"{block}.gate", x)
        chosen = logits >= np.sort(logits)[..., -self.config["num_experts_per_tok"], None]
        shares, out = np.exp(log_softmax(np.where(chosen, logits, -np.inf))), np.zeros_like(x)
        for expert in range(logits.shape[-1]):
            own = chosen[..., expert]
            name = f"{block}.experts.{expert}"
            self.added[name] = shares[own, expert, None] * self._glu(name, "w1 w3 w2", x[own])
            out[own] += self.added[name]
        return out

    def run(self, ids: Array) -> Array:
        """Log-probabilities, [windows, window, vocabulary]."""
        x = self.weights["model.embed_tokens.weight"][ids].astype(np.float64)
        for number in range(self.config["num_hidden_layers"]):
            layer = f"model.layers.{number}"
            x = x + self._attention(f"{layer}.self_attn", self._norm(f"{layer}.input_layernorm", x))
            normed = self._norm(f"{layer}.post_attention_layernorm", x)
            if self.config["model_type"] == "mixtral":
                x = x + self._mixture(f"{layer}.block_sparse_moe", normed)
            else:
                x = x + self._glu(f"{layer}.mlp", "gate_proj up_proj down_proj", normed)
            self.residuals.append(x)
        head = "model.embed_tokens" if self.config["tie_word_embeddings"] else "lm_head"
        return log_softmax(self._linear(head, self._norm("model.norm", x)))


@dataclass
class Served(Forward):
    """With quantized activations. `coarsen` takes a module's name, or "<attention>.k" or ".v" for the cache."""

    coarsen: Callable[[str, Array], Array] = lambda _name, x: x

    def _linear(self, module: str, x: Array) -> Array:
        return super()._linear(module, self.coarsen(module, x))

    def _cache(self, block: str, keys: Array, values: Array) -> tuple[Array, Array]:
        return self.coarsen(f"{block}.k", keys), self.coarsen(f"{block}.v", values)


def mean_kl(source: Array, model: Array) -> float:
    """Of log-probabilities as `run` gives them, over the tokens that `eval` scores."""
    return float((np.exp(source) * (source - model)).sum(-1)[:, :-1].mean())
