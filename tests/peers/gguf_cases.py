"""Tiny models that llama.cpp can compute. They are those of tiny_configs, with what it has fixed put right."""

# ruff: noqa: C408 (settings read better without quotes)
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from peers import tiny_models
from peers.tiny_configs import CASES
from peers.tiny_models import SMALL_TENSORS, tiny_model
from peers.tiny_parts import LONG_ROPE, SHORT, Case, scaled
from support import text as own
from support.command import bitmill_json
from support.tensors import Array, Tensor, read_folder, write_file

PASSAGE = Path(__file__).with_name("passage.txt")
ODD_TEXTS = ["Hello  world,\n\n 12345 it's DON'T\t\r\n x  ", "naïve café, 東京 и Москва 🙂", "fooBar/baz_9 (a+b)=c;\n"]


def changed(name: str, *parts: dict[str, Any], **settings: Any) -> Case:
    """A case with other settings in its language model."""
    case = CASES[name]
    settings |= {key: value for part in parts for key, value in part.items()}
    inner = case.config.get("text_config")
    return replace(case, config=case.config | ({"text_config": inner | settings} if inner else settings))


def sections(*sizes: int, **settings: Any) -> dict[str, Any]:
    return dict(rope_parameters=dict(rope_type="default", rope_theta=500.0, mrope_section=list(sizes), **settings))


def gemma3n(layers: int) -> dict[str, Any]:
    return dict(
        num_hidden_layers=layers,
        num_kv_shared_layers=max(layers - 20, 0),
        layer_types=(["sliding_attention"] * 4 + ["full_attention"]) * (layers // 5),
        activation_sparsity_pattern=[0.95 if layer < 10 else 0.0 for layer in range(layers)],
        intermediate_size=256,
        hidden_size_per_layer_input=256,
        final_logit_softcapping=30.0,
        altup_num_inputs=4,
    )


USUAL_YARN = scaled("yarn", **SHORT)
LATENT_YARN = scaled("yarn", type="yarn", mscale=0.7, mscale_all_dim=0.7, **SHORT)
LONGER = dict(max_position_embeddings=2048, original_max_position_embeddings=512)
FOURTH_GLOBAL = dict(num_hidden_layers=4, layer_types=["sliding_attention"] * 3 + ["full_attention"])
DELTA = dict(linear_key_head_dim=64, linear_num_value_heads=6, mtp_num_hidden_layers=0)
DELTA |= sections(3, 3, 2, partial_rotary_factor=0.25)
NARROW = dict(hidden_size=32, intermediate_size=32, num_attention_heads=2, num_key_value_heads=1)
HUNYUAN = dict(hidden_size=256, num_attention_heads=2, head_dim=128, rope_theta=10000.0, max_position_embeddings=262144)
HUNYUAN |= scaled("dynamic", 1.0, alpha=1000.0)
LLAMA3 = scaled("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **SHORT)
GLOBAL_FIRST = dict(layer_types=["full_attention", "sliding_attention"], partial_rotary_factors=[0.5, 1.0])
GLOBAL_FIRST |= dict(norm_expert_weight=True)
MISTRAL4_ROPE = CASES["mistral4"].config["text_config"]["rope_parameters"] | dict(beta_fast=32.0)

AS_THEY_ARE = """llama mistral mixtral qwen2 qwen3 granite granitemoe granitemoehybrid qwen2_moe olmo2 glm4 glm4_moe
glm4_moe_lite phi3 minimax_m2 lfm2 lfm2_moe ministral3 mistral3 gemma4_text gemma4 arcee glm4v
glm4v_moe ernie4_5_moe qwen2_5_vl qwen2_vl glm5_next exaone4-unwindowed llama-linear llama-dynamic llama-yarn
llama-biases llama-rope-parameters llama-foreign-keys mistral-yarn qwen2-window-off deepseek_v3-full-query
starcoder2 nemotron exaone_moe glm_moe_dsa kimi_linear gemma4_small gemma4_unified
apertus youtu jamba jamba-two-experts falcon_h1"""

WRITTEN = {name: CASES[name] for name in AS_THEY_ARE.split()} | {
    "afmoe": changed("afmoe", FOURTH_GLOBAL, global_attn_every_n_layers=4),
    "bailing_hybrid": changed("bailing_hybrid", moe_shared_expert_intermediate_size=64, norm_topk_prob=True),
    "bamba": changed("bamba", mamba_n_groups=1, attn_rotary_emb=16),
    "falcon_h1-groups": changed("falcon_h1", mamba_n_groups=2),
    "falcon_h1-no-norm": changed("falcon_h1", mamba_rms_norm=False),
    "jamba-dense": changed("jamba-dense", mamba_proj_bias=False),
    "jamba-periods": changed("jamba", num_hidden_layers=6, attn_layer_period=3, attn_layer_offset=2),
    "step3p5": changed("step3p5", GLOBAL_FIRST),
    "step3p5-llama3": changed("step3p5", GLOBAL_FIRST, LLAMA3, yarn_only_types=["full_attention"]),
    "cohere": changed("cohere", use_qk_norm=False),
    "cohere2": changed("cohere2", rotary_pct=1.0),
    "phi": changed("phi", intermediate_size=768, num_key_value_heads=6, rope_theta=10000.0),
    "stablelm": changed("stablelm", rope_theta=10000.0),
    "mamba": changed("mamba", eos_token_id=2),
    "mamba2": changed("mamba2", eos_token_id=2),
    "hunyuan_v1_dense": changed("hunyuan_v1_dense", HUNYUAN),
    "deepseek_v32": changed("deepseek_v32", LATENT_YARN),
    "glm": changed("glm", head_dim=48, partial_rotary_factor=0.5),
    "hunyuan_v1_moe": changed(
        "hunyuan_v1_moe", HUNYUAN, moe_topk=[2, 2], moe_intermediate_size=[64, 64], num_shared_expert=[1, 1]
    ),
    "mimo_v2_flash": changed("mimo_v2_flash", routed_scaling_factor=1.0),
    "deepseek_v2": changed("deepseek_v2-lite", LATENT_YARN, n_group=1, topk_group=1),
    "deepseek_v3": changed("deepseek_v3", LATENT_YARN),
    "deepseek_v3-fp8": changed("deepseek_v3-fp8", LATENT_YARN),
    "deepseek_v4": changed("deepseek_v4", scaled("yarn", type="yarn", **SHORT)),
    "deepseek_v4-fp4": changed("deepseek_v4-fp4", scaled("yarn", type="yarn", **SHORT)),
    "dots1": changed("dots1", num_key_value_heads=6, scoring_func="sigmoid"),
    "ernie4_5": changed("ernie4_5", use_bias=False),
    "exaone4": changed(
        "exaone4", NARROW, head_dim=16, num_hidden_layers=64, layer_types=FOURTH_GLOBAL["layer_types"] * 16
    ),
    "gemma": changed("gemma", rope_theta=10000.0),
    "gemma2": changed("gemma2", rope_theta=10000.0, query_pre_attn_scalar=64, sliding_window=11),
    "gemma3": changed("gemma3", query_pre_attn_scalar=64),
    "gemma3_text": changed("gemma3_text", query_pre_attn_scalar=64),
    "gemma3n_text-sharing": changed(
        "gemma3n_text", gemma3n(25), NARROW, dict(hidden_size=64, head_dim=16, intermediate_size=512)
    ),
    "gemma3n_text": changed("gemma3n_text", gemma3n(5)),
    "gpt_oss": changed("gpt_oss", USUAL_YARN),
    "gpt_oss-mxfp4": changed("gpt_oss-mxfp4", USUAL_YARN),
    "granitemoehybrid-dense": changed("granitemoehybrid-dense", mamba_n_groups=1, intermediate_size=128),
    "llama-longrope": changed("llama-longrope", scaled("longrope", 4.0, **LONG_ROPE), LONGER),
    "llama4": changed("llama4", attention_chunk_size=8192),
    "mistral4": changed("mistral4", rope_parameters=MISTRAL4_ROPE),
    "nemotron_h": changed("nemotron_h", hybrid_override_pattern="ME*E"),
    "nemotron_h-dense": changed("nemotron_h", hybrid_override_pattern="M-*-"),
    "nemotron_h_latent": changed("nemotron_h_latent", num_hidden_layers=3, hybrid_override_pattern="M*E"),
    "olmoe": changed("olmoe", num_key_value_heads=6),
    "olmo3": changed("olmo3", USUAL_YARN),
    "phi3-longrope": changed("phi3-longrope", LONGER, sliding_window=None),
    "qwen3-yarn": changed("qwen3", scaled("yarn", attention_factor=1.5, **SHORT)),
    "qwen3_5": changed("qwen3_5", DELTA),
    "qwen3_5_moe": changed("qwen3_5_moe", DELTA),
    "qwen3_moe": changed("qwen3_moe", mlp_only_layers=[]),
    "qwen3_next": changed("qwen3_next", DELTA),
    "qwen3_vl": changed("qwen3_vl", sections(11, 11, 10)),
    "qwen3_vl_moe": changed("qwen3_vl_moe", sections(11, 11, 10)),
    "seed_oss": changed("seed_oss", attention_out_bias=False),
    "youtu-tied": changed("youtu", tie_word_embeddings=True),
    "solar_open": changed("solar_open", partial_rotary_factor=1.0),
    "smollm3": changed("smollm3", num_hidden_layers=4, no_rope_layers=[1, 1, 1, 0]),
}


def built(name: str, case: Case) -> tuple[Path, Array, Array]:
    """Gemma 3n's scores are not scaled down, and its residual does not grow. So with norms near 1 a random one is
    chaotic, and magnifies the rounding in llama.cpp's F16 cache and GELU with every layer."""
    if case.config["model_type"] != "gemma3n_text":
        return tiny_model(name, case)
    with patch.object(tiny_models, "SMALL_TENSORS", [(r"(post_\w+|q_)norm\.weight$", 0.25, 0.0625), *SMALL_TENSORS]):
        return tiny_model(f"{name}-calm", case)


def add_idle_keys(model: Path) -> None:
    """Gemma 3n's release has keys and values, which nothing reads, in the layers that borrow them."""
    tensors = read_folder(model)
    own = {name: tensor for name, tensor in tensors.items() if re.search(r"\.0\.self_attn\.[kv]_", name)}
    tensors |= {name.replace(".0.", f".{layer}."): tensor for name, tensor in own.items() for layer in range(20, 25)}
    replace_tensors(model, tensors)


def replace_tensors(model: Path, tensors: dict[str, Tensor]) -> None:
    write_file(model / "draft", tensors)
    (model / "draft").replace(model / "model.safetensors")


def tiny(name: str, folder: Path, case: Case | None = None) -> tuple[Path, list[int], Array]:
    """A copy of the model with a tokenizer, some tokens, and transformers' logits."""
    model, ids, logits = built(name, case or WRITTEN.get(name) or CASES[name])
    shutil.copytree(model, folder / "model")
    if name == "gemma3n_text-sharing":
        add_idle_keys(folder / "model")
    (folder / "model/tokenizer.json").write_text(json.dumps(own.byte_level_tokenizer()))
    return folder / "model", ids[0].tolist(), logits[0]


def write(model: Path, file: Path, *options: object) -> Path:
    assert bitmill_json("quantize", model, "-o", file, *options)["file_bytes"] == file.stat().st_size
    return file


def perplexity(logits: Array, ids: list[int]) -> float:
    scores = np.asarray(logits, np.float64)[:-1]
    return float(np.exp(np.mean(np.logaddexp.reduce(scores, axis=1) - scores[np.arange(len(scores)), ids[1:]])))


def evaluate(model: Path, ids: list[int], scratch: Path) -> float:
    (scratch / "ids.jsonl").write_text(json.dumps({"input_ids": ids}))
    result = bitmill_json("eval", model, "--text", scratch / "ids.jsonl", "--window", len(ids), "--windows", 1)
    return float(result["models"][0]["perplexity"])


def error(logits: Array, expected: Array) -> float:
    """The median over tokens, since a near tie in a router may fall either way."""
    return float(np.median(np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1)))
