"""`eval` and `run`, against a forward pass in numpy."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from support.command import BITMILL, bitmill, bitmill_json, peak_memory, quantize, refusal
from support.decoding import decode_folder
from support.forward import Forward, lively_model, save_ids
from support.models import HIDDEN, Model, make_model
from support.tensors import Array
from support.text import byte_tokenizer

WINDOWS, WINDOW = 3, 70


def text_options(folder: Path, windows: int = WINDOWS, window: int = WINDOW) -> tuple[Array, list[object]]:
    ids = save_ids(folder / "text.jsonl", windows, window)
    return ids, ["--text", folder / "text.jsonl", "--windows", windows, "--window", window]


def perplexity(scores: Array, ids: Array) -> float:
    return float(np.exp(-np.take_along_axis(scores[:, :-1], ids[:, 1:, None], -1).mean()))


def disturbed(family: str, size: float) -> Model:
    model = lively_model(family)
    for name, tensor in list(model.tensors.items()):
        model.put(name, tensor.values * (1 + size * model.random.standard_normal(tensor.shape)))
    return model


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_every_figure(tmp_path: Path, family: str) -> None:
    ids, text = text_options(tmp_path)
    source, model = lively_model(family), disturbed(family, 0.1)
    result = bitmill_json("eval", model.save(tmp_path / "model"), "--source", source.save(tmp_path / "source"), *text)

    first, second = Forward.of(source), Forward.of(model)
    p, q = first.run(ids), second.run(ids)
    kl = (np.exp(p) * (p - q)).sum(-1)[:, :-1]
    expected = {
        "tokens": WINDOWS * (WINDOW - 1),
        "perplexity": perplexity(q, ids),
        "source_perplexity": perplexity(p, ids),
        "kl": kl.mean(),
        "kl_standard_error": kl.mean(1).std(ddof=1) / np.sqrt(WINDOWS),
        "kl_median": np.median(kl),
        "kl_p99": np.quantile(kl, 0.99),
        "top1": (p.argmax(-1) == q.argmax(-1))[:, :-1].mean(),
    }
    assert {key: result[key] for key in expected} == pytest.approx(expected, rel=1e-3)
    pairs = zip(first.residuals, second.residuals, strict=True)
    errors = [np.sqrt((((x - y) ** 2).sum(-1) / (x**2).sum(-1)).mean()) for x, y in pairs]
    assert result["layer_errors"] == pytest.approx(errors, rel=1e-3)


def test_several_models_share_a_pass_and_a_table(tmp_path: Path) -> None:
    _, text = text_options(tmp_path)
    source = lively_model().save(tmp_path / "source")
    models = [source, *(disturbed("llama", size).save(tmp_path / f"by-{size}") for size in (0.05, 0.2))]
    together = bitmill_json("eval", *models, "--source", source, *text)["models"]
    assert together[0]["kl"] < 1e-9 < together[1]["kl"] < together[2]["kl"]
    assert together[0]["top1"] == 1
    assert together[2] == bitmill_json("eval", models[2], "--source", source, *text)["models"][0]
    alone = bitmill_json("eval", *models, *text)["models"]
    assert [model["perplexity"] for model in alone] == [model["perplexity"] for model in together]
    table = bitmill("eval", *models, "--source", source, *text).stdout
    assert re.search(rf"by-0\.2 .* {together[2]['perplexity']:.3f} ", table)


@pytest.mark.parametrize("how", ["mlx --bits 3", "gptq", "awq", "modelopt --scheme nvfp4"])
def test_quantized_weights_run_as_they_decode(tmp_path: Path, how: str) -> None:
    ids, text = text_options(tmp_path)
    model = lively_model()
    output = quantize(model.save(tmp_path / "source"), tmp_path / "out", "--format", *how.split())
    result = bitmill_json("eval", output, *text)
    scores = Forward(model.config, decode_folder(output)).run(ids)
    assert result["perplexity"] == pytest.approx(perplexity(scores, ids), rel=1e-4)
    assert (result["weights_only"], result["notes"]) == (False, [])


@pytest.mark.unsanitized
def test_the_least_memory_that_it_asks_for_is_enough_and_changes_nothing(tmp_path: Path) -> None:
    _, text = text_options(tmp_path, 64, 128)
    source = lively_model("mixtral").save(tmp_path / "source")
    command = ["eval", disturbed("mixtral", 0.1).save(tmp_path / "model"), "--source", source, *text]
    least = re.findall(r"pass --memory (\d+)MiB", refusal(*command, "--memory", "16MiB"))[0]
    tight, roomy = bitmill_json(*command, "--memory", f"{least}MiB"), bitmill_json(*command, "--threads", 3)
    assert tight["spilled_bytes"] > 0 == roomy["spilled_bytes"]
    assert tight["models"] == roomy["models"]
    assert peak_memory(BITMILL, *command, "--memory", f"{least}MiB") <= int(least) << 20


@pytest.mark.unsanitized
@pytest.mark.parametrize("command", ["eval", "calibrate"])
def test_a_small_text_is_not_blamed_for_a_small_cap(tmp_path: Path, command: str) -> None:
    output = ["-o", tmp_path / "out"] if command == "calibrate" else []
    words = [command, make_model().save(tmp_path / "model"), *output, *text_options(tmp_path)[1], "--memory"]
    bitmill(*words, re.findall(r"pass --memory (\w+)", refusal(*words, "2MiB"))[0])


def test_an_unknown_family_is_told_what_still_works(tmp_path: Path) -> None:
    message = refusal("eval", make_model("gpt2").save(tmp_path / "model"), *text_options(tmp_path)[1])
    assert all(words in message for words in ("no forward pass", "'gpt2'", "--rounding nearest", "llama"))


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ({"num_attention_heads": 8}, "q_proj is [256, 256], where [512, 256] was expected"),
        ({"num_key_value_heads": 0}, "num_key_value_heads in config.json is not a whole number"),
        ({"hidden_size": None}, "needs hidden_size"),
        ({"head_dim": 0}, "head_dim in config.json is not a whole number"),
        ({"rms_norm_eps": "small"}, "rms_norm_eps"),
        ({"hidden_act": "gelu"}, "hidden_act to gelu"),
        ({"rope_scaling": {"rope_type": "newest"}}, "rope_type to newest"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2}, "max_position_embeddings": 64}, "at most 64 tokens"),
        ({"is_causal": False}, "is_causal to false"),
        ({"hidden_act": ["gelu"]}, "hidden_act in config.json is not a string"),
        ({"model_type": "mistral", "layer_types": ["full_attention"]}, "no entry for layer 1"),
        ({"rope_scaling": "yarn"}, "not an object"),
        ({"rope_parameters": {"rope_theta": "1e6"}}, "rope_theta in config.json is not a finite number"),
        ({"model_type": "qwen3"}, "model.layers.0.self_attn.q_norm is missing"),
    ],
)
def test_a_config_that_does_not_fit(tmp_path: Path, config: dict[str, Any], complaint: str) -> None:
    model = make_model()
    model.config |= config
    assert complaint in refusal("eval", model.save(tmp_path / "model"), *text_options(tmp_path)[1])


def test_a_tensor_that_the_pass_would_ignore(tmp_path: Path) -> None:
    model = make_model()
    model.norm("model.layers.1.extra_norm")
    assert "extra_norm has no place" in refusal("eval", model.save(tmp_path / "model"), *text_options(tmp_path)[1])


def test_logits_that_overflow(tmp_path: Path) -> None:
    model = lively_model()
    model.put("model.norm.weight", np.full(HIDDEN, 3e38))
    assert "not finite" in refusal("eval", model.save(tmp_path / "model"), *text_options(tmp_path)[1])


def test_a_source_that_is_another_model(tmp_path: Path) -> None:
    source = make_model()
    source.config["num_hidden_layers"] = 1
    source.tensors = {name: tensor for name, tensor in source.tensors.items() if ".layers.1." not in name}
    models = [make_model().save(tmp_path / "model"), "--source", source.save(tmp_path / "source")]
    assert "has 2 layers" in refusal("eval", *models, *text_options(tmp_path)[1])


def test_missing_arguments(tmp_path: Path) -> None:
    model = make_model().save(tmp_path / "model")
    assert "--text" in refusal("eval", model, status=2)
    assert "--prompt" in refusal("run", model, status=2)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_run_is_greedy_and_stops_at_the_end_token(tmp_path: Path, family: str) -> None:
    model = lively_model(family)
    ids = list(b"Once")
    for _ in range(12):
        ids.append(int(Forward.of(model).run(np.array([ids]))[0, -1].argmax()))
    folder = model.save(tmp_path / "model")
    (folder / "tokenizer.json").write_text(json.dumps(byte_tokenizer()))
    assert bitmill_json("run", folder, "--prompt", "Once", "--tokens", 12)["ids"] == ids[4:]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [ids[9]]}))
    assert bitmill_json("run", folder, "--prompt", "Once")["ids"] == ids[4 : ids.index(ids[9], 4) + 1]


BLOCK, MASK = 8, 300


def as_diffusion_model(model: Model, folder: Path) -> Path:
    """Saves a Llama under LLaDA2's names, and lets `model`'s own tokens see their whole block."""
    model.config["block_size"] = BLOCK
    settings = {
        "model_type": "llada2_moe",
        "first_k_dense_replace": 2,
        "mask_token_id": MASK,
        "use_qk_norm": False,
        "partial_rotary_factor": 1,
    }
    renamed = Model(model.config | settings)
    for name, tensor in model.tensors.items():
        if name.endswith("q_proj.weight"):
            parts = [model.tensors[name.replace("q_proj", f"{part}_proj")].values for part in "qkv"]
            renamed.put(name.replace("self_attn.q_proj", "attention.query_key_value"), np.concatenate(parts))
        elif not re.search("[kv]_proj", name):
            renamed.put(
                name.replace("self_attn.o_proj", "attention.dense").replace("embed_tokens", "word_embeddings"),
                tensor.values,
            )
    (renamed.save(folder) / "tokenizer.json").write_text(json.dumps(byte_tokenizer()))
    return folder


def test_a_diffusion_model_is_scored_behind_its_masks(tmp_path: Path) -> None:
    model = lively_model()
    ids, text = text_options(tmp_path, 1, 4)
    result = bitmill_json("eval", as_diffusion_model(model, tmp_path / "model"), *text)
    assert (result["scored"], result["tokens"]) == ("masked tokens", 1)
    scores = Forward.of(model).run(np.where(np.eye(4), MASK, ids))
    assert np.abs(scores[range(4), range(4), ids[0]] + np.log(result["perplexity"])).min() < 1e-4


def test_no_other_token_stands_in_for_a_mask_outside_the_vocabulary(tmp_path: Path) -> None:
    folder = as_diffusion_model(lively_model(), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    del config["mask_token_id"]
    (folder / "config.json").write_text(json.dumps(config))
    assert "set mask_token_id" in refusal("eval", folder, *text_options(tmp_path, 1, 4)[1])
    assert "set mask_token_id" in refusal("run", folder, "--prompt", "Once")


def test_a_diffusion_model_fills_blocks_surest_first(tmp_path: Path) -> None:
    model, prompt = lively_model(), "Once upon a"
    folder, ids = as_diffusion_model(model, tmp_path / "model"), list(prompt.encode())
    for end in (2 * BLOCK, 3 * BLOCK):
        ids += [MASK] * (end - len(ids))
        while MASK in ids:
            chances = np.exp(Forward.of(model).run(np.array([ids]))[0])
            chances[:, MASK] = 0
            chances *= (np.array(ids) == MASK)[:, None] / chances.sum(1, keepdims=True)
            place, token = np.unravel_index(chances.argmax(), chances.shape)
            ids[place] = int(token)
    assert bitmill_json("run", folder, "--prompt", prompt, "--tokens", 10)["ids"] == ids[len(prompt) :][:10]


@pytest.mark.unsanitized
def test_a_real_model_talks_sense(smol: Path) -> None:
    assert "Paris" in bitmill("run", smol, "--prompt", "The capital of France is", "--tokens", 4).stdout
