"""Scores tokens with checkpoints in vLLM. Runs in the vllm environment, as `python -m peers.vllm_scores`.

Each line of input is a JSON list of a checkpoint, tokens, `stock` and a folder. A fresh process, forked so that vLLM is
imported only once, writes `log` and `scores.json` there; its exit status is the line printed.

vLLM's CPU build has kernels for few schemes, and without AVX-512 for none. So, unless `stock` is true, vLLM builds the
quantized model as it would for a Hopper GPU and fills it from the checkpoint: the config, the names, the fusing and the
shapes are all its own. Its buffers are then decoded as its GPU kernels read them, into a float twin that vLLM runs.
Neither those kernels' limits nor the rounding of activations is exercised.
"""

import importlib
import json
import multiprocessing
import os
import pkgutil
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

os.environ.update(
    DO_NOT_TRACK="1",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_OFFLINE="1",
    TORCH_COMPILE_DISABLE="1",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",  # the loader below must be in the worker's process
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
)

import numpy as np
import torch
import vllm
import vllm.entrypoints.llm
import vllm.v1.worker.cpu_worker
from vllm.model_executor.layers.fused_moe.oracle.int_wna16 import WNA16MoEBackend
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum
from vllm.utils.torch_utils import set_default_torch_dtype

from support.decoding import SCALES, Reading, decode_module
from support.tensors import STORAGE, Array, Tensor

QUANTIZATION = "vllm.model_executor.layers.quantization"
KERNEL_CHOOSER = re.compile(r"(init|choose)_\w+_linear_kernel")
BACKEND_CHOOSER = re.compile(r"select_\w+_moe_backend")
TYPES = {
    torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.float8_e4m3fn: "F8_E4M3",
    torch.int64: "I64", torch.int32: "I32", torch.int8: "I8", torch.uint8: "U8",
}  # fmt: skip


# vLLM imports these on first use, which would be too late to patch them.
importlib.import_module(QUANTIZATION).get_quantization_config("modelopt")
for package in (f"{QUANTIZATION}.inc.schemes", f"{QUANTIZATION}.compressed_tensors.compressed_tensors_moe"):
    for member in pkgutil.iter_modules(importlib.import_module(package).__path__):
        if re.search(r"wna16|fp[48]", member.name):
            importlib.import_module(f"{package}.{member.name}")


class Hopper(Platform):
    _enum = PlatformEnum.CUDA

    @classmethod
    def get_device_capability(cls, device_id: int = 0) -> Any:
        return DeviceCapability(9, 0)


@contextmanager
def as_on_a_gpu() -> Iterator[None]:
    """Lets the quantization methods take their GPU paths, with kernels that are never called."""
    kernel = mock.MagicMock(__name__="NoKernel")
    with ExitStack() as patches:
        for module in [module for name, module in sys.modules.items() if name.startswith(QUANTIZATION)]:
            for name in list(vars(module)):
                if name == "current_platform":
                    patches.enter_context(mock.patch.object(module, name, Hopper()))
                elif KERNEL_CHOOSER.fullmatch(name):
                    patches.enter_context(mock.patch.object(module, name, return_value=kernel))
                elif BACKEND_CHOOSER.fullmatch(name):
                    patches.enter_context(
                        mock.patch.object(module, name, return_value=(WNA16MoEBackend.MARLIN, kernel))
                    )
        yield


def octets(buffer: Any) -> Any:
    return buffer.data.reshape(-1).view(torch.uint8)


def as_tensor(buffer: Any) -> Tensor:
    dtype = TYPES[buffer.dtype]
    return Tensor(dtype, octets(buffer).numpy().view(STORAGE[dtype]).reshape(buffer.shape))


def decode(buffers: dict[str, Any], shape: tuple[int, ...], widths: list[int], expert: bool) -> Array:
    """One matrix, whose rows are those of fused members of the given widths."""
    parts = {name: as_tensor(buffer) for name, buffer in buffers.items() if name != "g_idx"}
    if not parts.keys() & set(SCALES):
        return parts["weight"].values
    for name in parts.keys() & {"weight_scale_2", "weight_global_scale"}:
        # Members cannot differ in these: a linear kernel takes the largest, an expert kernel the first.
        scales = parts[name].values.reshape(-1)
        parts[name] = Tensor.of(scales[0] if expert else scales.max(), "F32")
    if "weight_scale" in parts and parts["weight_scale"].raw.size == len(widths):
        parts["weight_scale"] = Tensor.of(parts["weight_scale"].values.reshape(-1).repeat(widths), "F32")
    return decode_module(parts | {"weight_shape": Tensor.of(shape, "I64")}, Reading(zero="middle"))


def decode_parameter(module: Any, name: str, shape: tuple[int, ...]) -> Any:
    buffers = dict(module.named_parameters(recurse=False))
    if name == "weight" and buffers.keys() & set(SCALES):
        return torch.from_numpy(decode(buffers, shape, module.output_partition_sizes, expert=False))
    if name in ("w13_weight", "w2_weight"):
        prefix = name.removesuffix("weight")
        stacks = {key.removeprefix(prefix): buffer for key, buffer in buffers.items() if key.startswith(prefix)}
        widths = [shape[1] // 2] * 2 if prefix == "w13_" else [shape[1]]
        experts = ({key: stack[index] for key, stack in stacks.items()} for index in range(shape[0]))
        return torch.from_numpy(np.stack([decode(expert, shape[1:], widths, expert=True) for expert in experts]))
    return buffers[name]


def require_input_scales(model: Any) -> None:
    for path, module in model.named_modules():
        method = getattr(module, "quant_method", None)
        weight_only = getattr(method, "use_a16", False) or getattr(method, "akey", "quantized") is None
        for name, buffer in module.named_parameters(recurse=False):
            if "input_" in name and not weight_only and not (buffer.float() > 0).all():
                sys.exit(f"{path}.{name} was not wholly loaded")


class TwinLoader(DefaultModelLoader):
    quantized: Any  # the VllmConfig of the real checkpoint

    def load_weights(self, model: Any, model_config: Any) -> None:
        config = self.quantized
        loader = DefaultModelLoader(config.load_config)
        with as_on_a_gpu(), set_default_torch_dtype(config.model_config.dtype):
            loaded = loader.create_model(config, config.model_config)
            for buffer in loaded.parameters():
                octets(buffer).fill_(0xFF)  # a NaN in every float type, so that what stays unloaded shows
            loader.load_weights(loaded, config.model_config)
        require_input_scales(loaded)
        for path, parameter in model.named_parameters():
            owner, _, name = path.rpartition(".")
            parameter.data.copy_(decode_parameter(loaded.get_submodule(owner), name, tuple(parameter.shape)))
            if not parameter.isfinite().all():
                sys.exit(f"{path} was not wholly loaded")


def score(checkpoint: Path, tokens: list[int], stock: bool) -> list[float]:
    room = len(tokens) + 1
    config = json.loads((checkpoint / "config.json").read_text())
    method = config.pop("quantization_config", {}).get("quant_method")
    arguments = vllm.EngineArgs(
        model=str(checkpoint),
        dtype="float16" if method == "awq" else "bfloat16",  # scales are loaded in this type
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=room,
        max_num_batched_tokens=room,
        max_num_seqs=1,
        kv_cache_memory_bytes=2**28,
        gpu_memory_utilization=0.05,
    )
    with tempfile.TemporaryDirectory() as twin:
        if not stock:
            TwinLoader.quantized = arguments.create_engine_config()
            register_model_loader("twin")(TwinLoader)
            Path(twin, "config.json").write_text(json.dumps(config))
            arguments = replace(arguments, model=twin, tokenizer=None, dtype="float32", load_format="twin")
        engine = vllm.LLM.from_engine_args(arguments)
    sampling = vllm.SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
    (result,) = engine.generate({"prompt_token_ids": tokens}, sampling, use_tqdm=False)
    return [result.prompt_logprobs[place][tokens[place]].logprob for place in range(1, len(tokens))]


def answer(checkpoint: str, tokens: list[int], stock: bool, folder: str) -> None:
    with Path(folder, "log").open("w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    Path(folder, "scores.json").write_text(json.dumps(score(Path(checkpoint), tokens, stock)))


if __name__ == "__main__":
    for line in sys.stdin:
        process = multiprocessing.get_context("fork").Process(target=answer, args=json.loads(line))
        process.start()
        process.join()
        print("status", process.exitcode, flush=True)
