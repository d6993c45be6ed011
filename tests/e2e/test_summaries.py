"""What the terminal shows of a result: tables that fit it, and how the same bytes could do better."""

import re
from pathlib import Path

import pytest

from support.command import bitmill, bitmill_json
from support.forward import lively_model
from support.gguf_files import source as gguf_source
from support.models import make_model
from support.tuning import damage, text_options


def test_tables_fit_80_columns(tmp_path: Path) -> None:
    source, out = lively_model("mixtral").save(tmp_path / "source"), tmp_path / ("long-" * 12)
    rule = "re:layers\\.1\\.self_attn\\.(q|k|v|o)_proj=affine8-g32"
    fitted, text = ["--format", "mlx", "--target-bpw", 4, "--set", rule], text_options(tmp_path, 1, 16)
    for words, whole in (
        (["quantize", source, "-o", out, *fitted], rule),
        (["plan", source, "--format", "compressed-tensors", "--scheme", "W8A8", "--context", "32k"], "for its role"),
        (["inspect", out], "affine8-g32"),
        (["check", out, "--source", source], ""),
        (["eval", out, "--source", source, *text], out.name),
        (["ladder", source, "-o", tmp_path / "ladder", "--format", "mlx", "--sizes", "3,8"], "8bit"),
    ):
        shown = bitmill(*words).stdout
        rows = [line for line in shown.splitlines() if re.search(r"\S  +\S", line)]
        assert rows and max(map(len, rows)) <= 80 and whole in shown, shown


@pytest.mark.unsanitized
def test_the_advice_of_a_plain_run_holds(tmp_path: Path) -> None:
    model = lively_model()
    command = ["quantize", model.save(tmp_path / "source"), "--format", "mlx", "--bits", 3, "-o"]
    shown = bitmill(*command, tmp_path / "plain").stdout
    (size,) = re.findall(r"^For less damage in the same bytes, add --text FILE --target-size (\d+)$", shown, re.M)
    better = bitmill_json(
        *command, tmp_path / "better", *text_options(tmp_path, 4), "--effort", "fast", "--target-size", size
    )
    assert better["file_bytes"] <= (tmp_path / "plain/model.safetensors").stat().st_size == int(size)
    assert "better_with" not in better and damage(model, tmp_path / "better") < 0.8 * damage(model, tmp_path / "plain")


@pytest.mark.parametrize(
    ("family", "how", "advice"),
    [
        ("llama", "gptq", "--text FILE"),
        ("llama", "gguf", "--text FILE --target-size"),
        ("llama", "mlx --bits 2", "--text FILE --target-size"),
        ("llama", "mlx --target-bpw 4", "--text FILE"),
        ("gpt2", "mlx", "--rounding search"),
        ("llama", "mlx --bits 8", ""),
        ("llama", "mlx --rounding nearest", ""),
        ("llama", "compressed-tensors --scheme FP8_DYNAMIC", ""),
    ],
)
def test_the_advice_suits_the_job(tmp_path: Path, family: str, how: str, advice: str) -> None:
    source = gguf_source(tmp_path / "source") if how == "gguf" else make_model(family).save(tmp_path / "source")
    result = bitmill_json("quantize", source, "-o", tmp_path / "out", "--format", *how.split())
    assert result.get("better_with", "").rstrip(" 0123456789") == advice
    if advice.endswith("--target-size"):
        bitmill("plan", source, "--format", *how.split(), "--target-size", result["file_bytes"])
