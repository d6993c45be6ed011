"""A killed tuned job goes on from the activations in its folder, and without them runs its finished layers again."""

import shutil
from collections.abc import Callable
from pathlib import Path

import pytest

from support.command import bitmill_json
from support.folders import contents
from support.forward import lively_model
from support.tuning import count_calls, recorded_layers, recorded_work, stop_at, text_options

pytestmark = pytest.mark.unsanitized

GRADIENTS, INPUTS, STREAMS = (f"bitmill.{name}.partial" for name in ("gradients", "inputs", "streams"))
JOBS = {
    "static scales": ("llama", "--format modelopt --scheme nvfp4-a4 --kv-cache fp8 --effort fast"),
    "smoothing": ("llama", "--format compressed-tensors --scheme W8A8"),
    "a teacher": ("mixtral", "--format mlx --keep-experts 3"),
}


def little_job(folder: Path, family: str, how: str) -> tuple[Path, list[object]]:
    text = text_options(folder, 2, 32, spare=0)
    return lively_model(family).save(folder / "source"), [*how.split(), *text, "--threads", 1]


def layers_run_again(source: Path, output: Path, settings: list[object]) -> list[str]:
    """Finishes the folder."""
    return [note for note in bitmill_json("quantize", source, "-o", output, *settings)["notes"] if " again" in note]


def stop_once(reached: Callable[[], bool], source: Path, output: Path, settings: list[object], calls: int) -> None:
    """Kills the job just after the first of its writes that gets it so far."""
    low = 1
    while low <= calls:
        middle = (low + calls) // 2
        stop_at("kill", middle, source, output, *settings)
        low, calls = (low, middle - 1) if reached() else (middle + 1, calls)
    stop_at("kill", low, source, output, *settings)


@pytest.mark.parametrize("job", JOBS)
def test_no_finished_layer_is_run_again(tmp_path: Path, job: str) -> None:
    (source, settings), output = little_job(tmp_path, *JOBS[job]), tmp_path / "out"
    calls = count_calls(source, tmp_path / "whole", *settings)
    stop_at("kill", calls - 45, source, output, *settings)
    assert recorded_layers(output) >= (2 if "fast" in settings else 4)
    assert (output / STREAMS).exists() and not (output / INPUTS).exists()
    assert not layers_run_again(source, output, settings)
    assert contents(output) == contents(tmp_path / "whole")


@pytest.mark.parametrize("step", [5, pytest.param(1, marks=pytest.mark.long)], ids=["some", "all"])
@pytest.mark.parametrize(("job", "mishap"), [("static scales", "cut"), ("smoothing", "kill")])
def test_a_kill_or_a_power_cut_at_any_write(tmp_path: Path, job: str, mishap: str, step: int) -> None:
    (source, settings), output = little_job(tmp_path, *JOBS[job]), tmp_path / "out"
    calls = count_calls(source, tmp_path / "whole", *settings)
    for call in range(calls - 12, 0, -1 if step == 1 else -calls // step):  # the last come after the journal is gone
        stop_at(mishap, call, source, output, *settings)
        cleared = (output / "config.json").exists() and not (output / STREAMS).exists()
        again = layers_run_again(source, output, settings)
        assert contents(output) == contents(tmp_path / "whole"), call
        assert mishap == "cut" or cleared or all(note.startswith("1 finished layer is") for note in again)


def flip(path: Path, *shares: float) -> None:
    data = bytearray(path.read_bytes())
    for share in shares:
        data[int(len(data) * share)] ^= 1
    path.write_bytes(data)


def test_damaged_streams_are_not_believed(tmp_path: Path) -> None:
    (source, settings), stopped = little_job(tmp_path, *JOBS["static scales"]), tmp_path / "stopped"
    stop_at("kill", count_calls(source, tmp_path / "whole", *settings) - 45, source, stopped, *settings)
    last = (stopped / STREAMS).read_bytes().rindex(b"model.layers.1.") / (stopped / STREAMS).stat().st_size
    damages: list[tuple[Callable[[Path], object], str]] = [
        (lambda path: flip(path, 0.6), "1 finished layer is"),
        (lambda path: flip(path, last), "1 finished layer is"),  # in the statistics
        (lambda path: flip(path, 0.1, 0.6), "2 finished layers are"),
        (lambda path: path.write_bytes(b"short"), "2 finished layers are"),
        (Path.unlink, "2 finished layers are"),
    ]
    for number, (damage, expected) in enumerate(damages):
        output = shutil.copytree(stopped, tmp_path / f"damaged{number}")
        damage(output / STREAMS)
        assert [note[: len(expected)] for note in layers_run_again(source, output, settings)] == [expected]
        assert contents(output) == contents(tmp_path / "whole")


def test_the_backward_pass_goes_on_from_its_inputs(tmp_path: Path) -> None:
    (source, settings), output = little_job(tmp_path, "llama", "--format gptq"), tmp_path / "out"
    calls = count_calls(source, tmp_path / "whole", *settings)
    stop_once(lambda: recorded_work(output / GRADIENTS)[0] > 0, source, output, settings, calls // 2)
    damaged, lost = (shutil.copytree(output, tmp_path / name) for name in ("damaged", "lost"))
    flip(damaged / INPUTS, 0.4)
    (lost / INPUTS).unlink()
    for folder in (output, damaged, lost):
        assert len(layers_run_again(source, folder, settings)) == (folder != output)
        assert contents(folder) == contents(tmp_path / "whole")
