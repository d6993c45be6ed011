"""Each command with one allocation, write or read failing. failure_tool.c says what must hold."""

import json
import re
from pathlib import Path

import pytest

from support.command import BITMILL, bitmill, execute
from support.editing import edit_json
from support.folders import INDEX
from support.miniature import miniature, save_few_ids
from support.text import byte_tokenizer

TOOL = BITMILL.parent / "tests/failures/failure_tool"
TEXT = "text=../ids.jsonl windows=2 window=8"

JOBS = {
    "inspect": "inspect ../moe family=../family.json",
    "plan": "plan ../moe made/plan.json runtime=vllm scheme=int4-g32 set=re:o_proj=int8-g32",
    "plan-report": "plan ../moe format=gptq report=made/page.html",
    "plan-optiq": "plan ../llama allocator=optiq",
    "plan-measured": f"plan ../llama format=mlx target-bpw=6 {TEXT}",
    "quantize-fitted": "quantize ../moe made/out format=mlx target-bpw=6 shard-size=40KB",
    "quantize-saved": "quantize ../llama made/out recipe=../plan.json",
    "quantize-example": "quantize ../llama made/out recipe=../gptq format=aligned",
    "quantize-weighted": "quantize ../llama made/out format=modelopt scheme=nvfp4-a4 kv-cache=fp8 stats=../statistics",
    "quantize-tuned": f"quantize ../llama made/out format=awq {TEXT}",
    "quantize-tied": f"quantize ../tied made/out format=mlx {TEXT}",
    "quantize-threads": "quantize ../moe made/out format=int4-map threads=3",
    "convert": "convert ../gptq made/out format=compressed-tensors",
    "check": "check ../gptq source=../llama runtime=vllm",
    "check-fix": "check ../spoiled made/out fix=true",
    "eval": "eval ../gptq source=../llama text=../text.txt windows=1 window=8",
    "run": "run ../llama prompt=abc tokens=2",
    "calibrate": f"calibrate ../moe made/statistics {TEXT}",
}

SPLIT = {"type": "Split", "pattern": {"Regex": r"\p{Han}+|\s+(?!\S)"}, "behavior": "Isolated"}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory: pytest.TempPathFactory) -> Path:
    if not TOOL.exists():
        pytest.skip("calls are made to fail only on Linux")
    folder = tmp_path_factory.mktemp("failures")
    llama = miniature(layers=1).save(folder / "llama")
    tied = miniature(layers=1)
    tied.config["tie_word_embeddings"] = True
    del tied.tensors["lm_head.weight"]
    tied.save(folder / "tied")
    miniature("qwen3_moe", layers=1).save(folder / "moe", shards=2)
    model = {"type": "BPE", "vocab": {"a": 0, "b": 1, "c": 2, "ab": 3, "é": 4}, "merges": ["a b"], "unk_token": "c"}
    parts = {"normalizer": {"type": "NFC"}, "pre_tokenizer": SPLIT, "decoder": {"type": "Fuse"}}
    (llama / "tokenizer.json").write_text(json.dumps(byte_tokenizer(model=model, **parts)))
    (folder / "text.txt").write_text("abc e\u0301 cab " * 4, encoding="utf-8")
    (folder / "family.json").write_text('{"bitmill_family": 1, "name": "own", "extends": "qwen3_moe"}')
    text = ("--text", save_few_ids(folder / "ids.jsonl"), "--windows", 2, "--window", 8)
    bitmill("calibrate", llama, "-o", folder / "statistics", *text)
    bitmill("quantize", llama, "-o", folder / "gptq", "--format", "gptq", "--set", "attention=int8-g32")
    bitmill("quantize", llama, "-o", folder / "spoiled", "--format", "autoround", "--set", "attention=int8-g32")
    bitmill("plan", llama, "-o", folder / "plan.json", "--recipe", folder / "spoiled")
    with edit_json(folder / "spoiled" / INDEX) as index:
        index["weight_map"].popitem()
    return folder


@pytest.mark.parametrize("trials", ["30", pytest.param("all", marks=pytest.mark.long)])
@pytest.mark.parametrize("kind", ["allocations", "writes", "reads"])
@pytest.mark.parametrize("job", JOBS)
def test_a_call_fails(inputs: Path, job: str, kind: str, trials: str) -> None:
    words = JOBS[job].split() + ([] if "threads" in job else ["threads=1"])
    (folder := inputs / f"{job}-{kind}-{trials}").mkdir()
    summary = execute(TOOL, kind, trials, *words, cwd=folder).stdout
    print(summary)
    calls, refused = map(int, re.findall(r"(\d+) calls: (\d+) refused", summary)[0])
    assert refused > 0 or (kind == "writes" and calls == 0 and "made/" not in JOBS[job])
