"""A --family file's section for llama.cpp."""

import json
import re
from pathlib import Path
from typing import Any

import pytest

from e2e.test_forward_section import manual_example, renamed_llama, save_family
from support.command import bitmill, bitmill_json, refusal
from support.forward import lively_model, save_ids
from support.gguf_files import source
from support.places import ROOT
from support.text import byte_level_tokenizer


def test_the_manuals_example_is_written_as_a_llama_and_read_back(tmp_path: Path) -> None:
    section = re.search(r"```json\n(.*?)```", (ROOT / "docs/gguf-models.md").read_text(), re.DOTALL)
    assert section
    family = ("--family", save_family(tmp_path, **manual_example(), **json.loads(f"{{{section[1]}}}")))
    for name, model, options in (("alpaca", renamed_llama(), family), ("llama", lively_model(), ())):
        model.config |= {"eos_token_id": 257, "max_position_embeddings": 256}
        (model.save(tmp_path / name / "model") / "tokenizer.json").write_text(json.dumps(byte_level_tokenizer()))
        bitmill("quantize", tmp_path / name / "model", "-o", tmp_path / f"{name}.gguf", "--scheme", "f32", *options)
    save_ids(tmp_path / "text.jsonl", 1, 32)
    text = ("--text", tmp_path / "text.jsonl", "--windows", 1, "--window", 32)
    readings = [("alpaca.gguf", *family), ("alpaca.gguf",), ("llama.gguf",)]
    scores = [
        bitmill_json("eval", tmp_path / file, *text, *rest)["models"][0]["perplexity"] for file, *rest in readings
    ]
    assert scores == pytest.approx([scores[-1]] * 3, rel=1e-6)
    bitmill("check", tmp_path / "alpaca.gguf", "--source", tmp_path / "alpaca/model", *family)


def for_llama_cpp(**section: Any) -> dict[str, Any]:
    return {"targets": {"llama.cpp": section}}


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ({"forward": {"model": {"logit_cap": 30}}}, "model.logit_cap is 30 in layer 0"),
        (for_llama_cpp(keys={"rope.freq_base": "rope.theta * 2"}), "by other frequencies"),
        (for_llama_cpp(keys={"block_count": "model.layers +"}), '"model.layers +" makes no sense at its end'),
        (for_llama_cpp(keys={"vocab_size": "(" * 999}), "makes no sense"),
        (for_llama_cpp(keys={"own": "2 - 3"}), "llama.own would be -1"),
        (for_llama_cpp(architecture="vicuna"), "no family says what llama.cpp's architecture 'vicuna' computes"),
        (for_llama_cpp(extends="vicuna"), 'extends is "vicuna"'),
        (for_llama_cpp(needs={"luck": "layer < 1"}, keys={}), "'llama' needs luck"),
        (for_llama_cpp(layouts={"attn_v.*": {"rows": {"outer": "1000", "inner": "7"}}}), "are not whole heads"),
    ],
)
def test_a_section_that_would_give_another_model_is_refused(
    members: dict[str, Any], cause: str, tmp_path: Path
) -> None:
    command = ("quantize", source(tmp_path / "model"), "-o", tmp_path / "m.gguf")
    assert cause in refusal(*command, "--family", save_family(tmp_path, **members))
