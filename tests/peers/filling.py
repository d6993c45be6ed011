"""Whether a runtime's loader fills its model whole. Runtimes do not check that of a quantized model.

Whole means that every byte of every parameter came from the checkpoint, and that every tensor there was read. The model
is filled twice, over ones and over zeros: a byte that differs was never written.
"""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class Unloaded(Exception):
    pass


class Reads(TorchDispatchMode):
    """Collects the storages whose values any operation reads."""

    def __init__(self) -> None:
        super().__init__()
        self.storages: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view:
            flat = [item for arg in args for item in (arg if isinstance(arg, list | tuple) else [arg])]
            self.storages |= {item.untyped_storage().data_ptr() for item in flat if isinstance(item, torch.Tensor)}
        return func(*args, **(kwargs or {}))


def octets(parameter: Any) -> Any:
    return torch.empty(0, dtype=torch.uint8).set_(parameter.untyped_storage())


def fill(model: Any, load: Callable[[], object], poison: int) -> dict[str, Any]:
    for parameter in model.parameters():
        octets(parameter).fill_(poison)
        if parameter.dtype == torch.float32 and not poison:  # loaders refuse a scale other than the one that they hold
            parameter.data.fill_(torch.nan)
    load()
    return {name: octets(parameter).clone() for name, parameter in model.named_parameters()}


def require_whole(
    model: Any,
    load: Callable[[], object],
    tensors: dict[str, Any],
    share_to_fill: Callable[[Any], float],
    optional: re.Pattern[str],
    spare: re.Pattern[str],
) -> None:
    """`load` reads `tensors`, each of which has a storage of its own. `share_to_fill` gives the part of a module's
    parameters that is not padding. `optional` parameters may stay unwritten, and `spare` tensors unread."""
    with Reads() as reads:
        over_ones = fill(model, load, 0xFF)
    faults = []
    for name, values in fill(model, load, 0).items():
        if not len(values) and "scale" in name and not optional.search(name):
            faults.append(f"{name} has no room for a scale")  # as where a rank has less than a group
        filled = (values == over_ones[name]).count_nonzero().item()
        wanted = share_to_fill(model.get_submodule(name.rpartition(".")[0])) * len(values)
        if filled < round(wanted) and not optional.search(name):
            faults.append(f"{name} is {1 - filled / len(values):.0%} unwritten")
    for name, tensor in tensors.items():
        if tensor.untyped_storage().data_ptr() not in reads.storages and not spare.search(name):
            faults.append(f"{name} is never read")
    if faults:
        raise Unloaded(f"{', '.join(faults[:3])} ({len(faults)} in all)")
