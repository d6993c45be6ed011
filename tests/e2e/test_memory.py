"""--memory caps the peak resident memory, as the system measures it."""

import json
import re
import shutil
from pathlib import Path

import pytest

from support.command import BITMILL, peak_memory, refusal
from support.models import DENSE_WIDTH, make_model, save_hollow
from support.text import byte_level_tokenizer

pytestmark = pytest.mark.unsanitized

CAP = 64 * 2**20
TALL = {"model.layers.0.mlp.up_proj.weight": (2**14, 2**12)}  # each of these is about twice the cap
WIDE = {"model.layers.0.mlp.down_proj.weight": (1280, 53248)}  # the widest rows published, Llama 3.1 405B's
TRANSPOSED = {
    "model.layers.0.mlp.experts.gate_up_proj": (1, 2**12, 2**14),
    "model.layers.0.mlp.experts.down_proj": (1, 2**13, 2**12),
}


def measure(source: Path, output: Path, *options: object) -> int:
    """The sources are one or two matrices, and so no whole model."""
    peak = peak_memory(BITMILL, "quantize", source, "-o", output, "--allow-unsound", *options)
    shutil.rmtree(output)
    return peak


@pytest.mark.parametrize("format_name", ["mlx", "gptq", "awq", "modelopt"])
@pytest.mark.parametrize("shapes", [TALL, WIDE, TRANSPOSED], ids=["tall", "wide", "transposed"])
def test_a_tensor_larger_than_the_cap(tmp_path: Path, format_name: str, shapes: dict[str, tuple[int, ...]]) -> None:
    family = "gpt_oss" if shapes is TRANSPOSED else "llama"
    source = save_hollow(tmp_path / "source", shapes, model_type=family)
    assert measure(source, tmp_path / "out", "--format", format_name, "--memory", CAP, "--threads", 64) < CAP


def test_gguf_streams_out_and_in(tmp_path: Path) -> None:
    model = make_model()
    shapes = {name: tuple(2**16 if n == DENSE_WIDTH else n for n in t.shape) for name, t in model.tensors.items()}
    source = save_hollow(
        tmp_path / "source", shapes, **model.config | {"intermediate_size": 2**16, "eos_token_id": 257}
    )
    (source / "tokenizer.json").write_text(json.dumps(byte_level_tokenizer()))
    for start, file, scheme in ((source, "a.gguf", "q8_0"), (tmp_path / "a.gguf", "b.gguf", "q4_0")):
        options = ("--scheme", scheme, "--memory", CAP, "--threads", 64, "--allow-unsound")
        assert peak_memory(BITMILL, "quantize", start, "-o", tmp_path / file, *options) < CAP
    assert (tmp_path / "a.gguf").stat().st_size > CAP
    shutil.rmtree(tmp_path)


def test_copied_tensors_and_side_files_stream_too(tmp_path: Path) -> None:
    source = save_hollow(tmp_path / "source", {"model.embed_tokens.weight": (2**14, 2**12), **TALL})
    with (source / "tokenizer.model").open("wb") as file:
        file.truncate(2 * CAP)
    assert measure(source, tmp_path / "out", "--format", "gptq", "--memory", CAP) < CAP


def test_too_little_memory_gets_the_amount_needed_and_that_suffices(tmp_path: Path) -> None:
    source, output = save_hollow(tmp_path / "source", WIDE), tmp_path / "out"
    message = refusal("quantize", source, "-o", output, "--format", "gptq", "--allow-unsound", "--memory", "2MiB")
    assert not output.exists()
    needed = int(re.findall(r"--memory (\d+)MiB", message)[-1]) * 2**20
    assert measure(source, output, "--format", "gptq", "--memory", needed) < needed


@pytest.mark.long
@pytest.mark.parametrize("format_name", ["mlx", "autoround", "awq", "modelopt"])
def test_granite(tmp_path: Path, granite: Path, format_name: str) -> None:
    peak = measure(granite, tmp_path / "out", "--format", format_name, "--memory", CAP)
    print(f"peak {peak / 2**20:.1f} MiB")
    assert peak < CAP
