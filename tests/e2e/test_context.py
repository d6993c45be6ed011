"""--context and --fit. The caches of real runtimes are in tests/peers/test_caches.py."""

import re
from pathlib import Path
from typing import Any

import pytest

from support.command import bitmill, bitmill_json, refusal
from support.models import make_model, save_hollow

LAYERS, HIDDEN, INNER, KEY_HEADS, HEAD, VOCABULARY = 8, 8192, 28672, 2, 128, 32000
TOKEN_BYTES = LAYERS * 2 * KEY_HEADS * HEAD * 2


def save_large(folder: Path, **config: Any) -> Path:
    """Seven billion parameters, and no data."""
    square, keys = (HIDDEN, HIDDEN), (KEY_HEADS * HEAD, HIDDEN)
    layer = {"self_attn.q_proj": square, "self_attn.k_proj": keys, "self_attn.v_proj": keys, "self_attn.o_proj": square}
    layer |= {"mlp.gate_proj": (INNER, HIDDEN), "mlp.up_proj": (INNER, HIDDEN), "mlp.down_proj": (HIDDEN, INNER)}
    layer |= {"input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,)}
    shapes = {
        f"model.layers.{number}.{name}.weight": shape for number in range(LAYERS) for name, shape in layer.items()
    }
    shapes |= dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), (VOCABULARY, HIDDEN))
    sizes = {"num_hidden_layers": LAYERS, "hidden_size": HIDDEN, "intermediate_size": INNER, "vocab_size": VOCABULARY}
    sizes |= {"num_attention_heads": 64, "num_key_value_heads": KEY_HEADS, "max_position_embeddings": 1 << 17}
    return save_hollow(folder, shapes | {"model.norm.weight": (HIDDEN,)}, **{"model_type": "llama"} | sizes | config)


@pytest.fixture(scope="module")
def large(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return save_large(tmp_path_factory.mktemp("large") / "model")


@pytest.mark.parametrize(
    ("options", "tokens", "share"),
    [
        ("--runtime mlx --context 1000", 1024, 1),
        ("--runtime vllm --context 1000", 1008, 1),
        ("--runtime transformers --context 1000", 1000, 1),
        ("--runtime vllm --context 32k --tp 2", 32768, 2),
        ("--runtime vllm --context 32k --tp 8", 32768, KEY_HEADS),
        ("--runtime vllm --context 32k --kv-cache fp8", 32768, 2),
    ],
)
def test_the_cache_of_each_gpu(large: Path, options: str, tokens: int, share: int) -> None:
    assert bitmill_json("plan", large, *options.split())["kv_cache_bytes"] == tokens * TOKEN_BYTES // share


def test_a_window_counts_only_where_the_runtime_keeps_it_short(tmp_path: Path) -> None:
    model = save_large(tmp_path / "model", model_type="mistral", sliding_window=4096)
    parts = {
        runtime: bitmill_json("plan", model, "--runtime", runtime, "--context", "32k")["kv_cache_parts"]
        for runtime in ("mlx", "vllm")
    }
    assert parts == {"mlx": {"full": 32768 * TOKEN_BYTES}, "vllm": {"windowed": (4096 + 16) * TOKEN_BYTES}}


@pytest.mark.parametrize(
    ("options", "size", "reserved"),
    [
        ("--runtime mlx", 9e9, 3e9),
        ("--runtime vllm", 10e9, 0.8e9 + 2**31),
        ("--runtime vllm --tp 4", 5e9, 0.4e9 + 2**31),
        ("--runtime sglang --tp 2", 6e9, 1.2e9 + 2**30),
    ],
)
def test_all_together_fill_the_memory(large: Path, options: str, size: float, reserved: float) -> None:
    plan = bitmill_json("plan", large, *options.split(), "--fit", int(size), "--context", 65536)
    account = plan["runtime_memory"]
    assert account["reserved_bytes"] == pytest.approx(reserved, abs=1)
    assert 1 <= account["weight_bytes"] * account["gpus"] / plan["file_bytes"] + 1e-6 < 1.02
    total = account["weight_bytes"] + plan["kv_cache_bytes"] + account["work_bytes"] + account["reserved_bytes"]
    assert 0.98 * size < total == account["total_bytes"] <= size


def test_a_refusal_names_the_least_memory_that_would_do(large: Path) -> None:
    options = ("plan", large, "--format", "mlx", "--context", "128k", "--fit")
    message = refusal(*options, "2GB")
    assert "the KV cache 1.07 GB" in message
    least = int(re.findall(r"It needs ([\d,]+) bytes", message)[0].replace(",", ""))
    bitmill(*options, least)
    refusal(*options, least - 10)


def test_the_summary_states_each_allowance(large: Path) -> None:
    result = bitmill("plan", large, "--runtime", "vllm", "--tp", 2, "--fit", "8GB")
    account = result.stdout[result.stdout.index("Memory in vLLM") :]
    assert all(words in account for words in ("8,192 tokens", "each of 2 GPUs", "--gpu-memory-utilization", "of 8"))
    assert max(map(len, account.splitlines())) <= 80
    assert "with no --context" in result.stderr


def test_the_load_command_has_the_context(tmp_path: Path) -> None:
    options = ("--runtime", "vllm", "--fit", "24GB", "--context", 100)
    result = bitmill_json("quantize", make_model().save(tmp_path / "model"), "-o", tmp_path / "out", *options)
    assert "--max-model-len 100" in result["load_command"]
    assert 8 < result["bits_per_weight"] < 16, "floats would fit, and it is quantized all the same"


def test_what_cannot_be_counted_is_refused(large: Path, tmp_path: Path) -> None:
    novel = save_large(tmp_path / "model", model_type="novel")
    assert "--target-size" in refusal("plan", novel, "--format", "mlx", "--fit", "24GB")
    assert "--family" in refusal("plan", novel, "--format", "mlx", "--context", 100)
    assert "--target-size" in refusal("plan", large, "--runtime", "transformers", "--fit", "24GB")
    assert "only one" in refusal("plan", large, "--format", "mlx", "--fit", "9GB", "--target-size", "5GB", status=2)
    for context in ("0", "k", "1.5k", "2000m"):
        assert "--context" in refusal("plan", large, "--format", "mlx", "--context", context, status=2)
