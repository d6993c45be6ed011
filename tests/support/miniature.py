"""The small checkpoints at a quarter of their widths, for tests that run a command thousands of times."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from support.models import VOCABULARY, Model, make_model
from support.tensors import Tensor

SMALLEST_CUT = 64
TOKENS = VOCABULARY // 4


def _cut(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _cut(member) for key, member in value.items()}
    return value // 4 if isinstance(value, int) and value >= SMALLEST_CUT else value


def miniature(family: str = "llama", layers: int = 2) -> Model:
    """64 wide, with `layers` of its two layers."""
    whole = make_model(family)
    model = Model(_cut(whole.config))
    for section in (model.config, model.config.get("text_config", {})):
        section |= {key: layers for key in ("num_hidden_layers", "n_layer") if key in section}
        if "layer_types" in section:
            del section["layer_types"][layers:]
    for name, tensor in whole.tensors.items():
        layer = re.search(r"(?:layers|^h)\.(\d+)\.", name)
        if not layer or int(layer[1]) < layers:
            corner = tuple(slice(_cut(side)) for side in tensor.shape)
            model.tensors[name] = Tensor(tensor.dtype, np.ascontiguousarray(tensor.raw[corner]))
    return model


def save_few_ids(path: Path, count: int = 64) -> Path:
    path.write_text(json.dumps({"input_ids": np.random.default_rng(0).integers(0, TOKENS, count).tolist()}) + "\n")
    return path
