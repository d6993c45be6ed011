"""`eval`, `run` and tuned rounding's score quantize activations and the KV cache as runtimes do."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from support.command import BITMILL, bitmill_json, peak_memory, quantize, refusal
from support.decoding import decode_folder
from support.editing import edit_json, edit_tensors
from support.forward import Forward, Served, lively_model, mean_kl, save_ids
from support.peaks import made_up_peaks
from support.tensors import Array, Tensor, read_folder
from support.text import byte_tokenizer

CT = ["--format", "compressed-tensors"]
FEW = ["--windows", 2, "--window", 64]
NOISE = 1e-7  # of a KL between float32 passes


def as_e4m3(x: Array, scale: Array | float) -> Array:
    x = np.clip(x / scale, -448, 448)
    step = 2.0 ** (np.floor(np.log2(np.maximum(np.abs(x), 2.0**-6))) - 3)
    return np.round(x / step) * step * scale


def static_fp8(checkpoint: Path, sharers: Callable[[str], str] = re.escape) -> Callable[[str, Array], Array]:
    """`sharers` gives a pattern for the modules whose largest scale a module takes."""
    scales = {name: tensor.values.item() for name, tensor in read_folder(checkpoint).items() if tensor.values.size == 1}

    def coarsen(name: str, x: Array) -> Array:
        found = [scale for key, scale in scales.items() if re.fullmatch(rf"{sharers(name)}(\.input)?_scale", key)]
        return as_e4m3(x, max(found)) if found else x

    return coarsen


def assert_scored_as(folder: Path, family: str, out: Path, coarsen: Callable[[str, Array], Array]) -> dict[str, Any]:
    """Against the decoded weights, so that all of the KL is the simulation's."""
    ids, model, weights = save_ids(folder / "ids.jsonl", 2, 64), lively_model(family), decode_folder(out)
    for name in model.tensors:
        model.put(name, weights[name], "F32")
    result = bitmill_json("eval", out, "--source", model.save(folder / "decoded"), "--text", folder / "ids.jsonl", *FEW)
    expected = mean_kl(Forward.of(model).run(ids), Served(model.config, weights, coarsen=coarsen).run(ids))
    assert result["kl"] == pytest.approx(expected, rel=0.03, abs=NOISE)
    return result


def made(folder: Path, family: str, *how: object) -> Path:
    return quantize(lively_model(family).save(folder / "source"), folder / "out", *how, *FEW)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize("how", ["fp8", "fp8 --set head=fp8 --kv-cache fp8", "int8-g128 --kv-cache fp8"])
def test_static_scales(tmp_path: Path, family: str, how: str) -> None:
    out = made(tmp_path, family, *CT, "--scheme", *how.split())
    result = assert_scored_as(tmp_path, family, out, static_fp8(out))
    assert result["kl"] > 10 * NOISE
    assert (result["weights_only"], result["warnings"]) == (False, [])
    assert any("so does this pass" in note for note in result["notes"])


@pytest.mark.parametrize(("scheme", "group"), [("fp8-channel", 0), ("fp8-block", 128)])
@pytest.mark.parametrize("format_name", ["modelopt", "compressed-tensors"])
def test_dynamic_scales(tmp_path: Path, format_name: str, scheme: str, group: int) -> None:
    def coarsen(name: str, x: Array) -> Array:
        groups = x.reshape(-1, group or x.shape[-1])
        scales = np.abs(groups).max(1, keepdims=True) / 448
        return x if name.endswith(("lm_head", "gate", ".k", ".v")) else as_e4m3(groups, scales).reshape(x.shape)

    unloaded = ["--allow-unsound"] * (format_name == "modelopt")  # vLLM lacks such experts
    out = made(tmp_path, "mixtral", "--format", format_name, "--scheme", scheme, *unloaded)
    assert_scored_as(tmp_path, "mixtral", out, coarsen)


@pytest.mark.parametrize("scheme", ["fp8-channel:a16", "fp8-block:a16", "int8-channel", "nvfp4", "mxfp4", "mxfp8"])
def test_weight_only_schemes_keep_their_activations(tmp_path: Path, scheme: str) -> None:
    out = made(tmp_path, "llama", *CT, "--scheme", scheme)
    result = assert_scored_as(tmp_path, "llama", out, lambda _name, x: x)
    assert (result["weights_only"], result["notes"]) == (False, [])


def test_both_formats_mean_the_same_by_nvfp4s_input_scale(tmp_path: Path) -> None:
    theirs = made(tmp_path, "mixtral", "--format", "modelopt", "--scheme", "nvfp4-a4")
    bitmill_json("convert", theirs, "-o", tmp_path / "ours", *CT)
    plain = quantize(tmp_path / "source", tmp_path / "plain", "--format", "modelopt", "--scheme", "nvfp4")
    save_ids(tmp_path / "ids.jsonl", 2, 64)
    models = bitmill_json("eval", theirs, tmp_path / "ours", "--source", plain, "--text", tmp_path / "ids.jsonl", *FEW)
    one, other = (model["kl"] for model in models["models"])
    assert one == pytest.approx(other, rel=0.03)
    assert one > 1000 * NOISE


@pytest.mark.parametrize(
    "module", ["self_attn.v_proj", "block_sparse_moe.experts.3.w3", "block_sparse_moe.experts.1.w2"]
)
def test_fused_matrices_and_experts_share_their_largest_scale(tmp_path: Path, module: str) -> None:
    out = made(tmp_path, "mixtral", "--format", "modelopt", "--scheme", "fp8")
    with edit_tensors(out) as tensors:
        name = f"model.layers.0.{module}.input_scale"
        tensors[name] = Tensor.of(tensors[name].values * 20_000, "F32")

    def sharers(name: str) -> str:
        for pattern in (r"[qkv]_proj", r"experts\.\d\.w[13]", r"experts\.\d\.w2"):
            if match := re.search(pattern, name):
                return re.escape(name[: match.start()]) + pattern
        return re.escape(name)

    assert_scored_as(tmp_path, "mixtral", out, static_fp8(out, sharers))


def test_a_cache_without_scales_has_those_of_its_runtimes(tmp_path: Path) -> None:
    out = made(tmp_path, "llama", *CT, "--scheme", "int8-g128", "--kv-cache", "fp8")
    with edit_tensors(out) as tensors:
        for name in [name for name in tensors if re.search(r"0\.self_attn\.[kv]_scale|1\.self_attn\.v_scale", name)]:
            del tensors[name]
        tensors["model.layers.1.self_attn.k_scale"] = Tensor.of(np.array([1e-3]), "F32")
    scales = {"0": 1, "1": 1e-3}
    assert_scored_as(
        tmp_path, "llama", out, lambda name, x: as_e4m3(x, scales[name[13]]) if name[-2:] in (".k", ".v") else x
    )


@pytest.mark.parametrize("change", [{"symmetric": False}, {"num_bits": 4}, None])
def test_other_activations_are_owned_up_to(tmp_path: Path, change: dict[str, object] | None) -> None:
    """With no input_activations at all, integers stored one a byte have float inputs."""
    out = made(tmp_path, "llama", *CT, "--scheme", "int8-channel:dynamic")
    with edit_json(out / "config.json") as config:
        (group,) = config["quantization_config"]["config_groups"].values()
        group["input_activations"] = change and group["input_activations"] | change
    result = assert_scored_as(tmp_path, "llama", out, lambda _name, x: x)
    assert result["weights_only"] == bool(change) == any("not simulated" in line for line in result["warnings"])


@pytest.mark.parametrize("symmetric", [True, False])
def test_another_cache_is_owned_up_to_beside_the_activations(tmp_path: Path, symmetric: bool) -> None:
    out = made(tmp_path, "llama", *CT, "--scheme", "fp8")
    with edit_json(out / "config.json") as config:
        config["quantization_config"]["kv_cache_scheme"] = {"type": "int", "num_bits": 8, "strategy": "tensor"}
        (group,) = config["quantization_config"]["config_groups"].values()
        group["input_activations"]["symmetric"] = symmetric
    result = assert_scored_as(tmp_path, "llama", out, static_fp8(out) if symmetric else lambda _name, x: x)
    (warning,) = result["warnings"]
    assert ("its KV cache in a way" in warning, "activations" in warning.split(": ")[-1]) == (True, not symmetric)
    assert result["weights_only"] is True


@pytest.mark.parametrize("scale", [0, -1, np.inf, np.nan, 1e-40])
def test_an_unusable_scale_is_named(tmp_path: Path, scale: float) -> None:
    out, name = (
        made(tmp_path, "llama", "--format", "modelopt", "--scheme", "fp8"),
        "model.layers.1.mlp.up_proj.input_scale",
    )
    with edit_tensors(out) as tensors:
        tensors[name] = Tensor.of(np.array(scale), "F32")
    save_ids(tmp_path / "ids.jsonl", 2, 64)
    assert name in refusal("eval", out, "--text", tmp_path / "ids.jsonl", *FEW)


def test_run_goes_on_from_a_quantized_cache(tmp_path: Path) -> None:
    """The scales are so wide that quantizing changes the text."""
    model, prompt = lively_model(), "Once upon a time"
    source = model.save(tmp_path / "source")
    (source / "tokenizer.json").write_text(json.dumps(byte_tokenizer()))
    out = quantize(source, tmp_path / "out", *CT, "--scheme", "fp8", "--kv-cache", "fp8", *made_up_peaks(source))
    with edit_tensors(out) as tensors:
        for name in [name for name in tensors if re.search(r"\.(input|k|v)_scale", name)]:
            tensors[name] = Tensor.of(np.array([256.0]), "F32")

    def continuation(forward: Forward) -> list[int]:
        ids = list(prompt.encode())
        for _ in range(6):
            ids.append(int(forward.run(np.array([ids]))[0, -1].argmax()))
        return ids[len(prompt) :]

    found, weights = bitmill_json("run", out, "--prompt", prompt, "--tokens", 6)["ids"], decode_folder(out)
    assert found == continuation(Served(model.config, weights, coarsen=static_fp8(out)))
    assert found != continuation(Forward(model.config, weights))


def test_the_held_out_score_counts_activations(tmp_path: Path) -> None:
    source = lively_model().save(tmp_path / "source")
    save_ids(tmp_path / "ids.jsonl", 16, 64)
    how = ["--format", "modelopt", "--text", tmp_path / "ids.jsonl", "--windows", 8, "--window", 64, "--scheme"]
    plain, both = (
        bitmill_json("quantize", source, "-o", tmp_path / s, *how, s)["quality"] for s in ("nvfp4", "nvfp4-a4")
    )
    assert both["kl"] > 1.3 * plain["kl"]
    assert both["weights_only"] is False


@pytest.mark.unsanitized
def test_memory_and_threads_change_nothing(tmp_path: Path) -> None:
    out = made(tmp_path, "mixtral", *CT, "--scheme", "nvfp4-a4", "--set", "attention=fp8-channel", "--kv-cache", "fp8")
    save_ids(tmp_path / "ids.jsonl", 64, 128)
    command = ["eval", out, "--text", tmp_path / "ids.jsonl", "--windows", 64, "--window", 128]
    least = int(re.findall(r"pass --memory (\d+)MiB", refusal(*command, "--memory", "16MiB"))[0])
    tight, roomy = bitmill_json(*command, "--memory", f"{least}MiB"), bitmill_json(*command, "--threads", 3)
    assert tight["spilled_bytes"] > 0 == roomy["spilled_bytes"]
    assert tight["models"] == roomy["models"]
    assert peak_memory(BITMILL, *command, "--memory", f"{least}MiB") <= least << 20
