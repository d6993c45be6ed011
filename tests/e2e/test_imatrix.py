"""llama.cpp's imatrix files as `--stats`, and as the output of `calibrate`. Here they are written and read by hand."""

import struct
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pytest

from support.command import bitmill, quantize, refusal
from support.forward import lively_model, save_ids
from support.tensors import Array, read_file, read_folder

TOKENS = 256  # a power of two, so that a mean times it is exact
LEAVES = {f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"} | {"self_attn.o_proj": "attn_output"}
LEAVES |= {f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")} | {"block_sparse_moe.gate": "ffn_gate_inp"}

Entries = dict[str, tuple[Array, Array]]  # sums [E, K] and counts [E, 1]


def string(text: str) -> bytes:
    return struct.pack("<Q", len(text)) + text.encode()


def padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % 32)


def gguf_form(entries: Entries, kind: str = "imatrix") -> bytes:
    header = b"GGUF" + struct.pack("<IQQ", 3, 2 * len(entries), 1) + string("general.type")
    header, data = header + struct.pack("<I", 8) + string(kind), b""
    for name, arrays in entries.items():
        for ending, array in zip((".in_sum2", ".counts"), arrays, strict=True):
            sizes = array.shape[::-1] if len(array) > 1 else array.shape[1:]
            header += string(name + ending) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, 0, len(data))
            data += padded(array.astype("<f4").tobytes())
    return padded(header) + data


def legacy_form(entries: Entries) -> bytes:
    data = struct.pack("<i", len(entries))
    for name, (sums, counts) in entries.items():
        data += struct.pack("<i", len(name)) + name.encode() + struct.pack("<ii", 4, sums.size)
        data += (sums / counts * 4).astype("<f4").tobytes()
    return data


def entries_of(statistics: Path) -> Entries:
    tensors = {name: tensor.values for name, tensor in read_file(statistics).items()}
    entries: Entries = {}
    for name, means in tensors.items():
        words = name.split(".")
        if words[-1] != "mean_square":
            continue
        counts = np.full((1, 1), TOKENS)
        if words[0] == "layers":
            counts = tensors[f"layers.{words[1]}.experts.tokens"][:, None]
            names = [f"blk.{words[1]}.ffn_{x}_exps" for x in (["down"] if words[3] == "inner" else ["gate", "up"])]
        else:
            names = ["output" if words[0] == "lm_head" else f"blk.{words[2]}.{LEAVES['.'.join(words[3:-1])]}"]
        entries |= {f"{one}.weight": (np.atleast_2d(means) * counts, counts) for one in names}
    return entries


def calibrated(folder: Path, family: str) -> tuple[Path, list[object], Entries]:
    source = lively_model(family).save(folder / "source")
    save_ids(folder / "text.jsonl", 4, TOKENS // 4)
    text = ["--text", folder / "text.jsonl", "--windows", 4, "--window", TOKENS // 4]
    bitmill("calibrate", source, "-o", folder / "own.safetensors", *text)
    return source, text, entries_of(folder / "own.safetensors")


def differing_share(one: Path, other: Path) -> float:
    a, b = read_folder(one), read_folder(other)
    return float(np.mean([np.mean(a[name].values != b[name].values) for name in a if name.endswith("qweight")]))


@pytest.mark.parametrize(("form", "name"), [(gguf_form, "a.gguf"), (gguf_form, "a.dat"), (legacy_form, "a.gguf")])
def test_either_form_under_any_name_gives_the_bytes_of_our_own_file(
    tmp_path: Path, form: Callable[[Entries], bytes], name: str
) -> None:
    source, _, entries = calibrated(tmp_path, "llama")
    (tmp_path / name).write_bytes(form(entries))
    own = quantize(source, tmp_path / "own", "--format", "gptq", "--stats", tmp_path / "own.safetensors")
    assert read_folder(
        quantize(source, tmp_path / "out", "--format", "gptq", "--stats", tmp_path / name)
    ) == read_folder(own)


def test_each_expert_has_its_own_row(tmp_path: Path) -> None:
    source, _, entries = calibrated(tmp_path, "mixtral")
    fused = {
        name.replace("ffn_gate_exps", "ffn_gate_up_exps"): e for name, e in entries.items() if "up_exps" not in name
    }
    turned = {name: (sums[::-1], counts[::-1]) for name, (sums, counts) in entries.items()}
    own = quantize(source, tmp_path / "own", "--format", "gptq", "--stats", tmp_path / "own.safetensors")
    for label, given in (("same", entries), ("fused", fused), ("turned", turned)):
        (tmp_path / "a.gguf").write_bytes(gguf_form(given))
        output = quantize(source, tmp_path / label, "--format", "gptq", "--stats", tmp_path / "a.gguf")
        assert (differing_share(output, own) < 1e-3) == (label != "turned"), label


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize("parts", [1, 2])
def test_calibrate_writes_one(tmp_path: Path, family: str, parts: int) -> None:
    source, text, entries = calibrated(tmp_path, family)
    output = tmp_path / "new/imatrix.gguf"
    for part in range(parts):
        bitmill("calibrate", source, "-o", output, *text, "--part", f"{part + 1}/{parts}")
    assert list(output.parent.iterdir()) == [output]
    data = output.read_bytes()
    assert struct.unpack_from("<Q", data, 8)[0] == 2 * len(entries)
    assert string("text.jsonl") in data
    places = {}
    for name, arrays in entries.items():
        for ending, array in zip((".in_sum2", ".counts"), arrays, strict=True):
            at = data.index(string(name + ending)) + len(string(name + ending))
            *shape, offset = struct.unpack_from("<IQQIQ", data, at)
            assert shape == [2, *array.shape[::-1], 0]
            places[at + 32] = (offset, array)
    start = max(places) + -max(places) % 32
    for offset, array in places.values():
        np.testing.assert_allclose(np.frombuffer(data, "<f4", array.size, start + offset), array.ravel(), rtol=1e-4)
    bitmill("calibrate", source, "-o", output, *text, "--force")


def test_what_is_damaged_or_of_another_model_is_refused(tmp_path: Path) -> None:
    source, text, entries = calibrated(tmp_path, "llama")
    name, file = "blk.0.attn_q.weight", tmp_path / "a.gguf"
    sums, counts = entries[name]
    for data, message in (
        (gguf_form(entries | {name: (sums[:, :128], counts)}), f"{name} has 128 sums"),
        (gguf_form(entries | {name: (sums * np.nan, counts)}), f"{name} has a sum that is negative or no number"),
        (gguf_form(entries | {name: (sums, -counts)}), f"{name} has a count that is negative"),
        (gguf_form(entries | {name: (sums * 0, counts * 0)}), f"{name} counts no token"),
        (gguf_form({"other.weight": (sums, counts)}), "names no matrix"),
        (legacy_form(entries)[:-9], "cut short"),
        (gguf_form(entries, "model"), "but no imatrix"),
    ):
        file.write_bytes(data)
        assert message in refusal("quantize", source, "-o", tmp_path / "out", "--format", "gptq", "--stats", file)
    assert "does not replace it" in refusal("calibrate", source, "-o", file, *text, "--force")


def test_it_gives_no_static_scales(tmp_path: Path) -> None:
    source, _, entries = calibrated(tmp_path, "llama")
    (tmp_path / "a.gguf").write_bytes(gguf_form(entries))
    options = ["--format", "modelopt", "--scheme", "fp8", "--stats", tmp_path / "a.gguf"]
    assert "peak" in refusal("quantize", source, "-o", tmp_path / "out", *options)
