"""Changing a checkpoint's tensors and JSON files in place, and making sources in FP8 and MXFP4."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from support.folders import INDEX, read_json
from support.models import Model
from support.tensors import E2M1, E4M3, Array, Tensor, read_folder, write_file


@contextmanager
def edit_json(path: Path) -> Iterator[Any]:
    document = read_json(path)
    yield document
    path.write_text(json.dumps(document, indent=2))


@contextmanager
def edit_tensors(folder: Path) -> Iterator[dict[str, Tensor]]:
    """The tensors may be written to. They end up in one file, without an index."""
    tensors = {name: Tensor(tensor.dtype, tensor.raw.copy()) for name, tensor in read_folder(folder).items()}
    yield tensors
    for path in [*folder.glob("*.safetensors"), *folder.glob(INDEX)]:
        path.unlink()
    write_file(folder / "model.safetensors", tensors)


def settings_files(folder: Path) -> Iterator[dict[str, Any]]:
    """Each copy of the quantization settings in turn; changes are saved."""
    for path in sorted(folder.glob("*config.json")):
        with edit_json(path) as document:
            sections = [document[key] for key in ("quantization", "quantization_config") if key in document]
            yield from sections or ([document] if "quant" in path.name else [])


def _nearest(values: Array, table: Array) -> Array:
    """Codes in a table whose first half ascends from zero, and whose second is its negative."""
    sizes = table[: len(table) // 2]
    sizes = sizes[np.isfinite(sizes)]
    codes = np.searchsorted((sizes[1:] + sizes[:-1]) / 2, np.abs(values))
    return (codes + (values < 0) * (len(table) // 2)).astype(np.uint8)


def to_fp8(weights: Array, block: tuple[int, int], powers_of_two: bool = False) -> tuple[Tensor, Array, Array]:
    """The codes, a scale for each block, and the values that they stand for. Edge blocks may be partial."""
    starts = [np.arange(0, size, side) for size, side in zip(weights.shape, block, strict=True)]
    scales = np.maximum.reduceat(np.maximum.reduceat(np.abs(weights), starts[0], 0), starts[1], 1) / np.float32(448)
    scales = np.exp2(np.ceil(np.log2(scales))) if powers_of_two else scales
    spread = scales.repeat(block[0], 0).repeat(block[1], 1)[: weights.shape[0], : weights.shape[1]]
    codes = _nearest(weights / spread, E4M3)
    return Tensor("F8_E4M3", codes), scales, E4M3[codes] * spread


def to_mxfp4(weights: Array) -> tuple[Array, Array, Array]:
    """Bytes [..., groups, 16], exponent bytes [..., groups], and the values that they stand for."""
    groups = weights.reshape(*weights.shape[:-1], -1, 32)
    exponents = np.ceil(np.log2(np.abs(groups).max(-1, keepdims=True) / 6))
    codes = _nearest(groups / np.exp2(exponents), E2M1)
    values = (E2M1[codes] * np.exp2(exponents)).reshape(weights.shape)
    return codes[..., 0::2] | codes[..., 1::2] << 4, (exponents[..., 0] + 127).astype(np.uint8), values


def release_in_fp8(
    model: Model, block: tuple[int, int] = (128, 128), suffix: str = "weight_scale_inv", scale_type: str = "F32"
) -> dict[str, Array]:
    """Puts the layers' projections in FP8, as a model's maker would, and returns their values by tensor."""
    values = {}
    for name in [name for name in model.tensors if name.endswith("_proj.weight")]:
        model.tensors[name], scales, values[name] = to_fp8(model.tensors[name].values, block, scale_type != "F32")
        model.put(
            name.removesuffix("weight") + suffix, scales if scale_type == "F32" else np.log2(scales) + 127, scale_type
        )
    by_row = block[0] == 1
    settings = {"quant_method": "fbgemm_fp8" if by_row else "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
    model.config["quantization_config"] = settings | (
        {"weight_block_size": block} if block[0] == block[1] < 1000 else {}
    )
    return values
