"""The command's own work: help, wrong usage and the standard streams."""

import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from support.command import BITMILL, bitmill, execute, refusal
from support.models import make_model


@pytest.fixture(scope="module")
def model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return make_model("llama").save(tmp_path_factory.mktemp("model"))


def commands() -> list[str]:
    listing = bitmill("--help").stdout.split("Commands:\n")[1].split("\n\n")[0]
    return [line.split()[0] for line in listing.splitlines()]


def options_of(command: str) -> set[str]:
    return set(re.findall(r"^ +(?:-\w, )?(--[\w-]+)", bitmill(command, "--help").stdout, re.MULTILINE))


def test_help_is_found_in_every_usual_way() -> None:
    assert {"inspect", "plan", "quantize"} <= set(commands())
    assert bitmill("-h").stdout == bitmill("help").stdout == bitmill("--help").stdout == refusal(status=2)
    wanted = bitmill("quantize", "--help").stdout
    assert bitmill("help", "quantize").stdout == bitmill("quantize", "model", "--nonsense", "-h").stdout == wanted
    assert re.fullmatch(r"bitmill \d+\.\d+\.\d+\n", bitmill("--version").stdout)


def test_help_lists_only_what_a_command_reads() -> None:
    assert {"--output", "--format", "--set", "--memory", "--json"} <= options_of("quantize")
    assert not {"--output", "--format"} & options_of("inspect")


def test_every_example_is_a_sound_command_line(tmp_path: Path) -> None:
    """With no model there, each must get as far as looking for a file."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    for command in commands():
        text = bitmill(command, "--help").stdout
        assert all(len(line) <= 80 or line.startswith(("  bitmill", "Usage")) for line in text.splitlines())
        examples = re.findall(r"^  bitmill (.*)", text, re.MULTILINE)
        assert examples
        for example in examples:
            assert "no such" in refusal(*shlex.split(example), cwd=tmp_path, env=environment).lower()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("quantise m", "Did you mean 'quantize'?"),
        ("help plna", "Did you mean 'plan'?"),
        ("--json", "no command"),
        ("plan m --group_size 64", "Did you mean '--group-size'?"),
        ("plan m --fromat=mlx", "Did you mean '--format'?"),
        ("plan m --form mlx", "Did you mean '--format'?"),
        ("plan m -format mlx", "Did you mean '--format'?"),
        ("plan m -output x", "Did you mean '--output'?"),
        ("plan m --output-dir x", "Did you mean '--output'?"),
        ("plan m -z", "unknown option '-z'\n"),
        ("plan m --\033[2J", "unknown option '--\\x1b[2J'"),
        ("plan m --bits", "--bits needs a value"),
        ("plan m --bits 9", "--bits: '9' is not a whole number"),
        ("plan m --json=yes", "--json takes no value"),
        ("quantize m -o --force", "--output needs a value"),
        ("quantize m -o ''", "empty"),
        ("quantize m out", "put -o before the output"),
        ("quantize m --format mlx", "quantize needs an output: -o OUT"),
        ("inspect", "inspect needs a model"),
        ("inspect m --bits 4", "inspect does not take --bits; it is for plan, quantize"),
        ("plan m --format nvfp4", "pass --scheme nvfp4"),
        ("plan m --scheme awq", "pass --format awq"),
        ("quantize m --format mlx --output=~/out", "only a shell turns ~"),
        ("inspect m -o x", "inspect does not take --output"),
    ],
)
def test_wrong_usage_is_explained(line: str, message: str, tmp_path: Path) -> None:
    result = bitmill(*shlex.split(line), status=2, cwd=tmp_path)
    assert message in result.stderr
    assert "--help" in result.stderr
    assert not result.stdout
    assert not list(tmp_path.iterdir())


def test_options_may_stand_anywhere(model: Path, tmp_path: Path) -> None:
    (tmp_path / "-odd").symlink_to(model)
    environment = os.environ | {"POSIXLY_CORRECT": "1"}
    bitmill("-q", "--format=mlx", "plan", model, "-ofirst.json", cwd=tmp_path, env=environment)
    bitmill("plan", "--format", "mlx", "-qo", "second.json", "--", "-odd", cwd=tmp_path)
    assert {"first.json", "second.json"} <= {path.name for path in tmp_path.iterdir()}


@pytest.mark.parametrize("stream", ["full", "pipe"])
def test_a_result_that_cannot_be_delivered_is_a_failure(model: Path, stream: str) -> None:
    if stream == "pipe":
        reading, writing = os.pipe()
        os.close(reading)
    elif Path("/dev/full").exists():
        writing = os.open("/dev/full", os.O_WRONLY)
    else:
        pytest.skip("this system has no /dev/full")
    result = subprocess.run([BITMILL, "inspect", model], stdout=writing, stderr=subprocess.PIPE, text=True)
    os.close(writing)
    assert result.returncode == 1
    assert "cannot write to standard output" in result.stderr


def test_closed_streams_never_become_the_jobs_files(model: Path, tmp_path: Path) -> None:
    for name, redirection, status in (("open", "", 0), ("closed", "<&- >&- 2>&-", 1)):
        line = f'"$0" quantize "$1" --format mlx -o "$2" {redirection}'
        execute("sh", "-c", line, BITMILL, model, tmp_path / name, status=status)
    assert (tmp_path / "open/model.safetensors").read_bytes() == (tmp_path / "closed/model.safetensors").read_bytes()


def complete(*words: str) -> set[str]:
    script = BITMILL.parent / "share/bash-completion/completions/bitmill.bash"
    line = '. "$0"; COMP_WORDS=(bitmill "$@"); COMP_CWORD=$#; _bitmill; echo "${COMPREPLY[@]}"'
    return set(execute("bash", "-c", line, script, *words).stdout.split())


def test_completions_and_the_manual_follow_the_tables() -> None:
    assert complete("qu") == {"quantize"}
    assert complete("plan", "m", "--dtype", "") == complete("plan", "m", "--dtype", "=") >= {"bf16", "f16"}
    assert complete("plan", "m", "--recipe", "") == set()
    for option in ("--format", "--runtime"):
        known = re.findall(r"choose from (.*)", refusal("plan", "m", option, "?????????", status=2))[0]
        assert complete("plan", "m", option, "") == set(known.split(", "))
    share = BITMILL.parent / "share"
    manual = (share / "man/man1/bitmill.1").read_text().replace("\\&", "").replace("\\-", "-")
    zsh = (share / "zsh/site-functions/_bitmill").read_text()
    fish = (share / "fish/vendor_completions.d/bitmill.fish").read_text()
    for command in commands():
        options = options_of(command)
        assert complete(command, "m", "-") == options
        assert all(option in manual and option in zsh for option in options)
        assert {f"--{name}" for name in re.findall(f"from {command}' -l (\\S+)", fish)} == options
