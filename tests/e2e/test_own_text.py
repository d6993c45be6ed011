"""With no --text, a model writes its own. An unfinished folder shows which."""

import re
from pathlib import Path

import numpy as np
import pytest

from support.command import bitmill_json
from support.forward import Forward, lively_model
from support.tuning import kill_after_layers

WINDOWS, HELD, WINDOW = 24, 8, 32
TUNED = ["--format", "mlx", "--rounding", "tuned", "--window", WINDOW]


def written_ids(source: Path, output: Path, threads: int) -> np.ndarray:
    kill_after_layers(1, source, output, *TUNED, "--effort", "fast", "--windows", WINDOWS, "--threads", threads)
    return np.fromfile(output / "bitmill.text.partial", np.int32, (WINDOWS + HELD) * WINDOW).reshape(-1, WINDOW)


@pytest.mark.unsanitized
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_it_is_drawn_from_the_model_whatever_the_threads(tmp_path: Path, family: str) -> None:
    """Tokens that are drawn from a distribution are, on average, as surprising as its entropy."""
    model = lively_model(family)
    source = model.save(tmp_path / "source")
    ids = written_ids(source, tmp_path / "one", 1)
    assert (written_ids(source, tmp_path / "four", 4) == ids).all()
    logs = Forward.of(model).run(ids)[:, :-1]
    entropy = -(np.exp(logs) * logs).sum(-1)
    excess = -np.take_along_axis(logs, ids[:, 1:, None], -1)[..., 0] - entropy
    error, of_noise = excess.std() / np.sqrt(excess.size), (-logs.mean(-1) - entropy).mean()
    assert abs(excess.mean()) < 5 * error < of_noise / 4


@pytest.mark.parametrize("sizing", [[], ["--allocator", "measured", "--target-bpw", 5]], ids=["scheme", "measured"])
def test_the_whole_time_is_announced_before_it_is_written(tmp_path: Path, sizing: list[object]) -> None:
    source = lively_model().save(tmp_path / "source")
    notes = bitmill_json("quantize", source, "-o", tmp_path / "out", *TUNED, "--windows", 2, *sizing)["notes"]
    before = notes[: next(i for i, note in enumerate(notes) if "writes its own" in note)]
    assert re.search(r"about [\d.]+ s" + (" with the tuning" if sizing else r"\. It needs"), "\n".join(before))
