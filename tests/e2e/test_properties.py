"""What must hold for any model and options, tried on seeded random ones. Packing is in tests/unit/test_packing.c."""

import json
import re
from pathlib import Path
from random import Random

import pytest

from support.command import bitmill, bitmill_json, quantize
from support.folders import contents_but_card
from support.miniature import miniature
from support.models import FAMILIES
from support.peaks import made_up_peaks
from support.tensors import Tensor, read_folder

AFFINE = [f"affine{bits}-g{group}" for bits in (2, 3, 4, 5, 6, 8) for group in (32, 64)]
INTEGERS = [f"int{bits}-{group}" for bits in (2, 3, 4, 8) for group in ("g32", "channel")]
FLOATS = ["nvfp4", "nvfp4-a4", "fp8", "fp8-channel", "mxfp8"]
SCHEMES = {
    "mlx": [*AFFINE, "mxfp4", "nvfp4", "mxfp8", "affine4-g32:f32"],
    "aligned": AFFINE,
    "autoround": INTEGERS,
    "gptq": INTEGERS,
    "awq": ["uint4-g32"],
    "compressed-tensors": [*INTEGERS, *FLOATS, "uint3-g16", "int7-g32", "mxfp4", "fp8-block32x32"],
    "modelopt": FLOATS,
    "int4-map": ["uint4-g16", "uint4-g32"],
    "dense": ["bf16", "f16", "f32", "int4-g32:decoded"],
}
SELECTORS = ["attention", "mlp", "expert", "head", "embedding", "router", "*.{0}.*", "*.{1}.*", "re:o_proj|c_proj"]
CASES_EACH = 4


def random_options(dice: Random, format_name: str) -> list[object]:
    schemes = SCHEMES[format_name]
    options: list[object] = ["--format", format_name, "--scheme", dice.choice(schemes)]
    for selector in dice.sample(SELECTORS, dice.randrange(4)):
        options += ["--set", f"{selector}={dice.choice([*schemes, 'keep'])}"]
    for name, values in (
        ("--dtype", ["bf16", "f16", "f32"]),
        ("--shard-size", [dice.randrange(1, 200_000)]),
        ("--drop", ["head", "vision", "*.{1}.*"]),
        ("--target-bpw", [dice.randrange(60, 140) / 10]),
    ):
        if dice.random() < 0.25:
            options += [name, dice.choice(values)]
    return options


def random_source(dice: Random, folder: Path) -> Path:
    model, dtype = miniature(dice.choice(list(FAMILIES))), dice.choice(["BF16", "BF16", "F16", "F32"])
    model.tensors = {name: Tensor.of(tensor.values, dtype) for name, tensor in model.tensors.items()}
    model.put("odd.table", model.draw(*(dice.randrange(4) for _ in range(dice.randrange(4)))))
    return model.save(folder, shards=dice.randrange(1, 4))


def check_case(source: Path, options: list[object], peaks: list[object], plan: dict[str, int], folder: Path) -> None:
    allowed = ["--allow-unsound"] if "unsound" in plan else []
    direct = quantize(source, folder / "direct", *options, *allowed)
    files, tensors = [*direct.glob("*.safetensors"), *direct.glob("weights.bin")], read_folder(direct)
    assert (plan["files"], plan["file_bytes"]) == (len(files), sum(path.stat().st_size for path in files))
    assert (plan["tensors"], plan["bytes"]) == (len(tensors), sum(tensor.raw.nbytes for tensor in tensors.values()))

    bitmill_json("plan", source, "--recipe", folder / "plan.json", "-o", folder / "again.json")
    assert (folder / "again.json").read_text() == (folder / "plan.json").read_text()
    followed = quantize(source, folder / "followed", "--recipe", folder / "plan.json", *peaks, *allowed)
    assert contents_but_card(followed) == contents_but_card(direct)


@pytest.mark.parametrize("cases", [CASES_EACH, pytest.param(25 * CASES_EACH, marks=pytest.mark.long)])
@pytest.mark.parametrize("format_name", SCHEMES)
def test_sizes_are_as_planned_and_a_saved_plan_gives_the_same(tmp_path: Path, format_name: str, cases: int) -> None:
    dice, done = Random(format_name), 0
    for attempt in range(10 * cases):
        folder = tmp_path / str(attempt)
        source, options = random_source(dice, folder / "source"), random_options(dice, format_name)
        peaks = made_up_peaks(source) if any(re.search(r"\b(fp8|a4)$", str(word)) for word in options) else []
        options += peaks
        run = bitmill("plan", source, *options, "-o", folder / "plan.json", "--json", status=None)
        assert run.returncode in (0, 1, 2), run.stderr
        if run.returncode == 0:
            print(source, *options)
            check_case(source, options, peaks, json.loads(run.stdout), folder)
            if (done := done + 1) == cases:
                return
    pytest.fail(f"only {done} of the random jobs were possible")
