"""The fuzzer's fixtures, first inputs and dictionaries. Most are made by the command under test."""

import json
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fuzz.archives import archive, entry, json_entry, lines_of, listed
from support.command import bitmill
from support.editing import release_in_fp8, to_mxfp4
from support.folders import read_json
from support.miniature import TOKENS, miniature, save_few_ids
from support.models import FAMILIES, Model
from support.places import CACHE, ROOT
from support.templates import TEMPLATES, VARIABLES, calling, showing_calls
from support.tensors import framed, read_header
from support.text import byte_level_tokenizer, byte_tokenizer

MOST_JOBS = 12  # of any target in targets.c
FEW_TOKENS = ("--windows", 2, "--window", 8)

QUANTIZED = [
    "llama --format mlx --group-size 32 --set mlp=mxfp4 --set *.o_proj=affine3-g64",
    "llama --allocator optiq",
    "llama --format autoround --group-size 32 --set attention=int8-g64 --set *.down_proj=keep",
    "llama --format gptq --group-size 32 --set attention=int8-g64 --set *.down_proj=keep",
    "llama --format awq --group-size 64 --set attention=keep",
    "llama --format compressed-tensors --scheme uint4-g32 --set attention=fp8-channel",
    "llama --format compressed-tensors --scheme nvfp4-a4 --set attention=fp8 --kv-cache fp8",
    "llama --format modelopt --scheme nvfp4-a4 --kv-cache fp8",
    "llama --format int4-map",
    "llama --format aligned --set attention=affine8-g32",
    "mixtral --format modelopt --set attention=fp8",
    "qwen3_moe --format mlx --group-size 32 --shard-size 40KB",
    "granitemoe --format compressed-tensors --scheme mxfp4 --set attention=fp8-block32x32",
    "gpt_oss --format mlx --scheme mxfp4",
]


class Workshop:
    """Makes each thing once, in a folder that is thrown away."""

    def __init__(self, fixtures: Path, scratch: Path) -> None:
        self.fixtures, self.scratch = fixtures, scratch
        self.text = ("--text", save_few_ids(fixtures / "ids.jsonl"), *FEW_TOKENS)
        self.llama = miniature("llama").save(fixtures / "llama")
        self.mixtral = miniature("mixtral", layers=1).save(fixtures / "mixtral")
        bitmill("quantize", self.llama, "-o", fixtures / "gptq", "--format", "gptq")
        self.outputs: dict[str, Path] = {}

    def new_path(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch), "made")

    def make(self, *arguments: object) -> Path:
        bitmill(*arguments, "-o", path := self.new_path())
        return path

    def quantized(self) -> Iterator[Path]:
        for line in QUANTIZED:
            family, *options = line.split()
            if line not in self.outputs:
                self.outputs[line] = self.make("quantize", miniature(family, layers=1).save(self.new_path()), *options)
            yield self.outputs[line]


def _safetensors(shop: Workshop) -> Iterator[bytes]:
    model = Model({"auto_map": {"AutoModel": "code.Model"}})
    for number, dtype in enumerate(("BF16", "F32", "U8", "I64")):
        model.put(f"model.layers.{number}.é.weight", np.zeros((2, 3, 0)[: number % 4]), dtype)
    for shards in (1, 2):
        yield archive(model.save(shop.new_path(), shards), as_headers=True)
    yield entry("r", "model.safetensors", framed({"a": {"dtype": "F4", "shape": [2], "data_offsets": [0, 1]}}) + b"0")
    tensors = {name: {"dtype": "uint32", "shape": [2], "offset": 64 * n, "bytes": 8} for n, name in enumerate("ab")}
    manifest = {"schemaVersion": 1, "alignment": 64, "file": "weights.bin", "other": [1.5, None], "tensors": tensors}
    yield json_entry("manifest.json", manifest) + entry("z", "weights.bin", "72")


def _manifest(shop: Workshop) -> Iterator[bytes]:
    yield from map(archive, shop.quantized())
    for block, suffix, scale_type in (((32, 32), "weight_scale_inv", "F32"), ((64, 64), "scale", "F8_E8M0")):
        model = miniature(layers=1)
        release_in_fp8(model, block, suffix, scale_type)
        yield archive(model.save(shop.new_path()))
    model = miniature("gpt_oss", layers=1)
    model.config["quantization_config"] = {
        "quant_method": "mxfp4",
        "modules_to_not_convert": ["model.layers.*.mlp.router"],
    }
    for name in [name for name in model.tensors if name.endswith("_proj")]:
        pairs, exponents, _ = to_mxfp4(model.tensors.pop(name).values.swapaxes(1, 2))
        model.put(f"{name}_blocks", pairs.reshape(*exponents.shape, 16), "U8")
        model.put(f"{name}_scales", exponents, "U8")
    yield archive(model.save(shop.new_path()))


LOOP = {"for": "{L}", "in": "0-1,3", "do": [{"key": "model.layers.{L}.mlp.up_proj", "value": {"bits": 8}, "only": "1"}]}
FOLDED = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "sym": True, "extra_config": {"$members": [LOOP]}}


def _recipes(shop: Workshop) -> Iterator[Any]:
    for folder in shop.quantized():
        yield from (read_json(path) for path in sorted(folder.rglob("*.json")) if "index" not in path.name)
    for folder in list(shop.quantized())[:10]:
        yield read_json(shop.make("plan", shop.llama, "--recipe", folder))
    rules = ["re:(q|k)_proj$=int8-g32", "*.{0-1}.*.down_proj=keep", "head=drop"]
    yield {"bitmill_plan": 1, "format": "autoround", "scheme": "int4-g32", "rules": rules, "manifest": FOLDED}
    measurements = shop.new_path()
    bitmill("plan", shop.llama, "--format", "mlx", "--target-bpw", 5, "--measurements", measurements, *shop.text)
    yield read_json(measurements)


def _recipe(shop: Workshop) -> Iterator[bytes]:
    yield from (json_entry("recipe.json", recipe) for recipe in _recipes(shop))
    yield entry(
        "r",
        "recipe.json",
        f"A title\n```json\n{lines_of(read_json(shop.fixtures / 'gptq/config.json'))}\n```".encode("utf-16"),
    )


SETTINGS: list[dict[str, Any]] = [
    {"rope_scaling": {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 4, "beta_fast": 4.0}},
    {"rope_scaling": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    {"rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [2.0] * 8}},
    {"model_type": "mistral", "sliding_window": 3, "partial_rotary_factor": 0.5, "tie_word_embeddings": True},
]


def _config(shop: Workshop) -> Iterator[bytes]:
    def family_file(name: str) -> bytes:
        description = read_json(ROOT / f"families/{name}.json")
        return json_entry("family.json", {key: description[key] for key in description if key != "model_types"})

    for family in FAMILIES:
        yield archive(miniature(family, layers=1).save(shop.new_path())) + family_file(family)
    for settings, family in zip(SETTINGS, ("common", "deepseek_v4", "glm5_next", "qwen3_5_moe"), strict=True):
        model = miniature(layers=1)
        model.config |= settings
        yield archive(model.save(shop.new_path())) + family_file(family)


def other_families() -> Iterator[bytes]:
    """Those that the peer tests have made with transformers, if they have run."""
    for folder in sorted(CACHE.glob("families/*/model")):
        yield archive(folder) + json_entry("family.json", {"bitmill_family": 1, "name": "own"})


TEXT = "It's  the 123 abc<|end|> é\u0301, 世界!\n\n ab 🙂"
SPLIT = r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s[\p{Han}&&[^a]]]+[\r\n]*|\s+(?!\S)|\u0041\x{42}{2}+"


def _part(kind: str, **settings: Any) -> dict[str, Any]:
    return {"type": kind} | settings


def _tokenizers() -> Iterator[dict[str, Any]]:
    tokens = ["a", "b", "c", "Ġ", "▁", "ab", "abc", "Ġab", "<unk>", "<0x49>", "<0xC3>", "<0xA9>"]
    model = _part("BPE", vocab={token: n for n, token in enumerate(tokens)}, merges=["a b", "ab c", "Ġ ab"])
    added = [{"id": 12, "content": "<|end|>", "special": True}, {"id": 13, "content": "the", "single_word": True}]
    split = _part("Split", pattern={"Regex": SPLIT}, behavior="Isolated", invert=False)
    yield {
        "added_tokens": added,
        "normalizer": _part("NFC"),
        "pre_tokenizer": _part("Sequence", pretokenizers=[split, _part("ByteLevel", use_regex=False)]),
        "post_processor": _part("RobertaProcessing", cls=["<|end|>", 12]),
        "decoder": _part("ByteLevel"),
        "model": model | {"ignore_merges": True},
    }
    replace = _part("Replace", pattern={"String": " "}, content="▁")
    metaspace = _part("Metaspace", replacement="▁", prepend_scheme="first", split=True)
    undo = [replace, _part("ByteFallback"), _part("Fuse"), _part("Strip", content=" ", start=1, stop=0), metaspace]
    template = {"single": [{"SpecialToken": {"id": "s"}}], "special_tokens": {"s": {"ids": [1]}}}
    yield {
        "added_tokens": [token | {"lstrip": True, "rstrip": True, "normalized": True} for token in added],
        "normalizer": _part("Sequence", normalizers=[_part("NFKD"), _part("Prepend", prepend="▁"), replace]),
        "pre_tokenizer": _part("Sequence", pretokenizers=[_part("Digits"), _part("Punctuation"), metaspace]),
        "post_processor": _part("Sequence", processors=[_part("TemplateProcessing", **template)]),
        "decoder": _part("Sequence", decoders=undo),
        "model": model | {"byte_fallback": True, "unk_token": "<unk>", "fuse_unk": True, "merges": [["a", "b"]]},
    }


def _tokenizer(_: Workshop) -> Iterator[bytes]:
    records = [{"text": TEXT}, {"input_ids": [[1, 2], [3, 4]], "attention_mask": [[1, 0], [1, 1]]}]
    texts: list[str | bytes] = [TEXT, TEXT.encode("utf-16"), "\r\n".join(map(json.dumps, records)), lines_of(records)]
    for tokenizer in _tokenizers():
        yield from (json_entry("tokenizer.json", tokenizer) + entry("r", "text", text) for text in texts)


def _template(_: Workshop) -> Iterator[bytes]:
    records = [
        {"messages": VARIABLES["messages"], "tools": "[{}]"},
        {"conversations": [{"from": "human", "value": "Q"}], "system": "S"},
        {"instruction": "Q", "input": "I", "output": "A", "history": [["q", "a"]]},
    ]
    yield from (entry("r", "chat_template.jinja", text) + json_entry("variables.json", VARIABLES) for text in TEMPLATES)
    model = json_entry("tokenizer.json", next(_tokenizers())) + entry("r", "chat_template.jinja", TEMPLATES[0])
    yield from (model + entry("r", "text", json.dumps(record)) for record in records)
    for arguments, form in (("a | tojson", "openai"), ("'' + a", "sharegpt")):
        template = entry("r", "chat_template.jinja", showing_calls("{{ m.content }}", f"{{{{ {arguments} }}}}"))
        yield json_entry("tokenizer.json", next(_tokenizers())) + template + json_entry("text", calling(form))


def _statistics(shop: Workshop) -> Iterator[bytes]:
    path = shop.make("calibrate", shop.mixtral, *shop.text)
    path = path.rename(path.with_name("statistics.safetensors"))
    yield listed(path)
    yield entry("r", path.name, path.read_bytes())
    yield listed(path, {key: read_header(path)[0]["__metadata__"][key] for key in ("format", "version")})


def _journal(shop: Workshop) -> Iterator[bytes]:
    quantize, convert = (
        ("quantize", shop.llama, "--format", "gptq"),
        ("convert", shop.fixtures / "gptq", "--format", "mlx"),
    )
    folder = shop.make(*quantize, "--part", "1/3")
    yield (begun := archive(folder))
    yield begun.replace(b" 3 1 -", b" 1 1 -").replace(b"done", b"going")
    bitmill(*quantize, "--part", "3/3", "-o", folder)
    yield archive(folder)
    yield archive(shop.make(*convert, "--part", "2/2"))


def _gguf(shop: Workshop) -> Iterator[bytes]:
    for family, kind, options in (
        ("llama", byte_level_tokenizer, ("--shard-size", "4kB")),
        ("mixtral", byte_tokenizer, ()),
    ):
        narrow = miniature(family, layers=1)  # and narrower still, to fit the fuzzer's longest input
        narrow.config |= {"hidden_size": 32, "intermediate_size": 32}
        narrow.config["head_dim"] = 32 // narrow.config["num_attention_heads"]
        for name, tensor in list(narrow.tensors.items()):
            narrow.put(
                name, tensor.values[tuple(slice(n if n == TOKENS or n < 16 else min(n // 2, 32)) for n in tensor.shape)]
            )
        model, tokenizer = narrow.save(shop.new_path()), kind()
        tokenizer["model"] |= {"vocab": {"a": 0, "b": 1, "ab": 2, "<0x20>": 3, "▁": 4}, "merges": ["a b"]}
        (model / "tokenizer.json").write_text(
            json.dumps(tokenizer | {"added_tokens": [{"id": 5, "content": "<|end|>"}]})
        )
        folder = shop.make("quantize", model, "--format", "gguf", "--scheme", "q4_1", "--allow-unsound", *options)
        yield b"".join(entry("r", path.name, path.read_bytes()) for path in sorted(folder.glob("*.gguf")))


# For each target, its first inputs and the sources whose strings are its dictionary.
TARGETS: dict[str, tuple[Callable[[Workshop], Iterator[bytes]], str]] = {
    "safetensors": (_safetensors, "store/*.c base/dtype.c"),
    "manifest": (_manifest, "format/*.c format/*/*.c runtime/*.c base/dtype.c scheme/scheme.c"),
    "recipe": (_recipe, "format/*.c format/*/*.c plan/*.c model/module.c scheme/scheme.c"),
    "config": (_config, "model/*.c source/*.c engine/*.c engine/[bo]*/*.c base/dtype.c ../families/*.json"),
    "tokenizer": (_tokenizer, "text/*.c"),
    "template": (_template, "text/jinja/*.c text/chat.c text/conversation.c"),
    "statistics": (_statistics, "measure/statistics.c base/dtype.c"),
    "journal": (_journal, "output/journal.c"),
    "gguf": (_gguf, "store/gguf*.c format/formats/gguf/*.c"),
}


def _dictionary(sources: str) -> str:
    text = "".join(path.read_text() for glob in sources.split() for path in sorted((ROOT / "src").glob(glob)))
    strings = re.findall(r'"((?:[^"\\\n]|\\.)*)"', re.sub(r"#include.*", "", text))
    lists = (string.split() for string in strings if " " not in string or re.fullmatch(r"[\w. ]*_[\w. ]*", string))
    words = {word for words in lists for word in words if re.fullmatch(r"[\w.$:*{}<>|-]{1,48}", word, re.ASCII)}
    return "".join(f'"{word}"\n' for word in sorted(words))


def write_inputs(folder: Path, archives: Iterator[bytes], prefix: str = "") -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for number, data in enumerate(archives):
        for job in range(MOST_JOBS):
            (folder / f"{prefix}{number}-{job}").write_bytes(bytes([job]) + data)


def prepare(folder: Path) -> None:
    """Makes `fixtures`, and for each target `seeds/NAME` and `seeds/NAME.dict`."""
    for name in ("fixtures", "seeds"):
        shutil.rmtree(folder / name, ignore_errors=True)
        (folder / name).mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        shop = Workshop(folder / "fixtures", Path(scratch))
        for target, (archives, sources) in TARGETS.items():
            write_inputs(folder / "seeds" / target, archives(shop))
            (folder / "seeds" / f"{target}.dict").write_text(_dictionary(sources))
