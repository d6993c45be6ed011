"""`convert`, judged by a decoder that shares no code with bitmill."""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from support.command import bitmill, bitmill_json, quantize, refusal, tight_cap
from support.decoding import decode_folder, stack_experts
from support.editing import edit_tensors
from support.faults import FAULTS
from support.models import FAMILIES, make_model
from support.places import ROOT
from support.tensors import Array, Tensor, differences, read_file, read_folder, relative_error, write_file

FORMATS = ["mlx", "aligned", "autoround", "gptq", "awq", "compressed-tensors", "int4-map", "modelopt", "dense"]
LABELS = {"E": "exact", "r": "rounded", "-": "requantized"}

# From each format's default scheme, to each of FORMATS. docs/convert.md shows the same table.
PAIRS = {
    "mlx": "E E r r r r r - r",
    "aligned": "E E r r r r r - r",
    "autoround": "E E E E E E E - r",
    "gptq": "E E E E E E E - r",
    "awq": "r r E E E E E - r",
    "compressed-tensors": "E E E E E E E - r",
    "int4-map": "r r E E E E E - r",
    "modelopt": "- - - - - r - E r",
}
MATRIX = "model.layers.1.self_attn.o_proj"


def convert(model: Path, output: Path, *options: object) -> dict[str, Any]:
    result = bitmill_json("convert", model, "-o", output, *options)
    assert result["file_bytes"] == sum(p.stat().st_size for p in [*output.glob("*.safetensors"), *output.glob("*.bin")])
    return result


def values_of(folder: Path) -> dict[Any, Array]:
    """Every tensor under a name that does not depend on how experts are stored."""
    arrays = decode_folder(folder)
    others = {name: array for name, array in arrays.items() if ".experts." not in name and ".switch_mlp." not in name}
    return {**others, **stack_experts(arrays)}


@pytest.fixture(scope="module")
def sources(tmp_path_factory: pytest.TempPathFactory) -> dict[str, Path]:
    root = tmp_path_factory.mktemp("sources")
    model = make_model("qwen3_moe").save(root / "float")
    return {name: quantize(model, root / name, "--format", name) for name in PAIRS}


@pytest.mark.sampled
@pytest.mark.parametrize("target", FORMATS)
@pytest.mark.parametrize("source", PAIRS)
def test_every_pair_of_formats(sources: dict[str, Path], tmp_path: Path, source: str, target: str) -> None:
    expected, output = LABELS[PAIRS[source].split()[FORMATS.index(target)]], tmp_path / "out"
    options = ["--format", target]
    if target == "gptq" and source in ("mlx", "aligned", "awq", "int4-map"):  # experts with zero points
        assert "as uint4" in refusal("convert", sources[source], "-o", output, *options, "--allow-loss")
        options.append("--allow-unsound")
    if expected == "requantized":
        message = refusal("convert", sources[source], "-o", output, *options)
        assert "--allow-loss" in message and "dense" in message and not output.exists()
        options.append("--allow-loss")
    result = convert(sources[source], output, *options)
    assert (result["fidelity"], result["exact"]) == (expected, expected == "exact")
    assert max(result["labels"].values(), key=list(LABELS.values()).index) == expected

    before, after = values_of(sources[source]), values_of(output)
    assert before.keys() == after.keys()
    worst = max(relative_error(after[name], before[name]) for name in before)
    least, most = {"exact": (0, 0), "rounded": (1e-9, 0.01), "requantized": (0.01, 0.2)}[expected]
    assert least <= worst <= most


def test_the_manual_shows_the_tested_table() -> None:
    rows = [line.split("|")[1:-1] for line in (ROOT / "docs/convert.md").read_text().splitlines()]
    shown = {row[0].strip(" `"): [cell.strip() for cell in row[1:]] for row in rows if len(row) == len(FORMATS) + 1}
    words = {"E": "exact", "r": "rounded", "-": "loss"}
    assert [name.strip("`") for name in shown["From"]] == FORMATS
    assert {name: shown[name] for name in PAIRS} == {
        name: [words[c] for c in row.split()] for name, row in PAIRS.items()
    }


@pytest.mark.parametrize("way", ["gptq", "awq", "compressed-tensors", "mlx"])
def test_there_and_back_gives_the_same_tensors(sources: dict[str, Path], tmp_path: Path, way: str) -> None:
    convert(sources["autoround"], tmp_path / "there", "--format", way)
    assert convert(tmp_path / "there", tmp_path / "back", "--format", "autoround")["exact"]
    if way == "mlx":  # which does not say that the codes were symmetric
        assert all(
            np.array_equal(a, decode_folder(tmp_path / "back")[n])
            for n, a in decode_folder(sources["autoround"]).items()
        )
    else:
        assert differences(read_folder(tmp_path / "back"), read_folder(sources["autoround"])) == []


@pytest.mark.sampled
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("way", ["mlx", "aligned"])
def test_dense_undoes_renames_and_stacking(tmp_path: Path, family: str, way: str) -> None:
    model = make_model(family)
    quantize(model.save(tmp_path / "source"), tmp_path / "there", "--format", way, "--scheme", "bf16")
    assert convert(tmp_path / "there", tmp_path / "back", "--format", "dense")["exact"]
    masks = {name for name in model.tensors if name.endswith(".attn.bias") and way == "mlx"}  # mlx-lm makes its own
    assert differences(read_folder(tmp_path / "back"), {n: t for n, t in model.tensors.items() if n not in masks}) == []


@pytest.mark.parametrize("family", ["granitemoe", "llama4", "gpt_oss"])
def test_dense_restacks_experts_as_they_were_published(tmp_path: Path, family: str) -> None:
    model = make_model(family)
    how = ["--format", "compressed-tensors", "--bits", "8", *["--allow-unsound"] * (family == "gpt_oss")]
    quantize(model.save(tmp_path / "source"), tmp_path / "there", *how)
    convert(tmp_path / "there", tmp_path / "back", "--format", "dense")
    found = read_folder(tmp_path / "back")
    assert found.keys() == model.tensors.keys()
    assert max(relative_error(found[name].values, tensor.values) for name, tensor in model.tensors.items()) < 0.02
    assert "quantization_config" not in json.loads((tmp_path / "back/config.json").read_text())


def test_dense_is_exact_in_f32(sources: dict[str, Path], tmp_path: Path) -> None:
    assert convert(sources["awq"], tmp_path / "out", "--format", "dense", "--dtype", "f32")["exact"]
    assert np.array_equal(
        values_of(tmp_path / "out")[f"{MATRIX}.weight"], values_of(sources["awq"])[f"{MATRIX}.weight"]
    )


def test_fewer_bits_and_larger_groups_fit_in_more_and_smaller(tmp_path: Path) -> None:
    source = quantize(
        make_model().save(tmp_path / "float"), tmp_path / "source", "--format", "gptq", "--scheme", "int3-channel"
    )
    result = convert(source, tmp_path / "out", "--format", "mlx")
    assert (result["exact"], result["scheme"]) == (True, "affine3-g128")
    assert convert(source, tmp_path / "awq", "--format", "awq")["exact"]
    for folder in ("out", "awq"):
        assert np.array_equal(
            decode_folder(tmp_path / folder)[f"{MATRIX}.weight"], decode_folder(source)[f"{MATRIX}.weight"]
        )


def edited(source: Path, copy: Path, name: str, values: Array) -> Path:
    shutil.copytree(source, copy)
    tensors = read_file(source / "model.safetensors")
    tensors[name] = Tensor.of(values, tensors[name].dtype)
    write_file(copy / "model.safetensors", tensors, {"format": "mlx"} if "biases" in name else None)
    return copy


def test_a_bias_that_is_no_whole_zero_point_is_found_while_converting(sources: dict[str, Path], tmp_path: Path) -> None:
    parts = read_folder(sources["mlx"])
    biases = parts[f"{MATRIX}.biases"].values.copy()
    biases[5, 1] += parts[f"{MATRIX}.scales"].values[5, 1] / 2
    source = edited(sources["mlx"], tmp_path / "source", f"{MATRIX}.biases", biases)
    message = refusal("convert", source, "-o", tmp_path / "out", "--format", "awq")
    assert MATRIX in message and "aligned" in message and not (tmp_path / "out").exists()

    result = convert(source, tmp_path / "out", "--format", "awq", "--allow-loss")
    assert [name for name, label in result["labels"].items() if label == "requantized"] == [f"{MATRIX}.qweight"]
    assert any(warning.startswith("1 rows") for warning in result["warnings"])


def test_unequal_tensor_scales_in_a_unit_are_a_loss(sources: dict[str, Path], tmp_path: Path) -> None:
    name = "model.layers.0.self_attn.k_proj.weight_scale_2"
    source = edited(sources["modelopt"], tmp_path / "source", name, read_folder(sources["modelopt"])[name].values * 0.7)
    assert "fused" in refusal("convert", source, "-o", tmp_path / "out", "--format", "modelopt")
    assert convert(source, tmp_path / "out", "--format", "modelopt", "--allow-loss")["fidelity"] == "requantized"
    assert read_folder(tmp_path / "out")[name] == read_folder(sources["modelopt"])[name]
    warnings = bitmill_json("quantize", source, "-o", tmp_path / "again", "--format", "modelopt")["warnings"]
    assert any("unequal tensor scales" in warning for warning in warnings)
    weight = name.removesuffix("_scale_2")
    assert relative_error(decode_folder(tmp_path / "out")[weight], decode_folder(source)[weight]) < 0.05


def test_a_scale_that_is_not_finite_is_not_passed_on(sources: dict[str, Path], tmp_path: Path) -> None:
    scales = read_folder(sources["gptq"])[f"{MATRIX}.scales"].values.copy()
    scales[1, 7] = np.nan
    source = edited(sources["gptq"], tmp_path / "source", f"{MATRIX}.scales", scales)
    message = refusal("convert", source, "-o", tmp_path / "out", "--format", "awq")
    assert MATRIX in message and "NaN at [7, 128]" in message


def test_parts_agree_on_the_worst_label(sources: dict[str, Path], tmp_path: Path) -> None:
    scales = read_folder(sources["compressed-tensors"])[
        name := "model.layers.0.self_attn.q_proj.weight_scale"
    ].values.copy()
    scales[0, 0] = 1.1e-6  # between two of F16's subnormal numbers
    source = edited(sources["compressed-tensors"], tmp_path / "source", name, scales)
    for part in ("1/2", "2/2"):
        result = bitmill_json("convert", source, "-o", tmp_path / "out", "--format", "gptq", "--part", part)
    assert (result["complete"], result["fidelity"], result["labels"]) == (True, "rounded", None)


def test_a_float_model_is_sent_to_quantize(tmp_path: Path) -> None:
    source = make_model().save(tmp_path / "source")
    assert "bitmill quantize" in refusal("convert", source, "-o", tmp_path / "out", "--format", "gptq")
    assert "--format" in refusal("convert", source, "-o", tmp_path / "out", status=2)


def made(folder: Path, *options: object) -> Path:
    return quantize(make_model().save(folder / "float"), folder / "source", "--format", *options)


@pytest.mark.parametrize("job", ["convert --format awq", "convert --format dense", "quantize --format mlx"])
def test_zero_points_that_vary_under_a_symmetric_label_are_not_dropped(tmp_path: Path, job: str) -> None:
    source, _, faulty = FAULTS["not symmetric"].make(tmp_path)
    command, *options = job.split()
    assert '"sym"' in refusal(command, faulty, "-o", tmp_path / "out", *options)
    assert "V3" in {
        finding["kind"] for finding in bitmill_json("check", faulty, "--source", source, status=1)["findings"]
    }


def test_activation_order_that_is_not_declared_is_named(tmp_path: Path) -> None:
    source = made(tmp_path, "gptq", "--group-size", 32)
    with edit_tensors(source) as tensors:
        np.random.default_rng(0).shuffle(tensors[f"{MATRIX}.g_idx"].raw)
    message = refusal("convert", source, "-o", tmp_path / "out", "--format", "awq", "--allow-loss")
    assert MATRIX in message and "desc_act" in message


@pytest.mark.parametrize("value", [0, -1, np.nan])
@pytest.mark.parametrize("part", ["input_scale", "weight_scale_2"])
def test_an_unusable_scale_of_a_whole_tensor_is_not_passed_on(tmp_path: Path, part: str, value: float) -> None:
    source = made(tmp_path, "modelopt", "--scheme", "nvfp4-a4", "--windows", 2, "--window", 32)
    with edit_tensors(source) as tensors:
        tensors[f"{MATRIX}.{part}"].raw[...] = value
    assert f"{MATRIX}.{part}" in refusal("convert", source, "-o", tmp_path / "out", "--format", "compressed-tensors")


@pytest.mark.parametrize("dtype", ["f16", "f32"])
def test_a_third_of_a_step_is_more_than_the_last_bit_of_a_finer_type(tmp_path: Path, dtype: str) -> None:
    source = made(tmp_path, "mlx", "--bits", 8, "--dtype", dtype)
    assert convert(source, tmp_path / "whole", "--format", "compressed-tensors")["fidelity"] == "rounded"
    with edit_tensors(source) as tensors:
        tensors[f"{MATRIX}.biases"].raw[...] += tensors[f"{MATRIX}.scales"].raw / 3
    assert "--allow-loss" in refusal("convert", source, "-o", tmp_path / "out", "--format", "compressed-tensors")


@pytest.mark.parametrize("wide", ["q_proj", "v_proj"])
def test_a_unit_takes_its_most_bits_and_its_smallest_group(tmp_path: Path, wide: str) -> None:
    source = made(tmp_path, "mlx", "--scheme", "affine4-g32", "--set", f"*.{wide}=affine8-g64")
    assert convert(source, tmp_path / "out", "--format", "compressed-tensors")["fidelity"] == "rounded"
    before, after = decode_folder(source), decode_folder(tmp_path / "out")
    assert max(relative_error(after[name], before[name]) for name in before) < 0.01


def test_a_change_to_activations_is_said(tmp_path: Path) -> None:
    source = made(tmp_path, "compressed-tensors", "--scheme", "int8-channel:dynamic")
    for target, said in (("gptq", True), ("compressed-tensors", False)):
        assert ("activations" in bitmill("convert", source, "-o", tmp_path / target, "--format", target).stderr) == said


def test_a_part_of_quantize_is_no_part_of_a_conversion(sources: dict[str, Path], tmp_path: Path) -> None:
    """Only `convert` records what it loses, so the whole would be called exact unseen."""
    job = (sources["compressed-tensors"], "-o", tmp_path / "out", "--format", "gptq", "--part")
    bitmill("quantize", *job, "1/2")
    assert "another source, recipe, text or options" in refusal("convert", *job, "2/2")


@pytest.mark.parametrize("expert", [0, 2])
def test_an_expert_without_its_input_scale_is_sent_to_be_mended(tmp_path: Path, expert: int) -> None:
    _, source, _ = FAULTS["no input scale"].make(tmp_path)
    module = f"model.layers.1.mlp.experts.{expert}.gate_proj"
    with edit_tensors(source) as tensors:
        del tensors[f"{module}.input_scale"]
    job = ("convert", source, "-o", tmp_path / "out", "--format", "compressed-tensors")
    assert f"{module} has no input scale" in refusal(*job)
    if expert:  # the unit follows its first member, which has a scale
        assert "1.0 in their place" in refusal(*job, "--allow-loss")
    else:
        assert "static_scales" in bitmill_json(*job, "--allow-loss")


@pytest.mark.parametrize(("bits", "demand"), [(3, "--runtime vllm"), (4, "--tp 4")])
def test_a_scheme_is_found_that_loads_and_holds_the_values(tmp_path: Path, bits: int, demand: str) -> None:
    source = made(tmp_path, "gptq", "--bits", bits)
    result = convert(source, tmp_path / "out", "--format", "gptq", *demand.split())
    assert result["exact"] and bitmill_json("check", tmp_path / "out", *demand.split())["errors"] == 0
    before, after = decode_folder(source), decode_folder(tmp_path / "out")
    assert all(np.array_equal(after[name], before[name]) for name in before)


@pytest.mark.parametrize("job", ["convert", "quantize"])
@pytest.mark.parametrize("name", ["no expert", "no projection", "no layer", "no head", "no final norm"])
def test_a_source_that_lacks_a_module_is_refused(tmp_path: Path, name: str, job: str) -> None:
    _, sound, faulty = FAULTS[name].make(tmp_path)
    assert "incomplete" not in bitmill(job, sound, "-o", tmp_path / "whole", "--format", "dense").stderr
    command = (job, faulty, "-o", tmp_path / "out", "--format", "dense")
    said = refusal(*command)
    assert "is incomplete" in said and FAULTS[name].tensor in said and not (tmp_path / "out").exists()
    assert FAULTS[name].tensor in bitmill_json(*command, "--allow-unsound")["unsound"][0]


LARGE = "model.layers.1.mlp.down_proj"


def with_large_matrix(folder: Path, *options: object) -> Path:
    """It takes several writes, and between GPTQ and AWQ goes in bands, of which the last are short both ways."""
    model = make_model().free_form()
    model.put(f"{LARGE}.weight", model.draw(1056, 2304))
    return quantize(model.save(folder / "float"), folder / "source", "--format", *options)


@pytest.mark.parametrize(
    ("made_as", "target"),
    [
        ("gptq", "awq"),
        ("gptq", "compressed-tensors"),
        ("awq --group-size 32", "gptq"),
        ("gptq --scheme int3-g64", "awq"),
        ("gptq --scheme uint8-g256", "autoround"),
        ("gptq --scheme int3-g128", "gptq --runtime vllm"),  # whose codes move
        ("gptq", "gptq --tp 4"),  # whose groups are split
    ],
)
def test_a_large_matrix_converts_alike_on_any_threads_and_memory(tmp_path: Path, made_as: str, target: str) -> None:
    source = with_large_matrix(tmp_path, *made_as.split())
    for name, limits in (("a", "--threads 4"), ("b", f"--threads 1 --memory {tight_cap(16)}")):
        assert convert(source, tmp_path / name, "--format", *target.split(), *limits.split())["exact"]
    assert differences(read_folder(tmp_path / "a"), read_folder(tmp_path / "b")) == []
    assert np.array_equal(decode_folder(tmp_path / "a")[f"{LARGE}.weight"], decode_folder(source)[f"{LARGE}.weight"])


@pytest.mark.parametrize(("part", "value", "said"), [("g_idx", 0, "desc_act"), ("scales", np.inf, "at [1055, 2176]")])
def test_a_fault_in_the_last_band_is_named(tmp_path: Path, part: str, value: float, said: str) -> None:
    source = with_large_matrix(tmp_path, "gptq")
    with edit_tensors(source) as tensors:
        tensors[f"{LARGE}.{part}"].raw.reshape(-1)[-1] = value
    assert said in refusal("convert", source, "-o", tmp_path / "out", "--format", "awq")


@pytest.mark.parametrize(("octaves", "label"), [(12, "exact"), (30, "requantized")])
def test_mxfp4_becomes_nvfp4(tmp_path: Path, octaves: int, label: str) -> None:
    """With a group of zeros, a fused neighbour that sets the tensor scale, and one row far below the rest."""
    model, name = make_model(), "model.layers.0.mlp.up_proj.weight"
    weights = model.tensors[name].values / 2
    weights[0, :32] = 0
    weights[1] /= 2**octaves
    model.put(name, weights)
    source = quantize(
        model.save(tmp_path / "float"), tmp_path / "source", "--format=compressed-tensors", "--scheme=mxfp4"
    )
    line = ["convert", source, "-o", tmp_path / "out", "--format", "modelopt"]
    if label != "exact":
        assert "18 octaves" in refusal(*line)
        line.append("--allow-loss")
    assert bitmill_json(*line)["fidelity"] == label
    before, after = decode_folder(source), decode_folder(tmp_path / "out")
    changed = {(key, int(row)) for key in before for row in np.nonzero(before[key] != after[key])[0]}
    assert changed == (set() if label == "exact" else {(name, 1)})
    assert bitmill_json("check", tmp_path / "out", "--source", source)["errors"] == 0
