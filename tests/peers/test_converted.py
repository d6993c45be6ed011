"""A vendor's own file goes through other formats, and comes back the same."""

from pathlib import Path

import pytest

from peers.vendors import vendor_output
from support.command import bitmill_json
from support.tensors import differences, read_folder


@pytest.mark.parametrize("way", ["gptq", "awq", "compressed-tensors", "gptq awq compressed-tensors"])
def test_auto_rounds_smollm2_there_and_back(tmp_path: Path, smol: Path, way: str) -> None:
    folder = original = vendor_output("auto-round", "model_free-4", smol)
    for format_name in [*way.split(), "autoround"]:
        result = bitmill_json("convert", folder, "-o", tmp_path / format_name, "--format", format_name)
        assert (result["format"], result["exact"]) == (format_name, True)
        folder = tmp_path / format_name
    assert differences(read_folder(folder), read_folder(original)) == []
