"""Input past each limit that the docs state is refused by name, in little memory and time."""

import json
import math
import os
import resource
import struct
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from support.command import Result, bitmill
from support.folders import INDEX
from support.miniature import miniature
from support.models import save_hollow
from support.tensors import framed
from support.text import byte_tokenizer

pytestmark = pytest.mark.unsanitized

MOST_BYTES = 100_000_000
MEMORY = 128 << 20
YARDSTICK_TENSORS = 100_000

Job = Callable[[Path], list[object]]  # spoils a model, and gives the command's words


def timed(*words: object, **settings: Any) -> tuple[Result, float]:
    """A run, and its CPU seconds."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    run = bitmill(*words, "--threads", 1, **settings)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return run, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


@pytest.fixture(scope="module")
def allowed_seconds(tmp_path_factory: pytest.TempPathFactory) -> float:
    """Twice what it takes this build, on this machine, to accept the headers of a very large model."""
    shapes = {EXPERT.format(*divmod(number, 1000)): (1, 1) for number in range(YARDSTICK_TENSORS)}
    model = save_hollow(tmp_path_factory.mktemp("large") / "model", shapes, model_type="qwen3_moe")
    return 2 * timed("inspect", model)[1]


def quickly(allowed_seconds: float, *words: object, **settings: Any) -> Result:
    def cap() -> None:
        resource.setrlimit(resource.RLIMIT_CPU, (math.ceil(allowed_seconds),) * 2)
        if sys.platform != "darwin":  # which has no cap on memory
            resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))

    run, seconds = timed(*words, preexec_fn=cap, **settings)
    assert seconds < allowed_seconds
    return run


def command_for(path: Path) -> list[object]:
    model = path.parent
    return {
        "recipe.json": ["plan", model, "--recipe", path],
        "family.json": ["inspect", model, "--family", path],
        "measurements.json": ["plan", model, "--format", "mlx", "--target-bpw", 6, "--measurements", path],
        "statistics": ["quantize", model, "--format", "awq", "--stats", path, "-o", model.parent / "out"],
        "tokenizer.json": ["run", model, "--prompt", "a"],
        "text.jsonl": ["eval", model, "--text", path, "--memory", "100MiB"],
    }.get(path.name, ["inspect", model])


def file(name: str, contents: Callable[[], Any] = bytes, size: int = 0) -> Job:
    def spoil(model: Path) -> list[object]:
        data = contents()
        (model / name).write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
        if size:
            os.truncate(model / name, size)
        if name == "manifest.json":
            (model / "model.safetensors").rename(model / "weights.bin")
        return command_for(model / name)

    return spoil


def tensors(shapes: dict[str, tuple[int, ...]], model_type: str = "llama") -> Job:
    return lambda model: ["inspect", save_hollow(model.parent / "hollow", shapes, model_type=model_type)]


def options(*words: object) -> Job:
    return lambda model: [words[0], model, *words[1:]]


def plan_with(**members: Any) -> Job:
    return file("recipe.json", lambda: {"bitmill_plan": 1, "format": "gptq", "scheme": "int4-g32"} | members)


def looped(value: Any, inner: str) -> dict[str, Any]:
    line = {"for": "{E}", "in": inner, "do": [{"key": "a.{L}.{E}", "value": value}]}
    return {"$members": [{"for": "{L}", "in": "0-999", "do": [line]}]}


def tokenizer_with(**changes: Any) -> Job:
    return file("tokenizer.json", lambda: byte_tokenizer(**changes))


def long_word(model: Path) -> list[object]:
    bpe = {"type": "BPE", "vocab": {"a": 0, "aa": 1}, "merges": ["a a"]}
    (model / "tokenizer.json").write_text(json.dumps({"model": bpe}))
    (model / "text.txt").write_text("a" * (2**21 + 1))
    return ["eval", model, "--text", model / "text.txt"]


def nested() -> bytes:
    return b'{"a":' * 65 + b"0" + b"}" * 65


def many_objects() -> bytes:
    return b'{"a":[' + b"{}," * 500_000 + b"{}]}"


def long_prefix() -> bytes:
    return struct.pack("<Q", MOST_BYTES + 1)


JSON_FILES = [
    "config.json",
    INDEX,
    "manifest.json",
    "recipe.json",
    "family.json",
    "measurements.json",
    "tokenizer.json",
]
EXPERT = "model.layers.{}.mlp.experts.{}.up_proj.weight"
SPLIT = {"type": "Split", "pattern": {"Regex": "(" * 33 + "a" + ")" * 33}}
RENAME = {"bitmill_family": 1, "name": "own", "mlx": {"renames": [["*a*b*c*", "*d*e*f*"]]}}

PAST_A_LIMIT: dict[str, tuple[Job, str]] = {
    **{f"bytes of {name}": (file(name, size=MOST_BYTES + 1), "limit of 100 MB") for name in JSON_FILES},
    **{f"depth of {name}": (file(name, lambda: b'{"a":' + nested() + b"}"), "limit of 64") for name in JSON_FILES},
    **{f"values of {name}": (file(name, many_objects), "4,000,000 values") for name in JSON_FILES},
    "bytes of a header": (file("model.safetensors", long_prefix, 2 * MOST_BYTES), "100,000,000"),
    "bytes of statistics' header": (file("statistics", long_prefix, 2 * MOST_BYTES), "100,000,000"),
    "depth of a header": (file("model.safetensors", lambda: framed(b'{"__metadata__":%s}' % nested())), "limit of 64"),
    "values of a header": (
        file("model.safetensors", lambda: framed(b'{"__metadata__":%s}' % many_objects())),
        "4,000,000",
    ),
    "a tensor's name": (tensors({"a" * 513: (1,)}), "limit of 512 bytes"),
    "a tensor's dimensions": (tensors({"a": (1,) * 9}), "limit of 8 dimensions"),
    "layers": (tensors({"model.layers.4096.mlp.up_proj.weight": (1, 1)}), "limit of 4096 layers"),
    "experts": (tensors({EXPERT.format(0, 65536): (1, 1)}, "qwen3_moe"), "65536 experts in one"),
    "stacked experts": (
        tensors({"model.layers.0.mlp.experts.down_proj": (65537, 1, 1)}, "gpt_oss"),
        "65536 experts in",
    ),
    "experts in all": (tensors({EXPERT.format(999, 1000): (1, 1)}, "qwen3_moe"), "1000000 in all"),
    "a list of numbers": (options("plan", "--format", "mlx", "--set", "*.{0-4096}.*=keep"), "up to 4096 numbers"),
    "candidates": (options("plan", "--format", "mlx", "--target-bpw", 5, "--candidates", "4," * 33), "1 to 32 schemes"),
    "parts": (options("quantize", "--format", "awq", "-o", "out", "--part", "1/4097"), "up to 4096"),
    "unfolded entries": (plan_with(manifest=looped(1, "0-1000")), "unfolds to over"),
    "unfolded values": (plan_with(manifest=looped(["a" * 100_000], "0-9")), "unfolds to over"),
    "stars of a rename": (file("family.json", lambda: RENAME), "at most 3"),
    "a token's id": (tokenizer_with(model={"type": "BPE", "vocab": {"a": 2**22}, "merges": []}), "0 to 4194303"),
    "a tokenizer's steps": (
        tokenizer_with(normalizer={"type": "Sequence", "normalizers": [{"type": "NFC"}] * 65}),
        "64 steps",
    ),
    "depth of a split pattern": (tokenizer_with(pre_tokenizer=SPLIT), "limit of 32"),
    "a word": (long_word, "limit of 2,097,152"),
    "a text": (file("text.jsonl", size=MOST_BYTES), "does not fit in memory"),
    "a record": (file("text.jsonl", many_objects), "split it into several"),
}


@pytest.mark.parametrize("limit", PAST_A_LIMIT)
def test_past_a_limit(tmp_path: Path, allowed_seconds: float, limit: str) -> None:
    job, words = PAST_A_LIMIT[limit]
    run = quickly(allowed_seconds, *job(miniature().save(tmp_path / "model")), status=None, cwd=tmp_path)
    assert run.returncode in (1, 2) and words in run.stderr, run.stderr


def test_the_last_layer_and_the_last_expert_are_taken(tmp_path: Path, allowed_seconds: float) -> None:
    for key, name, count in (("layers", EXPERT.format(4095, 0), 4096), ("experts", EXPERT.format(0, 65535), 65536)):
        model = save_hollow(tmp_path / key, {name: (1, 1)}, model_type="qwen3_moe")
        assert json.loads(quickly(allowed_seconds, "inspect", model, "--json").stdout)[key] == count
