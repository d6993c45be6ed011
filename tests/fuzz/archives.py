"""Writing the archives that fuzz.h describes."""

import json
from pathlib import Path
from typing import Any

from support.tensors import Tensor, read_file, read_header

MOST_VALUES = 16


def entry(kind: str, name: str, contents: str | bytes) -> bytes:
    return f"\n\f{kind}{name}\n".encode() + (contents.encode() if isinstance(contents, str) else contents)


def lines_of(value: Any) -> str:
    """JSON with a line for each member, which is what the mutator works on."""
    return json.dumps(value, indent=0, ensure_ascii=False)


def json_entry(name: str, value: Any) -> bytes:
    return entry("r", name, lines_of(value))


def _values(name: str, tensor: Tensor) -> str:
    """Only where the filler would be wrong."""
    if tensor.dtype != "I64" and not name.endswith(("g_idx", "qzeros", "peak")):
        return ""
    bits = tensor.raw.ravel().view(f"u{tensor.raw.itemsize}").tolist()
    runs = bits if len(bits) <= MOST_VALUES else list(dict.fromkeys(bits))[:MOST_VALUES]
    return " = " + " ".join(f"{value:x}" for value in runs)


def listed(path: Path, metadata: dict[str, str] | None = None) -> bytes:
    lines = [json.dumps(metadata or read_header(path)[0].get("__metadata__", {}))]
    for name, tensor in read_file(path).items():
        lines.append(" ".join([name, tensor.dtype, *map(str, tensor.shape)]) + _values(name, tensor))
    return entry("t", path.name, "\n".join(lines))


def framed(path: Path) -> bytes:
    members = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in read_header(path)[0].items())
    return entry("s", path.name, "{\n" + ",\n".join(members) + "\n}")


def journal(path: Path) -> bytes:
    """Without the part's PLACE and STATE, which hold only for the folder that it read."""
    data = path.read_bytes()
    slots = [
        data[start : start + 512].split(b"\n")[0].strip(b"\0").split()[:-1] for start in range(0, len(data), 65536)
    ]
    for words in filter(None, slots[1:]):
        words[0:3] = [b"1", b"0", b"0"]
    slots[0][4] = b"1"
    return entry("j", path.name, b"\n".join(b" ".join(words) for words in slots))


def archive(folder: Path, as_headers: bool = False) -> bytes:
    parts = []
    for path in sorted(folder.rglob("*.*")):
        name = str(path.relative_to(folder))
        if path.suffix == ".json":
            parts.append(json_entry(name, json.loads(path.read_text())))
        elif path.suffix == ".safetensors":
            parts.append(framed(path) if as_headers else listed(path))
        elif path.suffix == ".unfinished":
            parts.append(journal(path))
        elif path.suffix != ".md":
            parts.append(entry("z", name, str(path.stat().st_size)))
    return b"".join(parts)
