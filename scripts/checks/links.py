"""Every link in the manual leads to a file and a heading that exist, and so does every page that the code names."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

from checks.tree import ROOT, sources

CODE_BLOCK = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"\]\((?!https?:)([^)#\s]*)(?:#([^)\s]*))?\)")
PATH_IN_PROSE = re.compile(r"`((?:bench|cli|cmake|families|include|scripts|src|tests)/[\w./-]*)[` ]")
PAGE_IN_CODE = re.compile(r"\bdocs/[\w/-]+\.md")


def prose(page: Path) -> str:
    return CODE_BLOCK.sub("", page.read_text())


def anchors(page: Path) -> set[str]:
    """As GitHub spells them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def faults() -> Iterator[str]:
    manual, linked = sorted((ROOT / "docs").rglob("*.md")), set()
    for page in [*sorted(ROOT.glob("*.md")), *manual]:
        name, text = page.relative_to(ROOT), prose(page)
        for path, anchor in LINK.findall(text):
            target = (page.parent / path).resolve() if path else page
            linked |= {target} - {page}
            if not target.exists():
                yield f"{name}: there is no {path}"
            elif anchor and anchor not in anchors(target):
                yield f"{name}: {target.name} has no heading #{anchor}"
        yield from (f"{name}: there is no {path}" for path in PATH_IN_PROSE.findall(text) if not (ROOT / path).exists())
    yield from (f"{page.relative_to(ROOT)}: no page links to it" for page in manual if page not in linked)
    for source in sources(".c", ".h", ".cu", ".js", ".py"):
        named = PAGE_IN_CODE.findall((ROOT / source).read_text())
        yield from (f"{source}: there is no {path}" for path in named if not (ROOT / path).exists())


def main() -> int:
    found = list(faults())
    for fault in found:
        print(fault)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
