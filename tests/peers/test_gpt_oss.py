"""transformers computes from gpt-oss's own layout what its tensors say. The tables of vLLM and SGLang load it too."""

from pathlib import Path

import numpy as np

from peers.runtimes import in_transformers
from peers.tiny_models import tiny_model
from support.command import quantize
from support.folders import read_json


def test_transformers_runs_what_the_runtime_implies(tmp_path: Path) -> None:
    """The tiny model's weights are small multiples of a power of two, which MXFP4 holds exactly."""
    source, ids, _ = tiny_model("gpt_oss")
    tokens = ids[0].tolist()
    packed = quantize(source, tmp_path / "packed", "--runtime", "transformers")
    assert read_json(packed / "config.json")["quantization_config"]["quant_method"] == "mxfp4"
    found, expected = (in_transformers(model, tokens, "bfloat16") for model in (packed, source))
    assert np.array_equal(found, expected)
