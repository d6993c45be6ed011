"""Made-up statistics, for tests of static scales' layout on models that bitmill cannot or need not run."""

import json
from pathlib import Path

import numpy as np

from support.tensors import Tensor, read_header, write_file

PEAK = 56.0  # an FP8 scale of 1/8


def made_up_peaks(source: Path) -> list[object]:
    """Options that give every activation and KV-cache scale of a float model a peak, and leave the rounding plain."""
    config = json.loads((source / "config.json").read_text())
    config = config.get("text_config") or config.get("llm_config") or config
    experts = max(config.get(key) or 1 for key in ("n_routed_experts", "num_local_experts", "num_experts"))
    names = [name for file in source.glob("*.safetensors") for name in read_header(file)[0] if name != "__metadata__"]
    sizes = {f"{name.removesuffix('.weight')}.peak": 1 for name in names}
    for layer in range(
        1 + (config.get("num_hidden_layers") or config.get("num_layers") or config["n_layer"])
    ):  # and an MTP layer
        sizes |= {f"layers.{layer}.{side}_peak": 1 for side in ("key", "value")}
        sizes |= {f"layers.{layer}.experts.{side}.peak": experts for side in ("input", "inner")}
    tensors = {name: Tensor.of(np.full(size, PEAK), "F32") for name, size in sizes.items()}
    path = write_file(
        source.with_name(f"{source.name}.peaks"), tensors, {"format": "bitmill-statistics", "version": "1"}
    )
    return ["--stats", path, "--rounding", "nearest"]
