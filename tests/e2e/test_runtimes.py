"""--runtime and --tp refuse what would not load, and what they advise instead does."""

import re
from pathlib import Path

import pytest

from support.command import bitmill_json, refusal
from support.models import make_model


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("llama", "--runtime vllm --format gptq --bits 3", "int3-g128"),
        ("llama", "--runtime vllm --format gptq --scheme uint4-g128", "uint4-g128"),
        ("llama", "--runtime vllm --format mlx", "the format mlx"),
        ("llama", "--runtime vllm --format autoround --group-size 16", "int4-g16"),
        ("llama", "--runtime vllm --format gptq --set attention=int3-g128", "int3-g128"),
        ("llama", "--runtime vllm --set head=fp8-block", "the head"),
        ("llama", "--runtime vllm --tp 4", "multiple of 128"),
        ("llama", "--runtime vllm --tp 3", "attention heads"),
        ("llama", "--runtime sglang --format modelopt --scheme fp8-channel", "SGLang 1.0 does not load"),
        ("llama", "--runtime transformers --format modelopt", "the format modelopt"),
        ("llama", "--runtime transformers --format gptq --set attention=int8-g128", "one scheme"),
        ("llama", "--runtime transformers --format gptq --set *.1.*.o_proj=keep", "o_proj"),
        ("llama", "--runtime mlx --format gptq", "the format gptq"),
        ("qwen3_moe", "--runtime vllm --scheme fp8-channel:a16", "routed experts"),
        ("qwen3_moe", "--runtime vllm --scheme fp8-block --set attention=keep --tp 2", "384"),
        ("qwen3_moe", "--runtime vllm --format modelopt --scheme fp8-block", "routed experts"),
        ("mixtral", "--runtime vllm --set router=int8-g128", "the router"),
        ("qwen3_moe", "--runtime vllm --scheme int4-channel", "routed experts"),
        ("qwen3_moe", "--format gptq --bits 3", "int3-g128"),
        ("gpt2", "--format modelopt", "transposes"),
        ("llama4", "--format autoround", "reports nothing"),
        ("qwen3_moe", "--runtime transformers --format awq", "routed experts"),
        ("qwen3_moe", "--runtime transformers --scheme nvfp4", "routed experts"),
        ("granitemoe", "--runtime transformers --format compressed-tensors", "stacked"),
        ("qwen3_moe", "--runtime transformers --scheme fp8-block", "routed experts"),
        ("qwen3_moe", "--runtime transformers --format compressed-tensors --scheme uint4-g128", "routed experts"),
        ("qwen3_moe", "--runtime transformers --set expert=bf16", "stay in floats"),
        ("gpt_oss", "--runtime transformers --format autoround", "wrong order"),
    ],
)
def test_a_refusal_names_the_cause_and_a_plan_that_loads(tmp_path: Path, family: str, options: str, cause: str) -> None:
    source = make_model(family).save(tmp_path / "source")
    message = refusal("quantize", source, "-o", tmp_path / "out", *options.split())
    assert cause in message, message
    assert not (tmp_path / "out").exists()
    advice = re.search(r"this would load: (.*) \(--allow-unsound", message)
    assert advice, message
    for choice in advice[1].split(", or "):
        replaced = "--bits|--group-size|--scheme" if re.search("--scheme|--format dense", choice) else "--nothing"
        replaced += "|--format" * ("--format" in choice) + "|--tp" * ("--tp" in choice)
        advised = (*re.sub(rf"({replaced}) \S+", "", options).split(), *choice.split())
        assert "unsound" not in bitmill_json("plan", source, *advised)


@pytest.mark.parametrize(
    ("family", "options", "format_name"),
    [
        ("llama", "--runtime vllm --tp 2", "compressed-tensors"),
        ("llama", "--runtime mlx --bits 3", "mlx"),
        ("qwen3_moe", "--runtime vllm --bits 3 --set attention=int6-g128", "compressed-tensors"),
        ("qwen3_moe", "--runtime vllm --format autoround --tp 2", "autoround"),  # experts fall back to groups of 64
        ("qwen3_moe", "--runtime sglang --format modelopt --set attention=fp8", "modelopt"),
        ("granitemoe", "--runtime transformers --format autoround --bits 3", "autoround"),
        ("granitemoe", "--runtime transformers", "autoround"),
        ("granitemoe", "--runtime transformers --set expert=bf16", "compressed-tensors"),
        ("gpt2", "--runtime transformers", "autoround"),
        ("llama4", "--runtime transformers", "compressed-tensors"),
    ],
)
def test_what_loads_is_accepted(tmp_path: Path, family: str, options: str, format_name: str) -> None:
    plan = bitmill_json("plan", make_model(family).save(tmp_path), *options.split())
    assert plan["format"] == format_name and "unsound" not in plan


def test_without_a_runtime_another_of_the_formats_may_load_it(tmp_path: Path) -> None:
    source = make_model().save(tmp_path / "source")
    result = bitmill_json("quantize", source, "-o", tmp_path / "out", "--format", "gptq", "--bits", "3")
    assert any("vLLM 0.36 does not load" in warning for warning in result["warnings"])
    assert result["load_command"].startswith("transformers chat")


def test_without_a_runtime_each_that_does_not_load_it_is_named(tmp_path: Path) -> None:
    plan = bitmill_json("plan", make_model("qwen3_moe").save(tmp_path), "--format", "awq")
    assert "unsound" not in plan
    for runtime in ("transformers", "mlx-lm"):
        assert any(runtime in note and "routed experts" in note for note in plan["notes"])


def test_gptqs_general_setting_is_that_of_the_experts(tmp_path: Path) -> None:
    options = ("--format", "gptq", "--scheme", "int8-g64", "--set", "expert=int4-g32")
    manifest = bitmill_json("plan", make_model("qwen3_moe").save(tmp_path), *options)["manifest"]
    assert (manifest["bits"], manifest["group_size"]) == (4, 32)
