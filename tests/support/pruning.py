"""Experts taken out of a checkpoint's tensors by their names alone."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from support.tensors import Tensor

BY_EXPERT = r"\.(experts|switch_mlp|(in|out)put_linear|gate|router|moe)\.(?!scale$|tid2eid)|(expert|correction)_bias"


def kept_experts(result: Mapping[str, Any]) -> dict[int, list[int]]:
    def numbers(listed: str) -> list[int]:
        spans = [[int(end) for end in span.split("-")] for span in listed.split(",")]
        return [number for span in spans for number in range(span[0], span[-1] + 1)]

    return {int(layer): numbers(listed) for layer, listed in result["pruning"]["kept_experts"].items()}


def pruned_by_hand(tensors: Mapping[str, Tensor], kept: Mapping[int, list[int]], experts: int) -> dict[str, Tensor]:
    """Tables of experts are left as they are."""
    pruned = {}
    for name, tensor in tensors.items():
        layer = re.search(r"layers\.(\d+)\.", name)
        chosen = kept.get(int(layer[1])) if layer else None
        single = re.fullmatch(r"(.*\.experts\.)(\d+)(\..*)", name)
        if chosen and single:
            if int(single[2]) in chosen:
                pruned[f"{single[1]}{chosen.index(int(single[2]))}{single[3]}"] = tensor
        elif chosen and re.search(r"router\.(classifier|e_score)", name):  # experts with no weights follow
            pruned[name] = Tensor(tensor.dtype, tensor.raw[[*chosen, *range(experts, len(tensor.raw))]])
        elif chosen and re.search(BY_EXPERT, name) and experts in tensor.raw.shape:
            pruned[name] = Tensor(tensor.dtype, np.take(tensor.raw, chosen, tensor.raw.shape.index(experts)))
        else:
            pruned[name] = tensor
    return pruned
