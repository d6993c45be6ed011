"""The project's files."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CACHE = Path(os.getenv("BITMILL_TEST_CACHE") or Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache", "bitmill"))
SOURCE_FOLDERS = ("bench", "cli", "examples", "include", "python", "scripts", "src", "tests")


def sources(*suffixes: str) -> list[str]:
    """Paths from the root, in order."""
    found = (path for folder in SOURCE_FOLDERS for path in (ROOT / folder).rglob("*") if path.suffix in suffixes)
    return sorted(str(path.relative_to(ROOT)) for path in found)


def environment(name: str) -> Path:
    """The programs of the Python environment that tests/requirements/NAME.txt describes."""
    return Path(subprocess.check_output([ROOT / "scripts/environment", name], text=True).strip(), "bin")
