"""`check` finds each planted fault and nothing in a sound checkpoint; `--fix` mends what it says that it does."""

from pathlib import Path
from typing import Any

import numpy as np
import pytest

from support.command import bitmill, bitmill_json, quantize, refusal
from support.decoding import decode_folder
from support.editing import edit_json, edit_tensors, release_in_fp8
from support.faults import DOWN, EXPERT, FAULTS, NORM
from support.folders import INDEX, contents, read_json
from support.hub import NAME, serving
from support.models import HIDDEN, make_model
from support.tensors import Tensor, read_file, read_folder, relative_error, write_file


def having(severity: str, result: dict[str, Any], key: str = "findings") -> list[dict[str, Any]]:
    return [finding for finding in result[key] if finding["severity"] == severity]


def kinds(severity: str, result: dict[str, Any]) -> set[str]:
    return {finding["kind"] for finding in having(severity, result)}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_found_and_mended(tmp_path: Path, name: str) -> None:
    fault = FAULTS[name]
    source, sound, faulty = fault.make(tmp_path)
    errors = having("error", bitmill_json("check", faulty, *fault.arguments(source), status=1))
    assert any(error["kind"] == fault.kind and fault.tensor in error["tensor"] for error in errors), errors
    assert all(error["message"] and error["consequence"] and error["fix"] for error in errors)
    if not fault.mends:
        return
    before, mended = contents(faulty), tmp_path / "mended"
    result = bitmill_json("check", faulty, *fault.arguments(source), "--fix", "-o", mended)
    assert contents(faulty) == before
    assert result["repairs"] and not having("error", result, "remaining")
    assert all(repair["exact"] for repair in result["repairs"]) == (fault.mends == "exact")
    assert bitmill_json("check", mended, "--source", source)["errors"] == 0
    assert read_folder(mended).keys() == read_folder(sound).keys()
    found = decode_folder(mended)
    for tensor, expected in decode_folder(sound).items():
        assert relative_error(found[tensor], expected) <= (0 if fault.mends == "exact" else 0.06), tensor


def test_one_bad_scale_among_many_is_named(tmp_path: Path) -> None:
    out = quantize(make_model("qwen3_moe").save(tmp_path / "source"), tmp_path / "out", "--format", "modelopt")
    with edit_tensors(out) as tensors:
        assert sum(tensor.raw.size for name, tensor in tensors.items() if name.endswith(".weight_scale")) > 100_000
        tensors[f"{EXPERT}.weight_scale"].raw.reshape(-1)[4321] = 0x7F
    (error,) = having("error", bitmill_json("check", out, status=1))
    assert (error["tensor"], error["count"]) == (f"{EXPERT}.weight_scale", 1) and "element 4321 is NaN" in error[
        "message"
    ]
    text = bitmill("check", out, status=1).stdout
    assert all(part in text for part in (f"error V2: {EXPERT}", "Consequence:", "Fix:", "Not checked:"))
    quick = bitmill_json("check", out, "--headers")
    assert any("V2" in row["check"] for row in quick["skipped"])


def test_repeats_are_one_finding_and_working_ranks_are_listed(tmp_path: Path) -> None:
    result = bitmill_json("check", FAULTS["zeros"].make(tmp_path)[2], status=1)
    assert [error["count"] for error in having("error", result)] == [14]
    assert result["working_tp"] == [1, 2]


def test_each_tensors_error_is_measured(tmp_path: Path) -> None:
    model = make_model()
    source = model.save(tmp_path / "source")
    out = quantize(source, tmp_path / "out", "--format", "gptq")
    errors = bitmill_json("check", out, "--source", source)["relative_errors"]
    expected = relative_error(decode_folder(out)[f"{DOWN}.weight"], model.tensors[f"{DOWN}.weight"].values)
    assert len(errors) == 14 and errors[DOWN] == pytest.approx(expected, abs=1e-5)


def test_what_only_some_runtime_minds_is_a_warning_until_it_is_named(tmp_path: Path) -> None:
    for name in ("too narrow", "no kernel", "router", "activation order"):
        result = bitmill_json("check", FAULTS[name].make(tmp_path / name)[2])
        assert FAULTS[name].kind in kinds("warning", result)
    assert "V3" in kinds("warning", bitmill_json("check", FAULTS["asymmetric label"].make(tmp_path / "zeros")[2]))


@pytest.mark.parametrize("format_name", ["dense", "mlx"])
def test_fp8_codes_taken_for_weights(tmp_path: Path, format_name: str) -> None:
    model = make_model()
    release_in_fp8(model)
    source, misread = model.save(tmp_path / "source"), make_model()
    misread.put(f"{DOWN}.weight", model.tensors[f"{DOWN}.weight"].values)
    out = quantize(misread.save(tmp_path / "misread"), tmp_path / "out", "--format", format_name)
    (error,) = having("error", bitmill_json("check", out, "--source", source, status=1))
    assert error["kind"] == "X1" and DOWN in error["tensor"]


@pytest.mark.parametrize("fault", ["never", "twice", "by the loader too"])
def test_norms_shifted_twice_or_never(tmp_path: Path, fault: str) -> None:
    model = make_model("qwen3_moe")
    model.config["model_type"] = "qwen3_next"
    model.free_form()
    convolution = "model.layers.0.linear_attn.conv1d.weight"
    model.put(convolution, model.draw(HIDDEN, 1, 4))
    norms = [name for name in model.tensors if name.endswith("norm.weight")]
    for name in norms:
        model.put(name, model.draw(*model.tensors[name].shape))
    source = model.save(tmp_path / "source")
    out = quantize(source, tmp_path / "out", "--format", "mlx")
    assert "X3" not in kinds("warning", bitmill_json("check", out, "--source", source)) | kinds(
        "warning", bitmill_json("check", out)
    )
    with edit_tensors(out) as tensors:
        if fault == "by the loader too":
            tensors[convolution] = model.tensors[convolution]
        else:
            tensors |= {name: Tensor.of(tensors[name].values + (1 if fault == "twice" else -1)) for name in norms}
    assert "X3" in kinds("warning", bitmill_json("check", out))
    assert kinds("error", bitmill_json("check", out, "--source", source, status=1)) == {"X3"}


def test_a_missing_input_scale_takes_the_widest_range_of_its_siblings(tmp_path: Path) -> None:
    source = make_model("qwen3_moe").save(tmp_path / "source")
    how = ["--format", "compressed-tensors", "--scheme", "nvfp4-a4", "--windows", 2, "--window", 32]
    out = quantize(source, tmp_path / "out", *how)
    with edit_tensors(out) as tensors:
        del tensors[f"{EXPERT}.input_global_scale"]
        for module, divisor in (
            ("1.mlp.experts.0.gate", 0.5),
            ("1.mlp.experts.0.down", 0.1),
            ("0.mlp.experts.0.up", 0.1),
        ):
            tensors[f"model.layers.{module}_proj.input_global_scale"].raw[...] = divisor
    bitmill("check", out, "--fix", "-o", tmp_path / "mended")
    np.testing.assert_array_equal(read_folder(tmp_path / "mended")[f"{EXPERT}.input_global_scale"].raw, [0.5])


def test_what_cannot_be_mended_is_said_and_never_hidden(tmp_path: Path) -> None:
    faulty = FAULTS["NaN E4M3"].make(tmp_path / "scale")[2]
    result = bitmill_json("check", faulty, "--fix", "-o", tmp_path / "copy", status=1)
    assert not result["repairs"] and having("error", result, "remaining") == having("error", result)
    assert result["output"] is None and not (tmp_path / "copy").exists()
    for name in ("missing shard", "short shard"):
        assert "model-00002" in refusal(
            "check", FAULTS[name].make(tmp_path / name)[2], "--fix", "-o", tmp_path / "none"
        )
        assert not (tmp_path / "none").exists()


def test_a_repair_never_writes_in_place(tmp_path: Path) -> None:
    source, sound, faulty = FAULTS["lost"].make(tmp_path)
    before = contents(tmp_path)
    for target in (faulty, source):
        assert "never written to" in refusal("check", faulty, "--source", source, "--fix", "-o", target, "--force")
    assert "--force" in refusal("check", faulty, "--fix", "-o", sound)
    refusal("check", faulty, "--fix", status=2)
    refusal("check", faulty, "-o", tmp_path / "out", status=2)
    assert contents(tmp_path) == before and NORM not in read_folder(faulty)


def test_a_models_text_stays_text(tmp_path: Path) -> None:
    out = quantize(make_model().save(tmp_path / "source"), tmp_path / "out", "--format", "modelopt")
    with edit_json(out / "hf_quant_config.json") as manifest:
        manifest["quantization"]["exclude_modules"].append("\x1b[2J")
    text = bitmill("check", out).stdout
    assert "2J" in text and "\x1b" not in text


def test_a_name_in_a_repair_stays_text(tmp_path: Path) -> None:
    out = quantize(make_model().save(tmp_path / "source"), tmp_path / "out", "--format", "modelopt")
    with edit_json(out / INDEX) as index:
        index["weight_map"]["a\x1b[2J\nb"] = "model.safetensors"
    lines = bitmill("check", out, "--fix", "-o", tmp_path / "mended").stdout.split("\n")
    assert any(line.startswith("mended") and "a\\x1b[2J\\x0ab" in line for line in lines), lines


def test_a_model_on_a_hub_is_streamed_and_never_downloaded(tmp_path: Path) -> None:
    source, sound, faulty = FAULTS["zeros"].make(tmp_path)
    with serving(tmp_path / "home") as hub:
        hub.publish(faulty)
        bitmill("check", NAME, "--source", source, "--fix", "-o", tmp_path / "mended", env=hub.environment())
        hub.publish(source)
        remote = bitmill_json("check", sound, "--source", NAME, env=hub.environment())
        assert not hub.home.exists()
    assert remote["relative_errors"] == bitmill_json("check", sound, "--source", source)["relative_errors"]
    assert read_folder(tmp_path / "mended") == read_folder(sound)


def test_norms_that_were_smoothed_are_not_put_back(tmp_path: Path) -> None:
    model = make_model()
    source = model.save(tmp_path / "source")
    for name, tensor in model.tensors.items():
        if name.endswith(("input_layernorm.weight", "q_proj.weight", "k_proj.weight", "v_proj.weight")):
            model.put(name, tensor.values * (1.05 if "proj" in name else 1 / 1.05))
    out = quantize(model.save(tmp_path / "smoothed"), tmp_path / "out", "--format", "compressed-tensors")
    result = bitmill_json("check", out, "--source", source, "--fix", "-o", tmp_path / "copy", "--allow-unsound")
    assert result["unsound"]
    assert any("smoothing" in warning for warning in result["warnings"])
    assert read_folder(tmp_path / "copy") == read_folder(out)


def test_a_new_label_overwrites_no_zero_points_that_vary(tmp_path: Path) -> None:
    faulty = FAULTS["label"].make(tmp_path)[2]
    with edit_tensors(faulty) as tensors:
        tensors[f"{DOWN}.qzeros"].raw[0, 0] = 0x12345678
    result = bitmill_json("check", faulty, "--fix", "-o", tmp_path / "copy", "--allow-unsound")
    assert [error["tensor"] for error in having("error", result, "remaining")] == [f"{DOWN}.qzeros"]
    assert read_folder(tmp_path / "copy") == read_folder(faulty)


def test_an_undeclared_order_of_columns_is_never_dropped(tmp_path: Path) -> None:
    faulty = FAULTS["undeclared order"].make(tmp_path)[2]
    with edit_tensors(faulty) as tensors:
        np.random.default_rng(0).shuffle(tensors[f"{DOWN}.g_idx"].raw)
    found = decode_folder(quantize(faulty, tmp_path / "out", "--format", "compressed-tensors"))
    # The scales have both signs, so the same codes in plain order would be further off than zeros are.
    assert relative_error(found[f"{DOWN}.weight"], decode_folder(faulty)[f"{DOWN}.weight"]) < 0.2


def test_zeroed_scales_and_infinite_bounds_are_warnings(tmp_path: Path) -> None:
    model = make_model().free_form()
    model.put("model.layers.0.mlp.input_max", np.array([np.inf, 1]))
    out = quantize(model.save(tmp_path / "source"), tmp_path / "out", "--format", "gptq")
    with edit_tensors(out) as tensors:
        tensors[f"{DOWN}.scales"].raw[...] = 0
    doubted = {
        finding["tensor"] for finding in having("warning", bitmill_json("check", out)) if finding["kind"] == "V2"
    }
    assert doubted == {f"{DOWN}.scales", "model.layers.0.mlp.input_max"}


def test_a_repair_keeps_weights_that_lie_beside_the_model(tmp_path: Path) -> None:
    faulty = FAULTS["unindexed"].make(tmp_path)[2]
    write_file(faulty / "mtp.safetensors", {"mtp.fc.weight": Tensor.of(np.ones((2, 2)))})
    bitmill("check", faulty, "--fix", "-o", tmp_path / "copy")
    assert contents(tmp_path / "copy")["mtp.safetensors"] == contents(faulty)["mtp.safetensors"]


def test_an_index_that_names_a_lost_tensor_is_mended_exactly_only_from_the_source(tmp_path: Path) -> None:
    source = make_model().save(tmp_path / "source")
    out = quantize(source, tmp_path / "out", "--format", "autoround", "--shard-size", "400kB")
    shard = out / read_json(out / INDEX)["weight_map"][NORM]
    write_file(shard, {name: Tensor(t.dtype, t.raw.copy()) for name, t in read_file(shard).items() if name != NORM})
    assert NORM in refusal("check", out, "--fix", "-o", tmp_path / "alone")
    (repair,) = bitmill_json("check", out, "--fix", "-o", tmp_path / "alone", "--allow-unsound")["repairs"]
    assert not repair["exact"] and NORM in repair["message"]
    repairs = bitmill_json("check", out, "--source", source, "--fix", "-o", tmp_path / "whole")["repairs"]
    assert {(repair["kind"], repair["exact"]) for repair in repairs} == {("T1", True), ("P1", True)}


@pytest.mark.parametrize("section", ["text_config", "llm_config"])
def test_a_label_is_mended_in_the_text_section_too(tmp_path: Path, section: str) -> None:
    faulty = FAULTS["label"].make(tmp_path)[2]
    with edit_json(faulty / "config.json") as config:
        config[section] = dict(config)
    bitmill("check", faulty, "--fix", "-o", tmp_path / "mended")
    assert read_json(tmp_path / "mended/config.json")[section]["quantization_config"]["checkpoint_format"] == "gptq"


def test_all_that_follows_from_a_lost_shard_points_to_it(tmp_path: Path) -> None:
    source = make_model().save(tmp_path / "source", shards=3)
    (source / "model-00002-of-00003.safetensors").unlink()
    fixes = [finding["fix"] for finding in having("error", bitmill_json("check", source, status=1))]
    assert len(fixes) > 1
    assert all("fetch" in fix for fix in fixes)


def test_a_checkpoint_with_no_tensors_is_not_mended(tmp_path: Path) -> None:
    empty = make_model().save(tmp_path / "empty")
    (empty / "model.safetensors").write_bytes((8).to_bytes(8, "little") + b"{}      ")
    (empty / "model.safetensors.index.json").unlink(missing_ok=True)
    assert "holds no tensors" in refusal("check", empty, "--fix", "-o", tmp_path / "mended")
    assert not (tmp_path / "mended").exists()
