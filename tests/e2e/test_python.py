"""The Python module, over the shared library of the build under test."""

import ctypes.util
import importlib
import itertools
import json
import locale
import platform
import shlex
import shutil
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pytest

from support.command import BITMILL, bitmill_json, execute, quantize
from support.folders import contents, looks_whole
from support.forward import save_ids
from support.gguf_files import source
from support.hub import NAME, Answer, Hub, serving
from support.models import make_model
from support.places import ROOT
from support.templates import CHATML
from support.text import byte_tokenizer

if TYPE_CHECKING:
    import bitmill

pytestmark = pytest.mark.unsanitized


@pytest.fixture(scope="module", autouse=True)
def module() -> None:
    library = BITMILL.with_name("libbitmill.dylib" if sys.platform == "darwin" else "libbitmill.so")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BITMILL_LIBRARY", str(library))
        patch.syspath_prepend(ROOT / "python")
        globals()["bitmill"] = importlib.import_module("bitmill")


@pytest.fixture(scope="module")
def model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return make_model("mixtral").save(tmp_path_factory.mktemp("model"))


@pytest.fixture
def stalling_hub(model: Path, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[Hub]:
    """Serves headers and no weights, so that a job ends only when it is cancelled."""
    with serving(tmp_path / "home") as hub:
        hub.publish(model)
        hub.fault = lambda _request, answer: Answer(0, stall=True) if len(answer.body) > 50_000 else answer
        hub.adopt_environment(monkeypatch)
        yield hub


def test_functions_do_what_the_commands_do(model: Path, tmp_path: Path) -> None:
    events: list[tuple[bitmill.Event, int]] = []
    result = bitmill.quantize(
        model,
        tmp_path / "module",
        format="mlx",
        group_size=32,
        set={"expert": "affine3-g64", "head": "keep"},
        dtype=None,
        force=False,
        progress=lambda event: events.append((event, threading.get_ident())),
    )
    options = ["--format", "mlx", "--group-size", "32", "--set", "expert=affine3-g64", "--set", "head=keep"]
    assert contents(tmp_path / "module") == contents(quantize(model, tmp_path / "command", *options))
    assert result["file_bytes"] == bitmill_json("plan", model, *options)["file_bytes"]
    assert "bits" in result.summary
    assert {thread for _, thread in events} == {threading.get_ident()}
    assert any(event.kind == "progress" and event.done == event.total > 0 for event, _ in events)

    planned = bitmill.plan(str(model), tmp_path / "plan.json", format="awq")
    assert bitmill.plan(model, recipe=tmp_path / "plan.json")["bytes"] == planned["bytes"]
    assert bitmill.inspect(model)["parameters"] == bitmill_json("inspect", model)["parameters"]


def test_gguf_goes_out_and_comes_in(tmp_path: Path) -> None:
    model, file = source(tmp_path / "model"), tmp_path / "m.gguf"
    assert bitmill.quantize(model, file, scheme="Q5_0", set={"head": "q4_0"})["file"] == str(file)
    assert bitmill.plan(model, recipe=file)["file_bytes"] == file.stat().st_size
    assert bitmill.convert(file, tmp_path / "again.gguf")["exact"]


def test_jobs_with_a_forward_pass(model: Path, tmp_path: Path) -> None:
    text = tmp_path / "text.jsonl"
    save_ids(text, 16, 16)
    expected = bitmill_json("eval", model, "--text", text, "--window", 16)["perplexity"]
    assert bitmill.evaluate(model, text=text, window=16)["perplexity"] == expected
    result = bitmill.calibrate(model, tmp_path / "s.safetensors", text=text, windows=2, window=16, progress=id)
    assert result["tokens"] == 32


def test_failures_are_exceptions_of_their_kind(model: Path, tmp_path: Path) -> None:
    with pytest.raises(bitmill.UsageError, match="did you mean 'format'"):
        bitmill.plan(model, fromat="mlx")
    with pytest.raises(bitmill.UsageError, match="inspect does not take"):
        bitmill.inspect(model, bits=4)
    with pytest.raises(bitmill.UsageError, match="prompt takes one value"):
        bitmill.run(model, prompt=["one", "two"])
    with pytest.raises(bitmill.UsageError, match="zero byte"):
        bitmill.inspect(f"{model}\0other")
    with pytest.raises(bitmill.InputError, match="no such folder"):
        bitmill.inspect(tmp_path / "absent")
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(bitmill.UnsupportedError, match="pickle"):
        bitmill.inspect(tmp_path)
    with pytest.raises(MemoryError, match="--memory"):
        bitmill.quantize(model, tmp_path / "out", format="mlx", memory="1MiB")


def test_a_refused_option_is_never_passed_over(model: Path, tmp_path: Path) -> None:
    """As by a C program that checks only the command's status."""
    library = importlib.import_module("bitmill._library").library
    job = library.bitmill_job_new()
    statuses = [library.bitmill_job_set(job, *pair) for pair in ((b"bits", b"9"), (b"format", b"mlx"))]
    statuses += [library.bitmill_quantize(job, bytes(model), bytes(tmp_path / "out"))]
    message = library.bitmill_job_error(job)
    library.bitmill_job_free(job)
    assert statuses == [1, 0, 1]
    assert b"--bits" in message
    assert not (tmp_path / "out").exists()


@pytest.fixture
def decimal_comma(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    """Few Linux machines have such a locale, so one is compiled, with numbers alone."""
    name = "de_DE.UTF-8"
    if shutil.which("localedef") and sys.platform == "linux":
        name = "comma"
        characters = "".join(f"<U{code:04X}> \\x{code:02x}\n" for code in range(128))
        (tmp_path / "map").write_text(f"<code_set_name> ASCII\nCHARMAP\n{characters}END CHARMAP\n")
        (tmp_path / "rules").write_text(
            'LC_NUMERIC\ndecimal_point ","\nthousands_sep "."\ngrouping 3\nEND LC_NUMERIC\n'
        )
        execute("localedef", "-c", "-f", tmp_path / "map", "-i", tmp_path / "rules", tmp_path / name, status=None)
        monkeypatch.setenv("LOCPATH", str(tmp_path))
    before = locale.setlocale(locale.LC_NUMERIC)
    try:
        locale.setlocale(locale.LC_NUMERIC, name)
    except locale.Error:
        pytest.skip("this system has no locale with a decimal comma")
    yield
    locale.setlocale(locale.LC_NUMERIC, before)


@pytest.mark.usefixtures("decimal_comma")
def test_the_programs_locale_and_spaces_in_paths_change_nothing(model: Path, tmp_path: Path) -> None:
    source = shutil.copytree(model, tmp_path / "my modèle (copy 2)")
    outputs = [tmp_path / maker / "out put" for maker in ("by module", "by command")]
    result = bitmill.quantize(source, outputs[0], format="mlx", target_bpw=4.5, candidates=[3, 4, 8], threads=2)
    options = ("--format", "mlx", "--target-bpw", "4.5", "--candidates", "3,4,8")
    assert contents(outputs[0]) == contents(quantize(source, outputs[1], *options))
    assert f"{result['bits_per_weight']:.3f} bits per weight" in result.summary
    assert str(outputs[0]) in shlex.split(result["load_command"])
    assert locale.str(4.5) == "4,5"


def test_the_programs_floating_point_modes_change_nothing(model: Path, tmp_path: Path) -> None:
    expected = contents(quantize(model, tmp_path / "command", "--format", "mlx"))
    maths = ctypes.CDLL(ctypes.util.find_library("m"))
    upward = 0x800 if platform.machine() == "x86_64" else 0x400000
    assert maths.fesetround(upward) == 0
    try:
        bitmill.quantize(model, tmp_path / "module", format="mlx", threads=2)
        assert maths.fegetround() == upward
    finally:
        maths.fesetround(0)
    assert contents(tmp_path / "module") == expected


def test_warnings_are_not_lost_without_a_callback(tmp_path: Path) -> None:
    folder = make_model("llama").save(tmp_path)
    (folder / "old.safetensors").touch()
    with pytest.warns(bitmill.ResultWarning, match="old.safetensors") as caught:
        bitmill.inspect(folder)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("kind", [KeyboardInterrupt, ZeroDivisionError])
def test_an_interruption_stops_the_job(stalling_hub: Hub, tmp_path: Path, kind: type[BaseException]) -> None:
    ctrl_c = threading.Timer(0.05, signal.raise_signal, [signal.SIGINT])

    def interrupt(event: "bitmill.Event") -> None:
        if event.unit == "bytes" and kind is not KeyboardInterrupt:
            raise kind
        if event.unit == "bytes" and ctrl_c.ident is None:
            ctrl_c.start()

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(kind):
            bitmill.quantize(NAME, tmp_path / "out", format="mlx", progress=interrupt)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert not looks_whole(tmp_path / "out")
    assert all(thread.name != "bitmill" for thread in threading.enumerate())


def test_a_ladder_does_shared_work_once(tmp_path: Path) -> None:
    model = make_model().save(tmp_path / "model")
    stages: list[str] = []
    rows = save_ids(tmp_path / "unused.jsonl", 2, 16)
    result = bitmill.ladder(
        model, tmp_path / "out", format="mlx", sizes=[4, 4.5, 5.5], text=rows, windows=1, window=16,
        progress=lambda event: stages.append(event.text) if event.kind == "progress" and not event.done else None,
    )  # fmt: skip
    assert [rung["name"] for rung in result["models"]] == ["4bit", "4.5bpw", "5.5bpw"] and "hf upload" in result.summary
    begun = [stage for stage, _ in itertools.groupby(stages)]
    assert [begun.count(stage) for stage in ("finding gradients", "tuning", "evaluating")] == [1, 3, 1]
    assert sum("random mixed plans" in note for note in result["notes"]) == 1


def test_text_may_be_any_iterable_of_documents(tmp_path: Path) -> None:
    folder = make_model().save(tmp_path / "model")
    (folder / "tokenizer.json").write_text(json.dumps(byte_tokenizer()))
    (folder / "chat_template.jinja").write_text(CHATML)
    chat = [{"role": "user", "content": "Größe?"}]
    (first := tmp_path / "a.txt").write_text("Once upon")
    (second := tmp_path / "b.txt").write_text("<user>Größe?\n", encoding="utf-8")

    def score(text: Any, **more: Any) -> Any:
        return bitmill.evaluate(folder, text=text, window=8, windows=3, **more)["models"][0]["perplexity"]

    expected = score([first, second])
    assert score(iter(["Once upon", chat])) == score(str(first), more_text=[second]) == expected
    assert score([np.array(list(b"Once upon")), {"messages": np.array(chat), "image": object()}]) == expected
    assert score([{"body": "Once upon", "text": "not this"}, chat], column="body") == expected
    for text, message in [
        ([], "no document"),
        ([str(first)], "names a file"),
        ({"train": []}, "split"),
        ([1], "item 1"),
    ]:
        with pytest.raises(bitmill.UsageError, match=message):
            score(text)
    with pytest.raises(bitmill.InputError, match=r"^item 2 of text: the record has neither"):
        score(["Once upon", {"title": "none"}])
    assert bitmill.run(folder, prompt="Hi", chat=True, tokens=1)["rendered_prompt"] == "<user>Hi\n<assistant>"


def test_setting_text_again_replaces_it(model: Path, tmp_path: Path) -> None:
    save_ids(ids := tmp_path / "ids.jsonl", 1, 8)
    library = importlib.import_module("bitmill._library").library
    job = library.bitmill_job_new()
    for name, value in [("text", tmp_path / "absent"), ("text", ids), ("window", 8), ("windows", 1)]:
        assert library.bitmill_job_set(job, name.encode(), str(value).encode()) == 0
    assert library.bitmill_evaluate(job, (ctypes.c_char_p * 1)(bytes(model)), 1) == 0
    library.bitmill_job_free(job)
