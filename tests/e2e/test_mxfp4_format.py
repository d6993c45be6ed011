"""gpt-oss in the layout of its release: stacks of MXFP4 experts, with the rows of gate and up in turn."""

from pathlib import Path

import numpy as np
import pytest

from support.command import bitmill, bitmill_json, quantize, refusal
from support.editing import to_mxfp4
from support.folders import contents_but_card, read_json
from support.forward import lively_model, save_ids
from support.models import EXPERTS, LAYERS, make_model
from support.tensors import Array, Tensor, differences, read_folder

BLOCKS = [f"model.layers.{layer}.mlp.experts" for layer in range(LAYERS)]
ONE_BY_ONE = ("--format", "compressed-tensors", "--allow-unsound")
ONLY_EXPERTS = ("--scheme", "mxfp4", "--set", "attention=keep")
MANIFEST = {
    "modules_to_not_convert": [
        "model.embed_tokens",
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "lm_head",
    ],
    "quant_method": "mxfp4",
}


@pytest.fixture
def source(tmp_path: Path) -> Path:
    return lively_model("gpt_oss").save(tmp_path / "source")


@pytest.fixture
def release(tmp_path: Path) -> Path:
    model = make_model("gpt_oss")
    model.config["quantization_config"] = MANIFEST
    for stack in [f"{block}.{name}" for block in BLOCKS for name in ("gate_up_proj", "down_proj")]:
        blocks, scales, _ = to_mxfp4(model.tensors.pop(stack).values.swapaxes(1, 2))
        model.tensors |= {f"{stack}_blocks": Tensor.of(blocks, "U8"), f"{stack}_scales": Tensor.of(scales, "U8")}
    return model.save(tmp_path / "release")


def restacked(singles: dict[str, Tensor], floats: dict[str, Tensor]) -> dict[str, Tensor]:
    """The float model with the codes of a compressed-tensors one in place of its experts' matrices."""
    tensors = dict(floats)
    for block in BLOCKS:
        for stack, members in (("gate_up_proj", ("gate", "up")), ("down_proj", ("down",))):
            experts, inputs, outputs = tensors.pop(f"{block}.{stack}").shape
            for suffix, part, last in (("blocks", "weight_packed", (16,)), ("scales", "weight_scale", ())):
                rows = [[singles[f"{block}.{e}.{name}_proj.{part}"].raw for name in members] for e in range(EXPERTS)]
                woven: Array = np.array(rows).swapaxes(1, 2).reshape(experts, outputs, inputs // 32, *last)
                tensors[f"{block}.{stack}_{suffix}"] = Tensor.of(woven, "U8")
    return tensors


@pytest.mark.parametrize("stored", ["as-published", "apart"])
@pytest.mark.parametrize("rounding", ["nearest", "search", "weighted", "tuned"])
def test_every_rounding_gives_the_codes_of_single_experts(
    rounding: str, stored: str, source: Path, tmp_path: Path
) -> None:
    floats = read_folder(source)
    if stored == "apart":
        source = quantize(source, tmp_path / "apart", "--format", "mlx", "--scheme", "bf16")
    how: list[object] = ["--rounding", rounding]
    if rounding in ("weighted", "tuned"):
        save_ids(tmp_path / "text.jsonl", 12, 32)
        how += ["--text", tmp_path / "text.jsonl", "--windows", 8, "--window", 32]
    singles = read_folder(quantize(source, tmp_path / "singles", *ONE_BY_ONE, *ONLY_EXPERTS, *how))
    output = quantize(source, tmp_path / "out", "--format", "mxfp4", *how)
    assert not differences(read_folder(output), restacked(singles, floats))


@pytest.mark.parametrize("runtime", ["vllm", "sglang", "transformers"])
def test_a_runtime_implies_it(runtime: str, source: Path, tmp_path: Path) -> None:
    output = quantize(source, tmp_path / "out", "--runtime", runtime)
    assert read_json(output / "config.json")["quantization_config"] == MANIFEST
    assert bitmill_json("inspect", output)["format"] == "mxfp4"
    assert not bitmill_json("check", output, "--runtime", runtime, "--source", source, "--tp", 4)["findings"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--scheme mxfp4", "mxfp4"),
        ("--target-bpw 8", "mxfp4"),
        ("--set head=bf16", "mxfp4"),
        ("--set expert=bf16", "compressed-tensors"),
        ("--scheme fp8-channel --set expert=keep", "compressed-tensors"),
    ],
)
def test_it_is_implied_only_where_it_holds_what_is_asked(options: str, expected: str, source: Path) -> None:
    assert bitmill_json("plan", source, "--runtime", "vllm", *options.split())["format"] == expected


def test_a_release_passes_through_unchanged(release: Path, tmp_path: Path) -> None:
    assert not differences(read_folder(quantize(release, tmp_path / "out", "--runtime", "vllm")), read_folder(release))


@pytest.mark.parametrize("way", [("--format", "mlx"), ONE_BY_ONE], ids=["mlx", "compressed-tensors"])
def test_conversion_there_and_back_is_exact(way: tuple[str, ...], release: Path, tmp_path: Path) -> None:
    bitmill("convert", release, "-o", tmp_path / "there", *way)
    bitmill("convert", tmp_path / "there", "-o", tmp_path / "back", "--runtime", "vllm")
    assert not differences(read_folder(tmp_path / "back"), read_folder(release))


def test_the_release_as_a_recipe_gives_its_layout_where_the_family_has_it(
    source: Path, release: Path, tmp_path: Path
) -> None:
    assert bitmill_json("plan", source, "--recipe", release)["format"] == "mxfp4"
    other = make_model("mixtral").save(tmp_path / "other")
    assert bitmill_json("plan", other, "--recipe", release / "config.json")["format"] == "compressed-tensors"
    assert "--format compressed-tensors --scheme mxfp4" in refusal("plan", other, "--format", "mxfp4")


def test_parts_and_a_saved_plan_give_the_same_files(source: Path, tmp_path: Path) -> None:
    whole = contents_but_card(quantize(source, tmp_path / "whole", "--runtime", "vllm"))
    for part in ("2/3", "1/3", "3/3"):
        bitmill("quantize", source, "-o", tmp_path / "parts", "--runtime", "vllm", "--part", part)
    assert contents_but_card(tmp_path / "parts") == whole
    bitmill("plan", source, "--runtime", "vllm", "-o", tmp_path / "plan.json")
    assert contents_but_card(quantize(source, tmp_path / "again", "--recipe", tmp_path / "plan.json")) == whole


def test_eval_sees_the_same_model_as_in_single_experts(source: Path, tmp_path: Path) -> None:
    save_ids(tmp_path / "text.jsonl", 2, 32)
    stacked = quantize(source, tmp_path / "stacked", "--format", "mxfp4")
    singles = quantize(source, tmp_path / "singles", *ONE_BY_ONE, *ONLY_EXPERTS)
    scores = bitmill_json(
        "eval", source, stacked, singles, "--text", tmp_path / "text.jsonl", "--window", 32, "--windows", 2
    )["models"]
    assert scores[0]["perplexity"] != scores[1]["perplexity"] == scores[2]["perplexity"]


@pytest.mark.parametrize("runtime", ["vllm", "sglang"])
@pytest.mark.parametrize("layout", ["compressed-tensors", "gptq", "awq", "autoround", "modelopt"])
def test_single_experts_are_refused(layout: str, runtime: str, source: Path, tmp_path: Path) -> None:
    output = tmp_path / "out"
    message = refusal("quantize", source, "-o", output, "--format", layout, "--runtime", runtime)
    assert "this would load: --format mxfp4 --scheme mxfp4" in message
    quantize(source, output, "--format", layout, "--allow-unsound")
    checked = bitmill("check", output, "--runtime", runtime, status=None)
    assert checked.returncode and "only in stacks" in checked.stdout


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--set *.layers.0.mlp.experts*=bf16", "every layer's experts or none"),
        ("--set attention=mxfp4", "routed experts and nothing else"),
        ("--dtype f16", "--dtype bf16"),
    ],
)
def test_what_its_loaders_lack_is_refused(options: str, cause: str, source: Path, tmp_path: Path) -> None:
    assert cause in refusal("quantize", source, "-o", tmp_path / "out", "--format", "mxfp4", *options.split())
