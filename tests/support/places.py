"""Where the tests find things."""

import os
import subprocess
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
CACHE = Path(os.getenv("BITMILL_TEST_CACHE") or Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache", "bitmill"))


def shared(name: str) -> Path:
    """A file of the optional folder `shared` beside the checkout. Skips the test where that is absent."""
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"../shared/{name} is absent")
    return path


@cache
def hub_model(name: str) -> Path:
    """A model's snapshot in the Hugging Face cache: a folder of symbolic links."""
    from huggingface_hub import snapshot_download

    files = ["*.json", "*.safetensors", "*.txt", "README.md"]
    return Path(snapshot_download(name, allow_patterns=files, ignore_patterns=["onnx/*", "runs/*"]))


@cache
def python(environment: str) -> Path:
    """The interpreter of the environment that tests/requirements/ENVIRONMENT.txt describes, made if need be."""
    return Path(subprocess.check_output([ROOT / "scripts/environment", environment], text=True).strip(), "bin/python")
