"""A tokenizer that is the model's own Python code, as Kimi's is, has no tokenizer.json to save."""

import json
import os
import re
import shlex
import sys
from pathlib import Path

import pytest

from support.command import execute
from support.text import TOKENIZE, model_with

CODE = """
from transformers import PreTrainedTokenizer

class Letters(PreTrainedTokenizer):
    vocab_size = 256
    def get_vocab(self): return {chr(code): code for code in range(256)}
    def _tokenize(self, text): return list(text)
    def _convert_token_to_id(self, token): return ord(token)
    def _convert_id_to_token(self, index): return chr(index)
"""
RECORDS = [{"text": "It's"}, {"input_ids": [10]}, {"messages": [{"role": "user", "content": "so"}]}]


@pytest.mark.parametrize(
    ("name", "content"), [("my $text.txt", "It's\r\nso"), ("a.jsonl", "\n".join(map(json.dumps, RECORDS)))]
)
def test_the_command_that_writes_ids_works(tmp_path: Path, name: str, content: str) -> None:
    model, text = model_with(tmp_path / "model", None), tmp_path / name
    settings = {"auto_map": {"AutoTokenizer": ["letters.Letters", None]}, "chat_template": "{{ messages[0].content }}"}
    (model / "tokenizer_config.json").write_text(json.dumps(settings))
    (model / "letters.py").write_text(CODE)
    text.write_bytes(content.encode())
    refused = execute(TOKENIZE, "corpus", model, text, 256, 1 << 30, status=1)
    command = re.findall(r"writes: python3( .*)", refused.stderr)[0]
    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    execute("sh", "-c", shlex.quote(sys.executable) + command, cwd=tmp_path, env=environment)
    ids = json.loads(execute(TOKENIZE, "corpus", model, f"{text}.ids.jsonl", 256, 1 << 30).stdout)["ids"]
    assert bytes(ids) == b"It's\nso"
