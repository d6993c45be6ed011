"""`check` and `quantize` hold a checkpoint's headers against the tensors that its config implies."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from support.command import bitmill, bitmill_json, quantize, refusal
from support.editing import edit_json
from support.models import HIDDEN, Model, make_model

Change = Callable[[Model], object]
VLLM = ("--runtime", "vllm", "--scheme", "int4-g128")
LAYER = "model.layers.1"


def errors(folder: Path) -> set[tuple[str, str]]:
    """Each error's kind, with each tensor that it names."""
    rows = bitmill_json("check", folder, "--headers", status=None)["findings"]
    return {(row["kind"], tensor) for row in rows if row["severity"] == "error" for tensor in row["tensors"]}


def remove(*words: str) -> Change:
    return lambda model: [model.tensors.pop(name) for name in list(model.tensors) if all(w in name for w in words)]


def add(name: str, *shape: int) -> Change:
    return lambda model: model.put(name, np.ones(shape))


def configure(**settings: Any) -> Change:
    return lambda model: model.config.update(settings)


def rename(old: str, new: str) -> Change:
    def change(model: Model) -> None:
        model.tensors = {name.replace(old, new, 1): tensor for name, tensor in model.tensors.items()}

    return change


@pytest.mark.parametrize(
    ("family", "change", "kind", "tensor"),
    [
        ("llama", remove(LAYER, "up_proj"), "T1", f"{LAYER}.mlp.up_proj"),
        ("llama", remove("layernorm"), "T1", "model.layers.0.input_layernorm"),
        ("llama", configure(attention_bias=True), "T1", "model.layers.0.self_attn.q_proj.bias"),
        ("qwen3_moe", remove("k_norm"), "T1", "model.layers.0.self_attn.k_norm"),
        ("qwen3_moe", remove(LAYER, ".experts."), "V1", f"{LAYER}.mlp.experts.0.gate_proj"),
        ("mixtral", remove("gate.weight"), "T1", "model.layers.0.block_sparse_moe.gate"),
        ("gpt_oss", remove("sinks"), "T1", "model.layers.0.self_attn.sinks"),
        ("gpt_oss", remove("down_proj_bias"), "V1", "model.layers.0.mlp.experts.0.down_proj.bias"),
        ("llama", configure(num_key_value_heads=1), "T3", "model.layers.0.self_attn.k_proj"),
        ("llama", configure(vocab_size=512), "T3", "lm_head"),
        ("llama", configure(intermediate_size=768), "T3", "model.layers.0.mlp.down_proj"),
        ("llama", add(f"{LAYER}.input_layernorm.weight", HIDDEN - 1), "T3", f"{LAYER}.input_layernorm"),
        ("mixtral", configure(num_local_experts=3), "T3", "model.layers.0.block_sparse_moe.gate"),
        ("llama", configure(num_hidden_layers=1), "T3", f"{LAYER}.input_layernorm"),
        ("llama", add("lm_head.bias", 640), "T3", "lm_head.bias"),
        (
            "llama",
            add(f"{LAYER}.mlp.up_proj.weight_quantizer._amax", 1),
            "T3",
            f"{LAYER}.mlp.up_proj.weight_quantizer._amax",
        ),
        ("llama", rename("model.", "model.model."), "T3", "model.model.layers.*"),
        ("llama", rename("model.", "_orig_mod.model."), "T3", "_orig_mod.model.layers.*"),
    ],
)
def test_check_names_it_and_quantize_refuses(
    tmp_path: Path, family: str, change: Change, kind: str, tensor: str
) -> None:
    model = make_model(family)
    change(model)
    source = model.save(tmp_path / "source")
    assert (kind, tensor) in errors(source)
    assert "--allow-unsound" in refusal("quantize", source, "--format", "mlx", "-o", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("how", [("--format", "mlx"), VLLM, ("--format", "awq")], ids=lambda how: how[1])
def test_packed_matrices_are_measured_unpacked(tmp_path: Path, how: tuple[str, ...]) -> None:
    output = quantize(make_model().save(tmp_path / "source"), tmp_path / "out", *how)
    assert not errors(output)
    with edit_json(output / "config.json") as config:
        config["intermediate_size"] = 768
    assert ("T3", "model.layers.0.mlp.gate_proj") in errors(output)


@pytest.mark.parametrize("name", ["lm_head.bias", f"{LAYER}.mlp.up_proj.weight_quantizer._amax", "v_head.summary"])
def test_a_stray_tensor_is_dropped_as_advised(tmp_path: Path, name: str) -> None:
    model = make_model()
    model.put(name, np.ones(640))
    source = model.save(tmp_path / "source")
    assert f"--drop {name}" in refusal("quantize", source, *VLLM, "-o", tmp_path / "out")
    assert not errors(quantize(source, tmp_path / "out", *VLLM, "--drop", name))


@pytest.mark.parametrize(
    "changes",
    [
        [add(f"{LAYER}.self_attn.rotary_emb.inv_freq", 32)],
        [configure(tie_word_embeddings=True), remove("lm_head")],
        [configure(architectures=["LlamaModel"]), remove("lm_head"), rename("model.", "")],
        [
            configure(architectures=["LlamaForSequenceClassification"]),
            remove("lm_head"),
            add("score.weight", 2, HIDDEN),
        ],
        [configure(auto_map={"AutoModel": "other/repository--code.Model"}), add("model.extra.weight", HIDDEN)],
    ],
    ids=["buffer", "tied", "embedder", "classifier", "own code"],
)
def test_sound_variants_pass(tmp_path: Path, changes: list[Change]) -> None:
    model = make_model()
    for change in changes:
        change(model)
    source = model.save(tmp_path / "source")
    assert not errors(source)
    bitmill("quantize", source, *VLLM, "-o", tmp_path / "out")


@pytest.mark.parametrize(("words", "part"), [(("model.norm",), "norm"), ((LAYER, "o_proj"), f"{LAYER}.self_attn")])
def test_without_a_description_common_patterns_are_checked(tmp_path: Path, words: tuple[str, ...], part: str) -> None:
    model = make_model().free_form()
    remove(*words)(model)
    assert errors(model.save(tmp_path / "source")) == {("T1", part)}


def test_a_config_that_cannot_be_followed_is_reported_as_skipped(tmp_path: Path) -> None:
    model = make_model()
    model.config["hidden_act"] = "novel"
    skipped = bitmill_json("check", model.save(tmp_path / "source"), "--headers")["skipped"]
    assert ["hidden_act to novel" in row["reason"] for row in skipped if "T3" in row["check"]] == [True]
