"""Several runs that share one folder give the bytes of one run."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest

from support.command import BITMILL, bitmill, bitmill_json, execute, quantize, refusal, tool
from support.folders import contents, contents_but_card, looks_whole
from support.forward import lively_model, save_ids
from support.hub import NAME, serving
from support.models import make_model, save_hollow
from support.stepping import finish, has_weights, held_when
from support.tensors import read_file, read_header

MLX = ("--format", "mlx")
NO_LAUNCHER = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM_", "OMPI_", "PMI_"))}


@pytest.fixture
def source(tmp_path: Path) -> Path:
    return make_model("mixtral").save(tmp_path / "source")


@pytest.fixture
def expected(source: Path, tmp_path: Path) -> dict[str, str]:
    return contents(quantize(source, tmp_path / "expected", *MLX))


def start(*words: object) -> "subprocess.Popen[str]":
    return subprocess.Popen(list(map(str, words)), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def run_together(parts: int, *arguments: object) -> None:
    runs = [start(BITMILL, *arguments, "--part", f"{part + 1}/{parts}", "--json") for part in range(parts)]
    answers = [run.communicate() for run in runs]
    assert [run.returncode for run in runs] == [0] * parts, answers
    assert sum(json.loads(output)["complete"] for output, _ in answers) == 1


@pytest.mark.parametrize(
    ("family", "options", "parts"),
    [
        ("granitemoe", "--format mlx --shard-size 500kB", 3),
        ("llama4", "--format awq", 3),
        ("mixtral", "--format modelopt", 3),
        ("qwen3_moe", "--format aligned --rounding search", 3),
        ("gpt2", "--format autoround --bits 3", 7),
        ("llama", "--format compressed-tensors --scheme fp8-block", 40),
    ],
)
def test_parts_at_once(tmp_path: Path, family: str, options: str, parts: int) -> None:
    source = make_model(family).save(tmp_path / "source")
    run_together(parts, "quantize", source, "-o", tmp_path / "out", *options.split())
    assert contents(tmp_path / "out") == contents(quantize(source, tmp_path / "whole", *options.split()))


def test_parts_replace_an_older_model_once(source: Path, expected: dict[str, str], tmp_path: Path) -> None:
    output = quantize(source, tmp_path / "out", "--format", "gptq")
    run_together(3, "quantize", source, "-o", output, *MLX, "--force")
    assert contents(output) == expected


def test_a_failed_part_is_rerun_alone(source: Path, expected: dict[str, str], tmp_path: Path) -> None:
    line = ("quantize", source, "-o", tmp_path / "out", *MLX, "--part")
    assert "Part 3 of 3 is done" in bitmill(*line, "3/3").stdout
    execute(tool("mishap_tool"), "cut", 8, source, tmp_path / "out", "format=mlx", "part=2/3", status=-signal.SIGKILL)
    for part in ("1/3", "3/3"):
        assert not bitmill_json(*line, part)["complete"]
        assert not looks_whole(tmp_path / "out")
    assert bitmill_json(*line, "2/3")["complete"]
    assert contents(tmp_path / "out") == expected


def test_parts_fetch_equal_shares_of_one_file(source: Path, tmp_path: Path) -> None:
    share = (source / "model.safetensors").stat().st_size / 3
    with serving(tmp_path / "home") as hub:
        hub.publish(source)
        for part in ("2/3", "1/3", "3/3"):
            hub.sent = 0
            bitmill("quantize", NAME, "-o", tmp_path / "out", *MLX, "--part", part, env=hub.environment())
            assert 0.9 * share < hub.sent < 1.1 * share
    assert contents_but_card(tmp_path / "out") == contents_but_card(quantize(source, tmp_path / "local", *MLX))


def test_each_part_may_have_its_own_copy_but_not_a_changed_one(
    source: Path, expected: dict[str, str], tmp_path: Path
) -> None:
    line = ("-o", tmp_path / "out", *MLX, "--part")
    bitmill("quantize", source, *line, "1/2")
    copy = shutil.copytree(source, tmp_path / "elsewhere/source", copy_function=shutil.copy)
    os.utime(source / "model.safetensors", (0, 0))
    assert "have changed" in refusal("quantize", source, *line, "2/2")
    bitmill("quantize", copy, *line, "2/2")
    assert contents(tmp_path / "out") == expected


def edit_unseen(model: Path) -> None:
    """Flips one weight's sign in each matrix, and leaves the file's size and time of modification."""
    path = model / "model.safetensors"
    status, data = path.stat(), bytearray(path.read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    for entry in json.loads(data[8:start]).values():
        if len(entry.get("shape", ())) == 2:
            data[start + entry["data_offsets"][0] + 1501] ^= 0x80
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("job", ["quantize --format mlx", "quantize --format modelopt", "convert --format dense"])
def test_parts_never_mix_two_sources(source: Path, tmp_path: Path, job: str, in_place: bool) -> None:
    line = (*job.split(), "-o", tmp_path / "out")
    bitmill(*line, source, "--part", "1/2")
    edited = source if in_place else shutil.copytree(source, tmp_path / "elsewhere/source")
    edit_unseen(edited)
    assert "on the same source: --part 1/2" in refusal(*line, edited, "--part", "2/2")
    assert not looks_whole(tmp_path / "out")
    assert bitmill_json(*line, edited, "--part", "1/2")["complete"]
    bitmill(*job.split(), edited, "-o", tmp_path / "whole")
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_a_resumed_run_never_mixes_two_sources(source: Path, tmp_path: Path) -> None:
    output, often = tmp_path / "out", os.environ | {"BITMILL_RECORD_SECONDS": "1e-9"}
    mishap = (tool("mishap_tool"), "kill")
    calls = int(execute(*mishap, 10**9, source, tmp_path / "counted", "format=mlx", "threads=1", env=often).stdout)
    execute(*mishap, calls // 2, source, output, "format=mlx", "threads=1", env=often, status=-signal.SIGKILL)
    edit_unseen(source)
    assert "its work is done again" in bitmill("quantize", source, "-o", output, *MLX).stderr
    assert contents(output) == contents(quantize(source, tmp_path / "whole", *MLX))


def test_parts_of_a_calibration_never_mix_two_sources(source: Path, tmp_path: Path) -> None:
    save_ids(tmp_path / "text.jsonl", 2, 16)
    line = ("calibrate", "--text", tmp_path / "text.jsonl", "--windows", 2, "--window", 16, "-o", tmp_path / "s")
    bitmill(*line, source, "--part", "1/2")
    copy = shutil.copytree(source, tmp_path / "elsewhere/source")
    edit_unseen(source)
    assert "another model" in refusal(*line, source, "--part", "2/2")
    assert bitmill_json(*line, copy, "--part", "2/2")["complete"]


def array_task(task: int, count: int, first: int, last: int, step: int) -> dict[str, str]:
    values = {"ID": task, "COUNT": count, "MIN": first, "MAX": last, "STEP": step}
    return {f"SLURM_ARRAY_TASK_{name}": str(value) for name, value in values.items()}


@pytest.mark.parametrize(
    ("variables", "share"),
    [
        (array_task(4, 3, 0, 4, 2), (3, 3)),
        (array_task(6, 3, 3, 9, 3) | {"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}, (2, 3)),
        (array_task(2, 3, 1, 3, 1) | {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"}, (4, 6)),
        (array_task(1, 2, 0, 1, 1) | {"PMI_RANK": "0", "PMI_SIZE": "3"}, (4, 6)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "1"}, (1, 1)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, "srun"),
        (array_task(1, 3, 1, 7, 1), "evenly spaced"),
    ],
)
def test_slurms_shares(source: Path, tmp_path: Path, variables: dict[str, str], share: tuple[int, int] | str) -> None:
    line = ("quantize", source, "-o", tmp_path / "out", *MLX, "--part", "auto")
    if isinstance(share, str):
        assert share in refusal(*line, status=2, env=NO_LAUNCHER | variables)
    else:
        result = bitmill_json(*line, env=NO_LAUNCHER | variables)
        assert (result["part"], result["parts"]) == share


@pytest.mark.parametrize(
    "variables",
    [
        "SLURM_PROCID={0} SLURM_NTASKS=8 SLURM_STEP_NUM_TASKS=2",
        "SLURM_PROCID=0 SLURM_NTASKS=1 SLURM_ARRAY_TASK_ID={1} SLURM_ARRAY_TASK_MIN=1 SLURM_ARRAY_TASK_COUNT=2",
        "SLURM_PROCID=0 SLURM_NTASKS=8 OMPI_COMM_WORLD_RANK={0} OMPI_COMM_WORLD_SIZE=2",
        "PMI_RANK={0} PMI_SIZE=2",
    ],
)
def test_launchers_variables(source: Path, expected: dict[str, str], tmp_path: Path, variables: str) -> None:
    for rank in (1, 0):
        given = dict(word.split("=") for word in variables.format(rank, rank + 1).split())
        result = bitmill_json(
            "quantize", source, "-o", tmp_path / "out", *MLX, "--part", "auto", env=NO_LAUNCHER | given
        )
        assert (result["part"], result["parts"]) == (rank + 1, 2)
    assert contents(tmp_path / "out") == expected


@pytest.mark.parametrize("part", ["0/2", "3/2", "1", "1/0", "a/b", "auto"])
def test_a_wrong_part_is_wrong_usage(source: Path, tmp_path: Path, part: str) -> None:
    line = ("quantize", source, "-o", tmp_path / "out", *MLX, "--part", part)
    assert "--part" in refusal(*line, status=2, env=NO_LAUNCHER)
    assert not (tmp_path / "out").exists()


@pytest.mark.skipif(not shutil.which("ompi_info"), reason="needs Open MPI")
def test_mpirun(source: Path, expected: dict[str, str], tmp_path: Path) -> None:
    launcher = "mpirun -n 2 --oversubscribe --allow-run-as-root --mca oob_tcp_if_include lo --mca plm isolated"
    execute(*launcher.split(), BITMILL, "quantize", source, "-o", tmp_path / "out", *MLX, "--part", "auto")
    assert contents(tmp_path / "out") == expected


@pytest.fixture
def large(tmp_path: Path) -> Path:
    return save_hollow(tmp_path / "large", {f"model.layers.{n}.mlp.up_proj.weight": (2**9, 2**10) for n in range(2)})


LARGE = (*MLX, "--threads=1", "--allow-unsound")  # `large` is no whole model


def test_two_runs_cannot_share_a_part(large: Path, source: Path, tmp_path: Path) -> None:
    output = tmp_path / "out"
    with held_when(lambda: has_weights(output), "quantize", large, "-o", output, *LARGE) as run:
        assert "another bitmill" in refusal("quantize", large, "-o", output, *LARGE)
        assert "another bitmill" in refusal("quantize", source, "-o", output, *MLX, "--force", "--part", "2/2")
        assert finish(run) == 0
    assert contents(output) == contents(quantize(large, tmp_path / "alone", *MLX, "--allow-unsound"))


@pytest.mark.parametrize("disturbance", ["no locks", "file replaced", "source touched"])
def test_a_disturbed_run_never_completes(large: Path, source: Path, tmp_path: Path, disturbance: str) -> None:
    output = tmp_path / "out"
    with held_when(lambda: has_weights(output), "quantize", large, "-o", output, *LARGE) as run:
        if disturbance == "no locks":
            execute(tool("mishap_tool"), "lockless", 0, source, output, "format=mlx", "force", "part=1/2")
        elif disturbance == "file replaced":
            (partial,) = output.glob("*.partial")
            os.replace(shutil.copy(partial, tmp_path / "copy"), partial)
        else:
            os.utime(large / "model.safetensors", (0, 0))
        assert finish(run) == 1
    assert not looks_whole(output)


def test_calibration_in_parts_equals_one_run(tmp_path: Path) -> None:
    save_ids(tmp_path / "text.jsonl", 7, 40)
    model = lively_model("mixtral").save(tmp_path / "model")
    line = ("calibrate", model, "--text", tmp_path / "text.jsonl", "--windows", 7, "--window", 40, "-o")
    whole, shared = tmp_path / "whole.safetensors", tmp_path / "new/shared.safetensors"
    experts = bitmill_json(*line, whole)["experts"]
    run_together(3, *line, shared)
    assert list(shared.parent.iterdir()) == [shared]
    assert read_header(shared) == read_header(whole)
    for name, tensor in read_file(whole).items():
        np.testing.assert_allclose(read_file(shared)[name].values, tensor.values, rtol=1e-4, err_msg=name)

    later = tmp_path / "later.safetensors"
    assert "Part 2 of 2 is done" in bitmill(*line, later, "--part", "2/2").stdout
    assert not later.exists()
    assert "--force" in refusal(*line[:-2], 20, "-o", later, "--part", "1/2")
    assert bitmill_json(*line, later, "--part", "1/2")["experts"] == experts
    assert "cannot share 7 windows" in refusal(*line, tmp_path / "other", "--part", "1/8", status=2)
