"""`plan --context` against the caches that the runtimes allocate."""

import re
from pathlib import Path

import pytest

from peers.gguf_cases import WRITTEN, tiny, write
from peers.test_gguf_models import NEWER_THAN_THE_BUILD
from peers.tiny_configs import FAMILIES, RUN, variants_long
from peers.tiny_models import tiny_model
from support.command import bitmill_json, execute, quantize
from support.llama import llama_cpp

CONTEXT = 512
NO_MAMBA = "nemotron_h_latent"  # mlx-lm fails on a cache for a Nemotron-H with no such layer
LEEWAY = {
    "mamba": 0.05,  # its first layer widens the residual, and so later inputs, to F32
    "mimo_v2_flash": 0.01,  # the window is one token shorter than in transformers
}


def predicted(model: Path, runtime: str, context: int = CONTEXT) -> int:
    return int(bitmill_json("plan", model, "--runtime", runtime, "--context", context)["kv_cache_bytes"])


def allocated_by_mlx(checkpoint: Path) -> int:
    """After a prompt and one token more. MLX is lazy, so nothing is computed."""
    import mlx.core as mx
    from mlx_lm.models.cache import make_prompt_cache
    from mlx_lm.utils import load_model

    model, _ = load_model(checkpoint, lazy=True)
    cache = make_prompt_cache(model)
    for count in (CONTEXT - 1, 1):
        model(mx.zeros((1, count), mx.int32), cache=cache)
    return sum(layer.nbytes for layer in cache)


@pytest.mark.parametrize(
    "name", variants_long(name for name, case in FAMILIES.items() if case.in_mlx and name != NO_MAMBA)
)
def test_mlx_lm_allocates_what_was_predicted(name: str, tmp_path: Path) -> None:
    model = tiny_model(name)[0]
    output = quantize(model, tmp_path / "out", "--format", "mlx", "--bits", 8, "--group-size", 32)

    assert predicted(model, "mlx") == pytest.approx(allocated_by_mlx(output), rel=LEEWAY.get(name, 0))


QUICK = {"llama", "afmoe", "deepseek_v3", "qwen3_next", "nemotron_h"}
IN_LLAMA_CPP = [
    pytest.param(name, marks=[] if name in QUICK else [pytest.mark.long])
    for name in WRITTEN
    if name in RUN and not name.startswith(NEWER_THAN_THE_BUILD)
]


@pytest.mark.parametrize("name", IN_LLAMA_CPP)
def test_llama_cpp_allocates_what_was_predicted(name: str, tmp_path: Path) -> None:
    """Its log gives each buffer to a hundredth of a MiB."""
    if name == "glm_moe_dsa":
        pytest.skip("bitmill counts the indexer's keys, which the packaged build does not cache")
    model = tiny(name, tmp_path)[0]
    file = write(model, tmp_path / "model.gguf", "--scheme", "f16")
    options = ("-p", 2000, "-n", 0, "-r", 0, "-t", 1, "--no-warmup", "-v", "-fa", 1)  # llama-cli's default
    log = execute(llama_cpp() / "bin/llama-bench", "-m", file, *options).stderr
    sizes = [float(size) for size in re.findall(r"(?:KV|RS) buffer size = *([\d.]+) MiB", log)]
    assert predicted(model, "llama.cpp", 2000) / 2**20 == pytest.approx(sum(sizes), abs=0.0051 * len(sizes))
