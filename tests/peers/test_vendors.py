"""With plain rounding, bitmill's tensors are the vendors' own, bit for bit."""

import re
from pathlib import Path

import pytest

from peers.vendors import vendor_output
from support.command import quantize
from support.decoding import split_modules
from support.tensors import Tensor, differences, read_folder

LONG = pytest.mark.long
CALIBRATED = re.compile(r"\.input_(global_)?scale$")


def case(tool: str, variant: str, options: str, *marks: pytest.MarkDecorator) -> object:
    return pytest.param(tool, variant, options.split(), marks=marks, id=f"{tool}-{variant}")


def data_free(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if not CALIBRATED.search(name)}


def quantized(folder: Path) -> dict[str, Tensor]:
    modules, _ = split_modules(read_folder(folder))
    assert modules
    return data_free({f"{name}.{part}": tensor for name, parts in modules.items() for part, tensor in parts.items()})


@pytest.mark.parametrize(
    ("tool", "variant", "options"),
    [
        case("mlx-lm", "3", "--format mlx --bits 3"),
        case("mlx-lm", "4", "--format mlx --bits 4"),
        case("mlx-lm", "mxfp4", "--format mlx --scheme mxfp4", LONG),
        case("mlx-lm", "nvfp4", "--format mlx --scheme nvfp4", LONG),
        case("mlx-lm", "mxfp8", "--format mlx --scheme mxfp8", LONG),
        case("auto-round", "model_free-4", "--format autoround --bits 4 --group-size 64"),
        case("llmcompressor", "W4A16", "--format compressed-tensors --scheme int4-g64"),
        case("llmcompressor", "NVFP4A16", "--format compressed-tensors --scheme nvfp4"),
        case("llmcompressor", "FP8_DYNAMIC", "--format compressed-tensors --scheme fp8-channel"),
        case("llmcompressor", "W4A16_ASYM", "--format compressed-tensors --scheme uint4-g64", LONG),
        case("llmcompressor", "W8A16", "--format compressed-tensors --scheme int8-g64", LONG),
        case("llmcompressor", "MXFP4A16", "--format compressed-tensors --scheme mxfp4", LONG),
        case("llmcompressor", "FP8_BLOCK", "--format compressed-tensors --scheme fp8-block", LONG),
        case("nvidia-modelopt", "W4A16_NVFP4", "--format modelopt --scheme nvfp4"),
        case("nvidia-modelopt", "FP8_DEFAULT", "--format modelopt --scheme fp8 --windows 1 --window 16"),
        case("nvidia-modelopt", "FP8_PER_CHANNEL_PER_TOKEN", "--format modelopt --scheme fp8-channel", LONG),
    ],
)
def test_every_tensor_of_smollm2(tmp_path: Path, smol: Path, tool: str, variant: str, options: list[str]) -> None:
    ours, theirs = quantize(smol, tmp_path / "out", *options), vendor_output(tool, variant, smol)
    assert differences(data_free(read_folder(ours)), data_free(read_folder(theirs))) == []


@LONG
def test_gptq_of_smollm2(tmp_path: Path, smol: Path) -> None:
    """auto-round casts the other tensors here, to a type that depends on the CPU."""
    ours = quantize(smol, tmp_path / "out", "--format", "gptq", "--group-size", "64")
    assert differences(quantized(ours), quantized(vendor_output("auto-round", "auto_gptq-4", smol))) == []


@LONG
@pytest.mark.parametrize(
    ("tool", "variant", "options"),
    [
        # mlx-lm gives these two of granite's projections 8 bits.
        case("mlx-lm", "4", "--format mlx --set *.o_proj=affine8-g64 --set *.down_proj=affine8-g64"),
        case("auto-round", "auto_round-4", "--format autoround --group-size 64"),
        case("llmcompressor", "W4A16", "--format compressed-tensors --scheme int4-g64"),
        case("nvidia-modelopt", "W4A16_NVFP4", "--format modelopt --scheme nvfp4"),
    ],
)
def test_the_matrices_of_granite(tmp_path: Path, granite: Path, tool: str, variant: str, options: list[str]) -> None:
    ours = quantize(granite, tmp_path / "out", *options)
    assert differences(quantized(ours), quantized(vendor_output(tool, variant, granite))) == []
