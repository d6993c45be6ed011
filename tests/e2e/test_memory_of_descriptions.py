"""--memory holds through headers, configs, tokenizers and plans: a job fits, or is refused before it passes the cap."""

import re
import shutil
from pathlib import Path

import pytest

from support.command import BITMILL, bitmill, run_measured
from support.experts import save_many_experts
from support.oversized import with_config, with_last_token_id, with_longest_word

pytestmark = pytest.mark.unsanitized

JOBS = {
    "inspect": "inspect many",
    "check": "check many --headers",
    "plan": "plan many --format compressed-tensors --json",
    "fit": "plan many --format mlx --target-bpw 6",
    "quantize": "quantize many --format autoround --group-size 32 -o out",
    "convert": "convert many --format dense -o out",
    "many values": "plan values --format mlx",
    "many keys": "plan keys --format mlx",
    "long string": "inspect long",
    "long word": "eval word --text word/text.txt --windows 1",
}


@pytest.fixture(scope="module")
def models(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("oversized")
    save_many_experts(folder / "many", 4, 1000)
    with_config(folder / "values", padding=[0] * 200_000)
    with_config(folder / "keys", padding=dict.fromkeys(map(str, range(60_000)), 0))
    with_config(folder / "long", padding="a" * 12_000_000)
    with_longest_word(folder / "word")
    with_last_token_id(folder / "token")
    return folder


def run_under(job: str, mebibytes: int) -> int | None:
    """Gives the cap that a refusal advises."""
    run, peak = run_measured(BITMILL, *job.split(), "--threads", 2, "--memory", f"{mebibytes}MiB", status=None)
    if "-o out" in job:
        shutil.rmtree("out", ignore_errors=True)
    assert peak <= mebibytes << 20, run.stderr
    if run.returncode == 0:
        return None
    advice = re.search(r"--memory ([\d.]+)([MG])iB", run.stderr)
    assert run.returncode == 1 and advice, run.stderr
    return int(float(advice[1]) * (1024 if advice[2] == "G" else 1))


@pytest.mark.parametrize("name", JOBS)
def test_every_cap_holds_and_the_advice_suffices(models: Path, monkeypatch: pytest.MonkeyPatch, name: str) -> None:
    monkeypatch.chdir(models)
    advice = run_under(JOBS[name], 32 if name == "long word" else 12)  # a text must be read before it can be sized
    assert advice and run_under(JOBS[name], advice) is None
    for cap in (16, 22, 30, 42, 58):
        if run_under(JOBS[name], cap) is None:
            break


@pytest.mark.parametrize("cap", [16, 32, 48, 64])
def test_a_vocabulary_with_the_last_token_id(models: Path, cap: int) -> None:
    text = models / "token/text.txt"
    run, peak = run_measured(BITMILL, "eval", text.parent, "--text", text, "--memory", f"{cap}MiB", status=None)
    assert run.returncode in (0, 1) and peak <= cap << 20, run.stderr


def test_a_cap_that_the_program_passes_by_starting_is_refused(tmp_path: Path) -> None:
    run = bitmill("inspect", save_many_experts(tmp_path / "small", 1, 2), "--memory", "1MiB", status=1)
    advice = re.findall(r"--memory (\d+)MiB", run.stderr)
    assert int(advice[0]) < 32 and run_under(f"inspect {tmp_path / 'small'}", int(advice[0])) is None
