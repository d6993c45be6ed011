"""Nothing of the user's is lost, and an output that is not whole never looks it."""

import os
import re
import resource
import shutil
import signal
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pytest

from support.command import BITMILL, bitmill, bitmill_json, execute, quantize, refusal
from support.folders import MANIFESTS, contents, looks_whole
from support.models import make_model, save_hollow
from support.stepping import finish, has_weights, held_when

MLX = ("--format", "mlx")


@pytest.fixture
def source(tmp_path: Path) -> Path:
    folder = make_model().save(tmp_path / "models/source", shards=2)
    (folder / "tokenizer.json").write_text("{}")
    return folder


def file_size_limit(size: int) -> Callable[[], None]:
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


@pytest.mark.parametrize(
    "output", ["source", "source/.", "source/../source", "source/new", "source/a/b", "link", "link/a"]
)
def test_the_source_is_never_written_into(source: Path, output: str) -> None:
    (source.parent / "link").symlink_to("source")
    before = contents(source), sorted(source.rglob("*"))
    assert "source" in refusal("quantize", "source", "-o", output, *MLX, "--force", cwd=source.parent)
    assert (contents(source), sorted(source.rglob("*"))) == before


def test_a_single_files_folder_is_not_replaced(tmp_path: Path) -> None:
    source = make_model().save(tmp_path / "source")
    before = contents(source)
    refusal("quantize", source / "model.safetensors", "-o", source, *MLX, "--force")
    assert contents(source) == before


def test_force_spares_a_source_within_the_output(source: Path) -> None:
    before = contents(source)
    bitmill("quantize", source, "-o", source.parent, *MLX, "--force", status=None)
    assert contents(source) == before


def test_force_spares_the_files_that_the_source_links_to(source: Path, tmp_path: Path) -> None:
    links = tmp_path / "links"
    shutil.copytree(source, links, copy_function=lambda target, link: Path(link).symlink_to(target))
    before = contents(source)
    refusal("quantize", links, "-o", source, *MLX, "--force")
    assert contents(source) == before


@pytest.mark.parametrize("kind", [Path.symlink_to, Path.hardlink_to])
def test_force_does_not_write_through_links(source: Path, tmp_path: Path, kind: Callable[[Path, Path], None]) -> None:
    output, elsewhere = tmp_path / "out", shutil.copytree(source, tmp_path / "elsewhere")
    (elsewhere / "tokenizer.json").write_text("another")
    shutil.copytree(elsewhere, output, copy_function=lambda target, link: kind(Path(link), Path(target)))
    before = contents(elsewhere)
    quantize(source, output, *MLX, "--force")
    assert contents(elsewhere) == before


def test_output_is_replaced_only_by_force_and_then_wholly(source: Path, tmp_path: Path) -> None:
    output = quantize(source, tmp_path / "out", "--format", "gptq", "--shard-size", "200kB")
    before = contents(output)
    assert "--force" in refusal("quantize", source, "-o", output, *MLX)
    assert contents(output) == before
    quantize(source, output, *MLX, "--force")
    assert contents(output) == contents(quantize(source, tmp_path / "fresh", *MLX))


def test_other_files_in_the_way_are_not_lost(source: Path, tmp_path: Path) -> None:
    output = tmp_path / "documents"
    (output / "letters").mkdir(parents=True)
    (output / "letters/one.txt").write_text("Dear")
    (output / "thesis.tex").write_text("Years")
    before = contents(output)
    refusal("quantize", source, "-o", output, *MLX)
    refusal("quantize", source, "-o", output / "thesis.tex", *MLX, "--force")
    assert contents(output) == before
    bitmill("quantize", source, "-o", output, *MLX, "--force", status=None)
    assert before.items() <= contents(output).items()


def test_a_refused_job_leaves_the_old_output(source: Path, tmp_path: Path) -> None:
    output = quantize(source, tmp_path / "out", *MLX)
    before = contents(output)
    bitmill("quantize", source, "-o", output, "--format", "gptq", "--group-size", "96", "--force", status=None)
    refusal("quantize", source, "-o", output, *MLX, "--memory", "1MiB", "--force")
    assert contents(output) == before


def test_an_empty_or_deep_output_folder_will_do(source: Path, tmp_path: Path) -> None:
    (tmp_path / "empty").mkdir()
    assert contents(quantize(source, tmp_path / "empty", *MLX)) == contents(
        quantize(source, tmp_path / "a/b c/d", *MLX)
    )


def test_free_disk_is_checked_first(tmp_path: Path) -> None:
    rows = shutil.disk_usage(tmp_path).free // 2**18 + 1
    source = save_hollow(
        tmp_path / "source", {f"model.layers.{n}.mlp.up_proj.weight": (rows, 2**14) for n in range(16)}
    )
    output = tmp_path / "out"
    # The limit keeps the disk safe should the check fail.
    line = ("quantize", source, "-o", output, "--format", "dense", "--allow-unsound")
    message = refusal(*line, preexec_fn=file_size_limit(2**20))
    assert re.search(r"\d [kMGT]B.* free|free.*\d [kMGT]B", message)
    assert not list(output.glob("*"))


@pytest.mark.parametrize("limit", [10, 300_000, 2_000_000])
def test_a_write_that_fails(source: Path, tmp_path: Path, limit: int) -> None:
    """The limits stop the first small file, a shard, and a side file."""
    (source / "tokenizer.model").write_bytes(bytes(3_000_000))
    output = tmp_path / "out"
    message = refusal("quantize", source, "-o", output, *MLX, preexec_fn=file_size_limit(limit))
    assert str(output) in message
    assert not looks_whole(output)
    assert contents(quantize(source, output, *MLX)) == contents(quantize(source, tmp_path / "fresh", *MLX))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("replacing", [False, True])
def test_an_interrupted_run(source: Path, tmp_path: Path, number: int, replacing: bool) -> None:
    large = save_hollow(tmp_path / "large", {f"model.layers.{n}.mlp.up_proj.weight": (2**9, 2**10) for n in range(4)})
    output = tmp_path / "out"
    if replacing:
        quantize(source, output, *MLX)
    command = ["quantize", large, "-o", output, *MLX, "--threads", 1, "--force"]
    command.append("--allow-unsound")  # `large` is no whole model
    # A shell starts its background jobs with SIGINT ignored, and children inherit that.
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with held_when(lambda: has_weights(output), *command, preexec_fn=restore) as run:
        os.kill(run.pid, number)
        assert finish(run) == (-number if number == signal.SIGKILL else 1)
    assert not looks_whole(output)
    refusal("inspect", output)
    assert contents(quantize(source, output, *MLX, "--force")) == contents(quantize(source, tmp_path / "fresh", *MLX))


@pytest.mark.unsanitized
@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_data_is_durable_before_config_and_index_appear(source: Path, tmp_path: Path) -> None:
    output, trace = tmp_path / "out", tmp_path / "trace"
    strace = ["strace", "-f", "-y", "-s", "4096", "-o", trace, "-e", "trace=%file,fsync,fdatasync"]
    execute(*strace, BITMILL, "quantize", source, "-o", output, "--format", "gptq", "--shard-size", "400kB")
    calls = trace.read_text().splitlines()

    def first(pattern: str) -> int:
        return next((place for place, call in enumerate(calls) if re.search(pattern, call)), len(calls))

    names = [path.name for path in output.iterdir()]
    synced = {name: first(rf"sync\(\d+<{output}/[^>]*{name}") for name in names}
    appeared = {name: first(rf'rename\w*\(.*"{output}/{name}"') for name in names if name in MANIFESTS}
    assert len(appeared) == 3
    assert max(synced[name] for name in names if name not in MANIFESTS) < min(appeared.values())
    assert all(synced[name] < place for name, place in appeared.items())
    assert max(appeared.values()) == appeared["config.json"] < len(calls)


def test_leftovers_beside_the_weights_are_no_side_files(source: Path, tmp_path: Path) -> None:
    expected = contents(quantize(source, tmp_path / "expected", "--format", "mlx"))
    for name in ("model.safetensors.partial", "model.safetensors.bak", "config.json.partial"):
        (source / name).write_text("left over")
    assert contents(quantize(source, tmp_path / "out", "--format", "mlx")) == expected


AWKWARD = ["a b", "it's", "$HOME`x`", "tab\there", "two\nlines", "-x", "a*{b,c}!"]


def words_of(command: str) -> list[str]:
    """What a shell makes of it."""
    return execute("bash", "-c", f"printf '%s\\0' {command}").stdout.split("\0")[:-1]


@pytest.mark.parametrize("name", AWKWARD)
def test_the_load_command_names_the_output(source: Path, tmp_path: Path, name: str) -> None:
    command = bitmill_json("quantize", source, f"--output={name}", *MLX, cwd=tmp_path)["load_command"]
    words = words_of(command)
    assert (tmp_path / words[words.index("--model") + 1]) == tmp_path / name
    assert not words[words.index("--model") + 1].startswith("-")


@pytest.mark.parametrize("name", AWKWARD[:3])
def test_advice_names_the_module(tmp_path: Path, name: str) -> None:
    model, module = make_model().free_form(), f"model.layers.0.mlp.{name}_proj"
    model.put(f"{module}.weight", np.full((128, 128), 3e6))
    message = refusal("quantize", model.save(tmp_path / "source"), "-o", tmp_path / "out", "--format", "gptq")
    assert words_of(message.splitlines()[-1].split("--set ")[-1]) == [f"{module}=keep"]
