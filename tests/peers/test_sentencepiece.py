"""A tokenizer.model with no tokenizer.json, against SentencePiece itself and against transformers."""

import json
from pathlib import Path
from typing import Any

import pytest
import sentencepiece

from peers.test_tokenizer import prose, random_texts
from support.command import refusal
from support.models import make_model
from support.text import ask

PLAIN = {"model_type": "bpe", "normalization_rule_name": "identity", "remove_extra_whitespaces": False}


def trained(folder: Path, config: dict[str, Any], **settings: Any) -> Path:
    make_model().save(folder)
    with (folder / "tokenizer.model").open("wb") as file:
        options = PLAIN | {"vocab_size": 500, "byte_fallback": True, "minloglevel": 2, "num_threads": 1} | settings
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(prose().split("\n")), model_writer=file, **options
        )
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    "settings",
    [{}, {"add_dummy_prefix": False, "user_defined_symbols": ["<b>", "12"], "allow_whitespace_only_pieces": True}],
)
def test_as_sentencepiece_does(settings: dict[str, Any], tmp_path: Path) -> None:
    model = trained(tmp_path, {"tokenizer_class": "Ernie4_5_Tokenizer"}, **settings)
    theirs = sentencepiece.SentencePieceProcessor(model_file=str(model / "tokenizer.model"))
    texts = [prose(), " a  b ", *random_texts(0, 300, ["<b>", "12"])]
    texts = [text for text in texts if not any(special in text for special in ("<s>", "</s>", "<unk>"))]
    expected = [theirs.encode(text) for text in texts]
    ours = ask(model, model, texts, expected)
    assert not [text for text, ids, wanted in zip(texts, ours["encode"], expected, strict=True) if ids != wanted]
    assert ours["decode"] == [theirs.decode(ids) for ids in expected]
    assert (ours["size"], ours["special"], ours["begin"]) == (500, [0, 1, 2], -1)


@pytest.mark.parametrize("config", [{}, {"legacy": True}, {"add_prefix_space": False}])
def test_as_transformers_does(config: dict[str, Any], tmp_path: Path) -> None:
    from transformers import AutoTokenizer

    flags = {"special": True, "normalized": False, "lstrip": False, "rstrip": False, "single_word": False}
    added = {"501": flags | {"content": "<|end|>", "rstrip": True}, "500": flags | {"content": "<|user|>"}}
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "added_tokens_decoder": added}
    model = trained(tmp_path, settings | config)
    theirs = AutoTokenizer.from_pretrained(model)
    texts = [prose(), " a<|user|>b <|end|> c", *random_texts(1, 300, ["<|user|>", "<|end|>", "</s>"])]
    ours = ask(model, model, texts)
    assert ours["encode"] == [theirs.encode(text, add_special_tokens=False) for text in texts]
    assert [ours["begin"]] == theirs.encode("")


@pytest.mark.parametrize("settings", [{"model_type": "unigram"}, {"normalization_rule_name": "nmt_nfkc"}])
def test_other_kinds_are_refused_with_a_way_out(settings: dict[str, Any], tmp_path: Path) -> None:
    model = trained(tmp_path, {}, **settings)
    (tmp_path / "a.txt").write_text("a")
    assert "AutoTokenizer.from_pretrained" in refusal("eval", model, "--text", tmp_path / "a.txt")


def test_a_damaged_file_is_named(tmp_path: Path) -> None:
    file = trained(tmp_path, {}) / "tokenizer.model"
    whole = file.read_bytes()
    (tmp_path / "a.txt").write_text("a")
    for damaged in (whole[:1001], whole[:-3], b"IQ== 0\nIg== 1\n", b"\x0a" + b"\xff" * 20, b""):
        file.write_bytes(damaged)
        assert "tokenizer.model" in refusal("eval", tmp_path, "--text", tmp_path / "a.txt")
