"""The tokenizer in a GGUF file: llama.cpp's tokens, and those of bitmill's reader, against the source's."""

import base64
import json
import shutil
import tarfile
from pathlib import Path
from typing import Any

import pytest
from gguf import GGUFReader
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as cut

from peers.gguf_cases import ODD_TEXTS, PASSAGE, changed, write
from peers.tiny_models import tiny_model
from support import llama
from support import text as own
from support.command import bitmill, refusal
from support.converter import source_archive

ENDINGS, LEAD, REST = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?", r"|\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
THREES = ENDINGS + "|" + LEAD + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + REST
ONES = THREES.replace("{1,3}", "")
O200K = f"{LEAD}{UPPER}*{LOWER}+{ENDINGS}?|{LEAD}{UPPER}+{LOWER}*{ENDINGS}?"
O200K += r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + REST
DEEPSEEK = r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
DEEPSEEK = (DEEPSEEK + r"| ?[\p{P}\p{S}]+[\r\n]*" + REST).replace(r"\r\n", "\r\n")
ASIAN = "[\u4e00-\u9fff\u3400-\u4dbf\uf900-\ufaff\u3040-\u30ff\uff65-\uff9f\u0e40-\u0eff\uac00-\ud7af]+"
WIDE_SIGNS = "\uff01\u2026\u201c\u201d\u2018\u2019\u2014\uff1a\uff1b\uff0c\u3001-\u303f\ufe30-\ufe4f"
FROM_THE_RIGHT = [r"\p{Nd}{1,510}(?=(?>\p{Nd}{510})*(?:\P{Nd}|$))|\G\p{Nd}{510}"]
FROM_THE_RIGHT += [r"\A\p{Nd}{1,2}(?=\p{Nd}{3}+\z)", r"\A\p{Nd}{3}|\G\p{Nd}{3}"]

# llama.cpp's name for each rule, and its patterns as publishers spell them.
SPLITS = {
    "llama-bpe": [THREES],
    "dbrx": [THREES],
    "qwen2": [ONES],
    "qwen35": [ONES.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")],
    "tekken": [O200K.replace(ENDINGS + "?", "").replace("{1,3}", "")],
    "gpt-4o": [O200K],
    "deepseek-v3": [r"\p{N}{1,3}", "[一-龥぀-ゟ゠-ヿ]+", DEEPSEEK],
    "youtu": [f"[가-힣ㄱ-ㆎ]+|[{WIDE_SIGNS}]+|[ㄅ-ㄯ]+|[一-龥぀-ゟ゠-ヿ]+", O200K.replace("{1,3}", "")],
    "afmoe": [*FROM_THE_RIGHT, ASIAN, DEEPSEEK],
    "seed-coder": [ENDINGS + "|" + LEAD + r"\p{L}+|\p{N}{1}| ?[^\s\p{L}\p{N}\r\n]+" + REST],
    "bailingmoe2": [
        r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
    ],
    "exaone-moe": [
        ENDINGS + "|" + LEAD + r"(?:\p{L}\p{M}*(?: \p{L}\p{M}*)*)+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]?|\s*[\r\n]"
        r"|\s+(?!\S)|\s+"
    ],
}
NAMES = {"pieces": "default", "gemma": "default", "bailingmoe2": "qwen2"}  # the last cuts alike
LONG = {"qwen35", "seed-coder", "bailingmoe2", "exaone-moe", "smollm", "tekken", "youtu"}
TEXTS = [PASSAGE.read_text(), *ODD_TEXTS, "a</s>b <think>c", "1234567 and 12, x1000000.5\n \n/a!b 東京タワーへ"]


def trained(kind: str, patterns: list[str] | None = None) -> Any:
    """A tokenizer of this kind with 2,000 tokens."""
    patterns, pieces = patterns or SPLITS.get(kind, []), kind in ("pieces", "gemma")
    tokenizer = Tokenizer(models.BPE(ignore_merges=kind in ("llama-bpe", "tekken", "gpt-4o", "youtu")))
    specials, alphabet = ["<unk>", "<s>", "</s>"], cut.ByteLevel.alphabet()
    steps = [cut.Digits(individual_digits=True)] if kind == "smollm" else []
    steps += [cut.Split(Regex(one), *(("removed", True) if kind == "dbrx" else ("isolated",))) for one in patterns]
    tokenizer.pre_tokenizer = cut.Sequence([*steps, cut.ByteLevel(add_prefix_space=False, use_regex=not patterns)])
    if pieces:
        tokenizer.pre_tokenizer, alphabet = (
            cut.Sequence([cut.Split(Regex(r"\n+"), "isolated"), cut.Metaspace(prepend_scheme="first")]),
            [],
        )
    texts = [PASSAGE.read_text(), *[text for text in [*ODD_TEXTS, TEXTS[-1]] if text.isascii() or not pieces] * 3]
    tokenizer.train_from_iterator(
        texts, trainers.BpeTrainer(vocab_size=1500, special_tokens=specials, initial_alphabet=alphabet)
    )
    if pieces:  # as transformers converts a SentencePiece model: every pair that makes a token is a merge
        vocab = tokenizer.get_vocab()
        order = sorted(vocab, key=vocab.get)[3:]
        merges = [(t[:n], t[n:]) for t in order for n in range(1, len(t)) if t[:n] in vocab and t[n:] in vocab]
        vocab |= {f"<0x{byte:02X}>": len(order) + 3 + byte for byte in range(256)}
        tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        tokenizer.add_special_tokens(specials)
    if kind == "gemma":
        tokenizer.normalizer, tokenizer.pre_tokenizer = (
            normalizers.Replace(" ", "▁"),
            cut.Split(" ", "merged_with_previous"),
        )
    if pieces or kind == "dbrx":
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    if kind != "pieces":
        tokenizer.add_tokens(["<think>"])
    return tokenizer


def bare_model(folder: Path, family: str = "qwen2", size: int = 2048) -> Path:
    narrow = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "tie_word_embeddings": True}
    return Path(shutil.copytree(tiny_model(f"{family}-{size}", changed(family, narrow, vocab_size=size))[0], folder))


def model_with(tokenizer: Any, folder: Path) -> Path:
    tokenizer.save(str(bare_model(folder) / "tokenizer.json"))
    return folder


def key(file: Path, name: str) -> Any:
    return GGUFReader(file).fields[name].contents()


def assert_cut_as(tokenizer: Any, file: Path, texts: list[str], scratch: Path) -> dict[str, Any]:
    answer = llama.ask(file, texts)
    assert answer["tokens"] == [tokenizer.encode(text).ids for text in texts]
    plain = [tokenizer.encode(text, add_special_tokens=False).ids for text in texts]
    assert own.ask(file, scratch, texts)["encode"] == plain
    return answer


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(kind, marks=[pytest.mark.long] if kind in LONG else [])
        for kind in ["gpt-2", "smollm", *SPLITS, "pieces", "gemma"]
    ],
)
def test_llama_cpp_and_bitmill_cut_text_as_the_source_does(kind: str, tmp_path: Path) -> None:
    tokenizer = trained(kind)
    model = model_with(tokenizer, tmp_path / "model")
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 400, 401]}))
    file = write(model, tmp_path / "m.gguf", "--scheme", "q8_0")
    assert key(file, "tokenizer.ggml.pre") == NAMES.get(kind, kind)
    assert assert_cut_as(tokenizer, file, TEXTS, tmp_path)["stops"] == [2, 400, 401]
    bitmill("convert", file, "--format", "dense", "-o", tmp_path / "back")
    back = Tokenizer.from_file(str(tmp_path / "back/tokenizer.json"))
    assert [back.encode(text).ids for text in TEXTS] == [tokenizer.encode(text).ids for text in TEXTS]


@pytest.mark.parametrize(
    "pattern",
    [
        THREES.replace("{1,3}", "{1,4}"),
        THREES.replace("|'ll", ""),
        THREES.replace(r"\s+(?!\S)|", ""),
        O200K.replace("/]", "]"),
        r"<mark:|" + ONES,
        r"\p{Han}|" + ONES,
    ],
)
def test_a_rule_that_differs_a_little_is_refused(pattern: str, tmp_path: Path) -> None:
    model = model_with(trained("other", [pattern]), tmp_path / "model")
    assert "pre_tokenizer is none that" in refusal("quantize", model, "-o", tmp_path / "m.gguf")


def test_gemma4_keeps_its_merges_and_shows_its_channels(tmp_path: Path) -> None:
    tokenizer, model = trained("gemma"), bare_model(tmp_path / "model", "gemma4_text")
    tokenizer.add_special_tokens(["<|channel>"])
    tokenizer.save(str(model / "tokenizer.json"))
    file = write(model, tmp_path / "m.gguf", "--scheme", "q8_0")
    assert key(file, "tokenizer.ggml.model") == "gemma4"
    assert key(file, "tokenizer.ggml.token_type")[tokenizer.token_to_id("<|channel>")] == 4
    assert_cut_as(tokenizer, file, [*ODD_TEXTS, "a<|channel>b c"], tmp_path)


@pytest.mark.parametrize(("kind", "whole"), [("gpt-4o", True), ("tekken", False)])
def test_a_word_that_llama_cpp_would_cut_otherwise_is_refused(kind: str, whole: bool, tmp_path: Path) -> None:
    """Each has the other `ignore_merges` than llama.cpp's rule, and a token that no merge makes."""
    model, file = model_with(trained(kind), tmp_path / "model"), tmp_path / "m.gguf"
    outline = json.loads((model / "tokenizer.json").read_text())

    def with_token(spelling: str) -> Any:
        vocab = outline["model"]["vocab"]
        bpe = outline["model"] | {"vocab": vocab | {spelling: len(vocab)}, "ignore_merges": whole}
        added = [token for token in outline["added_tokens"] if token["special"]]
        (model / "tokenizer.json").write_text(json.dumps(outline | {"model": bpe, "added_tokens": added}))
        return Tokenizer.from_file(str(model / "tokenizer.json"))

    texts = ["a zqxj", "zq xj"]
    two_words = with_token("zqĠxj")
    assert llama.ask(write(model, file), texts)["tokens"] == [two_words.encode(text).ids for text in texts]
    one_word = with_token("Ġzqxj")
    assert "would cut 1 of its words" in refusal("quantize", model, "-o", file, "--force")
    bitmill("quantize", model, "-o", file, "--force", "--allow-unsound")
    assert llama.ask(file, texts)["tokens"][0] != one_word.encode(texts[0]).ids


@pytest.mark.parametrize("name", ["tuned", "Phi-3-mini"])
@pytest.mark.parametrize("strips", [True, False])
def test_tokens_strip_as_phi3s_do_whatever_the_models_name(name: str, strips: bool, tmp_path: Path) -> None:
    tokenizer = trained("gemma" if strips else "qwen2")
    if strips:
        tokenizer.add_special_tokens(
            [AddedToken(text, rstrip=True) for text in ("</s>", "<think>")] + ["<|endoftext|>"]
        )
    file = write(model_with(tokenizer, tmp_path / name), tmp_path / "m.gguf", "--scheme", "q8_0")
    assert_cut_as(tokenizer, file, ["<s> a</s>\n b<think> c"], tmp_path)


@pytest.mark.parametrize(("gap", "allowed"), [("", True), ("\\n", False)])
def test_a_token_may_strip_where_the_template_has_no_space(gap: str, allowed: bool, tmp_path: Path) -> None:
    tokenizer = trained("dbrx")
    tokenizer.add_special_tokens([AddedToken("<|im_end|>", lstrip=True, rstrip=True)])
    model = model_with(tokenizer, tmp_path / "model")
    (model / "chat_template.jinja").write_text(
        f"{{% for m in messages %}}{{{{m.content + '<|im_end|>{gap}'}}}}{{% endfor %}}"
    )
    said = bitmill("quantize", model, "-o", tmp_path / "m.gguf", status=0 if allowed else 1).stderr
    assert ("writes none there" if allowed else "'<|im_end|>' has lstrip") in said


def test_mistrals_own_file_of_ranks_is_a_tokenizer(tmp_path: Path) -> None:
    import tiktoken

    spelling = {
        character: byte for character, byte in own.byte_level_tokenizer()["model"]["vocab"].items() if byte < 256
    }
    vocab = trained("tekken").get_vocab()
    words = [bytes(map(spelling.get, word)) for word in sorted(vocab, key=vocab.get)[259:-1]]
    ranks = {word: rank for rank, word in enumerate([bytes([byte]) for byte in range(256)] + words)}
    settings = {"pattern": SPLITS["tekken"][0], "default_vocab_size": 100 + len(ranks), "version": "v3"}
    listed = [{"rank": rank, "token_bytes": base64.b64encode(word).decode()} for word, rank in ranks.items()]
    tekken = {"config": settings | {"default_num_special_tokens": 100}, "vocab": listed}
    (bare_model(tmp_path / "model") / "tekken.json").write_text(json.dumps(tekken))
    file = write(tmp_path / "model", tmp_path / "m.gguf", "--scheme", "q8_0")
    encoding = tiktoken.Encoding("own", pat_str=settings["pattern"], mergeable_ranks=ranks, special_tokens={})
    expected = [[1] + [100 + rank for rank in encoding.encode(text)] for text in TEXTS[:4]]
    assert llama.ask(file, TEXTS[:4])["tokens"] == expected


# ---- Published vocabularies, which come with llama.cpp's source ----

PUBLISHED = "llama-bpe llama-spm qwen2 qwen35 phi-3 gemma-4 deepseek-llm deepseek-coder command-r falcon starcoder"


@pytest.fixture(scope="module")
def vocabularies(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("vocabularies")
    with tarfile.open(source_archive()) as files:
        for member in files:
            if "/models/ggml-vocab-" in member.name and (file := files.extractfile(member)):
                (folder / Path(member.name).name.removeprefix("ggml-vocab-")).write_bytes(file.read())
    return folder


@pytest.mark.long
@pytest.mark.parametrize("name", PUBLISHED.split())
def test_a_published_vocabulary_survives_both_ways(name: str, vocabularies: Path, tmp_path: Path) -> None:
    """bitmill makes a tokenizer.json of it and a GGUF file of that. The expected tokens are the publisher's."""
    from gguf import GGUFWriter

    texts = (vocabularies / f"{name}.gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [list(map(int, line.split())) for line in (vocabularies / f"{name}.gguf.out").read_text().splitlines()]
    fields = GGUFReader(vocabularies / f"{name}.gguf").fields
    size = len(fields["tokenizer.ggml.tokens"].data)
    model = bare_model(tmp_path / "model", "qwen2", size)
    (model / "tokenizer.json").write_text(json.dumps(own.byte_level_tokenizer()))
    carrier = GGUFReader(write(model, tmp_path / "carrier.gguf", "--scheme", "f16"))
    writer = GGUFWriter(tmp_path / "theirs.gguf", carrier.fields["general.architecture"].contents())
    own_keys = {
        k: field for k, field in carrier.fields.items() if not k.startswith(("GGUF.", "general.", "tokenizer."))
    }
    for k, field in (
        own_keys | {k: f for k, f in fields.items() if k.startswith(("tokenizer.", "general.name"))}
    ).items():
        writer.add_key_value(k, field.contents(), *field.types)
    for tensor in carrier.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    bitmill("convert", tmp_path / "theirs.gguf", "--format", "dense", "-o", tmp_path / "back")
    tokenizer = Tokenizer.from_file(str(tmp_path / "back/tokenizer.json"))
    assert [tokenizer.encode(text, add_special_tokens=False).ids for text in texts] == expected
    back = tmp_path / "back"
    if name == "gemma-4":
        back = bare_model(tmp_path / "gemma", "gemma4_text", size)
        shutil.copy(tmp_path / "back/tokenizer.json", back)
    begin = tokenizer.encode("").ids
    assert llama.ask(write(back, tmp_path / "ours.gguf"), texts)["tokens"] == [begin + ids for ids in expected]
