"""The "forward" section of family files: running a model that bitmill has never seen, and mistakes in writing one."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from support.command import bitmill, bitmill_json, quantize, refusal
from support.forward import Forward, lively_model, save_ids
from support.models import HIDDEN, VOCABULARY, Model, make_model
from support.places import ROOT

RENAMES = {
    "model.layers.": "net.blocks.",
    "model.embed_tokens": "net.tokens",
    "model.norm": "net.last_norm",
    "lm_head": "readout",
    "input_layernorm": "mix_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn": "mix",
    "mlp.": "ffn.",
    "q_proj": "wq",
    "k_proj": "wk",
    "v_proj": "wv",
    "o_proj": "wo",
    "gate_proj": "w1",
    "up_proj": "w3",
    "down_proj": "w2",
}


def renamed_llama() -> Model:
    model = lively_model()
    for old, new in RENAMES.items():
        model.tensors = {name.replace(old, new): tensor for name, tensor in model.tensors.items()}
    model.config |= {"model_type": "alpaca", "architectures": ["AlpacaForCausalLM"]}
    model.config["norm_eps"] = model.config.pop("rms_norm_eps")
    return model


def manual_example() -> dict[str, Any]:
    """The file that docs/forward.md teaches with."""
    examples = re.findall(r"```json\n(\{.*?)```", (ROOT / "docs/forward.md").read_text(), re.DOTALL)
    return next(json.loads(example) for example in examples if '"alpaca"' in example)


def save_family(folder: Path, **members: Any) -> Path:
    path = folder / "family.json"
    path.write_text(json.dumps({"bitmill_family": 1, "name": "mine"} | members))
    return path


@pytest.fixture
def text(tmp_path: Path) -> list[object]:
    save_ids(tmp_path / "text.jsonl", 4, 64)
    return ["--text", tmp_path / "text.jsonl", "--windows", 4, "--window", 64]


def perplexity(model: Model, folder: Path, *options: object) -> float:
    return float(bitmill_json("eval", model.save(folder), *options)["perplexity"])


def test_a_renamed_llama_is_evaluated_and_tuned_through_a_file_alone(tmp_path: Path, text: list[object]) -> None:
    source, family = renamed_llama().save(tmp_path / "source"), ["--family", save_family(tmp_path, **manual_example())]
    assert "no forward pass" in refusal("eval", source, *text)
    expected = perplexity(lively_model(), tmp_path / "llama", *text)
    assert bitmill_json("eval", source, *family, *text)["perplexity"] == expected

    how = ["--format", "compressed-tensors", "--scheme", "int4-g64", *family, "--rounding"]
    outputs = [
        quantize(source, tmp_path / "nearest", *how, "nearest"),
        quantize(source, tmp_path / "tuned", *how, "tuned", *text),
    ]
    nearest, tuned = bitmill_json("eval", *outputs, "--source", source, *family, *text)["models"]
    assert tuned["kl"] < 0.7 * nearest["kl"]
    bitmill("check", outputs[1], *family)


def test_extends_alone_inherits_the_pass(tmp_path: Path, text: list[object]) -> None:
    model = lively_model()
    expected = perplexity(model, tmp_path / "llama", *text)
    model.config["model_type"] = "vicuna"
    family = save_family(tmp_path, model_types=["vicuna"], extends="llama")
    assert perplexity(model, tmp_path / "model", "--family", family, *text) == expected


def test_a_file_without_a_section_leaves_a_known_type_its_own_pass(tmp_path: Path, text: list[object]) -> None:
    model = lively_model()
    model.config |= {"model_type": "mistral", "sliding_window": 5}
    windowed = perplexity(model, tmp_path / "model", *text)
    assert windowed != perplexity(lively_model(), tmp_path / "llama", *text)
    assert perplexity(model, tmp_path / "model", "--family", save_family(tmp_path, extends="llama"), *text) == windowed


def test_a_section_for_the_model_at_hand_amends_its_pass(tmp_path: Path, text: list[object]) -> None:
    model = lively_model()
    family = save_family(tmp_path, forward={"sublayers": {"attention": {"window": 5}}})
    amended = perplexity(model, tmp_path / "llama", "--family", family, *text)
    model.config |= {"model_type": "mistral", "sliding_window": 5}
    assert amended == perplexity(model, tmp_path / "mistral", *text)


def test_experts_without_a_norm_read_the_residual_that_they_add_to(tmp_path: Path, text: list[object]) -> None:
    class Bare(Forward):
        def _norm(self, module: str, x: np.ndarray) -> np.ndarray:
            return x if "post_attention" in module else super()._norm(module, x)

    model = lively_model("mixtral")
    model.tensors = {name: tensor for name, tensor in model.tensors.items() if "post_attention" not in name}
    family = save_family(tmp_path, forward={"sublayers": {"experts": {"norm_before": None}}})
    ids = save_ids(tmp_path / "text.jsonl", 4, 64)
    logs = Bare(model.config, Forward.of(model).weights).run(ids)
    expected = np.exp(-np.take_along_axis(logs[:, :-1], ids[:, 1:, None], -1).mean())
    assert perplexity(model, tmp_path / "model", "--family", family, *text) == pytest.approx(expected, rel=1e-3)


def test_layers_of_one_sublayer_each(tmp_path: Path, text: list[object]) -> None:
    """A Llama's two layers are four of one sublayer each."""
    model = lively_model()
    expected = perplexity(model, tmp_path / "llama", *text)

    def split(name: str) -> str:
        second = "mlp" in name or "post_attention" in name
        return re.sub(r"layers\.(\d)", lambda match: f"layers.{2 * int(match[1]) + second}", name)

    model.tensors = {split(name): tensor for name, tensor in model.tensors.items()}
    model.config |= {"num_hidden_layers": 4, "kinds": ["mixer", "mlp"] * 2}
    when = {"type": {"key": "kinds", "per_layer": True}, "is": "mixer"}
    forward = {"layer": [["attention", "mlp"]], "sublayers": {"attention": {"when": when}}}
    assert perplexity(model, tmp_path / "model", "--family", save_family(tmp_path, forward=forward), *text) == expected


def attention(**settings: Any) -> dict[str, Any]:
    return {"sublayers": {"attention": settings}}


@pytest.mark.parametrize(
    ("forward", "complaint"),
    [
        ({"layers": []}, 'unknown key "layers" in "forward"; did you mean "layer"?'),
        ({"extends": "lama"}, 'forward.extends is "lama", which does not exist'),
        ({"layer": []}, "forward.layer must list"),
        ({"layer": ["attention", ["moe", "mlp"]]}, 'item 2 of forward.layer names "moe"'),
        ({"model": {"hidden": None}}, 'forward.model has no "hidden"'),
        ({"model": {"norm": {"epsilon": "tiny"}}}, "forward.model.norm.epsilon is not a finite number"),
        ({"model": {"streams": {"count": 4, "iterations": 1, "epsilon": 0}}}, 'sublayers.attention has no "streams"'),
        ({"sublayers": {"mlp": 3}}, "forward.sublayers.mlp is not an object"),
        ({"sublayers": {"mlp": {"glu": {"activation": "relu"}}}}, "forward.sublayers.mlp.glu.activation"),
        ({"sublayers": {"a": {"like": "b"}, "b": {"like": "a"}}}, "forward.sublayers.a.like must name another"),
        (attention(block="atention"), "forward.sublayers.attention: "),
        (attention(block="attention"), 'forward.sublayers.attention has no "heads"'),
        (attention(windw=4), 'unknown key "windw" in forward.sublayers.attention; did you mean "window"?'),
        (attention(window=-1), "forward.sublayers.attention.window is not a whole number from 0"),
        (attention(window={"default": 4}), "forward.sublayers.attention.window is not a whole number from 0"),
        (attention(window={"key": 4}), "forward.sublayers.attention.window.key is not a key of config.json"),
        (attention(window={"key": "w", "defalt": 4}), 'in forward.sublayers.attention.window; did you mean "default"?'),
        (attention(window={"if": 1, "then": 4}), "forward.sublayers.attention.window.if is not true or false"),
        (attention(q=None), 'forward.sublayers.attention has no "q"'),
        (attention(rope=4), "forward.sublayers.attention.rope is not an object"),
        (attention(when={"is": "full"}), 'forward.sublayers.attention.when needs both "type" and "is"'),
    ],
)
def test_a_mistake_is_named_by_its_place(
    tmp_path: Path, text: list[object], forward: dict[str, Any], complaint: str
) -> None:
    family = save_family(tmp_path, forward=forward)
    message = refusal("eval", make_model().save(tmp_path / "model"), "--family", family, *text)
    assert complaint in message
    assert str(family) in message


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("lm_head.bias", (VOCABULARY,)),
        ("model.norm.bias", (HIDDEN,)),
        ("model.embed_norm.weight", (HIDDEN,)),
        ("logit_scale", (1,)),
        ("model.layers.0.self_attn.q_proj.bias", (HIDDEN,)),
        ("model.layers.2.input_layernorm.weight", (HIDDEN,)),
    ],
)
def test_no_tensor_is_passed_over(tmp_path: Path, text: list[object], name: str, shape: tuple[int]) -> None:
    model = make_model()
    model.put(name, np.ones(shape))
    assert f"{name.removesuffix('.weight')} has no place" in refusal("eval", model.save(tmp_path / "model"), *text)
