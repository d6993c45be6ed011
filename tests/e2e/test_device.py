"""`--device cuda`, on a sealed stand-in (tests/device/sealed.c), and on a real GPU where the build has the back end."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from support.command import BITMILL, bitmill_json, refusal
from support.decoding import decode_folder
from support.folders import contents
from support.forward import Forward, lively_model, save_ids
from support.models import Model
from support.tensors import read_folder

SEALED = BITMILL.parent / "tests/device"
HAS_GPU = (BITMILL.parent / "libbitmill-cuda.so").exists() and shutil.which("nvidia-smi")
CUDA = ["--device", "cuda"]
QUEUES = ["--threads", "4"]

Variables = dict[str, str]


def sealed(**settings: object) -> Variables:
    if not (SEALED / "libbitmill-cuda.so").exists():
        pytest.skip("this build has no sealed device")
    folders = os.pathsep.join(filter(None, [str(SEALED), os.getenv("LD_LIBRARY_PATH")]))
    return os.environ | {"LD_LIBRARY_PATH": folders} | {f"SEALED_{k.upper()}": str(v) for k, v in settings.items()}


@pytest.fixture(params=["sealed", "gpu"])
def device(request: pytest.FixtureRequest) -> Variables:
    if request.param == "gpu" and not HAS_GPU:
        pytest.skip("it needs a GPU, and a build with -DBITMILL_CUDA=ON")
    return sealed() if request.param == "sealed" else dict(os.environ)


def text_options(folder: Path, windows: int = 24, window: int = 64) -> list[object]:
    save_ids(folder / "text.jsonl", windows + 4, window)
    return ["--text", folder / "text.jsonl", "--windows", windows, "--window", window]


def tuning(folder: Path, model: Model, how: str = "gptq --group-size 32", windows: int = 24) -> list[object]:
    return ["quantize", model.save(folder / "source"), "--format", *how.split(), *text_options(folder, windows)]


def damage(model: Model, output: Path) -> float:
    ids = save_ids(output.parent / "other.jsonl", 8, 64, seed=1)
    p, q = Forward.of(model).run(ids), Forward(model.config, decode_folder(output)).run(ids)
    return float((np.exp(p) * (p - q)).sum(-1).mean())


@pytest.mark.parametrize(
    ("family", "how"),
    [
        ("llama", "gptq --bits 3 --group-size 64"),
        ("llama", "mlx --bits 2 --products f32"),
        ("llama", "compressed-tensors --scheme uint4-channel"),
        ("mixtral", "modelopt"),
        ("mixtral", "modelopt --scheme nvfp4-a4"),
        ("mixtral", "compressed-tensors --scheme mxfp4"),
    ],
)
def test_tuning_does_the_damage_that_it_does_on_the_cpu(
    tmp_path: Path, device: Variables, family: str, how: str
) -> None:
    model = lively_model(family)
    command = tuning(tmp_path, model, how)
    on_cpu = bitmill_json(*command, "-o", tmp_path / "cpu")
    result = bitmill_json(*command, "-o", tmp_path / "out", *CUDA, env=device)
    assert "device" not in on_cpu
    assert result["device"] in " ".join(result["notes"])
    assert result["file_bytes"] == on_cpu["file_bytes"]
    assert damage(model, tmp_path / "out") == pytest.approx(damage(model, tmp_path / "cpu"), rel=0.1)


def test_a_tied_head_does_the_damage_that_it_does_on_the_cpu(tmp_path: Path, device: Variables) -> None:
    model = lively_model(tied=True)
    model.put("model.norm.weight", model.tensors["model.norm.weight"].values / 40)
    command = tuning(tmp_path, model, "mlx --bits 3", windows=8)
    bitmill_json(*command, "-o", tmp_path / "cpu")
    bitmill_json(*command, "-o", tmp_path / "out", *CUDA, env=device)
    assert damage(model, tmp_path / "out") == pytest.approx(damage(model, tmp_path / "cpu"), rel=0.1)


def test_measuring_and_training_agree_with_the_cpu(tmp_path: Path, device: Variables) -> None:
    command = tuning(tmp_path, lively_model("mixtral"), "mlx --target-bpw 3 --effort high --products f32", windows=4)
    on_cpu = bitmill_json(*command, "-o", tmp_path / "cpu")
    result = bitmill_json(*command, "-o", tmp_path / "out", *CUDA, env=device)
    assert result["predicted_kl"] == pytest.approx(on_cpu["predicted_kl"], rel=0.05)
    assert result["training"] == pytest.approx(on_cpu["training"], rel=0.1)


@pytest.mark.parametrize("how", ["gptq --group-size 32", "mlx --target-bpw 4 --effort fast"])
def test_experts_in_several_queues_give_the_bytes_of_one(tmp_path: Path, device: Variables, how: str) -> None:
    command, report = [*tuning(tmp_path, lively_model("mixtral"), how), *CUDA], tmp_path / "report"
    for threads in (1, 6):
        variables = device | {"SEALED_REPORT": str(report)}
        bitmill_json(*command, "-o", tmp_path / str(threads), "--threads", threads, env=variables)
    if str(SEALED) in device.get("LD_LIBRARY_PATH", ""):
        assert int(report.read_text().split()[2]) > 1
    assert contents(tmp_path / "1")["model.safetensors"] == contents(tmp_path / "6")["model.safetensors"]


def test_eval_and_calibrate_agree_with_the_cpu(tmp_path: Path, device: Variables) -> None:
    source, text = lively_model("mixtral").save(tmp_path / "source"), text_options(tmp_path, 4)
    scores = [bitmill_json("eval", source, *text, *more, env=device)["models"][0]["perplexity"] for more in ([], CUDA)]
    assert scores[1] == pytest.approx(scores[0], rel=1e-4)
    for name, more in (("cpu", []), ("cuda", CUDA)):
        (tmp_path / name).mkdir()
        bitmill_json("calibrate", source, "-o", tmp_path / name / "model.safetensors", *text, *more, env=device)
    wanted, found = read_folder(tmp_path / "cpu"), read_folder(tmp_path / "cuda")
    assert found.keys() == wanted.keys()
    for name, tensor in wanted.items():
        np.testing.assert_allclose(found[name].values, tensor.values, rtol=1e-3, err_msg=name)


def test_the_size_of_the_device_changes_no_byte(tmp_path: Path) -> None:
    """With the least that it accepts, no tape stays on the device."""
    command, report = [*tuning(tmp_path, lively_model("mixtral"), windows=96), *CUDA, *QUEUES], tmp_path / "report"
    message = refusal(*command, "-o", tmp_path / "none", env=sealed(memory=2 << 20))
    assert "on the sealed device, which has 2MiB free" in message
    least = int(message.split(" needs ")[-1].split("MiB")[0]) << 20
    held = []
    for name, memory in (("small", least), ("large", 1 << 30)):
        bitmill_json(*command, "-o", tmp_path / name, env=sealed(memory=memory, report=report))
        held.append(int(report.read_text().split()[1]))
    assert held[0] < held[1]
    assert contents(tmp_path / "small")["model.safetensors"] == contents(tmp_path / "large")["model.safetensors"]


def test_a_failure_anywhere_is_reported_and_the_cpu_can_finish_the_job(tmp_path: Path) -> None:
    model = lively_model("mixtral")
    command, report = [*tuning(tmp_path, model, windows=2), *QUEUES], tmp_path / "report"
    bitmill_json(*command, "-o", tmp_path / "whole", *CUDA, env=sealed(report=report))
    calls = int(report.read_text().split()[0])
    for call in [1, *np.linspace(2, 0.7 * calls, 11).astype(int)]:
        output = tmp_path / f"out{call}"
        assert "the GPU failed on purpose" in refusal(*command, "-o", output, *CUDA, env=sealed(fail=call))
        assert not (output / "config.json").exists()
    bitmill_json(*command, "-o", output)
    assert damage(model, output) == pytest.approx(damage(model, tmp_path / "whole"), rel=0.2)


@pytest.mark.parametrize(("wrong", "named"), [("multiply", "matrix products"), ("round", "int4-g64")])
def test_a_device_that_computes_wrongly_is_refused(tmp_path: Path, wrong: str, named: str) -> None:
    message = refusal(*tuning(tmp_path, lively_model()), "-o", tmp_path / "out", *CUDA, env=sealed(wrong=wrong))
    assert f"does not give the CPU's result for {named}" in message
    assert not (tmp_path / "out").exists()


def test_it_is_used_only_when_asked_for_and_of_use(tmp_path: Path) -> None:
    command, broken = tuning(tmp_path, lively_model(), windows=2), sealed(fail=1)
    assert "device" not in bitmill_json(*command, "-o", tmp_path / "tuned", env=broken)
    plain = bitmill_json(*command[:6], "-o", tmp_path / "plain", *CUDA, env=broken)
    assert "--device cuda was not used" in " ".join(plain["notes"])


def test_a_missing_back_end_and_a_low_cap_are_named(tmp_path: Path) -> None:
    command = [*tuning(tmp_path, lively_model(), windows=2), "-o", tmp_path / "out", *CUDA]
    assert "starting the GPU" in refusal(*command, "--memory", "256MiB")
    if not (BITMILL.parent / "libbitmill-cuda.so").exists():
        assert "-DBITMILL_CUDA=ON" in refusal(*command)
