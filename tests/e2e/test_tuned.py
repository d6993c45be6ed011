"""`--rounding tuned`: less damage than the other roundings in files of the same size, and the same bytes every time."""

import re
import signal
import subprocess
import time
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from support.command import BITMILL, bitmill, bitmill_json, peak_memory, quantize, refusal
from support.decoding import decode_folder
from support.folders import contents
from support.forward import Forward, lively_model, save_ids
from support.models import Model, make_model
from support.tensors import read_folder, relative_error

WINDOW = 64


def text_options(folder: Path, windows: int = 24, window: int = WINDOW, spare: int = 4) -> list[object]:
    save_ids(folder / "text.jsonl", windows + spare, window)
    return ["--text", folder / "text.jsonl", "--windows", windows, "--window", window]


def damage(model: Model, output: Path) -> float:
    """KL on other text, by numpy alone."""
    ids = save_ids(output.parent / "other.jsonl", 4, WINDOW, seed=1)
    p, q = Forward.of(model).run(ids), Forward(model.config, decode_folder(output)).run(ids)
    return float((np.exp(p) * (p - q)).sum(-1).mean())


@pytest.mark.parametrize(
    ("family", "how"),
    [
        ("llama", "gptq --bits 3 --group-size 64"),
        ("llama", "awq"),
        ("llama", "mlx"),
        ("llama", "modelopt"),
        ("mixtral", "compressed-tensors"),
    ],
)
def test_it_beats_the_other_roundings_at_the_same_size(tmp_path: Path, family: str, how: str) -> None:
    model, text = lively_model(family), text_options(tmp_path)
    source, settings = model.save(tmp_path / "source"), ["--format", *how.split()]
    nearest = quantize(source, tmp_path / "nearest", *settings)
    weighted = quantize(source, tmp_path / "weighted", *settings, *text, "--rounding", "weighted")
    tuned = quantize(source, tmp_path / "tuned", *settings, *text)
    assert damage(model, tuned) < 0.9 * damage(model, weighted) < 0.9 * damage(model, nearest)
    assert (tuned / "model.safetensors").stat().st_size == (nearest / "model.safetensors").stat().st_size


def test_it_says_what_it_needs_and_ends_with_the_damage_on_held_out_text(tmp_path: Path) -> None:
    model = lively_model()
    command = ["quantize", model.save(tmp_path / "source"), "--format", "mlx", *text_options(tmp_path, 1, spare=1)]
    held = np.random.default_rng(0).integers(0, model.config["vocab_size"], (2, WINDOW))[1:]
    result = bitmill_json(*command, "-o", tmp_path / "out")
    assert re.search(r"tuned rounding on 64 tokens.* about .* needs \d+MiB", result["notes"][0])
    p, q = Forward.of(model).run(held), Forward(model.config, decode_folder(tmp_path / "out")).run(held)
    assert result["quality"]["kl"] == pytest.approx((np.exp(p) * (p - q)).sum(-1)[:, :-1].mean(), rel=1e-3)
    assert "held-out tokens: KL" in bitmill(*command, "-o", tmp_path / "again").stdout


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_bf16_products_do_no_more_damage(tmp_path: Path, family: str) -> None:
    model = lively_model(family)
    command = ["quantize", model.save(tmp_path / "source"), "--format", "gptq", *text_options(tmp_path)]
    assert bitmill_json(*command, "-o", tmp_path / "fine", "--bits", 8)["products"] == "f32"
    assert bitmill_json(*command, "-o", tmp_path / "f32", "--products", "f32")["products"] == "f32"
    if bitmill_json(*command, "-o", tmp_path / "best")["products"] == "f32":
        assert "--products bf16: they need" in refusal(*command, "-o", tmp_path / "none", "--products", "bf16")
        pytest.skip("there are no BF16 products here")
    assert contents(tmp_path / "best")["model.safetensors"] != contents(tmp_path / "f32")["model.safetensors"]
    assert damage(model, tmp_path / "best") < 1.1 * damage(model, tmp_path / "f32")


def test_a_tied_embedding_is_tuned_as_the_head(tmp_path: Path) -> None:
    model = lively_model()
    model.config["tie_word_embeddings"] = True
    model.put("model.norm.weight", np.exp(1.5 * model.random.standard_normal(model.config["hidden_size"])) / 40)
    del model.tensors["lm_head.weight"]
    source, settings = (
        model.save(tmp_path / "source"),
        ["--format", "mlx", "--scheme", "keep", "--set", "embedding=affine3-g64"],
    )
    searched = quantize(source, tmp_path / "searched", *settings, "--rounding", "search")
    tuned = quantize(source, tmp_path / "tuned", *settings, *text_options(tmp_path))
    assert damage(model, tuned) < 0.7 * damage(model, searched)


def test_experts_with_no_tokens_get_sound_weights_and_scales(tmp_path: Path) -> None:
    model = lively_model("mixtral")
    settings = ["--format", "modelopt", "--scheme", "nvfp4-a4", "--kv-cache", "fp8"]
    (tmp_path / "text.jsonl").write_text('{"input_ids": [5, 5]}')
    text = ["--text", tmp_path / "text.jsonl", "--windows", 1, "--window", 2]
    result = bitmill_json("quantize", model.save(tmp_path / "source"), "-o", tmp_path / "out", *settings, *text)
    assert "4 saw no token" in " ".join(result["warnings"])
    assert "quality" not in result
    found = decode_folder(tmp_path / "out")
    assert max(relative_error(found[name], t.values) for name, t in model.tensors.items() if ".experts." in name) < 0.2
    scales = [t.values for name, t in read_folder(tmp_path / "out").items() if re.search(r"(input|k|v)_scale", name)]
    assert len(scales) == 2 * (4 + 4 * 3 + 2)
    assert all(0 < scale < np.inf and scale != 1 for scale in scales)


@pytest.mark.unsanitized
def test_the_bytes_depend_on_neither_threads_nor_memory(tmp_path: Path) -> None:
    source = lively_model("mixtral").save(tmp_path / "source")
    command = ["quantize", source, "--format", "mlx", *text_options(tmp_path, 24, 256, spare=1)]
    least = re.findall(r"pass --memory (\d+)MiB", refusal(*command, "-o", tmp_path / "none", "--memory", "16MiB"))[0]
    assert not (tmp_path / "none").exists()
    assert peak_memory(BITMILL, *command, "-o", tmp_path / "tight", "--memory", f"{least}MiB") <= int(least) << 20
    bitmill(*command, "-o", tmp_path / "roomy", "--threads", 3)
    assert contents(tmp_path / "tight") == contents(tmp_path / "roomy")


def has_finished_a_layer(output: Path) -> bool:
    journal = output / "bitmill.unfinished"
    return journal.exists() and bool(re.search(rb"(?:[0-9a-f]{16} ){3}0 [1-9] ", journal.read_bytes()))


@pytest.mark.unsanitized
def test_a_killed_run_goes_on_from_its_last_layer(tmp_path: Path) -> None:
    source, output = lively_model("mixtral").save(tmp_path / "source"), tmp_path / "out"
    settings: list[Any] = ["--format", "mlx", *text_options(tmp_path, 64), "--threads", 1]
    with subprocess.Popen([str(word) for word in (BITMILL, "quantize", source, "-o", output, "-q", *settings)]) as run:
        while run.poll() is None and not has_finished_a_layer(output):
            time.sleep(0.005)
        run.kill()
    assert run.returncode == -signal.SIGKILL
    assert bitmill_json("quantize", source, "-o", output, *settings)["resumed"]
    assert contents(output) == contents(quantize(source, tmp_path / "whole", *settings))


def test_with_no_text_the_model_writes_its_own(tmp_path: Path) -> None:
    model = lively_model()
    source, settings = model.save(tmp_path / "source"), ["--format", "gptq"]
    tuned = quantize(source, tmp_path / "tuned", *settings, "--rounding", "tuned", "--windows", 24, "--window", 32)
    assert damage(model, tuned) < 0.7 * damage(model, quantize(source, tmp_path / "nearest", *settings))


def test_fp8_has_nothing_to_tune(tmp_path: Path) -> None:
    source, settings = (
        lively_model().save(tmp_path / "source"),
        ["--format", "compressed-tensors", "--scheme", "fp8-channel"],
    )
    result = bitmill_json("quantize", source, "-o", tmp_path / "out", *settings, *text_options(tmp_path))
    assert "nothing to tune" in result["notes"][0]
    assert read_folder(tmp_path / "out") == read_folder(quantize(source, tmp_path / "nearest", *settings))


def test_a_family_with_no_forward_pass(tmp_path: Path) -> None:
    source = make_model("llama4").save(tmp_path / "source")
    message = refusal("quantize", source, "-o", tmp_path / "out", "--format", "mlx", *text_options(tmp_path))
    assert "no forward pass" in message
    assert not (tmp_path / "out").exists()
