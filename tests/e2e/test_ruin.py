"""A matrix that rounding erases or clips fails the job, and the dead rows and experts of trained models do not."""

from pathlib import Path

import numpy as np
import pytest

from support.command import bitmill, bitmill_json, quantize, refusal
from support.forward import lively_model, save_ids
from support.models import Model, make_model
from support.tensors import Array

MATRIX = "model.layers.1.mlp.down_proj"
MLX_NVFP4 = ("--format", "mlx", "--scheme", "nvfp4")


def altered(model: Model, module: str = MATRIX, factor: float | Array = 1.0, outlier: float = 0) -> Model:
    values = model.tensors[f"{module}.weight"].values * np.asarray(factor, np.float32)
    values[3, 7] += outlier
    model.put(f"{module}.weight", values)
    return model


@pytest.mark.parametrize("rounding", ["nearest", "search"])
@pytest.mark.parametrize(
    ("factor", "outlier", "format_", "scheme", "verb"),
    [
        (1, 65000, "mlx", "nvfp4", "clips"),
        (2e-4, 0, "mlx", "nvfp4", "erases"),
        (1, 3e6, "modelopt", "nvfp4", "erases"),
        (1, 3e6, "compressed-tensors", "nvfp4", "erases"),
        (1, 3e6, "compressed-tensors", "fp8:dynamic", "erases"),
        (1e-8, 0, "gptq", "int4-g128", "erases"),
    ],
)
def test_a_ruined_matrix_fails_the_job(
    tmp_path: Path, factor: float, outlier: float, format_: str, scheme: str, verb: str, rounding: str
) -> None:
    source = altered(make_model(), factor=factor, outlier=outlier).save(tmp_path / "source")
    job = ("--format", format_, "--scheme", scheme, "--rounding", rounding)
    message = refusal("quantize", source, "-o", tmp_path / "out", *job)
    assert f"{verb} {MATRIX}" in message and f"{MATRIX}=keep" in message
    assert not (tmp_path / "out").exists()
    quantize(source, tmp_path / "out", *job, "--set", f"{MATRIX}=keep")


def test_a_faint_matrix_that_only_a_search_can_hold(tmp_path: Path) -> None:
    source = altered(make_model(), factor=0.05).save(tmp_path / "source")
    assert f"erases {MATRIX}" in refusal("quantize", source, "-o", tmp_path / "out", *MLX_NVFP4)
    output = quantize(source, tmp_path / "out", *MLX_NVFP4, "--rounding", "search")
    bitmill("check", output, "--source", source)


def test_an_outlier_erases_the_other_members_of_its_unit(tmp_path: Path) -> None:
    source = altered(make_model(), "model.layers.0.mlp.up_proj", outlier=3e6).save(tmp_path / "source")
    job = ("quantize", source, "-o", tmp_path / "out", "--format", "modelopt", "--scheme", "nvfp4", "--allow-unsound")
    (reason,) = bitmill_json(*job)["unsound"]
    assert "erases model.layers.0.mlp.gate_proj and 1 more" in reason


def test_one_expert_of_a_stack_counts_unless_it_is_dead_or_merely_weak(tmp_path: Path) -> None:
    expert = "model.layers.1.mlp.experts.2.up_proj"
    faint = altered(make_model("qwen3_moe"), expert, 1e-3).save(tmp_path / "faint")
    assert "erases model.layers.1.mlp.switch_mlp.up_proj" in refusal(
        "quantize", faint, "-o", tmp_path / "o", *MLX_NVFP4
    )
    quantize(altered(make_model("qwen3_moe"), expert, 0.12).save(tmp_path / "weak"), tmp_path / "w", *MLX_NVFP4)
    quantize(altered(make_model("qwen3_moe"), expert, 1e-20).save(tmp_path / "dead"), tmp_path / "o", *MLX_NVFP4)


@pytest.mark.parametrize("job", [MLX_NVFP4, ("--format", "gptq"), ("--format", "mlx", "--bits", 2)])
def test_dead_rows_and_zeros_are_no_ruin(tmp_path: Path, job: tuple[object, ...]) -> None:
    mostly_dead = np.where(np.arange(256) % 50 == 0, 1, 1e-9)[:, None]
    model = altered(altered(make_model(), factor=mostly_dead), "model.layers.0.mlp.down_proj", 0)
    quantize(model.save(tmp_path / "source"), tmp_path / "out", *job)


def test_tuning_is_refused_before_it_starts(tmp_path: Path) -> None:
    source = altered(lively_model(), factor=2e-4).save(tmp_path / "source")
    save_ids(tmp_path / "text.jsonl", 4, 32)
    text = ("--text", tmp_path / "text.jsonl", "--windows", 2, "--window", 32)
    assert f"erases {MATRIX}" in refusal("quantize", source, "-o", tmp_path / "out", *MLX_NVFP4, *text)
    assert not (tmp_path / "out").exists()


def test_the_part_that_finishes_knows_what_another_found(tmp_path: Path) -> None:
    source = altered(make_model(), "model.layers.0.self_attn.q_proj", 2e-4).save(tmp_path / "source")
    job = ("quantize", source, *MLX_NVFP4)
    allowed = (*job, "-o", tmp_path / "allowed", "--allow-unsound")
    assert "q_proj" in bitmill_json(*allowed, "--part", "1/2")["unsound"][0]
    last = bitmill_json(*allowed, "--part", "2/2")
    assert last["complete"] and not last["checked"] and last["load_command"] is None

    refused = (*job, "-o", tmp_path / "refused")
    assert "q_proj" in refusal(*refused, "--part", "1/2")
    bitmill(*refused, "--part", "2/2")
    assert "an earlier run" in refusal(*refused, "--part", "1/2")
    assert not (tmp_path / "refused/config.json").exists()


def test_a_cast_to_f16_may_not_flush_a_matrix(tmp_path: Path) -> None:
    name, cast = "model.layers.0.mlp.up_proj", ("--format", "dense", "--dtype", "f16")
    tiny = altered(make_model(), name, 1e-7).save(tmp_path / "tiny")
    for command in ("quantize", "convert"):
        job = (command, tiny, "-o", tmp_path / "out", *cast, *["--allow-loss"] * (command == "convert"))
        assert f"F16 erases {name}" in refusal(*job)
    quantize(altered(make_model(), name, 1e-3).save(tmp_path / "small"), tmp_path / "out", *cast)
