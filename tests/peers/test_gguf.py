"""GGUF files against llama.cpp itself: its logits, its tokens and its presets."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from peers.gguf_cases import ODD_TEXTS, PASSAGE, error, evaluate, perplexity, tiny, write
from peers.tiny_configs import config
from support import llama
from support import text as own
from support.command import bitmill, bitmill_json, execute
from support.models import Model
from support.places import hub_model

SMOL, GRANITE = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"


@pytest.mark.parametrize(
    "options", ["--scheme bf16", "--scheme q8_0", "--scheme q8_0 --rounding tuned --windows 2 --window 32 --text"]
)
def test_rows_are_paired_however_they_are_written(options: str, tmp_path: Path) -> None:
    model, ids, logits = tiny("llama-biases", tmp_path)
    words = [*options.split(), *([PASSAGE] if "--text" in options else [])]
    result = bitmill_json(
        "quantize", model, "--format", "gguf", "-o", tmp_path / "out", "--shard-size", "400kB", *words
    )
    assert result["files"] > 1 and result["checked"]
    assert error(np.array(llama.ask(Path(result["file"]), ids=ids)["logits"]), logits) < 0.05
    assert evaluate(tmp_path / "out", ids, tmp_path) == pytest.approx(perplexity(logits, ids), rel=0.02)


# ---- Presets ----

PRESETS = "Q2_K Q3_K_S Q3_K_M Q3_K_L Q4_K_S Q4_K_M Q5_K_S Q5_K_M Q6_K Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 IQ4_NL IQ4_XS MXFP4_MOE"


def sixteen_layers(folder: Path, experts: int, key_heads: int, width: int) -> Path:
    settings = dict(hidden_size=256, intermediate_size=width, num_hidden_layers=16, num_attention_heads=4)  # noqa: C408
    model = Model(
        config(
            "mixtral" if experts else "llama",
            settings,
            num_key_value_heads=key_heads,
            num_local_experts=experts,
            num_experts_per_tok=2,
        )
    )
    shapes = {"model.embed_tokens": (288, 256), "lm_head": (288, 256), "model.norm": (256,)}
    for layer in (f"model.layers.{number}" for number in range(16)):
        shapes |= {f"{layer}.{norm}_layernorm": (256,) for norm in ("input", "post_attention")}
        shapes |= {f"{layer}.self_attn.{x}_proj": (256 if x in "qo" else 64 * key_heads, 256) for x in "qkvo"}
        shapes |= {f"{layer}.block_sparse_moe.gate": (experts, 256)} if experts else {}
        for mlp in [f"block_sparse_moe.experts.{n}" for n in range(experts)] or ["mlp"]:
            gate, up, down = ("w1", "w3", "w2") if experts else ("gate_proj", "up_proj", "down_proj")
            shapes |= {
                f"{layer}.{mlp}.{gate}": (width, 256),
                f"{layer}.{mlp}.{up}": (width, 256),
                f"{layer}.{mlp}.{down}": (256, width),
            }
    for name, shape in shapes.items():
        model.put(f"{name}.weight", model.draw(*shape))
    (model.save(folder) / "tokenizer.json").write_text(json.dumps(own.byte_level_tokenizer()))
    return folder


@pytest.mark.parametrize(("experts", "key_heads", "width"), [(0, 1, 256), (0, 2, 96), (8, 2, 32)])
def test_presets_give_each_tensor_the_type_that_llama_quantize_does(
    experts: int, key_heads: int, width: int, tmp_path: Path
) -> None:
    model = sixteen_layers(tmp_path / "model", experts, key_heads, width)
    floats = write(model, tmp_path / "floats.gguf", "--scheme", "bf16")
    names = {
        "q_proj": "attn_q",
        "k_proj": "attn_k",
        "v_proj": "attn_v",
        "o_proj": "attn_output",
        "lm_head": "output",
        "embed_tokens": "token_embd",
    }
    names |= {
        "gate_proj": "ffn_gate",
        "up_proj": "ffn_up",
        "down_proj": "ffn_down",
        "w1": "ffn_gate_exps",
        "w3": "ffn_up_exps",
        "w2": "ffn_down_exps",
    }
    for preset in PRESETS.split():
        log = execute(llama.llama_cpp() / "bin/llama-quantize", "--dry-run", floats, preset).stderr
        theirs = {name: kind.lower() for name, kind in re.findall(r"\] (\S+)\.weight .*MiB \((\w+)\)", log)}
        ours = {}
        for module in bitmill_json("plan", model, "--format", "gguf", "--scheme", preset.lower())["modules"]:
            layer, leaf = re.match(r"model\.layers\.(\d+)", module["name"]), module["name"].split(".")[-1]
            if leaf in names:
                ours[(f"blk.{layer[1]}." if layer else "") + names[leaf]] = module["scheme"]
        assert ours == theirs, preset


def test_a_file_by_llama_quantize_is_read_and_has_the_same_tensors(tmp_path: Path) -> None:
    from gguf import GGUFReader

    model, ids = sixteen_layers(tmp_path / "model", 0, 1, 256), list(range(40, 56))
    floats, theirs = write(model, tmp_path / "floats.gguf", "--scheme", "bf16"), tmp_path / "theirs.gguf"
    execute(llama.llama_cpp() / "bin/llama-quantize", floats, theirs, "Q4_K_M", 1)
    ours = write(model, tmp_path / "ours.gguf")
    layouts = [{t.name: (t.tensor_type, *t.shape) for t in GGUFReader(file).tensors} for file in (ours, theirs)]
    assert layouts[0] == layouts[1]
    bitmill("check", theirs, "--source", model)
    expected = perplexity(llama.ask(theirs, ids=ids)["logits"], ids)
    assert evaluate(theirs, ids, tmp_path) == pytest.approx(expected, rel=0.02)


# ---- Real models ----


@pytest.mark.parametrize("name", [SMOL, pytest.param(GRANITE, marks=pytest.mark.long)])
def test_a_real_model_has_its_tokens_and_perplexity_and_answers_and_stops(name: str, tmp_path: Path) -> None:
    from tokenizers import Tokenizer

    model, texts = hub_model(name), [PASSAGE.read_text(), *ODD_TEXTS]
    file = write(model, tmp_path / "m.gguf", "--scheme", "q8_0")
    expected = [Tokenizer.from_file(str(model / "tokenizer.json")).encode(text).ids for text in texts]
    ids = expected[0][:64]
    answer = llama.ask(file, texts, ids)
    assert answer["tokens"] == expected
    assert perplexity(answer["logits"], ids) == pytest.approx(evaluate(file, ids, tmp_path), rel=0.01)
    question = "What is the capital of France? Answer in one short sentence."
    chat = ["--jinja", "-st", "-p", question, "-n", 40, "--temp", 0, "-c", 256, "-t", 1]
    said = execute(llama.llama_cpp() / "bin/llama-completion", "-m", file, *chat).stdout
    assert "Paris" in said and "[end of text]" in said
