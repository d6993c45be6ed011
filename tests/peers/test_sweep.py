"""Types stay as right as the sweep's record says, and what bitmill refuses for transformers fails there."""

import random

import pytest

from peers.sweep import every_type, examine
from peers.swept import FAULTS, RIGHT, read_record

RECORD = read_record()
TRIED = [name for name, row in RECORD.items() if row.words["transformers"] != "-"]
IN_CI = random.Random(0).sample(TRIED, 3)


def test_the_record_has_every_type_and_no_fault() -> None:
    assert list(RECORD) == every_type()
    assert not [name for name, row in RECORD.items() if set(row.words.values()) & set(FAULTS)]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in IN_CI else pytest.mark.long) for name in TRIED]
)
def test_a_type(name: str) -> None:
    for leg, outcome in examine(name).items():
        assert outcome.word == RIGHT if RECORD[name].words[leg] == RIGHT else outcome.word not in FAULTS, outcome


RULES = [
    ("qwen3_moe", "--bits 8 --set expert=bf16", "refused"),
    ("qwen3_moe", "--scheme fp8-block32x32", "refused"),
    ("qwen3_moe", "--scheme uint8-g32", "refused"),
    ("qwen3_moe", "--scheme int8-channel:dynamic", "refused"),
    ("qwen3_moe", "--scheme fp8-channel:a16", RIGHT),
    ("granitemoe", "--format compressed-tensors --bits 8", "refused"),
    ("granitemoe", "--format autoround --bits 8 --set *.0.*.experts.*=bf16", "refused"),
    ("llama4_text", "--bits 8 --set expert=bf16", "refused"),
    ("llama4_text", "--scheme uint8-g32", RIGHT),
    ("paddleocr_vl", "--bits 8 --set attention=int8-g32", RIGHT),
    ("gpt_neox", "--bits 8 --set *.0.attention.dense=keep", RIGHT),
    *((name, "--scheme fp8-channel:a16", RIGHT) for name in ["bailing_hybrid", "falcon", "glm5_next", "mamba", "rwkv"]),
]


@pytest.mark.parametrize(
    ("name", "plan", "word"), [RULES[0], *(pytest.param(*rule, marks=pytest.mark.long) for rule in RULES[1:])]
)
def test_a_rule_of_transformers(name: str, plan: str, word: str) -> None:
    outcome = examine(name, ("transformers",), plan)["transformers"]
    assert outcome.word == word, outcome.detail
