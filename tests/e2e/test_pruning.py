"""--keep-experts, against models that are pruned here with NumPy. Runtimes load them in tests/peers/test_pruned.py."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from support.command import bitmill, bitmill_json, quantize, refusal
from support.editing import edit_json, edit_tensors
from support.forward import lively_model, save_ids
from support.miniature import miniature, save_few_ids
from support.models import EXPERTS, make_model
from support.pruning import kept_experts, pruned_by_hand
from support.tensors import Tensor, differences, read_file, read_folder, write_file

KEEP = ("--keep-experts", EXPERTS - 1)
DENSE = ("--format", "dense")


@pytest.fixture(scope="module")
def text(tmp_path_factory: pytest.TempPathFactory) -> tuple[object, ...]:
    path = tmp_path_factory.mktemp("text") / "ids.json"
    save_ids(path, 4, 32)
    return ("--text", path, "--windows", 2, "--window", 32)


@pytest.fixture(scope="module")
def model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Expert 1 of the first layer, and 2 of the second, add next to nothing."""
    folder = lively_model("qwen3_moe").save(tmp_path_factory.mktemp("moe") / "model")
    with edit_tensors(folder) as tensors:
        for layer in (0, 1):
            name = f"model.layers.{layer}.mlp.experts.{layer + 1}.down_proj.weight"
            tensors[name] = Tensor.of(tensors[name].values / 1024, "BF16")
    return folder


SALIENT = {layer: [expert for expert in range(EXPERTS) if expert != layer + 1] for layer in (0, 1)}


@pytest.fixture(scope="module")
def statistics(model: Path, text: tuple[object, ...]) -> Path:
    bitmill("calibrate", model, "-o", model.parent / "statistics.safetensors", *text)
    return model.parent / "statistics.safetensors"


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "granitemoe", "gpt_oss"])
def test_it_is_the_model_without_those_experts(family: str, text: tuple[object, ...], tmp_path: Path) -> None:
    source = lively_model(family).save(tmp_path / "model")
    result = bitmill_json("quantize", source, "-o", tmp_path / "out", *DENSE, *KEEP, *text)
    expected = pruned_by_hand(read_folder(source), kept_experts(result), EXPERTS)
    assert not differences(read_folder(tmp_path / "out"), expected)
    assert not any("no effect" in warning for warning in result["warnings"])
    assert f"keeps {EXPERTS - 1} of its {EXPERTS} routed experts" in (tmp_path / "out/README.md").read_text()


def test_text_and_statistics_find_the_idle_ones(model: Path, statistics: Path, text: tuple[object, ...]) -> None:
    for data in (text, ("--stats", statistics)):
        assert kept_experts(bitmill_json("plan", model, *DENSE, *KEEP, *data)) == SALIENT


def test_with_no_data_the_model_writes_its_own(model: Path, tmp_path: Path) -> None:
    options = (*DENSE, *KEEP, "--windows", 2, "--window", 32)
    planned = bitmill_json("plan", model, *options)
    result = bitmill_json("quantize", model, "-o", tmp_path / "out", *options)
    assert "kept_experts" not in planned["pruning"] and planned["file_bytes"] == result["file_bytes"]
    assert kept_experts(result) == SALIENT


def test_each_expert_is_weighted_by_its_own_statistics(model: Path, statistics: Path, tmp_path: Path) -> None:
    options = ("--format", "mlx", "--bits", 3, "--stats", statistics)
    whole, pruned = (read_folder(quantize(model, tmp_path / str(len(keep)), *options, *keep)) for keep in ((), KEEP))
    assert not differences(pruned, pruned_by_hand(whole, SALIENT, EXPERTS))


def test_statistics_with_no_saliency_need_text(
    model: Path, statistics: Path, text: tuple[object, ...], tmp_path: Path
) -> None:
    older = {name: tensor for name, tensor in read_file(statistics).items() if "saliency" not in name}
    path = write_file(tmp_path / "older.safetensors", older, {"format": "bitmill-statistics", "version": "1"})
    bitmill("calibrate", model, "-o", tmp_path / "imatrix.gguf", *text)
    for stats in (path, tmp_path / "imatrix.gguf"):
        options = ("--format", "mlx", *KEEP, "--stats", stats, "--rounding", "weighted")
        assert "add --text" in refusal("plan", model, *options)
        assert kept_experts(bitmill_json("quantize", model, "-o", f"{stats}.out", *options, *text)) == SALIENT


def test_calibrating_in_parts_gives_the_same_saliency(
    model: Path, statistics: Path, text: tuple[object, ...], tmp_path: Path
) -> None:
    for part in ("1/2", "2/2"):
        bitmill("calibrate", model, "-o", tmp_path / "merged.safetensors", *text, "--part", part)
    found, expected = (
        read_file(path)["layers.1.experts.saliency"] for path in (tmp_path / "merged.safetensors", statistics)
    )
    np.testing.assert_allclose(found.values, expected.values, rtol=1e-3)


def test_a_saved_plan_holds_the_choice_and_can_be_edited(model: Path, statistics: Path, tmp_path: Path) -> None:
    plan = tmp_path / "plan.json"
    bitmill("plan", model, *DENSE, *KEEP, "--stats", statistics, "-o", plan)
    with edit_json(plan) as saved:
        saved["kept_experts"]["0"] = f"{EXPERTS - 1}-1"
    expected = pruned_by_hand(read_folder(model), SALIENT | {0: list(range(1, EXPERTS))}, EXPERTS)
    assert not differences(read_folder(quantize(model, tmp_path / "out", "--recipe", plan)), expected)
    for wrong in ("0,1", f"2-{EXPERTS}", ",".join("1" * (EXPERTS - 1)), "x", None):
        with edit_json(plan) as saved:
            saved["kept_experts"]["0"] = wrong
        assert "layer 0" in refusal("plan", model, "--recipe", plan)


def test_parts_that_keep_other_experts_do_not_mix(model: Path, statistics: Path, tmp_path: Path) -> None:
    plan = tmp_path / "plan.json"
    bitmill("plan", model, *DENSE, *KEEP, "--stats", statistics, "-o", plan)
    options = ("quantize", model, "-o", tmp_path / "out", "--recipe", plan, "--part")
    bitmill(*options, "1/2")
    with edit_json(plan) as saved:
        saved["kept_experts"]["0"] = f"1-{EXPERTS - 1}"
    assert "--force" in bitmill(*options, "2/2", status=None).stderr
    assert not (tmp_path / "out/config.json").exists()


def test_check_and_eval_know_the_experts_by_their_routers(
    model: Path, statistics: Path, text: tuple[object, ...], tmp_path: Path
) -> None:
    output = quantize(model, tmp_path / "out", "--format", "mlx", "--bits", 8, *KEEP, "--stats", statistics)
    checked = bitmill_json("check", output, "--source", model)
    assert kept_experts(checked) == SALIENT and max(checked["relative_errors"].values()) < 0.02
    bitmill("check", output, "--source", model, "--headers")
    assert bitmill_json("eval", output, "--source", model, *text, "--report", tmp_path / "page.html")["kl"] > 0
    with edit_tensors(output) as tensors:
        for name in [name for name in tensors if "layers.1.mlp.switch_mlp.up_proj" in name]:
            tensors[name] = Tensor(tensors[name].dtype, tensors[name].raw[::-1].copy())
    assert "up_proj" in bitmill("check", output, "--source", model, status=1).stdout


def test_a_quantized_source_keeps_its_codes(model: Path, statistics: Path, tmp_path: Path) -> None:
    for name in ("mlx", "compressed-tensors"):
        options = ("--format", name, "--bits", 4)
        source = quantize(model, tmp_path / name, *options)
        output = quantize(
            source, tmp_path / f"{name}-out", *options, *KEEP, "--stats", statistics, "--rounding", "nearest"
        )
        assert not differences(read_folder(output), pruned_by_hand(read_folder(source), SALIENT, EXPERTS))


def test_mtp_layers_get_the_same_count(model: Path, statistics: Path, tmp_path: Path) -> None:
    source = quantize(model, tmp_path / "model", *DENSE)
    with edit_tensors(source) as tensors:
        tensors |= {name.replace("layers.1.", "layers.2."): tensors[name] for name in tensors if "layers.1." in name}
    with edit_json(source / "config.json") as config:
        config["num_nextn_predict_layers"] = 1
    result = bitmill("quantize", source, "-o", tmp_path / "out", *DENSE, *KEEP, "--stats", statistics)
    expected = pruned_by_hand(read_folder(source), SALIENT | {2: list(range(EXPERTS - 1))}, EXPERTS)
    assert "MTP" in result.stderr and not differences(read_folder(tmp_path / "out"), expected)


def test_measurements_serve_any_count(model: Path, text: tuple[object, ...], tmp_path: Path) -> None:
    options = ("plan", model, "--format", "mlx", "--target-bpw", 5, "--measurements", tmp_path / "measured.json")
    bitmill(*options, *KEEP, *text, "--rounding", "nearest")
    bitmill(*options)


def test_a_size_out_of_reach_suggests_it(model: Path) -> None:
    options = ("plan", model, "--format", "mlx", "--target-size")
    smallest = int(re.findall(r"is ([\d,]+) bytes", refusal(*options, 1))[0].replace(",", ""))
    assert "--keep-experts" not in refusal(*options, 1)
    assert f"--keep-experts {EXPERTS - 1} " in refusal(*options, smallest - 1)
    assert bitmill_json(*options, smallest - 1, *KEEP)["file_bytes"] < smallest


def test_counts_that_cannot_be(model: Path, tmp_path: Path) -> None:
    assert "at least 2" in refusal("plan", model, *DENSE, "--keep-experts", 1)
    assert f"has {EXPERTS} experts" in refusal("plan", model, *DENSE, "--keep-experts", EXPERTS + 1)
    assert "pruning" not in bitmill_json("plan", model, *DENSE, "--keep-experts", EXPERTS)
    assert "no routed experts" in refusal("plan", make_model().save(tmp_path / "dense"), *DENSE, *KEEP)
    novel = quantize(model, tmp_path / "novel", *DENSE)
    (novel / "config.json").write_text(
        json.dumps(json.loads((novel / "config.json").read_text()) | {"model_type": "novel"})
    )
    assert "forward pass" in refusal("plan", novel, *DENSE, *KEEP)


def test_tuning_aims_at_the_whole_model(tmp_path: Path) -> None:
    """Against tuning the same experts of a copy that was pruned first, and so knows nothing of the others."""
    source = miniature("mixtral").save(tmp_path / "model")
    text = ("--text", save_few_ids(tmp_path / "ids.json", 4608), "--windows", 64, "--window", 64)
    copy = quantize(source, tmp_path / "copy", *DENSE, "--keep-experts", 2, *text)
    options = ("--format", "mlx", "--bits", 4, "--group-size", 32, "--effort", "fast", *text)
    result = bitmill_json("quantize", source, "-o", tmp_path / "whole", "--keep-experts", 2, *options)
    quantize(copy, tmp_path / "itself", *options)
    scores = bitmill_json("eval", tmp_path / "whole", tmp_path / "itself", "--source", source, *text)["models"]
    assert scores[0]["kl"] < 0.95 * scores[1]["kl"]
    assert result["quality"]["kl"] == pytest.approx(scores[0]["kl"], rel=0.5)
    bitmill("check", tmp_path / "whole", "--source", source)


def test_training_aims_at_the_whole_model(tmp_path: Path) -> None:
    """`quality` is of the finished output against the source with all its experts."""
    source = lively_model("mixtral").save(tmp_path / "model")
    save_ids(tmp_path / "ids.json", 6, 32)
    options = ["--format", "mlx", "--bits", 2, "--text", tmp_path / "ids.json", "--windows", 4, "--window", 32]
    options += ["--keep-experts", 2, "--effort", "high", "--train-layers", 1]
    result = bitmill_json("quantize", source, "-o", tmp_path / "out", *options)
    assert result["training"]["blocks"] == 2
    assert result["quality"]["kl"] == pytest.approx(result["training"]["kl_after"], rel=1e-3)
