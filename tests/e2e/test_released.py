"""What a release wrote still opens, and its roundings still give the same bytes. See tests/released/README.md."""

import shutil
import tarfile
from pathlib import Path
from typing import Any

import pytest

from released.models import digest_of, save_inputs
from support.command import bitmill, bitmill_json
from support.folders import read_json
from support.places import ROOT
from support.report import page_data

FIXTURES = ROOT / "tests/released/version1"
EXPECTED = read_json(FIXTURES / "expected.json")


@pytest.fixture(scope="module")
def stored(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = shutil.copytree(FIXTURES, tmp_path_factory.mktemp("released"), dirs_exist_ok=True)
    with tarfile.open(FIXTURES / "binary.tar.xz") as archive:
        archive.extractall(folder, filter=lambda member, _folder: member)
    save_inputs(folder)
    return folder


@pytest.mark.parametrize("job", EXPECTED["stored"])
def test_plans_measurements_and_families_give_the_same_model(stored: Path, tmp_path: Path, job: str) -> None:
    bitmill("quantize", *job.split(), "-o", tmp_path, cwd=stored)
    assert digest_of(tmp_path) == EXPECTED["stored"][job]


@pytest.mark.parametrize("job", EXPECTED["roundings"])
def test_roundings_give_the_same_bytes(stored: Path, tmp_path: Path, job: str) -> None:
    """Whether a runtime loads each is another matter, and tested elsewhere."""
    bitmill("quantize", *job.split(), "-o", tmp_path, "--allow-unsound", cwd=stored)
    assert digest_of(tmp_path) == EXPECTED["roundings"][job]


@pytest.mark.parametrize("name", EXPECTED["unfinished"])
def test_an_unfinished_folder_is_taken_up(stored: Path, name: str) -> None:
    expected = EXPECTED["unfinished"][name]
    result = bitmill_json(*expected["job"].split(), "-o", name, cwd=stored)
    assert result["complete"]
    assert result["resumed"] == (name != "parts")
    assert digest_of(stored / name, expected["prefix"]) == expected["digest"]


def test_a_checkpoint_is_read_and_replaced(stored: Path) -> None:
    assert not bitmill_json("check", "checkpoint", "--source", "narrow", cwd=stored)["errors"]
    bitmill("quantize", "narrow", "--format", "mlx", "-o", "checkpoint", "--force", cwd=stored)


def assert_holds(found: Any, old: Any, place: str = "") -> None:
    """Keys may have been added."""
    if isinstance(old, dict):
        for key, member in old.items():
            assert_holds(found[key], member, f"{place}.{key}")
    elif isinstance(old, list):
        for pair in zip(found, old, strict=True):
            assert_holds(*pair, f"{place}[]")
    elif place != ".version":
        assert found == (pytest.approx(old, rel=1e-3) if isinstance(old, float) else old), place


def test_the_reports_data_keeps_its_keys_and_meanings(stored: Path) -> None:
    bitmill(*EXPECTED["reported"].split(), cwd=stored)
    assert_holds(page_data(stored / "report.html"), read_json(FIXTURES / "report.json"))
