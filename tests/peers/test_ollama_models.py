"""Each family in Ollama, which runs some in an engine of its own, and the rest in a llama.cpp older than ours."""

import json
import urllib.error
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pytest

from peers.gguf_cases import USUAL_YARN, WRITTEN, changed, tiny
from peers.tiny_configs import VOCABULARY
from support import llama
from support.command import bitmill, refusal
from support.ollama import Ollama, serving
from support.text import byte_level_tokenizer

pytestmark = pytest.mark.long

TEXT = "Thequickbrownfoxjumpsover12lazydogs"


def every(period: int) -> dict[str, object]:
    kinds = ["sliding_attention"] * (period - 1) + ["full_attention"]
    return {"num_hidden_layers": period, "layer_types": kinds, "sliding_window_pattern": period}


# What Ollama has fixed, these take as the published models have it. Its own engine's windows are one token longer.
WIDE = {"sliding_window": 64}
PUBLISHED = {
    "cohere2": every(4),
    "gemma3_text": every(6) | WIDE,
    "gemma4_text": WIDE,
    "gemma4_small": WIDE,
    "gpt_oss": WIDE,
    "glm4_moe": {"attention_bias": True},
    "nemotron_h": {"n_group": 1, "topk_group": 1},
    "olmo3": every(4),
}
AS_THEY_ARE = """afmoe ernie4_5_moe exaone4 gemma2 glm glm4_moe_lite glm4v granitemoehybrid hunyuan_v1_moe lfm2 lfm2_moe
llama llama-yarn mamba mamba2 minimax_m2 ministral3 nemotron_h-dense olmo2 phi3-longrope qwen2_5_vl qwen3 qwen3_5
qwen3_5_moe qwen3_moe qwen3_next qwen3_vl qwen3_vl_moe seed_oss apertus bamba falcon_h1 jamba youtu"""
REFUSED = """bailing_hybrid deepseek_v3 deepseek_v32 deepseek_v4 exaone_moe glm5_next glm_moe_dsa kimi_linear llama4
mimo_v2_flash mistral4 nemotron_h_latent qwen3-yarn qwen3_moe-yarn solar_open step3p5 youtu-tied gemma3n_text"""
CHANGES = PUBLISHED | {
    "gemma3n_text": WIDE,
    "llama4": {"head_dim": 128, "num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size": 256},
    "qwen3-yarn": USUAL_YARN,
    "qwen3_moe-yarn": USUAL_YARN,
}


@pytest.fixture(scope="module")
def ollama(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Ollama]:
    with serving(tmp_path_factory.mktemp("ollama") / "home") as server:
        yield server


def wordy(name: str, folder: Path) -> Path:
    """The model, with tokens that are all whole text, since Ollama gives no score with any other."""
    base = name.removesuffix("-yarn")
    if name in CHANGES:
        inner = WRITTEN[base].config.get("text_config", WRITTEN[base].config)
        model = tiny(f"{name}-ollama", folder, changed(base, inner, CHANGES[name]))[0]
    else:
        model = tiny(name, folder)[0]
    tokenizer = byte_level_tokenizer(added_tokens=[])
    vocabulary = {token: n for token, n in tokenizer["model"]["vocab"].items() if n < 128} | {"ab": 128}
    tokenizer["model"]["vocab"] = vocabulary | {f"w{n}": n for n in range(129, VOCABULARY)}
    if name == "gemma3n_text":  # for which it knows only SentencePiece. The text falls back to bytes.
        pieces = {f"<0x{n:02X}>": n for n in range(256)} | {f"w{n}": n for n in range(256, VOCABULARY)}
        tokenizer |= {
            "model": {"type": "BPE", "vocab": pieces, "merges": [], "byte_fallback": True},
            "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
            "pre_tokenizer": None,
            "decoder": None,
        }
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    return model


def expected_scores(file: Path) -> np.ndarray:
    logits = np.array(llama.ask(file, ids=list(TEXT.encode()))["logits"][-1])
    return np.asarray(logits - np.logaddexp.reduce(logits))


def distance(ollama: Ollama, model: Path, *options: object) -> float:
    """From llama.cpp's best scores, which test_gguf_models holds to those of transformers."""
    file = model.with_name("m.gguf")
    bitmill("quantize", model, "--runtime", "ollama", "--scheme", "f32", "-o", file, *options)
    ollama.create(file.with_suffix(".Modelfile"))
    scores = [token["logprob"] for token in ollama.go_on(TEXT)["logprobs"][0]["top_logprobs"]]
    return float(np.abs(np.sort(expected_scores(file))[::-1][: len(scores)] - scores).max())


@pytest.mark.parametrize("name", [*AS_THEY_ARE.split(), *PUBLISHED])
def test_it_computes_what_llama_cpp_does(name: str, ollama: Ollama, tmp_path: Path) -> None:
    assert distance(ollama, wordy(name, tmp_path)) < 0.005


@pytest.mark.parametrize("name", REFUSED.split())
def test_what_it_cannot_load_or_computes_wrongly_is_refused(name: str, ollama: Ollama, tmp_path: Path) -> None:
    model = wordy(name, tmp_path)
    assert "Ollama 0.24 does not" in refusal("quantize", model, "--runtime", "ollama", "-o", tmp_path / "out")
    rule = {"pre_tokenizer": "deepseek-v3"} if name == "deepseek_v3" else {}  # by which it chooses its engine
    family = {"bitmill_family": 1, "name": "published", "targets": {"llama.cpp": rule}}
    (tmp_path / "family.json").write_text(json.dumps(family))
    try:
        assert distance(ollama, model, "--allow-unsound", "--family", tmp_path / "family.json") > 0.05
    except urllib.error.HTTPError as failure:
        assert "load" in failure.read().decode()


def test_its_own_engine_stops_at_every_end(ollama: Ollama, tmp_path: Path) -> None:
    model = wordy("qwen3", tmp_path)
    bitmill("quantize", model, "--scheme", "f32", "-o", tmp_path / "plain.gguf")
    ends = {"eos_token_id": [2, int(expected_scores(tmp_path / "plain.gguf").argmax())]}
    (model / "generation_config.json").write_text(json.dumps(ends))
    bitmill("quantize", model, "--runtime", "ollama", "--scheme", "f32", "-o", tmp_path / "m.gguf")
    ollama.create(tmp_path / "m.Modelfile")
    assert ollama.go_on(TEXT)["done_reason"] == "stop"
