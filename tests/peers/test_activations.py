"""`eval` of quantized activations and FP8 KV caches, against passes that quantize them with compressed-tensors."""

import json
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import pytest

from peers.runtimes import tokenize
from peers.tiny_configs import FAMILIES
from peers.tiny_models import tiny_model
from support.command import bitmill_json, quantize
from support.decoding import decode_folder
from support.forward import Forward, Served, lively_model, log_softmax, mean_kl, save_ids
from support.places import ROOT
from support.tensors import Array, read_folder

FORMAT = ["--format", "compressed-tensors"]


def vendors_coarsening(checkpoint: Path) -> Callable[[str, Any], Any]:
    """What the library does to the inputs of a module of this name, or for "<attention>.k" and ".v" to a cache's."""
    import torch
    from compressed_tensors.quantization import QuantizationConfig, QuantizationStatus
    from compressed_tensors.quantization.lifecycle.forward import forward_quantize

    config = QuantizationConfig.model_validate(
        json.loads((checkpoint / "config.json").read_text())["quantization_config"]
    )
    (group,) = config.config_groups.values()
    tensors = read_folder(checkpoint)

    def coarsen(name: str, x: Any) -> Any:
        owner, _, leaf = name.rpartition(".")
        if leaf in ("k", "v"):
            base, arguments = leaf, config.kv_cache_scheme
        else:
            owner, base = name, "input"
            arguments = group.input_activations if f"{name}.weight_scale" in tensors else None
        if arguments is None or not x.numel():
            return x
        module = SimpleNamespace(quantization_status=QuantizationStatus.FROZEN)
        for part in (f"{base}_scale", f"{base}_global_scale"):
            if f"{owner}.{part}" in tensors:
                setattr(module, part, torch.tensor(tensors[f"{owner}.{part}"].values, dtype=torch.float32))
        return forward_quantize(module, x.reshape(1, -1, x.shape[-1]), base, arguments).reshape(x.shape)

    return coarsen


def in_torch(source: Path, ids: Array, checkpoint: Path | None = None) -> Array:
    """Log-probabilities from transformers in float32: of the source, or with the checkpoint's weights and inputs."""
    import torch
    from transformers import AttentionInterface, AutoModelForCausalLM
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    model = AutoModelForCausalLM.from_pretrained(source, dtype="float32").requires_grad_(False)
    if checkpoint:
        coarsen, weights = vendors_coarsening(checkpoint), decode_folder(checkpoint)

        def attend(module: Any, queries: Any, keys: Any, values: Any, *rest: Any, **options: Any) -> Any:
            block = f"model.layers.{module.layer_idx}.self_attn"
            keys, values = coarsen(f"{block}.k", keys), coarsen(f"{block}.v", values)
            return sdpa_attention_forward(module, queries, keys, values, *rest, **options)

        AttentionInterface.register("fp8_cache", attend)
        model.set_attn_implementation("fp8_cache")
        for name, module in model.named_modules():
            if isinstance(module, torch.nn.Linear) and f"{name}.weight" in weights:
                module.weight.copy_(torch.tensor(weights[f"{name}.weight"]))
                module.register_forward_pre_hook(lambda _, inputs, name=name: coarsen(name, inputs[0]))
    return log_softmax(model(torch.from_numpy(ids), use_cache=False).logits.numpy())


@pytest.mark.long
@pytest.mark.parametrize("how", ["int8-channel:dynamic", "fp8", "nvfp4-a4", "fp8-channel --kv-cache fp8"])
def test_kl_of_a_real_model(smol: Path, tmp_path: Path, how: str) -> None:
    ids = np.reshape(tokenize(smol, 8 * 256, ROOT / "docs/evaluation.md"), (8, 256))
    (tmp_path / "ids.jsonl").write_text(json.dumps({"input_ids": ids.ravel().tolist()}))
    calibration = [] if "int8" in how else ["--windows", 2, "--window", 128]
    out = quantize(smol, tmp_path / "out", *FORMAT, "--scheme", *how.split(), *calibration)
    result = bitmill_json(
        "eval", out, "--source", smol, "--text", tmp_path / "ids.jsonl", "--windows", 8, "--window", 256
    )
    expected = mean_kl(in_torch(smol, ids), in_torch(smol, ids, out))
    print(f"{how}: KL {result['kl']:.5f}, and in PyTorch {expected:.5f}")
    assert result["kl"] == pytest.approx(expected, rel=0.1)
    assert result["weights_only"] is False


SCHEMES = ["int8-channel:dynamic", "fp8", "fp8:dynamic", "fp8-channel", "fp8-block", "nvfp4-a4", "mxfp4:dynamic"]


@pytest.mark.parametrize("how", [*SCHEMES, "mxfp8:dynamic", "int8-g128 --kv-cache fp8"])
@pytest.mark.parametrize("family", [pytest.param("llama", marks=pytest.mark.long), "mixtral"])
def test_every_scheme_on_a_tiny_model(tmp_path: Path, family: str, how: str) -> None:
    """The source holds the decoded weights, so all of the KL comes from activations."""
    import torch

    model, ids = lively_model(family), save_ids(tmp_path / "ids.jsonl", 4, 128)
    text = ["--text", tmp_path / "ids.jsonl", "--windows", 4, "--window", 128]
    unsound = ["--allow-unsound"] if (family, how) == ("mixtral", "fp8:dynamic") else []  # vLLM lacks such experts
    options = [*FORMAT, "--scheme", *how.split(), "--windows", 2, *unsound]
    out = quantize(model.save(tmp_path / "source"), tmp_path / "out", *options)
    weights, coarsen = decode_folder(out), vendors_coarsening(out)
    for name in model.tensors:
        model.put(name, weights[name], "F32")
    served = Served(model.config, weights, coarsen=lambda name, x: coarsen(name, torch.tensor(x).float()).numpy())
    expected = mean_kl(Forward.of(model).run(ids), served.run(ids))
    found = bitmill_json("eval", out, "--source", model.save(tmp_path / "decoded"), *text)["kl"]
    print(f"{family} {how}: KL {found:.6f}, and with compressed-tensors {expected:.6f}")
    assert found == pytest.approx(expected, rel=0.05)


@pytest.mark.long
@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_feels_its_activations_and_its_cache(tmp_path: Path, name: str) -> None:
    """Against the same weights without either."""
    source, ids, _ = tiny_model(name)
    (tmp_path / "ids.jsonl").write_text(json.dumps({"input_ids": ids.ravel().tolist()}))
    text = ["--text", tmp_path / "ids.jsonl", "--windows", len(ids), "--window", ids.shape[1]]
    options = [*FORMAT, "--rounding", "nearest", "--allow-unsound"]  # vLLM does not load all three in every family
    plain, *served = (
        quantize(source, tmp_path / str(i), *options, *text, "--scheme", *how.split())
        for i, how in enumerate(["fp8:a16", "fp8", "fp8:a16 --kv-cache fp8"])
    )
    for model in bitmill_json("eval", *served, "--source", plain, *text)["models"]:
        assert 1e-7 < model["kl_median"] < 0.05
        assert model["weights_only"] is False
