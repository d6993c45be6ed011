"""`--target-size` and `--target-bpw`."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from support.command import bitmill, bitmill_json, quantize, refusal
from support.gguf_files import source as gguf_source
from support.models import DENSE_WIDTH, HIDDEN, VOCABULARY, make_model

MEASURING = ["--window", 32, "--windows", 4]


@pytest.fixture(scope="module")
def moe(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return make_model("qwen3_moe").save(tmp_path_factory.mktemp("moe") / "source")


@pytest.fixture(scope="module")
def text(tmp_path_factory: pytest.TempPathFactory) -> Path:
    path = tmp_path_factory.mktemp("text") / "ids.jsonl"
    path.write_text(json.dumps({"input_ids": np.random.default_rng(0).integers(VOCABULARY, size=1024).tolist()}))
    return path


def schemes(plan: dict[str, Any]) -> dict[str, str]:
    return {module["name"]: module["scheme"] for module in plan["modules"]}


def bits(scheme: str) -> int:
    return int(found[1]) if (found := re.match(r"\D+(\d)-", scheme)) else 16


@pytest.mark.sampled
@pytest.mark.parametrize(
    "format_name", ["mlx", "aligned", "autoround", "gptq", "awq", "compressed-tensors", "modelopt"]
)
@pytest.mark.parametrize("growth", [1, 1.1, 1.45])
def test_the_files_never_exceed_the_target(moe: Path, tmp_path: Path, format_name: str, growth: float) -> None:
    target = int(bitmill_json("plan", moe, "--format", format_name)["file_bytes"] * growth)
    output = quantize(moe, tmp_path / "out", "--format", format_name, "--target-size", target)
    size = sum(path.stat().st_size for path in [*output.glob("*.safetensors"), *output.glob("weights.bin")])
    assert target * (0.99 if format_name == "mlx" else 0.85) <= size <= target  # two layers leave few choices


@pytest.mark.parametrize("target", [2.8, 3.5, 6])
def test_bits_per_weight_count_every_stored_bit(moe: Path, target: float) -> None:
    plan = bitmill_json("plan", moe, "--format", "mlx", "--target-bpw", target)
    assert 0.99 * target <= 8 * plan["bytes"] / bitmill_json("inspect", moe)["parameters"] <= target


def test_an_impossible_target_names_the_smallest_size(moe: Path) -> None:
    (named,) = re.findall(
        r"smallest possible in mlx is ([\d,]+) bytes", refusal("plan", moe, "--format", "mlx", "--target-size", "10kB")
    )
    smallest = int(named.replace(",", ""))
    assert bitmill_json("plan", moe, "--format", "mlx", "--target-size", smallest)["file_bytes"] == smallest
    assert named in refusal("plan", moe, "--format", "mlx", "--target-size", smallest - 1)


def test_rules_and_candidates_are_respected(moe: Path) -> None:
    options = ["--target-bpw", 4.6, "--candidates", "3,affine6-g32", "--set", "*.q_proj=keep"]
    found = schemes(bitmill_json("plan", moe, "--format", "mlx", *options))
    assert {scheme for name, scheme in found.items() if name.endswith(".q_proj")} == {"keep"}
    assert {scheme for name, scheme in found.items() if not name.endswith((".q_proj", ".gate"))} == {
        "affine3-g64",
        "affine6-g32",
    }


def test_units_stay_whole_and_fit_the_gpus(moe: Path) -> None:
    found = schemes(bitmill_json("plan", moe, "--runtime", "vllm", "--tp", 4, "--target-bpw", 6.5))
    for layer in ("model.layers.0.", "model.layers.1."):
        assert len({found[f"{layer}self_attn.{letter}_proj"] for letter in "qkv"}) == 1
        (experts,) = {scheme for name, scheme in found.items() if name.startswith(f"{layer}mlp.experts")}
        assert experts.endswith("-g32")  # a quarter of 384 inputs


def test_a_real_model_fills_its_target(smol: Path) -> None:
    for target in (64_205_900, 69_154_880):
        size = bitmill_json("plan", smol, "--format", "mlx", "--target-size", target)["file_bytes"]
        assert 0.99 * target <= size <= target


def test_a_bare_width_takes_the_group_that_fits_the_model(smol: Path) -> None:
    options = ["plan", smol, "--format", "gptq", "--target-size", "130MB", "--candidates"]
    assert set(schemes(bitmill_json(*options, "4,8")).values()) == {"int4-g64", "int8-g64", "keep"}
    assert set(schemes(bitmill_json(*options, "4,int8-g128")).values()) == {"int4-g64", "int8-g128", "keep"}


@pytest.mark.parametrize(("format_name", "misfits"), [("compressed-tensors", "q k v"), ("modelopt", "q k v o gate up")])
def test_fp8_blocks_go_only_where_vllm_loads_them(smol: Path, format_name: str, misfits: str) -> None:
    """Its width, 576, is four and a half blocks."""
    options = ["plan", smol, "--runtime", "vllm", "--format", format_name, "--scheme", "fp8-block"]
    found = schemes(bitmill_json(*options, "--target-size", "165MB"))
    blocked = {name.split(".")[-1].removesuffix("_proj") for name, scheme in found.items() if scheme == "fp8-block"}
    assert "down" in blocked and not blocked & set(misfits.split())
    assert "whole blocks" in bitmill_json(*options)["unsound"][0]


def test_a_layer_with_a_window_caches_no_more_than_that(tmp_path: Path) -> None:
    model = make_model()
    model.config |= {"model_type": "novel", "sliding_window": 1024}
    model.config["layer_types"] = ["sliding_attention", "full_attention"]
    options = ("plan", model.save(tmp_path), "--format", "mlx", "--target-bpw", 5)
    plan = bitmill_json(*options)
    assert plan["kv_cache_bytes_per_token"] == 2 * 512 and plan["kv_cache_bytes_at_32768"] == (1024 + 32768) * 512
    assert "17.3 MB for 32,768 tokens" in bitmill(*options).stdout


def test_mlx_has_a_step_between_fp4_and_floats(moe: Path) -> None:
    found = schemes(bitmill_json("plan", moe, "--format", "mlx", "--scheme", "mxfp4", "--target-bpw", 6))
    assert {"mxfp4", "mxfp8"} <= set(found.values())


@pytest.mark.parametrize(
    ("options", "together"),
    [("--runtime transformers", r".*\.experts\."), ("--format int4-map", r".*\.1\.mlp\.experts\.\d+\.down_proj")],
)
def test_experts_are_chosen_for_together(moe: Path, options: str, together: str) -> None:
    for target in (7, 8.3, 9.6, 11):
        found = schemes(bitmill_json("plan", moe, *options.split(), "--target-bpw", target))
        assert len({scheme for name, scheme in found.items() if re.match(together, name)}) == 1


def test_the_summary_leaves_room_for_the_cache(moe: Path) -> None:
    options = ["plan", moe, "--format", "mlx", "--target-size", "2MB"]
    assert (
        bitmill_json(*options)["kv_cache_bytes_per_token"] == 2 * 2 * 2 * 64 * 2
    )  # layers, K and V, heads, width, bytes
    assert "KV cache" in bitmill(*options).stdout


def test_measuring_finds_the_matrix_that_matters(tmp_path: Path, text: Path) -> None:
    model, loud, quiet = make_model(), "model.layers.0.mlp.down_proj", "model.layers.1.mlp.down_proj"
    model.put(f"{loud}.weight", model.tensors[f"{loud}.weight"].values * 16)
    model.put(f"{quiet}.weight", model.tensors[f"{quiet}.weight"].values / 16)
    options = ["plan", model.save(tmp_path / "source"), "--format", "mlx", "--target-bpw", 4.5]
    by_rule, measured = schemes(bitmill_json(*options)), schemes(bitmill_json(*options, "--text", text, *MEASURING))
    assert abs(bits(by_rule[loud]) - bits(by_rule[quiet])) <= 1
    assert bits(measured[loud]) - bits(measured[quiet]) >= 3


def test_what_a_pass_cannot_tell_goes_by_rule(tmp_path: Path, text: Path) -> None:
    """Otherwise these would seem not to matter, and get two bits."""
    model, silenced, coarse = make_model(), "model.layers.0.mlp.up_proj", "model.layers.1.self_attn.o_proj"
    model.put("model.layers.0.mlp.down_proj.weight", np.zeros((HIDDEN, DENSE_WIDTH)))
    options = ["--format", "mlx", "--bits", 8, "--set", f"{coarse}=affine4-g64"]
    source, saved = quantize(model.save(tmp_path / "model"), tmp_path / "source", *options), tmp_path / "saved.json"
    bitmill("plan", source, "--format", "mlx", "--target-bpw", 4, "--measurements", saved, "--text", text, *MEASURING)
    figures = json.loads(saved.read_text())["sensitivity"]
    assert not figures.keys() & {silenced, coarse} and figures["model.layers.1.mlp.up_proj"] > 0


def test_a_measured_plan_beats_the_uniform_one_of_its_size(moe: Path, tmp_path: Path, text: Path) -> None:
    uniform = quantize(moe, tmp_path / "uniform", "--format", "mlx")
    options = [
        "--format",
        "mlx",
        "--target-size",
        (uniform / "model.safetensors").stat().st_size,
        "--rounding",
        "nearest",
    ]
    result = bitmill_json("quantize", moe, "-o", tmp_path / "fitted", *options, "--text", text, *MEASURING)
    plain, fitted = (
        bitmill_json("eval", folder, "--source", moe, "--text", text, "--window", 64)["kl"]
        for folder in (uniform, tmp_path / "fitted")
    )
    assert result["allocator"] == "measured" and fitted < plain
    assert 0.5 < result["predicted_kl"] / fitted < 2
    assert result["measurements"]["rank_correlation"] > 0.5


@pytest.mark.parametrize(
    "module", ["model.layers.0.self_attn.v_proj", "model.layers.1.mlp.experts.down_proj", "lm_head"]
)
def test_a_sensitivity_is_the_kl_of_rounding_that_matrix_alone(tmp_path: Path, text: Path, module: str) -> None:
    """No router follows these. Gradients hold its choices fixed, and so miss the damage of changing them."""
    source = make_model("qwen3_moe" if "experts" in module else "llama").save(tmp_path / "source")
    saved, windows = tmp_path / "measured.json", ["--text", text, "--window", 32, "--windows", 32]
    bitmill(
        "plan", source, "--format", "mlx", "--target-bpw", 4, "--rounding", "nearest", "--measurements", saved, *windows
    )
    only = ["--set", "*=keep", "--set", f"{module.replace('experts.', 'experts.*')}=affine4-g64", "--allow-unsound"]
    kl = bitmill_json(
        "eval", quantize(source, tmp_path / "out", "--format", "mlx", *only), "--source", source, *windows
    )["kl"]
    assert json.loads(saved.read_text())["sensitivity"][module] == pytest.approx(kl, rel=0.35)


@pytest.mark.parametrize("how", ["--rounding search", "--rounding weighted", "--effort fast", "--effort high"])
def test_measurements_are_for_the_jobs_rounding(moe: Path, text: Path, how: str) -> None:
    options = ["plan", moe, "--format", "mlx", "--target-bpw", 4, "--text", text, *MEASURING, *how.split()]
    expected = {"search": "nearest", "weighted": "weighted"}.get(how.split()[1], "tuned")
    assert bitmill_json(*options)["measurements"]["rounding"] == expected


def test_saved_measurements_give_the_same_plan_and_suit_one_model(moe: Path, tmp_path: Path, text: Path) -> None:
    saved = tmp_path / "measured.json"
    options = ["--format", "mlx", "--target-bpw", 4, "--measurements", saved]
    first = bitmill_json("plan", moe, *options, "--text", text, *MEASURING)
    again = bitmill_json("plan", moe, *options)
    assert schemes(again) == schemes(first) and again["measurements"] == first["measurements"]
    assert not any("backward pass" in note for note in again["notes"])
    assert "model.layers.1.mlp.experts.down_proj" in json.loads(saved.read_text())["sensitivity"]
    assert str(saved) in refusal("plan", make_model().save(tmp_path / "other"), *options)
    sibling = make_model("qwen3_moe")
    for name in [name for name in sibling.tensors if "norm" in name]:
        sibling.put(name, sibling.tensors[name].values * 1.5)
    assert "another model" in refusal("plan", sibling.save(tmp_path / "sibling"), *options)

    saved.write_text(json.dumps(json.loads(saved.read_text()) | {"bitmill_measurements": 2}))
    assert "upgrade" in refusal("plan", moe, *options)


@pytest.mark.parametrize(
    "options",
    [
        ["--allocator", "rules"],
        ["--candidates", "3,4"],
        ["--target-size", "2MB", "--target-bpw", 4],
        ["--target-bpw", 4000],
        ["--target-size", "2MB", "--allocator", "optiq"],
        ["--target-size", "2MB", "--candidates", "nvfp4-a4"],
    ],
)
def test_options_that_do_not_go_together(moe: Path, options: list[object]) -> None:
    assert "--" in refusal("plan", moe, "--format", "mlx", *options, status=2)


@pytest.mark.parametrize("format_", ["mlx", "gguf", "compressed-tensors", "gptq"])
@pytest.mark.parametrize("target", ["--target-size 24GB", "--target-bpw 20"])
def test_a_target_that_the_floats_fit_gives_the_widest_codes(tmp_path: Path, format_: str, target: str) -> None:
    source = gguf_source(tmp_path / "source")
    result = bitmill_json("quantize", source, "-o", tmp_path / "out", "--format", format_, *target.split())
    body = {role["scheme"] for role in result["roles"] if role["role"] in ("attention", "mlp")}
    assert result["checked"] and all(re.match(r"(affine|int|q)8", scheme) for scheme in body)
