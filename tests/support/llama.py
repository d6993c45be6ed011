"""llama.cpp as conda-forge builds it. Run as a module, it answers questions in a process that it may abort."""

import ctypes as c
import json
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from support.command import execute
from support.conda import installed
from support.places import ROOT

BUILD = "9222"


@cache
def llama_cpp() -> Path:
    """The folder with its bin/ and lib/."""
    return installed("llama.cpp", BUILD, "llama-quantize", "LLAMA_CPP")


def ask(model: Path, texts: Sequence[str] = (), ids: Sequence[int] = ()) -> dict[str, Any]:
    """The "tokens" of each text, the ids that are "stops", and the "logits" after each of `ids`."""
    request = json.dumps([str(llama_cpp()), str(model), texts, ids])
    return json.loads(execute(sys.executable, "-m", "support.llama", input=request, cwd=ROOT / "tests").stdout)


class Defaults(c.Structure):
    """Room for either struct of parameters, which are only passed on."""

    _fields_ = [("words", c.c_int64 * 64)]


class Batch(c.Structure):
    _fields_ = [
        ("count", c.c_int32),
        ("tokens", c.POINTER(c.c_int32)),
        *((name, c.c_void_p) for name in ("embeddings", "positions", "sequence_counts", "sequences")),
        ("wanted", c.POINTER(c.c_int8)),
    ]


def _answer(folder: str, path: str, texts: list[str], ids: list[int]) -> dict[str, Any]:
    library = c.CDLL(f"{folder}/lib/libllama.{'dylib' if sys.platform == 'darwin' else 'so'}")

    def call(name: str, result: Any, *arguments: object) -> Any:
        function = library[f"llama_{name}"]
        function.restype = result
        return c.c_void_p(function(*arguments)) if result is c.c_void_p else function(*arguments)

    call("backend_init", None)
    model = call("model_load_from_file", c.c_void_p, path.encode(), call("model_default_params", Defaults))
    assert model.value
    vocabulary = call("model_get_vocab", c.c_void_p, model)
    size = call("vocab_n_tokens", c.c_int32, vocabulary)
    answer: dict[str, Any] = {
        "tokens": [],
        "stops": [n for n in range(size) if call("vocab_is_eog", c.c_bool, vocabulary, n)],
    }
    for text in map(str.encode, texts):
        room = (c.c_int32 * (3 * len(text) + 8))()
        answer["tokens"].append(room[: call("tokenize", c.c_int32, vocabulary, text, len(text), room, len(room), 1, 1)])
    if ids:
        context = call("init_from_model", c.c_void_p, model, call("context_default_params", Defaults))
        assert context.value
        call("set_n_threads", None, context, 1, 1)
        batch = Batch(len(ids), (c.c_int32 * len(ids))(*ids), wanted=(c.c_int8 * len(ids))(*[1] * len(ids)))
        assert call("decode", c.c_int32, context, batch) == 0
        logits = call("get_logits", c.POINTER(c.c_float), context)
        answer["logits"] = [logits[n * size : (n + 1) * size] for n in range(len(ids))]
    return answer


if __name__ == "__main__":
    print(json.dumps(_answer(*json.load(sys.stdin))))
