"""Plans saved by `plan -o`, edited, and followed."""

import json
from pathlib import Path
from typing import Any

import pytest

from support.command import bitmill_json, quantize, refusal
from support.models import FAMILIES, make_model
from support.peaks import made_up_peaks
from support.tensors import differences, read_folder

CHOICES: dict[str, list[object]] = {
    "mlx": ["--set", "*.{1}.*=affine6-g32", "--set", "norm=f32", "--drop", "*.{0}.*ln_1", "--drop", "vision"],
    "compressed-tensors": [
        "--scheme",
        "nvfp4",
        "--set",
        "attention=fp8-channel",
        "--kv-cache",
        "fp8",
        "--dtype",
        "f16",
    ],
    "int4-map": ["--set", "re:[.]1[.].*(down_proj|w2)|wte=uint4-g32:decoded", "--shard-size", "1MB"],
    "aligned": ["--target-bpw", 5],
}


@pytest.mark.sampled
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("format_name", CHOICES)
def test_a_saved_plan_writes_the_same_checkpoint(tmp_path: Path, family: str, format_name: str) -> None:
    source, saved = make_model(family).save(tmp_path / "source"), tmp_path / "plan.json"
    options = [
        "--format",
        format_name,
        *(
            str(word).replace("ln_1", "ln_1" if family == "gpt2" else "input_layernorm")
            for word in CHOICES[format_name]
        ),
    ]
    bitmill_json("plan", source, *options, "-o", saved)
    extra = ["--allow-unsound", *(made_up_peaks(source) if "--kv-cache" in options else [])]
    direct = quantize(source, tmp_path / "a", *options, *extra)
    followed = quantize(source, tmp_path / "b", "--recipe", saved, *extra)
    assert differences(read_folder(followed), read_folder(direct)) == []
    assert (followed / "config.json").read_text() == (direct / "config.json").read_text()
    assert len(saved.read_text().splitlines()) < 50


def saved_plan(tmp_path: Path, **changes: Any) -> tuple[Path, Path]:
    source, saved = make_model().save(tmp_path / "source"), tmp_path / "plan.json"
    bitmill_json("plan", source, "--format", "mlx", "-o", saved)
    saved.write_text(json.dumps(json.loads(saved.read_text()) | changes))
    return source, saved


def test_an_edited_rule_takes_effect_and_is_named(tmp_path: Path) -> None:
    rule = "model.layers.{0-1}.mlp.up_proj=affine2-g32"
    source, saved = saved_plan(tmp_path, rules=["attention=keep", rule])
    modules = {module["name"]: module for module in bitmill_json("plan", source, "--recipe", saved)["modules"]}
    assert modules["model.layers.1.mlp.up_proj"]["scheme"] == "affine2-g32"
    assert rule in modules["model.layers.1.mlp.up_proj"]["reason"]
    assert modules["model.layers.1.self_attn.q_proj"]["scheme"] == "keep"
    assert modules["model.layers.1.mlp.gate_proj"]["scheme"] == "affine4-g64"


def test_the_first_version_still_opens(tmp_path: Path) -> None:
    saved = tmp_path / "plan.json"
    saved.write_text(
        """{"bitmill_plan": 1, "model": "m", "format": "gptq", "scheme": "int8-g32", "dtype": "f16",
            "shard_size": 1000000, "rules": ["mlp=int4-g32", "lm_head.weight=drop"]}"""
    )
    plan = bitmill_json("plan", make_model().save(tmp_path / "source"), "--recipe", saved)
    by_role = {module["role"]: module["scheme"] for module in plan["modules"]}
    assert by_role == {"embedding": "f16", "attention": "int8-g32", "mlp": "int4-g32", "head": "drop"}
    assert plan["files"] > 1


LOOP = {"for": "{L}", "in": "0-4000", "do": [{"for": "{E}", "in": "0-4000", "do": [{"key": "a.{L}.{E}", "value": 1}]}]}


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"bitmill_plan": 2}, "upgrade"),
        ({"rulez": []}, '"rules"'),
        ({"rules": ["mlp=affine4"]}, "affine4"),
        ({"rules": ["mlp"]}, "SELECTOR=SCHEME"),
        ({"rules": ["a.{3-}.b=keep"]}, "3-"),
        ({"format": "mlxx"}, "mlxx"),
        ({"alignment": 3}, "power of two"),
        ({"manifest": {"$members": [LOOP]}}, "unfolds"),
    ],
)
def test_a_slip_in_a_plan_is_named(tmp_path: Path, changes: dict[str, Any], named: str) -> None:
    source, saved = saved_plan(tmp_path, **changes)
    message = refusal("plan", source, "--recipe", saved)
    assert str(saved) in message and named in message
