"""What is made of GGUF files, in transformers and in llama.cpp; and NVFP4's tensor scale there."""

import json
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest

from peers.gguf_cases import ODD_TEXTS, PASSAGE, WRITTEN, error, tiny, write
from peers.test_gguf_tokenizers import trained
from peers.tiny_configs import Case, config
from peers.tiny_models import tiny_model
from support import llama
from support.command import bitmill, bitmill_json
from support.gguf_files import U32, Gguf
from support.places import ROOT
from support.tensors import Array
from support.text import byte_level_tokenizer


def logits_of(folder: Path, ids: list[int]) -> Array:
    """By the class that the config names, as servers load it."""
    import torch
    import transformers

    kind = getattr(transformers, json.loads((folder / "config.json").read_text())["architectures"][0])
    model, loading = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(loading.values())
    with torch.no_grad():
        return np.asarray(model(torch.tensor([ids])).logits[0])


def mlx_logits_of(folder: Path, ids: list[int]) -> Array:
    import mlx.core as mx
    from mlx_lm.utils import load_model

    mx.disable_compile()  # on a CPU it needs a C++ compiler
    return np.array(load_model(folder, strict=True)[0](mx.array([ids]))[0])


FAMILIES = [json.loads(path.read_text()) for path in (ROOT / "families").glob("*.json")]
CLASSES = {kind for f in FAMILIES for kind in f.get("targets", {}).get("transformers", {}).get("classes", {})}
EXPORTED = [name for name, case in WRITTEN.items() if case.config["model_type"] in CLASSES]


def test_every_class_has_a_case() -> None:
    assert {WRITTEN[name].config["model_type"] for name in EXPORTED} == CLASSES


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n in ("llama", "qwen3_moe") else [pytest.mark.long]) for n in EXPORTED]
)
def test_transformers_and_mlx_compute_a_file_that_went_back(name: str, tmp_path: Path) -> None:
    model, ids, logits = tiny(name, tmp_path)
    file = write(model, tmp_path / "m.gguf", "--scheme", "f32")
    bitmill("convert", file, "--format", "dense", "-o", tmp_path / "out")
    assert error(logits_of(tmp_path / "out", ids), logits) < 1e-3
    result = bitmill_json("quantize", file, "--format", "mlx", "--scheme", "f32", "-o", tmp_path / "mlx")
    if result["load_command"]:
        assert error(mlx_logits_of(tmp_path / "mlx", ids), logits) < 1e-3


@pytest.mark.parametrize("kind", ["smollm", "dbrx", "llama-bpe", "pieces"])
def test_transformers_loads_its_tokenizer_and_template(kind: str, tmp_path: Path) -> None:
    from transformers import AutoTokenizer

    # For some types, such as qwen2, transformers uses rules of its own whatever the files say.
    case = Case(config("llama", vocab_size=2048, num_hidden_layers=1, tie_word_embeddings=True))
    model, tokenizer = Path(shutil.copytree(tiny_model("llama-wide", case)[0], tmp_path / "model")), trained(kind)
    tokenizer.save(str(model / "tokenizer.json"))
    (model / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    (model / "chat_template.jinja").write_text("{{ bos_token }}{{ messages[0].content }}{{ eos_token }}")
    bitmill(
        "quantize", write(model, tmp_path / "m.gguf", "--scheme", "q8_0"), "--format", "dense", "-o", tmp_path / "out"
    )
    loaded = AutoTokenizer.from_pretrained(tmp_path / "out")
    for text in [PASSAGE.read_text(), *ODD_TEXTS]:
        assert loaded.encode(text) == tokenizer.encode(text).ids
        assert loaded.decode(loaded.encode(text), skip_special_tokens=True) == text
    assert loaded.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False) == "<s>a</s>"


@pytest.mark.parametrize("known", [True, False])
def test_llama_cpp_loads_a_file_that_was_quantized_again(known: bool, tmp_path: Path) -> None:
    model, ids, logits = tiny("llama", tmp_path)
    file = Gguf.read(write(model, tmp_path / "floats.gguf", "--scheme", "f32"))
    assert "rope_freqs.weight" in file.tensors
    file.keys |= {} if known else {"llama.novelty": (U32, struct.pack("<I", 1))}
    result = bitmill_json(
        "quantize", file.write(tmp_path / "floats.gguf"), "--scheme", "q8_0", "-o", tmp_path / "m.gguf"
    )
    assert any("no family describes" in note for note in result["notes"]) != known
    assert error(np.array(llama.ask(tmp_path / "m.gguf", ids=ids)["logits"]), logits) < 0.05


@pytest.mark.parametrize(
    ("name", "scaled"),
    [
        *((name, True) for name in ("llama", "mixtral", "qwen3", "qwen3_moe")),
        *((name, False) for name in ("llama-biases", "qwen2", "granitemoe")),
    ],
)
def test_llama_cpp_multiplies_by_every_tensor_scale_that_is_written(name: str, scaled: bool, tmp_path: Path) -> None:
    widths = {"hidden_size": 128, "intermediate_size": 64, "moe_intermediate_size": 64, "head_dim": 32}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    made, ids, _ = tiny_model(f"{name}-64", Case(WRITTEN[name].config | widths | heads))
    model = Path(shutil.copytree(made, tmp_path / "model"))
    (model / "tokenizer.json").write_text(json.dumps(byte_level_tokenizer()))
    file = write(model, tmp_path / "m.gguf", "--scheme", "nvfp4")
    bitmill("convert", file, "--format", "dense", "--dtype", "f32", "-o", tmp_path / "out")
    assert any(tensor.endswith(".scale") for tensor in Gguf.read(file).tensors) == scaled
    ids = ids[0].tolist()
    assert error(np.array(llama.ask(file, ids=ids)["logits"]), logits_of(tmp_path / "out", ids)) < 0.06
