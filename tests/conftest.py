"""Fixtures for every Python test: the real models, which are downloaded once into the Hugging Face cache."""

import os
import zlib
from pathlib import Path

import pytest

from support.places import hub_model

# Test runs stand side by side, a core each.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--sample", action="store_true", help="run a fixed third of the rows of tests marked `sampled`")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if not config.getoption("sample"):
        return
    left_out = {item for item in items if item.get_closest_marker("sampled") and zlib.crc32(item.name.encode()) % 3}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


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
