"""A small random model of any type that transformers has, saved as transformers saves it.

A type with a row in tiny_configs takes that config, which is spelled as it is published. Any other takes transformers'
default with its sizes cut down, by the words in each key.
"""

import copy
import json
import math
from pathlib import Path
from typing import Any

from peers.tiny_configs import RUN, UNRUN, VOCABULARY, Config

WIDTH, HEADS, HEAD_WIDTH, NARROW = 256, 4, 64, 128
MOST_PARAMETERS = 40_000_000
MOST_LAYERS = 4

# How a key ends, and the size that it gets. The longest ending decides.
SIZES = {
    WIDTH: "hidden_size d_model n_embd lru_width embed_dim embed_proj_dim projection_dim",
    384: "intermediate_size intermediate_size_mlp ffn_dim ffn_hidden_size",
    NARROW: """_rank _lowrank moe_intermediate_size shared_intermediate_size expert_intermediate_size expert_dim
    router_hidden_size expert_ffn_hidden_size qk_head_dim""",
    HEAD_WIDTH: "head_dim d_head query_pre_attn_scalar",
    HEADS: "attention_heads num_heads n_head n_heads value_heads kv_heads",
    8: "mamba_n_heads mamba_num_heads",
    2: "key_value_heads key_heads n_group o_groups expert_group _per_tok _per_token moe_k topk",
    1: "topk_group n_groups first_k_dense_replace num_dense_layers layer_end_index bos_token_id eos_token_id",
    0: "pad_token_id predict_layers",
    16: "chunk_size sliding_window sliding_window_size d_state ssm_state_size",
    32: "num_experts local_experts routed_experts",  # as many as make a router large enough to be taken for a layer
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    VOCABULARY - 1: "_token_id _token_index",
}
ENDINGS = sorted(((end, size) for size, ends in SIZES.items() for end in ends.split()), key=lambda row: -len(row[0]))
DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_global_layers", "depth", "decoder_layers", "encoder_layers")

# Sizes that depend on others, that the default leaves unset, or that transformers does not build.
BY_SECTIONS = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [12, 12, 8]}}
NEEDS: dict[str, Config] = {
    "ernie4_5_vl_moe_text": BY_SECTIONS | {"moe_intermediate_size": [NARROW, NARROW]},
    "bailing_hybrid": {"q_lora_rank": None},
    "cosmos3_edge_text": BY_SECTIONS,
    "gemma4_unified_text": {"global_head_dim": 2 * HEAD_WIDTH},
    "gpt_neox": {"intermediate_size": 4 * WIDTH},
    "laguna": {"num_attention_heads_per_layer": [HEADS] * 2},
    "longcat_flash": {"zero_expert_num": 0},  # transformers saves a gate and an up for those too
    "mllama_text_model": {"cross_attention_layers": [1]},
    "paddleocr_vl_text": BY_SECTIONS,
    "recurrent_gemma": {"num_hidden_layers": 3},
    "zaya": {"num_experts_per_tok": 1},
}


def _kinds_of_layer(config: Config, lists: list[str]) -> list[int]:
    """The first layer of each kind, and the one after the first if all are alike."""
    firsts: dict[str, int] = {}
    for layer in range(config["num_hidden_layers"]):
        firsts.setdefault(str([config[key][layer] for key in lists]), layer)
    return list(firsts.values())[:MOST_LAYERS] if len(firsts) > 1 else [0, 1]


def _shrunk(config: Config, is_tower: bool) -> Config:
    config = {key: value for key, value in config.items() if key != "per_layer_config"}  # it is derived anew
    small = dict(config)
    for key, value in config.items():
        if key.endswith("_config") and isinstance(value, dict):
            small[key] = _shrunk(value, key != "text_config")
        elif isinstance(value, int) and not isinstance(value, bool) and value:
            depth = 1 if is_tower else 2
            small[key] = depth if key in DEPTHS else next((size for end, size in ENDINGS if key.endswith(end)), value)
        elif isinstance(value, list) and key.endswith(("_indexes", "_token_id")):
            small[key] = [0]
    layers = config.get("num_hidden_layers") or 0
    lists = [key for key, value in config.items() if isinstance(value, list) and len(value) == layers > 1]
    if lists:
        chosen = [0] if is_tower else _kinds_of_layer(config, lists)
        small |= {key: [config[key][layer] for layer in chosen] for key in lists} | {"num_hidden_layers": len(chosen)}
    if small.get("kv_lora_rank"):  # latent attention has a key for each head
        small["num_key_value_heads"] = HEADS
    if "tie_word_embeddings" in small and small.get("text_config"):
        small["text_config"]["tie_word_embeddings"] = small["tie_word_embeddings"]
    return small | NEEDS.get(config.get("model_type", ""), {})


def _published_config(model_type: str) -> Config | None:
    rows = [case.config for case in (RUN | UNRUN).values() if case.config["model_type"] == model_type]
    if not rows:
        return None
    return {key: value for key, value in rows[0].items() if key != "quantization_config"} | NEEDS.get(model_type, {})


def _with_older_keys(saved: Config) -> Config:
    """Releases state RoPE's base by a key of its own, which mlx-lm requires."""
    if saved.get("text_config"):
        return saved | {"text_config": _with_older_keys(saved["text_config"])}
    base = (saved.get("rope_parameters") or {}).get("rope_theta")
    return ({"rope_theta": base} if base else {}) | saved


def save_small_model(model_type: str, folder: Path) -> Any:
    """Saves it in BF16, and returns the same weights as a model in float32, whose buffers were never rounded."""
    import torch
    import transformers
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as SEEING

    published = _published_config(model_type)
    settings = published or _shrunk(transformers.AutoConfig.for_model(model_type).to_dict(), is_tower=False)
    config = transformers.AutoConfig.for_model(**copy.deepcopy(settings))
    maker = transformers.AutoModelForImageTextToText if model_type in SEEING else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        assert maker.from_config(config).num_parameters() < MOST_PARAMETERS, "its sizes have names of their own"
    torch.manual_seed(0)
    model = maker.from_config(config, dtype=torch.bfloat16).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 and "A_log" not in name:
            parameter.normal_(0, 1 / math.sqrt(2 * parameter.shape[-1]))
        else:
            parameter.add_(torch.randn_like(parameter) / 8)
    model.save_pretrained(folder)
    saved = json.loads((folder / "config.json").read_text())
    kept = {key: saved[key] for key in ("architectures", "dtype")}
    (folder / "config.json").write_text(json.dumps(published | kept if published else _with_older_keys(saved)))
    exact = maker.from_config(config, dtype=torch.float32).eval().requires_grad_(False)
    exact.load_state_dict(model.state_dict())
    return exact
