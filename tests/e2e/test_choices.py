"""--bits, --group-size, --set, --drop and --dtype."""

import shlex
from pathlib import Path

import pytest

from support.command import bitmill, bitmill_json, quantize, refusal
from support.decoding import decode_folder, split_modules
from support.folders import read_json
from support.models import HIDDEN, make_model
from support.tensors import Tensor, read_folder, relative_error

MATRIX = "model.layers.1.mlp.down_proj"


def schemes(source: Path, *options: str) -> dict[str, str]:
    return {module["name"]: module["scheme"] for module in bitmill_json("plan", source, *options)["modules"]}


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("format_name", "bits"),
    [*(("mlx", bits) for bits in (2, 3, 4, 5, 6, 8)), *((f, b) for f in ("autoround", "gptq") for b in (2, 3, 4, 8))],
)
@pytest.mark.parametrize("group_size", [32, 128])
def test_each_width_has_its_size_and_its_error(tmp_path: Path, format_name: str, bits: int, group_size: int) -> None:
    model = make_model()
    options = ["--format", format_name, "--bits", bits, "--group-size", group_size]
    output = quantize(model.save(tmp_path / "source"), tmp_path / "out", *options)
    weights, parts = model.tensors[f"{MATRIX}.weight"].values, split_modules(read_folder(output))[0][MATRIX]
    assert parts["weight" if format_name == "mlx" else "qweight"].raw.nbytes * 8 == weights.size * bits
    assert parts["scales"].raw.size * group_size == weights.size
    # Rounding to a grid of step s leaves an error of s / sqrt(12), and the grid spans 4 to 8 deviations.
    # At 8 bits, the rounding of a BF16 scale adds to it.
    steps = relative_error(decode_folder(output)[f"{MATRIX}.weight"], weights) * 12**0.5 * 2**bits
    assert 4 < steps < (9.5 if (format_name, bits) == ("mlx", 8) else 8)


def test_selectors_are_roles_globs_or_expressions_and_the_last_wins(tmp_path: Path) -> None:
    source = make_model().save(tmp_path / "source")
    rules = ["mlp=affine3-g32", "*.layers.1.mlp.down_proj=affine6-g128", r"re:.*\.0\.self_attn\.[vo]_proj=affine8-g64"]
    options = ["--format", "mlx", *(word for rule in [*rules, "head=keep"] for word in ("--set", rule))]
    chosen = schemes(source, *options)
    assert chosen["model.layers.0.mlp.down_proj"] == chosen["model.layers.1.mlp.up_proj"] == "affine3-g32"
    assert chosen[MATRIX] == "affine6-g128"
    assert chosen["model.layers.0.self_attn.v_proj"] == chosen["model.layers.0.self_attn.o_proj"] == "affine8-g64"
    assert chosen["model.layers.0.self_attn.q_proj"] == chosen["model.layers.1.self_attn.o_proj"] == "affine4-g64"
    assert chosen["lm_head"] == "keep"

    output = quantize(source, tmp_path / "out", *options)
    declared, (modules, _) = read_json(output / "config.json")["quantization"], split_modules(read_folder(output))
    assert modules.keys() == chosen.keys() - {"lm_head"}
    for name in modules:
        setting = declared.get(name, declared)
        assert f"affine{setting['bits']}-g{setting['group_size']}" == chosen[name]


def test_a_rule_for_one_member_widens_its_unit_and_nothing_else(tmp_path: Path) -> None:
    source = make_model("qwen3_moe").save(tmp_path / "source")
    for selector, unit in {"*.0.self_attn.q_proj": ".0.self_attn.", "*.0.mlp.experts.2.*": ".0.mlp.experts."}.items():
        options = ["--format", "autoround", "--set", f"{selector}=int8-g128"]
        assert any(unit.strip(".") in warning for warning in bitmill_json("plan", source, *options)["warnings"])
        chosen = schemes(source, *options)
        members = {name for name in chosen if unit in name and "o_proj" not in name}
        assert len(members) >= 3
        assert {name for name, scheme in chosen.items() if scheme == "int8-g128"} == members


def test_a_selector_that_matches_nothing_is_reported(tmp_path: Path) -> None:
    source = make_model().save(tmp_path / "source")
    for option in (["--set", "*.dwon_proj=affine8-g64"], ["--drop", "*.dwon_proj"]):
        assert "dwon_proj" in bitmill("plan", source, "--format", "mlx", *option, status=None).stderr


@pytest.mark.parametrize("selector", ["vision", "model.visual.*", r"re:model\.visual\..*"])
def test_drop_removes_modules_with_all_their_tensors(tmp_path: Path, selector: str) -> None:
    model = make_model()
    names = set(model.tensors)
    model.linear("model.visual.blocks.0.attn.qkv", HIDDEN, HIDDEN)
    model.put("model.visual.blocks.0.attn.qkv.bias", model.draw(HIDDEN))
    model.norm("model.visual.blocks.0.norm1")
    output = quantize(model.save(tmp_path / "source"), tmp_path / "out", "--format", "gptq", "--drop", selector)
    assert decode_folder(output).keys() == names


@pytest.mark.parametrize("format_name", ["mlx", "autoround", "compressed-tensors", "dense"])
@pytest.mark.parametrize(("source_type", "wanted", "spelt"), [("F32", "BF16", "bfloat16"), ("BF16", "F16", "float16")])
def test_dtype_casts_the_floats(tmp_path: Path, format_name: str, source_type: str, wanted: str, spelt: str) -> None:
    model = make_model("llama", source_type).free_form()
    model.put("model.layers.0.self_attn.A_log", model.draw(4), "F32")
    options = ["--format", format_name, "--dtype", wanted.lower()]
    output = quantize(model.save(tmp_path / "source"), tmp_path / "out", *options)
    tensors = read_folder(output)
    assert tensors.pop("model.layers.0.self_attn.A_log") == model.tensors["model.layers.0.self_attn.A_log"]
    assert tensors["model.norm.weight"] == Tensor.of(model.tensors["model.norm.weight"].values, wanted)
    assert source_type not in {tensor.dtype for tensor in tensors.values()}
    assert read_json(output / "config.json")["torch_dtype"] == spelt


def test_a_value_too_large_for_the_dtype_is_refused(tmp_path: Path) -> None:
    model = make_model()
    model.put("model.norm.weight", model.draw(HIDDEN) + 1e6)
    source = model.save(tmp_path / "source")
    assert "model.norm.weight" in refusal(
        "quantize", source, "-o", tmp_path / "out", "--format", "mlx", "--dtype", "f16"
    )


def test_a_default_group_is_lowered_with_a_note_and_a_given_one_is_refused(tmp_path: Path) -> None:
    model = make_model().free_form()
    for part, shape in {"gate": (576, HIDDEN), "up": (576, HIDDEN), "down": (HIDDEN, 576)}.items():
        model.linear(f"model.layers.1.mlp.{part}_proj", *shape)
    source = model.save(tmp_path / "source")
    assert schemes(source, "--format", "autoround")[MATRIX] == "int4-g64"
    assert "64" in bitmill("plan", source, "--format", "autoround").stderr
    for given in (["--group-size", "128"], ["--scheme", "int4-g128"], ["--set", "mlp=int4-g128"]):
        message = refusal("quantize", source, "-o", tmp_path / "out", "--format", "autoround", *given)
        assert all(word in message for word in (MATRIX, "576", "128"))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("options", ["mlx --bits 7", "awq --bits 3", "gptq --scheme nvfp4", "mlx --group-size 16"])
def test_a_scheme_that_the_format_lacks_is_refused(tmp_path: Path, options: str) -> None:
    run = bitmill("plan", make_model().save(tmp_path / "source"), "--format", *options.split(), status=None)
    assert run.returncode in (1, 2)
    assert options.split()[0] in run.stderr


@pytest.mark.parametrize(("family", "role"), [("gpt2", "attention"), ("granitemoe", "expert")])
def test_decoded_values_are_not_written_in_a_layout_that_loaders_misread(
    tmp_path: Path, family: str, role: str
) -> None:
    source = make_model(family).save(tmp_path / "source")
    assert "convert the result" in refusal("plan", source, "--format", "dense", "--set", f"{role}=int4-g32:decoded")


def test_a_head_that_mlx_lm_normalises_stays_in_float(tmp_path: Path) -> None:
    model = make_model()
    model.config["norm_head"] = True
    assert schemes(model.save(tmp_path / "source"), "--format", "mlx")["lm_head"] == "keep"


def test_matrices_in_f32_on_purpose_stay_so_and_do_not_set_the_models_type(tmp_path: Path) -> None:
    model, router = make_model("mixtral").free_form(), "model.layers.0.block_sparse_moe.gate.weight"
    model.put(router, model.draw(64, HIDDEN), "F32")
    packed = quantize(model.save(tmp_path / "source"), tmp_path / "packed", "--format", "mlx")
    assert read_folder(quantize(packed, tmp_path / "dense", "--format", "dense"))[router] == model.tensors[router]
    assert read_folder(quantize(packed, tmp_path / "gptq", "--format", "gptq"))["lm_head.weight"].dtype == "BF16"


def test_dtype_is_named_in_every_section_of_the_config(tmp_path: Path) -> None:
    model = make_model("llama4")
    model.config["vision_config"]["dtype"] = "bfloat16"
    output = quantize(model.save(tmp_path / "source"), tmp_path / "out", "--format", "dense", "--dtype", "f16")
    assert read_json(output / "config.json")["vision_config"]["dtype"] == "float16"


def test_the_advice_for_a_value_too_large_works(tmp_path: Path) -> None:
    model = make_model()
    model.put("model.norm.weight", model.draw(HIDDEN) + 1e6)
    source, options = model.save(tmp_path / "source"), ["--format", "mlx", "--dtype", "f16"]
    advice = refusal("quantize", source, "-o", tmp_path / "out", *options).split("spare it with")[1]
    quantize(source, tmp_path / "out", *options, *shlex.split(advice))


def test_a_width_that_the_format_lacks_is_refused_beside_a_recipe(tmp_path: Path) -> None:
    source = make_model("qwen3_moe").save(tmp_path / "source")
    recipe = quantize(source, tmp_path / "recipe", "--format", "mlx")
    assert "affine7" in refusal("plan", source, "--recipe", recipe, "--bits", 7, status=2)


@pytest.mark.parametrize(("selector", "warned"), [("head", True), ("*.experts.1.*", True), ("vision", False)])
def test_dropping_what_the_config_still_describes_is_warned_of(tmp_path: Path, selector: str, warned: bool) -> None:
    source = make_model("llama4").save(tmp_path / "source")
    assert ("random weights" in bitmill("plan", source, "--format", "gptq", "--drop", selector).stderr) == warned


def test_an_embedding_is_packed_only_where_it_would_load(tmp_path: Path) -> None:
    model, options = make_model(), ["--format", "compressed-tensors", "--set", "embedding=int8-g128"]
    untied = (model.save(tmp_path / "untied"), *options, "--runtime", "transformers")
    assert "embedding" in refusal("quantize", *untied, "-o", tmp_path / "out")
    model.config["tie_word_embeddings"] = True
    model.tensors["lm_head.weight"] = model.tensors["model.embed_tokens.weight"]
    assert "tied" in refusal("plan", model.save(tmp_path / "tied"), *options).replace(str(tmp_path / "tied"), "")


@pytest.mark.parametrize(("source_type", "wanted"), [("BF16", "f16"), ("F16", "bf16"), ("F32", "bf16")])
def test_infinite_bounds_survive_a_cast(tmp_path: Path, source_type: str, wanted: str) -> None:
    model, bounds = make_model(dtype=source_type).free_form(), [float("-inf"), 0.5, float("inf")]
    model.tensors["model.bounds"] = Tensor.of(bounds, source_type)
    output = quantize(model.save(tmp_path / "source"), tmp_path / "out", "--format", "mlx", "--dtype", wanted)
    assert read_folder(output)["model.bounds"] == Tensor.of(bounds, wanted.upper())


def test_two_different_float_types_are_wrong_usage(tmp_path: Path) -> None:
    options = ["--format", "dense", "--scheme", "bf16", "--dtype", "f16"]
    assert "give one" in refusal("plan", make_model().save(tmp_path / "source"), *options, status=2)


def test_gpt2s_stored_head_stays_out_of_mlx(tmp_path: Path) -> None:
    model = make_model("gpt2")
    model.tensors["lm_head.weight"] = model.tensors["wte.weight"]
    output = quantize(model.save(tmp_path / "source"), tmp_path / "out", "--format", "mlx")
    assert not [name for name in read_folder(output) if "lm_head" in name]
