"""`--effort high`: what training gains in each kind of scheme, what it never loses, and going on after a kill."""

import json
import re
import signal
from pathlib import Path

import numpy as np
import pytest

from support.command import BITMILL, bitmill_json, execute, peak_memory, quantize, refusal, tool
from support.decoding import decode_folder
from support.folders import contents
from support.forward import lively_model
from support.text import byte_level_tokenizer
from support.tuning import damage, recorded_work, text_options

TRAINING = "bitmill.training.partial"
NORM = "model.layers.1.input_layernorm.weight"
long = pytest.mark.long


@pytest.mark.unsanitized
@pytest.mark.parametrize("blocks", [1, 2])
def test_training_lessens_the_damage_on_other_text(tmp_path: Path, blocks: int) -> None:
    model = lively_model()
    settings = ["--format", "mlx", "--bits", 2, *text_options(tmp_path, 16)]
    normal = quantize(model.save(tmp_path / "source"), tmp_path / "normal", *settings)
    settings += ["--effort", "high", "--train-layers", 2 // blocks]
    result = bitmill_json("quantize", tmp_path / "source", "-o", tmp_path / "high", *settings)
    assert (result["effort"], result["training"]["blocks"]) == ("high", blocks)
    assert damage(model, tmp_path / "high") < 0.95 * damage(model, normal)
    assert contents(tmp_path / "high").keys() == contents(normal).keys()
    assert not np.array_equal(decode_folder(tmp_path / "high")[NORM], model.tensors[NORM].values)
    checked = bitmill_json("check", tmp_path / "high", "--source", tmp_path / "source")
    assert [finding["severity"] for finding in checked["findings"] if finding["kind"] == "T1"] == ["warning"]


@pytest.mark.parametrize(
    ("family", "how"),
    [
        ("mixtral", "gptq --bits 2 --group-size 32"),
        pytest.param("llama", "modelopt --scheme nvfp4", marks=long),
        pytest.param("llama", "compressed-tensors --scheme uint3-g64 --set *.q_proj=fp8-block", marks=long),
        pytest.param("llama", "modelopt --scheme nvfp4-a4 --kv-cache fp8", marks=long),
        pytest.param("llama", "awq --dtype f16", marks=long),
        pytest.param("llama", "compressed-tensors --scheme mxfp4", marks=long),
        pytest.param("llama", "mlx --bits 2 --set *.up_proj=affine2-g64:decoded", marks=long),
        pytest.param("gpt_oss", "mxfp4", marks=long),
    ],
)
def test_the_output_is_the_model_that_was_trained(tmp_path: Path, family: str, how: str) -> None:
    """`quality` is of the finished output, read back like any other model."""
    settings = ["--format", *how.split(), *text_options(tmp_path, 12), "--allow-unsound", "--effort", "high"]
    result = bitmill_json("quantize", lively_model(family).save(tmp_path / "source"), "-o", tmp_path / "out", *settings)
    assert result["quality"]["kl"] == pytest.approx(result["training"]["kl_after"], rel=1e-3)
    gain = result["training"]["kl_before"] - result["training"]["kl_after"]
    assert gain > 0 if "--bits 2" in how else gain >= 0  # so little text need not help wider schemes


@pytest.mark.parametrize("preset", ["Q2_K", pytest.param("IQ4_XS", marks=long), pytest.param("Q4_0", marks=long)])
def test_training_in_gguf(tmp_path: Path, preset: str) -> None:
    model = lively_model()
    model.config["eos_token_id"] = 0
    source = model.save(tmp_path / "source")
    (source / "tokenizer.json").write_text(json.dumps(byte_level_tokenizer()))
    settings = ["--scheme", preset, *text_options(tmp_path, 12), "--effort", "high"]
    result = bitmill_json("quantize", source, "-o", tmp_path / "model.gguf", *settings)
    assert result["quality"]["kl"] == pytest.approx(result["training"]["kl_after"], rel=1e-3)
    gain = result["training"]["kl_before"] - result["training"]["kl_after"]
    assert gain > 0 if preset == "Q2_K" else gain >= 0
    assert bitmill_json("check", tmp_path / "model.gguf", "--source", source)["errors"] == 0


def test_training_that_does_not_pay_leaves_normals_bytes(tmp_path: Path) -> None:
    source, text = lively_model().save(tmp_path / "source"), text_options(tmp_path, 1, 4)
    settings = ["--format", "mlx", "--bits", 8, *text]
    result = bitmill_json("quantize", source, "-o", tmp_path / "high", *settings, "--effort", "high")
    assert result["training"]["kl_after"] == result["training"]["kl_before"]
    normal = quantize(source, tmp_path / "normal", *settings)
    assert contents(tmp_path / "high")["model.safetensors"] == contents(normal)["model.safetensors"]


@pytest.mark.parametrize("more", [[], ["--target-bpw", 4]])
def test_training_needs_text_to_hold_out(tmp_path: Path, more: list[object]) -> None:
    command = ["quantize", lively_model().save(tmp_path / "source"), "-o", tmp_path / "out", "--format", "mlx", *more]
    assert "fewer --windows" in refusal(*command, *text_options(tmp_path, 4, spare=0), "--effort", "high", status=2)
    assert not (tmp_path / "out").exists()


@pytest.mark.unsanitized
@pytest.mark.parametrize("shares", [[0.55], pytest.param([0.4, 0.7, 0.85, 0.93, 0.96, 0.98, 0.995], marks=long)])
def test_a_kill_in_training_changes_nothing(tmp_path: Path, shares: list[float]) -> None:
    source = lively_model().save(tmp_path / "source")
    settings = ["--format", "mlx", "--bits", 2, "--train-layers", 1, *text_options(tmp_path, 6)]
    options = [f"{str(name)[2:]}={value}" for name, value in zip(settings[::2], settings[1::2], strict=True)]
    calls = int(execute(tool("mishap_tool"), "kill", 10**9, source, tmp_path / "whole", "effort=high", *options).stdout)
    for share in shares:
        output = tmp_path / str(share)
        words = ["kill", int(calls * share), source, output, "effort=high", *options]
        execute(tool("mishap_tool"), *words, status=-signal.SIGKILL)
        recorded = any(recorded_work(output / TRAINING))  # the file goes as the folder is finished
        assert recorded or share != 0.55
        if (output / "bitmill.unfinished").exists():  # the last call flushes a folder that is finished already
            result = bitmill_json("quantize", source, "-o", output, *settings)
            assert (result["resumed"], result["effort"]) == (True, "high")
            assert not recorded or result["training"]["kl_after"] < result["training"]["kl_before"]
        assert contents(output).keys() == contents(tmp_path / "whole").keys()
        assert contents(output)["model.safetensors"] == contents(tmp_path / "whole")["model.safetensors"]


@long
@pytest.mark.unsanitized
def test_training_keeps_to_the_least_memory_that_it_asks_for(tmp_path: Path) -> None:
    command = ["quantize", lively_model("mixtral").save(tmp_path / "source"), "--format", "mlx", "--bits", 2]
    command += [*text_options(tmp_path, 6, 256, spare=2), "--effort", "high", "--threads", 2]
    least = re.findall(r"pass --memory (\d+)MiB", refusal(*command, "-o", tmp_path / "none", "--memory", "16MiB"))[0]
    assert peak_memory(BITMILL, *command, "-o", tmp_path / "tight", "--memory", f"{least}MiB") <= int(least) << 20
    bitmill_json(*command[:-1], 3, "-o", tmp_path / "roomy")
    assert contents(tmp_path / "tight") == contents(tmp_path / "roomy")
