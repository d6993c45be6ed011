"""Fixtures for every Python test: the real models, which are downloaded once into the Hugging Face cache."""

import os
from pathlib import Path

import pytest

from support.places import hub_model

# Test runs stand side by side, a core each.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def smol() -> Path:
    """Dense Llama, BF16, 270 MB. Its width is 576, so groups of 128 do not fit."""
    return hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def granite() -> Path:
    """32 fused and stacked experts a layer, BF16, 2.7 GB."""
    return hub_model("ibm-granite/granite-3.1-1b-a400m-instruct")


@pytest.fixture(scope="session")
def gpt2() -> Path:
    """F32, with transposed matrices, 550 MB."""
    return hub_model("openai-community/gpt2")
