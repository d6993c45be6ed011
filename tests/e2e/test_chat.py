"""Conversations, folders and data sets as --text, `run --chat`, and a template's limits. Here, ids are bytes."""

import json
import shutil
from pathlib import Path
from typing import Any

import pytest

from support.command import bitmill, bitmill_json, execute, quantize, refusal
from support.forward import lively_model
from support.hub import NAME, serving
from support.templates import CALL_FORMS, CHATML, calling, render, showing_calls
from support.text import TOKENIZE, byte_tokenizer, model_with


def give_template(model: Path, template: Any = CHATML, **more: Any) -> Path:
    config = {"chat_template": template, "bos_token": "^", "eos_token": {"content": "<|end|>"}} | more
    (model / "tokenizer_config.json").write_text(json.dumps(config))
    return model


@pytest.fixture
def model(tmp_path: Path) -> Path:
    return give_template(model_with(tmp_path / "model", byte_tokenizer()))


@pytest.fixture
def runnable(tmp_path: Path) -> Path:
    folder = lively_model().save(tmp_path / "runnable")
    (folder / "tokenizer.json").write_text(json.dumps(byte_tokenizer()))
    return give_template(folder)


def saved(path: Path, *records: Any) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read(model: Path, path: object, **options: Any) -> str:
    ids = json.loads(execute(TOKENIZE, "corpus", model, path, 257, 1 << 28, **options).stdout)["ids"]
    return bytes(ord("$") if token == 256 else token for token in ids).decode()


def refused(model: Path, path: object, **options: Any) -> str:
    return execute(TOKENIZE, "corpus", model, path, 257, 1 << 28, status=1, **options).stderr


def said(*pairs: tuple[str, Any], keys: tuple[str, str] = ("role", "content")) -> list[dict[str, Any]]:
    return [dict(zip(keys, pair, strict=True)) for pair in pairs]


# ---- Records ----

TURNS = said(("system", "S"), ("user", "Q\n\né"), ("assistant", "A"))
RENDERED = "^<system>S$\n<user>Q\n\né$\n<assistant>A$\n"
SHARED = said(("human", "Q\n\né"), ("gpt", "A"), keys=("from", "value"))
PARTS = [{"type": "text", "text": "Q\n"}, {"type": "text", "text": "é"}]
FORMS: dict[str, dict[str, Any]] = {
    "messages": {"id": 1, "messages": TURNS, "tools": None},
    "conversation": {"conversation": TURNS, "system": "said already"},
    "sharegpt": {"conversations": [{"from": "system", "value": "S"}, *SHARED], "tools": ""},
    "sharegpt-system": {"conversations": SHARED, "system": "S"},
    "other-roles": {"messages": said(("System", "S"), ("human", PARTS), ("model", "A"))},
    "alpaca": {"system": "S", "instruction": "Q", "input": "é", "output": "A"},
    "alpaca-no-input": {"system": "S", "instruction": "Q\n\né", "input": "", "output": "A", "history": []},
    "dolly": {"system": "S", "instruction": "Q", "context": "é", "response": "A"},
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_the_same_conversation(model: Path, tmp_path: Path, form: str) -> None:
    assert read(model, saved(tmp_path / "a.jsonl", FORMS[form], {"text": "t"}, FORMS[form])) == f"{RENDERED}t{RENDERED}"


def test_history_and_tools(model: Path, tmp_path: Path) -> None:
    record = {"history": [["q", "a"]], "instruction": "Q", "output": "A", "tools": '[{"name":"é"}]'}
    expected = '^<user>q$\n<assistant>a$\n<user>Q$\n<assistant>A$\n[{"name": "é"}]'
    assert read(model, saved(tmp_path / "a.json", [record])) == expected


def test_what_was_read_as_text_still_is(model: Path, tmp_path: Path) -> None:
    assert read(model, saved(tmp_path / "a.jsonl", FORMS["alpaca"] | {"text": "t", "messages": TURNS})) == "t"
    assert read(model, path := saved(tmp_path / "a.txt", FORMS["alpaca"])) == path.read_text()


BAD_RECORDS = [
    ({"messages": []}, "`messages` must be a list of one message or more"),
    ({"messages": ["Hi"]}, "message 1 of `messages`: expected `role` and `content`"),
    ({"messages": said(("user", "Q"), ("assistant", None))}, "message 2 of `messages`: its `content` must be a string"),
    ({"messages": said(("user", [{"type": "image"}]))}, "a message has a part that is not text"),
    ({"conversations": [{"from": "Ada", "value": "Hi"}]}, "message 1 of `conversations`: `from` is 'Ada'"),
    ({"messages": said((" user", "Q"))}, "the role ' user' is not system, user, assistant or tool"),
    ({"instruction": None, "output": "A"}, "`instruction` must be a string"),
    ({"instruction": "Q", "answer": "A"}, "a record with `instruction` needs a string under `output`"),
    ({"instruction": "Q", "output": "A", "history": ["q"]}, "`history` must be a list of pairs"),
    ({"messages": TURNS, "tools": {}}, "`tools` must be a list"),
    ({"conversations": [{"from": "function_call", "value": "{}"}]}, "message 1 of `conversations`: a `function_call`"),
    ({"role": "user", "content": "Q"}, "the record is a single message"),
]


@pytest.mark.parametrize(("record", "message"), BAD_RECORDS)
def test_bad_records(model: Path, tmp_path: Path, record: Any, message: str) -> None:
    assert f"a.jsonl: line 2: {message}" in refused(model, saved(tmp_path / "a.jsonl", {"text": "t"}, record))


# ---- The model's template ----


def test_which_template_is_used(model: Path, tmp_path: Path) -> None:
    path = saved(tmp_path / "a.jsonl", {"messages": TURNS}, {"messages": TURNS, "tools": [{}]})
    echo = "{{ messages[0].content }}"
    give_template(model, [{"name": "tool_use", "template": f"t{echo}"}, {"name": "default", "template": f"d{echo}"}])
    assert read(model, path) == "dStS"
    (model / "chat_template.jinja").write_text(echo + "{{ strftime_now('%F ') }}\r\n", encoding="utf-8-sig")
    assert read(model, path) == "S2025-01-01 " * 2


def test_a_role_that_the_template_names(model: Path, tmp_path: Path) -> None:
    give_template(model, "{% for m in messages if m.role in ('user', 'developer') %}{{ m.content }}{% endfor %}")
    assert read(model, saved(tmp_path / "a.jsonl", {"messages": said(("developer", "D"), ("user", "Q"))})) == "DQ"


def test_a_template_that_reads_only_parts_gets_them(model: Path, tmp_path: Path) -> None:
    give_template(model, "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %};{% endfor %}")
    assert read(model, saved(tmp_path / "a.jsonl", {"messages": TURNS})) == "S;Q\n\né;A;"


@pytest.mark.parametrize(
    ("template", "shown"),
    [
        (showing_calls("{{ m.content }}", "{{ a | tojson }}"), '{"city": "Köln", "days": [1, 2]}'),
        (showing_calls("{{ '' + m.content }}", "{{ '' + a }}"), '{"city": "Köln", "days": [1, 2]}'),
        (showing_calls("{{ m.content or '' }}", "{{ a }}"), '{"city": "Köln", "days": [1, 2]}'),
        (showing_calls("{{ m.content or '' }}", "{{ a.values() | list if m.content is none }}"), "['Köln', [1, 2]]"),
    ],
)
def test_a_call_gets_the_form_that_the_template_reads(model: Path, tmp_path: Path, template: str, shown: str) -> None:
    records = [calling(form) for form in CALL_FORMS]
    assert read(give_template(model, template), saved(tmp_path / "a.jsonl", *records)) == f"Q;({shown});R;A;" * 5


def test_sharegpts_tools_and_results(model: Path, tmp_path: Path) -> None:
    path = saved(tmp_path / "a.jsonl", calling("sharegpt"))
    same_id = "messages[1].tool_calls[0].id == messages[2].tool_call_id"
    give_template(
        model, "{{ messages[0].content }}{% if tools %} {{ " + same_id + " }} {{ tools | tojson }}{% endif %}"
    )
    assert read(model, path) == f"Q True {json.dumps(calling('object')['tools'])}"


def test_arguments_that_are_not_json(model: Path, tmp_path: Path) -> None:
    record = calling("openai")
    record["messages"][1]["tool_calls"][0]["function"]["arguments"] = '{"city": '
    give_template(model, showing_calls("{{ m.content }}", "{{ a | tojson }}"))
    assert "line 1: message 2: tool call 1: `arguments`" in refused(model, saved(tmp_path / "a.jsonl", record))


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has no chat template"),
        ("{{ messages[0].text }}", "leaves out what the user says"),
        ("\n{{ raise_exception('No system role') }}", "line 2: the template says: No system role"),
        ("{% include 'a' %}", "line 1: the tag `include` is not supported; pass --text the file that this command"),
    ],
)
def test_templates_that_do_not_serve(model: Path, tmp_path: Path, template: str | None, message: str) -> None:
    assert message in refused(give_template(model, template), saved(tmp_path / "a.jsonl", {"messages": TURNS}))


def test_a_token_that_only_the_tokenizers_class_knows(model: Path, tmp_path: Path) -> None:
    saved(model / "tokenizer_config.json", {"chat_template": CHATML, "tokenizer_class": "LlamaTokenizer"})
    assert "uses `bos_token`" in refused(model, path := saved(tmp_path / "a.jsonl", {"messages": TURNS}))
    saved(model / "special_tokens_map.json", {"bos_token": "^", "eos_token": "<|end|>"})
    assert read(model, path) == RENDERED


def grown(start: str, step: str, times: int, end: str = "") -> str:
    loop = f"{{% for i in range({times}) %}}{{% set n.x = {step} %}}{{% endfor %}}"
    return f"{{% set n = namespace(x={start}) %}}{loop}{end}"


REFUSED = {
    "{% set r = range(99999) %}{% for a in r %}{% for b in r if 0 %}{% endfor %}{% endfor %}": "the limit of",
    grown("1", "[n.x, n.x]", 60, "{{ n.x == n.x }}"): "the limit of 20,000,000 steps",
    grown("'ab'", "n.x + n.x", 60): "writes more than the limit of 16MiB",
    grown("'a' * 9999", "n.x ~ 1", 99999): "more than 256MiB of memory",
    grown("1", "[n.x]", 999, "{{ n.x|tojson }}"): "deeper than the limit of 400",
    "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}": "deeper than the limit of 400",
    "{{ 1" + " + 1" * 9999 + " }}": "deeper than the limit of 400",
    "{{ " + "(" * 9999 + ")" * 9999 + " }}": "nested more than 64 deep",
    "{% if 1 %}" * 9999: "nested more than 64 deep",
    " " * (1 << 20) + "x": "over the limit of 1MiB",
    "{{ range(10 ** 9) }}": "more than 100000 items",
    "{{ 9 ** 99 }}": "an integer beyond 64 bits is not supported",
    "{{ ''.__class__ }}": "the attribute `__class__` is not supported",
    "{{ [].append(1) }}": "there is no method `append` to call",
    "{{ 'a'.zfill(3) }}": "the method `zfill` is not supported",
    "{{ 'a'|wordwrap }}": "the filter `wordwrap` is not supported",
    "{{ 'a' is lower }}": "the test `lower` is not supported",
    "{{ lipsum() }}": "the function `lipsum` is not supported",
    "{{ '%s' % 1 }}": "formatting a string with `%` is not supported",
    "{{ 'ß'|upper }}": "`upper` of U+00DF",
    "{% set g = [1]|select %}{{ g|list, g|list }}": "a second use of a generator is not supported",
    "{% import 'a' as a %}": "the tag `import` is not supported",
    "{% for a in b recursive %}{% endfor %}": "`recursive` loop is not supported",
    "\n\n{{ missing.x }}": "line 3: `missing` is undefined",
    "{% set a, = 1 %}": "expected a name, not `=`",
    "{% if 1 %}": "expected endif before the end",
}


def test_limits_and_refusals(tmp_path: Path) -> None:
    for (template, message), (answer,) in zip(REFUSED.items(), render(tmp_path, [*REFUSED]), strict=True):
        assert message in answer.get("error", ""), template[:200]


# ---- Files ----


def test_a_folder(model: Path, tmp_path: Path) -> None:
    for name in ("10.jsonl", "9.jsonl", "more/a.json", ".hidden", ".git/a", "README.md", "dataset_info.json"):
        saved(tmp_path / "data" / name, {"text": f"{name} "})
    (tmp_path / "data/z.py").write_text("pass")
    assert read(model, tmp_path / "data") == "9.jsonl 10.jsonl more/a.json pass"
    (tmp_path / "data/more/loop").symlink_to(".")
    assert "a link lead in a circle" in refused(model, tmp_path / "data")
    (tmp_path / "empty").mkdir()
    assert "holds no file of text" in refused(model, tmp_path / "empty")


def test_parquet_gets_a_way_out(model: Path, tmp_path: Path) -> None:
    (tmp_path / "Ada's.parquet").write_bytes(b"PAR1\x15\x04\xff")
    command = "duckdb -c \"COPY (FROM read_parquet('Ada''s.parquet')) TO 'Ada''s.parquet.jsonl'\""
    assert command in refused(model, "Ada's.parquet", cwd=tmp_path)


def test_several_files_and_a_column(runnable: Path, tmp_path: Path) -> None:
    def score(*words: object) -> Any:
        return bitmill_json("eval", runnable, "--window", 8, "--windows", 5, *words)["models"][0]["perplexity"]

    whole = saved(tmp_path / "whole.jsonl", {"text": "0123456789"}, {"messages": TURNS})
    a = saved(tmp_path / "data/a.jsonl", {"body": "0123456789", "text": "not this"})
    b = saved(tmp_path / "data/b.jsonl", {"body": TURNS})
    both = ("--text", a, "--text", a.parent / "../data/a.jsonl", "--text", b, "--column", "body")
    assert score(*both) == score("--text", a.parent, "--column", "body") == score("--text", whole)
    assert "under `bod`, which --column names (its keys: `body`)" in refusal(
        "eval", runnable, "--text", b, "--column", "bod"
    )
    empty = ("--text", saved(tmp_path / "empty.jsonl"), "--window", 8, "--windows", 1)
    assert "empty.jsonl is empty" in bitmill("eval", runnable, "--text", whole, *empty).stderr
    assert "--column needs --text" in refusal("calibrate", runnable, "-o", tmp_path / "s", "--column", "a", status=2)
    assert "never written to" in refusal("calibrate", runnable, "--text", a.parent, "-o", b, "--force")
    options = ("--format", "mlx", "--rounding", "weighted", "--window", 8, "--windows", 2)
    assert (
        "the text of `a.jsonl`, `b.jsonl`"
        in (quantize(runnable, tmp_path / "out", *options, *both[2:]) / "README.md").read_text()
    )


def test_each_text_gives_an_equal_share_of_the_windows(runnable: Path, tmp_path: Path) -> None:
    def texts(*contents: str) -> list[object]:
        paths = [saved(tmp_path / f"{len(contents)}-{n}.jsonl", {"text": text}) for n, text in enumerate(contents)]
        return [word for path in paths for word in ("--text", path)] + ["--window", 8]

    def score(*contents: str) -> Any:
        return bitmill_json("eval", runnable, *texts(*contents), "--windows", 5)["perplexity"]

    def statistics(*contents: str) -> Any:
        bitmill("calibrate", runnable, "-o", tmp_path / "s", "--force", *texts(*contents), "--windows", 5)
        return (tmp_path / "s").read_bytes()

    long, short, tiny = "a mill. ", "Körner ", "grinding"
    assert score(long * 99, short * 3, tiny) == score(long * 2 + short * 2 + tiny)
    assert statistics(long * 99, short * 3, tiny) == statistics(long * 2 + short * 2 + tiny)
    warnings = bitmill("eval", runnable, *texts(long * 9, "a", short * 9), "--windows", 1).stderr
    assert "3-1.jsonl gives none of the windows: it is shorter than one" in warnings
    assert "3-2.jsonl gives none of the windows: there are fewer --windows than texts" in warnings
    some = [*texts(long * 9, "a", short * 9, tiny * 9), "--windows", 2]
    card = quantize(runnable, tmp_path / "out", "--format", "mlx", "--rounding", "weighted", *some) / "README.md"
    bitmill("eval", card.parent, *some, "--card")
    assert "the text of `4-0.jsonl`, `4-2.jsonl`\n" in card.read_text()
    assert "tokens of `4-0.jsonl`, `4-2.jsonl`" in card.read_text()
    assert "4-3.jsonl" not in card.read_text()


def test_each_card_names_the_texts_that_its_own_tokenizer_found_long_enough(runnable: Path, tmp_path: Path) -> None:
    terse = shutil.copytree(runnable, tmp_path / "terse")
    squeeze = {"type": "Replace", "pattern": {"String": "xxx"}, "content": "x"}
    (terse / "tokenizer.json").write_text(json.dumps(byte_tokenizer(normalizer=squeeze)))
    paths = saved(tmp_path / "a.jsonl", {"text": "a mill. " * 9}), saved(tmp_path / "b.jsonl", {"text": "x" * 12})
    bitmill("eval", runnable, terse, *(f"--text={path}" for path in paths), "--window", 8, "--windows", 2, "--card")
    assert (runnable / "README.md").read_text().count("tokens of `a.jsonl`, `b.jsonl`") == 2
    assert "b.jsonl" not in (terse / "README.md").read_text()


def test_measuring_on_fewer_windows_takes_no_text_off_a_card(runnable: Path, tmp_path: Path) -> None:
    paths = [saved(tmp_path / f"{n}.jsonl", {"text": "a mill. " * 9}) for n in range(10)]
    settings = ["--format", "mlx", "--sizes", "4.7bpw", "--rounding", "weighted", "--allocator", "measured"]
    settings += ["--allow-unsound", "--window", "8", *(f"--text={path}" for path in paths)]
    bitmill("ladder", runnable, "-o", tmp_path / "out", *settings)
    assert ", ".join(f"`{path.name}`" for path in paths) in next(tmp_path.glob("out/*/README.md")).read_text()


def test_a_file_of_a_data_set(model: Path, tmp_path: Path) -> None:
    saved(tmp_path / "data/train/a b.jsonl", {"messages": TURNS})
    root = f"hf://datasets/{NAME}"
    with serving(tmp_path / "home") as hub:
        hub.kind = "datasets"
        hub.publish(tmp_path / "data", "old")
        saved(tmp_path / "data/train/a b.jsonl", {"text": "new"})
        commit, env = hub.publish(tmp_path / "data"), hub.environment()
        assert read(model, f"{root}/train/a b.jsonl", env=env) == "new"
        assert read(model, f"{root}@old/train/a b.jsonl", env=env) == RENDERED
        assert (hub.home / f"hub/datasets--{NAME.replace('/', '--')}/snapshots/{commit}/train/a b.jsonl").exists()
        for address in (root, f"{root}/train", f"{root}/train/", f"{root}/b.jsonl"):
            assert "files, such as: train/a b.jsonl" in refused(model, address, env=env)
        assert "no such data set" in refused(model, "hf://datasets/no/such/a.jsonl", env=env)
        hub.requests.clear()
        assert read(model, f"{root}/train/a b.jsonl", env=hub.environment(HF_HUB_OFFLINE=1)) == "new"
        assert "cache has no such file" in refused(model, f"{root}/b.jsonl", env=hub.environment(HF_HUB_OFFLINE=1))
        assert "duckdb" in refused(model, f"{root}/a.parquet", env=env)
        for address in (f"hf://{NAME}/a.jsonl", f"{root}/../a.jsonl"):
            assert "expected hf://datasets/" in refused(model, address, env=env)
        assert not hub.requests


# ---- run ----


def test_run_with_chat(runnable: Path) -> None:
    answer = bitmill_json("run", runnable, "--chat", "--prompt", "{{ Hi }}", "--tokens", 6)
    assert answer["rendered_prompt"] == "^<user>{{ Hi }}<|end|>\n<assistant>"
    by_hand = bitmill("run", runnable, "--prompt", answer["rendered_prompt"], "--tokens", 6, "--json")
    assert json.loads(by_hand.stdout)["ids"] == answer["ids"] and "--chat" not in by_hand.stderr
    assert "pass --chat" in bitmill("run", runnable, "--prompt", "Hi", "--tokens", 1).stderr
    (runnable / "tokenizer_config.json").unlink()
    assert "--chat" not in bitmill("run", runnable, "--prompt", "Hi", "--tokens", 1).stderr
    assert "has no chat template" in refusal("run", runnable, "--chat", "--prompt", "Hi")


@pytest.mark.unsanitized
def test_a_real_model_answers(smol: Path) -> None:
    answer = bitmill("run", smol, "--chat", "--prompt", "What is the capital of France?").stdout
    assert answer == "The capital of France is Paris.\n"


def test_keys_that_a_table_filled_in_are_left_out(model: Path, tmp_path: Path) -> None:
    (model / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content }}:{{ m | list | join(',') }};{% endfor %}"
    )
    turns = [{"role": "user", "content": "Hi", "name": "a", "audio": None, "tool_calls": []}]
    assert read(model, saved(tmp_path / "rows.jsonl", {"messages": turns})) == "Hi:role,content,name;"
    (model / "chat_template.jinja").write_text("{{ messages[0].content }} {{ tools }}")
    assert read(model, saved(tmp_path / "rows.jsonl", {"messages": turns, "tools": "[]"})) == "Hi None"


# ---- The model's own text ----


def test_an_instruct_model_answers_prompts_through_its_template(runnable: Path, tmp_path: Path) -> None:
    def calibrate(*more: object) -> tuple[bytes, str]:
        run = bitmill("calibrate", runnable, "-o", tmp_path / "s", "--force", "--windows", 2, "--window", 96, *more)
        return (tmp_path / "s").read_bytes(), run.stderr

    free, (answers, said) = calibrate("--own-text", "free")[0], calibrate("--own-text", "answers")
    assert answers != free and "half of them in answer to prompts" in said
    assert calibrate()[0] == answers
    give_template(runnable, CHATML.replace("<assistant>", "<model>"))
    assert calibrate("--own-text", "answers")[0] not in (answers, free)
    for template, cause in (
        ("x" * 100 + CHATML, "longer than 72 tokens"),
        ("{{ raise_exception('never') }}", "never"),
        (None, "no chat template"),
    ):
        give_template(runnable, template)
        message = refusal("calibrate", runnable, "-o", tmp_path / "t", "--window", 96, "--own-text", "answers")
        assert "--own-text answers: " in message and cause in message
        unasked, said = calibrate()
        assert unasked == free and (cause in said) == bool(template)
