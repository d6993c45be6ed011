"""The record of the last sweep, which tests hold bitmill to and from which the manual's table is made.

| Word | Meaning |
|---|---|
| right | The output loads whole, its logits are near the source's, and most of its layers are quantized |
| refused | bitmill refuses it, and what --allow-unsound writes is indeed not right |
| - | Not tried: no small model could be made, or the runtime does not run the source |
| UNLOADABLE, WRONG, USELESS | bitmill wrote something that fails one of the three |
| NEEDLESS | bitmill refuses what would have been right |
"""

from pathlib import Path
from typing import NamedTuple

RECORD = Path(__file__).with_name("swept.txt")
LEGS = ("mlx", "transformers", "eval")
RIGHT = "right"
FAULTS = ("UNLOADABLE", "WRONG", "USELESS", "NEEDLESS")


class Row(NamedTuple):
    words: dict[str, str]  # by leg
    format: str  # that transformers loaded, or "-"


def read_record() -> dict[str, Row]:
    lines = [line.split() for line in RECORD.read_text().splitlines()[1:]]
    return {name: Row(dict(zip(LEGS, words, strict=True)), written) for name, *words, written in lines}


def write_record(rows: dict[str, Row]) -> None:
    lines = [
        ("type", *LEGS, "format"),
        *((name, *row.words.values(), row.format) for name, row in sorted(rows.items())),
    ]
    text = [f"{name:28}" + "".join(f"{cell:14}" for cell in cells) for name, *cells in lines]
    RECORD.write_text("".join(f"{line.rstrip()}\n" for line in text))
