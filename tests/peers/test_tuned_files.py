"""Real runtimes load tuned files, and find the perplexity that `eval` predicts."""

from pathlib import Path

import pytest

from peers.runtimes import PASSAGE, RUNTIMES, perplexity, tokenize
from support.command import bitmill_json, quantize

TOKENS = 48


@pytest.mark.long
@pytest.mark.parametrize(
    ("runtime", "how"), [("mlx", "mlx"), ("vllm", "autoround --group-size 64"), ("vllm", "modelopt")]
)
def test_eval_predicts_the_runtime(tmp_path: Path, smol: Path, runtime: str, how: str) -> None:
    text = ["--text", PASSAGE, "--window", TOKENS, "--windows"]
    output = quantize(smol, tmp_path / "out", "--format", *how.split(), *text, 4)
    predicted = bitmill_json("eval", output, *text, 1)["perplexity"]
    assert perplexity(RUNTIMES[runtime](output, tokenize(smol, TOKENS))) == pytest.approx(predicted, rel=0.005)
