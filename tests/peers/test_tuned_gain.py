"""Tuned rounding does less damage than plain rounding, and than a search, in every family that has a forward pass."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from peers.tiny_configs import RUN, VOCABULARY, variants_long
from peers.tiny_models import tiny_model
from support.command import bitmill_json, quantize
from support.editing import edit_tensors
from support.tensors import Tensor

WINDOW = 48


def with_real_weights(name: str, scratch: Path) -> Path:
    """The tiny model in BF16, with heavy-tailed matrices. Its own hold whole numbers, which a search rounds exactly."""
    source, random = tiny_model(name)[0], np.random.default_rng(0)
    if RUN[name].packed:
        folder = quantize(source, scratch / "source", "--format", "dense")
    else:
        folder = shutil.copytree(source, scratch / "source")
    with edit_tensors(folder) as tensors:
        for key, tensor in tensors.items():
            if len(tensor.shape) > 1 and min(tensor.shape) >= 32 and tensor.dtype == "BF16":
                draws = random.standard_t(6, tensor.shape)
                tensors[key] = Tensor.of(draws * (tensor.values.std() / draws.std()), "BF16")
    return folder


def text(path: Path, windows: int, seed: int) -> list[object]:
    ids = np.random.default_rng(seed).integers(3, VOCABULARY, windows * WINDOW)
    path.write_text(json.dumps({"input_ids": ids.tolist()}))
    return ["--text", path, "--windows", windows, "--window", WINDOW]


@pytest.mark.parametrize("name", variants_long(name for name in RUN if "-" not in name))
def test_it_beats_the_roundings_without_data(name: str, tmp_path: Path) -> None:
    source = with_real_weights(name, tmp_path)
    # No runtime loads some of these families so, but our own pass does.
    how = ["--format", "compressed-tensors", "--scheme", "int4-g32", "--allow-unsound", "--rounding"]
    outputs = [
        quantize(source, tmp_path / "nearest", *how, "nearest"),
        quantize(source, tmp_path / "search", *how, "search"),
        quantize(source, tmp_path / "tuned", *how, "tuned", *text(tmp_path / "seen.jsonl", 24, seed=0)),
    ]
    scores = bitmill_json("eval", *outputs, "--source", source, *text(tmp_path / "unseen.jsonl", 16, seed=1))
    nearest, search, tuned = (model["kl"] for model in scores["models"])
    assert 0 < tuned < 0.9 * min(nearest, search)
