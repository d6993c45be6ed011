"""docs/family-table.md is what the family files and the tests' tables say. With --write, it is made so."""

import json
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from checks.tree import ROOT

sys.path.insert(0, str(ROOT / "tests"))
from peers import gguf_cases, sglang_table, vllm_table
from peers.swept import RIGHT, read_record
from peers.tiny_configs import CASES, FAMILIES, RUN, UNRUN, Case

PAGE = ROOT / "docs/family-table.md"
RUNTIMES = {
    "vllm": "vLLM",
    "sglang": "SGLang",
    "transformers": "transformers",
    "mlx": "mlx-lm",
    "mlx-vlm": "mlx-vlm",
    "llama.cpp": "llama.cpp",
}
HEAD = """# Families and runtimes

Each type of model that [a family file](families.md) describes, and where a test has loaded a small quantized model
of it. `scripts/family-table` writes this page from the family files and the tests' tables. The tests of vLLM and SGLang
[run no kernel](testing.md#what-the-peer-tests-prove).

| Cell | Meaning |
|---|---|
| yes | A test loads it, or for `eval` compares it with transformers |
| a format | The same, and `--runtime transformers` alone chooses that format instead of `compressed-tensors` |
| refused | `--runtime transformers --bits 8` is refused, and the message names [what loads](runtimes.md#transformers) |
| no | The runtime has no such model, or cannot load it quantized |
| blank | No test loads it there |
"""

File = dict[str, Any]
FILES: list[File] = [json.loads(path.read_text()) for path in sorted((ROOT / "families").glob("*.json"))]
RECORD = read_record()


def lineage(file: File) -> Iterator[File]:
    yield file
    for parent in FILES:
        if parent["name"] == file.get("extends"):
            yield from lineage(parent)


def sections(files: Iterable[File], runtime: str) -> list[File]:
    return [file["targets"][runtime] for file in files if runtime in file.get("targets", {})]


def types_of(cases: Iterable[Case], inner: bool = False) -> set[str]:
    configs = [case.config for case in cases]
    configs += [config["text_config"] for config in configs if inner and "text_config" in config]
    return {config["model_type"] for config in configs}


def swept(leg: str) -> set[str]:
    return {name for name, row in RECORD.items() if row.words[leg] == RIGHT}


def loaded() -> dict[str, set[str]]:
    return {
        "vllm": types_of(vllm_table.MODELS.values()),
        "sglang": types_of(CASES[name] for name in sglang_table.MODELS),
        "transformers": swept("transformers"),
        "mlx": swept("mlx") | types_of([*UNRUN.values(), *(case for case in FAMILIES.values() if case.in_mlx)]),
        "mlx-vlm": {name for section in sections(FILES, "mlx-vlm") for name in section.get("tested", [])},
        "llama.cpp": types_of(gguf_cases.WRITTEN.values()),
    }


def cell(name: str, file: File, runtime: str, tested: set[str]) -> str:
    rules = [rule for section in sections(lineage(file), runtime) for rule in section.get("refuses", [])]
    if any(rule.keys() == {"why"} for rule in rules):
        return "no"
    if runtime == "transformers" and name in RECORD:
        word, written = RECORD[name].words[runtime], RECORD[name].format
        if word == "refused" or written not in ("-", "compressed-tensors"):
            return word if word == "refused" else f"`{written}`"
    return "yes" if name in tested else ""


def page() -> str:
    described = {name: file for file in FILES if not file.get("partial") for name in file.get("model_types", [])}
    tested, runs = loaded(), types_of(RUN.values(), inner=True) | swept("eval")
    rows = [["Type", "Family", "`eval`", *RUNTIMES.values()], ["---"] * (3 + len(RUNTIMES))]
    for name, file in sorted(described.items()):
        family = "" if file["name"] == name else f"`{file['name']}`"
        cells = [cell(name, file, runtime, tested[runtime]) for runtime in RUNTIMES]
        rows.append([f"`{name}`", family, "yes" if name in runs else "", *cells])
    others = {name: row for name, row in RECORD.items() if name not in described}
    lists = [["Outcome", "Types"], ["---"] * 2]
    for title, leg, word in [
        ("Right in mlx-lm", "mlx", RIGHT),
        ("Right in transformers", "transformers", RIGHT),
        ("Refused for transformers", "transformers", "refused"),
        ("`eval` runs its language model", "eval", RIGHT),
    ]:
        lists.append([title, ", ".join(f"`{name}`" for name, row in others.items() if row.words[leg] == word)])
    tables = ["".join(f"| {' | '.join(row)} |\n" for row in table) for table in (rows, lists)]
    return (
        f"{HEAD}\n{tables[0]}\n## Types that go by names and shapes\n\n"
        "[The sweep](testing.md#the-sweep) also tried these, which have no family file or only a partial one.\n\n"
        f"{tables[1]}"
    )


if __name__ == "__main__":
    if sys.argv[1:] == ["--write"]:
        PAGE.write_text(page())
    elif PAGE.read_text() != page():
        sys.exit(f"{PAGE.relative_to(ROOT)} is out of date; run scripts/family-table")
