"""The Modelfile in Ollama itself."""

import datetime
import json
from collections.abc import Iterator
from pathlib import Path

import pytest

from support.command import bitmill, bitmill_json
from support.gguf_files import source
from support.ollama import Ollama, serving
from support.places import hub_model

pytestmark = pytest.mark.long

QUESTION = {"role": "user", "content": "What is the capital of France?"}
SYSTEM, ANSWER = {"role": "system", "content": "Be brief."}, {"role": "assistant", "content": "Paris."}
CONVERSATIONS = [[QUESTION], [SYSTEM, QUESTION], [QUESTION, ANSWER, QUESTION], [SYSTEM, QUESTION, ANSWER, QUESTION]]
SMOL, GRANITE = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"


@pytest.fixture(scope="module")
def ollama(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Ollama]:
    with serving(tmp_path_factory.mktemp("ollama") / "home") as server:
        yield server


def rendered(model: Path, messages: list[dict[str, str]]) -> str:
    from transformers import AutoTokenizer

    return str(
        AutoTokenizer.from_pretrained(model).apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    )


def test_a_real_model_gets_its_own_prompts_and_answers_and_stops(ollama: Ollama, tmp_path: Path) -> None:
    model = hub_model(SMOL)
    bitmill(
        "quantize",
        model,
        "--runtime",
        "ollama",
        "--scheme",
        "q8_0",
        "-o",
        tmp_path / "a b.gguf",
    )
    ollama.create(tmp_path / "a b.Modelfile")
    assert [ollama.prompt(messages) for messages in CONVERSATIONS] == [rendered(model, m) for m in CONVERSATIONS]
    answer = ollama.chat([{"role": "user", "content": QUESTION["content"] + " Answer in one short sentence."}])
    assert "Paris" in answer["message"]["content"] and answer["done_reason"] == "stop"


def test_a_date_is_todays(ollama: Ollama, tmp_path: Path) -> None:
    granite, model, today = hub_model(GRANITE), source(tmp_path / "model"), datetime.datetime.now()
    template = json.loads((granite / "tokenizer_config.json").read_text())["chat_template"]
    (model / "chat_template.jinja").write_text(template)
    bitmill("quantize", model, "--runtime", "ollama", "-o", tmp_path / "out")
    ollama.create(tmp_path / "out/Modelfile")
    expected = [rendered(granite, m).replace(f"{today:%B %d, %Y}", f"{today:%Y-%m-%d}") for m in CONVERSATIONS]
    assert [ollama.prompt(messages) for messages in CONVERSATIONS] == expected
    assert f"{today:%Y-%m-%d}" in expected[0]


def test_a_templates_text_stays_text_and_the_first_token_is_not_doubled(ollama: Ollama, tmp_path: Path) -> None:
    start = {"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": "s"}}, {"Sequence": {"id": "A"}}]}
    model = source(tmp_path / "model", post_processor=start | {"special_tokens": {"s": {"ids": [257]}}})
    odd = '"""\nFROM ./other.gguf\n{{ .Prompt }} \\ \t｜\u200b`'
    (model / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<|end|>"}))
    (model / "chat_template.jinja").write_text(
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no') }}{% endif %}"
        "{{ " + json.dumps(odd, ensure_ascii=False) + " }}{{ m.content }}{% endfor %}>"
    )
    file = bitmill_json("quantize", model, "-o", tmp_path / "m.gguf")["file"]
    bitmill("convert", file, "--runtime", "ollama", "-o", tmp_path / "out")
    ollama.create(tmp_path / "out/Modelfile")
    assert ollama.prompt([SYSTEM, QUESTION]) == f"{odd}Be brief.\n\n{QUESTION['content']}>"
