"""Each family's forward pass against transformers, and its quantized checkpoints against the source and mlx-lm."""

import json
import re
import shutil
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from peers.tiny_configs import CASES, FAMILIES, GRANITE_KEYS, RUN, SETTINGS, UNRUN, Case, config, variants_long, without
from peers.tiny_models import _instantiate, _logits, _randomize, tiny_model
from support.command import bitmill, bitmill_json, execute, quantize, tool
from support.forward import log_softmax
from support.places import ROOT, shared
from support.tensors import Array, read_file, read_folder

FLOAT32_TOLERANCE = 1e-3  # of the logits' standard deviation


def our_logits(checkpoint: Path, ids: Array, scratch: Path, mode: str = "whole") -> Array:
    ids.astype(np.int32).tofile(scratch / "ids")
    execute(tool("logits_tool"), checkpoint, scratch / "ids", ids.shape[1], scratch / "logits", mode)
    return np.fromfile(scratch / "logits", np.float32).reshape(*ids.shape, -1)


def mlx_logits(checkpoint: Path, ids: Array) -> Array:
    import mlx.core as mx
    from mlx_lm.utils import load_model

    mx.disable_compile()  # on a CPU it needs a C++ compiler
    model, _ = load_model(checkpoint, strict=True)
    model.set_dtype(mx.float32)
    shares_keys = getattr(model, "model_type", "") == "gemma3n"  # it does so only through a cache
    return np.array(model(mx.array(ids), cache=model.make_cache()) if shares_keys else model(mx.array(ids)))


def assert_same(found: Array, expected: Array) -> None:
    assert found.shape == expected.shape
    assert np.abs(found - expected).max() / expected.std() < FLOAT32_TOLERANCE


def assert_close(found: Array, expected: Array) -> None:
    """Rounding sends a few tokens to another expert, so the worst are left out. A misplaced matrix moves them all."""
    errors = (found - expected).std(axis=-1) / expected.std()
    assert FLOAT32_TOLERANCE < np.quantile(errors, 0.75) < 0.05


# ---- Forward passes ----


@pytest.mark.parametrize("mode", ["whole", "spilled", "cached"])
@pytest.mark.parametrize("name", RUN | SETTINGS)
def test_logits(name: str, mode: str, tmp_path: Path) -> None:
    model, ids, expected = tiny_model(name)
    assert_same(our_logits(model, ids, tmp_path, mode), expected)


def hasty_errors(name: str, mode: str, scratch: Path) -> Array:
    """Of each token's logits, as when a model writes its own text."""
    model, ids, expected = tiny_model(name)
    ids.astype(np.int32).tofile(scratch / "ids")
    run = execute(tool("logits_tool"), model, scratch / "ids", ids.shape[1], scratch / "logits", mode, status=None)
    if "no 8-bit products" in run.stderr:
        pytest.skip(run.stderr)
    assert run.returncode == 0, run.stderr
    found = np.fromfile(scratch / "logits", np.float32).reshape(expected.shape)
    return (found - expected).std(axis=-1) / expected.std()


@pytest.mark.parametrize("name", RUN | SETTINGS)
def test_keys_and_values_in_bf16_stay_close(name: str, tmp_path: Path) -> None:
    assert np.quantile(hasty_errors(name, "hasty", tmp_path), 0.75) < 0.02


@pytest.mark.parametrize(("mode", "least", "most"), [("hasty", 1e-4, 0.02), ("packed", 5e-3, 0.2)])
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_haste_costs_every_token_a_little(name: str, mode: str, least: float, most: float, tmp_path: Path) -> None:
    errors = hasty_errors(name, mode, tmp_path)
    assert least < errors.min() < errors.max() < most


RESPELLED = """llama qwen3_5_moe gpt_oss deepseek_v3 deepseek_v4 glm5_next bailing_hybrid-full-query gemma3 olmo3
qwen2_5_vl phi3-longrope minimax_m2 mistral3 nemotron_h granitemoehybrid lfm2-numbered glm4_moe_lite deepseek_v2
gemma4 llama4 gemma4_small gemma3n_text kimi_linear glm_moe_dsa-shared step3p7 mimo_v2_flash-window falcon_h1 jamba
longcat_flash hunyuan_v1_moe phimoe-longrope cohere2 apertus"""


@pytest.mark.parametrize("name", RESPELLED.split())
def test_a_config_that_transformers_saved_again(name: str, tmp_path: Path) -> None:
    """Vendors' tools do that, and it respells keys."""
    from transformers import AutoConfig

    model, ids, expected = tiny_model(name)
    copy = shutil.copytree(model, tmp_path / "model")
    AutoConfig.from_pretrained(model).save_pretrained(copy)
    assert_same(our_logits(copy, ids, tmp_path), expected)


STAND_INS = """llama qwen2 qwen3 qwen3_moe qwen3_5 qwen3_5_moe mixtral granitemoe deepseek_v3 gpt_oss afmoe deepseek_v4
glm5_next llada2_moe bailing_hybrid lingv3_tts"""


@pytest.mark.long
@pytest.mark.parametrize("name", STAND_INS.split())
def test_logits_of_the_shared_stand_ins(name: str, tmp_path: Path) -> None:
    execute(sys.executable, shared("tools/tiny_model.py"), name, tmp_path / "model")
    reference = read_file((tmp_path / "model/reference.safetensors").rename(tmp_path / "reference"))
    assert_same(our_logits(tmp_path / "model", reference["input_ids"].values, tmp_path), reference["logits"].values)


# ---- Through a format and back ----

Quantized = Callable[[str, str], Path]
HOW = {
    "mlx": ["--format", "mlx", "--bits", "8"],
    # No runtime loads gpt-oss's experts so, but our own pass does.
    "compressed-tensors": ["--format", "compressed-tensors", "--bits", "8", "--allow-unsound"],
    "mlx-unquantized": ["--format", "mlx", "--set", "*=bf16"],
}


@pytest.fixture(scope="module")
def quantized(tmp_path_factory: pytest.TempPathFactory) -> Quantized:
    @cache
    def write(name: str, how: str) -> Path:
        # As transformers saves it, Gemma 3n lacks tensors that mlx-lm wants and our own pass does not.
        anyway = ["--allow-unsound"] * (name.startswith("gemma3n_text") and how.startswith("mlx"))
        return quantize(tiny_model(name)[0], tmp_path_factory.mktemp(name) / how, *HOW[how], *anyway)

    return write


@pytest.mark.parametrize("how", ["mlx", "compressed-tensors"])
@pytest.mark.parametrize("name", variants_long(FAMILIES))
def test_eight_bits_stay_close(name: str, how: str, quantized: Quantized, tmp_path: Path) -> None:
    _, ids, expected = tiny_model(name)
    assert_close(our_logits(quantized(name, how), ids, tmp_path), expected)


@pytest.mark.parametrize("name", FAMILIES)
def test_mlx_names_lose_nothing(name: str, quantized: Quantized, tmp_path: Path) -> None:
    """With no rounding, renaming, stacking and splitting must be undone exactly."""
    _, ids, expected = tiny_model(name)
    assert_same(our_logits(quantized(name, "mlx-unquantized"), ids, tmp_path), expected)


@pytest.mark.parametrize("name", [name for name, case in FAMILIES.items() if case.in_mlx])
def test_mlx_lm_agrees_on_our_output(name: str, quantized: Quantized, tmp_path: Path) -> None:
    checkpoint, ids = quantized(name, "mlx"), tiny_model(name)[1]
    assert_same(mlx_logits(checkpoint, ids), our_logits(checkpoint, ids, tmp_path))


def assert_lost_rope_keys_are_found_and_mended(source: Path, output: Path, ids: Array) -> None:
    """As other tools leave them. `check` fails if, and only if, that changes what mlx-lm computes."""
    expected, config = mlx_logits(output, ids), json.loads((output / "config.json").read_text())
    saved = json.loads((source / "config.json").read_text())
    for key in ("rope_theta", "rope_local_base_freq", "partial_rotary_factor", "rope_scaling"):
        if key not in saved.get("text_config", saved) and config.get("text_config", config).get(key):
            del config.get("text_config", config)[key]
    (output / "config.json").write_text(json.dumps(config))
    try:
        harmed = not np.array_equal(mlx_logits(output, ids), expected)
    except (TypeError, KeyError, ValueError, AttributeError):
        harmed = True
    harmed |= config["model_type"] == "qwen3_vl"  # mlx-lm finds the base, but mlx-vlm requires the key
    assert ("in rope_parameters" in bitmill("check", output, status=int(harmed)).stdout) == harmed
    if harmed:
        bitmill("check", output, "--fix", "-o", output.with_name("mended"))
        assert np.array_equal(mlx_logits(output.with_name("mended"), ids), expected)


MOST_TUNED = "llama qwen3_moe gemma3 gemma4_small qwen2_5_vl gpt_oss phi3 granitemoehybrid"


@pytest.mark.parametrize(
    "name",
    [
        name if name in MOST_TUNED.split() else pytest.param(name, marks=pytest.mark.long)
        for name, case in FAMILIES.items()
        if case.in_mlx
    ],
)
def test_mlx_lm_agrees_after_transformers_saved_the_config(name: str, tmp_path: Path) -> None:
    """As for any fine-tune. mlx-lm would take its own default for a key that is respelled, RoPE's base for one."""
    from transformers import AutoConfig

    model, ids, _ = tiny_model(name)
    if name == "cohere2":  # transformers drops the period of windows, which in every release is mlx-lm's default
        period = {"sliding_window_pattern": 4, "num_hidden_layers": 4}
        model, ids, _ = tiny_model("cohere2-released", Case(CASES[name].config | period))
    copy = shutil.copytree(model, tmp_path / "model")
    AutoConfig.from_pretrained(model).save_pretrained(copy)
    if name == "gemma3n":  # whose tiny model has no towers
        saved = json.loads((copy / "config.json").read_text())
        (copy / "config.json").write_text(json.dumps(without(saved, "vision_config", "audio_config")))
    if name == "step3p5":
        assert "release's config" in bitmill("quantize", copy, "-o", tmp_path / "out", *HOW["mlx"], status=1).stderr
        return
    output = quantize(copy, tmp_path / "out", *HOW["mlx"])
    assert_same(mlx_logits(output, ids), our_logits(output, ids, tmp_path))
    AutoConfig.from_pretrained(output)  # as its tokenizer does
    assert "config.json: " not in bitmill("check", output, "--source", copy).stdout
    assert_lost_rope_keys_are_found_and_mended(copy, output, ids)


@pytest.mark.parametrize("name", UNRUN)
def test_mlx_lm_runs_families_that_we_do_not(name: str, quantized: Quantized) -> None:
    _, ids, expected = tiny_model(name)
    assert_close(mlx_logits(quantized(name, "mlx"), ids), expected)


IN_TRANSFORMERS = """deepseek_v2 ernie4_5 gemma2 gemma3 gemma3_text glm4 glm4_moe glm4_moe_lite granite lfm2 lfm2_moe
granitemoehybrid-dense minimax_m2 ministral3 mistral3 nemotron_h nemotron_h_latent olmo2 olmo3 olmoe phi3 qwen2_moe
qwen2_5_vl qwen2_vl qwen3_next qwen3_vl seed_oss smollm3 gemma4_text gemma4_small dots1"""


@pytest.mark.parametrize("plan", ["--bits 8", "--bits 8 --set attention=int8-g32"])
@pytest.mark.parametrize("name", variants_long(IN_TRANSFORMERS.split()))
def test_transformers_loads_our_output(name: str, plan: str, tmp_path: Path) -> None:
    """It renames some modules as it loads, and looks for those names in the manifest."""
    import torch
    import transformers

    source, ids, expected = tiny_model(name)
    how = ["--runtime", "transformers", "--format", "compressed-tensors", "--group-size", "32", *plan.split()]
    has_tower = "vision_config" in CASES[name].config
    kind = transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
    model, report = kind.from_pretrained(
        quantize(source, tmp_path / "out", *how), dtype="float32", attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    with torch.no_grad():
        assert_close(model(input_ids=torch.from_numpy(ids).long(), use_cache=False).logits.numpy(), expected)


@pytest.mark.parametrize("name", ["gemma3", "gemma4", "mistral3", "qwen2_5_vl", "qwen3_vl", "nemotron_h", "lfm2_moe"])
@pytest.mark.parametrize("how", ["mlx", "compressed-tensors"])
def test_check_finds_each_tensor_of_the_source(name: str, how: str, quantized: Quantized) -> None:
    report = bitmill_json("check", quantized(name, how), "--source", tiny_model(name)[0], status=None)
    assert [found for found in report["findings"] if found["severity"] == "error"] == []


@pytest.mark.parametrize("name", ["falcon_h1", "falcon_h1-tied"])
def test_multipliers_are_folded_for_mlx_lm(name: str, tmp_path: Path) -> None:
    """A checkpoint that mlx-lm folded keeps the multipliers in its config."""
    source, ids, expected = tiny_model(name)
    output = quantize(source, tmp_path / "out", *HOW["mlx"])
    assert_close(mlx_logits(output, ids), expected)
    assert [
        found for found in bitmill_json("check", output, "--source", source)["findings"] if found["severity"] == "error"
    ] == []
    stale = {key: value for key, value in CASES[name].config.items() if "multiplier" in key}
    (output / "config.json").write_text(json.dumps(json.loads((output / "config.json").read_text()) | stale))
    assert_same(our_logits(output, ids, tmp_path), mlx_logits(output, ids))


@pytest.mark.parametrize("name", ["gemma4_small", pytest.param("gemma3n", marks=pytest.mark.long)])
def test_per_layer_embeddings_are_quantized_and_count(name: str, tmp_path: Path) -> None:
    """Nearly all the damage is the table's here, so tuned rounding gains only if later matrices see it."""
    source, ids, _ = tiny_model(name)
    (tmp_path / "text.jsonl").write_text(json.dumps({"input_ids": np.tile(ids.ravel(), 8).tolist()}))
    text = ["--text", tmp_path / "text.jsonl", "--windows", 8, "--window", ids.shape[1]]
    how = [*HOW["mlx"], "--set", "*.embed_tokens_per_layer=affine2-g32"]
    bitmill_json("quantize", source, "-o", tmp_path / "tuned", *how, *text)
    plain = quantize(source, tmp_path / "plain", *how, "--rounding", "search")
    tables = [tensor for key, tensor in read_folder(plain).items() if key.endswith("embed_tokens_per_layer.weight")]
    assert [tensor.shape[1] for tensor in tables] == [4 * 64 * 2 // 32]
    tuned, searched = bitmill_json("eval", tmp_path / "tuned", plain, "--source", source, *text)["models"][-2:]
    assert tuned["kl"] < 0.9 * searched["kl"]


def test_layers_that_share_a_cache_share_its_scales(tmp_path: Path) -> None:
    source, ids, _ = tiny_model("gemma4_small")
    (tmp_path / "text.jsonl").write_text(json.dumps({"input_ids": ids.ravel().tolist()}))
    text = ["--text", tmp_path / "text.jsonl", "--windows", 2, "--window", 48, "--rounding", "nearest"]
    tensors = read_folder(
        quantize(source, tmp_path / "out", "--format", "compressed-tensors", "--kv-cache", "fp8", *text)
    )
    for side in "kv":
        scales = [tensors[f"model.language_model.layers.{n}.self_attn.{side}_scale"].values.item() for n in range(4)]
        assert scales[2:] == scales[:2]


# Where the release's names or layouts are not those that save_pretrained writes.
RESAVED = "bailing_hybrid deepseek_v4 gemma3 kimi_linear longcat_flash qwen3_5_moe qwen3_vl_moe"


@pytest.mark.long
@pytest.mark.parametrize("name", RESAVED.split())
def test_a_model_as_save_pretrained_writes_it(name: str, tmp_path: Path) -> None:
    import torch

    case = CASES[name]
    changed = {"q_lora_rank": None} if name == "bailing_hybrid" else {}  # which transformers ignores
    model = _instantiate(case.config | changed)
    _randomize(model, np.random.default_rng(0))
    ids = tiny_model(name)[1]
    expected = _logits(model, case.config, ids)
    model.to(torch.bfloat16).save_pretrained(source := tmp_path / "model")
    assert_same(our_logits(source, ids, tmp_path), expected)
    if name == "longcat_flash":  # its experts with no weights get halves of some, which `quantize` refuses
        return
    published = json.loads((tiny_model(name)[0] / "config.json").read_text())  # mlx-lm needs the release's keys
    (source / "config.json").write_text(json.dumps(without(published, "quantization_config", "expert_dtype") | changed))
    assert_close(our_logits(quantize(source, tmp_path / "other", *HOW["compressed-tensors"]), ids, tmp_path), expected)
    output = quantize(source, tmp_path / "out", *HOW["mlx"])
    report = bitmill_json("check", output, "--source", source, status=None)
    assert [found for found in report["findings"] if found["severity"] == "error"] == []
    assert_close(mlx_logits(output, ids) if case.in_mlx else our_logits(output, ids, tmp_path), expected)


def test_a_matrix_that_mlx_lm_holds_as_two(tmp_path: Path) -> None:
    """It does so with the gate and up of the dense Granite 4, though not of the one with experts."""
    source, ids, expected = tiny_model("granitemoehybrid-dense")
    (tmp_path / "text.jsonl").write_text(json.dumps({"input_ids": ids.ravel().tolist()}))
    text = ["--text", tmp_path / "text.jsonl", "--windows", 2, "--window", 48, "--effort", "fast"]
    output = tmp_path / "out"
    bitmill("quantize", source, "-o", output, "--format=mlx", "--bits=6", "--set=*.input_linear=affine5-g32", *text)
    logits = mlx_logits(output, ids)
    assert_close(logits, expected)
    assert_same(our_logits(output, ids, tmp_path), logits)
    assert bitmill_json("check", output, "--source", source)["findings"] == []
    bitmill("convert", output, "-o", tmp_path / "again", "--format", "mlx")
    assert read_folder(tmp_path / "again").keys() == read_folder(output).keys()
    assert_same(mlx_logits(tmp_path / "again", ids), logits)
    assert_same(mlx_logits(quantize(source, tmp_path / "floats", *HOW["mlx-unquantized"]), ids), expected)


def test_gemma_3n_without_the_tensors_that_it_never_reads(tmp_path: Path) -> None:
    """transformers saves it so, and mlx-lm wants them all the same."""
    from safetensors.torch import load_file, save_file

    release, ids, _ = tiny_model("gemma3n")
    source = shutil.copytree(release, tmp_path / "model")
    tensors = load_file(release / "model.safetensors")
    kept = {name: tensor for name, tensor in tensors.items() if not re.search(r"\.[23]\.self_attn\.[kv]_", name)}
    save_file(kept, source / "model.safetensors", {"format": "pt"})
    for how in ("mlx", "mlx-unquantized"):
        assert "borrow their keys" in bitmill("quantize", source, "-o", tmp_path / "a", *HOW[how], status=1).stderr
    with pytest.raises(ValueError, match="k_proj"):
        mlx_logits(quantize(source, tmp_path / "b", *HOW["mlx"], "--allow-unsound"), ids)


def test_the_family_that_contributors_are_taught_with(tmp_path: Path) -> None:
    (tmp_path / "family.json").write_text(
        re.findall(r"(?s)```json\n(.*?)```", (ROOT / "CONTRIBUTING.md").read_text())[0]
    )
    model, ids, logits = tiny_model("granite", Case(config("granite", GRANITE_KEYS)))
    (tmp_path / "text.jsonl").write_text(json.dumps({"input_ids": ids.ravel().tolist()}))
    text = ["--text", tmp_path / "text.jsonl", "--windows", len(ids), "--window", ids.shape[1]]
    found = bitmill_json("eval", model, "--family", tmp_path / "family.json", *text)["perplexity"]
    losses = -np.take_along_axis(log_softmax(logits[:, :-1]), ids[:, 1:, None], axis=-1)
    assert found == pytest.approx(np.exp(losses.mean()), rel=1e-4)
