"""A family that bitmill has never seen, with and without a file that describes it."""

import json
from pathlib import Path

import numpy as np
import pytest

from support.command import bitmill, bitmill_json, quantize, refusal
from support.decoding import decode_folder, split_modules, stack_experts
from support.models import EXPERTS, HIDDEN, Model, make_model
from support.tensors import read_folder, relative_error

DISGUISE = {
    "model.embed_tokens": "model.vocab_in",
    "lm_head": "vocab_out",
    "mlp.gate.": "mlp.chooser.",
    "self_attn.": "mixer.",
}


def stranger() -> Model:
    model = make_model("qwen3_moe")
    model.config |= {"model_type": "stranger", "architectures": ["StrangerForCausalLM"]}
    for usual, strange in DISGUISE.items():
        model.tensors = {name.replace(usual, strange): tensor for name, tensor in model.tensors.items()}
    model.linear("puzzle", HIDDEN, HIDDEN)
    return model


def planned(source: Path, *options: object) -> dict[str, tuple[str, str]]:
    modules = bitmill_json("plan", source, "--format", "gptq", *options)["modules"]
    return {module["name"]: (module["role"], module["scheme"]) for module in modules}


def test_roles_are_found_from_shapes_and_config(tmp_path: Path) -> None:
    modules = planned(stranger().save(tmp_path / "source"))
    assert modules["model.vocab_in"] == ("embedding", "keep")
    assert modules["vocab_out"] == ("head", "keep")
    assert modules["model.layers.1.mlp.chooser"] == ("router", "keep")
    assert modules["model.layers.1.mlp.experts.3.up_proj"] == ("expert", "int4-g128")
    assert modules["puzzle"] == ("other", "keep")


def test_what_is_in_doubt_is_kept_and_said(tmp_path: Path) -> None:
    model = stranger()
    run = bitmill("quantize", model.save(tmp_path / "source"), "-o", tmp_path / "out", "--format", "gptq")
    assert all(word in run.stderr for word in ("stranger", "--family", "puzzle"))
    assert read_folder(tmp_path / "out")["puzzle.weight"] == model.tensors["puzzle.weight"]
    assert decode_folder(tmp_path / "out").keys() == model.tensors.keys()


def test_an_unknown_stack_is_not_cut_by_guesswork(tmp_path: Path) -> None:
    """With square experts, nothing tells inputs from outputs, nor halves from alternating rows."""
    model = stranger()
    model.config["moe_intermediate_size"] = HIDDEN
    model.put("model.layers.0.mlp.bank.weight", model.draw(EXPERTS, HIDDEN, HIDDEN))
    output = read_folder(quantize(model.save(tmp_path / "source"), tmp_path / "out", "--format", "gptq"))
    assert output["model.layers.0.mlp.bank.weight"] == model.tensors["model.layers.0.mlp.bank.weight"]


def test_a_family_file_gives_roles_units_and_stacks(tmp_path: Path) -> None:
    model = stranger()
    model.tensors = {name: tensor for name, tensor in model.tensors.items() if ".experts." not in name}
    for layer in (0, 1):
        gate, up, down = (model.experts[layer, part] for part in ("gate", "up", "down"))
        model.put(f"model.layers.{layer}.mlp.widen", np.concatenate([gate, up], axis=1))
        model.put(f"model.layers.{layer}.mlp.narrow", down)
    family = {
        "bitmill_family": 1,
        "name": "newcomer",
        "model_types": ["stranger"],
        "roles": [
            {"role": "mlp", "match": "^puzzle$"},
            {"role": "attention", "match": r"\.mixer\.\w_proj$"},
            {"role": "router", "match": r"\.chooser$"},
            {"role": "expert", "match": r"\.(widen|narrow)$"},
        ],
        "stacks": [
            {"tensor": "*.mlp.widen", "holds": "gate-up", "block": "*.mlp.experts"},
            {"tensor": "*.mlp.narrow", "holds": "down", "block": "*.mlp.experts"},
        ],
    }
    source, file = model.save(tmp_path / "source"), tmp_path / "family.json"
    file.write_text(json.dumps(family))
    assert bitmill_json("inspect", source, "--family", file)["family"] == "newcomer"
    assert planned(source, "--family", file)["model.layers.0.mixer.k_proj"] == ("attention", "int4-g128")
    output = quantize(source, tmp_path / "out", "--format", "gptq", "--family", file)
    assert "puzzle" in split_modules(read_folder(output))[0]
    stacks = stack_experts(decode_folder(output))
    assert all(relative_error(stacks[key], stack) < 0.15 for key, stack in model.experts.items())


@pytest.mark.parametrize(
    ("changes", "word"),
    [
        ({"bitmill_family": 99}, "99"),
        ({"roles": [{"role": "ruoter", "match": "x"}]}, "ruoter"),
        ({"roles": [{"role": "router", "match": "(open"}]}, "(open"),
        ({"roles": "router"}, "roles"),
        ({"rolls": []}, "rolls"),
    ],
)
def test_a_faulty_family_file_is_named(tmp_path: Path, changes: dict[str, object], word: str) -> None:
    file = tmp_path / "family.json"
    file.write_text(json.dumps({"bitmill_family": 1, "name": "newcomer", "model_types": ["stranger"]} | changes))
    message = refusal("inspect", stranger().save(tmp_path / "source"), "--family", file)
    assert "family.json" in message
    assert word in message


@pytest.mark.parametrize("format_name", ["gptq", "mlx"])
def test_experts_with_an_uncut_gate_and_up_stay_whole(tmp_path: Path, format_name: str) -> None:
    model = stranger()
    model.tensors = {name: tensor for name, tensor in model.tensors.items() if ".experts." not in name}
    for layer in (0, 1):
        gate, up, down = (model.experts[layer, part] for part in ("gate", "up", "down"))
        model.put(f"model.layers.{layer}.mlp.experts.gate_up_proj", np.concatenate([gate, up], axis=1))
        model.put(f"model.layers.{layer}.mlp.experts.down_proj", down)
    job = (model.save(tmp_path / "source"), tmp_path / "out", "--format", format_name)
    output = read_folder(quantize(*job, "--allow-unsound"))
    assert all(output[name] == tensor for name, tensor in model.tensors.items() if ".experts." in name)


def test_matrices_that_a_bias_shows_to_be_transposed_are_kept(tmp_path: Path) -> None:
    model = make_model("gpt2")
    model.config["model_type"] = "stranger"
    job = ("quantize", model.save(tmp_path / "source"), "-o", tmp_path / "out", "--format", "gptq")
    assert "nothing is quantized" in bitmill(*job, status=1).stderr
    assert "in doubt" in bitmill(*job, "--allow-unsound").stderr
    assert read_folder(tmp_path / "out") == model.tensors


def test_mlx_layouts_that_no_family_describes_are_warned_of_both_ways(tmp_path: Path) -> None:
    there = bitmill("quantize", stranger().save(tmp_path / "source"), "-o", tmp_path / "out", "--format", "mlx")
    assert "no MLX loader is known" in there.stderr
    assert "MLX's converter" in bitmill("plan", tmp_path / "out", "--format", "gptq").stderr


def test_writing_to_the_residual_stream_is_apart_from_how_a_matrix_is_cut(tmp_path: Path) -> None:
    """KV-cache scales stand beside the attention matrix that closes the sublayer."""
    model = make_model()
    model.config["model_type"] = "stranger"
    model.tensors = {name.replace("o_proj", "closer"): tensor for name, tensor in model.tensors.items()}
    source, file = model.save(tmp_path / "source"), tmp_path / "family.json"
    family = {"bitmill_family": 1, "name": "newcomer", "model_types": ["stranger"]}
    family["roles"] = [{"role": "attention", "match": r"\.closer$"}]

    def has_cache_scales(**sets: str) -> bool:
        file.write_text(json.dumps(family | sets))
        options = ["--format", "compressed-tensors", "--kv-cache", "fp8", "--allow-unsound", "--force"]
        output = quantize(source, tmp_path / "out", "--family", file, *options)
        return "model.layers.0.self_attn.k_scale" in read_folder(output)

    assert has_cache_scales(writes_residual="closer")
    assert has_cache_scales(splits_inputs="closer")
    assert not has_cache_scales(splits_inputs="closer", writes_residual="^$")
