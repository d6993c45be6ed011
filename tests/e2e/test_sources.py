"""However a model is stored, its matrices arrive in the output, each under its own name."""

import hashlib
from pathlib import Path

import numpy as np
import pytest

from support.command import bitmill_json, quantize
from support.decoding import decode_folder, split_modules, stack_experts
from support.folders import contents, contents_but_card
from support.models import EXPERTS, LAYERS, make_model
from support.tensors import Tensor, differences, read_folder, relative_error

# The bounds on a matrix's relative error. Unquantized values would be under them, and misplaced ones far over.
SETTINGS = {
    "mlx": (["--bits", "8"], 0.003, 0.009),
    "autoround": (["--bits", "8"], 0.003, 0.011),
    "gptq": (["--bits", "4"], 0.08, 0.15),
    "awq": ([], 0.08, 0.14),
    "compressed-tensors": (["--bits", "8"], 0.003, 0.011),
    "modelopt": ([], 0.08, 0.11),
}
LAYOUTS = ["qwen3_moe", "mixtral", "granitemoe", "llama4", "gpt_oss"]


@pytest.mark.sampled
@pytest.mark.parametrize("format_name", SETTINGS)
@pytest.mark.parametrize("family", LAYOUTS)
def test_every_layout_of_experts(tmp_path: Path, family: str, format_name: str) -> None:
    model = make_model(family)
    options, least, most = SETTINGS[format_name]
    if family == "gpt_oss" or (family, format_name) == ("llama4", "autoround"):  # which a runtime would misread
        options = [*options, "--allow-unsound"]
    output = quantize(model.save(tmp_path / "source", shards=3), tmp_path / "out", "--format", format_name, *options)
    stacks = stack_experts(decode_folder(output))
    assert stacks.keys() == model.experts.keys()
    for key, stack in stacks.items():
        for expert in range(EXPERTS):
            assert least < relative_error(stack[expert], model.experts[key][expert]) < most, (key, expert)


def test_interleaved_biases_follow_their_rows(tmp_path: Path) -> None:
    model = make_model("gpt_oss")
    output = read_folder(quantize(model.save(tmp_path / "source"), tmp_path / "out", "--format", "mlx"))
    block = "model.layers.1.mlp.experts"
    fused = model.tensors[f"{block}.gate_up_proj_bias"].values
    assert output[f"{block}.gate_proj.bias"] == Tensor.of(fused[:, 0::2])
    assert output[f"{block}.up_proj.bias"] == Tensor.of(fused[:, 1::2])
    assert output[f"{block}.down_proj.bias"] == model.tensors[f"{block}.down_proj_bias"]


def test_more_than_ten_experts_are_stacked_in_numeric_order(tmp_path: Path) -> None:
    model = make_model("qwen3_moe")
    model.config["num_experts"] = 12
    for (layer, part), stack in model.experts.items():
        model.linear(f"model.layers.{layer}.mlp.gate", 12, 256)
        model.experts[layer, part] = np.concatenate([stack, -stack, 2 * stack])
        for expert, matrix in enumerate(model.experts[layer, part]):
            model.put(f"model.layers.{layer}.mlp.experts.{expert}.{part}_proj.weight", matrix)
    output = quantize(model.save(tmp_path / "source"), tmp_path / "out", "--format", "mlx", "--bits", "8")
    stacks = stack_experts(decode_folder(output))
    assert all(relative_error(stacks[key], stack) < 0.009 for key, stack in model.experts.items())


def test_matrices_stored_transposed(tmp_path: Path) -> None:
    model = make_model("gpt2", "F32")
    output = quantize(model.save(tmp_path / "source"), tmp_path / "out", "--format", "mlx", "--bits", "8")
    decoded = decode_folder(output)
    for layer in range(LAYERS):
        for module in ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"):
            name = f"h.{layer}.{module}.weight"
            assert 0.003 < relative_error(decoded[f"model.{name}"], model.tensors[name].values.T) < 0.009
    assert 0.003 < relative_error(decoded["model.wte.weight"], model.tensors["wte.weight"].values) < 0.009


@pytest.mark.sampled
@pytest.mark.parametrize("format_name", SETTINGS)
@pytest.mark.parametrize("dtype", ["BF16", "F16", "F32"])
def test_every_float_type(tmp_path: Path, dtype: str, format_name: str) -> None:
    model = make_model("llama", dtype)
    options, least, most = SETTINGS[format_name]
    output = quantize(model.save(tmp_path / "source"), tmp_path / "out", "--format", format_name, *options)
    decoded, (modules, copied) = decode_folder(output), split_modules(read_folder(output))
    assert decoded.keys() == model.tensors.keys()
    assert len(modules) == 7 * LAYERS + (2 if format_name == "mlx" else 0)
    for name in (f"{module}.weight" for module in modules):
        assert least < relative_error(decoded[name], model.tensors[name].values) < most, name
    assert not differences(copied, {name: model.tensors[name] for name in copied})


@pytest.mark.parametrize("format_name", ["mlx", "modelopt"])
def test_sharding_and_order_of_the_source_do_not_matter(tmp_path: Path, format_name: str) -> None:
    model = make_model("qwen3_moe")
    single = quantize(model.save(tmp_path / "single"), tmp_path / "a", "--format", format_name)
    model.tensors = dict(reversed(model.tensors.items()))
    sharded = quantize(model.save(tmp_path / "sharded", shards=5), tmp_path / "b", "--format", format_name)
    assert contents_but_card(sharded) == contents_but_card(single)


def test_one_file_stands_for_its_model(tmp_path: Path) -> None:
    source = make_model().save(tmp_path / "source")
    from_file = quantize(source / "model.safetensors", tmp_path / "a", "--format", "mlx")
    assert contents(from_file) == contents(quantize(source, tmp_path / "b", "--format", "mlx"))


def test_a_file_with_no_config(tmp_path: Path) -> None:
    model = make_model()
    source = model.save(tmp_path / "source")
    (source / "config.json").unlink()
    decoded = decode_folder(quantize(source / "model.safetensors", tmp_path / "out", "--format", "gptq"))
    name = "model.layers.0.mlp.up_proj.weight"
    assert 0.08 < relative_error(decoded[name], model.tensors[name].values) < 0.15


def test_a_hub_caches_links_are_followed_and_not_passed_on(tmp_path: Path) -> None:
    plain = make_model().save(tmp_path / "plain", shards=2)
    (plain / "tokenizer.json").write_text("{}")
    entry = tmp_path / "models--owner--name"
    snapshot = entry / "snapshots" / ("0" * 40)
    snapshot.mkdir(parents=True)
    (entry / "blobs").mkdir()
    for path in plain.iterdir():
        blob = hashlib.sha256(path.read_bytes()).hexdigest()
        (entry / "blobs" / blob).write_bytes(path.read_bytes())
        (snapshot / path.name).symlink_to(f"../../blobs/{blob}")
    output = quantize(snapshot, tmp_path / "a", "--format", "mlx")
    assert not any(path.is_symlink() for path in output.iterdir())
    assert contents_but_card(output) == contents_but_card(quantize(plain, tmp_path / "b", "--format", "mlx"))


def test_inspect_counts_what_is_stored(tmp_path: Path) -> None:
    model = make_model("granitemoe")
    source = model.save(tmp_path / "source", shards=2)
    parameters = sum(tensor.raw.size for tensor in model.tensors.values())
    found = bitmill_json("inspect", source)
    assert (found["format"], found["family"], found["tensors"]) == ("dense", "granitemoe", len(model.tensors))
    assert (found["parameters"], found["bytes"], found["bits_per_weight"]) == (parameters, 2 * parameters, 16)

    output = quantize(source, tmp_path / "out", "--format", "mlx", "--bits", "3")
    stored = sum(tensor.raw.nbytes for tensor in read_folder(output).values())
    found = bitmill_json("inspect", output)
    assert (found["format"], found["parameters"], found["bytes"]) == ("mlx", parameters, stored)
    assert found["bits_per_weight"] == pytest.approx(8 * stored / parameters, abs=1e-3)
