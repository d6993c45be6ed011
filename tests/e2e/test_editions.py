"""A folder is finished from the text and the measurements that began it, although today's jobs derive others."""

import tarfile
from pathlib import Path

import pytest

from released.models import save_inputs
from support.command import bitmill_json, refusal
from support.folders import contents, read_json
from support.forward import lively_model
from support.places import ROOT
from support.tuning import count_calls, stop_at

FIXTURES = ROOT / "tests/released/version1"
JOBS = read_json(FIXTURES / "derived.json")


@pytest.fixture(scope="module")
def stored(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("derived")
    with tarfile.open(FIXTURES / "derived.tar.xz") as archive:
        archive.extractall(folder, filter=lambda member, _folder: member)
    save_inputs(folder)
    return folder


@pytest.mark.parametrize("name", JOBS)
def test_a_released_folder_is_taken_up(stored: Path, name: str) -> None:
    """A folder is taken up only by a job with the very same plan and tokens."""
    result = bitmill_json(*JOBS[name].split(), "-o", name, cwd=stored)
    assert result["complete"] and result["resumed"]


@pytest.mark.unsanitized
def test_a_model_does_not_write_its_text_twice(tmp_path: Path) -> None:
    source, whole, output = lively_model().save(tmp_path / "source"), tmp_path / "whole", tmp_path / "out"
    settings = ["--format", "mlx", "--rounding", "tuned", "--effort", "fast", "--window", 16, "--threads", 1]
    calls = count_calls(source, whole, *settings, "--windows", 2)
    for damaged in (False, True):
        stop_at("kill", calls // 2, source, output, *settings, "--windows", 2)
        assert "begun from another" in refusal("quantize", source, "-o", output, *settings, "--windows", 3)
        text = output / "bitmill.text.partial"
        text.write_bytes(bytes([text.read_bytes()[0] ^ damaged]) + text.read_bytes()[1:])
        notes = bitmill_json("quantize", source, "-o", output, *settings, "--windows", 2)["notes"]
        assert any("writes its own" in note for note in notes) == damaged
        assert contents(output) == contents(whole)
