"""A 2 GB slice of each sample's model, quantized by its sample and decoded by a decoder that we did not write."""

import importlib.util
import re
import shutil
import sys
from pathlib import Path

import pytest

from support.command import bitmill_json, execute, quantize
from support.places import shared

# The options that make the slice, and its main scheme.
SLICES = {
    "autoround-int4": ("trinity-large --layers 0,6,7 --experts 10", "int4-g128"),
    "modelopt-mixed": ("glm-5.3-flash --layers 0,3,4 --experts 10", "nvfp4"),
    "optiq-static": ("llada2-flash --layers 3 --experts 24", "affine"),
    "aligned-manifest": ("ming-tts-tiny --layers 4", "affine4-g64"),
    "int4-map": ("deepseek-v4-flash --layers 0,2,3 --experts 16", "uint4-g32"),
}


def predicted_error(weights: object, scheme: str) -> float:
    """Of rounding these rows on the scheme's grid, from its step alone: an error is uniform over a step, unless the
    weight is nearer to zero than that."""
    import torch

    assert isinstance(weights, torch.Tensor)
    if scheme.startswith("nvfp4"):
        groups = weights.reshape(-1, 16)
        unit = groups.abs().amax(1, keepdim=True) / 6
        step = unit * torch.where(groups.abs() < 2 * unit, 0.5, torch.where(groups.abs() < 4 * unit, 1.0, 2.0))
    else:
        kind, bits, size = re.findall(r"([a-z]+)(\d)-g(\d+)", scheme)[0]
        groups = weights.reshape(-1, int(size))
        span = 2 * groups.abs().amax(1) if kind == "int" else groups.amax(1) - groups.amin(1)
        step = (span / (2 ** int(bits) - (kind != "int")))[:, None]
    squares = torch.minimum(step**2 / 12, groups.square().mean(1, keepdim=True)).expand_as(groups)
    return float((squares.sum() / groups.square().sum()).sqrt())


@pytest.mark.long
@pytest.mark.parametrize("name", SLICES)
def test_a_slice_has_the_error_that_its_scheme_predicts(tmp_path: Path, name: str) -> None:
    specification = importlib.util.spec_from_file_location("decode", shared("tools/decode.py"))
    assert specification and specification.loader
    decode = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(decode)
    (model, *options), main = SLICES[name][0].split(), SLICES[name][1]
    source, recipe = tmp_path / "source", shared(f"samples/{name}.json")
    execute(
        sys.executable, shared("tools/synth.py"), shared(f"models/{model}.json"), source, *options, "--vocab", 16384
    )
    out = quantize(source, tmp_path / "out", "--recipe", recipe)
    schemes = {
        f"{module['name']}.weight": module["scheme"]
        for module in bitmill_json("plan", source, "--recipe", recipe)["modules"]
    }
    parts: dict[str, dict[str, object]] = {}
    for tensor, values in decode.read(source).items():
        parts.setdefault(tensor.rpartition(".")[0], {})[tensor.rpartition(".")[2]] = values

    ratios = []
    for tensor, decoded in decode.dense(out):
        stacked = decoded.dim() == 3 and re.search("experts|switch_mlp", tensor)
        for expert, found in enumerate(decoded if stacked else [decoded]):
            own = re.sub("experts|switch_mlp", f"experts.{expert}", tensor) if stacked else tensor
            if own not in schemes:
                continue
            expected = decode.module(parts[own.removesuffix(".weight")], own, {})
            error = float((found - expected).norm() / expected.norm())
            if re.match(r"u?int|affine|nvfp4", schemes[own]):
                ratios.append(error / predicted_error(expected, schemes[own]))
                assert 0.8 < ratios[-1] < 1.2, (own, schemes[own], error)
            else:
                assert error < 2**-8, own  # as it was, or widened to BF16
    print(f"\n{name}: {len(ratios)} matrices have {min(ratios):.2f} to {max(ratios):.2f} times the predicted error")
    assert any(scheme.startswith(main) for scheme in schemes.values())
    assert len(ratios) == sum(bool(re.match(r"u?int|affine|nvfp4", scheme)) for scheme in schemes.values())
    assert bitmill_json("check", out, "--source", source)["errors"] == 0
    shutil.rmtree(tmp_path)
