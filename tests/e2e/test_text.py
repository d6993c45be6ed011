"""Reading --text files and cutting windows, and the tokenizer's refusals. Under the tokenizer here, ids are bytes."""

import gzip
import json
import random
import string
from pathlib import Path
from typing import Any

import pytest

from support.command import execute, peak_memory
from support.text import TOKENIZE, ask, byte_tokenizer, model_with

VOCABULARY, MEMORY = 257, 1 << 28
TEXT = "Größe: 5 €\n\n\t𝔘 {and} more\n"


@pytest.fixture
def model(tmp_path: Path) -> Path:
    return model_with(tmp_path / "model", byte_tokenizer())


def saved(model: Path, name: str, content: str | bytes) -> Path:
    path = model.parent / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read(model: Path, name: str, content: str | bytes, *windows: int) -> dict[str, list[int]]:
    path = saved(model, name, content)
    return json.loads(execute(TOKENIZE, "corpus", model, path, VOCABULARY, MEMORY, *windows).stdout)


def refused(model: Path, name: str, content: str | bytes, *windows: int, limits: Any = (VOCABULARY, MEMORY)) -> str:
    return execute(TOKENIZE, "corpus", model, saved(model, name, content), *limits, *windows, status=1).stderr


# ---- Plain text ----


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_however_it_was_saved(model: Path, encoding: str, line_end: str) -> None:
    assert read(model, "a.txt", TEXT.replace("\n", line_end).encode(encoding))["ids"] == list(TEXT.encode())


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_wide_encodings_need_their_mark(model: Path, encoding: str) -> None:
    assert read(model, "a.txt", f"\ufeff{TEXT}".encode(encoding))["ids"] == list(TEXT.encode())
    assert "without a byte-order mark" in refused(model, "a.txt", "plain words".encode(encoding))


def test_special_tokens_are_recognised_and_nothing_is_added(model: Path) -> None:
    assert read(model, "a.txt", "a<|end|>\0<|end")["ids"] == [97, 256, 0, *b"<|end"]


@pytest.mark.parametrize(
    ("name", "text"), [("a.txt", '{"name": "x"}\nis JSON'), ("a.md", "[1] A note"), ("a", "{{Infobox}}"), ("a", "")]
)
def test_text_that_looks_a_little_like_json(model: Path, name: str, text: str) -> None:
    assert read(model, name, text)["ids"] == list(text.encode())


def test_a_pipe(model: Path) -> None:
    result = execute(TOKENIZE, "corpus", model, "/dev/stdin", VOCABULARY, MEMORY, input='{"id": 1, "text": "ab"}\n')
    assert json.loads(result.stdout)["ids"] == [97, 98]


# ---- Records ----

RECORDS: list[dict[str, object]] = [
    {"id": 7, "text": 'a\r\n"}\0é'},
    {"input_ids": [1, 2.0, 256]},
    {"text": ""},
    {"text": "ignored", "input_ids": [9, 3, 4, 999], "attention_mask": [0, 1, 1, 0]},
    {"input_ids": [[5], [6, 7]]},
    {"messages": [], "text": "𝔘", "input_ids": None},
]
RECORD_IDS = [*'a\r\n"}\0é'.encode(), 1, 2, 256, 3, 4, 5, 6, 7, *"𝔘".encode()]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
LAYOUTS = {
    "lines": LINES.encode(),
    "windows": LINES.replace("\n", "\r\n").encode("utf-16"),
    "blank-lines": ("\n" + LINES.replace("\n", "\n \n").rstrip()).encode("utf-8-sig"),
    "files-joined": LINES.replace("\n{", "\n\ufeff{").encode("utf-8-sig"),
    "indented": "\n".join(json.dumps(record, indent=2, ensure_ascii=False) for record in RECORDS).encode(),
    "list": json.dumps(RECORDS, indent=2).encode(),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["a.jsonl", "a.txt"])
def test_records(model: Path, layout: str, name: str) -> None:
    assert read(model, name, LAYOUTS[layout])["ids"] == RECORD_IDS


def test_ids_need_no_tokenizer(tmp_path: Path) -> None:
    model = model_with(tmp_path / "model", None)
    assert read(model, "a.jsonl", '{"input_ids": [3, 4]}')["ids"] == [3, 4]
    assert "has no tokenizer.json" in refused(model, "a.jsonl", '{"text": "a"}')


GOOD = '{"text": "a"}\n\n'
BAD_FILES: dict[str, tuple[str, str | bytes, str]] = {
    "latin-1": ("a.txt", "one\ntwö".encode("latin-1"), "a.txt: line 2 is not valid UTF-8"),
    "gzip": ("a.jsonl", gzip.compress(b"text"), "gzip file, not text; unpack it"),
    "parquet": ("a.parquet", b"PAR1\x15\x04", "Parquet file, not text; pass --text the JSON Lines"),
    "lfs": ("a.txt", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "syntax": ("a.jsonl", GOOD + '{"text": oops}\n' + GOOD, "a.jsonl: line 3, column 10: not valid JSON"),
    "cut-record": ("a.jsonl", GOOD + '{"text": "b', "line 3, column 12: not valid JSON: it ends too early"),
    "cut-list": ("a.json", "[" + GOOD, "the list of records is never closed"),
    "no-record": ("a.jsonl", GOOD + "just words", "line 3: expected a record"),
    "other-key": ("a.data", '{"content": "a", "url": "b"}', "(its keys: `content`, `url`)"),
    "null-text": ("a.jsonl", GOOD + '{"text": null}', "line 3: the record has neither a string under `text`"),
    "large-id": ("a.jsonl", GOOD + '{"input_ids": [1, 257]}', "line 3: item 2 of `input_ids` is not a whole"),
    "negative-id": ("a.jsonl", '{"input_ids": [-100]}', "number from 0 to 256"),
    "broken-id": ("a.jsonl", '{"input_ids": [1.5]}', "item 1 of `input_ids`"),
    "ids-as-text": ("a.jsonl", '{"input_ids": "1 2"}', "must be a list"),
    "short-mask": ("a.jsonl", '{"input_ids": [1, 2], "attention_mask": [1]}', "as long as `input_ids`"),
    "messages": ("a.txt", GOOD + '{"messages": []}', "line 3: `messages` must be a list of one message"),
}


@pytest.mark.parametrize("case", BAD_FILES)
def test_bad_files(model: Path, case: str) -> None:
    name, content, message = BAD_FILES[case]
    assert message in refused(model, name, content)


def test_a_tokenizer_larger_than_the_embedding(model: Path) -> None:
    assert "gives the id 122, but the embedding" in refused(model, "a.txt", "az", limits=(100, MEMORY))


def test_too_much_for_memory(model: Path) -> None:
    assert "raise --memory by 7MiB" in refused(model, "a.txt", "a" * (1 << 20), limits=(VOCABULARY, 1 << 20))
    record = json.dumps({"input_ids": [1] * 30_000})
    assert "split it into several" in refused(model, "a.jsonl", record, limits=(VOCABULARY, 1 << 20))


# ---- Windows ----

COUNTING = json.dumps({"input_ids": list(range(43))})


def test_first_windows(model: Path) -> None:
    assert read(model, "a.jsonl", COUNTING, 3, 4)["windows"] == list(range(12))


@pytest.mark.parametrize(("held", "starts"), [(0, []), (1, [24]), (2, [12, 32]), (6, [4, 12, 16, 24, 32, 36])])
def test_spread_windows(model: Path, held: int, starts: list[int]) -> None:
    result = read(model, "a.jsonl", COUNTING, 4, 4, held)
    assert result["windows"] == [start + i for start in (0, 8, 20, 28) for i in range(4)]
    assert result["held"] == [start + i for start in starts for i in range(4)]


def test_too_little_text(model: Path) -> None:
    message = refused(model, "a.jsonl", COUNTING, 300, 4)
    assert "it has 43 tokens, and 1,200 are needed for 300 windows of 4" in message
    assert "or pass --windows 10" in message
    assert "or pass --windows 8" in refused(model, "a.jsonl", COUNTING, 9, 4, 2)
    assert "or pass --windows 1 --window 43" in refused(model, "a.jsonl", COUNTING, 16, 512)
    assert "it has 0 tokens" in refused(model, "a.txt", "", 1 << 40, 1 << 40)


# ---- Tokenizers ----


def bpe(**changes: object) -> dict[str, Any]:
    return byte_tokenizer(model={"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": ["a b"]} | changes)


def split(pattern: str) -> dict[str, Any]:
    return byte_tokenizer(pre_tokenizer={"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"})


NESTED = {"type": "Sequence", "normalizers": [{"type": "NFC"}, {"type": "Precompiled"}]}
BAD_TOKENIZERS: dict[str, tuple[dict[str, Any] | str, str]] = {
    "unigram": (byte_tokenizer(model={"type": "Unigram", "vocab": [["a", 0.0]]}), "the model 'Unigram' is not"),
    "untyped": (byte_tokenizer(model={"vocab": {"a": 0}}), "the model 'WordPiece' is not"),
    "suffix": (bpe(end_of_word_suffix="</w>"), "'end_of_word_suffix' is not supported"),
    "dropout": (bpe(dropout=0.1), "'dropout' is not supported"),
    "normalizer": (byte_tokenizer(normalizer=NESTED), "the normalizer 'Precompiled' is not supported; give --text"),
    "pre-tokenizer": (byte_tokenizer(pre_tokenizer={"type": "Whitespace"}), "the pre-tokenizer 'Whitespace' is not"),
    "decoder": (byte_tokenizer(decoder={"type": "CTC"}), "the decoder 'CTC' is not"),
    "steps": (byte_tokenizer(normalizer=NESTED | {"normalizers": [{"type": "NFC"}] * 99}), "more than 64 steps"),
    "word-escape": (split(r"\w+"), r"'\w' in a split pattern is not supported"),
    "option": (split(r"a(?m:.)"), "'(?m:' in a split pattern"),
    "posix-class": (split("[[:alpha:]]"), "'[:alpha:]' in a split pattern"),
    "deep-pattern": (split("(" * 9999), "nested deeper than the limit of 32"),
    "open-class": (split("[ab"), "never closed"),
    "open-group": (split("(ab"), "does not compile"),
    "endless-pattern": (split("(?:a|a|aa)+(?=b)b[^c]"), "cannot get through this text"),
    "no-model": ({}, "it has no `model`"),
    "unknown-token": (bpe(merges=["a b", "b a"]), "line 18: model.merges: the token 'ba' is not in the vocabulary"),
    "half-a-merge": (bpe(merges=[["a"]]), "expected a pair of tokens"),
    "same-id": (bpe(vocab={"a": 0, "b": 0}), "two tokens have the id 0"),
    "huge-id": (bpe(vocab={"a": 1 << 40}), "expected a token and its id"),
    "absent-unknown": (bpe(unk_token="<unk>"), "`unk_token` is not in its vocabulary"),
    "cut": (json.dumps(byte_tokenizer())[:-99], "it ends too early"),
}


@pytest.mark.parametrize("case", BAD_TOKENIZERS)
def test_bad_tokenizers(case: str, tmp_path: Path) -> None:
    tokenizer, message = BAD_TOKENIZERS[case]
    assert message in refused(model_with(tmp_path / "model", tokenizer), "a.txt", "a" * 60 + "bc")


def test_damaged_tokenizers_never_crash(tmp_path: Path) -> None:
    whole = json.dumps(bpe(merges=[["a", "b"]]) | {"pre_tokenizer": split(r"[\p{L}&&[^a]]{2}+|\s")["pre_tokenizer"]})
    rng = random.Random(0)
    text = saved(tmp_path / "model", "a.txt", "ab ba<|end|>")
    statuses = set()
    for at in range(0, len(whole), 2):
        model = model_with(tmp_path / "model", whole[:at] + rng.choice(["", *'{}[]",:\\9']) + whole[at + 1 :])
        statuses.add(execute(TOKENIZE, "corpus", model, text, VOCABULARY, MEMORY, status=None).returncode)
    assert statuses == {0, 1}


@pytest.mark.unsanitized
def test_a_large_vocabulary_is_light(tmp_path: Path) -> None:
    """A JSON tree of this file would take several times as much."""
    letters = string.ascii_letters + string.digits + "+"
    pairs = [a + b for a in letters for b in letters]
    tokens = [*letters, *pairs, *(pair + c for pair in pairs for c in letters)]
    merges = [[token[:cut], token[cut:]] for token in tokens for cut in range(1, len(token))]
    model = model_with(tmp_path, bpe(vocab={token: id for id, token in enumerate(tokens)}, merges=merges))
    answers = ask(model, tmp_path, ["abc"])
    assert (answers["size"], answers["encode"]) == (254_080, [[tokens.index("abc")]])
    assert peak_memory(TOKENIZE, "ask", model, tmp_path / "questions.json") < 56 << 20
