"""Makes SGLang believe that it has an H100. Import this before SGLang.

Its kernel packages are mocks, and no kernel is run. The config, the choice of each layer's method, the shape tests, the
names and the buffers are all its own.
"""

import concurrent.futures
import importlib.abc
import importlib.util
import os
import sys
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

os.environ.update(HF_HUB_OFFLINE="1", TORCH_COMPILE_DISABLE="1", OMP_NUM_THREADS="1")

import torch
import torch._dynamo
import transformers.modeling_utils  # noqa: F401 (these look for a GPU as they are imported)
import triton
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

KERNEL_PACKAGES = {
    "sgl_kernel",
    "flashinfer",
    "deep_gemm",
    "cutlass",
    "quack",
    "tilelang",
    "sgl_fa3",
    "flash_mla",
    "cuda",
}


class MockModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, mock.MagicMock(name=name))
        return getattr(self, name)


class MockKernels(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, *_: Any) -> Any:
        mocked = name.partition(".")[0] in KERNEL_PACKAGES
        return importlib.util.spec_from_loader(name, self, is_package=True) if mocked else None

    def create_module(self, spec: Any) -> ModuleType:
        return MockModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def pretend_hopper() -> None:
    properties = SimpleNamespace(major=9, minor=0, name="H100", total_memory=80 << 30, multi_processor_count=132)
    answers = {
        "is_available": True,
        "is_initialized": True,
        "device_count": 1,
        "current_device": 0,
        "max_memory_allocated": 0,
        "mem_get_info": (80 << 30, 80 << 30),
        "get_device_name": properties.name,
        "get_device_capability": (properties.major, properties.minor),
        "get_device_properties": properties,
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, mock.Mock(return_value=answer))
    for name in ("Stream", "Event", "current_stream", "empty_cache", "synchronize", "set_device"):
        setattr(torch.cuda, name, mock.MagicMock())
    sys.meta_path.insert(0, MockKernels())


class AtOnce(concurrent.futures.ThreadPoolExecutor):
    """Some models load in threads, where torch's modes do not hold."""

    def submit(self, function: Any, /, *arguments: Any, **options: Any) -> Any:
        future: Any = concurrent.futures.Future()
        future.set_result(function(*arguments, **options))
        return future


class OnTheCpu(TorchFunctionMode):
    """Puts on the CPU what a model asks for on the GPU."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = dict(options or {})
        if options.get("device") is not None and str(options["device"]) != "meta":
            options["device"] = "cpu"
        if function is torch.Tensor.cuda:
            return arguments[0]
        if function is torch.Tensor.to and arguments[1:] and isinstance(arguments[1], str | int | torch.device):
            arguments = (arguments[0], "cpu", *arguments[2:])
        return function(*arguments, **options)


class NoKernels(TorchDispatchMode):
    """Passes over SGLang's own operators, which fill tensors that their callers made."""

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        return None if operator.namespace == "sglang" else operator(*arguments, **(options or {}))


def lone_group(group_ranks: list[list[int]], **_: Any) -> Any:
    """A group of ranks that never speak."""
    rank = torch.distributed.get_rank()
    (ranks,) = [ranks for ranks in group_ranks if rank in ranks]
    place = {"rank_in_group": ranks.index(rank), "is_first_rank": rank == ranks[0], "is_last_rank": rank == ranks[-1]}
    return mock.MagicMock(ranks=ranks, rank=rank, local_rank=0, device="cpu", world_size=len(ranks), **place)


def awq_dequantize(codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor) -> torch.Tensor:
    """Gives the shape that the kernel would: a word holds eight outputs."""
    return scales.new_zeros(codes.shape[0], codes.shape[1] * 8)


pretend_hopper()

from sgl_kernel.scalar_type import scalar_types  # noqa: E402
from sglang.kernels.jit import utils as jit  # noqa: E402

for code_type, bits in {"uint4": 4, "uint4b8": 4, "uint8": 8, "uint8b128": 8}.items():
    getattr(scalar_types, code_type).size_bits = bits
importlib.import_module("sglang.kernels.ops.quantization.awq_dequantize").awq_dequantize = awq_dequantize  # type: ignore[attr-defined]
jit.load_jit = mock.MagicMock()
triton.JITFunction.run = mock.MagicMock()
concurrent.futures.ThreadPoolExecutor = AtOnce  # type: ignore[misc]
