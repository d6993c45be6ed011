"""What bitmill accepts for vLLM loads whole there, and what it refuses fails.

A family joins the table with its row in tiny_configs.py.
"""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path

import pytest

from peers.tiny_configs import variants_long
from peers.vllm_table import MODELS, RULES, WHOLE, source
from peers.vllm_trial import Trial, attempt, fill_in_vllm
from support.command import quantize
from support.places import ROOT
from support.tensors import read_folder, write_file


@pytest.fixture
def output(tmp_path: Path) -> Iterator[Path]:
    """Thousands of them would fill a disk."""
    yield tmp_path / "out"
    shutil.rmtree(tmp_path)


def assert_agreement(trial: Trial | str) -> None:
    assert isinstance(trial, Trial), trial
    assert trial.refusal or not trial.fault, f"bitmill accepts it, and vLLM fails:\n{trial.trace}"
    assert trial.fault or not trial.refusal, f"vLLM loads it with {trial.kernels}, and bitmill says: {trial.refusal}"


def test_every_built_in_family_has_a_row() -> None:
    configs = [case.config for case in MODELS.values()]
    types = {part["model_type"] for config in configs for part in (config, config.get("text_config", config))}
    families = [json.loads(path.read_text()) for path in (ROOT / "families").glob("*.json")]
    families = [family for family in families if not family.get("targets", {}).get("vllm", {}).get("unverified")]
    families = [family for family in families if not family.get("partial")]
    assert not [family["name"] for family in families if types.isdisjoint(family.get("model_types", types))]


@pytest.mark.parametrize("model", variants_long(MODELS))
def test_the_default_loads_whole_if_vllm_has_the_model(output: Path, model: str) -> None:
    trial = attempt(source(model, "even"), "", output)
    assert_agreement(trial)
    assert isinstance(trial, Trial)
    assert not trial.refusal or "it has no such model" in trial.refusal


@pytest.mark.parametrize(("model", "width", "plan"), RULES)
def test_a_rule(output: Path, model: str, width: str, plan: str) -> None:
    assert_agreement(attempt(source(model, width), plan, output))


@pytest.mark.long
@pytest.mark.parametrize(("model", "width", "plan"), WHOLE)
def test_the_whole_table(output: Path, model: str, width: str, plan: str) -> None:
    trial = attempt(source(model, width), plan, output)
    if isinstance(trial, str):
        pytest.skip("the format cannot hold this plan, so there is nothing to load")
    assert_agreement(trial)


def test_a_lost_expert_is_noticed(output: Path) -> None:
    """vLLM itself would go on with uninitialised weights."""
    quantize(source("qwen3_moe", "even"), output, "--runtime", "vllm")
    kept = {name: tensor for name, tensor in read_folder(output).items() if ".experts.2.up_proj." not in name}
    write_file(output / "new", kept).replace(output / "model.safetensors")
    assert "w13_weight_packed is 10% unwritten" in fill_in_vllm(output)["fault"]
