"""Every path that has threads, on more of them than it has work for. The stage `races` runs this under
ThreadSanitizer, which makes the command fail at a race."""

import os
from pathlib import Path

import pytest

from support.command import bitmill, bitmill_json
from support.folders import contents_but_card
from support.forward import lively_model, save_ids
from support.hub import NAME, serving
from support.text import byte_tokenizer, model_with

pytestmark = pytest.mark.long  # which keeps it out of the other stages of CI

THREADS = ("--threads", 5)
EAGER = {"BITMILL_RECORD_SECONDS": "0.001"}  # so that progress is recorded while other threads write


@pytest.fixture(scope="module")
def model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = model_with(tmp_path_factory.mktemp("model"), byte_tokenizer())
    (folder / "model.safetensors").unlink()
    return lively_model("mixtral").save(folder, shards=10)


@pytest.fixture(scope="module")
def text(tmp_path_factory: pytest.TempPathFactory) -> list[object]:
    save_ids(path := tmp_path_factory.mktemp("text") / "ids.jsonl", 8, 32)
    return ["--text", path, "--windows", 6, "--window", 32]


@pytest.mark.parametrize(
    "options", ["mlx --shard-size 300KB", "modelopt --scheme nvfp4", "awq --rounding search", "dense --scheme f32"]
)
def test_the_mill_and_the_check(model: Path, tmp_path: Path, options: str) -> None:
    command = ["quantize", model, "--format", *options.split()]
    bitmill(*command, "-o", tmp_path / "one", "--threads", 1)
    bitmill(*command, "-o", tmp_path / "many", *THREADS, "--report", tmp_path / "page.html", env=os.environ | EAGER)
    assert contents_but_card(tmp_path / "many") == contents_but_card(tmp_path / "one")
    assert bitmill_json("check", tmp_path / "many", "--source", model, *THREADS)["errors"] == 0


def test_converting_and_mending(model: Path, tmp_path: Path) -> None:
    bitmill("quantize", model, "-o", tmp_path / "gptq", "--format", "gptq", *THREADS)
    bitmill("convert", tmp_path / "gptq", "-o", tmp_path / "mlx", "--format", "mlx", *THREADS)
    assert bitmill_json("check", tmp_path / "mlx", "--fix", "-o", tmp_path / "mended", *THREADS)["errors"] == 0


def test_reading_from_a_hub(model: Path, text: list[object], tmp_path: Path) -> None:
    with serving(tmp_path / "home") as hub:
        hub.publish(model)
        for name, source in (("local", model), ("streamed", NAME)):
            bitmill("quantize", source, "-o", tmp_path / name, "--format", "modelopt", *THREADS, env=hub.environment())
        bitmill("check", NAME, *THREADS, env=hub.environment())
        bitmill("eval", NAME, *text, *THREADS, env=hub.environment())  # which downloads it
    assert contents_but_card(tmp_path / "streamed") == contents_but_card(tmp_path / "local")


@pytest.mark.parametrize("options", ["gptq", "modelopt --scheme nvfp4-a4 --rounding weighted", "mlx --target-bpw 5"])
def test_the_engine_and_its_roundings(model: Path, text: list[object], tmp_path: Path, options: str) -> None:
    bitmill("quantize", model, "-o", tmp_path / "out", "--format", *options.split(), *text, *THREADS)
    bitmill("eval", tmp_path / "out", "--source", model, *text, *THREADS)
    assert len(bitmill_json("run", tmp_path / "out", "--prompt", "abc", "--tokens", 3, *THREADS)["ids"]) == 3


def test_waves_of_experts_that_overlap(text: list[object], tmp_path: Path) -> None:
    model = lively_model("granitemoe")
    model.config["num_experts_per_tok"] = 3  # which makes several waves
    bitmill("quantize", model.save(tmp_path / "source"), "-o", tmp_path / "out", "--format", "gptq", *text, *THREADS)
