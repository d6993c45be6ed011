"""The output's README.md, and the map of bits in the terminal."""

import json
import re
from pathlib import Path

import pytest
import yaml
from huggingface_hub import ModelCard

from support.command import bitmill, bitmill_json, quantize, refusal
from support.forward import lively_model, save_ids
from support.gguf_files import source as gguf_source
from support.models import make_model

MATTER = "license: other\nbase_model:\n- old/one\n# why\n- old/two\ntags:\n  - a\n"
TEXT = "\n# Mine\r\n\nSome é text.\n\n---\nlicense: not this\n---\n"
CACHED = "hub/models--owner--name/snapshots/abc"
SECTION = re.compile(r"<!-- bitmill: begin -->\n.*<!-- bitmill: end -->\n\n", re.DOTALL)


def card_of(tmp_path: Path, old: bytes | None, *options: object, folder: str = "source") -> str:
    source = make_model().save(tmp_path / folder)
    if old is not None:
        (source / "README.md").write_bytes(old)
    output = quantize(source, tmp_path / "out", *(options or ("--format", "gptq")))
    return (output / "README.md").read_bytes().decode(errors="surrogateescape")


def test_the_card_keeps_the_sources_and_tells_what_was_done(tmp_path: Path) -> None:
    old = f"---\n{MATTER}---\n{TEXT}"
    card = card_of(tmp_path, old.encode(), "--format", "gptq", "--tp", 2, "--set", "*.1.mlp.*=int8-g128")
    assert SECTION.sub("", card) == f"---\nlicense: other\ntags:\n  - a\n---\n\n{TEXT}"
    size = (tmp_path / "out/model.safetensors").stat().st_size
    for fact in (
        "**Base model:** `source`",
        "`nearest` for 14 matrices",
        f"({size:,} bytes)",
        "**Quality:** not measured",
        "| attention | `int4-g128` | 0-1 |",
        "| mlp | `int4-g128` | 0 |",
        "| mlp | `int8-g128` | 1 | 393,216 |",
        "| head | `bf16` |",
        "vllm serve MODEL --tensor-parallel-size 2",
    ):
        assert fact in card
    assert str(tmp_path) not in card


@pytest.mark.parametrize(
    ("old", "rest"),
    [
        (f"---\n{MATTER}---\ntext", "---\nlicense: other\ntags:\n  - a\n{base}---\n\ntext"),
        ("\ufeff---\r\nlicense: mit\r\n---\r\ntext", "---\nlicense: mit\r\n{base}---\n\ntext"),
        ("text", "---\n{base}---\n\ntext"),
        ("---\nnever closed", "---\n{base}---\n\n---\nnever closed"),
        ("---\n---", "---\n{base}---\n\n"),
        ("", "---\n{base}---\n\n"),
        ('---\n{"license": "mit", "model-index": [{}]}\n---\n', '---\n"license": "mit"\n{base}---\n\n'),
        ("---\nlanguage: &a [en]\nother: *a\n---\n", "---\nlanguage: &a [en]\nother: *a\n{base}---\n\n"),
        ("---\ntags: &a [en]\nlanguage: *a\n---\n", "---\ntags: &a [en]\nlanguage: *a\n---\n\n"),
    ],
)
def test_a_hub_name_becomes_the_base_model(tmp_path: Path, old: str, rest: str) -> None:
    card = card_of(tmp_path, old.encode(), folder=CACHED)
    assert SECTION.sub("", card) == rest.replace("{base}", "base_model: owner/name\nbase_model_relation: quantized\n")


@pytest.mark.parametrize(
    ("old", "rest"), [(None, ""), ("é text".encode("utf-16"), "é text"), (b"caf\xe9 \0 x", "caf\udce9 \0 x")]
)
def test_a_card_in_any_encoding_or_none(tmp_path: Path, old: bytes | None, rest: str) -> None:
    card = card_of(tmp_path, old)
    assert SECTION.subn("", card) == (rest, 1)


@pytest.mark.parametrize("folder", [f"{CACHED}/part", "models--owner--name/part", "models--o--n: x/snapshots/part"])
def test_only_a_snapshot_has_a_hub_name(tmp_path: Path, folder: str) -> None:
    card = card_of(tmp_path, None, folder=folder)
    assert "**Base model:** `part`" in card and "base_model:" not in card


def test_a_huge_card_gives_only_its_front_matter(tmp_path: Path) -> None:
    old = "---\nlicense: mit\n---\n" + "words " * 200_000
    assert SECTION.sub("", card_of(tmp_path, old.encode())) == "---\nlicense: mit\n---\n\n"


QUANTIZED = "base_model: a/b\nbase_model_relation: quantized\n"
SCORES = "model-index:\n- name: base\n  results:\n  - task: x\nnew_version: a/b\n"


@pytest.mark.parametrize(
    ("format_", "old", "new"),
    [
        ("mlx", "", "tags:\n- mlx\nlibrary_name: mlx\n"),
        (
            "mlx",
            f"library_name: transformers\ntags:\n  - chat # why\n  - ONNX\n  - 'fp8'\n{SCORES}license: mit\n",
            "tags:\n- chat\n- mlx\nlicense: mit\nlibrary_name: mlx\n",
        ),
        ("mlx", 'tags: ["a, b", fp8,\n  mlx\n]\n', 'tags:\n- "a, b"\n- mlx\nlibrary_name: mlx\n'),
        ("mlx", "tags: [mlx, c#]\n", "tags: [mlx, c#]\nlibrary_name: mlx\n"),
        ("gptq", f"{SCORES}library_name: mlx\ntags:\r\n- mlx\r\n- 4-bit\r\n", "library_name: transformers\n"),
        ("gptq", "base_model: a/b\nlicense: mit\nbase_model_relation: finetune\n", "license: mit\n"),
        ("gptq", QUANTIZED, QUANTIZED),
        ("gptq", "library_name: transformers\ntags: chat\n", "library_name: transformers\ntags: chat\n"),
    ],
)
def test_the_front_matter_is_true_of_the_output(tmp_path: Path, format_: str, old: str, new: str) -> None:
    card = card_of(tmp_path, f"---\n{old}---\ntext".encode(), "--format", format_)
    assert SECTION.sub("", card) == f"---\n{new}---\n\ntext"


@pytest.mark.parametrize(("format_", "library"), [("mlx", "mlx"), ("gguf", "gguf"), ("gptq", "transformers")])
@pytest.mark.parametrize("as_json", [False, True])
def test_the_hubs_parser_reads_it(tmp_path: Path, format_: str, library: str, as_json: bool) -> None:
    result = {"task": {"type": "a"}, "dataset": {"type": "b", "name": "c"}, "metrics": [{"type": "d", "value": 1}]}
    matter = {"library_name": "transformers", "base_model": ["grand/parent"], "tags": ["onnx", "é: b"]}
    matter |= {"model-index": [{"name": "base", "results": [result]}]}
    old = f"---\n{json.dumps(matter, indent=1) if as_json else yaml.safe_dump(matter)}\n---\ntext"
    assert ModelCard(old).data.eval_results
    source = gguf_source(tmp_path / "source")
    (source / "README.md").write_text(old)
    bitmill("quantize", source, "-o", tmp_path / "out", "--format", format_, "--base-model", "own/er")
    assert ModelCard.load(tmp_path / "out/README.md").data.to_dict() == {
        "library_name": library,
        "base_model": "own/er",
        "base_model_relation": "quantized",
        "tags": ["é: b", *[library] * (format_ != "gptq")],
    }


def test_eval_gives_a_table_and_writes_into_cards(tmp_path: Path) -> None:
    source = lively_model().save(tmp_path / "source")
    ours, theirs = (quantize(source, tmp_path / name, "--format", "mlx") for name in ("ours", "a|`b"))
    (theirs / "README.md").write_bytes(b"---\r\nlicense: mit\r\n---\r\n# Theirs\r\n")
    before = (ours / "README.md").read_text().splitlines()
    save_ids(tmp_path / "mine.jsonl", 2, 16)
    text = ["--text", tmp_path / "mine.jsonl", "--windows", 2, "--window", 16]
    kl = bitmill_json("eval", ours, "--source", source, *text, "--card")["kl"]
    (changed,) = set((ours / "README.md").read_text().splitlines()) - set(before)
    assert f"from `source` of {kl:#.3g} nats" in changed and changed.endswith("on 30 tokens of `mine.jsonl`")

    for _ in range(2):
        table = bitmill("eval", ours, theirs, "--source", source, *text, "--card", "--markdown").stdout
    assert [line.count("|") for line in table.splitlines()[:5]] == [6, 6, 6, 6, 0] and f"| {kl:#.3g} ± " in table
    for folder in (ours, theirs):
        card = (folder / "README.md").read_text()
        assert card.replace(" (this one)", "").count(table) == card.count("**Quality:**") == 1
        assert str(tmp_path) not in card
    card = (theirs / "README.md").read_bytes()
    assert re.sub(rb"(?s)<!--.*-->\n\n", b"", card) == b"---\r\nlicense: mit\r\n---\r\n# Theirs\r\n"
    assert "nats" not in (quantize(theirs, tmp_path / "again", "--format", "dense") / "README.md").read_text()
    quantize(source, ours, "--format", "gptq", "--force")
    assert "README.md" in refusal("quantize", source, "-o", theirs, "--format", "gptq", "--force")

    cached = lively_model().save(tmp_path / CACHED)
    for model, message in ((cached, "a hub's"), (ours / "model.safetensors", "one file"), (source, "never written")):
        assert message in refusal("eval", model, "--source", source, *text, "--card")


def test_the_card_names_what_the_rounding_went_by(tmp_path: Path) -> None:
    source, text, stats = lively_model().save(tmp_path / "source"), tmp_path / "mine.jsonl", tmp_path / "seen.stats"
    save_ids(text, 4, 16)
    amount = ("--windows", 2, "--window", 16)
    bitmill("calibrate", source, "-o", stats, "--text", text, *amount)
    for options, data in (
        (("--text", text, *amount), ["the text of `mine.jsonl`"]),
        (("--stats", stats), ["the statistics of `seen.stats`"]),
        (("--rounding", "weighted", *amount), ["text that the base model wrote"]),
        (("--rounding", "search", "--stats", stats), []),
    ):
        card = (quantize(source, tmp_path / "out", "--format", "mlx", "--force", *options) / "README.md").read_text()
        assert re.findall(r"\*\*Calibration:\*\* (.*)", card) == data and str(tmp_path) not in card


def test_a_name_stays_text(tmp_path: Path) -> None:
    card = card_of(tmp_path, None, folder="`<img src=x>``\n# [a](b)")
    assert "**Base model:** ``` `<img src=x>``\\x0a# [a](b) ```\n" in card


def test_a_second_quantization_replaces_the_section(tmp_path: Path) -> None:
    card_of(tmp_path, b"text", "--format", "gptq")
    again = quantize(tmp_path / "out", tmp_path / "again", "--format", "compressed-tensors")
    card = (again / "README.md").read_text()
    assert card.count("## About this checkpoint") == 1
    assert card.endswith("<!-- bitmill: end -->\n\ntext")
    assert "`out`, itself quantized, as `gptq`" in card
    assert "**Rounding:** the source's own codes for 14 matrices\n" in card


def test_the_rounding_is_the_one_really_used(tmp_path: Path) -> None:
    source = lively_model().save(tmp_path / "source")
    save_ids(tmp_path / "text.jsonl", 4, 32)
    text = ("--text", tmp_path / "text.jsonl", "--windows", 2, "--window", 32)
    options = ("--format", "mlx", "--rounding", "weighted", "--set", "head=mxfp8", *text)
    card = (quantize(source, tmp_path / "weighted", *options) / "README.md").read_text()
    assert "**Rounding:** `weighted` for 14 matrices; `search` for 1 matrix; `nearest` for 1 matrix\n" in card

    quality = bitmill_json("quantize", source, "-o", tmp_path / "tuned", "--format", "gptq", *text)["quality"]
    card = (tmp_path / "tuned/README.md").read_text()
    assert "**Rounding:** `tuned` for 14 matrices\n" in card
    assert f"{quality['kl']:#.3g} nats a token" in card
    assert f"{quality['tokens']} held-out tokens" in card


def test_the_terminal_maps_a_plan_that_differs_by_layer(tmp_path: Path) -> None:
    source = make_model("mixtral").save(tmp_path / "source")
    by_role = ("--format", "mlx", "--set", "expert=affine3-g64")
    assert "layer_bits" not in bitmill_json("plan", source, *by_role)
    assert "\nlayer " not in bitmill("plan", source, *by_role).stdout
    mixed = (*by_role, "--set", "*.1.self_attn.*=affine8-g32", "--set", "router=keep")
    for words in (("plan", source), ("quantize", source, "-o", tmp_path / "out")):
        lines = [line.split() for line in bitmill(*words, *mixed).stdout.splitlines()]
        start = lines.index(["layer", "0"]) + 1
        assert lines[start : start + 3] == [
            ["attention", "48", "4.50-9.00"],
            ["router", "FF", "16.00"],
            ["expert", "33", "3.50"],
        ]
