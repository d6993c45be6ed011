"""Kimi's tiktoken.model and Mistral's tekken.json against `tiktoken`, which both models' own tokenizers call."""

import itertools
import json
import random
from base64 import b64encode
from pathlib import Path

import pytest
import tiktoken

from peers.test_tokenizer import SPLITS, prose, random_texts
from support.command import execute
from support.text import TOKENIZE, ask, model_with

KIMI, TEKKEN = SPLITS["kimi"][0], SPLITS["tekken"][0]
BYTES = [bytes([byte]) for byte in range(256)]


@pytest.fixture(params=["gpt2", "shuffled"])
def tokens(request: pytest.FixtureRequest) -> list[bytes]:
    """By rank. Shuffled, they are in no order that training gives, and many pairs make the same token."""
    if request.param == "gpt2":
        vocabulary = json.loads((request.getfixturevalue("gpt2") / "tokenizer.json").read_bytes())["model"]["vocab"]
        visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != 32]
        hidden = [byte for byte in range(256) if byte not in visible]
        byte_of = {chr(byte): byte for byte in visible} | {chr(256 + n): byte for n, byte in enumerate(hidden)}
        return [bytes(byte_of[letter] for letter in token) for token in list(vocabulary)[:-1]]
    rng = random.Random(0)
    text = "".join(random_texts(0, 300)).encode()
    pieces = {text[start : start + rng.randint(2, 5)] for start in range(len(text) - 5)}
    pieces |= {bytes(letters) for size in range(2, 7) for letters in itertools.product(b"ab", repeat=size)}
    return BYTES + rng.sample(sorted(pieces), len(pieces) * 3 // 4)


def save_kimi(folder: Path, tokens: list[bytes], pattern: str = KIMI, ending: bytes = b"\n") -> Path:
    model_with(folder, None)
    lines = [b64encode(token) + b" %d" % rank + ending for rank, token in enumerate(tokens)]
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    named = {len(tokens): {"content": "[BOS]"}, len(tokens) + 2: {"content": "<|im_end|>"}}
    classes = {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": named, "auto_map": classes}))
    branches = pattern.replace("|'", "\0'").split("|")
    (folder / "tokenization_kimi.py").write_text("".join(f'r"""{b}""",\n' for b in branches).replace("\0", "|"))
    return folder


def save_tekken(folder: Path, tokens: list[bytes], size: int, special: list[str] | None) -> Path:
    vocab = [{"rank": n, "token_bytes": b64encode(t).decode(), "token_str": None} for n, t in enumerate(tokens)]
    config = {"pattern": TEKKEN, "default_vocab_size": size, "default_num_special_tokens": 100}
    listed = special and {"special_tokens": [{"rank": n, "token_str": name} for n, name in enumerate(special)]}
    (model_with(folder, None) / "tekken.json").write_text(
        json.dumps({"config": config, "vocab": vocab} | (listed or {}))
    )
    return folder


def assert_agreement(model: Path, theirs: tiktoken.Encoding, markers: list[str], special: range, begin: int) -> None:
    rng = random.Random(1)
    texts = [prose(), "a" * 5000, *random_texts(2, 600, markers)]
    texts += ["".join(rng.choices("ab", k=40)) for _ in range(200)]
    expected = [theirs.encode(text, allowed_special="all") for text in texts]
    sequences = expected + [[rng.randrange(theirs.n_vocab) for _ in range(8)] for _ in range(200)]
    ours = ask(model, model, texts, sequences)
    assert not [text for text, ids, wanted in zip(texts, ours["encode"], expected, strict=True) if ids != wanted]
    assert not [ids for ids, text in zip(sequences, ours["decode"], strict=True) if text != theirs.decode(ids)]
    assert (ours["size"], ours["special"], ours["begin"]) == (theirs.n_vocab, list(special), begin)


def test_kimi(tokens: list[bytes], tmp_path: Path) -> None:
    ids = range(len(tokens), len(tokens) + 256)
    names = [{0: "[BOS]", 2: "<|im_end|>"}.get(id - ids[0], f"<|reserved_token_{id}|>") for id in ids]
    ranks = {token: rank for rank, token in enumerate(tokens)}
    special = dict(zip(names, ids, strict=True))
    theirs = tiktoken.Encoding("kimi", pat_str=KIMI, mergeable_ranks=ranks, special_tokens=special)
    assert_agreement(save_kimi(tmp_path, tokens), theirs, [*names[:4], "<|im_end"], ids, -1)


@pytest.mark.parametrize("listed", [None, ["<unk>", "<s>", "</s>", "[INST]", "[THINK]"]])
def test_tekken(tokens: list[bytes], tmp_path: Path, listed: list[str] | None) -> None:
    size = len(tokens) - 500
    ranks = {token: 100 + rank for rank, token in enumerate(tokens[: size - 100])}
    model = save_tekken(tmp_path, tokens, size, listed)
    names = ask(model, tmp_path, decode=[[id] for id in range(100)])["decode"]
    assert names[:5] == (listed or ["<unk>", "<s>", "</s>", "[INST]", "[/INST]"])
    assert names[20:] == [f"<SPECIAL_{id}>" for id in range(20, 100)]
    special = {name: id for id, name in enumerate(names)}
    theirs = tiktoken.Encoding("tekken", pat_str=TEKKEN, mergeable_ranks=ranks, special_tokens=special)
    assert_agreement(model, theirs, names[:22], range(100), 1)


def read(model: Path, status: int = 0) -> str:
    (model / "text.txt").write_text("ab[BOS]")
    result = execute(TOKENIZE, "corpus", model, model / "text.txt", 1 << 20, 1 << 30, status=status)
    return result.stdout + result.stderr


def test_kimi_as_it_is_downloaded(tmp_path: Path) -> None:
    model = save_kimi(tmp_path, [*BYTES, b"ab"], ending=b"\r\n")
    assert json.loads(read(model))["ids"] == [256, 257]
    (model / "tokenization_kimi.py").unlink()
    assert json.loads(read(model))["ids"] == [256, 257]


def test_another_pattern_is_not_taken_for_kimis(tmp_path: Path) -> None:
    assert "pass --text the file that this command writes" in read(save_kimi(tmp_path, BYTES, TEKKEN), 1)


def test_damaged_files_are_refused(tmp_path: Path) -> None:
    model = save_kimi(tmp_path / "kimi", BYTES + [b"%d" % number for number in range(10, 999)])
    whole = (model / "tiktoken.model").read_bytes()
    for content, said in [
        (b"".join(whole.splitlines(keepends=True)[:500]), "fetch it again"),
        (whole + b"YWI", "line 1246: expected a token in base64"),
        (whole.replace(b"AQ== ", b"A?== "), "line 2: expected a token"),
        (whole.replace(b"AQ== ", b"YWI= "), "0x01 has no token"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ]:
        (model / "tiktoken.model").write_bytes(content)
        assert said in read(model, 1)
    assert "expected the rank 256" in read(save_tekken(tmp_path / "tekken", BYTES, 400, None), 1)
