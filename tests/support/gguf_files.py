"""Taking a GGUF file apart and putting it together, to make the files that other writers do."""

import io
import json
import struct
from dataclasses import dataclass
from pathlib import Path

from support.models import make_model
from support.text import byte_level_tokenizer

U32, STRING, LIST = 4, 8, 9
VALUE_BYTES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
TYPES = {"f32": 0, "f16": 1, "q4_0": 2, "q8_0": 8, "q2_k": 10, "q4_k": 12, "q6_k": 14, "iq2_xxs": 16, "i32": 26}


def source(folder: Path, family: str = "llama", **tokenizer: object) -> Path:
    """A small model that can be written as GGUF."""
    model = make_model(family)
    model.config["eos_token_id"] = 257
    (model.save(folder) / "tokenizer.json").write_text(json.dumps(byte_level_tokenizer(**tokenizer)))
    return folder


def string(text: str) -> bytes:
    return struct.pack("<Q", len(text.encode())) + text.encode()


@dataclass
class Entry:
    shape: tuple[int, ...]  # innermost first
    type: int
    data: bytes  # with its padding


@dataclass
class Gguf:
    keys: dict[str, tuple[int, bytes]]  # each value's type, and its stored form
    tensors: dict[str, Entry]

    @staticmethod
    def read(path: Path) -> "Gguf":
        data = path.read_bytes()
        stream = io.BytesIO(data)

        def number(size: int) -> int:
            return int.from_bytes(stream.read(size), "little")

        def skip(kind: int) -> None:
            if kind == LIST:
                item = number(4)
                for _ in range(number(8)):
                    skip(item)
            else:
                stream.read(number(8) if kind == STRING else VALUE_BYTES[kind])

        stream.seek(8)
        count, keys, table = number(8), {}, []
        for _ in range(number(8)):
            key, kind, start = stream.read(number(8)).decode(), number(4), stream.tell()
            skip(kind)
            keys[key] = (kind, data[start : stream.tell()])
        for _ in range(count):
            name = stream.read(number(8)).decode()
            table.append((name, tuple(number(8) for _ in range(number(4))), number(4), number(8)))
        body = data[stream.tell() + -stream.tell() % 32 :]
        ends = [row[3] for row in table[1:]] + [len(body)]
        return Gguf(keys, {t[0]: Entry(t[1], t[2], body[t[3] : end]) for t, end in zip(table, ends, strict=True)})

    def write(self, path: Path) -> Path:
        head, body = b"GGUF" + struct.pack("<IQQ", 3, len(self.tensors), len(self.keys)), b""
        for key, (kind, value) in self.keys.items():
            head += string(key) + struct.pack("<I", kind) + value
        for name, t in self.tensors.items():
            head += string(name) + struct.pack(f"<I{len(t.shape)}QIQ", len(t.shape), *t.shape, t.type, len(body))
            body += t.data + bytes(-len(t.data) % 32)
        path.write_bytes(head + bytes(-len(head) % 32) + body)
        return path

    def types(self) -> dict[str, int]:
        return {name: tensor.type for name, tensor in self.tensors.items()}

    def rename_architecture(self, name: str) -> "Gguf":
        old = self.keys["general.architecture"][1][8:].decode()
        self.keys = {name + k[len(old) :] if k.startswith(f"{old}.") else k: v for k, v in self.keys.items()}
        self.keys["general.architecture"] = (STRING, string(name))
        return self
