"""Tuned rounding on several ranks of MPI: the bytes of one process, whatever their number and whichever fails."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest

from support.command import BITMILL, bitmill, refusal
from support.editing import edit_tensors
from support.folders import contents
from support.forward import lively_model
from support.ranks import HAS_MPI, Rank, mpirun, signalled
from support.tuning import recorded_layers, text_options

needs_mpi = pytest.mark.skipif(not HAS_MPI, reason="needs a build with -DBITMILL_MPI=ON")

WINDOWS = 17  # of 64 tokens: ranks part at every eighth, so three have 8, 8 and 1, and a fourth has none


def job(folder: Path, family: str, how: str, windows: int = WINDOWS, window: int = 64) -> list[object]:
    model = lively_model(family.removeprefix("tied "), tied=family.startswith("tied "))
    if family == "granitemoe":
        model.config["num_experts_per_tok"] = 3  # which makes several waves
    text = text_options(folder, windows, window, spare=1)
    return ["quantize", model.save(folder / "source"), *how.split(), *text]


def alone(arguments: list[object], folder: Path) -> dict[str, str]:
    bitmill(*arguments, "-o", folder / "alone")
    return contents(folder / "alone")


def rank(arguments: list[object], output: Path, *more: object, threads: int = 1) -> Rank:
    return [BITMILL, *arguments, "-o", output, "--threads", threads, *more]


def long(*values: object) -> object:
    return pytest.param(*values, marks=pytest.mark.long)


@needs_mpi
@pytest.mark.parametrize(
    ("family", "how", "count"),
    [
        ("granitemoe", "--format mlx --target-bpw 4.5", 2),  # prices, an embedding and a head
        ("mixtral", "--format modelopt --scheme nvfp4-a4 --kv-cache fp8", 4),  # peaks of all tokens, and statistics
        ("llama", "--format compressed-tensors --scheme W8A8", 3),  # smoothing
        ("tied llama", "--format mlx --allow-unsound", 2),  # the last layer's shift
        ("gpt_oss", "--format mxfp4 --effort fast", 2),  # biases, and gate and up rows in turns
        ("qwen3_moe", "--format gptq --keep-experts 3", 2),
        long("mixtral", "--format compressed-tensors --scheme nvfp4", 3),
        long("mixtral", "--format dense --scheme q4_k:decoded --products f32", 2),
        long("granitemoe", "--format awq --effort high", 2),
        long("qwen3_moe", "--format mlx --target-bpw 4.5 --keep-experts 3", 3),
    ],
)
def test_ranks_write_the_bytes_of_one_process(tmp_path: Path, family: str, how: str, count: int) -> None:
    arguments, output = job(tmp_path, family, how), tmp_path / "out"
    followers = [rank(arguments, tmp_path / "unused", threads=2)] * (count - 1)
    result = json.loads(mpirun(rank(arguments, output, "--json"), *followers).stdout)
    assert (result["rank"], result["ranks"], result["complete"]) == (0, count, True)
    assert contents(output) == alone(arguments, tmp_path)
    assert not (tmp_path / "unused").exists()


@needs_mpi
def test_windows_of_any_length(tmp_path: Path) -> None:
    arguments = job(tmp_path, "mixtral", "--format mlx", windows=19, window=96)  # they meet products every 1,536 tokens
    mpirun(*[rank(arguments, tmp_path / "out")] * 2)
    assert contents(tmp_path / "out") == alone(arguments, tmp_path)


@needs_mpi
def test_a_job_that_is_stopped_goes_on_with_any_number_of_ranks(tmp_path: Path) -> None:
    arguments, output = job(tmp_path, "granitemoe", "--format mlx"), tmp_path / "out"
    plain, line = rank(arguments, output), [*arguments, "-o", output, "--threads", 1]
    assert mpirun(signalled(signal.SIGKILL, 1, output, *line), plain, status=None).returncode
    assert recorded_layers(output) == 1  # of two backward, two forward and the head
    assert mpirun(plain, plain, signalled(signal.SIGKILL, 2, output, *line), status=None).returncode
    assert recorded_layers(output) == 2
    stopped = mpirun(plain, signalled(signal.SIGTERM, 3, output, *line), status=1)
    assert "rank 1 on" in stopped.stderr
    assert "The same command goes on" in stopped.stderr
    assert recorded_layers(output) == 3
    shutil.copytree(output, tmp_path / "bare", ignore=shutil.ignore_patterns("*streams*"))
    expected = alone(arguments, tmp_path)
    assert "run again" in mpirun(*[rank(arguments, tmp_path / "bare")] * 2).stderr
    assert contents(tmp_path / "bare") == expected
    assert "going on" in bitmill(*line).stderr
    assert contents(output) == expected


@needs_mpi
@pytest.mark.parametrize(
    ("fault", "message"),
    [("altered", "is not the same here"), ("absent", "absent"), ("options", "the plan is not the same")],
)
def test_a_follower_with_another_job_fails_all_and_removes_nothing(tmp_path: Path, fault: str, message: str) -> None:
    arguments, output = job(tmp_path, "mixtral", "--format mlx --effort fast"), tmp_path / "out"
    with edit_tensors(Path(shutil.copytree(tmp_path / "source", tmp_path / "altered"))) as tensors:
        tensors["model.norm.weight"].raw[3] += 1
    other = [*arguments, "--bits", 3] if fault == "options" else ["quantize", tmp_path / fault, *arguments[2:]]
    errors = mpirun(rank(arguments, output), rank(other, output), status=1).stderr
    assert any("rank 1 on" in line and message in line for line in errors.splitlines())
    assert (output / "bitmill.unfinished").exists()


@needs_mpi
def test_the_leaders_refusal_ends_the_followers(tmp_path: Path) -> None:
    arguments, output = job(tmp_path, "mixtral", "--format mlx"), tmp_path / "out"
    (tmp_path / "text.jsonl").unlink()
    errors = mpirun(*[rank(arguments, output)] * 2, status=1).stderr
    assert "text.jsonl" in errors
    assert "rank 1 stops, since rank 0 has" in errors


@needs_mpi
def test_each_rank_may_have_an_accelerator(tmp_path: Path) -> None:
    sealed = os.environ | {"LD_LIBRARY_PATH": str(BITMILL.parent / "tests/device")}
    arguments = job(tmp_path, "mixtral", "--format gptq --device cuda")
    mpirun(*[rank(arguments, tmp_path / "out")] * 2, env=sealed)
    bitmill(*arguments, "-o", tmp_path / "alone", env=sealed)
    assert contents(tmp_path / "out") == contents(tmp_path / "alone")


def test_the_tasks_of_an_array_cannot_tune(tmp_path: Path) -> None:
    task = os.environ | {"SLURM_ARRAY_TASK_ID": "0", "SLURM_ARRAY_TASK_COUNT": "2"}
    line = [*job(tmp_path, "llama", "--format mlx"), "-o", tmp_path / "out", "--part", "auto"]
    assert "one mpirun or srun" in refusal(*line, status=2, env=task)


@pytest.mark.skipif(HAS_MPI, reason="needs a build without MPI")
def test_without_mpi_it_says_how_to_get_it(tmp_path: Path) -> None:
    launched = os.environ | {"PMI_RANK": "0", "PMI_SIZE": "2"}
    line = [*job(tmp_path, "llama", "--format mlx"), "-o", tmp_path / "out", "--part", "auto"]
    assert "-DBITMILL_MPI=ON" in refusal(*line, env=launched)
