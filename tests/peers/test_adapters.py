"""A merged adapter is PEFT's own merge, and the model that PEFT trained, to the rounding of the model's type."""

# ruff: noqa: C408 (settings read better without quotes)

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pytest

from peers import tiny_configs
from peers.tiny_models import _instantiate, tiny_model
from support.command import bitmill, quantize, refusal

SIZES = dict(
    vocab_size=96,
    hidden_size=64,
    intermediate_size=48,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=16,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=2,
    tie_word_embeddings=False,
)
TIED = dict(tie_word_embeddings=True)
MOE = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=24)
LOCAL = dict(num_local_experts=4, num_experts_per_tok=2)
EVERY = dict(target_modules="all-linear")
QUERY = dict(target_modules=["q_proj"])
STACKS = dict(target_modules=["q_proj"], target_parameters=["experts.gate_up_proj", "experts.down_proj"])
ENDS = ["embed_tokens", "lm_head"]
TOWER = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=1, num_attention_heads=2, image_size=28)


@dataclass
class Case:
    model_type: str
    lora: dict[str, Any]
    config: dict[str, Any] = field(default_factory=dict)
    dtype: str = "float32"
    tokens: int = 0  # the vocabulary is resized to this before training
    parts: bool = False  # the adapter makes a tied head differ from the embedding


CASES = {
    "bf16": Case("llama", EVERY, dtype="bfloat16"),
    "f16": Case("llama", EVERY, dtype="float16"),
    "tall and wide": Case("llama", EVERY, dict(intermediate_size=4500)),
    "patterns": Case(
        "llama",
        EVERY
        | dict(
            use_rslora=True,
            rank_pattern={"layers.0.self_attn.q_proj": 2, "proj": 7, r"[kv]_proj": 1},
            alpha_pattern={r"^model\.layers\.1\..*": 3, "down_proj": 40},
        ),
    ),
    "biases": Case("qwen2", QUERY | dict(bias="all", lora_bias=True)),
    "saved modules": Case("llama", QUERY | dict(modules_to_save=[*ENDS, "input_layernorm"]), dtype="bfloat16"),
    "embeddings": Case("llama", dict(target_modules=ENDS), dict(vocab_size=4200)),
    "new tokens": Case("llama", QUERY | dict(modules_to_save=ENDS), tokens=104),
    "new tokens under a LoRA": Case("llama", dict(target_modules=ENDS), tokens=104),
    "trained tokens": Case("llama", QUERY | dict(trainable_token_indices=[7, 3, 90])),
    "tied": Case("llama", EVERY, TIED),
    "tied, new tokens": Case("llama", QUERY | dict(trainable_token_indices=[3, 100]), TIED, tokens=104),
    "tied, trained tokens": Case("llama", QUERY | dict(trainable_token_indices=[3, 9]), TIED),
    "tied, saved head": Case("llama", QUERY | dict(modules_to_save=["lm_head"]), TIED, parts=True),
    "tied, saved embedding": Case("llama", QUERY | dict(modules_to_save=["embed_tokens"]), TIED, parts=True),
    "tied, LoRA on the embedding": Case("llama", dict(target_modules=["embed_tokens"]), TIED, parts=True),
    "tied, LoRA on the head": Case("llama", dict(target_modules=["lm_head"]), TIED, parts=True),
    "kept tied, saved": Case("llama", QUERY | dict(modules_to_save=["embed_tokens"], ensure_weight_tying=True), TIED),
    "kept tied, LoRA": Case("llama", dict(target_modules=["embed_tokens"], ensure_weight_tying=True), TIED),
    "fan in, fan out": Case("gpt2", dict(target_modules=["c_attn", "c_proj", "wpe"], fan_in_fan_out=True), TIED),
    "fused": Case("phi3", EVERY),
    "experts one by one": Case("qwen3_moe", STACKS | dict(alpha_pattern={"experts.down_proj": 5}), MOE),
    "experts by their old names": Case("mixtral", dict(target_modules=["w1", "w2", "w3", "gate"]), LOCAL),
    "experts stacked": Case("granitemoe", STACKS, LOCAL),
    "experts square": Case("qwen3_moe", STACKS, MOE | dict(moe_intermediate_size=32)),
    "experts turned and interleaved": Case("gpt_oss", STACKS, LOCAL | dict(intermediate_size=64)),
    "experts turned": Case("llama4_text", STACKS, LOCAL | dict(intermediate_size_mlp=48, intermediate_size=64)),
    "a tower": Case("llava", dict(target_modules=["q_proj", "fc1", "linear_1", "patch_embedding", "lm_head"])),
}


def loader(model_type: str) -> Any:
    import transformers

    return transformers.AutoModelForImageTextToText if model_type == "llava" else transformers.AutoModelForCausalLM


def train(case: Case, folder: Path) -> Any:
    """Saves a base and an adapter, and gives PEFT's model."""
    import peft
    import torch
    import transformers

    torch.manual_seed(0)
    settings = SIZES | case.config
    if case.model_type == "gpt2":
        settings = dict(n_embd=64, n_layer=2, n_head=4, vocab_size=96, bos_token_id=1, eos_token_id=2)
    if case.model_type == "llava":
        tower = TOWER | dict(model_type="clip_vision_model", patch_size=14)
        settings = dict(text_config=settings | dict(model_type="llama"), vision_config=tower, image_token_index=95)
    config = transformers.AutoConfig.for_model(case.model_type, **settings)
    model = loader(case.model_type).from_config(config, attn_implementation="eager").to(getattr(torch, case.dtype))
    model.save_pretrained(folder / "base")
    model = loader(case.model_type).from_pretrained(folder / "base", attn_implementation="eager")
    if case.tokens:
        model.resize_token_embeddings(case.tokens, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=12, **case.lora)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter) * 0.05)
    model.save_pretrained(folder / "lora")
    return model


@pytest.mark.parametrize("name", CASES)
def test_the_merge_is_pefts(tmp_path: Path, name: str) -> None:
    import torch

    case = CASES[name]
    trained = train(case, tmp_path)
    bitmill("convert", tmp_path / "base", "--adapter", tmp_path / "lora", "--format", "dense", "-o", tmp_path / "out")
    ours, info = loader(case.model_type).from_pretrained(
        tmp_path / "out", attn_implementation="eager", output_loading_info=True
    )
    assert not any(info.values())
    if case.dtype == "float32":
        ids = torch.arange(3, 93).reshape(2, -1)
        with torch.no_grad():
            torch.testing.assert_close(ours(ids).logits, trained(input_ids=ids).logits, atol=2e-5, rtol=1e-4)
    if case.config.get("tie_word_embeddings"):
        assert ours.config.tie_word_embeddings != case.parts
        # PEFT would add each side's change to the one matrix that they share, and warns of that.
        for end in (trained.get_input_embeddings(), trained.get_output_embeddings()):
            if hasattr(end, "lora_A"):
                end.base_layer.weight = torch.nn.Parameter(end.base_layer.weight.detach().clone())
    found, merged = ours.state_dict(), trained.merge_and_unload().state_dict()
    assert found.keys() == merged.keys()
    for key, expected in merged.items():
        summing = torch.finfo(torch.float32).eps * float(expected.abs().max())  # terms may cancel
        torch.testing.assert_close(found[key], expected, rtol=torch.finfo(expected.dtype).eps, atol=summing, msg=key)
    if case.dtype != "float32":  # the sums run in another order, which can tip a rounding
        assert sum((found[key] != merged[key]).sum() for key in merged) < 1e-3 * sum(t.numel() for t in merged.values())


@pytest.mark.parametrize(
    "model_type", ["gemma3", "qwen2_5_vl", "qwen3_vl_moe", "lfm2_moe", "glm5_next", "bailing_hybrid", "deepseek_v4"]
)
def test_modules_that_transformers_renames_are_found(tmp_path: Path, model_type: str) -> None:
    import peft
    import torch

    config = next(case.config for case in tiny_configs.CASES.values() if case.config["model_type"] == model_type)
    if model_type == "bailing_hybrid":
        config = config | dict(q_lora_rank=None)  # transformers' own class has no low-rank query
    model = _instantiate(config)
    model.save_pretrained(tmp_path / "base")
    stacks = [name for name in STACKS["target_parameters"] if any(key.endswith(name) for key in model.state_dict())]
    settings = peft.LoraConfig(r=2, target_modules="all-linear", target_parameters=stacks, init_lora_weights=False)
    trained = peft.get_peft_model(type(model).from_pretrained(tmp_path / "base"), settings)
    trained.save_pretrained(tmp_path / "lora")
    bitmill("convert", tmp_path / "base", "--adapter", tmp_path / "lora", "--format", "dense", "-o", tmp_path / "out")
    found = type(model).from_pretrained(tmp_path / "out").state_dict()
    torch.testing.assert_close(found, trained.merge_and_unload().state_dict(), atol=1e-6, rtol=1e-6)


PACKED = {
    "deepseek_v3-fp8": [],
    "deepseek_v4-fp4": [],
    "gpt_oss-mxfp4": [],
    "deepseek_v3": ["--format", "mlx"],
    "gpt_oss": ["--format", "mlx"],
    "deepseek_v4": ["--format", "mlx"],
    "llama4": ["--runtime", "mlx-vlm"],
    "gpt2": ["--format", "gptq", "--group-size", "32"],
    "granitemoe": ["--format", "autoround", "--group-size", "32"],
}


@pytest.mark.parametrize("name", PACKED)
def test_a_quantized_source_is_merged_as_its_floats_are(tmp_path: Path, name: str) -> None:
    """PEFT's merge into the decoded model is the reference."""
    import peft
    import torch
    import transformers

    source = tiny_model(name)[0]
    source = quantize(source, tmp_path / "packed", *PACKED[name]) if PACKED[name] else source
    bitmill("convert", source, "--format", "dense", "-o", tmp_path / "floats")
    kind = transformers.AutoModelForImageTextToText if name == "llama4" else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(tmp_path / "floats", dtype="float32")
    stacks = [name for name in STACKS["target_parameters"] if any(key.endswith(name) for key in model.state_dict())]
    stacks = ["input_linear.weight", "output_linear.weight"] if name == "granitemoe" and not stacks else stacks
    settings = peft.LoraConfig(r=2, target_modules="all-linear", target_parameters=stacks, init_lora_weights=False)
    trained = peft.get_peft_model(model, settings)
    trained.save_pretrained(tmp_path / "lora")
    bitmill("convert", source, "--adapter", tmp_path / "lora", "--format", "dense", "-o", tmp_path / "out")
    found = kind.from_pretrained(tmp_path / "out", dtype="float32").state_dict()
    torch.testing.assert_close(found, trained.merge_and_unload().state_dict(), atol=1e-6, rtol=2**-8)


@pytest.mark.parametrize(
    ("kind", "settings", "named"),
    [
        ("LoraConfig", dict(use_dora=True), "DoRA"),
        ("LoraConfig", dict(init_lora_weights="pissa"), "pissa"),
        ("LoraConfig", dict(layer_replication=[(0, 2), (1, 2)]), "repeated layers"),
        ("LoraConfig", dict(alora_invocation_tokens=[3], task_type="CAUSAL_LM"), "activated LoRA"),
        ("AdaLoraConfig", dict(total_step=10), "ADALORA"),
        ("LoHaConfig", {}, "LOHA"),
        ("IA3Config", dict(feedforward_modules=[]), "IA3"),
    ],
)
def test_other_kinds_are_refused_by_name(tmp_path: Path, kind: str, settings: dict[str, Any], named: str) -> None:
    import peft
    import transformers

    model = loader("llama").from_config(transformers.AutoConfig.for_model("llama", **SIZES))
    model.save_pretrained(tmp_path / "base")
    peft.get_peft_model(model, getattr(peft, kind)(**QUERY, **settings)).save_pretrained(tmp_path / "lora")
    assert named in refusal("inspect", tmp_path / "base", "--adapter", tmp_path / "lora")
