"""No command replaces what it reads, and --force replaces an older model and nothing else."""

import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path

import pytest

from support.command import bitmill, quantize, refusal
from support.folders import contents
from support.forward import lively_model, save_ids
from support.hub import NAME, serving
from support.models import make_model

MLX = ("--format", "mlx")
TEXT = "--text text.jsonl --windows 2 --window 16"
USERS = (
    "train_config.json tokenizer.py vocab.xlsx word2vec.model my_lora.safetensors search.index.json manifest.json "
    "thesis.docx.partial weights.bin LICENSE modeling_mine.py optiq/notes.txt runs/config.json"
)


def put(folder: Path, *names: str) -> Path:
    """The files are dated a minute ahead, as if written some time after all that is there."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")
        os.utime(folder / name, (time.time() + 60,) * 2)
    return folder


@pytest.fixture
def source(tmp_path: Path) -> Path:
    folder = lively_model().save(tmp_path / "source")
    (folder / "generation_config.json").write_text("{}")
    save_ids(tmp_path / "text.jsonl", 2, 16)
    return folder


def test_force_replaces_hard_links_to_the_source(source: Path, tmp_path: Path) -> None:
    before = contents(source)
    output = shutil.copytree(source, tmp_path / "out", copy_function=os.link)
    time.sleep(0.02)  # a file's times move in ticks
    quantize(source, output, *MLX, "--force")
    assert contents(output) == contents(quantize(source, tmp_path / "fresh", *MLX)) and contents(source) == before


@pytest.mark.parametrize("older", [False, True])
def test_force_leaves_the_users_files(source: Path, tmp_path: Path, older: bool) -> None:
    output = tmp_path / "out"
    if older:
        quantize(source, output, "--format", "gptq", "--shard-size", "300kB")
    bitmill("quantize", source, "-o", put(output, *USERS.split()), *MLX, "--force")
    assert contents(output) == contents(put(quantize(source, tmp_path / "fresh", *MLX), *USERS.split()))


@pytest.mark.parametrize(
    "name", ["README.md", "config.json", "generation_config.json", "model-mine.safetensors", "config.json/a.txt"]
)
def test_force_refuses_where_a_users_file_is_in_the_way(source: Path, tmp_path: Path, name: str) -> None:
    before = contents(put(tmp_path / "out", name))
    assert f"holds {name.split('/')[0]}," in refusal("quantize", source, "-o", tmp_path / "out", *MLX, "--force")
    assert contents(tmp_path / "out") == before


@pytest.mark.parametrize("name", ["README.md", "LICENSE"])
def test_force_refuses_to_undo_an_edit(source: Path, tmp_path: Path, name: str) -> None:
    (source / "LICENSE").write_text("theirs")
    output = quantize(source, tmp_path / "out", *MLX)
    edited = (output / name).read_text() + "\nMy own words."
    put(output, name)
    (output / name).write_text(edited)
    os.utime(output / name, (time.time() + 60,) * 2)
    before = contents(output)
    assert f"holds {name}," in refusal("quantize", source, "-o", output, *MLX, "--force")
    assert contents(output) == before


@pytest.mark.parametrize("older_format", ["aligned", "mlx", "modelopt"])
def test_force_removes_all_of_another_model(source: Path, tmp_path: Path, older_format: str) -> None:
    other = make_model("mixtral").save(tmp_path / "other")
    for name in ("LICENSE", "chat_template.jinja", "tokenizer.model", "modeling_other.py", "README.md"):
        (other / name).write_text("theirs")
    output = quantize(other, tmp_path / "out", "--format", older_format)
    quantize(source, output, "--format", "gptq", "--force")
    assert contents(output) == contents(quantize(source, tmp_path / "fresh", "--format", "gptq"))


def test_a_mended_copy_replaces_only_its_like(source: Path, tmp_path: Path) -> None:
    model, output = quantize(source, tmp_path / "model", *MLX), tmp_path / "out"
    (model / "README.md").write_text("The publisher's")
    (source / "README.md").write_text("The maker's")
    line = ("check", model, "--source", source, "--fix", "-o", output, "--force")
    for _ in range(2):
        bitmill(*line)
    before = contents(put(output, "README.md"))
    assert "holds README.md" in refusal(*line)
    assert contents(output) == before


def test_a_resumed_job_replaces_no_file_that_came_meanwhile(source: Path, tmp_path: Path) -> None:
    line = ("quantize", source, "-o", tmp_path / "out", *MLX, "--part")
    bitmill(*line, "1/2")
    put(tmp_path / "out", "README.md")
    assert "holds README.md" in refusal(*line, "2/2")
    assert (tmp_path / "out/README.md").read_text() == "mine"


def test_a_subfolder_that_is_a_link_is_not_written_through(source: Path, tmp_path: Path) -> None:
    put(source, "additional_chat_templates/tools.jinja")
    (put(tmp_path / "out", "notes.txt") / "additional_chat_templates").symlink_to(put(tmp_path / "elsewhere", "a"))
    assert "is a link" in refusal("quantize", source, "-o", tmp_path / "out", *MLX, "--force")
    assert contents(tmp_path / "elsewhere").keys() == {"a"}


def test_statistics_may_lie_in_the_output(source: Path, tmp_path: Path) -> None:
    bitmill("calibrate", source, "-o", "out/statistics.safetensors", *TEXT.split(), cwd=tmp_path)
    before = contents(tmp_path / "out")
    for _ in range(2):
        bitmill("quantize", source, *MLX, "--stats", "out/statistics.safetensors", "-o", "out", "--force", cwd=tmp_path)
    assert before.items() < contents(tmp_path / "out").items()


@pytest.mark.parametrize("recipe", ["out", "out/config.json", "link.json"])
def test_an_older_model_that_is_the_recipe_stays(source: Path, tmp_path: Path, recipe: str) -> None:
    before = contents(quantize(source, tmp_path / "out", *MLX))
    (tmp_path / "link.json").symlink_to("out/config.json")
    assert "this command reads" in refusal("quantize", source, "--recipe", recipe, "-o", "out", "--force", cwd=tmp_path)
    assert contents(tmp_path / "out") == before


@pytest.mark.parametrize("link", [None, Path.symlink_to, Path.hardlink_to])
@pytest.mark.parametrize(
    ("job", "read"),
    [
        (f"plan source --format mlx --target-bpw 5 {TEXT} -o", "text.jsonl"),
        ("plan source --recipe plan.json -o", "plan.json"),
        ("plan source --recipe plan.json --report", "plan.json"),
        ("plan source --format mlx -o", "source/config.json"),
        ("plan source/model.safetensors --format mlx -o", "source/generation_config.json"),
        ("quantize source --format mlx -o out --report", "source/model.safetensors"),
        (f"eval source {TEXT} --report", "text.jsonl"),
        (f"calibrate source {TEXT} -o", "text.jsonl"),
    ],
)
def test_no_file_lands_on_an_input(
    source: Path, tmp_path: Path, job: str, read: str, link: Callable[[Path, Path], None] | None
) -> None:
    bitmill("plan", source, *MLX, "-o", tmp_path / "plan.json")
    if link:
        link(tmp_path / "link", tmp_path / read)
    before = contents(tmp_path)
    assert "another file of this command" in refusal(*job.split(), "link" if link else read, "--force", cwd=tmp_path)
    assert contents(tmp_path) == before


def test_two_outputs_cannot_share_a_file(source: Path, tmp_path: Path) -> None:
    line = ("plan", source, *MLX, "--target-bpw", 5, *TEXT.split(), "--measurements", "a.json", "-o", "./a.json")
    assert "another file of this command" in refusal(*line, cwd=tmp_path)
    assert not (tmp_path / "a.json").exists()


@pytest.mark.parametrize("name", ["model.safetensors", "additional_chat_templates/tools.jinja"])
def test_a_file_that_the_source_links_to_is_the_source(source: Path, tmp_path: Path, name: str) -> None:
    put(source, "additional_chat_templates/tools.jinja")
    shutil.copytree(source, tmp_path / "links", copy_function=lambda target, link: Path(link).symlink_to(target))
    before = contents(source)
    assert "source" in refusal("plan", tmp_path / "links", *MLX, "-o", source / name, "--force")
    assert contents(source) == before


def test_no_folder_is_made_in_the_source(source: Path, tmp_path: Path) -> None:
    assert "source" in refusal("calibrate", source, "-o", source / "new/s.safetensors", *TEXT.split(), cwd=tmp_path)
    assert not (source / "new").exists()


@pytest.mark.parametrize("name", ["journal", "2.safetensors", "merged"])
def test_parts_of_a_calibration_replace_no_users_file(source: Path, tmp_path: Path, name: str) -> None:
    before = contents(put(tmp_path / "s.parts", name))
    assert name in refusal("calibrate", source, "-o", "s", *TEXT.split(), "--part", "1/2", "--force", cwd=tmp_path)
    assert contents(tmp_path / "s.parts") == before


def test_a_hubs_cached_model_is_never_written_into(source: Path, tmp_path: Path) -> None:
    with serving(tmp_path / "home") as hub:
        hub.publish(source)
        bitmill("eval", NAME, *TEXT.split(), cwd=tmp_path, env=hub.environment())
        (snapshot,) = tmp_path.glob("home/**/snapshots/*")
        before = contents(tmp_path / "home")
        for job, output in (("quantize", snapshot), ("plan", snapshot / "config.json")):
            assert "source" in refusal(job, NAME, *MLX, "-o", output, "--force", env=hub.environment())
    assert contents(tmp_path / "home") == before
