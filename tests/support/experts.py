"""Hollow models with as many experts as a test of scale needs."""

from pathlib import Path

from support.models import save_hollow

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def expert_modules(layers: int, experts: int) -> list[str]:
    return [
        f"model.layers.{layer}.mlp.experts.{expert}.{projection}"
        for layer in range(layers)
        for expert in range(experts)
        for projection in PROJECTIONS
    ]


def save_many_experts(folder: Path, layers: int, experts: int) -> Path:
    """A whole Qwen3-MoE, 64 wide."""
    square, row = (64, 64), (64,)
    shapes: dict[str, tuple[int, ...]] = {"model.embed_tokens.weight": square, "lm_head.weight": square}
    shapes["model.norm.weight"] = row
    for layer in (f"model.layers.{number}" for number in range(layers)):
        shapes |= {f"{layer}.self_attn.{name}_proj.weight": square for name in "qkvo"}
        norms = ("input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm")
        shapes |= {f"{layer}.{name}.weight": row for name in norms}
        shapes[f"{layer}.mlp.gate.weight"] = (experts, 64)
    shapes |= {f"{module}.weight": square for module in expert_modules(layers, experts)}
    widths = dict.fromkeys(("hidden_size", "head_dim", "vocab_size", "intermediate_size", "moe_intermediate_size"), 64)
    counts = dict.fromkeys(("num_attention_heads", "num_key_value_heads", "num_experts_per_tok"), 1)
    return save_hollow(
        folder, shapes, model_type="qwen3_moe", num_hidden_layers=layers, num_experts=experts, **widths, **counts
    )
