"""llm-compressor's preset names, against the table of compressed-tensors itself."""

import json
from pathlib import Path

from compressed_tensors.quantization.quant_scheme import PRESET_SCHEMES, QuantizationScheme

from support.command import bitmill, bitmill_json
from support.models import make_model

FIELDS = {"num_bits", "type", "symmetric", "strategy", "group_size", "block_structure", "dynamic"}
UNWRITTEN = "W2A4 W2A8 W3A4 W3A8 W4A4 W4A8 W4AFP8 W5A8 W6A8 W7A8 MXFP4XFP8 MXFP6A16 MXFP6A8"


def meaning(group: dict) -> list:
    scheme = QuantizationScheme.model_validate({"targets": ["Linear"], **group})
    return [part and part.model_dump(include=FIELDS) for part in (scheme.weights, scheme.input_activations)]


def test_every_preset_is_written_as_defined_or_refused_by_name(tmp_path: Path) -> None:
    command = ["plan", make_model().save(tmp_path / "source"), "--format", "compressed-tensors", "--json"]
    for name, definition in PRESET_SCHEMES.items():
        run = bitmill(*command, "--scheme", name, status=int(name in UNWRITTEN.split()))
        if run.returncode:
            assert f"preset {name};".lower() in run.stderr.lower()
        elif definition:
            plan = json.loads(run.stdout)
            (group,) = plan["manifest"]["quantization_config"]["config_groups"].values()
            assert meaning(group) == meaning(definition), name
            by_rule = bitmill_json(*command[:-1], "--set", f"mlp={name}")["roles"]
            assert {row["scheme"] for row in by_rule if row["role"] == "mlp"} == {plan["scheme"]}
        else:
            assert json.loads(run.stdout)["bits_per_weight"] == 16


def test_bitmills_own_names_keep_their_meaning(tmp_path: Path) -> None:
    source = make_model().save(tmp_path / "source")
    for format_, name in (("compressed-tensors", "nvfp4"), ("mlx", "MXFP4"), ("modelopt", "NVFP4")):
        assert bitmill_json("plan", source, "--format", format_, "--scheme", name)["scheme"] == name.lower()
