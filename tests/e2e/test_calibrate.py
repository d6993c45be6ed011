"""`calibrate` and its file, against a forward pass in numpy."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pytest

from support.command import bitmill, bitmill_json, quantize, refusal
from support.forward import Forward, lively_model, save_ids
from support.models import EXPERTS, LAYERS
from support.tensors import Array, Tensor, read_file, read_folder, read_header, write_file


def figures(name: str, inputs: list[Array], stacked: bool) -> dict[str, Array]:
    squares = np.array([(x**2).sum(0) / max(len(x), 1) for x in inputs])
    peaks = np.array([np.abs(x).max(initial=0) for x in inputs])
    return {f"{name}.mean_square": squares if stacked else squares[0], f"{name}.peak": peaks}


def expected_statistics(forward: Forward) -> dict[str, Array]:
    expected: dict[str, Array] = {}
    for module, inputs in forward.inputs.items():
        expected |= {} if ".experts." in module else figures(module, [inputs], stacked=False)
    for layer, (keys, values) in enumerate(forward.cached):
        expected[f"layers.{layer}.key_peak"] = np.abs(keys).max()[None]
        expected[f"layers.{layer}.value_peak"] = np.abs(values).max()[None]
        for kind, leaf in (("input", "w1"), ("inner", "w2")) if forward.config["model_type"] == "mixtral" else ():
            each = [forward.inputs[f"model.layers.{layer}.block_sparse_moe.experts.{e}.{leaf}"] for e in range(EXPERTS)]
            expected |= figures(f"layers.{layer}.experts.{kind}", each, stacked=True)
            expected[f"layers.{layer}.experts.tokens"] = np.array([len(x) for x in each])
            added = [forward.added[f"model.layers.{layer}.block_sparse_moe.experts.{e}"] for e in range(EXPERTS)]
            expected[f"layers.{layer}.experts.saliency"] = np.array([[(y**2).sum() / max(len(y), 1)] for y in added])
    return expected


@pytest.mark.parametrize(("family", "windows", "window"), [("llama", 3, 70), ("mixtral", 5, 70), ("mixtral", 1, 2)])
def test_the_file_holds_what_the_page_says(tmp_path: Path, family: str, windows: int, window: int) -> None:
    model, output = lively_model(family), tmp_path / "new/statistics.safetensors"
    forward = Forward.of(model)
    forward.run(save_ids(tmp_path / "text.jsonl", windows, window))
    text = ["--text", tmp_path / "text.jsonl", "--windows", windows, "--window", window]
    result = bitmill_json("calibrate", model.save(tmp_path / "my-model"), "-o", output, *text)

    found, expected = read_file(output), expected_statistics(forward)
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(found[name].values, values, rtol=1e-3, atol=1e-9, err_msg=name)
    metadata = {"format": "bitmill-statistics", "version": "1", "model": "my-model", "model_type": family}
    written = read_header(output)[0]["__metadata__"]
    assert len(written.pop("fingerprint")) == 16
    assert written == metadata | {"tokens": str(windows * window)}
    assert [path.name for path in output.parent.iterdir()] == [output.name]
    if family == "mixtral":
        counts = np.array([expected[f"layers.{layer}.experts.tokens"] for layer in range(LAYERS)])
        assert result["experts"]["with_no_tokens"] == (counts == 0).sum()
        assert result["experts"]["with_few_tokens"] == ((counts > 0) & (counts < 64)).sum()
        assert bool(result["warnings"]) == (counts.min() < 64)


def test_with_no_text_the_model_writes_the_same_each_time(tmp_path: Path) -> None:
    command = ["calibrate", lively_model("mixtral").save(tmp_path / "model"), "--windows", 4, "--window", 24]
    assert "model's own text" in bitmill(*command, "-o", tmp_path / "a", "--threads", 1).stdout
    bitmill(*command, "-o", tmp_path / "b", "--threads", 3)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


@pytest.mark.unsanitized
def test_a_model_that_does_not_fit_asks_for_text(smol: Path, tmp_path: Path) -> None:
    assert "pass --text FILE" in refusal("calibrate", smol, "-o", tmp_path / "out", "--memory", "400MiB")
    assert not list(tmp_path.iterdir())


def test_only_statistics_are_replaced_and_only_by_force(tmp_path: Path) -> None:
    model = lively_model().save(tmp_path / "model")
    command = ["calibrate", model, "--windows", 1, "--window", 8, "-o"]
    bitmill(*command, tmp_path / "out")
    assert "--force" in refusal(*command, tmp_path / "out")
    bitmill(*command, tmp_path / "out", "--force")
    weights = (model / "model.safetensors").read_bytes()
    (tmp_path / "other.safetensors").write_bytes(weights)
    for path, reason in (("model/model.safetensors", "never written to"), ("other.safetensors", "no statistics file")):
        assert reason in refusal(*command, tmp_path / path, "--force")
        assert (tmp_path / path).read_bytes() == weights


# ---- Reading the file back ----

Edit = Callable[[dict[str, Tensor], dict[str, str]], object]
SQUARES, COUNTS = "model.layers.0.self_attn.q_proj.mean_square", "layers.0.experts.tokens"


def edited_statistics(folder: Path, edit: Edit) -> list[object]:
    """The command that quantizes a model under its own statistics, changed by `edit`."""
    model, path = lively_model("mixtral").save(folder / "model"), folder / "statistics.safetensors"
    save_ids(folder / "text.jsonl", 2, 64)
    bitmill("calibrate", model, "-o", path, "--text", folder / "text.jsonl", "--windows", 2, "--window", 64)
    tensors, metadata = read_file(path), read_header(path)[0]["__metadata__"]
    edit(tensors, metadata)
    return ["quantize", model, "--format", "gptq", "--stats", write_file(folder / "edited.pt", tensors, metadata), "-o"]


@pytest.mark.parametrize(
    ("edit", "complaint"),
    [
        (lambda _, metadata: metadata.pop("format"), "not a statistics file"),
        (lambda _, metadata: metadata.update(version="2"), "version 2"),
        (lambda _, metadata: metadata.update(model_type="llama"), "of a llama model"),
        (lambda tensors, _: tensors.update({SQUARES: Tensor.of(np.ones(128), "F32")}), "needs F32 [256]"),
        (lambda tensors, _: tensors.update({SQUARES: Tensor.of(np.ones(256), "BF16")}), "is BF16"),
        (lambda tensors, _: tensors.update({SQUARES: Tensor.of(np.full(256, np.nan), "F32")}), "a finite number"),
        (lambda tensors, _: tensors.update({SQUARES: Tensor.of(-np.ones(256), "F32")}), "holds -1"),
        (lambda tensors, _: tensors.pop(COUNTS), f"{COUNTS} is missing"),
    ],
)
def test_a_bad_file_is_refused_before_anything_is_written(tmp_path: Path, edit: Edit, complaint: str) -> None:
    assert complaint in refusal(*edited_statistics(tmp_path, edit), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_another_program_need_only_give_some_mean_squares(tmp_path: Path) -> None:
    def keep_one(tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
        for name in tensors.keys() - {SQUARES}:
            del tensors[name]
        for key in metadata.keys() - {"format", "version"}:
            del metadata[key]

    bitmill(*edited_statistics(tmp_path, keep_one), tmp_path / "out")
    searched = quantize(tmp_path / "model", tmp_path / "searched", "--format", "gptq", "--rounding", "search")
    found, expected = read_folder(tmp_path / "out"), read_folder(searched)
    changed = {name.rpartition(".")[0] for name in expected if found[name] != expected[name]}
    assert changed == {SQUARES.rpartition(".")[0]}


def test_statistics_on_the_spot_equal_those_of_a_file(tmp_path: Path) -> None:
    result = bitmill_json(
        *edited_statistics(tmp_path, lambda _, metadata: metadata.update(model="x")), tmp_path / "out"
    )
    assert "a model named x" in " ".join(result["warnings"])
    text = ["--text", tmp_path / "text.jsonl", "--windows", 2, "--window", 64, "--rounding", "weighted"]
    on_the_spot = quantize(tmp_path / "model", tmp_path / "spot", "--format", "gptq", *text)
    assert read_folder(on_the_spot) == read_folder(tmp_path / "out")
