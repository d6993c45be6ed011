"""Driving the tokenizer and the corpus through tests/unit/tokenize_tool.c."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from support.command import execute, tool
from support.tensors import Tensor, write_file

TOKENIZE = tool("tokenize_tool")


def model_with(folder: Path, tokenizer: dict[str, Any] | str | None) -> Path:
    """A checkpoint of one tensor, with `tokenizer` as its tokenizer.json."""
    folder.mkdir(exist_ok=True)
    write_file(folder / "model.safetensors", {"norm.weight": Tensor.of(np.ones(1, np.float32), "F32")})
    if tokenizer is not None:
        text = tokenizer if isinstance(tokenizer, str) else json.dumps(tokenizer, indent=1)
        (folder / "tokenizer.json").write_text(text, encoding="utf-8")
    return folder


def byte_tokenizer(**changes: object) -> dict[str, Any]:
    """A tokenizer.json under which a text's ids are its bytes, and <|end|> is 256."""
    vocab = {f"<0x{byte:02X}>": byte for byte in range(256)}
    return {
        "added_tokens": [{"id": 256, "content": "<|end|>", "special": True}],
        "model": {"type": "BPE", "byte_fallback": True, "vocab": vocab, "merges": []},
    } | changes


def ask(model: Path, scratch: Path, encode: Sequence[str] = (), decode: Sequence[Sequence[int]] = ()) -> dict[str, Any]:
    """The answers under the same two keys, with the tokenizer's `size`, `begin` and `special` ids."""
    questions = scratch / "questions.json"
    questions.write_text(json.dumps({"encode": encode, "decode": decode}, ensure_ascii=False), encoding="utf-8")
    answers = json.loads(execute(TOKENIZE, "ask", model, questions).stdout)
    return answers | {"decode": [bytes.fromhex(text).decode() for text in answers["decode"]]}


def byte_level_tokenizer(**changes: object) -> dict[str, Any]:
    """The same in GPT-2's spelling, with one merge: "ab" is 256, and <|end|> is 257."""
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in shown]
    vocab = {chr(byte if byte in shown else 256 + hidden.index(byte)): byte for byte in range(256)} | {"ab": 256}
    return {
        "added_tokens": [{"id": 257, "content": "<|end|>", "special": True}],
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True},
        "decoder": {"type": "ByteLevel"},
        "model": {"type": "BPE", "vocab": vocab, "merges": ["a b"]},
    } | changes
