"""Models whose description, and not their weights, is what takes memory. The benchmark of limits makes them larger."""

import json
from pathlib import Path
from typing import Any

from support.experts import save_many_experts
from support.text import byte_tokenizer

LONGEST_WORD, LAST_TOKEN_ID = 2**21, 2**22 - 1


def with_config(folder: Path, **members: Any) -> Path:
    config = save_many_experts(folder, 1, 2) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | members, separators=(",", ":")))
    return folder


def with_text(folder: Path, vocabulary: dict[str, int], merges: list[str], text: str) -> Path:
    """The text is in text.txt."""
    tokenizer = byte_tokenizer(added_tokens=[], model={"type": "BPE", "vocab": vocabulary, "merges": merges})
    (save_many_experts(folder, 1, 2) / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "text.txt").write_text(text)
    return folder


def with_longest_word(folder: Path) -> Path:
    return with_text(folder, {"a": 0, "aa": 1}, ["a a"], "a" * LONGEST_WORD)


def with_last_token_id(folder: Path) -> Path:
    return with_text(folder, {"a": 0, "b": LAST_TOKEN_ID}, [], "a" * 100)
