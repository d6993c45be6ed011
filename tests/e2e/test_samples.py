"""Five published manifests, and configs from the wild, on full-size checkpoints. All of it needs ../shared."""

import json
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import pytest

from support.command import bitmill, bitmill_json, execute, quantize
from support.models import make_model
from support.peaks import made_up_peaks
from support.places import ROOT, shared

# A sample's model, and the fields that name its tool, that tool's settings or a path.
SAMPLES = {
    "autoround-int4": ("trinity-large", {"/autoround_version", "/batch_size", "/low_gpu_mem_usage"}),
    "modelopt-mixed": ("glm-5.3-flash", {"/producer/name", "/producer/version"}),
    "optiq-static": ("llada2-flash", {"/base_model"}),
    "aligned-manifest": ("ming-tts-tiny", set()),
    "int4-map": ("deepseek-v4-flash", set()),
}
WILD = sorted(path.name for path in (ROOT.parent / "shared/samples/wild").glob("*.json"))
REFUSED = {"ct-two-groups-fakequant.json": "asymmetric input_activations"}
NOT_FOR_EXPERTS = ("gptq-3bit-actorder.json", "gptq-8bit-per-channel.json")
MEANING = {
    "autoround-awq": ("awq", "uint4-g128"), "awq": ("awq", "uint4-g128"),
    "ct-fp8": ("compressed-tensors", "fp8-channel"), "ct-int4": ("compressed-tensors", "int4-g32"),
    "ct-nvfp4": ("compressed-tensors", "nvfp4-a4"), "ct-two": ("compressed-tensors", "int8-tensor:static"),
    "fp8": ("fp8", "fp8-block"), "mxfp4": ("mxfp4", "mxfp4"),
    "gptq-3": ("gptq", "int3-g128"), "gptq-4": ("gptq", "int4-g128"), "gptq-8": ("gptq", "int8-channel"),
    "mlx-affine": ("mlx", "affine8-g64"), "mlx-per": ("mlx", "affine4-g64"),
    "modelopt-fp8": ("modelopt", "fp8"), "modelopt-mixed": ("modelopt", "nvfp4-a4"),
    "modelopt-nvfp4": ("modelopt", "nvfp4-a4"),
}  # fmt: skip


@cache
def hollow(folder: Path, model: str) -> Path:
    execute(sys.executable, shared("tools/synth.py"), shared(f"models/{model}.json"), folder / model, "--hollow")
    return folder / model


@pytest.fixture(scope="module")
def models(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return tmp_path_factory.mktemp("hollow")


def sample(name: str) -> Any:
    text = shared(f"samples/{name}.json").read_text()
    return json.loads(text[text.index("{") :])


def differing(ours: Any, theirs: Any, path: str = "") -> Iterator[str]:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        assert [key for key in ours if key in theirs] == [key for key in theirs if key in ours], f"the order of {path}"
        for key in ours.keys() | theirs.keys():
            yield from differing(ours.get(key, ...), theirs.get(key, ...), f"{path}/{key}")
    elif ours != theirs:
        yield path


@pytest.mark.unsanitized
@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_comes_back_also_by_way_of_a_plan(tmp_path: Path, models: Path, name: str) -> None:
    model, own_fields = SAMPLES[name]
    saved = tmp_path / "plan.json"
    plan = bitmill_json("plan", hollow(models, model), "--recipe", shared(f"samples/{name}.json"), "-o", saved)
    assert set(differing(plan["manifest"], sample(name))) == own_fields
    assert not any("match nothing" in warning for warning in plan["warnings"])
    assert not list(
        differing(bitmill_json("plan", hollow(models, model), "--recipe", saved)["manifest"], plan["manifest"])
    )
    if name == "aligned-manifest":
        assert plan["file_bytes"] == 5_764_546_560
    if name == "modelopt-mixed":
        assert sum(module["scheme"].startswith("nvfp4") for module in plan["modules"]) == 36_670


@pytest.mark.unsanitized
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("optiq-static", "--format mlx --allocator optiq --target-bpw 2.5 --candidates 2,4"),
        ("autoround-int4", "--format autoround"),
    ],
)
def test_a_sample_is_derived_without_a_recipe(models: Path, name: str, options: str) -> None:
    model, own_fields = SAMPLES[name]
    manifest = bitmill_json("plan", hollow(models, model), *options.split())["manifest"]
    assert set(differing(manifest, sample(name))) == own_fields


@pytest.mark.unsanitized
def test_a_large_model_fills_four_gpus(models: Path) -> None:
    options = ("--format", "compressed-tensors", "--tp", 4, "--target-size", "200GB")
    assert 196e9 <= bitmill_json("plan", hollow(models, "glm-5.3-flash"), *options)["file_bytes"] <= 200e9


@pytest.mark.parametrize("name", WILD or ["absent"])
def test_a_wild_config_is_understood_or_refused_by_name(tmp_path: Path, name: str) -> None:
    recipe = shared(f"samples/wild/{name}")
    facts = bitmill_json("inspect", recipe)
    assert (facts["format"], facts["scheme"]) == next(
        meaning for stem, meaning in MEANING.items() if name.startswith(stem)
    )
    model = make_model("qwen3_moe")
    if "dsv4-flash-hfquant" in name:  # it lists its modules, under DeepSeek's names
        model.free_form().tensors = {
            key.removeprefix("model.").replace("mlp", "ffn"): tensor for key, tensor in model.tensors.items()
        }
    if "hybrid-vlm" in name:  # it names its blocks
        model.free_form().tensors = {
            key.replace("model.", "model.language_model."): tensor for key, tensor in model.tensors.items()
        }
    source = model.save(tmp_path / "source")
    if name in REFUSED:
        assert REFUSED[name] in bitmill("plan", source, "--recipe", recipe, status=1).stderr
        return
    options = ["--recipe", recipe, *made_up_peaks(source)]
    if name in NOT_FOR_EXPERTS:
        assert "does not load" in bitmill("quantize", source, "-o", tmp_path / "out", *options, status=1).stderr
        options.append("--allow-unsound")
    out = quantize(source, tmp_path / "out", *options)
    assert facts["scheme"] in {module["scheme"] for module in bitmill_json("plan", source, "--recipe", out)["modules"]}
    assert bitmill_json("check", out, "--source", source)["errors"] == 0


@pytest.mark.unsanitized
def test_trinity_large_is_fitted_to_200_gb_of_gguf(models: Path) -> None:
    plan = bitmill_json("plan", hollow(models, "trinity-large"), "--format", "gguf", "--target-size", "200GB")
    assert 199.9e9 < plan["file_bytes"] <= 200e9
