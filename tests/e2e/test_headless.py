"""Classifiers and embedders have no lm_head, whatever `tie_word_embeddings` says, and are whole without it."""

from pathlib import Path

import pytest

from support.command import bitmill_json, refusal
from support.miniature import miniature


def headless(folder: Path, architecture: str, head: str = "") -> Path:
    model = miniature()
    model.config["architectures"] = [architecture]
    del model.tensors["lm_head.weight"]
    if head:
        model.linear(head, 2, 64)
    if architecture == "LlamaModel":
        model.tensors = {name.removeprefix("model."): tensor for name, tensor in model.tensors.items()}
    return model.save(folder)


def assert_whole(source: Path, output: Path) -> None:
    result = bitmill_json("quantize", source, "-o", output, "--format", "compressed-tensors", "--scheme", "int4-g32")
    assert "incomplete" not in str(result["warnings"])
    assert bitmill_json("check", output)["errors"] == bitmill_json("check", output, "--source", source)["errors"] == 0


@pytest.mark.parametrize(
    ("architecture", "head"),
    [
        ("LlamaModel", ""),
        ("LlamaEmbeddingModel", ""),
        ("LlamaForTextEncoding", ""),
        ("LlamaForSequenceClassification", "score"),
        ("LlamaForTokenClassification", "score"),
        ("LlamaForQuestionAnswering", "qa_outputs"),
        ("LlamaForRewardModel", "score.0"),
        ("LlamaForRewardModeling", "v_head"),
    ],
)
def test_a_model_that_predicts_no_tokens_needs_no_lm_head(tmp_path: Path, architecture: str, head: str) -> None:
    assert_whole(headless(tmp_path / "source", architecture, head), tmp_path / "out")


def test_an_embedder_may_keep_the_name_of_a_generator(tmp_path: Path) -> None:
    source = headless(tmp_path / "source", "LlamaForCausalLM")
    (source / "modules.json").write_text('[{"path": "", "type": "sentence_transformers.models.Transformer"}]')
    assert_whole(source, tmp_path / "out")


@pytest.mark.parametrize(
    "architecture", ["LlamaForCausalLM", "LlamaLMHeadModel", "LlamaChatModel", "LlamaForSequenceClassification"]
)
def test_any_other_needs_its_head(tmp_path: Path, architecture: str) -> None:
    source = headless(tmp_path / "source", architecture)
    assert "there is no head" in refusal("quantize", source, "-o", tmp_path / "out", "--format", "mlx")
    assert bitmill_json("check", source, status=1)["findings"][0]["kind"] == "T1"
