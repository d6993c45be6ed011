"""Decodes every format's tensors to float32, in numpy and independently of the library."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from support.tensors import E2M1, E4M3, Array, Tensor, read_folder

Parts = Mapping[str, Tensor]  # one module's tensors, by the last piece of their names

CODES = ("qweight", "weight_packed", "weight")
SCALES = ("scales", "scale", "weight_scale", "weight_scale_inv")
COMPANIONS = re.compile(r"qzeros|g_idx|biases|zero_point|weight_\w+|input_(global_)?scale")


@dataclass(frozen=True)
class Reading:
    """What the tensors alone do not tell."""

    group_size: int = 0  # MLX
    mode: str = "affine"  # MLX
    zero: str = "stored"  # GPTQ's layout: "stored", "stored + 1", or "middle" whatever is stored


def unpack(words: Array, bits: int) -> Array:
    """The unsigned fields of each row, which is one little-endian stream of bits."""
    octets = np.ascontiguousarray(words).view(np.uint8)
    if 8 % bits == 0:
        pieces = [(octets >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
        return np.stack(pieces, axis=-1).reshape(*octets.shape[:-1], -1)
    stream = np.unpackbits(octets, axis=-1, bitorder="little")
    whole = stream[..., : stream.shape[-1] // bits * bits].reshape(*octets.shape[:-1], -1, bits)
    return np.packbits(whole, axis=-1, bitorder="little")[..., 0]


def _cover(per_group: Array, values: Array) -> Array:
    """One number for the tensor, each row, each group or each block of 128 x 128, repeated over its weights."""
    per_group = per_group.astype(np.float32)
    if per_group.size == 1:
        return per_group.reshape(1)
    rows, columns = values.shape[-2:]
    if values.ndim == 2 and len(per_group) != rows:
        return per_group.reshape(len(per_group), -1).repeat(128, 0).repeat(128, 1)[:rows, :columns]
    per_group = per_group.reshape(*values.shape[:-1], -1)
    return per_group.repeat(columns // per_group.shape[-1], -1)


def _scales(scale: Tensor) -> Array:
    return Tensor("F8_E8M0", scale.raw).values if scale.dtype == "U8" else scale.values


def _gptq_or_awq(parts: Parts, reading: Reading) -> Array:
    words, zero_words, scales = parts["qweight"].raw, parts["qzeros"].raw, parts["scales"].values
    groups, outputs = scales.shape
    bits = 32 * zero_words.shape[1] // outputs
    if words.shape[1] == outputs:
        codes, zeros = unpack(words.T, bits), unpack(zero_words, bits).T.astype(np.float32)
        zeros = {"stored": zeros, "stored + 1": zeros + 1, "middle": zeros * 0 + 2 ** (bits - 1)}[reading.zero]
    else:
        # AWQ: a word holds its four even outputs, then its four odd ones.
        codes, zeros = (
            unpack(w, 4).reshape(-1, 2, 4).swapaxes(1, 2).reshape(-1, outputs).T for w in (words, zero_words)
        )
    inputs = codes.shape[1]
    group = parts["g_idx"].raw if "g_idx" in parts else np.arange(inputs) // (inputs // groups)
    return (codes.astype(np.float32) - zeros.take(group, 1)) * scales.T.take(group, 1)


def _mlx(parts: Parts, reading: Reading) -> Array:
    words, scales = parts["weight"].raw, parts["scales"]
    codes = unpack(words, 32 * words.shape[-1] // (scales.shape[-1] * reading.group_size))
    if reading.mode == "affine":
        return codes * _cover(scales.values, codes) + _cover(parts["biases"].values, codes)
    values = (E4M3 if reading.mode == "mxfp8" else E2M1)[codes]
    return values * _cover(E4M3[scales.raw] if reading.mode == "nvfp4" else _scales(scales), values)


def _packed_integers(parts: Parts) -> Array:
    outputs, inputs = parts["weight_shape"].raw
    bits = 32 * parts["weight_packed"].shape[1] // int(inputs)
    codes = unpack(parts["weight_packed"].raw, bits)[:, :inputs].astype(np.float32)
    if "weight_zero_point" in parts:
        return codes - _cover(unpack(parts["weight_zero_point"].raw.T, bits).T[:outputs], codes)
    return codes - 2 ** (bits - 1)


def decode_module(parts: Parts, reading: Reading) -> Array:
    """The weights, as [out, in] or [experts, out, in]."""
    if "qweight" in parts:
        return _gptq_or_awq(parts, reading)
    if "scales" in parts:
        return _mlx(parts, reading)
    codes = next(parts[name] for name in CODES if name in parts)
    if codes.dtype == "I32":
        values = _packed_integers(parts)
    elif "zero_point" in parts:
        values = unpack(codes.raw, 4).astype(np.float32)
        values -= _cover(parts["zero_point"].raw, values)
    else:
        values = E2M1[unpack(codes.raw, 4)] if codes.dtype == "U8" else codes.values.astype(np.float32)
    values = values * _cover(_scales(next(parts[name] for name in SCALES if name in parts)), values)
    if "weight_scale_2" in parts:
        values *= parts["weight_scale_2"].values.item()
    if "weight_global_scale" in parts:
        values /= parts["weight_global_scale"].values.item()
    return values


def _reading(config: Mapping[str, Any], module: str) -> Reading:
    if "quantization" in config:
        override = config["quantization"].get(module)
        setting = override if isinstance(override, dict) else config["quantization"]
        return Reading(setting["group_size"], setting.get("mode", "affine"))
    setting = config.get("quantization_config", {})
    first_version = setting.get("quant_method") == "gptq" and setting.get("checkpoint_format") != "gptq_v2"
    less_one = first_version or setting.get("packing_format") == "auto_round:auto_gptq"
    return Reading(zero="stored + 1" if less_one else "stored")


def split_modules(tensors: Mapping[str, Tensor]) -> tuple[dict[str, dict[str, Tensor]], dict[str, Tensor]]:
    """The quantized modules with their parts, and all other tensors."""
    pieces = {name: name.rpartition(".")[::2] for name in tensors}
    coded = {module for module, part in pieces.values() if part in CODES}
    modules: dict[str, dict[str, Tensor]] = {
        module: {} for module, part in pieces.values() if part in SCALES and module in coded
    }
    others = {}
    for name, (module, part) in pieces.items():
        if module in modules and (part in CODES + SCALES or COMPANIONS.fullmatch(part)):
            modules[module][part] = tensors[name]
        else:
            others[name] = tensors[name]
    return modules, others


def decode_folder(folder: Path) -> dict[str, Array]:
    """A checkpoint as if it were unquantized, under the names that it uses."""
    config = json.loads((folder / "config.json").read_text())
    if (folder / "weights.bin").exists():
        listed = json.loads((folder / "manifest.json").read_text())["quantizedLinears"]
        config = {"quantization": {name: {"group_size": entry["groupSize"]} for name, entry in listed.items()}}
    modules, others = split_modules(read_folder(folder))
    decoded = {f"{name}.weight": decode_module(parts, _reading(config, name)) for name, parts in modules.items()}
    return decoded | {name: tensor.values for name, tensor in others.items()}


EXPERT = re.compile(r"layers\.(\d+)\..*\.(?:experts|switch_mlp)\.(?:(\d+)\.)?(gate_proj|up_proj|down_proj|w\d)\.weight")
PART_NAMES = {"w1": "gate", "w3": "up", "w2": "down"}


def stack_experts(arrays: Mapping[str, Array]) -> dict[tuple[int, str], Array]:
    """By layer and part, as [experts, out, in], the experts that are stored one by one or in a stack for each part."""
    found: dict[tuple[int, str], dict[int, Array]] = {}
    for name, array in arrays.items():
        if match := EXPERT.search(name):
            members = found.setdefault((int(match[1]), PART_NAMES.get(match[3], match[3].removesuffix("_proj"))), {})
            members |= {int(match[2]): array} if match[2] else dict(enumerate(array))
    return {key: np.stack([members[index] for index in range(len(members))]) for key, members in found.items()}
