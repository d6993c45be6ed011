"""The backward pass: every operation against finite differences, every family against PyTorch, and rounding by it."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from peers.tiny_configs import CASES, RUN, VOCABULARY, is_variant, variants_long
from peers.tiny_models import _instantiate, _logits, _randomize, tiny_model
from support.command import bitmill_json, execute, quantize, tool
from support.forward import Forward, lively_model
from support.tensors import Array

NAMES = [*(name for name in RUN if "-" not in name), "gpt_oss-clamped", "llama-biases", "qwen3_moe-unnormalised"]
OWN_OPERATIONS = ("gemma3n_text", "apertus", "phimoe", "longcat_flash", "jamba")


def run_tool(model: Path, ids: Array, scratch: Path, *words: object) -> str:
    ids.astype(np.int32).tofile(scratch / "ids")
    return str(execute(tool("gradient_tool"), model, scratch / "ids", ids.shape[1], *words).stdout)


def our_gradient(model: Path, ids: Array, scratch: Path, mode: str = "whole") -> tuple[Array, Array]:
    run_tool(model, ids, scratch, mode, scratch / "gradient", scratch / "labels")
    labels = np.fromfile(scratch / "labels", np.int32)
    return np.fromfile(scratch / "gradient", np.float32).reshape(len(labels), -1), labels


def torch_gradient(name: str, ids: Array, labels: Array) -> Array:
    import torch

    config, seen = CASES[name].config, {}
    model = _instantiate(config)
    _randomize(model, np.random.default_rng(0))

    def watch_embedding(_module: Any, _inputs: Any, output: Any) -> Any:
        seen["embedded"] = output.requires_grad_()
        return output.clone()

    def keep_logits(_module: Any, _inputs: Any, output: Any) -> None:
        seen["logits"], output.logits = output.logits, output.logits.detach()

    model.get_input_embeddings().register_forward_hook(watch_embedding)
    model.register_forward_hook(keep_logits)
    _logits(model, config, ids)
    wanted = torch.from_numpy(labels).long()
    torch.nn.functional.cross_entropy(seen["logits"].flatten(0, 1), wanted, ignore_index=-1, reduction="sum").backward()
    scale = getattr(model.get_input_embeddings(), "scalar_embed_scale", 1)  # Gemma's is applied within the module
    return np.asarray(seen["embedded"].grad.flatten(0, 1).numpy()) * scale


def test_every_operation_against_finite_differences(tmp_path: Path) -> None:
    """An operation fails if it has no backward, or no tiny model uses it. A clamp's kink leaves a few percent."""
    errors: dict[str, list[float]] = defaultdict(list)
    for name in (name for name in NAMES if not is_variant(name) or name in OWN_OPERATIONS):
        model, ids, _ = tiny_model(name)
        for line in run_tool(model, ids, tmp_path, "differences").splitlines():
            operation, error = line.split(": ")
            errors[operation] += [] if error == "none" else [float(error)]
    assert {"attend", "linear", "experts"} <= errors.keys()
    assert [operation for operation, found in errors.items() if not found] == []
    assert {name: max(found) for name, found in errors.items() if not np.max(found) < 0.06} == {}
    del errors["sparsify"]  # which has a kink wherever it is used; PyTorch's gradients hold it closely
    assert {name: np.median(found) for name, found in errors.items() if np.median(found) > 0.003} == {}


@pytest.mark.parametrize("name", variants_long(NAMES))
def test_gradients_are_pytorchs(name: str, tmp_path: Path) -> None:
    model, ids, _ = tiny_model(name)
    found, labels = our_gradient(model, ids, tmp_path)
    expected = torch_gradient(name, ids, labels)
    assert np.linalg.norm(found - expected) < 1e-3 * np.linalg.norm(expected)
    assert np.array_equal(our_gradient(model, ids, tmp_path, "spilled")[0], found)


@pytest.mark.parametrize("name", ["gemma2", "gpt_oss", "nemotron_h", "qwen3_moe"])
def test_the_gradients_of_training_against_finite_differences(name: str, tmp_path: Path) -> None:
    model, ids, _ = tiny_model(name)
    ids.astype(np.int32).tofile(tmp_path / "ids")
    lines = execute(tool("training_tool"), model, tmp_path / "ids", ids.shape[1]).stdout.splitlines()
    found, expected = np.array([line.split() for line in lines], float).T
    assert expected[0] > 0 and found == pytest.approx(expected, rel=0.03)


def test_a_head_of_several_slices_draws_from_the_models_distribution(tmp_path: Path) -> None:
    """With layers that add nothing, the gradient is the head's, through the last norm."""
    model, vocabulary = lively_model(), 40_000
    hidden = model.config["hidden_size"]
    model.config["vocab_size"] = vocabulary
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        model.put(name, model.random.standard_normal((vocabulary, hidden)) * 3 / hidden**0.5)
    model.put("model.norm.weight", np.ones(hidden))
    for name, tensor in list(model.tensors.items()):
        if "o_proj" in name or "down_proj" in name:
            model.put(name, 0 * tensor.values)
    ids = np.full((32, 64), 5)
    found, labels = our_gradient(model.save(tmp_path / "model"), ids, tmp_path)
    log_p = Forward.of(model).run(ids[:1, :1])[0, 0]
    p, drawn = np.exp(log_p), labels[:-1]
    assert labels[-1] == -1
    assert not found[-1].any()
    assert log_p[drawn].mean() == pytest.approx(p @ log_p, abs=0.25)
    assert np.bincount(drawn // 4000) / len(drawn) == pytest.approx(p.reshape(10, -1).sum(1), abs=0.04)
    head, x = model.tensors["lm_head.weight"].values, model.tensors["model.embed_tokens.weight"].values[5]
    square, of_state = (x**2).mean() + model.config["rms_norm_eps"], p @ head - head[drawn]
    expected = (of_state - np.outer(of_state @ x, x) / hidden / square) / square**0.5
    assert np.linalg.norm(found[:-1] - expected) < 1e-3 * np.linalg.norm(expected)


# ---- Rounding by them ----


def tuning(name: str, folder: Path, windows: int, *settings: object) -> list[Any]:
    ids = np.random.default_rng(0).integers(3, VOCABULARY, (windows + 4) * 48)
    (folder / "text.jsonl").write_text(json.dumps({"input_ids": ids.tolist()}))
    text = ["--text", folder / "text.jsonl", "--windows", windows, "--window", 48]
    return ["quantize", tiny_model(name)[0], "--format", "mlx", "--group-size", 32, "--allow-unsound", *text, *settings]


@pytest.mark.parametrize("name", ["qwen3_5_moe", "gpt_oss", "afmoe", "deepseek_v4", "glm5_next", "llada2_moe"])
def test_unusual_layers_are_rounded_better_than_plainly(name: str, tmp_path: Path) -> None:
    """The tiny models' weights take seven values, which 3 bits would hold exactly."""
    command = tuning(name, tmp_path, 8, "--bits", 2)
    bitmill_json(*command, "-o", tmp_path / "tuned")
    plain = quantize(command[1], tmp_path / "plain", *command[2:], "--rounding", "nearest")
    scoring = ["--source", command[1], "--text", tmp_path / "text.jsonl", "--windows", 12, "--window", 48]
    tuned, nearest = bitmill_json("eval", tmp_path / "tuned", plain, *scoring)["models"][-2:]
    assert tuned["kl"] < 0.8 * nearest["kl"]


def test_later_matrices_cancel_the_error_of_a_split_one(tmp_path: Path) -> None:
    command = tuning("deepseek_v3", tmp_path, 48, "--bits", 8, "--set", "*.kv_b_proj=affine2-g32")
    fast, normal = (
        bitmill_json(*command, "-o", tmp_path / e, "--effort", e)["quality"]["kl"] for e in ("fast", "normal")
    )
    assert normal < 0.8 * fast
