"""Each plain rule against its vendor's own functions, on values that real models seldom hold."""

from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
import torch
from auto_round.data_type.int import quant_tensor_asym, quant_tensor_sym
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from support.command import execute, tool

# Importing auto_round adds this row, which then overrides every model's own RoPE in the other tests of this process.
ROPE_INIT_FUNCTIONS.pop("default", None)

ROWS, COLS = 256, 256
DTYPES = ["bfloat16", "float16", "float32"]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def hard_matrix(dtype: str) -> torch.Tensor:
    random = np.random.default_rng(0)
    values = 0.02 * random.standard_normal((ROWS, COLS))
    values[:32] = 0.02 * random.standard_t(2, (32, COLS))
    values[32:64] = random.integers(-32, 33, (32, COLS)) / 64  # ties
    values[64:72] = np.abs(values[64:72]) + 0.1
    values[72:80] = -np.abs(values[72:80])
    values[80:82] = [[0.37], [-0.011]]
    values[82:84] = 0
    values[84:92] *= random.random((8, COLS)) < 0.1  # zeros of both signs
    values[92:124] *= 2.0 ** -np.arange(32)[:, None]
    return torch.from_numpy(values).to(getattr(torch, dtype))


@dataclass
class Tile:
    scales: torch.Tensor
    offsets: torch.Tensor
    tensor_scale: float
    codes: torch.Tensor


def ours(folder: Path, rule: str, scheme: str, weights: torch.Tensor) -> Tile:
    weights.float().numpy().tofile(folder / "in")
    dtype = str(weights.dtype).removeprefix("torch.")
    execute(tool("rounding_tool"), rule, scheme, dtype, ROWS, COLS, folder / "in", folder / "out")
    data = torch.from_numpy(np.fromfile(folder / "out", np.uint8))
    floats = data[: -ROWS * COLS].view(torch.float32)
    scales, offsets = floats[:-1].reshape(2, ROWS, -1)
    return Tile(scales, offsets, floats[-1].item(), data[-ROWS * COLS :].reshape(ROWS, COLS))


def assert_equal(found: torch.Tensor, expected: torch.Tensor) -> None:
    differs = found.float() != expected.float().reshape(found.shape)
    assert not differs.any(), f"rows {differs.any(1).nonzero().flatten().tolist()} differ"


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scheme", [*(f"affine{bits}-g64" for bits in (2, 3, 4, 5, 6, 8)), "nvfp4", "mxfp4", "mxfp8"])
def test_mlx(tmp_path: Path, scheme: str, dtype: str) -> None:
    weights = hard_matrix(dtype)
    tile = ours(tmp_path, "mlx", scheme, weights)
    array = mx.array(weights.float().numpy()).astype(getattr(mx, dtype))
    if scheme.startswith("affine"):
        bits = int(scheme[6])
        words, scales, biases = mx.quantize(array, 64, bits)
        assert_equal(tile.scales, torch.tensor(np.array(scales.astype(mx.float32))))
        assert_equal(tile.offsets, torch.tensor(np.array(biases.astype(mx.float32))))
    else:
        bits = int(scheme[-1])
        words, scales = mx.quantize(array, mode=scheme)
        scale_type = torch.float8_e4m3fn if scheme == "nvfp4" else torch.float8_e8m0fnu
        assert_equal(tile.scales, torch.tensor(np.array(scales)).view(scale_type))
    stream = np.unpackbits(np.array(words).view(np.uint8), bitorder="little")
    assert_equal(tile.codes, torch.tensor(np.packbits(stream.reshape(-1, bits), axis=1, bitorder="little")))


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("kind", ["int", "uint"])
def test_auto_round(tmp_path: Path, kind: str, bits: int) -> None:
    weights = hard_matrix("bfloat16").float()
    tile = ours(tmp_path, "autoround", f"{kind}{bits}-g32", weights)
    values, scales, zero_points = (quant_tensor_sym if kind == "int" else quant_tensor_asym)(weights, bits, 32)
    assert_equal(tile.scales, scales)
    if kind == "uint":
        assert_equal(tile.offsets, zero_points)
    assert_equal(tile.codes, (values.reshape(-1, 32) / scales + zero_points).round())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("scheme", "preset"),
    [
        ("int4-g128", "W4A16"),
        ("int8-channel", "W8A8"),
        ("uint4-g128", "W4A16_ASYM"),
        ("fp8", "FP8"),
        ("fp8-channel", "FP8_DYNAMIC"),
        ("fp8-block", "FP8_BLOCK"),
        ("nvfp4", "NVFP4A16"),
        ("mxfp4", "MXFP4A16"),
        ("mxfp8", "MXFP8A16"),
    ],
)
def test_compressed_tensors(tmp_path: Path, scheme: str, preset: str, dtype: str) -> None:
    weights = hard_matrix(dtype)
    tile = ours(tmp_path, "compressed-tensors", scheme, weights)
    arguments = preset_name_to_scheme(preset, ["Linear"]).weights
    assert arguments is not None
    height = {"fp8": ROWS, "fp8-block": 128}.get(scheme, 1)
    blocks = weights.reshape(ROWS // height, height, tile.scales.shape[1], -1)
    overall = generate_gparam(weights.min()[None], weights.max()[None]) if scheme == "nvfp4" else None
    scales, zero_points = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, overall)
    scales = scales.to(weights.dtype)
    levels = quantize(weights, scales, zero_points, arguments, global_scale=overall)

    assert tile.tensor_scale == (1 if overall is None else overall.item())
    assert_equal(tile.scales, scales.repeat_interleave(height, 0))
    middle = 2 ** (arguments.num_bits - 1)
    if scheme.startswith("uint"):
        assert_equal(tile.offsets, zero_points.float() + middle)
    if "int" in scheme:
        assert_equal(tile.codes, levels.float() + middle)
    elif "fp4" in scheme:
        assert_equal(E2M1[tile.codes.long()], levels)
        assert_equal(tile.codes >= 8, levels.signbit())
    else:
        assert_equal(tile.codes.view(torch.float8_e4m3fn), levels)
