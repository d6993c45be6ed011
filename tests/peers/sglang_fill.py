"""Builds models and fills them from checkpoints with SGLang's own loader, as on an H100: see sglang_gpu.py.

Runs in the sglang environment, as `python -m peers.sglang_fill`. Each line of input is a JSON list of a checkpoint and
a number of ranks. The answer is a line of JSON, whose `fault` is empty if the checkpoint loaded whole. SGLang keeps its
settings in globals, so a process is forked for each.
"""

import json
import os
import re
import sys
import traceback
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from peers import sglang_gpu  # isort: skip

import torch
import transformers
from sglang.srt import runtime_context
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import parallel_state
from sglang.srt.layers.dp_attention import initialize_dp_attention
from sglang.srt.layers.moe.utils import initialize_moe_config
from sglang.srt.layers.quantization.fp4_utils import initialize_fp4_gemm_config
from sglang.srt.layers.quantization.fp8_utils import initialize_fp8_gemm_config
from sglang.srt.model_loader import loader as loaders
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.models import registry  # noqa: F401 (imports every model)
from sglang.srt.server_args import ServerArgs
from torch.testing._internal.distributed import fake_pg

from peers.filling import Unloaded, require_whole

DEFAULTED = re.compile(r"\.(q|k|v|prob)_(scale|zero_point)$")
# Parameters that are made whether or not they are used.
OPTIONAL = re.compile(r"g_idx|weight_shape|input_(global_)?scale")
# Tensors that say nothing, the second copy of a fused pair's scale, and Llama 4's tower, built only on request.
SPARE = r"\.g_idx$|weight_shape|kv_a_proj_with_mqa\.weight_scale_2$|^(vision_model|multi_modal_projector)\."

# Real checkpoints of these types bring a config class of their own.
for model_type in ("bailing_moe", "llada2_moe"):
    kind = type(model_type, (transformers.PreTrainedConfig,), {"model_type": model_type})
    transformers.AutoConfig.register(model_type, kind, exist_ok=True)


def become_last_rank(checkpoint: str, ranks: int) -> None:
    arguments = ServerArgs(model_path=checkpoint, tp_size=ranks, device="cuda", skip_tokenizer_init=True)
    runtime_context.publish(arguments, role="scheduler", ranks=runtime_context.SpawnRanks(ranks - 1, gpu_id=0))
    torch.distributed.init_process_group("fake", rank=ranks - 1, world_size=ranks, store=fake_pg.FakeStore())
    parallel_state.GroupCoordinator = sglang_gpu.lone_group
    parallel_state.init_distributed_environment(ranks, ranks - 1, local_rank=0, backend="fake")
    parallel_state.initialize_model_parallel(backend="fake")
    initialize_dp_attention(arguments)
    initialize_moe_config()
    initialize_fp8_gemm_config()
    initialize_fp4_gemm_config()


def share_to_fill(config: Any, module: Any) -> float:
    """Less than 1 where gpt-oss's experts are padded for a kernel."""
    if type(getattr(module, "quant_method", None)).__name__ != "Mxfp4MoEMethod":
        return 1
    _, hidden, pairs = module.w2_weight.shape
    return float(config.hidden_size * config.intermediate_size / module.moe_tp_size / (hidden * pairs * 2))


def require_latent_maps(model: Any) -> None:
    """Latent attention decodes kv_b_proj by itself, and does not check the result."""
    for name, module in model.named_modules():
        keys = getattr(module, "w_kc", None)
        if keys is not None and (not keys.is_floating_point() or keys.shape[-1] != module.kv_lora_rank):
            raise Unloaded(f"{name}.kv_b_proj is decoded to {keys.dtype} {list(keys.shape)}")


def load(checkpoint: str, ranks: int) -> None:
    """As the last rank, whose share ends where the checkpoint's tensors do."""
    become_last_rank(checkpoint, ranks)
    config, settings, cpu = ModelConfig(checkpoint), LoadConfig(), torch.device("cpu")
    loader = loaders.DefaultModelLoader(settings)
    fusion = runtime_context.get_model().override(shared_experts=loaders.resolve_model_shared_experts(config, settings))
    with fusion, sglang_gpu.OnTheCpu(), set_default_torch_dtype(config.dtype), torch.no_grad():
        model = loader.construct_model(model_config=config, device_config=SimpleNamespace(device="cpu"))
        tensors = {name: tensor.clone() for name, tensor in loader._get_all_weights(config, model)}
        defaults = [(value, value.clone()) for name, value in model.named_parameters() if DEFAULTED.search(name)]

        symmetric = getattr(config.hf_config, "quantization_config", {}).get("sym")
        spare = re.compile(SPARE + (r"|\.qzeros$" if symmetric else ""))

        def fill() -> None:
            for value, default in defaults:
                value.copy_(default)
            loader.load_weights_only(model, iter(tensors.items()), cpu)

        with sglang_gpu.NoKernels():
            require_whole(model, fill, tensors, partial(share_to_fill, config.hf_text_config), OPTIONAL, spare)
            require_latent_maps(model)
            loader.postprocess_weights(model, cpu)


def answer(checkpoint: str, ranks: int) -> dict[str, Any]:
    try:
        load(checkpoint, ranks)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        fault = f"{type(error).__name__} at {Path(place.filename).name}:{place.lineno}: {error}"
        return {"fault": fault, "trace": traceback.format_exc()}
    return {"fault": "", "trace": ""}


if __name__ == "__main__":
    for line in sys.stdin:
        if not os.fork():
            with redirect_stdout(sys.stderr):
                result = answer(*json.loads(line))
            print("answer", json.dumps(result), flush=True)
            os._exit(0)
        if status := os.wait()[1]:
            print("answer", json.dumps({"fault": f"the process ended with status {status}", "trace": ""}), flush=True)
