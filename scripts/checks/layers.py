"""Checks that a folder includes only folders before it, and that clients see only the public header."""

import os
import re
import sys
from pathlib import Path

from checks.tree import ROOT, sources

LAYERS = (
    "base", "mpi", "kernels", "matrix", "device", "store", "text", "scheme", "rounding", "cuda", "model", "format",
    "runtime", "source", "engine", "measure", "prune", "plan", "output", "mill", "tune", "check", "report", "jobs",
)  # fmt: skip
CLIENTS = ("cli", "examples", "include", "python")
INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)[">]')


def layer(path: Path) -> str | None:
    return path.parts[1] if path.parts[0] == "src" else None


def included_layer(path: Path, name: str) -> str | None:
    for folder in (path.parent, Path("src")):
        header = Path(os.path.normpath(folder / name))
        if (ROOT / header).is_file():
            return layer(header)
    return None


def faults(path: Path) -> list[str]:
    own = layer(path)
    if own is None and path.parts[0] not in CLIENTS:
        return []
    if own is not None and own not in LAYERS:
        return [f"{path}: src/{own} has no place in the order of scripts/checks/layers.py"]
    allowed = LAYERS[: LAYERS.index(own) + 1] if own else ()
    return [
        f"{path}:{number}: may not include {match[1]}; it may use {', '.join(allowed) or 'only bitmill.h'}"
        for number, line in enumerate((ROOT / path).read_text().splitlines(), 1)
        if (match := INCLUDE.match(line)) and included_layer(path, match[1]) not in (None, *allowed)
    ]


if __name__ == "__main__":
    sys.exit("\n".join(fault for name in sources(".c", ".h", ".cu") for fault in faults(Path(name))) or 0)
