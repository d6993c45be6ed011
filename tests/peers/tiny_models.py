"""Builds a case of tiny_configs with transformers: a checkpoint as it would be published, and its float32 logits.

A matrix holds whole numbers from -3 to 3 times a power of two. BF16, FP8 and MXFP4 all store those exactly, under more
than one scale, so the logits are those of the stored weights with no decoder of ours in between.
"""

import copy
import hashlib
import json
import math
import re
import tempfile
from collections import OrderedDict
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from peers.tiny_configs import CASES, STEP_TOWER, VOCABULARY, Case, Config, wrapped
from support.places import CACHE
from support.tensors import E2M1, E4M3, Array, Tensor, read_folder, write_file

SEQUENCES = 2
FUSED_ATTENTION = ("llada2_moe", "bailing_moe")
ARCHITECTURES = {"gemma3n": "Gemma3nForConditionalGeneration", "step3p5": "Step3p5ForCausalLM"}
KEPT_IN_F32 = r"A_log|dt_bias|correction_bias|expert_bias|hc_.*(base|scale)|attn_sink"

# ---- The model ----

# The centre and spread of what is not a matrix; the first that matches. A centre of None keeps the initial value, which
# for a norm is 1, or 0 where the weight is an offset.
SMALL_TENSORS: list[tuple[str, float | None, float]] = [
    (r"(norm\d?|ln_.|norm_f|layernorm\.\d)\.weight$", None, 0.25),
    (r"act_fn\.eps$", 0.0, 0.0),
    (r"act_fn\.\w+$", 0.5, 0.25),
    (r"dt_bias$", -2.0, 1.0),
    (r"(correction|expert)_bias$", 0.0, 0.0625),
    (r"(sinks|scale|scalar)$", 1.0, 0.25),
    (r"(bias|A_log|base|ape)$", 0.0, 0.25),
]


def _randomize(model: Any, rng: np.random.Generator) -> None:
    import torch

    text = model.config.get_text_config()
    for name, tensor in model.state_dict().items():
        shape = tuple(tensor.shape)
        rule = next((rule for rule in SMALL_TENSORS if re.search(rule[0], name)), None)
        if name.endswith("tid2eid"):
            values = np.stack([rng.permutation(text.n_routed_experts)[: shape[1]] for _ in range(shape[0])])
        elif rule:  # in 64ths, so that BF16 also holds an offset plus 1
            centre = tensor.numpy() if rule[1] is None else rule[1]
            values = centre + np.round(rng.normal(0, rule[2] * 64, shape)).clip(-120, 120) / 64
        else:
            is_input = (
                "embed" in name and not getattr(text, "tie_word_embeddings", False) and text.model_type != "afmoe"
            )
            inputs = 1 if is_input else shape[-1]
            values = rng.integers(-3, 4, shape) * 2.0 ** -round(math.log2(2 * math.sqrt(inputs)))
        tensor.copy_(torch.from_numpy(np.asarray(values)))


def _add_low_rank_query(model: Any, config: Config) -> None:
    """This release of transformers ignores `q_lora_rank` for bailing_hybrid."""
    from torch import nn

    rank = config["q_lora_rank"]
    for attention in [module for module in model.modules() if hasattr(module, "kv_b_proj")]:
        attention.q_proj = nn.Sequential(
            OrderedDict(
                q_a_proj=nn.Linear(attention.q_proj.in_features, rank, bias=False),
                q_a_layernorm=nn.RMSNorm(rank, config["rms_norm_eps"]),
                q_b_proj=nn.Linear(rank, attention.q_proj.out_features, bias=False),
            )
        )


def _add_clamps(model: Any, config: Config) -> None:
    """It also ignores Ling's limits. This is SGLang's arithmetic, which caps the gate after its SiLU."""
    from torch.nn.functional import silu

    def clamped(limit: float) -> Any:
        return lambda gate, up: silu(gate).clamp(max=limit) * up.clamp(-limit, limit)

    limits = zip(config["expert_swiglu_limit_list"], config["share_expert_swiglu_limit_list"], strict=True)
    for layer, (routed, shared) in zip(model.model.layers, limits, strict=True):
        if routed:
            layer.mlp.experts._apply_gate = lambda both, glu=clamped(routed): glu(*both.chunk(2, dim=-1))  # noqa: B008
        if shared:
            mlp = layer.mlp.shared_experts
            mlp.forward = lambda x, m=mlp, glu=clamped(shared): m.down_proj(glu(m.gate_proj(x), m.up_proj(x)))  # noqa: B008


def _instantiate(config: Config) -> Any:
    import transformers
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    settings = copy.deepcopy(config.get("llm_config", config))
    settings.pop("quantization_config", None)
    if settings["model_type"] == "gemma3n":  # whose towers need timm
        settings = settings["text_config"]
    if settings["model_type"] == "step3p5":  # which transformers has only within its successor
        settings = wrapped("step3p7", "text_config", settings, vision_config=dict(STEP_TOWER))
    if (
        settings["model_type"] in FUSED_ATTENTION
    ):  # transformers lacks them; their layers are GLM-4.5's under other names
        settings |= {"model_type": "glm4_moe", "n_routed_experts": config["num_experts"], "n_shared_experts": 1}
    if "expert_capacity" in settings:  # a shortlist takes the place of groups
        settings |= {"n_group": 1, "topk_group": 1}
    kind = (
        transformers.AutoModelForImageTextToText if "vision_config" in settings else transformers.AutoModelForCausalLM
    )
    with mock.patch.dict(ROPE_INIT_FUNCTIONS):
        ROPE_INIT_FUNCTIONS.pop("default", None)  # importing AutoRound adds one, which overrides every family's own
        model = kind.from_config(transformers.AutoConfig.for_model(**settings), attn_implementation="eager")
    if settings["model_type"] == "bailing_hybrid" and settings["q_lora_rank"]:
        _add_low_rank_query(model, settings)
    if "expert_swiglu_limit_list" in settings:
        _add_clamps(model, settings)
    return model.float().eval().requires_grad_(False)


def _shortlist_experts(router: Any, config: Config) -> None:
    """LLaDA2.2 routes within a block's best `expert_capacity` experts. A bias for each token rules out the others."""
    bias = router.e_score_correction_bias

    def rule_out(_: Any, inputs: tuple[Any, ...]) -> None:
        blocks = inputs[0].reshape(-1, config["block_size"], config["hidden_size"])
        best = ((blocks @ router.weight.T).sigmoid() + bias).amax(dim=1)
        excluded = best.argsort(descending=True).argsort() >= config["expert_capacity"]
        router.e_score_correction_bias = bias - 100.0 * excluded.repeat_interleave(config["block_size"], dim=0)

    router.register_forward_pre_hook(rule_out)


def _logits(model: Any, config: Config, ids: Array) -> Array:
    import torch

    mask = None
    if "block_size" in config:  # a token sees its own block whole, and the blocks before
        position = torch.arange(ids.shape[1])
        hidden = position // config["block_size"] > position[:, None] // config["block_size"]
        mask = torch.zeros(len(ids), 1, *hidden.shape).masked_fill(hidden, -math.inf)
    if "expert_capacity" in config:
        for router in [module for module in model.modules() if hasattr(module, "e_score_correction_bias")]:
            _shortlist_experts(router, config)
    return model(input_ids=torch.from_numpy(ids).long(), attention_mask=mask, use_cache=False).logits.numpy()


# ---- Its files ----

# Where save_pretrained does not give the published name: a regex and its replacement.
BAILING_NAMES = [(r"q_proj\.(q_[ab]_)", r"\1"), (r"(layers\.0\.attention)\.dense", r"\1.o_proj")]
FUSED_NAMES = [
    (r"embed_tokens", "word_embeddings"),
    (r"self_attn", "attention"),
    (r"o_proj", "dense"),
    (r"q_norm", "query_layernorm"),
    (r"k_norm", "key_layernorm"),
    (r"e_score_correction", "expert"),
]
PUBLISHED_NAMES = {
    "deepseek_v4": [
        (r"^model\.", ""),
        (r"embed_tokens", "embed"),
        (r"attn\.norm\.", "attn.kv_norm."),
        (r"hc_head\.hc_", "hc_head_"),
    ],
    "llada2_moe": FUSED_NAMES,
    "bailing_moe": FUSED_NAMES,
    "gemma3": [(r"^vision_tower\.", "vision_tower.vision_model.")],
    "gemma3n": [(r"^model\.", "model.language_model.")],
    "kimi_linear": [(r"block_sparse_moe(\.\w+_proj)", r"mlp\1")],
    "gpt2": [(r"^transformer\.", "")],
    "bailing_hybrid": BAILING_NAMES,
    "lingv3_tts": [*BAILING_NAMES, (r"^", "model.")],
}


def _published_arrays(model: Any, model_type: str, scratch: Path) -> dict[str, Array]:
    model.save_pretrained(scratch, save_original_format=model_type != "qwen3_5_moe")  # whose experts come stacked
    arrays = {name: np.array(tensor.values) for name, tensor in read_folder(scratch).items()}
    for pattern, replacement in PUBLISHED_NAMES.get(model_type, []):
        arrays = {re.sub(pattern, replacement, name): array for name, array in arrays.items()}
    if model_type in FUSED_ATTENTION:
        for block in [name.removesuffix("q_proj.weight") for name in arrays if "q_proj" in name]:
            parts = [arrays.pop(f"{block}{part}_proj.weight") for part in "qkv"]
            arrays[f"{block}query_key_value.weight"] = np.concatenate(parts)
    if model_type == "qwen3_vl_moe":
        arrays |= {name: array.swapaxes(1, 2) for name, array in arrays.items() if ".experts." in name}
    if model_type == "step3p5":
        arrays = {name: array for name, array in arrays.items() if not name.startswith("vi")}
    if model_type == "longcat_flash":  # transformers gives a gate and an up projection to experts that have no weights
        for name in [name for name in arrays if re.search(r"experts\.\d+\.(gate|up)", name)]:
            if re.sub("gate_proj|up_proj", "down_proj", name) not in arrays:
                del arrays[name]
    if model_type == "gemma3n":  # the release has keys and values, which nothing reads, in the layers that borrow them
        arrays |= {
            name.replace(".0.", f".{layer}."): array
            for layer in (2, 3)
            for name, array in arrays.items()
            if re.search(r"\.0\.self_attn\.[kv]_", name)
        }
    if model_type == "lingv3_tts":
        arrays["stop_head.weight"] = arrays["model.lm_head.weight"][:2]
    return arrays


def _encode(matrix: Array, levels: Array, block: tuple[int, int], rng: np.random.Generator) -> tuple[Array, Array]:
    """Codes that index `levels`, and each block's scale as an exponent: at random one of three that are exact."""
    *stack, rows, columns = matrix.shape
    grid = (*stack, math.ceil(rows / block[0]), math.ceil(columns / block[1]))
    exponents = round(math.log2(np.abs(matrix).max() / 3)) + rng.integers(-1, 2, grid)
    scaled = matrix / 2.0 ** exponents.repeat(block[0], -2).repeat(block[1], -1)[..., :rows, :columns]
    wanted, places = np.unique(scaled, return_inverse=True)
    codes = np.array([np.flatnonzero(levels == value)[0] for value in wanted], np.uint8)
    return codes[places].reshape(matrix.shape), exponents


def _fp4(matrix: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    codes, exponents = _encode(matrix, E2M1, (1, 32), rng)
    return np.ascontiguousarray(codes[..., ::2] | codes[..., 1::2] << 4), exponents + 127


def _stored(name: str, array: Array, case: Case, rng: np.random.Generator) -> dict[str, Tensor]:
    if array.dtype == np.int64:
        return {name: Tensor.of(array, "I64")}
    if not (case.packed and re.search(case.packed, name)):
        tensor = Tensor.of(array, "F32" if re.search(KEPT_IN_F32, name) else "BF16")
        assert np.array_equal(tensor.values, array), name
        return {name: tensor}
    if case.config["model_type"] == "gpt_oss":
        pairs, scales = _fp4(array.swapaxes(1, 2), rng)
        blocks = pairs.reshape(*scales.shape, 16)
        return {f"{name}_blocks": Tensor.of(blocks, "U8"), f"{name}_scales": Tensor.of(scales, "U8")}
    scale = name.removesuffix("weight") + ("scale" if "expert_dtype" in case.config else "weight_scale_inv")
    fp4_release = case.config.get("expert_dtype") == "fp4"
    if fp4_release and ".experts." in name:
        pairs, scales = _fp4(array, rng)
        return {name: Tensor.of(pairs.view(np.int8), "I8"), scale: Tensor.of(scales, "F8_E8M0")}
    codes, exponents = _encode(array, E4M3, (128, 128), rng)
    factors = Tensor.of(exponents + 127, "F8_E8M0") if fp4_release else Tensor.of(2.0**exponents, "F32")
    return {name: Tensor.of(codes, "F8_E4M3"), scale: factors}


def _build(case: Case, folder: Path) -> None:
    rng = np.random.default_rng(0)
    model = _instantiate(case.config)
    _randomize(model, rng)
    with tempfile.TemporaryDirectory() as scratch:
        arrays = _published_arrays(model, case.config["model_type"], Path(scratch))
    tensors = {key: part for name, array in arrays.items() for key, part in _stored(name, array, case, rng).items()}
    (folder / "model").mkdir(parents=True)
    write_file(folder / "model/model.safetensors", tensors)
    config = {
        "architectures": [ARCHITECTURES.get(case.config["model_type"], type(model).__name__)],
        "dtype": "bfloat16",
    } | case.config
    (folder / "model/config.json").write_text(json.dumps(config, indent=2))
    ids = rng.integers(3, VOCABULARY, (SEQUENCES, case.length), dtype=np.int32)
    np.savez(folder / "reference.npz", ids=ids, logits=_logits(model, case.config, ids))


def tiny_model(name: str, case: Case | None = None) -> tuple[Path, Array, Array]:
    """The checkpoint, token ids [sequences, length], and their logits. Cached until the case or this file changes."""
    case = case or CASES[name]
    recipe = f"{case}{version('transformers')}{Path(__file__).read_text()}"
    folder = CACHE / "families" / f"{name}-{hashlib.sha256(recipe.encode()).hexdigest()[:12]}"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as draft:
            _build(case, Path(draft, name))
            if not folder.exists():  # another run may have been quicker
                Path(draft, name).rename(folder)
    reference = np.load(folder / "reference.npz")
    return folder / "model", reference["ids"], reference["logits"]
