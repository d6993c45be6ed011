"""Writes a release's fixtures into a folder: see README.md."""

import json
import shutil
import signal
import sys
import tarfile
import tempfile
from itertools import count
from os import chdir, environ
from pathlib import Path
from typing import Any

from released.models import TEXT, digest_of, save_inputs
from support.command import BITMILL, bitmill, bitmill_json, execute
from support.report import page_data

SCHEMES = {
    "mlx": "affine2-g32 affine3-g64 affine4-g64 affine6-g128 affine8-g64 mxfp4 nvfp4 mxfp8",
    "aligned": "affine4-g64",
    "autoround": "int2-g32 int4-g128 uint4-g64",
    "gptq": "int3-g64 int4-g128 uint8-g32",
    "awq": "uint4-g128",
    "compressed-tensors": "int4-g128 uint4-g32 int8-channel:dynamic fp8-channel fp8-block nvfp4 mxfp4 mxfp8",
    "modelopt": "nvfp4 fp8-channel fp8-block mxfp8",
    "int4-map": "uint4-g32",
}
EXPERT_SCHEMES = {"mlx": "affine4-g64", "compressed-tensors": "int4-g128 nvfp4"}
STATIC_SCHEMES = {"compressed-tensors": "fp8 nvfp4-a4", "modelopt": "fp8 nvfp4-a4"}

# Each is stopped part of the way.
UNFINISHED = {
    "plain": "quantize narrow --format mlx --shard-size 12kB",
    "experts": "quantize narrow-moe --format mlx --rounding search --bits 3",
    "tensor-scales": "quantize narrow --format modelopt --scheme nvfp4",
    "parts": "quantize narrow --format compressed-tensors --group-size 32 --stats narrow.safetensors",
    "tuned": f"quantize narrow --format gptq --group-size 32 --products f32 {TEXT}",
}
# These derive their plan or their text from a forward pass, which today's jobs take in another way.
OWN_TEXT, SIZED = "--windows 8 --window 32", "--format mlx --allocator measured --target-bpw 6"
DERIVED = {
    "own-text": f"quantize narrow --format mlx --rounding weighted {OWN_TEXT}",
    "measured": f"quantize llama {SIZED} --rounding nearest {TEXT}",
    "measured-experts": f"quantize granitemoe {SIZED} --rounding weighted {TEXT}",
    "measured-tuned": f"quantize narrow {SIZED} --rounding tuned {OWN_TEXT}",
}
FAMILY = {
    "bitmill_family": 1,
    "name": "newcomer",
    "model_types": ["granitemoe"],
    "extends": "llama",
    "roles": [{"role": "router", "match": r"\.router\.layer$"}, {"role": "gate", "match": r"\.o_proj$"}],
    "units": [{"name": "qkv_proj", "members": ["q_proj", "k_proj", "v_proj"]}],
    "stacks": [
        {"tensor": "*.input_linear.weight", "holds": "gate-up", "published": True},
        {"tensor": "*.output_linear.weight", "holds": "down", "published": True},
    ],
    "precise": "norm",
    "mlx": {"loader": "mlx-lm", "experts": "switch_mlp", "router": "affine8-g64"},
}
MEASURED = "--format mlx --target-bpw 5 --measurements measurements.json"
REPORTED = "quantize narrow --format mlx --set mlp=affine3-g32 -o reported --report report.html"


def rounding_jobs() -> list[str]:
    def plain(model: str, schemes: dict[str, str]) -> list[str]:
        return [f"{model} --format {name} --scheme {one}" for name, some in schemes.items() for one in some.split()]

    jobs = [
        f"{job} {rounding}"
        for model, schemes in (("llama", SCHEMES), ("granitemoe", EXPERT_SCHEMES))
        for job in plain(model, schemes)
        for rounding in ("--rounding nearest", "--rounding search", f"--stats {model}.safetensors")
    ]
    return jobs + [f"{job} --stats llama.safetensors" for job in plain("llama", STATIC_SCHEMES)]


def written(job: str) -> str:
    bitmill("quantize", *job.split(), "-o", "out")
    digest = digest_of(Path("out"))
    shutil.rmtree("out")
    return digest


def stop_midway(name: str, job: str) -> None:
    """Kills the job at ever later writes, until its journal records enough."""
    line = [*job.split(), "-o", name, "--threads=1"]
    for write in count(30, 5):
        shutil.rmtree(name, ignore_errors=True)
        if name == "parts":
            bitmill(*line, "--part=1/2")
            return
        trap = ["strace", "-f", "-o", "/dev/null", "-e", f"inject=pwrite64:signal=KILL:when={write}"]
        execute(*trap, BITMILL, *line, status=-signal.SIGKILL, env=environ | {"BITMILL_RECORD_SECONDS": "1e-9"})
        journal = Path(name, "bitmill.unfinished")
        record = journal.read_bytes()[65536:].split() if journal.exists() else []
        if record and (record[4] == b"1" if "tuned" in name else record[3] != b"0"):
            return


def anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo:
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def make(folder: Path) -> None:
    save_inputs(Path())
    for model in ("llama", "granitemoe", "narrow"):
        bitmill("calibrate", model, "-o", f"{model}.safetensors", *TEXT.split())
    bitmill("plan", "llama", *MEASURED.split(), *TEXT.split(), "--set", "lm_head=affine8-g32", "-o", "plan.json")
    Path("family.json").write_text(json.dumps(FAMILY, indent=1) + "\n")
    bitmill(*REPORTED.split())
    Path("report.json").write_text(json.dumps(page_data(Path("report.html"))) + "\n")
    for name in ("plan.json", "measurements.json", "family.json", "report.json"):
        shutil.copy(name, folder)

    jobs = ["llama --recipe plan.json", f"llama {MEASURED}", "granitemoe --format mlx --family family.json"]
    expected: dict[str, Any] = {
        "stored": {job: written(job) for job in jobs},
        "roundings": {job: written(job) for job in rounding_jobs()},
        "reported": REPORTED,
        "unfinished": {},
    }
    with tarfile.open(folder / "binary.tar.xz", "w:xz") as archive:
        for model in ("llama", "granitemoe", "narrow"):
            archive.add(f"{model}.safetensors", filter=anonymous)
        archive.add("reported", "checkpoint", filter=anonymous)
        for name, job in UNFINISHED.items():
            stop_midway(name, job)
            archive.add(name, filter=anonymous)
            line, prefix = job + " --part 2/2" * (name == "parts"), "model.layers.0." * (name == "tuned")
            assert bitmill_json(*line.split(), "-o", name)["complete"]
            expected["unfinished"][name] = {"job": line, "prefix": prefix, "digest": digest_of(Path(name), prefix)}
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    make_derived(folder)


def make_derived(folder: Path) -> None:
    with tarfile.open(folder / "derived.tar.xz", "w:xz") as archive:
        for name, job in DERIVED.items():
            stop_midway(name, job)
            archive.add(name, filter=anonymous)
    (folder / "derived.json").write_text(json.dumps(DERIVED, indent=1) + "\n")


if __name__ == "__main__":
    destination = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as scratch:
        chdir(scratch)
        make(destination)
