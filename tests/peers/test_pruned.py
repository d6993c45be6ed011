"""Each family's experts, pruned: the tensors are the source's, and the runtimes compute with them what we do."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from peers.test_families import assert_same, mlx_logits, our_logits
from peers.tiny_configs import FAMILIES, variants_long
from peers.tiny_models import tiny_model
from support.command import bitmill, bitmill_json, quantize, refusal
from support.pruning import kept_experts, pruned_by_hand
from support.tensors import differences, read_folder

EXPERTS, KEPT = 16, 12
COUNTS = {"n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts"}


def with_count(config: Any, count: int) -> Any:
    if not isinstance(config, dict):
        return config
    return {key: count if key in COUNTS and value else with_count(value, count) for key, value in config.items()}


ROUTED = {
    name: replace(case, config=with_count(case.config, EXPERTS))
    for name, case in FAMILIES.items()
    if with_count(case.config, EXPERTS) != case.config and name != "longcat_flash"  # which is refused
}


def prune(name: str, folder: Path, *options: object) -> tuple[Path, dict[str, Any]]:
    model, ids, _ = tiny_model(f"{name}-sixteen", ROUTED[name])
    (folder / "ids.json").write_text(json.dumps({"input_ids": ids.ravel().tolist()}))
    text = ("--text", folder / "ids.json", "--windows", 2, "--window", 32, "--rounding", "nearest")
    return model, bitmill_json("quantize", model, "-o", folder / "out", "--keep-experts", KEPT, *text, *options)


@pytest.mark.parametrize("name", variants_long(ROUTED))
def test_the_tensors_and_config_are_the_sources(name: str, tmp_path: Path) -> None:
    model, result = prune(name, tmp_path, "--format", "dense")
    whole = quantize(model, tmp_path / "whole", "--format", "dense")
    kept, found = kept_experts(result), read_folder(tmp_path / "out")
    expected = pruned_by_hand(read_folder(whole), kept, EXPERTS)
    for table in [key for key in expected if key.endswith("tid2eid")]:
        before, after = expected.pop(table).raw, found.pop(table).raw
        numbers = np.array(kept[int(table.split("layers.")[1].split(".")[0])])
        assert np.array_equal(numbers[after][np.isin(before, numbers)], before[np.isin(before, numbers)])
        assert all(len(set(row)) == len(row) for row in after)
    assert not differences(found, expected)
    configs = [json.loads((folder / "config.json").read_text()) for folder in (tmp_path / "out", whole)]
    assert configs[0] == with_count(configs[1], KEPT)
    assert kept_experts(bitmill_json("check", tmp_path / "out", "--source", model)) == kept


@pytest.mark.parametrize(
    "name", variants_long(name for name, case in ROUTED.items() if case.in_mlx and name != "jamba")
)
def test_mlx_lm_agrees(name: str, tmp_path: Path) -> None:
    """mlx-lm gives Jamba's experts other shares than transformers does."""
    prune(name, tmp_path, "--format", "mlx", "--bits", 8)
    ids = tiny_model(f"{name}-sixteen", ROUTED[name])[1]
    assert_same(mlx_logits(tmp_path / "out", ids), our_logits(tmp_path / "out", ids, tmp_path))


@pytest.mark.parametrize("name", variants_long(["granitemoe", "deepseek_v3", "gpt_oss", "ernie4_5_moe", "llama4"]))
def test_transformers_agrees(name: str, tmp_path: Path) -> None:
    import torch
    from transformers import AutoModelForCausalLM

    prune(name, tmp_path, "--format", "dense")
    ids = tiny_model(f"{name}-sixteen", ROUTED[name])[1]
    model, report = AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", dtype="float32", attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"] and not report["mismatched_keys"]
    with torch.no_grad():
        logits = model(input_ids=torch.from_numpy(ids).long(), use_cache=False).logits.numpy()
    assert_same(logits, our_logits(tmp_path / "out", ids, tmp_path))


def test_groups_stay_equal(tmp_path: Path) -> None:
    model, result = prune("deepseek_v3", tmp_path, "--format", "dense")
    groups = ROUTED["deepseek_v3"].config["n_group"]
    for kept in kept_experts(result).values():
        assert set(np.bincount(np.array(kept) // (EXPERTS // groups))) == {KEPT // groups}
    assert f"{groups} equal groups" in refusal("plan", model, "--format", "dense", "--keep-experts", KEPT + 1)


def test_a_count_that_the_runtime_has_no_kernel_for() -> None:
    options = (
        "plan",
        tiny_model("deepseek_v4-sixteen", ROUTED["deepseek_v4"])[0],
        "--runtime",
        "vllm",
        "--keep-experts",
    )
    assert "keep 8 or 16" in bitmill(*options, KEPT).stdout
    assert "router" not in str(bitmill_json(*options, 8).get("unsound"))
