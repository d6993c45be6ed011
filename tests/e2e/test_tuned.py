"""`--rounding tuned`: less damage than the other roundings in files of the same size, and the same bytes every time."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from support.command import BITMILL, bitmill, bitmill_json, peak_memory, quantize, refusal
from support.decoding import decode_folder
from support.folders import contents
from support.forward import Forward, lively_model, save_ids
from support.models import make_model
from support.tensors import read_folder, relative_error
from support.tuning import WINDOW, count_calls, damage, recorded_layers, stop_at, text_options


@pytest.mark.parametrize(
    ("family", "how"),
    [
        ("llama", "gptq --bits 3 --group-size 64"),
        ("llama", "awq"),
        ("llama", "mlx"),
        ("llama", "modelopt"),
        ("llama", "dense --scheme q2_k:decoded"),
        ("llama", "dense --scheme iq4_xs:decoded"),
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


def lacks_only_vnni() -> bool:
    """AVX-512 multiplies floats faster than AVX2 does integers."""
    from numpy._core._multiarray_umath import __cpu_features__ as features

    return features["AVX512F"] and not features["AVX512VNNI"]


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize(("products", "bits"), [("bf16", 4), ("int16", 4), ("int16", 8)])
def test_narrow_products_do_no_more_damage(tmp_path: Path, family: str, products: str, bits: int) -> None:
    model = lively_model(family)
    source = model.save(tmp_path / "source")
    command = ["quantize", source, "--format", "gptq", "--bits", bits, *text_options(tmp_path)]
    narrow = bitmill(*command, "-o", tmp_path / "narrow", "--products", products, status=None)
    if narrow.returncode:
        assert f"--products {products}: they need" in narrow.stderr
        pytest.skip(f"there are no {products} products here")
    assert bitmill_json(*command, "-o", tmp_path / "f32", "--products", "f32")["products"] == "f32"
    assert contents(tmp_path / "narrow")["model.safetensors"] != contents(tmp_path / "f32")["model.safetensors"]
    assert damage(model, tmp_path / "narrow") < 1.1 * damage(model, tmp_path / "f32")
    chosen = bitmill_json(*command, "-o", tmp_path / "chosen")["products"]
    assert chosen in {"f32" if lacks_only_vnni() else "int16", "bf16" if bits < 8 else ""}


def test_bf16_products_are_not_chosen_for_8_bits(tmp_path: Path) -> None:
    command = ["quantize", lively_model().save(tmp_path / "source"), "--format", "gptq", *text_options(tmp_path)]
    assert bitmill_json(*command, "-o", tmp_path / "out", "--bits", 8)["products"] in {"int16", "f32"}


def test_a_tied_embedding_is_tuned_as_the_head(tmp_path: Path) -> None:
    model = lively_model(tied=True)
    model.put("model.norm.weight", np.exp(1.5 * model.random.standard_normal(model.config["hidden_size"])) / 40)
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
@pytest.mark.parametrize(
    ("threads", "how"),
    [(8, ""), *(pytest.param(*row, marks=pytest.mark.long) for row in [(2, ""), (8, "--products bf16")])],
)
def test_the_bytes_depend_on_neither_threads_nor_memory(tmp_path: Path, threads: int, how: str) -> None:
    source = lively_model("mixtral").save(tmp_path / "source")
    text = text_options(tmp_path, 24, 256, spare=1)
    command = ["quantize", source, "--format", "mlx", *how.split(), *text, "--threads", threads]
    message = refusal(*command, "-o", tmp_path / "none", "--memory", "16MiB")
    if how and f"{how}: they need" in message:
        pytest.skip(f"{how} does not run here")
    least = re.findall(r"pass --memory (\d+)MiB", message)[0]
    assert not (tmp_path / "none").exists()
    assert peak_memory(BITMILL, *command, "-o", tmp_path / "tight", "--memory", f"{least}MiB") <= int(least) << 20
    bitmill(*command[:-1], 3, "-o", tmp_path / "roomy")
    assert contents(tmp_path / "tight") == contents(tmp_path / "roomy")


@pytest.mark.parametrize("how", ["mlx --target-bpw 4.5", "modelopt --scheme nvfp4 --effort fast"])
def test_experts_that_run_at_once_change_no_byte(tmp_path: Path, how: str) -> None:
    model = lively_model("granitemoe")
    model.config["num_experts_per_tok"] = 3  # which makes several waves
    command = [
        "quantize",
        model.save(tmp_path / "source"),
        "--format",
        *how.split(),
        *text_options(tmp_path, 4, spare=1),
    ]
    for threads in (1, 5):
        bitmill(*command, "-o", tmp_path / str(threads), "--threads", threads)
    assert contents(tmp_path / "1") == contents(tmp_path / "5")


def test_an_expert_that_fails_ends_those_that_wait_for_its_wave(tmp_path: Path) -> None:
    model = lively_model("qwen3_moe")
    model.config["num_experts_per_tok"] = 3
    name = "model.layers.1.mlp.experts.0.up_proj.weight"
    model.put(name, model.tensors[name].values * 1e38)
    line = ["calibrate", model.save(tmp_path / "source"), "-o", tmp_path / "statistics.safetensors"]
    assert "experts.0.down_proj are not finite" in refusal(*line, *text_options(tmp_path, 4), "--threads", 5)


def kill_late(source: Path, output: Path, *settings: Any, piped: str = "") -> Path:
    """Kills a job two thirds of the way through its writes. Returns the output of the run that counted them."""
    whole = output.with_name("whole")
    calls = count_calls(source, whole, *settings, piped=piped)
    stop_at("kill", calls * 2 // 3, source, output, *settings, piped=piped)
    assert recorded_layers(output) >= 3  # two backward, and one rounded
    return whole


@pytest.mark.unsanitized
@pytest.mark.parametrize(("family", "layout"), [("mixtral", "mlx"), ("gpt_oss", "mxfp4")])
def test_a_killed_run_goes_on_from_its_last_layer(family: str, layout: str, tmp_path: Path) -> None:
    source, output = lively_model(family).save(tmp_path / "source"), tmp_path / "out"
    settings: list[Any] = ["--format", layout, *text_options(tmp_path, 8), "--threads", 1]
    whole = kill_late(source, output, *settings)
    assert bitmill_json("quantize", source, "-o", output, *settings)["resumed"]
    assert contents(output) == contents(whole)


@pytest.mark.unsanitized
def test_it_goes_on_only_with_the_same_tokens_and_config(tmp_path: Path) -> None:
    source, output = lively_model("mixtral").save(tmp_path / "source"), tmp_path / "out"
    first, other, pipe = tmp_path / "first.jsonl", tmp_path / "other.jsonl", tmp_path / "pipe.jsonl"
    save_ids(first, 8, WINDOW)
    save_ids(other, 8, WINDOW, seed=1)
    pipe.symlink_to("/dev/stdin")
    settings = ["--format", "mlx", "--text", pipe, "--windows", 8, "--window", WINDOW, "--threads", 1]
    kill_late(source, output, *settings, piped=first.read_text())
    line, config = ["quantize", source, "-o", output, *settings], (source / "config.json").read_text()
    assert "it was begun from another" in refusal(*line, input=other.read_text())
    (source / "config.json").write_text(json.dumps(json.loads(config) | {"rms_norm_eps": 0.01}))
    assert "it was begun from another" in refusal(*line, input=first.read_text())
    (source / "config.json").write_text(config)
    assert bitmill_json(*line, input=first.read_text())["resumed"]


def test_parts_that_gather_on_different_text_are_refused(tmp_path: Path) -> None:
    source, pipe = lively_model().save(tmp_path / "source"), tmp_path / "pipe.jsonl"
    pipe.symlink_to("/dev/stdin")
    texts = [tmp_path / f"{seed}.jsonl" for seed in range(2)]
    for seed, text in enumerate(texts):
        save_ids(text, 4, WINDOW, seed=seed)
    line = ["quantize", source, "-o", tmp_path / "out", "--format", "mlx", "--rounding", "weighted", "--text", pipe]
    line += ["--windows", 4, "--window", WINDOW]
    bitmill(*line, "--part", "1/2", input=texts[0].read_text())
    assert "it was begun from another" in refusal(*line, "--part", "2/2", input=texts[1].read_text())
    assert bitmill_json(*line, "--part", "2/2", input=texts[0].read_text())["complete"]


def test_options_that_change_nothing_are_warned_of(tmp_path: Path) -> None:
    source = lively_model().save(tmp_path / "source")

    def unused(*settings: object) -> list[str]:
        result = bitmill_json("quantize", source, "-o", tmp_path / "out", "--force", "--format", "mlx", *settings)
        return [warning.split()[0] for warning in result["warnings"] if "has no effect" in warning]

    text = text_options(tmp_path, 4)
    assert unused("--products", "f32", "--windows", 3) == ["--windows", "--products"]
    assert unused(*text, "--rounding", "nearest") == ["--text", "--windows", "--window"]
    assert unused(*text, "--rounding", "weighted") == []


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
    source = make_model("gpt2").save(tmp_path / "source")
    message = refusal("quantize", source, "-o", tmp_path / "out", "--format", "mlx", *text_options(tmp_path))
    assert "no forward pass" in message
    assert not (tmp_path / "out").exists()
