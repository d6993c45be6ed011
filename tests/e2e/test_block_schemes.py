"""GGUF's types as schemes: which formats take them, which are refused, and their default rounding."""

import json
from pathlib import Path

import pytest

from support.command import bitmill_json, refusal
from support.models import make_model
from support.text import byte_level_tokenizer


@pytest.mark.parametrize(
    ("layout", "scheme"),
    [
        ("gptq", "q4_0"),
        ("mlx", "q4_1"),
        ("mlx", "q4_k"),
        ("compressed-tensors", "q8_0"),
        ("compressed-tensors", "q6_k"),
    ],
)
def test_other_formats_refuse_them(tmp_path: Path, layout: str, scheme: str) -> None:
    source = make_model().save(tmp_path / "source")
    assert f"only GGUF stores {scheme}" in refusal("plan", source, "--format", layout, "--scheme", scheme, status=2)


@pytest.mark.parametrize("name", ["IQ1_S", "IQ2_XXS", "IQ3_S", "TQ1_0"])
def test_codebook_types_are_refused_by_name(tmp_path: Path, name: str) -> None:
    source = make_model().save(tmp_path / "source")
    assert f"does not write GGUF's {name}" in refusal("plan", source, "--scheme", name.lower())


@pytest.mark.parametrize(("preset", "rounding"), [("Q4_K_M", "search"), ("IQ4_NL", "search"), ("Q4_0", "nearest")])
def test_a_preset_that_searches_does_so_for_every_type(tmp_path: Path, preset: str, rounding: str) -> None:
    source = make_model().save(tmp_path / "source")
    (source / "tokenizer.json").write_text(json.dumps(byte_level_tokenizer()))
    assert bitmill_json("plan", source, "--format", "gguf", "--scheme", preset)["rounding"] == rounding
