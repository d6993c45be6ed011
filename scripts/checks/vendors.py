"""Checks that outside their own files no code asks which format, container, vendor or family it has.

Shared code reads a trait from a table's row instead. Give a folder to search another checkout's sources.
"""

import json
import re
import sys
from fnmatch import fnmatch
from pathlib import Path

from checks.tree import ROOT

# Files whose subject is one format, container, runtime or vendor's method, and the tables that list those.
OWN_FILES = (
    "format/formats/*", "format/list.h", "format/format.c", "format/packing/guess.c", "format/packing/layout.[ch]",
    "store/container.h", "store/store.c", "store/safetensors*", "store/aligned.c", "store/gguf*",
    "model/conventions.[ch]", "runtime/*", "plan/optiq.[ch]", "plan/methods.[ch]",
    "rounding/rules.c", "rounding/search.[ch]", "rounding/proposals.c", "rounding/candidates.h",
    "measure/imatrix*", "measure/statistics.c",  # each reads files of one container
    "output/digest.c",  # gives each row its number in the journal
)  # fmt: skip

COMMENT_OR_TEXT = re.compile(r"""/\*.*?\*/|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'""", re.DOTALL)
# A plain rule and a layout are values of an encoding, like its scale's type. The rest only look like rows.
NEUTRAL = re.compile(r"\b(BM_RULE_\w+|bm_layout_\w+|BM_FORMAT_CHOICES|BM_CONVENTION_(COUNT|LOST))\b")
ROW = re.compile(r"(?i:mlx|optiq)|\bBM_(FORMAT|DIALECT|CONTAINER|CONVENTION|NAMES)_\w+|\bBM_(SAFETENSORS|ALIGNED)\b")
TEST = re.compile(r"\b(bm_equal|bm_has_word|bm_starts_with|bm_method_is|bm_format_find|is_kind|strn?cmp)\(")


def names(root: Path) -> set[str]:
    """Of formats and families. "fp8" is left out, since it is also a scheme and a kind of cache."""
    found = set(re.findall(r'X\(\w+, "([\w-]+)"\)', (root / "src/format/list.h").read_text())) | {"optiq"}
    for path in (root / "families").glob("*.json"):
        family = json.loads(path.read_text())
        found |= {family["name"], *family.get("model_types", ())}
    return found - {"common"}


def branches(text: str, known: set[str]) -> list[int]:
    """The numbers of the lines that use a row by its identifier, or compare with a known name."""

    def reduce(match: re.Match[str]) -> str:
        named = match[0].startswith('"') and set(match[0].strip('"').split()) <= known and match[0].strip('" ')
        return "@" if named else "\n" * match[0].count("\n")

    lines = NEUTRAL.sub("", COMMENT_OR_TEXT.sub(reduce, text)).splitlines()
    return [number for number, line in enumerate(lines, 1) if ROW.search(line) or ("@" in line and TEST.search(line))]


def faults(root: Path) -> list[str]:
    known = names(root)
    return [
        f"{path.relative_to(root)}:{number}: names one format, vendor or family; give its row a trait, and ask that"
        for path in sorted((root / "src").rglob("*.[ch]"))
        if not any(fnmatch(str(path.relative_to(root / "src")), own) for own in OWN_FILES)
        for number in branches(path.read_text(), known)
    ]


if __name__ == "__main__":
    sys.exit("\n".join(faults(Path(sys.argv[1]) if sys.argv[1:] else ROOT)) or 0)
