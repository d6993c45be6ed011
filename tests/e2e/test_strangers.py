"""A type with no family file is right or refused: its routers, its stacks, its manifest, and what it may lack."""

import json
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pytest

from support.command import bitmill, bitmill_json, quantize, refusal
from support.decoding import decode_folder, stack_experts
from support.models import EXPERTS, HIDDEN, LAYERS, VOCABULARY, Model, make_model
from support.tensors import relative_error


def stranger(family: str = "llama", layers: int = LAYERS) -> Model:
    model = make_model(family)
    model.config |= {"model_type": "stranger", "architectures": ["StrangerForCausalLM"], "num_hidden_layers": layers}
    last = {name: tensor for name, tensor in model.tensors.items() if ".layers.1." in name}
    for layer in range(LAYERS, layers):
        model.tensors |= {name.replace(".1.", f".{layer}.", 1): tensor for name, tensor in last.items()}
    return model


def without(model: Model, pattern: str) -> Model:
    kept = {name: tensor for name, tensor in model.tensors.items() if not re.search(pattern, name)}
    assert len(kept) < len(model.tensors)
    model.tensors = kept
    return model


def renamed(model: Model, old: str, new: str) -> Model:
    model.tensors = {name.replace(old, new): tensor for name, tensor in model.tensors.items()}
    return model


def assert_experts_survive(model: Model, output: Path) -> None:
    stacks = stack_experts(decode_folder(output))
    assert all(relative_error(stacks[key], stack) < 0.15 for key, stack in model.experts.items())


# ---- Routers ----


@pytest.mark.parametrize("router", ["mlp.wg", "mlp.gate_proj", "mlp.experts.chooser", "mixer.chooser", "mixer.a.b"])
def test_a_router_is_found_under_any_name(tmp_path: Path, router: str) -> None:
    model = renamed(stranger("qwen3_moe"), "mlp.gate.", f"{router}.")
    renamed(model, "mlp.experts", f"{router.split('.')[0]}.experts")
    modules = bitmill_json("plan", model.save(tmp_path), "--format", "mlx")["modules"]
    assert [(m["role"], m["scheme"]) for m in modules if m["name"].endswith(router)] == [("router", "keep")] * LAYERS


# ---- Stacks, and plans that keep most weights ----

LAYOUTS: dict[str, Callable[..., dict[str, np.ndarray]]] = {
    "fused": lambda gate, up, down: {"experts.gate_up_proj": np.hstack([gate, up]), "experts.down_proj": down},
    "turned": lambda gate, up, down: {"experts.fc1.weight": np.hstack([gate, up]).mT, "experts.fc2.weight": down.mT},
    "apart": lambda gate, up, down: {"bank.w1.weight": gate, "bank.w3.weight": up, "bank.w2.weight": down},
}


def stacked(model: Model, layout: str) -> Model:
    without(model, r"\.experts\.")
    for layer in range(LAYERS):
        for name, values in LAYOUTS[layout](*(model.experts[layer, part] for part in ("gate", "up", "down"))).items():
            model.put(f"model.layers.{layer}.mlp.{name}", values)
    return model


def suggested_file(message: str, folder: Path) -> Path:
    family, _ = json.JSONDecoder().raw_decode(message[message.index('{"bitmill_family"') :])
    (folder / "family.json").write_text(json.dumps(family))
    return folder / "family.json"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_plan_that_keeps_the_experts_is_refused_with_the_file_that_mends_it(tmp_path: Path, layout: str) -> None:
    model = stacked(stranger("qwen3_moe"), layout)
    source = model.save(tmp_path / "source")
    message = refusal("quantize", source, "-o", tmp_path / "out", "--format", "gptq")
    assert "86% of the layers' weights" in message
    assert ("interleaved" in message) == (layout != "apart")
    assert "86%" in bitmill_json("plan", source, "--format", "gptq")["unsound"][0]
    family = suggested_file(message, tmp_path)
    assert_experts_survive(model, quantize(source, tmp_path / "out", "--format", "gptq", "--family", family))
    assert not bitmill_json("inspect", source, "--family", family)["known_family"]


def test_transposed_matrices_are_mended_by_the_file_too(tmp_path: Path) -> None:
    model = make_model("gpt2")
    known = quantize(model.save(tmp_path / "gpt2"), tmp_path / "known", "--format", "gptq")
    model.config["model_type"] = "stranger"
    job = (model.save(tmp_path / "source"), tmp_path / "out", "--format", "gptq")
    family = suggested_file(refusal("quantize", job[0], "-o", *job[1:]), tmp_path)
    found, expected = decode_folder(quantize(*job, "--family", family)), decode_folder(known)
    assert found.keys() == expected.keys()
    assert all(np.array_equal(found[name], expected[name]) for name in expected)


def test_what_is_kept_by_name_is_no_fault(tmp_path: Path) -> None:
    source = stacked(stranger("qwen3_moe"), "fused").save(tmp_path / "source")
    quantize(source, tmp_path / "out", "--format", "gptq", "--set", "*.experts.*=keep")


def test_a_plan_whose_format_cannot_hold_most_weights_is_refused(tmp_path: Path) -> None:
    model = stranger()
    for layer in range(LAYERS):
        for name, shape in (("gate", (1000, HIDDEN)), ("up", (1000, HIDDEN)), ("down", (HIDDEN, 1000))):
            model.linear(f"model.layers.{layer}.mlp.{name}_proj", *shape)
    message = refusal("quantize", model.save(tmp_path / "source"), "-o", tmp_path / "out", "--format", "gptq")
    assert "80% of the layers' weights would stay in floats, since the format cannot" in message


@pytest.mark.parametrize("width", [HIDDEN // 2, HIDDEN])
@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize("family_says_turned", [False, True])
def test_a_square_stack_lies_as_its_sibling(tmp_path: Path, width: int, turned: bool, family_says_turned: bool) -> None:
    model = stranger("qwen3_moe")
    for layer, part in model.experts:
        model.experts[layer, part] = model.draw(EXPERTS, *((HIDDEN, width) if part == "down" else (width, HIDDEN)))
    stacked(model, "fused")
    for name in [name for name in model.tensors if turned and ".experts." in name]:
        model.put(name, model.tensors[name].values.mT)
    rules = [("*.experts.gate_up_proj", "gate-up"), ("*.experts.down_proj", "down")]
    stacks = [{"tensor": tensor, "holds": holds, "transposed": family_says_turned} for tensor, holds in rules]
    (tmp_path / "family.json").write_text(json.dumps({"bitmill_family": 1, "name": "mine", "stacks": stacks}))
    options = ("--format", "gptq", "--family", tmp_path / "family.json")
    assert_experts_survive(model, quantize(model.save(tmp_path / "source"), tmp_path / "out", *options))


# ---- Exclusions ----


def is_ignored(ignore: list[str], name: str) -> bool:
    """As compressed-tensors matches them."""
    return any(re.match(entry[3:], name) if entry.startswith("re:") else entry == name for entry in ignore)


def test_exclusions_survive_renaming(tmp_path: Path) -> None:
    model = renamed(stranger("qwen3_moe"), "lm_head", "embed_out")
    model.config["vision_config"] = {"depth": 1}
    model.linear("eye.blocks.0.attn.qkv", HIDDEN, HIDDEN)
    options = ("--format", "compressed-tensors", "--set", "*.0.self_attn.o_proj=keep")
    model.linear("mlp_AR.linear_1", HIDDEN, HIDDEN)
    ignore = bitmill_json("plan", model.save(tmp_path), *options)["manifest"]["quantization_config"]["ignore"]
    floats = """lm_head cls.predictions.decoder model.projector.0 model.vision_tower.blocks.0.attn.qkv
    model.layers.1.mlp.router model.language_model.layers.0.self_attn.o_proj"""
    packed = "model.language_model.layers.1.self_attn.o_proj model.layers.0.mlp.experts.0.gate_proj"
    assert [name for name in floats.split() if not is_ignored(ignore, name)] == []
    assert [name for name in packed.split() if is_ignored(ignore, name)] == []


def test_no_exclusion_takes_in_what_is_packed(tmp_path: Path) -> None:
    source = renamed(stranger("qwen3_moe"), "self_attn.o_proj", "self_attn.image.gate").save(tmp_path / "source")
    options = ("--format", "compressed-tensors", "--set", "head=int4-g128")
    ignore = bitmill_json("plan", source, *options)["manifest"]["quantization_config"]["ignore"]
    assert not any(is_ignored(ignore, name) for name in ("lm_head", "model.layers.0.self_attn.image.gate"))


# ---- Missing tensors and contradicted shapes ----


@pytest.mark.parametrize(
    ("family", "layers", "lost", "word"),
    [
        ("llama", 2, r"\.1\.mlp\.", "layers.1: this layer has no MLP"),
        ("llama", 2, r"\.0\.self_attn\.", "layers.0: this layer has no attention"),
        ("llama", 4, r"\.[12]\.mlp\.", "no MLP"),
        ("llama", 4, r"\.3\.(mlp|post_attention_layernorm)\.", "layers.3: this layer has no MLP"),
        ("llama", 2, r"\.0\.mlp\.up_proj", "layers.0.mlp.up_proj.weight"),
        ("llama", 2, r"\.1\.self_attn\.k_proj", "layers.1.self_attn.k_proj.weight"),
        ("llama", 4, r"\.2\.input_layernorm", "layers.2.input_layernorm.weight"),
        ("llama", 2, r"\.down_proj", "no output projection"),
        ("llama", 2, r"\.o_proj", "no output projection"),
        ("llama", 2, r"^lm_head", "there is no head"),
        ("llama", 2, r"embed_tokens", "no token embedding"),
        ("llama", 2, r"^model\.norm", "none follows the last"),
        ("qwen3_moe", 2, r"\.0\.mlp\.gate\.", "layers.0.mlp.gate.weight"),
        ("qwen3_moe", 2, r"\.1\.mlp\.experts\.", "layers.1: this layer has no MLP"),
    ],
)
def test_a_missing_part_is_refused(tmp_path: Path, family: str, layers: int, lost: str, word: str) -> None:
    source = without(stranger(family, layers), lost).save(tmp_path / "source")
    assert word in refusal("quantize", source, "-o", tmp_path / "out", "--format", "mlx")
    assert "T1" in bitmill("check", source, status=1).stdout


def test_a_lost_bias_is_refused(tmp_path: Path) -> None:
    model = stranger()
    for module in ("0.self_attn.o_proj", "1.self_attn.o_proj", "1.self_attn.q_proj"):
        model.put(f"model.layers.{module}.bias", model.draw(HIDDEN))
    assert "layers.0.self_attn.q_proj.bias" in bitmill("check", model.save(tmp_path), status=1).stdout


@pytest.mark.parametrize(
    ("changes", "word"),
    [({"hidden_size": 320}, "320"), ({"vocab_size": 2 * VOCABULARY}, "1280"), ({"vision_config": {"a": 1}}, "vision")],
)
def test_a_contradicted_config_is_refused(tmp_path: Path, changes: dict[str, object], word: str) -> None:
    model = stranger()
    model.config |= changes
    assert word in refusal("quantize", model.save(tmp_path / "source"), "-o", tmp_path / "out", "--format", "mlx")


@pytest.mark.parametrize(
    ("lost", "changes"),
    [
        (r"\.0\.input_layernorm", {}),
        (r"\.[23]\.self_attn\.[kv]_proj", {}),
        (r"\.3\.self_attn\.[kv]_proj", {"num_kv_shared_layers": 1}),
        (r"\.2\.self_attn\.v_proj", {"layer_types": ["sliding", "sliding", "full", "sliding"]}),
        (r"\.2\.(self_attn|input_layernorm)", {"block_configs": [{}, {}, {"no_op": True}, {}]}),
        (r"^lm_head", {"tie_word_embeddings": True}),
        (r"^lm_head|embed_tokens", {"architectures": ["EagleStrangerForCausalLM"]}),
    ],
)
def test_layers_that_differ_by_design_pass(tmp_path: Path, lost: str, changes: dict[str, object]) -> None:
    model = without(stranger(layers=4), lost)
    model.config |= changes
    assert "unsound" not in bitmill_json("plan", model.save(tmp_path), "--format", "mlx")
