"""Faults to plant in a sound checkpoint: one or more of each kind in docs/check.md."""

import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from support.command import bitmill_json, quantize
from support.editing import edit_json, edit_tensors, settings_files
from support.folders import INDEX
from support.models import make_model
from support.peaks import made_up_peaks
from support.tensors import E4M3, Tensor, read_folder

LAYER = "model.layers.1"
K, OUT, DOWN = f"{LAYER}.self_attn.k_proj", f"{LAYER}.self_attn.o_proj", f"{LAYER}.mlp.down_proj"
EXPERT, NORM = f"{LAYER}.mlp.experts.2.up_proj", f"{LAYER}.input_layernorm.weight"
Plant = Callable[[Path], object]


_SCRATCH = tempfile.TemporaryDirectory(prefix="bitmill-faults-")


@cache
def _sound_job(job: str) -> Path:
    """A folder with a job's `source` and its `sound` output, in which `check` finds no error."""
    family, *options = job.split()
    folder = Path(tempfile.mkdtemp(dir=_SCRATCH.name))
    source = make_model(family).save(folder / "source")
    (source / "tokenizer.json").write_text('{"version": "1.0", "truncation": null, "padding": null}')
    (source / "tokenizer_config.json").write_text('{"chat_template": "{{ messages }}"}')
    peaks = made_up_peaks(source) if family == "llama4" else []  # the forward pass lacks one with two experts a token
    sound = quantize(source, folder / "sound", "--format", *options, *peaks)
    assert bitmill_json("check", sound, "--source", source)["errors"] == 0
    return folder


@dataclass(frozen=True)
class Fault:
    kind: str
    tensor: str  # part of the name that the finding gives
    job: str  # a family, then the options of quantize from the format's name on
    plant: Plant
    options: str = ""  # of check; "--source" stands alone
    mends: str = ""  # "exact" or "close" (not labelled exact), if --fix does

    def make(self, folder: Path) -> tuple[Path, Path, Path]:
        """The source, its sound output, and a copy of that with the fault."""
        made = _sound_job(self.job)
        source, sound = (Path(shutil.copytree(made / name, folder / name)) for name in ("source", "sound"))
        faulty = Path(shutil.copytree(sound, folder / "faulty"))
        self.plant(faulty)
        return source, sound, faulty

    def arguments(self, source: Path) -> list[object]:
        return [part for word in self.options.split() for part in ([word, source] if word == "--source" else [word])]


def setting(change: Callable[[dict[str, Any]], object]) -> Plant:
    return lambda folder: [change(settings) for settings in settings_files(folder)]


def put(**values: Any) -> Plant:
    return setting(lambda settings: settings.update(values))


def in_file(name: str, change: Callable[[Any], object]) -> Plant:
    def plant(folder: Path) -> None:
        with edit_json(folder / name) as document:
            change(document)

    return plant


def tensors(change: Callable[[dict[str, Tensor]], object]) -> Plant:
    def plant(folder: Path) -> None:
        with edit_tensors(folder) as found:
            change(found)

    return plant


def poke(name: str, value: float, at: int | slice = -1) -> Plant:
    """Sets stored elements, which for BF16 and the 8-bit floats are bits."""
    return tensors(lambda found: found[name].raw.reshape(-1).__setitem__(at, value))


def each(suffix: str, change: Callable[[Any], Any]) -> Plant:
    def apply(found: dict[str, Tensor]) -> None:
        for name, tensor in found.items():
            if name.endswith(suffix):
                tensor.raw[...] = change(tensor.raw)

    return tensors(apply)


def remove(part: str) -> Plant:
    return tensors(lambda found: [found.pop(name) for name in list(found) if part in name])


def rename(old: str, new: str) -> Plant:
    return tensors(lambda found: found.update({name.replace(old, new): found.pop(name) for name in list(found)}))


def graft(module: str, *options: str) -> Plant:
    """Takes one module from another output of the same source."""

    def plant(folder: Path) -> None:
        other = read_folder(quantize(folder.parent / "source", folder.parent / "other", "--format", *options))
        remove(module)(folder)
        tensors(lambda found: found.update({name: other[name] for name in other if module in name}))(folder)

    return plant


def exclusions(entries: list[str]) -> Plant:
    return setting(lambda settings: settings.update({"ignore" if "ignore" in settings else "exclude_modules": entries}))


def own_tensor_scale(module: str, part: str, factor: float) -> Plant:
    """The same weights, as a tool would store them that gave the module a smaller tensor scale than its partners'."""

    def change(found: dict[str, Tensor]) -> None:
        for name in found:  # room for the block scales to grow
            if name.endswith(".weight_scale"):
                found[name].raw[...] -= 16
            elif name.endswith(part):
                found[name].raw[...] *= 4 if part == "weight_scale_2" else 1 / 4
        scales = found[f"{module}.weight_scale"].raw
        scales[...] = np.abs(E4M3[scales][..., None] * factor - E4M3[:127]).argmin(-1)
        found[f"{module}.{part}"].raw[...] *= 1 / factor if part == "weight_scale_2" else factor

    return tensors(change)


def stack_experts(found: dict[str, Tensor]) -> None:
    for part in ("weight", "weight_scale"):
        members = [found.pop(f"{LAYER}.block_sparse_moe.experts.{e}.down_proj.{part}") for e in range(4)]
        found[f"{LAYER}.block_sparse_moe.output_linear.{part}"] = Tensor(
            members[0].dtype, np.stack([m.raw for m in members])
        )


def overlap_targets(settings: dict[str, Any]) -> None:
    """Right for the library, which sorts expressions; in vLLM the second alone matches qkv_proj."""
    for group in settings["config_groups"].values():
        group["targets"] = [r"re:.*\.[qkvo]_proj" if group["weights"]["num_bits"] == 8 else "re:.*_proj$"]


def forget_experts(settings: dict[str, Any]) -> None:
    key = "ignore" if "ignore" in settings else "exclude_modules"
    settings[key] = [entry for entry in settings[key] if not entry.endswith(".experts")]


def stale_shard(folder: Path) -> None:
    shutil.copy(folder / "model.safetensors", folder / "model-00001-of-00002.safetensors")


def cut_shard(folder: Path) -> None:
    path = sorted(folder.glob("*.safetensors"))[1]
    path.write_bytes(path.read_bytes()[:-100])


def misplace(index: dict[str, Any]) -> None:
    index["weight_map"]["lm_head.weight"] = index["weight_map"]["model.embed_tokens.weight"]


CT, MOE_A4 = "llama compressed-tensors", "qwen3_moe modelopt --scheme nvfp4-a4 --windows 2 --window 32"
SHARDED = "llama autoround --shard-size 400kB"
BLOCK = f"{LAYER}.mlp.experts"
FAULTS = {
    "bits": Fault("C1", "proj", "llama gptq", put(bits=8), mends="exact"),
    "group": Fault("C1", "proj", "llama autoround", put(group_size=64), mends="exact"),
    "packing": Fault(
        "C1", "proj", "llama autoround --scheme uint4-g128", put(packing_format="auto_round:auto_gptq"), mends="exact"
    ),
    "no config": Fault("C1", "proj", CT, in_file("config.json", lambda c: c.pop("quantization_config")), mends="exact"),
    "copies": Fault(
        "C1",
        "quantize_config",
        "llama gptq",
        in_file("quantize_config.json", lambda c: c.update(sym=False)),
        mends="exact",
    ),
    "forms": Fault(
        "C1",
        "config.json",
        "llama modelopt",
        in_file("config.json", lambda c: c["quantization_config"].update(quant_algo="FP8")),
        mends="exact",
    ),
    "companion": Fault("C1", K, "llama awq", remove(f"{K}.scales")),
    "FP8 among integers": Fault("C1", OUT, "llama autoround", graft(OUT, "modelopt", "--scheme", "fp8-block")),
    "same product": Fault("C1", "embed", "llama mlx", put(bits=8, group_size=32)),
    "shape record": Fault("C1", f"{K}.weight_shape", CT, poke(f"{K}.weight_shape", 64, 0)),
    "undeclared order": Fault("C1", f"{DOWN}.g_idx", "llama gptq", poke(f"{DOWN}.g_idx", 0)),
    "record": Fault(
        "C1", OUT, "llama int4-map", in_file("per_linear_quant.json", lambda records: records.pop(OUT)), mends="exact"
    ),
    "not excluded": Fault("C2", "lm_head", CT, put(ignore=[]), mends="exact"),
    "one router": Fault(
        "C2",
        "mlp.gate",
        "qwen3_moe autoround",
        setting(lambda s: s["extra_config"].pop(f"{LAYER}.mlp.gate")),
        mends="exact",
    ),
    "too wide": Fault("C2", "gate_proj", "llama modelopt", exclusions(["lm_head", "mlp.gate"]), mends="exact"),
    "too narrow": Fault(
        "C2",
        "q_proj",
        "llama gptq --set attention=int8-g128",
        put(dynamic={r"+:.*\.[qkvo]_proj": {"bits": 8}}),
        "--runtime vllm",
        "exact",
    ),
    "fused name captured": Fault(
        "C2",
        "q_proj",
        f"{CT} --set attention=int8-g128",
        setting(overlap_targets),
        "--runtime vllm",
        "exact",
    ),
    "experts by parent": Fault(
        "C2",
        "experts",
        "llama4 modelopt --set expert=keep --set attention=fp8",
        setting(forget_experts),
    ),
    "override": Fault(
        "C3",
        "switch_mlp",
        "qwen3_moe mlx --set expert=affine3-g64",
        setting(lambda s: s.update({key.replace("switch_mlp", "experts"): s.pop(key) for key in list(s)})),
        mends="exact",
    ),
    "mode": Fault(
        "C3",
        DOWN,
        f"llama mlx --scheme mxfp4 --set {DOWN}=mxfp8",
        setting(lambda s: s[DOWN].pop("mode")),
        mends="exact",
    ),
    "second copy": Fault(
        "C3",
        "config.json",
        "llama mlx",
        in_file("config.json", lambda c: c["quantization_config"].update(bits=8)),
        mends="exact",
    ),
    "expert names": Fault("C4", "w1", "granitemoe autoround", rename("gate_proj", "w1")),
    "stacked": Fault(
        "C4", "output_linear", "granitemoe compressed-tensors --scheme fp8-channel", tensors(stack_experts)
    ),
    "one member": Fault("F1", K, "llama autoround", graft(K, "autoround", "--bits", "8")),
    "one expert": Fault("F1", EXPERT, "qwen3_moe compressed-tensors", graft(EXPERT, "dense")),
    "multiplier": Fault("F2", K, "llama modelopt", own_tensor_scale(K, "weight_scale_2", 3), mends="close"),
    "divisor": Fault(
        "F2",
        EXPERT,
        "qwen3_moe compressed-tensors --scheme nvfp4",
        own_tensor_scale(EXPERT, "weight_global_scale", 3),
        mends="close",
    ),
    "no input scale": Fault("V1", EXPERT, MOE_A4, remove(f"{EXPERT}.input_scale"), mends="close"),
    "zero input scale": Fault("V1", EXPERT, MOE_A4, poke(f"{EXPERT}.input_scale", 0), mends="close"),
    "no expert": Fault("V1", f"{BLOCK}.3", "qwen3_moe autoround", remove(f"{BLOCK}.3.")),
    "NaN E4M3": Fault("V2", f"{DOWN}.weight_scale", "llama modelopt", poke(f"{DOWN}.weight_scale", 0x7F)),
    "signed E4M3": Fault("V2", f"{DOWN}.scales", "llama mlx --scheme nvfp4", poke(f"{DOWN}.scales", 0x90, 5)),
    "NaN E8M0": Fault("V2", f"{DOWN}.weight_scale", f"{CT} --scheme mxfp4", poke(f"{DOWN}.weight_scale", 255)),
    "infinite F16": Fault("V2", f"{DOWN}.scales", "llama gptq", poke(f"{DOWN}.scales", np.inf)),
    "NaN bias": Fault("V2", f"{DOWN}.biases", "llama mlx", poke(f"{DOWN}.biases", 0x7FC0)),
    "NaN code": Fault("V2", f"{DOWN}.weight", "llama modelopt --scheme fp8", poke(f"{DOWN}.weight", 0xFF)),
    "NaN float": Fault("V2", NORM, "llama awq", poke(NORM, 0x7FC0), "--source", "exact"),
    "negative tensor scale": Fault(
        "V2", f"{DOWN}.weight_scale_2", "llama modelopt", poke(f"{DOWN}.weight_scale_2", -1)
    ),
    "group index": Fault("V2", f"{DOWN}.g_idx", "llama gptq", poke(f"{DOWN}.g_idx", 4)),
    "erased block": Fault("V2", DOWN, "llama modelopt", poke(f"{DOWN}.weight_scale", 0, 77), "--source"),
    "label": Fault("V3", "qzeros", "llama gptq", put(checkpoint_format="gptq_v2"), mends="exact"),
    "zeros": Fault("V3", "qzeros", "llama autoround", each("qzeros", lambda words: ~words), mends="exact"),
    "3-bit label": Fault("V3", "qzeros", "llama autoround --bits 3", put(packing_format="auto_round"), mends="exact"),
    "asymmetric label": Fault(
        "V3", "qzeros", "llama gptq --scheme uint4-g128", put(checkpoint_format="gptq"), "--source", "exact"
    ),
    "not symmetric": Fault("V3", "qzeros", "llama gptq --scheme uint4-g128", put(sym=True)),
    "router": Fault(
        "S1", "moe.gate", "mixtral compressed-tensors --set router=int8-g128 --allow-unsound", put(), "--runtime vllm"
    ),
    "no MTP": Fault("T1", "nextn", CT, in_file("config.json", lambda c: c.update(num_nextn_predict_layers=1))),
    "no tower": Fault("T1", "vision", "llama4 compressed-tensors", remove("vision_model"), "--source", "exact"),
    "no head": Fault("T1", "lm_head", "llama autoround", remove("lm_head")),
    "no final norm": Fault("T1", "norm", CT, remove("model.norm")),
    "no projection": Fault("T1", f"{LAYER}.self_attn", "llama awq", remove(OUT)),
    "no layer": Fault("T1", LAYER, "llama mlx", remove(LAYER)),
    "lost": Fault("T1", NORM, "llama mlx", remove(NORM), "--source", "exact"),
    "lost head": Fault("T1", "lm_head", "llama modelopt", remove("lm_head"), "--source", "exact"),
    "altered": Fault("T1", "embed", "llama gptq", poke("model.embed_tokens.weight", 0x3F80), "--source", "exact"),
    "ranks": Fault("G1", "o_proj", CT, put(), "--tp 4"),
    "no kernel": Fault("G2", "proj", "llama gptq --bits 3", put(), "--runtime vllm"),
    "activation order": Fault("G2", "proj", "llama gptq", put(desc_act=True), "--runtime vllm"),
    "stale config": Fault(
        "X1",
        "config.json",
        "llama dense",
        in_file("config.json", lambda c: c.update(quantization_config={"quant_method": "fp8"})),
        mends="exact",
    ),
    "reciprocal": Fault(
        "X2", "proj", f"{CT} --scheme nvfp4", each("weight_global_scale", lambda scale: 1 / scale), "--source"
    ),
    "slightly scaled": Fault(
        "X2", DOWN, "llama modelopt", each(f"{DOWN}.weight_scale_2", lambda scale: scale * 1.25), "--source"
    ),
    "nibble order": Fault("X2", DOWN, "llama awq", each(f"{DOWN}.qweight", lambda words: words.byteswap()), "--source"),
    "one wild scale": Fault("X2", DOWN, "llama mlx", poke(f"{DOWN}.scales", 0x3CF0, 100), "--source"),
    "misplaced": Fault("P1", "lm_head", SHARDED, in_file(INDEX, misplace), mends="exact"),
    "unindexed": Fault("P1", NORM, SHARDED, in_file(INDEX, lambda index: index["weight_map"].pop(NORM)), mends="exact"),
    "ghost": Fault(
        "P1",
        "ghost",
        SHARDED,
        in_file(INDEX, lambda index: index["weight_map"].update(ghost=index["weight_map"][NORM])),
        mends="close",
    ),
    "old shard": Fault("P1", "model-00001", "llama mlx", stale_shard, mends="exact"),
    "missing shard": Fault(
        "P1", "model-00002", SHARDED, lambda folder: sorted(folder.glob("*.safetensors"))[1].unlink()
    ),
    "short shard": Fault("P1", "model-00002", SHARDED, cut_shard),
    "no tokenizer": Fault(
        "P2", "tokenizer.json", CT, lambda folder: (folder / "tokenizer.json").unlink(), "--source", "exact"
    ),
    "no template": Fault(
        "P2", "chat_template", CT, in_file("tokenizer_config.json", lambda c: c.clear()), "--source", "exact"
    ),
    "truncation": Fault(
        "P2",
        "tokenizer.json",
        CT,
        in_file("tokenizer.json", lambda t: t.update(truncation={"max_length": 512})),
        "--source",
        "exact",
    ),
    "no code": Fault(
        "P2", "modeling_x.py", CT, in_file("config.json", lambda c: c.update(auto_map={"AutoModel": "modeling_x.X"}))
    ),
}
