"""A tiny model of each vision-language type, an image for it, and its logits in mlx-vlm."""

# ruff: noqa: C408, F403, F405 (as in tiny_configs)
import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from peers.tiny_configs import CASES
from peers.tiny_parts import *
from support.tensors import Array, read_folder, write_file

IMAGE, START, END = VOCABULARY - 1, VOCABULARY - 2, VOCABULARY - 3
TOKENS = dict(
    image_token_id=IMAGE,
    image_token_index=IMAGE,
    video_token_id=VOCABULARY - 4,
    vision_start_token_id=START,
    vision_end_token_id=END,
    vocab_size=VOCABULARY,
)


@dataclass(frozen=True)
class Sighted:
    config: Config
    pixels: tuple[int, ...]  # their shape
    image_tokens: int = 4
    inputs: Config = field(default_factory=dict)  # what else its processor gives

    @property
    def case(self) -> Case:
        return Case(self.config | TOKENS)


def by_patches(settings: Config, tower: Config, text: Config | None = None) -> Sighted:
    """Four by four patches of two frames, merged in fours."""
    tower = tower | dict(patch_size=4, temporal_patch_size=2, spatial_merge_size=2, in_channels=3)
    text = {"text_config": settings["text_config"] | text} if text else {}
    return Sighted(settings | text | dict(vision_config=tower), (16, 96), inputs=dict(image_grid_thw=[[1, 4, 4]]))


def turned(*sections: int, **settings: Any) -> Config:
    rope = dict(rope_type="default", rope_theta=500.0, mrope_section=list(sections), **settings)
    return dict(rope_scaling=rope, rope_parameters=rope)


LLAMA = config("llama")
SQUARE = (1, 3, 28, 28)
SMOL_TOWER = ENCODER | dict(image_size=56, patch_size=14)
GLM_TOWER = TOWER | dict(image_size=16, rms_norm_eps=1e-5, attention_bias=False)
QWEN3_TOWER = DEEP_TOWER | dict(intermediate_size=128)
QWEN3_5_TOWER = QWEN3_TOWER | dict(deepstack_visual_indexes=[])
QWEN3_5_ROPE = turned(4, 2, 2, partial_rotary_factor=0.25, mrope_interleaved=True)
INTERN_TOWER = ENCODER | dict(
    model_type="internvl_vision", image_size=[56, 56], patch_size=[14, 14], attention_bias=True
)
KIMI_TOWER = dict(hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2, patch_size=14)
KIMI_TOWER |= dict(vt_hidden_size=64, vt_intermediate_size=64, vt_num_hidden_layers=1, vt_num_attention_heads=2)
KIMI_TOWER |= dict(pos_emb_height=4, pos_emb_width=4, init_pos_emb_height=4, init_pos_emb_width=4)
KIMI_TOWER |= dict(depth=1, embed_dim=64, num_heads=2, mm_hidden_size=64, text_hidden_size=WIDTH)
CLIP = ENCODER | dict(model_type="clip_vision_model", image_size=28, patch_size=14)
LLAVA = wrapped("llava", "text_config", LLAMA, vision_config=CLIP, vision_feature_layer=-1)
GEMMA4_EAR = ENCODER | dict(subsampling_conv_channels=[128, 32], output_proj_dims=64, use_clipped_linears=False)
HEARING = dict(audio_config=GEMMA4_EAR, audio_token_id=VOCABULARY - 5)

# mlx-vlm has no defaults for these.
LLAMA4_SPELLED = dict(
    model_type="llama4_vision_model", initializer_range=0.02, norm_eps=1e-5, num_channels=3, patch_size=14
)
LLAMA4_SPELLED |= dict(pixel_shuffle_ratio=0.5, projector_dropout=0.0, rope_theta=10000)
LLAMA4_SPELLED |= dict(vision_feature_layer=-1, vision_feature_select_strategy="default")
GLM_SPELLED = dict(head_dim=32, n_shared_experts=1, use_qk_norm=False, attention_bias=True, partial_rotary_factor=0.5)

# Where save_pretrained does not give the name in the release, which alone mlx-vlm reads.
RELEASED_NAMES = {
    "llava": [(r"^vision_tower\.", "vision_tower.vision_model.")],
    "kimi_k25": [(r"model\.blocks", "model.layers"), (r"^model\.", ""), (r"encoder\.patch_embed", "patch_embed")],
}


def known(name: str) -> Config:
    return without(CASES[name].config, "quantization_config")


SIGHTED = {
    "idefics3": Sighted(
        wrapped(
            "idefics3", "text_config", LLAMA, vision_config=SMOL_TOWER | dict(model_type="idefics3"), scale_factor=2
        ),
        (1, 1, 3, 56, 56),
    ),
    "smolvlm": Sighted(
        wrapped("smolvlm", "text_config", LLAMA, vision_config=SMOL_TOWER, scale_factor=2), (1, 1, 3, 56, 56)
    ),
    "llava": Sighted(LLAVA, SQUARE),
    "llava-qwen2": Sighted(
        LLAVA | dict(text_config=config("qwen2", tie_word_embeddings=True), tie_word_embeddings=True), SQUARE
    ),
    "internvl": Sighted(
        wrapped(
            "internvl", "text_config", config("qwen3", WIDE_HEADS), vision_config=INTERN_TOWER, downsample_ratio=0.5
        ),
        (1, 3, 56, 56),
    ),
    "gemma3": Sighted(known("gemma3") | dict(text_config=GEMMA3 | dict(mm_tokens_per_image=4)), SQUARE),
    "gemma4": Sighted(known("gemma4"), (1, 3, 96, 96)),
    "gemma4-small": Sighted(known("gemma4_small"), (1, 3, 96, 96)),
    "mistral3": Sighted(known("mistral3"), SQUARE, 1, dict(image_sizes=[[28, 28]])),
    "mistral4": Sighted(  # mlx-vlm's default for that key is not transformers'
        known("mistral4") | dict(text_config=known("mistral4")["text_config"] | dict(rope_interleave=True)),
        SQUARE,
        1,
        dict(image_sizes=[[28, 28]]),
    ),
    "mistral3-mistral": Sighted(
        known("mistral3") | dict(text_config=config("mistral", WIDE_HEADS, sliding_window=None)),
        SQUARE,
        1,
        dict(image_sizes=[[28, 28]]),
    ),
    "llama4": Sighted(known("llama4") | dict(vision_config=LLAMA4_TOWER | LLAMA4_SPELLED), SQUARE, 1),
    "kimi_k25": Sighted(
        wrapped("kimi_k25", "text_config", DEEPSEEK_V3, vision_config=KIMI_TOWER, projection_hidden_size=64),
        (16, 3, 14, 14),
        inputs=dict(image_grid_hws=[[4, 4]], image_token_id=IMAGE),
    ),
    "qwen2_vl": by_patches(known("qwen2_vl"), known("qwen2_vl")["vision_config"]),
    "qwen2_5_vl": by_patches(known("qwen2_5_vl"), TOWER | dict(fullatt_block_indexes=[0], window_size=16)),
    "qwen3_vl": by_patches(known("qwen3_vl"), QWEN3_TOWER, turned(12, 10, 10, mrope_interleaved=True)),
    "qwen3_vl_moe": by_patches(known("qwen3_vl_moe"), QWEN3_TOWER, turned(6, 5, 5, mrope_interleaved=True)),
    "qwen3_5": by_patches(known("qwen3_5"), QWEN3_5_TOWER, QWEN3_5_ROPE),
    "qwen3_5_moe": by_patches(known("qwen3_5_moe"), QWEN3_5_TOWER, QWEN3_5_ROPE),
    "glm4v": by_patches(known("glm4v"), GLM_TOWER | dict(model_type="glm4v")),
    "glm4v_moe": by_patches(known("glm4v_moe"), GLM_TOWER | dict(model_type="glm4v_moe"), GLM_SPELLED),
    "glm5_next": by_patches(known("glm5_next"), known("glm5_next")["vision_config"]),
}


def renamed(source: Path, folder: Path, names: list[tuple[str, str]]) -> Path:
    tensors = read_folder(source)
    for pattern, replacement in names:
        tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
    folder.mkdir()
    write_file(folder / "model.safetensors", tensors)
    shutil.copy(source / "config.json", folder)
    return folder


def load(checkpoint: Path) -> Any:
    import mlx.core as mx
    from mlx_vlm.utils import load_model

    mx.disable_compile()  # on a CPU it needs a C++ compiler
    model = load_model(checkpoint, strict=True)
    model.set_dtype(mx.float32)  # the only type in which every module runs on a CPU
    return model


def look(model: Any, sighted: Sighted, seed: int = 0) -> Array:
    """The logits of an image and the text after it."""
    import mlx.core as mx

    ids = [START, *[IMAGE] * sighted.image_tokens, END, *range(10, 150, 10)]
    pixels = mx.array(np.random.default_rng(seed).normal(size=sighted.pixels).astype(np.float32))
    inputs = {key: mx.array(value) if isinstance(value, list) else value for key, value in sighted.inputs.items()}
    return np.array(model(mx.array([ids]), pixel_values=pixels, mask=None, cache=None, **inputs).logits)
