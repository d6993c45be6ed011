"""GGUF's types against llama.cpp's own decoders and encoders, and against the `gguf` package."""

import ctypes
from functools import cache
from pathlib import Path

import gguf
import numpy as np
import pytest

from support.command import execute, tool
from support.llama import llama_cpp

ROWS, COLS = 53, 768
PLAIN = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "MXFP4", "NVFP4"]
SEARCHED = ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS"]

# Where a block's F16 numbers start, so that random bytes can be kept finite.
HALVES = {"Q2_K": [80, 82], "Q3_K": [108], "Q6_K": [208], "MXFP4": [], "NVFP4": []}
HALVES |= {name: [0, 2] for name in ("Q4_1", "Q5_1", "Q4_K", "Q5_K")}


@cache
def libggml() -> ctypes.CDLL:
    return ctypes.CDLL(str(min((llama_cpp() / "lib").glob("libggml-base.*"))))


def address(array: np.ndarray | None) -> ctypes.c_void_p:
    return ctypes.c_void_p(None if array is None else array.ctypes.data)


def empty_blocks(name: str) -> np.ndarray:
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    return np.zeros((ROWS * COLS // weights, size), np.uint8)


def their_values(name: str, blocks: np.ndarray) -> np.ndarray:
    values = np.empty((ROWS, COLS), np.float32)
    decode = getattr(libggml(), "dequantize_row_" + name.lower().replace("_k", "_K"))
    decode(address(blocks), address(values), ctypes.c_int64(values.size))
    return values


def their_blocks(name: str, values: np.ndarray, importance: np.ndarray | None = None) -> np.ndarray:
    blocks, sizes = empty_blocks(name), map(ctypes.c_int64, (0, ROWS, COLS))
    kind = int(gguf.GGMLQuantizationType[name])
    libggml().ggml_quantize_chunk(kind, address(values), address(blocks), *sizes, address(importance))
    return blocks


def ours(folder: Path, verb: str, name: str, *arrays: np.ndarray) -> np.ndarray:
    paths = [folder / f"in{i}" for i in range(len(arrays))]
    for array, path in zip(arrays, paths, strict=True):
        array.tofile(path)
    execute(tool("blocks_tool"), verb, name, ROWS, COLS, paths[0], folder / "out", *paths[1:])
    return np.fromfile(folder / "out", np.float32 if verb == "decode" else np.uint8)


def weights(tails: float) -> np.ndarray:
    random = np.random.default_rng(1)
    sizes = 0.02 * np.exp(0.3 * random.standard_normal(COLS))
    return (sizes * random.standard_t(tails, (ROWS, COLS))).astype(np.float32)


def error(name: str, blocks: np.ndarray, values: np.ndarray, importance: np.ndarray | float = 1.0) -> float:
    return float((importance * (their_values(name, blocks).astype(np.float64) - values) ** 2).sum())


@pytest.mark.parametrize("name", PLAIN + SEARCHED)
def test_any_bytes_decode_alike(tmp_path: Path, name: str) -> None:
    blocks = np.random.default_rng(0).integers(0, 256, empty_blocks(name).shape, np.uint8)
    for at in HALVES.get(name, [0]):
        blocks[:, at + 1] &= 0xBF
        blocks[::9, at : at + 2] = 0
    if name == "MXFP4":
        blocks[:, 0] %= 250
    if name == "NVFP4":
        blocks[:, :4] &= 0x7F
    found = ours(tmp_path, "decode", name, blocks).reshape(ROWS, COLS)
    np.testing.assert_array_equal(found, their_values(name, blocks))
    np.testing.assert_array_equal(found, gguf.dequantize(blocks.reshape(ROWS, -1), gguf.GGMLQuantizationType[name]))


@pytest.mark.parametrize("tails", [4, 100])
@pytest.mark.parametrize("name", PLAIN + SEARCHED)
def test_no_rounding_errs_more_than_llama_quantize(tmp_path: Path, name: str, tails: float) -> None:
    values = weights(tails)
    theirs = error(name, their_blocks(name, values), values)
    assert error(name, ours(tmp_path, "nearest", name, values), values) <= theirs * (1 + 1e-6)
    assert error(name, ours(tmp_path, "search", name, values), values) < theirs
    importance = np.exp(np.random.default_rng(2).standard_normal(COLS)).astype(np.float32)
    weighted = error(name, ours(tmp_path, "search", name, values, importance), values, importance)
    assert weighted < error(name, their_blocks(name, values, importance), values, importance)


@pytest.mark.parametrize("name", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "MXFP4"])
def test_nearest_stores_llama_quantizes_scales(tmp_path: Path, name: str) -> None:
    values = weights(4)
    theirs = their_blocks(name, values)
    size = 1 if name == "MXFP4" else 2 * len(HALVES.get(name, [0]))
    found = ours(tmp_path, "nearest", name, values).reshape(theirs.shape)
    np.testing.assert_array_equal(found[:, :size], theirs[:, :size])


def test_q8_0_never_holds_the_byte_that_has_no_negative(tmp_path: Path) -> None:
    codes = ours(tmp_path, "search", "Q8_0", weights(4)).view(np.int8).reshape(-1, 34)[:, 2:]
    assert codes.min() == -127
