"""Small checkpoints with seeded, heavy-tailed weights, under the names and layouts that real families publish."""

import copy
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from support.tensors import Array, Tensor, framed, write_file

HIDDEN, DENSE_WIDTH, EXPERT_WIDTH, VOCABULARY = 256, 512, 384, 640
LAYERS, EXPERTS, HEADS, KV_HEADS, HEAD_WIDTH = 2, 4, 4, 2, 64
PARTS = ("gate", "up", "down")


@dataclass
class Model:
    """Edit `config` and `tensors` at will, then `save`."""

    config: dict[str, Any]
    dtype: str = "BF16"
    tensors: dict[str, Tensor] = field(default_factory=dict)
    # By layer and part, the experts as [E, out, in], however they are stored.
    experts: dict[tuple[int, str], Array] = field(default_factory=dict)
    random: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    def draw(self, *shape: int) -> Array:
        """Values that the model's type holds exactly."""
        return Tensor.of(0.02 * self.random.standard_t(6, shape), self.dtype).values

    def put(self, name: str, values: Array, dtype: str | None = None) -> None:
        self.tensors[name] = Tensor.of(values, dtype or self.dtype)

    def linear(self, module: str, rows: int, columns: int) -> None:
        self.put(f"{module}.weight", self.draw(rows, columns))

    def norm(self, module: str, width: int = HIDDEN) -> None:
        self.put(f"{module}.weight", 1 + self.draw(width))

    def free_form(self) -> "Model":
        """Makes it a bidirectional model. No family describes one, so it may hold any tensors, of any shapes."""
        self.config["is_causal"] = False
        return self

    def save(self, folder: Path, shards: int = 1) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config, indent=2))
        if shards == 1:
            return write_file(folder / "model.safetensors", self.tensors).parent
        # Dealt out in turn, so that every fused unit and every stack of experts spans shards.
        files = [f"model-{number + 1:05}-of-{shards:05}.safetensors" for number in range(shards)]
        places = {name: files[index % shards] for index, name in enumerate(self.tensors)}
        for file in files:
            write_file(folder / file, {name: self.tensors[name] for name in places if places[name] == file})
        size = sum(tensor.raw.nbytes for tensor in self.tensors.values())
        index = {"metadata": {"total_size": size}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        return folder


def _decoder(model: Model, architecture: str, prefix: str = "", **config: Any) -> list[str]:
    """Adds all of a Llama but its feed-forward blocks, and returns the layers' names."""
    model.config |= {
        "architectures": [architecture],
        "hidden_size": HIDDEN,
        "intermediate_size": DENSE_WIDTH,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": HEAD_WIDTH,
        "vocab_size": VOCABULARY,
        "hidden_act": "silu",
        "max_position_embeddings": 512,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
        "torch_dtype": {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}[model.dtype],
    } | config
    model.linear(f"{prefix}model.embed_tokens", VOCABULARY, HIDDEN)
    model.linear(f"{prefix}lm_head", VOCABULARY, HIDDEN)
    model.norm(f"{prefix}model.norm")
    layers = [f"{prefix}model.layers.{number}" for number in range(LAYERS)]
    for layer in layers:
        for letter, heads in (("q", HEADS), ("k", KV_HEADS), ("v", KV_HEADS)):
            model.linear(f"{layer}.self_attn.{letter}_proj", heads * HEAD_WIDTH, HIDDEN)
        model.linear(f"{layer}.self_attn.o_proj", HIDDEN, HEADS * HEAD_WIDTH)
        model.norm(f"{layer}.input_layernorm")
        model.norm(f"{layer}.post_attention_layernorm")
    return layers


def _mlp(model: Model, block: str, width: int = DENSE_WIDTH) -> None:
    model.linear(f"{block}.gate_proj", width, HIDDEN)
    model.linear(f"{block}.up_proj", width, HIDDEN)
    model.linear(f"{block}.down_proj", HIDDEN, width)


def _experts(model: Model, number: int, router: str) -> list[Array]:
    """Adds a layer's router, and returns its gate, up and down stacks for the caller to lay out."""
    model.linear(router, EXPERTS, HIDDEN)
    for part in PARTS:
        shape = (HIDDEN, EXPERT_WIDTH) if part == "down" else (EXPERT_WIDTH, HIDDEN)
        model.experts[number, part] = model.draw(EXPERTS, *shape)
    return [model.experts[number, part] for part in PARTS]


def _one_by_one(model: Model, block: str, stacks: list[Array], names: str = "gate_proj up_proj down_proj") -> None:
    for expert in range(EXPERTS):
        for name, stack in zip(names.split(), stacks, strict=True):
            model.put(f"{block}.{expert}.{name}.weight", stack[expert])


ROUTED = {"num_local_experts": EXPERTS, "num_experts_per_tok": 2, "intermediate_size": EXPERT_WIDTH}
QWEN_ROUTED = {
    "num_experts": EXPERTS,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": EXPERT_WIDTH,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "norm_topk_prob": True,
}


def _llama(model: Model) -> None:
    for layer in _decoder(model, "LlamaForCausalLM"):
        _mlp(model, f"{layer}.mlp")


def _qwen3_moe(model: Model) -> None:
    for number, layer in enumerate(_decoder(model, "Qwen3MoeForCausalLM", "", **QWEN_ROUTED)):
        model.norm(f"{layer}.self_attn.q_norm", HEAD_WIDTH)
        model.norm(f"{layer}.self_attn.k_norm", HEAD_WIDTH)
        _one_by_one(model, f"{layer}.mlp.experts", _experts(model, number, f"{layer}.mlp.gate"))


def _mixtral(model: Model) -> None:
    for number, layer in enumerate(_decoder(model, "MixtralForCausalLM", "", **ROUTED)):
        block = f"{layer}.block_sparse_moe"
        _one_by_one(model, f"{block}.experts", _experts(model, number, f"{block}.gate"), "w1 w3 w2")


def _granitemoe(model: Model) -> None:
    factors = {"attention_multiplier": 0.125, "embedding_multiplier": 12.0, "residual_multiplier": 0.5}
    config = ROUTED | factors | {"logits_scaling": 1.0, "attention_bias": False}
    for number, layer in enumerate(_decoder(model, "GraniteMoeForCausalLM", "", **config)):
        block = f"{layer}.block_sparse_moe"
        gate, up, down = _experts(model, number, f"{block}.router.layer")
        model.put(f"{block}.input_linear.weight", np.concatenate([gate, up], axis=1))
        model.put(f"{block}.output_linear.weight", down)


def _llama4(model: Model) -> None:
    config = ROUTED | {"intermediate_size_mlp": DENSE_WIDTH}
    for number, layer in enumerate(_decoder(model, "Llama4ForConditionalGeneration", "language_model.", **config)):
        block = f"{layer}.feed_forward"
        gate, up, down = _experts(model, number, f"{block}.router")
        model.put(f"{block}.experts.gate_up_proj", np.concatenate([gate, up], axis=1).swapaxes(1, 2))
        model.put(f"{block}.experts.down_proj", down.swapaxes(1, 2))
        _mlp(model, f"{block}.shared_expert", EXPERT_WIDTH)
    model.linear("vision_model.model.layers.0.self_attn.q_proj", HIDDEN, HIDDEN)
    model.linear("multi_modal_projector.linear_1", HIDDEN, HIDDEN)
    outer = {key: model.config.pop(key) for key in ("architectures", "model_type", "torch_dtype")}
    text = model.config | {"model_type": "llama4_text"}
    model.config = outer | {"text_config": text, "vision_config": {"hidden_size": HIDDEN}}


def _gpt_oss(model: Model) -> None:
    config = ROUTED | {"sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"]}
    for number, layer in enumerate(_decoder(model, "GptOssForCausalLM", "", **config)):
        gate, up, down = _experts(model, number, f"{layer}.mlp.router")
        interleaved = np.stack([gate, up], axis=2).reshape(EXPERTS, 2 * EXPERT_WIDTH, HIDDEN)
        model.put(f"{layer}.mlp.experts.gate_up_proj", interleaved.swapaxes(1, 2))
        model.put(f"{layer}.mlp.experts.down_proj", down.swapaxes(1, 2))
        model.put(f"{layer}.mlp.experts.gate_up_proj_bias", model.draw(EXPERTS, 2 * EXPERT_WIDTH))
        model.put(f"{layer}.mlp.experts.down_proj_bias", model.draw(EXPERTS, HIDDEN))
        model.put(f"{layer}.self_attn.sinks", model.draw(HEADS))
        for module in ("mlp.router", *(f"self_attn.{letter}_proj" for letter in "qkvo")):
            model.put(f"{layer}.{module}.bias", model.draw(model.tensors[f"{layer}.{module}.weight"].shape[0]))


def _gpt2(model: Model) -> None:
    sizes = {"n_embd": HIDDEN, "n_layer": LAYERS, "n_head": HEADS, "n_ctx": 64, "n_positions": 64}
    model.config |= sizes | {"architectures": ["GPT2LMHeadModel"], "vocab_size": VOCABULARY, "layer_norm_epsilon": 1e-5}
    model.linear("wte", VOCABULARY, HIDDEN)
    model.linear("wpe", 64, HIDDEN)
    shapes = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    for number in range(LAYERS):
        model.put(f"h.{number}.attn.bias", np.tril(np.ones((1, 1, 64, 64))))
        for module, (inputs, outputs) in shapes.items():
            model.linear(f"h.{number}.{module}", inputs * HIDDEN, outputs * HIDDEN)
            model.put(f"h.{number}.{module}.bias", model.draw(outputs * HIDDEN))
    for module in ("ln_f", *(f"h.{number}.ln_{side}" for number in range(LAYERS) for side in (1, 2))):
        model.norm(module)
        model.put(f"{module}.bias", model.draw(HIDDEN))


FAMILIES: dict[str, Callable[[Model], None]] = {
    "llama": _llama,
    "gpt2": _gpt2,  # matrices stored [in, out]
    "qwen3_moe": _qwen3_moe,  # experts one by one
    "mixtral": _mixtral,  # one by one, as w1, w3 and w2
    "granitemoe": _granitemoe,  # stacked, gate and up fused
    "llama4": _llama4,  # stacked, fused and transposed; a shared expert and a vision tower
    "gpt_oss": _gpt_oss,  # stacked, transposed and interleaved, with biases
}


@cache
def _pristine(family: str, dtype: str) -> Model:
    model = Model({"model_type": family}, dtype)
    FAMILIES[family](model)
    return model


def make_model(family: str = "llama", dtype: str = "BF16") -> Model:
    return copy.deepcopy(_pristine(family, dtype))


def save_hollow(folder: Path, shapes: Mapping[str, tuple[int, ...]], **config: Any) -> Path:
    """A Llama of any size whose BF16 tensors read as zeros and take no room on disk."""
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "torch_dtype": "bfloat16"} | config))
    header, end = {}, 0
    for name, shape in shapes.items():
        begin, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [begin, end]}
    with (folder / "model.safetensors").open("wb") as file:
        file.truncate(file.write(framed(header)) + end)
    return folder
