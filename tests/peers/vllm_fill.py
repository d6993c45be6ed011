"""Builds models and fills them from checkpoints with vLLM's own loader, as on an H100: see vllm_gpu.py.

Runs in the vllm-cuda environment, as `python -m peers.vllm_fill`. Each line of input is a JSON list of a checkpoint
and a number of ranks. The answer is a line of JSON: `fault`, empty if the checkpoint loaded whole, its `trace`, and the
`kernels` chosen.
"""

import gc
import json
import re
import sys
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from peers import vllm_gpu  # isort: skip

import torch
import transformers
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.utils.torch_utils import set_default_torch_dtype

from peers.filling import Unloaded, require_whole

# Real checkpoints of these types bring a config class of their own.
for model_type in ("bailing_moe", "llada2_moe", "lingv3_tts"):
    kind = type(model_type, (transformers.PreTrainedConfig,), {"model_type": model_type})
    transformers.AutoConfig.register(model_type, kind, exist_ok=True)


def share_to_fill(module: Any) -> float:
    """Less than 1 where experts are padded for a kernel."""
    moe = getattr(module, "moe_config", None)
    if not moe:
        return 1
    width = moe.intermediate_size_per_partition_unpadded / moe.intermediate_size_per_partition
    return width * moe.hidden_dim_unpadded / moe.hidden_dim


def optional_parameters(model: Any) -> re.Pattern[str]:
    """Those that have a default, and those that are made whether or not they are used."""
    patterns = [r".*\.(q|k|v|prob)_(scale|zero_point)", r".*g_idx"]
    for path, module in model.named_modules():
        method = getattr(module, "quant_method", None)
        if getattr(method, "use_a16", False) or getattr(method, "akey", "quantized") is None:
            patterns.append(rf"{re.escape(path)}\.\w*input_\w*scale")
        if type(method).__name__ == "HummingLinearMethod":  # for a checkpoint in floats, which it would round itself
            patterns.append(rf"{re.escape(path)}\.weight")
        if hasattr(module, "w2_bias") and not module.moe_config.has_bias:
            patterns.append(rf"{re.escape(path)}\.w(13|2)_bias")
    return re.compile(f"^({'|'.join(patterns)})$")


def spare_tensors(config: Any) -> re.Pattern[str]:
    """GPTQ's layout stores the order of groups, and zero points, even where neither says anything. A latent cache holds
    normalised values, and vLLM runs it with a scale of 1 whatever the checkpoint has."""
    settings = getattr(config.model_config.hf_config, "quantization_config", {})
    leaves = ["g_idx", *["qzeros"] * bool(settings.get("sym")), *["[kv]_scale"] * config.model_config.use_mla]
    return re.compile(rf"\.({'|'.join(leaves)})$")


def require_usable(model: Any, tensors: dict[str, Any]) -> None:
    """Faults that leave every buffer full."""
    for path, module in model.named_modules():
        # DeepSeek-V4's attention multiplies by this weight itself, past the layer's kernel.
        if path.endswith(".wo_a") and not is_floats_or_fp8_blocks(module):
            raise Unloaded(f"{path} would fail at the first token")
        reorder = getattr(module, "permute_qk_weight_for_rotary", None)
        for name, tensor in tensors.items() if reorder else ():
            by_row = re.match(r"(language_)?model\..*\.[qk]_proj\.(qweight|weight_zero_point)$", name)
            if by_row and reorder and reorder(name, tensor)[1] is tensor:
                raise Unloaded(f"{name} keeps an order of rows that RoPE does not expect")


def is_floats_or_fp8_blocks(layer: Any) -> bool:
    weight = getattr(layer, "weight", None)
    if weight is None or weight.dtype != torch.float8_e4m3fn:
        return weight is not None and weight.dtype == torch.bfloat16 and not hasattr(layer, "qweight")
    scale = layer.weight_scale if hasattr(layer, "weight_scale") else layer.weight_scale_inv
    return bool(scale.shape == (weight.shape[0] // 128, weight.shape[1] // 128))


def kernels_of(model: Any) -> set[str]:
    names = set()
    for module in model.modules():
        method = getattr(module, "quant_method", None)
        for holder in (method, getattr(method, "scheme", None), getattr(module, "scheme", None)):
            for value in (holder, *getattr(holder, "__dict__", {}).values()):
                name = value.__name__ if isinstance(value, type) else type(value).__name__
                if re.search(r"(Kernel|Experts\w*|MoEMethod|WNA16Method|HummingLinearMethod)$", name):
                    names.add(name)
    return names


def load(checkpoint: Path, ranks: int, inspect: Callable[[Any], None]) -> None:
    """As the last rank, whose share ends where the checkpoint's tensors do."""
    vllm_gpu.join_group(ranks - 1, ranks)
    arguments = EngineArgs(
        model=str(checkpoint),
        tensor_parallel_size=ranks,
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=64,
        max_num_batched_tokens=64,
        max_num_seqs=1,
        use_tqdm_on_load=False,
    )
    config = arguments.create_engine_config()
    loader = DefaultModelLoader(config.load_config)
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype), torch.no_grad():
        with vllm_gpu.OnTheCpu():
            model = loader.create_model(config, config.model_config)
        inspect(model)
        tensors = {name: tensor.clone() for name, tensor in loader.get_all_weights(config.model_config, model)}
        optional = optional_parameters(model)
        defaults = {name: value.clone() for name, value in model.named_parameters() if optional.search(name)}

        def load_weights() -> None:
            with vllm_gpu.OnTheCpu():  # a head's bias is made only when it turns up
                model.load_weights(iter(tensors.items()))

        require_whole(
            model,
            load_weights,
            tensors,
            share_to_fill,
            optional,
            spare_tensors(config),
        )
        for name, value in model.named_parameters():
            if name in defaults and value.numel() == 1 and not value.float().nan_to_num().any():  # still poisoned
                value.copy_(defaults[name])
        require_usable(model, tensors)
        with vllm_gpu.OnTheCpu():
            for module in model.modules():
                if hasattr(module, "quant_method") and module.quant_method:
                    module.quant_method.process_weights_after_loading(module)


def answer(checkpoint: str, ranks: int) -> dict[str, Any]:
    kernels: set[str] = set()
    try:
        load(Path(checkpoint), ranks, lambda model: kernels.update(kernels_of(model)))
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        fault = f"{type(error).__name__} at {Path(place.filename).name}:{place.lineno}: {error}"
        return {"fault": fault, "trace": traceback.format_exc(), "kernels": sorted(kernels)}
    return {"fault": "", "trace": "", "kernels": sorted(kernels)}


if __name__ == "__main__":
    gc.freeze()  # or collections would walk all of vLLM, again and again
    for line in sys.stdin:
        with redirect_stdout(sys.stderr):
            result = answer(*json.loads(line))
        print("answer", json.dumps(result), flush=True)
