"""Running tuned rounding on a made-up model, scoring it, and killing it."""

import os
import re
import shutil
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from support.command import execute, tool
from support.decoding import decode_folder
from support.forward import Forward, save_ids
from support.models import Model
from support.stepping import held_when

WINDOW = 64


def text_options(folder: Path, windows: int = 24, window: int = WINDOW, spare: int = 4) -> list[object]:
    save_ids(folder / "text.jsonl", windows + spare, window)
    return ["--text", folder / "text.jsonl", "--windows", windows, "--window", window]


def damage(model: Model, output: Path) -> float:
    """KL on other text, by numpy alone."""
    ids = save_ids(output.parent / "other.jsonl", 4, WINDOW, seed=1)
    p, q = Forward.of(model).run(ids), Forward(model.config, decode_folder(output)).run(ids)
    return float((np.exp(p) * (p - q)).sum(-1).mean())


def recorded_layers(output: Path) -> int:
    journal = output / "bitmill.unfinished"
    found = journal.exists() and re.search(rb"(?:[0-9a-f]{16} ){3}0 (\d+) ", journal.read_bytes())
    return int(found[1]) if found else 0


def recorded_work(path: Path) -> list[int]:
    """The record of a file of gradients or of training, as 32-bit integers."""
    try:
        with path.open("rb") as file:
            file.seek(-224, os.SEEK_END)
            return np.frombuffer(file.read(), np.int32).tolist()
    except OSError:
        return [0] * 56


def _suffer(mishap: str, call: int, source: Path, output: Path, settings: tuple[object, ...], **options: Any) -> str:
    """The clock adds no records of progress, so every run of a job makes the same calls, however slow it is."""
    pairs = zip(settings[::2], settings[1::2], strict=True)
    spelt = [f"{str(name).removeprefix('--')}={value}" for name, value in pairs]
    timeless = os.environ | {"BITMILL_RECORD_SECONDS": "1e6"}
    return execute(tool("mishap_tool"), mishap, call, source, output, *spelt, env=timeless, **options).stdout


def count_calls(source: Path, output: Path, *settings: object, piped: str = "") -> int:
    """Runs the job to its end, and counts the calls by which it changes the disk."""
    return int(_suffer("kill", 10**9, source, output, settings, input=piped))


def stop_at(mishap: str, call: int, source: Path, output: Path, *settings: object, piped: str = "") -> None:
    """Begins the job anew, and has it killed or its power cut at one of those calls."""
    shutil.rmtree(output, ignore_errors=True)
    _suffer(mishap, call, source, output, settings, input=piped, status=-signal.SIGKILL)


def kill_after_layers(layers: int, source: Path, output: Path, *settings: object) -> None:
    kill_when(lambda: recorded_layers(output) >= layers, source, output, *settings)


def kill_when(reached: Callable[[], bool], source: Path, output: Path, *settings: object) -> None:
    with held_when(reached, "quantize", source, "-o", output, "-q", *settings):
        pass
