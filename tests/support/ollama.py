"""Ollama as conda-forge builds it, on loopback, with a home of its own."""

import json
import re
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from support.command import execute
from support.conda import installed

VERSION = "0.24.0"


def program() -> Path:
    return installed("ollama", VERSION, "ollama", "OLLAMA") / "bin/ollama"


@dataclass
class Ollama:
    environment: dict[str, str]

    def create(self, modelfile: Path) -> None:
        execute(program(), "create", "model", "-f", modelfile, env=self.environment)

    def chat(self, messages: list[dict[str, str]], **more: object) -> Any:
        options = {"num_thread": 1, "num_ctx": 512, "num_predict": 40, "temperature": 0}
        return self._post("chat", {"messages": messages, "options": options} | more)

    def go_on(self, text: str) -> Any:
        """One token after this very text, with the 20 best scores. The model is then unloaded."""
        options = {"num_thread": 1, "num_ctx": 256, "num_predict": 1, "temperature": 0}
        scores = {"logprobs": True, "top_logprobs": 20}
        return self._post("generate", {"prompt": text, "raw": True, "keep_alive": 0, "options": options} | scores)

    def _post(self, path: str, request: dict[str, Any]) -> Any:
        body = json.dumps({"model": "model", "stream": False} | request)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{self.environment['OLLAMA_HOST']}/api/{path}", body.encode(), timeout=300) as answer:
            return json.load(answer)

    def prompt(self, messages: list[dict[str, str]]) -> str:
        return str(self.chat(messages, _debug_render_only=True)["_debug_info"]["rendered_template"])


@contextmanager
def serving(home: Path) -> Iterator[Ollama]:
    environment = {"HOME": str(home), "OLLAMA_HOST": "127.0.0.1:0", "OLLAMA_NO_CLOUD": "1"}
    home.mkdir()
    with (
        (home / "log").open("w") as log,
        subprocess.Popen([program(), "serve"], env=environment, stdout=log, stderr=log) as server,
    ):
        try:
            while not (bound := re.search(r"Listening on (127\.0\.0\.1:\d+) ", (home / "log").read_text())):
                assert server.poll() is None, (home / "log").read_text()
                time.sleep(0.1)
            yield Ollama(environment | {"OLLAMA_HOST": bound[1]})
        finally:
            server.terminate()
