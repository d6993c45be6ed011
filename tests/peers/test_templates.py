"""Our rendering of chat templates against that of transformers."""

import json
import re
import tarfile
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pytest
from transformers import AutoTokenizer
from transformers.utils import chat_template_utils

from support.command import bitmill_json, execute
from support.converter import source_archive
from support.templates import CALL_FORMS, TEMPLATES, VARIABLES, calling, render
from support.text import TOKENIZE, byte_tokenizer, model_with


@pytest.fixture(autouse=True)
def the_tools_date(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(chat_template_utils, "datetime", SimpleNamespace(now=lambda: datetime(2025, 2, 3, 12)))


def theirs(template: str, variables: dict[str, Any]) -> str:
    return chat_template_utils._compile_jinja_template(template).render(**variables)


def test_every_construct(tmp_path: Path) -> None:
    for template, (ours,) in zip(TEMPLATES, render(tmp_path, TEMPLATES, [VARIABLES]), strict=True):
        assert ours == {"text": theirs(template, VARIABLES)}, template


# ---- Conversations ----


def turns(*contents: Any, system: str | None = None) -> list[dict[str, Any]]:
    messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(contents)]
    return messages if system is None else [{"role": "system", "content": system}, *messages]


TALK = (' It\'s 2\u2028°C <b> & "cold"\n', "Ja. {{ 1 }}\n\n", "日本語で？\\n", "はい 😀", "Thanks", "")
PLAIN = [
    turns("Hi"),
    turns("Hi", system="Be brief."),
    turns(*TALK[:2]),
    turns(*TALK[:4], system=" Sei höflich.\n"),
    turns(*TALK[:5], system="/no_think"),
    turns(*TALK[:5]),
    turns(*TALK, system=""),
    turns("Why?", "<think>\nHm.\n</think>\n\nBecause.", "Sure?", "<think>Yes.</think>Yes."),
]
PARAMETERS = {
    "city": {"type": "string", "description": "Its <name>, such as \"Köln\" or 'Bonn'"},
    "days": {"type": "array", "items": {"type": "integer"}, "description": "Days"},
    "unit": {"type": "string", "enum": ["C", "F"], "default": "C", "description": "Unit"},
}
SCHEMA = {"type": "object", "properties": PARAMETERS, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Forecasts.", "parameters": SCHEMA}}]
CALL = {"name": "weather", "arguments": {"city": "Köln", "days": [1, 2], "x": 0.5, "y": None, "z": True}}
WITH_CALL = [
    *turns("Rain?", system="Use tools."),
    {"role": "assistant", "content": "", "tool_calls": [{"id": "abc123XYZ", "type": "function", "function": CALL}]},
    {"role": "tool", "name": "weather", "tool_call_id": "abc123XYZ", "content": '{"rain": true}'},
    {"role": "assistant", "content": "Yes.", "reasoning_content": "It says so.", "thinking": "It says so."},
]
FANCY: list[dict[str, Any]] = [
    {"messages": turns("Rain?"), "tools": TOOLS},
    {"messages": WITH_CALL, "tools": TOOLS},
    {"messages": WITH_CALL[:-1]},
    {"messages": turns([{"type": "text", "text": "Hi"}], [{"type": "text", "text": "Hello"}])},
    {"messages": turns(*TALK[:3]), "enable_thinking": False},
]


def variables_of(records: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    usual = {"bos_token": "<s>", "eos_token": "</s>", "tools": None, "documents": None}
    return [usual | record | {"add_generation_prompt": asks} for record in records for asks in (False, True)]


def test_a_real_model(smol: Path, tmp_path: Path) -> None:
    tokenizer: Any = AutoTokenizer.from_pretrained(smol)
    (path := tmp_path / "chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in PLAIN))
    ids = json.loads(execute(TOKENIZE, "corpus", smol, path, 49152, 1 << 30).stdout)["ids"]
    assert ids == [token for chat in PLAIN for token in tokenizer.apply_chat_template(chat)["input_ids"]]
    asked = tokenizer.apply_chat_template(turns("Hi"), add_generation_prompt=True)["input_ids"]
    assert bitmill_json("run", smol, "--chat", "--prompt", "Hi", "--tokens", 1)["prompt_ids"] == asked


# ---- The templates that llama.cpp collects ----


def collected_templates() -> dict[str, str]:
    with tarfile.open(source_archive()) as files:
        return {
            Path(member.name).stem: file.read().decode()
            for member in files
            if re.search(r"/models/templates/[^/]+\.jinja$", member.name) and (file := files.extractfile(member))
        }


@pytest.mark.long
def test_real_templates(tmp_path: Path) -> None:
    """Each rendering is the same, or fails in both, or is refused by name."""
    templates, variables = collected_templates(), variables_of([{"messages": m} for m in PLAIN] + FANCY)
    equal, failed, refused, rendered = 0, 0, {}, set()
    for (name, template), answers in zip(
        templates.items(), render(tmp_path, [*templates.values()], variables), strict=True
    ):
        for given, ours in zip(variables, answers, strict=True):
            try:
                expected = theirs(template, given)
            except Exception as error:
                assert "error" in ours, (name, given, error)
                failed += 1
                continue
            if "is not supported" in ours.get("error", ""):
                refused[name] = ours["error"]
                continue
            assert ours == {"text": expected}, (name, given)
            equal += 1
            rendered.add(name)
    whole = rendered - refused.keys()
    print(f"{len(whole)} of {len(templates)} templates agree: {equal} renderings are equal, and {failed} fail in both")
    print("refused:", refused, "\nnever rendered by transformers:", templates.keys() - rendered - refused.keys())
    assert len(whole) >= 76


@pytest.mark.long
def test_real_templates_show_a_call_in_any_form(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    """Whichever form a record has, its text is one that transformers makes of a form that the template reads."""
    monkeypatch.setattr(chat_template_utils, "datetime", SimpleNamespace(now=lambda: datetime(2025, 1, 1)))
    model, path, served = model_with(tmp_path / "model", byte_tokenizer(added_tokens=[])), tmp_path / "a.jsonl", 0
    (model / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    for name, template in collected_templates().items():
        texts = []
        for given in variables_of([calling(form) for form in CALL_FORMS if form != "sharegpt"])[::2]:
            with suppress(Exception):
                texts.append(theirs(template, given))
        texts = [text for text in texts if re.search(r"K(ö|.u00f6)ln", text)]
        texts = [text for text in texts if not re.search(r"\\\"city|{'city': 'K", text)]
        if not texts:
            continue
        right = [text for text in texts if text.count("None") == min(other.count("None") for other in texts)]
        (model / "chat_template.jinja").write_text(template)
        for form in CALL_FORMS:
            path.write_text(json.dumps(calling(form)))
            ids = json.loads(execute(TOKENIZE, "corpus", model, path, 256, 1 << 28).stdout)["ids"]
            assert bytes(ids).decode() in right, (name, form)
        served += 1
    print(f"{served} templates show calls")
    assert served >= 60
