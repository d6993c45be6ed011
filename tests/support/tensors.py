"""Safetensors files in numpy, written independently of the library."""

import json
import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]

# Types that numpy lacks are held as their bits.
STORAGE = {
    "F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2", "F8_E4M3": "u1", "F8_E5M2": "u1", "F8_E8M0": "u1",
    "I64": "<i8", "I32": "<i4", "I16": "<i2", "I8": "i1", "U64": "<u8", "U32": "<u4", "U16": "<u2", "U8": "u1",
    "BOOL": "u1",
}  # fmt: skip


def _e4m3_table() -> Array:
    exponent, mantissa = np.divmod(np.arange(128), 8)
    magnitude = np.where(exponent == 0, mantissa * 2.0**-9, (8 + mantissa) * 2.0 ** (exponent - 10))
    magnitude[127] = np.nan
    return np.concatenate([magnitude, -magnitude]).astype(np.float32)


E4M3 = _e4m3_table()
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


@dataclass(frozen=True, eq=False)
class Tensor:
    """Two are equal when type, shape and bytes are."""

    dtype: str  # as safetensors spells it
    raw: Array  # of the type in STORAGE

    @staticmethod
    def of(values: ArrayLike, dtype: str = "BF16") -> "Tensor":
        """Rounds to nearest even. For the 8-bit floats, `values` are the bits."""
        if dtype != "BF16":
            return Tensor(dtype, np.asarray(values, STORAGE[dtype], order="C"))
        bits = np.asarray(values, np.float32, order="C").view(np.uint32)
        return Tensor(dtype, np.asarray((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, np.uint16))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.raw.shape

    @property
    def values(self) -> Array:
        """The numbers: float32 for the narrower floats, otherwise as stored."""
        if self.dtype == "BF16":
            return np.asarray(self.raw.astype(np.uint32) << 16).view(np.float32)
        if self.dtype == "F8_E4M3":
            return E4M3[self.raw]
        if self.dtype == "F8_E5M2":
            return np.asarray(self.raw.astype(np.uint16) << 8).view(np.float16).astype(np.float32)
        if self.dtype == "F8_E8M0":
            return np.ldexp(np.float32(1), self.raw.astype(np.int32) - 127)
        return self.raw.astype(np.float32) if self.dtype == "F16" else self.raw

    def __eq__(self, other: object) -> bool:
        same_kind = isinstance(other, Tensor) and (self.dtype, self.shape) == (other.dtype, other.shape)
        return same_kind and isinstance(other, Tensor) and self.raw.tobytes() == other.raw.tobytes()

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def read_header(path: Path) -> tuple[dict[str, Any], int]:
    """The header, and the offset where the data begins."""
    with path.open("rb") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        return json.loads(file.read(length)), 8 + length


def read_file(path: Path) -> dict[str, Tensor]:
    """Maps a file, and asserts that its tensors fill it without gap or overlap."""
    header, start = read_header(path)
    header.pop("__metadata__", None)
    data = np.asarray(np.memmap(path, np.uint8, "r"))[start:]
    tensors, position = {}, 0
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        begin, end = entry["data_offsets"]
        assert begin == position, f"{path}: {name} begins at {begin}, not {position}"
        tensors[name] = Tensor(entry["dtype"], data[begin:end].view(STORAGE[entry["dtype"]]).reshape(entry["shape"]))
        position = end
    assert position == data.size, f"{path}: the tensors end at {position}, the data at {data.size}"
    return tensors


def _read_aligned(folder: Path) -> dict[str, Tensor]:
    dtypes = {"bfloat16": "BF16", "float16": "F16", "float32": "F32", "uint32": "U32"}
    data, tensors = np.fromfile(folder / "weights.bin", np.uint8), {}
    for name, entry in json.loads((folder / "manifest.json").read_text())["tensors"].items():
        dtype, raw = dtypes[entry["dtype"]], data[entry["offset"] :][: entry["bytes"]]
        tensors[name] = Tensor(dtype, raw.view(STORAGE[dtype]).reshape(entry["shape"]))
    return tensors


def read_folder(folder: Path) -> dict[str, Tensor]:
    """The tensors of an aligned container, or of every shard, none of which may occur twice."""
    tensors = _read_aligned(folder) if (folder / "weights.bin").exists() else {}
    for path in sorted(folder.glob("*.safetensors")):
        shard = read_file(path)
        assert not shard.keys() & tensors.keys(), f"{path} repeats {shard.keys() & tensors.keys()}"
        tensors |= shard
    assert tensors, f"{folder} holds no tensors"
    return tensors


def framed(header: Mapping[str, Any] | bytes) -> bytes:
    """A header behind its length, padded to eight bytes."""
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    text = text.ljust(math.ceil(len(text) / 8) * 8)
    return struct.pack("<Q", len(text)) + text


def write_file(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None) -> Path:
    header: dict[str, Any] = {"__metadata__": dict(metadata or {"format": "pt"})}
    position = 0
    for name, tensor in tensors.items():
        span = [position, position + tensor.raw.nbytes]
        header[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": span}
        position = span[1]
    with path.open("wb") as file:
        file.write(framed(header))
        for tensor in tensors.values():
            file.write(tensor.raw.tobytes())
    return path


def differences(found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> list[str]:
    """A line for each tensor that is missing, extra or different."""
    lines = []
    for name in sorted(found.keys() | expected.keys()):
        ours, theirs = found.get(name), expected.get(name)
        if ours is None or theirs is None or repr(ours) != repr(theirs):
            lines.append(f"{name}: {ours}, expected {theirs}")
        elif ours != theirs:
            lines.append(f"{name}: {np.count_nonzero(ours.raw != theirs.raw)} of {ours.raw.size} elements differ")
    return lines


def relative_error(found: Array, expected: Array) -> float:
    assert found.shape == expected.shape
    return float(np.linalg.norm(found.astype(np.float64) - expected) / np.linalg.norm(expected.astype(np.float64)))
