"""imatrix files in both directions, against llama-imatrix and llama-quantize themselves."""

import json
from pathlib import Path

import gguf
import numpy as np
import pytest

from support.command import bitmill, execute, quantize
from support.forward import lively_model
from support.llama import ask, llama_cpp
from support.tensors import Array, read_folder
from support.text import byte_level_tokenizer

WINDOWS, WINDOW = 2, 64


def means(path: Path) -> dict[str, Array]:
    tensors = {tensor.name: np.atleast_2d(tensor.data) for tensor in gguf.GGUFReader(path).tensors}
    names = [name.removesuffix(".counts") for name in tensors if name.endswith(".counts")]
    return {name: tensors[f"{name}.in_sum2"] / np.maximum(tensors[f"{name}.counts"], 1) for name in names}


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_each_side_takes_the_others(tmp_path: Path, family: str) -> None:
    made = lively_model(family)
    made.config["eos_token_id"] = 1
    source, model, text = made.save(tmp_path / "source"), tmp_path / "model.gguf", tmp_path / "text.txt"
    (source / "tokenizer.json").write_text(json.dumps(byte_level_tokenizer()))
    bitmill("quantize", source, "-o", model, "--scheme", "f32")
    text.write_text(Path(__file__).with_name("passage.txt").read_text()[:1500])
    programs, theirs, legacy, ours = llama_cpp() / "bin", *(tmp_path / name for name in ("a.gguf", "a.dat", "b.gguf"))
    sizes = ["-c", WINDOW, "-b", WINDOW, "--chunks", WINDOWS, "-t", 1, "--no-ppl", "--no-escape", "--process-output"]
    execute(programs / "llama-imatrix", "-m", model, "-f", text, "-o", theirs, *sizes)
    execute(
        programs / "llama-imatrix", "-m", model, "--in-file", theirs, "-o", legacy, "--output-format", "dat", "-t", 1
    )

    ids = ask(model, [text.read_text()])["tokens"][0][: WINDOWS * WINDOW]
    (tmp_path / "ids.jsonl").write_text(json.dumps({"input_ids": ids}))
    bitmill("calibrate", source, "-o", ours, "--text", tmp_path / "ids.jsonl", "--windows", WINDOWS, "--window", WINDOW)
    found, expected = means(ours), means(theirs)
    assert found.keys() == expected.keys()
    for name, values in expected.items():  # its cache is F16, so a near tie in a router may fall either way
        assert np.median(np.abs(found[name] - values) / (values + 1e-20)) < 0.01, name
    execute(programs / "llama-quantize", "--imatrix", ours, model, tmp_path / "small.gguf", "Q2_K_S", 1)  # needs one

    def codes(label: str, *options: object) -> Array:
        folder = quantize(source, tmp_path / label, "--format", "gptq", *options)
        return read_folder(folder)["model.layers.0.self_attn.q_proj.qweight"].values

    own = codes("own", "--stats", ours)
    assert np.mean(codes("theirs", "--stats", theirs) != own) < 0.01
    assert np.mean(codes("legacy", "--stats", legacy) != own) < 0.01
    assert np.mean(codes("blind", "--rounding", "search") != own) > 0.1
