"""What a person sees of a job: progress, notes and the closing summary."""

import os
import pty
import re
import shlex
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from support.command import BITMILL, bitmill, bitmill_json, refusal
from support.models import make_model, save_hollow


@pytest.mark.parametrize(("format_name", "loader"), [("mlx", "mlx_lm"), ("autoround", "vllm"), ("awq", "vllm")])
def test_the_summary_gives_size_bits_and_how_to_load(tmp_path: Path, format_name: str, loader: str) -> None:
    source, output = make_model().save(tmp_path / "source"), tmp_path / "it's here"
    plan = bitmill_json("plan", source, "--format", format_name)
    run = bitmill("quantize", source, "-o", output, "--format", format_name)
    assert f"{plan['file_bytes']:,} bytes" in run.stdout
    assert f"{plan['bits_per_weight']:.3f} bits per weight" in run.stdout
    (command,) = (line for line in run.stdout.splitlines() if loader in line)
    assert str(output) in shlex.split(command[command.index(loader) :])
    assert "nearest" in run.stderr


def test_a_log_gets_few_plain_lines_and_quiet_gets_none(tmp_path: Path) -> None:
    source = make_model("qwen3_moe").save(tmp_path / "source")
    log = bitmill("quantize", source, "-o", tmp_path / "a", "--format", "mlx").stderr
    assert len(log.splitlines()) < 6
    assert "\x1b" not in log
    assert bitmill("quantize", source, "-o", tmp_path / "b", "--format", "mlx", "--quiet").stderr == ""


@pytest.mark.unsanitized
def test_a_terminal_gets_rate_and_time_left(tmp_path: Path) -> None:
    source = save_hollow(tmp_path / "source", {"model.layers.0.mlp.up_proj.weight": (2**15, 2**13)})
    command = [BITMILL, "quantize", source, "-o", tmp_path / "out", "--format=mlx", "--cpu=scalar", "--threads=1"]
    command.append("--allow-unsound")
    screen, terminal = pty.openpty()
    shown = b""
    with subprocess.Popen(list(map(str, command)), stderr=terminal, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(terminal)
        with suppress(OSError):  # how Linux says that the other side has closed
            while chunk := os.read(screen, 4096):
                shown += chunk
    os.close(screen)
    assert process.returncode == 0
    assert re.search(rb"\r[^\r\n]*\d+%[^\r\n]*B/s[^\r\n]* left", shown)


def test_with_no_format_the_choices_are_listed(tmp_path: Path) -> None:
    message = refusal("quantize", make_model().save(tmp_path / "source"), "-o", tmp_path / "out", status=2)
    assert all(name in message for name in ("mlx", "autoround", "compressed-tensors", "modelopt"))


@pytest.mark.parametrize(("runtime", "format_name"), [("mlx", "mlx"), ("vllm", "compressed-tensors")])
def test_a_runtime_implies_a_format(tmp_path: Path, runtime: str, format_name: str) -> None:
    assert bitmill_json("plan", make_model().save(tmp_path / "source"), "--runtime", runtime)["format"] == format_name


@pytest.mark.parametrize(
    ("mistake", "suggestion"),
    [
        ("--fromat mlx", "--format"),
        ("--format autorund", "autoround"),
        ("--format mlx --group_size 64", "--group-size"),
        ("--format mlx --set atention=affine8-g64", "attention"),
    ],
)
def test_a_slip_gets_a_suggestion(tmp_path: Path, mistake: str, suggestion: str) -> None:
    assert suggestion in bitmill("plan", make_model().save(tmp_path / "source"), *mistake.split(), status=None).stderr
