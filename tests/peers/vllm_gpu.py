"""Makes vLLM's CUDA package take this machine for an H100. Import it before vLLM, in the vllm-cuda environment.

vLLM then builds its NVIDIA models and runs its own choosers of linear and expert kernels. Tensors stay on the CPU, and
no kernel is called. Attention, which no checkpoint's layout depends on, gets the first backend that vLLM would try.
"""

# ruff: noqa: E402 (each import must find the patches above it)
import os
import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

os.environ.update(DO_NOT_TRACK="1", HF_HUB_OFFLINE="1", TORCH_COMPILE_DISABLE="1", CUDA_VISIBLE_DEVICES="")
os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_LOGGING_LEVEL="ERROR", OMP_NUM_THREADS="1")

import torch

MEMORY, PROCESSORS = 80 * 2**30, 132
PROPERTIES = SimpleNamespace(
    major=9, minor=0, name="NVIDIA H100", total_memory=MEMORY, multi_processor_count=PROCESSORS
)


# For each kernel, the function that vLLM has for the shapes of its results.
SHAPES: dict[str, Callable[..., Any]] = {}


class Kernels:
    """Stands for a compiled extension, which cannot be opened without a driver. CUTLASS has FP4 only from Blackwell."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if "supports" in name or "supported" in name:
            return lambda *_: "fp4" not in name
        kernel: Any = SHAPES.get(f"_C::{name}") or (lambda *_, **__: None)  # the others write into an argument
        kernel.default = kernel.out = kernel  # its overloads
        return kernel


for extension in ("_C_stable_libtorch", "_moe_C_stable_libtorch", "vllm_flash_attn._vllm_fa2_C"):
    sys.modules[f"vllm.{extension}"] = ModuleType(extension)
torch.ops._C = Kernels()
torch.library.register_fake = lambda name, *_, **__: lambda shapes: SHAPES.setdefault(str(name), shapes)
torch.cuda.get_device_capability = lambda *_, **__: (9, 0)
torch.cuda.get_device_properties = lambda *_, **__: PROPERTIES
torch.cuda.get_device_name = lambda *_, **__: PROPERTIES.name
torch.cuda._exchange_device = torch.cuda._maybe_exchange_device = lambda _: 0
torch.cuda.current_device = torch.accelerator.current_device_index = lambda: 0
for handle in ("Stream", "Event"):
    setattr(torch.cuda, handle, type(handle, (), {"__init__": lambda *_, **__: None}))
torch.cuda.current_stream = torch.cuda.set_stream = lambda *_, **__: None

import humming.device
import vllm.platforms

DEVICE = SimpleNamespace(
    index=0, sm_major=9, sm_minor=0, sm_version=90, sm_count=PROCESSORS, is_ppu=False, name=PROPERTIES.name
)
humming.device.DeviceInfo.__new__ = lambda *_: DEVICE
humming.device.current_device._value = DEVICE

import humming.ops
import humming.transform
import humming.tune


def rescaled(tensor: Any, numerator: int, denominator: int, dtype: Any) -> Any:
    length, rest = divmod(tensor.shape[-1] * numerator, denominator)
    assert not rest, "Humming takes codes in runs of 32"
    return tensor.new_zeros((*tensor.shape[:-1], length), dtype=dtype or torch.int32)


humming.ops.pack_weight = lambda codes, bits: rescaled(rescaled(codes, 1, 32, None), bits, 1, None)
humming.ops.unpack_weight = lambda words, bits, dtype=None: rescaled(rescaled(words, 1, bits, None), 32, 1, dtype)
humming.ops.convert_weight = lambda words, *_, check_only=False, **__: torch.tensor(False) if check_only else words

humming.tune.get_heuristics_config = lambda *_, **__: []  # tile sizes, which take seconds to choose

# Humming's last step reorders the codes for its kernels, on the GPU. This leaves them as its own checks passed them.
humming.transform.transform_humming_tensors = lambda config, tensors, **_: humming.transform.check_and_pad_tensors(
    config, tensors
)

vllm.platforms.resolve_current_platform_cls_qualname = lambda: "vllm.platforms.cuda.NonNvmlCudaPlatform"

import flashinfer.fused_moe
import vllm.utils.deep_gemm

flashinfer.fused_moe.interleave_moe_weights_for_sm90_mixed_gemm = lambda codes, *_: codes
vllm.utils.deep_gemm.transform_sf_into_required_layout = lambda sf, *_, **__: sf

from vllm.distributed import parallel_state
from vllm.model_executor.models import registry
from vllm.platforms import cuda
from vllm.v1.worker import workspace


def first_attention_backend(_: Any, /, selected: Any, attn_selector_config: Any, **__: Any) -> str:
    settings = attn_selector_config
    family = "FLASHMLA_SPARSE" if settings.use_sparse else "TRITON_MLA" if settings.use_mla else "TRITON_ATTN"
    return cuda.AttentionBackendEnum[family].get_path()


cuda.CudaPlatformBase.get_attn_backend_cls = classmethod(first_attention_backend)
cuda.CudaPlatformBase.device_count = classmethod(lambda _: 8)
cuda.CudaPlatformBase.is_pin_memory_available = classmethod(lambda _: False)
workspace._manager = mock.MagicMock(**{"get_simultaneous.side_effect": lambda *shapes: [None] * len(shapes)})
registry._run_in_subprocess = lambda inspect: inspect()


def join_group(rank: int, ranks: int) -> None:
    """Makes this process one rank of a tensor-parallel group. Loading never talks to the others."""

    def group(rank: int, size: int) -> Any:
        return mock.MagicMock(
            device="cpu",
            rank=rank,
            local_rank=rank,
            rank_in_group=rank,
            world_size=size,
            ranks=list(range(size)),
            is_first_rank=rank == 0,
            is_last_rank=rank == size - 1,
            **{"device_group.size.return_value": size, "device_group.rank.return_value": rank},
        )

    for name in ("_WORLD", "_TP", "_EP", "_ETP"):
        setattr(parallel_state, name, group(rank, ranks))
    for name in ("_PP", "_DP", "_DCP", "_PCP"):
        setattr(parallel_state, name, group(0, 1))


class OnTheCpu(torch.overrides.TorchFunctionMode):
    """Tensors that are asked for on the GPU are made on the CPU."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def moved(value: Any) -> Any:
            return "cpu" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value

        kwargs = {key: moved(value) for key, value in (kwargs or {}).items() if key != "pin_memory"}
        if isinstance(kwargs.get("device"), int):
            kwargs["device"] = "cpu"
        return args[0] if func is torch.Tensor.cuda else func(*map(moved, args), **kwargs)
