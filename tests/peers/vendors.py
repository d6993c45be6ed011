"""What the vendors' own tools write, with plain rounding. Each output is made in its own process, and cached.

python -m peers.vendors TOOL VARIANT MODEL OUTPUT
"""

import hashlib
import importlib.metadata
import inspect
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from support.command import execute
from support.places import CACHE, ROOT

GROUP_SIZE = 64  # SmolLM2's width is no multiple of 128


def mlx_lm(variant: str, model: str, output: str) -> None:
    """A variant is a width, or one of MLX's floating-point modes."""
    from mlx_lm import convert

    settings = {"q_bits": int(variant), "q_group_size": GROUP_SIZE} if variant.isdigit() else {"q_mode": variant}
    convert(model, output, quantize=True, **settings)


def auto_round(variant: str, model: str, output: str) -> None:
    """A variant is FORMAT-BITS. The format "model_free" is AutoRound's own, by the flow that loads no model: that
    leaves the other tensors' type alone on every CPU, but cannot split stacked experts."""
    from auto_round import AutoRound

    layout, bits = variant.split("-")
    settings = {"bits": int(bits), "group_size": GROUP_SIZE, "sym": layout != "auto_awq"}
    plain = {"iters": 0, "disable_opt_rtn": True, "enable_torch_compile": False, "device_map": "cpu"}
    flow = {"model_free": True} if layout == "model_free" else {"disable_model_free": True}
    job = AutoRound(model, **settings, **plain, **flow)
    job.quantize_and_save(output, format=layout.replace("model_free", "auto_round"))


def _float_model(model: str) -> Any:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(model, dtype="auto")


def llmcompressor(variant: str, model: str, output: str) -> None:
    """A variant is the name of a preset."""
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    scheme = preset_name_to_scheme(variant, ["Linear"])
    if scheme.weights.group_size == 128:
        scheme.weights.group_size = GROUP_SIZE
    network = _float_model(model)
    oneshot(model=network, recipe=QuantizationModifier(config_groups={"group_0": scheme}, ignore=["lm_head"]))
    network.save_pretrained(output, save_compressed=True)


def modelopt(variant: str, model: str, output: str) -> None:
    """A variant is the name of a preset. The tokens serve only to trace which matrices share an input."""
    import modelopt.torch.quantization as quantization
    import torch
    from modelopt.torch.export import export_hf_checkpoint

    network = _float_model(model)
    quantization.quantize(network, getattr(quantization, f"{variant}_CFG"), lambda run: run(torch.arange(8)[None]))
    export_hf_checkpoint(network, export_dir=output)


TOOLS: dict[str, Callable[[str, str, str], None]] = {
    "mlx-lm": mlx_lm,
    "auto-round": auto_round,
    "llmcompressor": llmcompressor,
    "nvidia-modelopt": modelopt,
}


def vendor_output(tool: str, variant: str, model: Path) -> Path:
    """`model` is a snapshot in the Hugging Face cache, whose name is its revision."""
    recipe = inspect.getsource(TOOLS[tool]) + importlib.metadata.version(tool) + model.name + str(GROUP_SIZE)
    folder = CACHE / "vendors" / f"{tool}-{variant}-{hashlib.sha256(recipe.encode()).hexdigest()[:12]}"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            execute(sys.executable, "-m", "peers.vendors", tool, variant, model, f"{scratch}/out", cwd=ROOT / "tests")
            (config,) = Path(scratch).glob("out/**/config.json")  # auto-round may add a level
            shutil.move(config.parent, folder)
    return folder


if __name__ == "__main__":
    TOOLS[sys.argv[1]](*sys.argv[2:])
