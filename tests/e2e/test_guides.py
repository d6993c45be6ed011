"""Every command of the guides and of the README runs, in the order given, on a small model."""

import json
import re
import shlex
from pathlib import Path

import pytest

from support.command import bitmill, quantize
from support.editing import settings_files
from support.models import make_model
from support.places import ROOT
from support.text import byte_level_tokenizer

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs/guides").glob("*.md"))]
KILOBYTES_FOR_A_GIGABYTE = 25
SHORT_TEXT = ["--windows", "4", "--window", "32"]


def lay_out_what_the_pages_name(folder: Path) -> None:
    model = make_model()
    model.config |= {"num_hidden_layers": 1, "eos_token_id": 257}
    model.tensors = {name: tensor for name, tensor in model.tensors.items() if ".layers.1." not in name}
    source = model.save(folder / "model")
    (source / "tokenizer.json").write_text(json.dumps(byte_level_tokenizer()))
    (folder / "calibration.txt").write_text("The mill turns, and the grain comes down as flour. " * 8)
    (folder / "held-out.txt").write_text("Quite other words are kept aside for judging it by. " * 8)
    quantize(source, folder / "download", "--format", "gptq")
    bitmill("quantize", source, "-o", folder / "theirs.gguf", "--scheme", "q8_0")
    for settings in settings_files(quantize(source, folder / "broken", "--format", "gptq")):
        settings["bits"] = 8


def scaled_down(line: str) -> list[str]:
    line = re.sub(r"(?<!--fit )\b(\d+)GB", lambda size: f"{int(size[1]) * KILOBYTES_FOR_A_GIGABYTE}kB", line)
    words = shlex.split(re.sub(r"HuggingFaceTB/\S+", "./model", line).replace("~/", "home/"), comments=True)[1:]
    return words + SHORT_TEXT * ("--text" in words)


@pytest.mark.unsanitized
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_its_commands_run(tmp_path: Path, page: Path) -> None:
    lay_out_what_the_pages_name(tmp_path)
    lines = re.findall(
        r"^bitmill .*", "".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)), re.MULTILINE
    )
    assert lines
    for line in lines:
        run = bitmill(*scaled_down(line), status=int("# exits with 1" in line), cwd=tmp_path)
        assert "has no effect" not in run.stderr and "would refuse" not in run.stdout, line
