"""Checks that each of the library's type names is defined in one file."""

import re
import sys
from collections import defaultdict

from checks.tree import ROOT, sources

DEFINITIONS = (
    r"\b(?:struct|enum|union) (bm_\w+) \{",
    r"\} (bm_\w+);",  # of a typedef with a body
    r"^typedef (?!struct |enum |union )[^{;(]*?\b(bm_\w+)[(;\[]",  # of a function type or an alias
)


def faults() -> list[str]:
    homes: dict[str, set[str]] = defaultdict(set)
    for name in sources(".c", ".h", ".cu"):
        text = (ROOT / name).read_text()
        for pattern in DEFINITIONS:
            for defined in re.findall(pattern, text, re.MULTILINE):
                homes[defined].add(name)
    return [
        f"{defined} is defined in {' and '.join(sorted(files))}; rename one"
        for defined, files in homes.items()
        if len(files) > 1
    ]


if __name__ == "__main__":
    sys.exit("\n".join(faults()) or 0)
