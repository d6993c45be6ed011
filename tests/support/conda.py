"""Programs that the tests take from conda-forge."""

import os
import shutil
from pathlib import Path

import pytest

from support.command import execute
from support.places import CACHE


def installed(package: str, version: str, program: str, variable: str) -> Path:
    """The folder with `program` in its bin/: $`variable`, or one that micromamba makes. With neither, skips."""
    folder = Path(os.getenv(variable) or CACHE / f"{package}-{version}")
    if not (folder / "bin" / program).exists():
        if not shutil.which("micromamba"):
            pytest.skip(f"{package} needs micromamba, or {variable} set to where it is installed")
        wanted = f"{package}={version}=cpu*"
        execute("micromamba", "create", "-qy", "-p", folder, "-c", "conda-forge", wanted, timeout=1800)
    return folder
