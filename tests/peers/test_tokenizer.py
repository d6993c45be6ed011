"""Our token ids and decoded text against those of the `tokenizers` package."""

import itertools
import json
import os
import random
import re
import shlex
import shutil
import sys
import unicodedata
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

from support.command import execute, refusal
from support.places import ROOT, shared
from support.text import TOKENIZE, ask, model_with

# ---- Text ----

FRAGMENTS = [
    *[" ", " ", " ", "  ", "    ", "\n", "\n\n", "\r\n", "\r", "\t", " \n ", "\0", "\x1c", "\x7f", "\x85", "\xa0"],
    *["\u180e", "\u2003", "\u2028", "\u3000", "\u200b", "\u200d", "\ufeff", "\ufffd", "▁", "▁▁", "Ġ", "/", "\\", '"'],
    *["'s", "'S", "'ſ", "'t", "'RE", "'ve", "'m", "'Ll", "'d", "’s", "'", "...", "?!", "$", "+=", "(", ")", "_", "|"],
    *["the", "The", "THE", "camelCase", "HTTPServer", "ǅx", "İ", "aaaaaaa", "1", "42", "2024", "1234567"],
    *["²", "Ⅷ", "٣٤", "가\u11a7", "हिन्दी", "ภาษาไทย"],
    *["é", "e\u0301", "a\u0301\u0323", "\u212b", "ﬁ", "①", "ｶﾞ", "한국어", "\u1112\u1161\u11ab"],
    *["中文", "々", "〇", "。", "，", "、", "ひらがな", "カタカナー", "русский", "Ελληνικά", "العربية"],
    *["𝔘", "👩\u200d👩\u200d👧", "🇩🇪"],
    *["\U0001fa77", "\U0001fae9", "\U00031350", "\U0002ebf0", "\ua7cb", "\U00011f50", "\U00011de0"],  # Unicode 15 to 17
]  # fmt: skip
BLOCKS = [(0x20, 0x7F), *itertools.pairwise([0, 0x80, 0x800, 0xD800])]
BLOCKS += itertools.pairwise([0xE000, 0x10000, 0x20000, 0x110000])


def random_texts(seed: int, count: int, extra: Sequence[str] = (), old: bool = False) -> list[str]:
    """Troublesome fragments among code points from every plane. With `old`, only code points of Unicode 3.2."""
    rng = random.Random(seed)

    def fragment() -> str:
        if rng.random() < 0.7:
            return rng.choice(extra if extra and rng.random() < 0.15 else FRAGMENTS)
        block = rng.choice(BLOCKS)
        run = [chr(rng.randrange(*block)) for _ in range(rng.randint(1, 4))]
        return "".join(c for c in run if not old or unicodedata.ucd_3_2_0.category(c) != "Cn")

    return ["", *FRAGMENTS, *extra, *("".join(fragment() for _ in range(rng.randint(1, 40))) for _ in range(count))]


@cache
def prose() -> str:
    return (ROOT / "LICENSE").read_text() + (ROOT / "include/bitmill.h").read_text()


def assert_agreement(model: Path, scratch: Path, texts: Sequence[str]) -> dict[str, Any]:
    """Encodes `texts`; decodes their ids, and random ones that cut characters in half or have no token."""
    theirs = Tokenizer.from_file(str(model / "tokenizer.json"))
    expected = [theirs.encode(text, add_special_tokens=False).ids for text in texts]
    rng = random.Random(0)
    tops = [300, theirs.get_vocab_size() + 10] * 100
    sequences = expected + [[rng.randrange(top) for _ in range(rng.randrange(12))] for top in tops]
    ours = ask(model, scratch, texts, sequences)
    for text, ids, wanted in zip(texts, ours["encode"], expected, strict=True):
        if ids != wanted:  # pytest's own comparison of long lists takes minutes
            pytest.fail(f"{text[:300]!a}\nours:   {ids[:300]}\ntheirs: {wanted[:300]}")
    for ids, text in zip(sequences, ours["decode"], strict=True):
        if text != (decoded := theirs.decode(ids, skip_special_tokens=False)):
            pytest.fail(f"{ids[:300]}\nours:   {text[:300]!a}\ntheirs: {decoded[:300]!a}")
    vocabulary = set(theirs.get_vocab().values())
    special = {id for id, token in theirs.get_added_tokens_decoder().items() if token.special}
    assert ours["size"] == max(vocabulary) + 1
    assert set(ours["special"]) == special | (set(range(ours["size"])) - vocabulary)
    assert ours["begin"] == next(iter(theirs.encode("").ids), -1)
    return ours


def added_tokens(model: Path) -> list[str]:
    return [token["content"] for token in json.loads((model / "tokenizer.json").read_bytes())["added_tokens"]]


# ---- Published tokenizers ----


@pytest.fixture(params=["smol", "granite", "gpt2"])
def published(request: pytest.FixtureRequest) -> Path:
    return request.getfixturevalue(request.param)


def test_published_on_random_unicode(published: Path, tmp_path: Path) -> None:
    tokens = added_tokens(published)
    assert_agreement(published, tmp_path, [prose(), *random_texts(1, 2000, [*tokens, tokens[0][:-1]])])


def test_published_on_shared_text(published: Path, tmp_path: Path) -> None:
    texts = [shared(f"text/{name}.txt").read_text(encoding="utf-8") for name in ("calibration", "evaluation")]
    assert_agreement(published, tmp_path, texts)


# ---- Small tokenizers, trained here, with the pipelines of the large ones ----

CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
LEAD = r"[^\r\n\p{L}\p{N}]?"
UPPER, LOWER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", r"\p{Ll}\p{Lm}\p{Lo}\p{M}"


def cl100k(digits: str, marks: str = "") -> str:
    return rf"{CONTRACTION}|{LEAD}[\p{{L}}{marks}]+|\p{{N}}{digits}| ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*|{BLANKS}"


def o200k(upper: str, lower: str, ending: str, digits: str, after_signs: str) -> str:
    words = f"{LEAD}[{upper}]*[{lower}]+{ending}|{LEAD}[{upper}]+[{lower}]*{ending}"
    return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_signs}]*|{BLANKS}"


NOT_HAN = r"&&[^\p{Han}]"
SPLITS = {
    "llama3": [cl100k("{1,3}")],  # and GLM
    "qwen2": [cl100k("")],
    "qwen3_5": [cl100k("", r"\p{M}")],
    "o200k": [o200k(UPPER, LOWER, CONTRACTION + "?", "{1,3}", "/")],
    "tekken": [o200k(UPPER, LOWER, "", "", "/")],
    "kimi": [r"[\p{Han}]+|" + o200k(UPPER + NOT_HAN, LOWER + NOT_HAN, CONTRACTION + "?", "{1,3}", "")],
    "bailing": [
        r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
    ],
    "deepseek_v3": [
        r"\p{N}{1,3}",
        "[一-龥\u3040-ゟ゠-ヿ]+",
        r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+|"""
        + " ?[\\p{P}\\p{S}]+[\r\n]*|"
        + BLANKS,
    ],
    "deepseek_v2": [
        "[\r\n]",
        r"\s?[A-Za-zµÀ-ÖØ-öø-ƺ]+",
        r"\s?[!-/:-~！-／：-～‘-‟　-。]+",
        r"\s+$",
        "[一-龥ࠀ-一가-\ud7ff]+",
    ],
    "digits-from-the-right": [
        r"\p{Nd}{1,510}(?=(?>\p{Nd}{510})*(?:\P{Nd}|$))|\G\p{Nd}{510}",
        r"\A\p{Nd}{1,2}(?=\p{Nd}{3}+\z)",
        r"\A\p{Nd}{3}|\G\p{Nd}{3}",
    ],
    "bloom": [r" ?[^(\s|[.,!?…。，、।۔،])]+"],
}
MARKERS = ["<s>", "</s>", "<unk>"]


def train(tokenizer: Tokenizer, **options: object) -> dict[str, Any]:
    trainer = trainers.BpeTrainer(vocab_size=1500, special_tokens=MARKERS, show_progress=False, **options)
    tokenizer.train_from_iterator([*prose().splitlines(keepends=True), *random_texts(0, 300)], trainer)
    return json.loads(tokenizer.to_str())


@cache
def unsplit_bytes() -> str:
    """Trained with no split at all, so that its merges cross every boundary that a pattern might miss."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return json.dumps(train(tokenizer, initial_alphabet=pre.ByteLevel.alphabet()))


@cache
def pieces() -> str:
    """SentencePiece-style: characters, with tokens for the bytes of those that it lacks."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    saved = train(tokenizer, limit_alphabet=200)
    tokens = [*MARKERS, *(f"<0x{byte:02X}>" for byte in range(256)), *list(saved["model"]["vocab"])[len(MARKERS) :]]
    saved["model"]["vocab"] = {token: id for id, token in enumerate(tokens)}
    assert "\0" in tokens  # as in Mistral's; json-c would cut such a key
    return json.dumps(saved | {"normalizer": None})


def build(base: str, model: dict[str, Any] | None = None, **parts: object) -> Tokenizer:
    saved = json.loads(base)
    saved["model"] |= model or {}
    tokenizer = Tokenizer.from_str(json.dumps(saved))
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    return tokenizer


def byte_level(*steps: object, **parts: Any) -> Tokenizer:
    spelling = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    return build(unsplit_bytes(), pre_tokenizer=pre.Sequence([*steps, spelling]), **parts)


def splits(name: str) -> list[object]:
    return [pre.Split(Regex(pattern), "isolated") for pattern in SPLITS[name]]


def begin() -> object:
    return processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])


def llama2() -> Tokenizer:
    normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return build(pieces(), normalizer=normalizer, post_processor=begin())


def metaspace(scheme: str, split: bool) -> Tokenizer:
    decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace(prepend_scheme=scheme)])
    return build(pieces(), pre_tokenizer=pre.Metaspace(prepend_scheme=scheme, split=split), decoder=decoder)


def without_tokens(base: str, missing: set[str]) -> str:
    saved = json.loads(base)
    vocab = saved["model"]["vocab"]
    saved["model"]["vocab"] = {token + "?" if token in missing else token: id for token, id in vocab.items()}
    return json.dumps(saved)


PIPELINES: dict[str, Callable[[], Tokenizer]] = {
    "llama2": llama2,
    "llama3": lambda: byte_level(
        *splits("llama3"),
        model={"ignore_merges": True, "merges": json.loads(unsplit_bytes())["model"]["merges"][:400]},
        post_processor=processors.Sequence([processors.ByteLevel(), begin()]),
    ),
    "glm": lambda: byte_level(*splits("llama3"), model={"ignore_merges": True}),
    "mistral": lambda: build(pieces(), pre_tokenizer=pre.Metaspace(prepend_scheme="first", split=False)),
    "qwen2": lambda: byte_level(*splits("qwen2"), normalizer=normalizers.NFC()),
    "qwen3_5": lambda: byte_level(*splits("qwen3_5"), normalizer=normalizers.NFC()),
    "bailing": lambda: byte_level(*splits("bailing"), normalizer=normalizers.NFC()),
    "o200k": lambda: byte_level(*splits("o200k")),
    "tekken": lambda: byte_level(*splits("tekken")),
    "kimi": lambda: byte_level(*splits("kimi")),
    "digits-from-the-right": lambda: byte_level(*splits("digits-from-the-right"), *splits("deepseek_v3")[1:]),
    "deepseek_v3": lambda: byte_level(*splits("deepseek_v3"), normalizer=normalizers.Sequence([])),
    "deepseek_v2": lambda: byte_level(*splits("deepseek_v2"), pre.Digits(individual_digits=True)),
    "bloom": lambda: byte_level(*splits("bloom")),
    "falcon": lambda: byte_level(pre.Punctuation("contiguous"), pre.Digits(individual_digits=False)),
    "gemma": lambda: build(
        pieces(), normalizer=normalizers.Replace(" ", "▁"), pre_tokenizer=pre.Split(" ", "merged_with_previous")
    ),
    "prefix-space": lambda: build(
        unsplit_bytes(), pre_tokenizer=pre.Sequence([pre.Digits(), pre.ByteLevel(add_prefix_space=True)])
    ),
    "metaspace-always": lambda: metaspace("always", split=True),
    "metaspace-first": lambda: metaspace("first", split=True),
    "metaspace-never": lambda: metaspace("never", split=False),
    "nfd": lambda: byte_level(normalizer=normalizers.NFD()),
    "nfkd": lambda: byte_level(normalizer=normalizers.NFKD()),
    "nfkc": lambda: byte_level(
        normalizer=normalizers.Sequence([normalizers.NFKC(), normalizers.Replace(Regex(" {2,}"), " ")])
    ),
    "unknown-fused": lambda: build(pieces(), {"byte_fallback": False}, decoder=None),
    "unknown-each": lambda: build(without_tokens(pieces(), {"<0xF0>", "<0xE2>"}), {"fuse_unk": False}),
    "unknown-dropped": lambda: build(pieces(), {"byte_fallback": False, "unk_token": None}),
}
OLD_TABLES = {"nfd", "nfkd", "nfkc", "falcon"}  # where `tokenizers` has not heard of recent characters


@pytest.mark.parametrize("name", PIPELINES)
def test_pipeline(name: str, tmp_path: Path) -> None:
    model = model_with(tmp_path, PIPELINES[name]().to_str())
    assert_agreement(model, tmp_path, [prose(), "7" * 1200, *random_texts(2, 400, MARKERS, name in OLD_TABLES)])


@pytest.mark.parametrize("behavior", ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"])
@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize("pattern", [r"[\s\d]", r"[a-m]*", r"(?:[a-e]|\x74){2}+h{,2}e{1}?|^.|.$"])
def test_split_behaviors(behavior: str, invert: bool, pattern: str, tmp_path: Path) -> None:
    model = model_with(tmp_path, byte_level(pre.Split(Regex(pattern), behavior, invert)).to_str())
    assert_agreement(model, tmp_path, [prose()[:2000], *random_texts(3, 50)])


@pytest.mark.parametrize("name", ["llama2", "mistral", "qwen2"])
def test_added_tokens(name: str, tmp_path: Path) -> None:
    tokenizer = PIPELINES[name]()
    flags = ["single_word", "lstrip", "rstrip", "normalized", "special"]
    for number, values in enumerate(itertools.product([False, True], repeat=len(flags))):
        tokenizer.add_tokens([AddedToken(f"[t{number}]", **dict(zip(flags, values, strict=True)))])
    tokenizer.add_tokens(["[t1", "[t1]]", "the", "e\u0301e\u0301", "two words", AddedToken("中", normalized=False)])
    model = model_with(tmp_path, tokenizer.to_str())
    assert_agreement(model, tmp_path, random_texts(4, 1500, added_tokens(model)))


def test_older_spellings(tmp_path: Path) -> None:
    """Merges as strings and before the vocabulary, one listed twice, ids that `tokenizers` overrules, and escapes."""
    saved = json.loads(pieces())
    merges = [" ".join(pair) for pair in saved["model"].pop("merges")]
    saved["model"] = {"merges": [*merges, merges[0]]} | saved["model"]
    saved["pre_tokenizer"] = {"type": "Metaspace", "replacement": "▁", "add_prefix_space": True}
    saved["added_tokens"] += [saved["added_tokens"][0] | {"id": 9000 - n, "content": f"<extra{n}>"} for n in range(3)]
    model = model_with(tmp_path, saved)
    assert_agreement(model, tmp_path, [prose(), *random_texts(5, 200, added_tokens(model))])


# ---- Every character, and long words ----

ALL = "".join(map(chr, [*range(0xD800), *range(0xE000, 0x33500), *range(0xE0000, 0xE0200)]))
CLASSES = [
    *[rf"\p{{{name}}}" for name in ["L", "Lu", "Ll", "Lt", "Lm", "Lo", "M", "N", "P", "S", "Han"]],
    *[r"\s", r"\d", r"[^\P{L}a-z]", r"[\S&&\p{^N}&&[^\u0100-\x{2FFFF}]]", r"[[a]^\v\x41]", r"(?i:[stremvld])"],
]


@pytest.mark.parametrize("members", CLASSES)
def test_class_has_the_same_characters(members: str, tmp_path: Path) -> None:
    tokenizer = byte_level(normalizer=normalizers.Replace(Regex(rf"(?:(?!{members})(?:.|\n))+"), ""))
    ours = ask(model_with(tmp_path, tokenizer.to_str()), tmp_path, [ALL])["encode"][0]
    expected = set(tokenizer.normalizer.normalize_str(ALL))
    assert expected
    assert not set(tokenizer.decode(ours)) ^ expected


@pytest.mark.parametrize("name", ["llama2", "o200k", "kimi"])
def test_long_words(name: str, tmp_path: Path) -> None:
    """A quadratic step would take minutes on these, and a regex's default stack would overflow."""
    texts = [unit * (100_000 // len(unit)) for unit in ("a", "the", "THE", " ", "\n", "=")]
    assert_agreement(model_with(tmp_path, PIPELINES[name]().to_str()), tmp_path, texts)


# ---- Conversations ----


@pytest.mark.parametrize("listed", [False, pytest.param(True, marks=pytest.mark.long)])
def test_the_command_for_messages_works(listed: bool, smol: Path, tmp_path: Path) -> None:
    records = [{"messages": [{"role": "user", "content": "It's 2\u2028°C"}]}, {"text": "plain"}]
    chat = tmp_path / "Ada's $chats.json"
    lines = "\n\n".join(json.dumps(record, ensure_ascii=False) for record in records)
    chat.write_text(json.dumps(records, indent=2) if listed else lines, encoding="utf-16" if listed else "utf-8")
    model = shutil.copytree(smol, tmp_path / "model", copy_function=os.symlink)
    template = json.loads((smol / "tokenizer_config.json").read_text())["chat_template"]
    (model / "chat_template.jinja").write_text("{% with %}" + template + "{% endwith %}")
    message = refusal("eval", model, "--text", chat)
    assert "the tag `with` is not supported" in message
    command = re.findall(r"writes: python3( .*)", message)[0]
    execute("sh", "-c", shlex.quote(sys.executable) + command, cwd=tmp_path)
    ids = json.loads(execute(TOKENIZE, "corpus", smol, f"{chat}.rendered.jsonl", 49152, 1 << 30).stdout)["ids"]
    text = Tokenizer.from_file(str(smol / "tokenizer.json")).decode(ids, skip_special_tokens=False)
    assert text.endswith("<|im_start|>user\nIt's 2\u2028°C<|im_end|>\nplain")
