"""What `check` makes of configs and side files: against the source, against each other, and against their parsers."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from support.command import bitmill, bitmill_json, quantize, refusal
from support.editing import edit_json, edit_tensors
from support.folders import INDEX, read_json
from support.miniature import miniature
from support.models import Model
from support.tensors import Tensor, read_file, write_file

Change = Callable[[dict[str, Any]], object]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
CT = ("--format", "compressed-tensors", "--scheme", "int4-g32")


def findings(folder: Path, *options: object) -> list[dict[str, Any]]:
    """Errors and warnings, but for the tokenizer that these models lack."""
    result = bitmill_json("check", folder, *options, status=None)
    return [row for row in result["findings"] if row["severity"] != "note" and "no tokenizer" not in row["message"]]


def pair(folder: Path, *options: str, **settings: Any) -> tuple[Path, Path]:
    model = miniature()
    model.config |= settings
    source = model.save(folder / "source")
    return source, quantize(source, folder / "out", *(options or CT))


def edited(folder: Path, change: Change) -> Path:
    with edit_json(folder / "config.json") as config:
        change(config)
    return folder


@pytest.mark.parametrize(
    ("key", "change", "severity"),
    [
        ("rope_scaling", lambda c: c.pop("rope_scaling"), "error"),
        ("rope_scaling", lambda c: c["rope_scaling"].update(factor=2), "error"),
        ("rope_theta", lambda c: c.pop("rope_theta"), "error"),
        ("rms_norm_eps", lambda c: c.update(rms_norm_eps=1e-3), "error"),
        ("hidden_act", lambda c: c.update(hidden_act="gelu"), "error"),
        ("tie_word_embeddings", lambda c: c.update(tie_word_embeddings=True), "error"),
        ("eos_token_id", lambda c: c.pop("eos_token_id"), "warning"),
        ("sliding_window", lambda c: c.update(sliding_window=None), "warning"),
    ],
)
def test_a_setting_that_drifted_is_named_and_put_back(tmp_path: Path, key: str, change: Change, severity: str) -> None:
    source, out = pair(tmp_path, rope_theta=5e5, rope_scaling=YARN, eos_token_id=[1, 2], sliding_window=64)
    assert findings(out, "--source", source) == []
    sound = read_json(out / "config.json")
    (found,) = findings(edited(out, change), "--source", source, "--headers")
    assert (found["kind"], found["severity"]) == ("T2", severity) and key in found["tensor"]
    bitmill("check", out, "--source", source, "--fix", "-o", tmp_path / "mended")
    assert read_json(tmp_path / "mended/config.json") == sound


def test_a_config_that_was_only_saved_again_has_not_drifted(tmp_path: Path) -> None:
    def as_transformers_5(config: dict[str, Any]) -> None:
        scaling = config.pop("rope_scaling")
        config["rope_parameters"] = {"rope_theta": int(config.pop("rope_theta")), "rope_type": "linear", "factor": 4}
        assert scaling == {"type": "linear", "factor": 4.0}
        config.update(dtype=config.pop("torch_dtype"), eos_token_id=[2], use_cache=False, mlp_bias=False)

    old = {"rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 4.0}, "eos_token_id": 2, "use_cache": True}
    source, out = pair(tmp_path, **old)
    assert findings(edited(out, as_transformers_5), "--source", source) == []


def test_drift_is_found_in_a_section(tmp_path: Path) -> None:
    source = miniature("llama4").save(tmp_path / "source")
    out = quantize(source, tmp_path / "out", "--format", "dense")
    (found,) = findings(edited(out, lambda c: c["text_config"].update(num_experts_per_tok=1)), "--source", source)
    assert found["tensor"] == "config.json: text_config.num_experts_per_tok"


def test_narrower_types_are_named(tmp_path: Path) -> None:
    source, out = pair(tmp_path, *CT, "--dtype", "f16")
    (found,) = findings(out, "--source", source)
    assert found["severity"] == "warning" and "float16, and in the source bfloat16" in found["message"]
    with edit_tensors(source) as tensors:
        tensors["model.norm.weight"] = Tensor.of(tensors["model.norm.weight"].values, "F32")
    out = quantize(source, tmp_path / "kept", *CT)
    assert findings(out, "--source", source) == []
    with edit_tensors(out) as tensors:
        tensors["model.norm.weight"] = Tensor.of(tensors["model.norm.weight"].values, "BF16")
    assert [found["tensor"] for found in findings(out, "--source", source)] == ["model.norm.weight"]


@pytest.mark.parametrize(
    ("file", "wrap"),
    [
        ("chat_template.json", str),
        ("processor_config.json", str),
        ("tokenizer_config.json", str),
        (
            "tokenizer_config.json",
            lambda text: [{"name": "tools", "template": "x"}, {"name": "default", "template": text}],
        ),
    ],
)
def test_chat_templates_must_agree(tmp_path: Path, file: str, wrap: Callable[[str], object]) -> None:
    model = miniature().save(tmp_path)
    (model / "chat_template.jinja").write_bytes(b"a\r\n{{ messages }}\r\n")
    (model / file).write_text(json.dumps({"chat_template": wrap("a\n{{ messages }}")}))
    assert findings(model) == []
    (model / file).write_text(json.dumps({"chat_template": wrap("stale")}))
    (found,) = findings(model)
    assert file in found["message"]
    (model / file).write_text('{"chat_')
    assert [(found["severity"], found["tensor"]) for found in findings(model)] == [("error", file)]


@pytest.mark.parametrize(("where", "in_vllm"), [("weights", "error"), ("input_activations", "error"), ("", "warning")])
def test_a_field_that_the_parser_forbids(tmp_path: Path, where: str, in_vllm: str) -> None:
    def add(config: dict[str, Any]) -> None:
        group = config["quantization_config"]["config_groups"]["group_0"]
        (group[where] if where else group)["novel"] = 1

    source, out = pair(tmp_path, "--format", "compressed-tensors", "--scheme", "fp8-channel")
    edited(out, add)
    for options, severity in (
        (["--runtime", "vllm"], in_vllm),
        (["--runtime", "transformers"], "error"),
        ([], "warning"),
    ):
        assert [row["severity"] for row in findings(out, *options) if '"novel"' in row["message"]] == [severity]
    bitmill("check", out, "--fix", "-o", tmp_path / "mended")
    quantize(source, tmp_path / "copied", "--recipe", out / "config.json")
    assert all("novel" not in (tmp_path / name / "config.json").read_text() for name in ("mended", "copied"))


@pytest.mark.parametrize("label", [{"bits": 8, "group_size": 64, "quant_method": "q8"}, {"quant_method": "affine"}])
def test_mlx_under_a_home_made_label(tmp_path: Path, label: dict[str, Any]) -> None:
    _, out = pair(tmp_path, "--format", "mlx", "--bits", "8")
    edited(out, lambda c: c.update(quantization_config=label))
    assert bitmill_json("check", out)["errors"] == bitmill_json("check", out, "--runtime", "mlx")["errors"] == 0
    edited(out, lambda c: c["quantization"].update(quant_method="gptq"))
    assert bitmill_json("check", out, "--runtime", "mlx")["errors"] == 0
    edited(out, lambda c: c.pop("quantization"))
    assert {(row["kind"], row["severity"]) for row in findings(out)} == {("C1", "error")}
    if "bits" in label:  # the shapes alone fix only bits times group size
        bitmill("check", out, "--fix", "-o", tmp_path / "mended")
        assert read_json(tmp_path / "mended/config.json")["quantization"]["bits"] == 8


@pytest.mark.parametrize("file", ["network.py", "code/network.py"])
def test_code_that_the_config_names_must_be_there(tmp_path: Path, file: str) -> None:
    model = miniature().save(tmp_path / "model")
    edited(model, lambda c: c.update(auto_map={"AutoModel": file.replace("/", ".").replace(".py", ".Network")}))
    assert [(row["severity"], row["tensor"]) for row in findings(model)] == [("error", file)]
    assert file in refusal("quantize", model, "-o", tmp_path / "out", *CT)
    (model / file).parent.mkdir(exist_ok=True)
    (model / file).write_text("class Network: ...")
    assert findings(quantize(model, tmp_path / "out", *CT)) == []


@pytest.mark.parametrize("damage", ['{"model": {"vocab": {"a', "version https://git-lfs.github.com/spec/v1\n"])
@pytest.mark.parametrize("file", ["tokenizer.json", "generation_config.json"])
def test_a_side_file_that_did_not_arrive_whole(tmp_path: Path, file: str, damage: str) -> None:
    source = miniature().save(tmp_path / "source")
    (source / file).write_text('{"version": "1.0"}')
    out = quantize(source, tmp_path / "out", *CT)
    (out / file).write_text(damage)
    assert [(row["severity"], row["tensor"]) for row in findings(out, "--headers")] == [("error", file)]
    assert file in refusal("convert", out, "-o", tmp_path / "converted", "--format", "dense")
    fix = ("check", out, "--source", source, "--fix", "-o", tmp_path / "mended")
    if "lfs" in damage:
        assert "git lfs pull" in refusal(*fix)
    else:
        bitmill(*fix)
        assert read_json(tmp_path / "mended" / file) == {"version": "1.0"}


def with_mtp() -> Model:
    """Qwen3.5's traits: norms that MLX shifts, a convolution that shows it, an MTP layer and a vision tower."""
    model = miniature().free_form()
    model.config |= {"model_type": "qwen3_5", "mtp_num_hidden_layers": 1, "vision_config": {"depth": 1}}
    model.tensors = {name.replace("model.", "model.language_model."): tensor for name, tensor in model.tensors.items()}
    model.put("model.language_model.layers.0.linear_attn.conv1d.weight", model.draw(64, 1, 4))
    for name in [name for name in model.tensors if "norm" in name] + ["mtp.norm.weight"]:
        model.put(name, model.draw(64))
    model.linear("mtp.fc", 64, 128)
    model.linear("model.visual.merger.linear_fc1", 64, 64)
    return model


def test_mtp_tensors_that_are_set_aside_stay_so(tmp_path: Path) -> None:
    out = quantize(with_mtp().save(tmp_path / "source"), tmp_path / "out", "--format", "mlx", "--bits", 8)
    assert any("mtp" in name for name in read_file(out / "unloaded.safetensors")) and findings(out) == []
    bitmill("check", out, "--fix", "-o", tmp_path / "mended")
    assert read_json(tmp_path / "mended" / INDEX)["weight_map"] == read_json(out / INDEX)["weight_map"]
    with edit_tensors(out):
        pass
    assert [row["kind"] for row in findings(out)] == ["X3"]


def test_a_tower_in_a_file_that_the_config_names(tmp_path: Path) -> None:
    source = with_mtp().save(tmp_path / "source")
    out = quantize(source, tmp_path / "out", "--format", "mlx", "--bits", 8)
    with edit_tensors(out) as tensors:
        draft = {name: tensors.pop(name) for name in list(tensors) if "mtp" in name}
        towers = {name: tensors.pop(name) for name in list(tensors) if "vis" in name}
    (out / "optiq").mkdir()
    write_file(out / "optiq/mtp.safetensors", draft)
    write_file(out / "optiq_vision.safetensors", towers)
    edited(out, lambda c: c.update(mtp_file="optiq/mtp.safetensors", optiq_vision={"file": "optiq_vision.safetensors"}))
    assert not [row for row in bitmill_json("check", out, "--source", source)["findings"] if row["kind"] in "T1 P1 X3"]
    assert not bitmill_json("check", out, "--source", source, "--fix", "-o", tmp_path / "mended")["remaining"]
    assert read_file(tmp_path / "mended/optiq/mtp.safetensors") == draft
    name = next(name for name in draft if name.endswith("norm.weight"))
    write_file(out / "optiq/mtp.safetensors", draft | {name: Tensor.of(draft[name].values * np.nan)})
    assert [row["tensor"] for row in findings(out)] == [name]
    shutil.rmtree(out / "optiq")
    assert [(row["kind"], row["tensor"]) for row in findings(out)] == [("P1", "optiq/mtp.safetensors")]


def test_the_weights_that_the_config_names_are_the_model(tmp_path: Path) -> None:
    source, sound = pair(tmp_path)
    (source / "model.safetensors").rename(source / "tuned.safetensors")
    edited(source, lambda c: c.update(transformers_weights="tuned.safetensors"))
    miniature(layers=1).save(tmp_path / "other")
    shutil.copy(tmp_path / "other/model.safetensors", source)
    out = quantize(source, tmp_path / "again", *CT)
    assert read_file(out / "model.safetensors") == read_file(sound / "model.safetensors")
    assert "transformers_weights" not in read_json(out / "config.json")
    (source / "tuned.safetensors").unlink()
    assert "tuned.safetensors" in [row["tensor"] for row in findings(source)]
    assert "tuned.safetensors" in refusal("quantize", source, "-o", tmp_path / "third", *CT)


def test_a_repair_hides_no_lost_tensor(tmp_path: Path) -> None:
    source = miniature().save(tmp_path / "source")
    model = miniature()
    lost = "model.layers.1.input_layernorm.weight"
    del model.tensors[lost]
    out = model.save(tmp_path / "out", shards=2)
    with edit_json(out / INDEX) as index:
        index["weight_map"][lost] = index["weight_map"]["lm_head.weight"]
    assert lost in refusal("check", out, "--fix", "-o", tmp_path / "mended")
    assert bitmill_json("check", out, "--source", source, "--fix", "-o", tmp_path / "mended")["repairs"]


def test_shards_whose_index_the_config_names(tmp_path: Path) -> None:
    model = miniature().save(tmp_path / "model", shards=2)
    (model / INDEX).rename(model / "tuned.safetensors.index.json")
    write_file(model / "model.safetensors", {"stale": Tensor.of(np.ones(2))})
    edited(model, lambda c: c.update(transformers_weights="tuned.safetensors.index.json"))
    assert [row["tensor"] for row in findings(model)] == ["model.safetensors"]  # vLLM would read it too
    out = quantize(model, tmp_path / "out", "--format", "dense")
    assert read_file(out / "model.safetensors") == miniature().tensors


@pytest.mark.parametrize("foreseen", [True, False])
def test_a_copy_with_errors_is_written_only_if_allowed(tmp_path: Path, foreseen: bool) -> None:
    source, out = pair(tmp_path, "--format", "gptq", "--scheme", "int4-g32")
    (out / "LICENSE").write_text("terms")
    with edit_tensors(out) as tensors:
        tensors["model.layers.0.mlp.up_proj.scales"].raw[0, 0] = np.nan
    job = ("check", out, *(() if foreseen else ("--source", source)), "--fix", "-o")
    result = bitmill_json(*job, tmp_path / "refused", status=1)
    assert result["remaining"] and result["output"] is None and not (tmp_path / "refused").exists()
    assert "--allow-unsound" in bitmill(*job, tmp_path / "refused", status=1).stdout
    (tmp_path / "used").mkdir()
    (tmp_path / "used/notes.txt").write_text("mine")
    bitmill(*job, tmp_path / "used", "--force", status=1)
    assert {path.name for path in (tmp_path / "used").iterdir()} - {"LICENSE", "README.md"} == {"notes.txt"}
    assert bitmill_json(*job, tmp_path / "allowed", "--allow-unsound")["unsound"]
    assert bitmill_json("check", tmp_path / "allowed", status=1)["errors"]


def test_mlx_gets_rope_under_the_keys_that_it_reads(tmp_path: Path) -> None:
    """Also in AWQ, and when an output without them is converted."""
    source, old = pair(tmp_path, "--format", "mlx")
    for folder in (source, old):
        with edit_json(folder / "config.json") as config:
            config.pop("rope_theta", None)
            config["rope_parameters"] = YARN | {"rope_theta": 5e5}
    bitmill("convert", old, "-o", tmp_path / "new", "--format", "mlx")
    for folder in (tmp_path / "new", quantize(source, tmp_path / "awq", "--format", "awq", "--runtime", "mlx")):
        config = read_json(folder / "config.json")
        assert (config["rope_theta"], config["rope_scaling"]["type"], config["rope_scaling"]["factor"]) == (
            5e5,
            "yarn",
            4,
        )
        assert findings(folder, "--source", source) == []
