"""A short run of each target on its seeds, and on changes to them that are the same every time."""

from pathlib import Path

import pytest

from fuzz.running import fuzz
from fuzz.seeds import TARGETS, prepare
from support.command import BITMILL

FUZZER = BITMILL.parent / "tests/fuzz/fuzzer"

# The runs, and the fewest edges that they must reach: seeds that went stale would be refused at the door.
EXPECTED = {
    "safetensors": (2000, 600),
    "manifest": (400, 4500),
    "recipe": (800, 2900),
    "config": (300, 4300),
    "tokenizer": (2000, 750),
    "template": (2000, 900),
    "statistics": (400, 2700),
    "journal": (200, 2500),
    "gguf": (800, 2000),
}


@pytest.fixture(scope="module")
def prepared(tmp_path_factory: pytest.TempPathFactory) -> Path:
    if not FUZZER.exists():
        pytest.skip("this build has no fuzzer: it needs clang with libFuzzer, which Apple's lacks")
    prepare(folder := tmp_path_factory.mktemp("fuzz"))
    return folder


@pytest.mark.parametrize("target", TARGETS)
def test_a_target(prepared: Path, tmp_path: Path, target: str) -> None:
    runs, edges = EXPECTED[target]
    seeds = prepared / "seeds" / target
    outcome = fuzz(FUZZER, prepared, target, f"--script={seeds}/*", "-seed=1", f"-runs={runs}", tmp_path, seeds)
    assert outcome.passed, outcome.finding
    assert outcome.runs >= runs and outcome.edges >= edges
