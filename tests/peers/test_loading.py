"""Real runtimes load bitmill's output, and compute what its tensors say.

Loading alone proves little, so each token's log-probability is held against that of the independently decoded weights,
and on real models the perplexity against the source's and the vendor's.
"""

from functools import cache
from pathlib import Path

import numpy as np
import pytest

from peers.runtimes import RUNTIMES, as_decoded, in_vllm, perplexity, tokenize
from peers.vendors import vendor_output
from support.command import bitmill_json, quantize
from support.models import VOCABULARY, make_model
from support.tensors import read_folder, write_file

JOBS = {
    "mlx": "--format mlx",
    "mlx-mixed": "--format mlx --set *.down_proj=affine6-g32 --set *.0.self_attn.*=mxfp8 --set *.1.*.k_proj=keep",
    "autoround": "--format autoround --group-size 64",
    "autoround-mixed": "--format autoround --group-size 64 --set attention=int8-g32 --set *.1.*.o_proj=keep",
    "gptq": "--format gptq --group-size 64",
    "gptq-8": "--format gptq --bits 8 --group-size 64",
    "gptq-mixed": "--format gptq --group-size 64 --set attention=int8-g32 --set *.1.*.o_proj=keep",
    "awq": "--format awq --group-size 64",
    "ct": "--format compressed-tensors --group-size 64",
    "ct-8": "--format compressed-tensors --scheme int8-g64",
    "ct-fp8": "--format compressed-tensors --scheme fp8-channel",
    "ct-nvfp4": "--format compressed-tensors --scheme nvfp4",
    "ct-mixed": "--format compressed-tensors --group-size 64 --set attention=int8-g64 --set *.1.*.o_proj=nvfp4",
    "modelopt": "--format modelopt",
    "modelopt-a4": "--format modelopt --scheme nvfp4-a4 --windows 2 --window 64",
    "modelopt-fp8": "--format modelopt --scheme fp8 --windows 2 --window 64",
    "modelopt-mixed": "--format modelopt --set attention=fp8 --set *.1.*.o_proj=keep --windows 2 --window 64",
}
VENDORS = {
    ("smol", "mlx"): ("mlx-lm", "4"),
    ("smol", "autoround"): ("auto-round", "model_free-4"),
    ("smol", "awq"): ("auto-round", "auto_awq-4"),
    ("smol", "ct"): ("llmcompressor", "W4A16"),
    ("smol", "modelopt"): ("nvidia-modelopt", "W4A16_NVFP4"),
    ("granite", "autoround"): ("auto-round", "auto_round-4"),
    ("granite", "ct"): ("llmcompressor", "W4A16"),
    ("granite", "modelopt"): ("nvidia-modelopt", "W4A16_NVFP4"),
}
FOR_VLLM = " ".join(job for job in JOBS if not job.startswith("mlx"))

# MLX is very slow on a CPU.
TOKENS = {"mlx": 48, "transformers": 128, "vllm": 128}


def cases(runtime: str, model: str, quick: str = "", long: str = "") -> list[object]:
    return [
        *((runtime, model, job) for job in quick.split()),
        *(pytest.param(runtime, model, job, marks=pytest.mark.long) for job in long.split()),
    ]


def allowed_gap(runtime: str, job: str) -> float:
    """In mean absolute log-probability, as a share of its spread over the tokens."""
    if runtime != "transformers":
        return 0.001
    # It computes in F16, in BF16, or on FP8 activations.
    return 0.1 if job == "ct-fp8" else 0.04 if job.startswith("ct") else 0.01


def load(runtime: str, source: Path, job: str, output: Path, tokens: list[int]) -> float:
    return compare(runtime, source, job, quantize(source, output, *JOBS[job].split()), tokens)


def compare(runtime: str, source: Path, job: str, output: Path, tokens: list[int]) -> float:
    """Returns the perplexity."""
    found, expected = RUNTIMES[runtime](output, tokens), as_decoded(output, source, tokens)
    gap = np.abs(found - expected).mean() / expected.std()
    print(f"\n{runtime} {job}: gap {gap:.5f}, perplexity {perplexity(found):.3f}")
    assert gap < allowed_gap(runtime, job)
    return perplexity(found)


@cache
def decoded_perplexity(checkpoint: Path, source: Path, count: int) -> float:
    return perplexity(as_decoded(checkpoint, source, tokenize(source, count)))


@pytest.mark.parametrize(
    ("runtime", "model", "job"),
    [
        *cases("mlx", "smol", "mlx", "mlx-mixed"),
        *cases("mlx", "granite", long="mlx"),
        *cases("transformers", "smol", "autoround ct-mixed", "autoround-mixed gptq gptq-8 awq ct ct-8 ct-fp8 ct-nvfp4"),
        *cases("transformers", "granite", long="autoround"),
        *cases("vllm", "smol", long=FOR_VLLM),
        *cases("vllm", "granite", long="autoround ct modelopt modelopt-mixed"),
    ],
)
def test_a_real_model(tmp_path: Path, request: pytest.FixtureRequest, runtime: str, model: str, job: str) -> None:
    source, count = request.getfixturevalue(model), TOKENS[runtime]
    ours = load(runtime, source, job, tmp_path / "out", tokenize(source, count))
    original = decoded_perplexity(source, source, count)
    print(f"source {original:.3f}")
    assert 0.9 * original < ours < 1.6 * original
    if (model, job) in VENDORS:
        theirs = decoded_perplexity(vendor_output(*VENDORS[model, job], source), source, count)
        print(f"vendor {theirs:.3f}")
        assert ours == pytest.approx(theirs, rel=0.03)


@pytest.mark.parametrize(
    ("runtime", "family", "job"),
    [
        *cases("mlx", "llama", "mlx-mixed"),
        *cases("mlx", "qwen3_moe", "mlx mlx-mixed"),
        *cases("mlx", "mixtral", "mlx-mixed"),
        *cases("mlx", "granitemoe", "mlx mlx-mixed"),
        *cases("transformers", "llama", "autoround-mixed gptq ct ct-fp8 ct-nvfp4", "awq"),
        *cases("transformers", "qwen3_moe", "autoround ct ct-8 ct-fp8 ct-mixed"),
        *cases("transformers", "granitemoe", "autoround"),
        *cases("vllm", "qwen3_moe", long=FOR_VLLM),
        *cases("vllm", "mixtral", long="autoround ct-mixed modelopt-mixed"),
        *cases("vllm", "granitemoe", long="gptq awq ct-fp8 ct-nvfp4 modelopt-fp8"),
    ],
)
def test_a_small_model(tmp_path: Path, runtime: str, family: str, job: str) -> None:
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=64).tolist()
    load(runtime, make_model(family).save(tmp_path / "source"), job, tmp_path / "out", tokens)


@pytest.mark.parametrize(
    ("runtime", "family", "job"),
    [
        *cases("mlx", "qwen3_moe", "mlx"),
        *cases("mlx", "granitemoe", "mlx"),
        *cases("vllm", "llama", long="ct ct-nvfp4 autoround modelopt"),
        *cases("vllm", "qwen3_moe", long="ct ct-nvfp4 autoround modelopt-fp8"),
    ],
)
def test_a_plan_fitted_to_a_size(tmp_path: Path, runtime: str, family: str, job: str) -> None:
    source = make_model(family).save(tmp_path / "source")
    options = [*JOBS[job].removesuffix(" --group-size 64").split(), "--runtime", runtime]
    # Against the uniform plan, a size at which the two layers differ.
    growth = {"mlx": 1.3, "modelopt-fp8": 0.9}.get(job, 1.1 if family == "llama" else 1.45)
    target = int(growth * bitmill_json("plan", source, *options)["file_bytes"])
    result = bitmill_json("quantize", source, "-o", tmp_path / "out", *options, "--target-size", target)
    print(*(f"\n{row['role']}: {row['modules']} as {row['scheme']}" for row in result["roles"]))
    main = "mlp" if family == "llama" else "expert"
    assert len({row["scheme"] for row in result["roles"] if row["role"] == main} - {"keep"}) > 1
    compare(runtime, source, job, tmp_path / "out", np.random.default_rng(0).integers(VOCABULARY, size=64).tolist())


@pytest.mark.long
@pytest.mark.parametrize("job", ["autoround", "gptq", "awq", "ct"])
def test_vllms_own_cpu_kernels(tmp_path: Path, smol: Path, job: str) -> None:
    import torch

    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        pytest.skip("vLLM has 4-bit CPU kernels only for AVX-512")
    output, tokens = quantize(smol, tmp_path / "out", *JOBS[job].split()), tokenize(smol, 128)
    expected = perplexity(as_decoded(output, smol, tokens))
    assert perplexity(in_vllm(output, tokens, stock=True)) == pytest.approx(expected, rel=0.03)


@pytest.mark.long
def test_the_vllm_harness_notices_a_lost_expert(tmp_path: Path) -> None:
    """vLLM itself would go on with uninitialised weights."""
    output = quantize(make_model("qwen3_moe").save(tmp_path / "source"), tmp_path / "out", *JOBS["ct"].split())
    kept = {name: tensor for name, tensor in read_folder(output).items() if ".1.mlp.experts.2.up_proj." not in name}
    write_file(output / "new", kept).replace(output / "model.safetensors")
    with pytest.raises(AssertionError, match="w13_weight was not wholly loaded"):
        in_vllm(output, [1, 2, 3])
