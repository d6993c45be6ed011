"""Documents that are in memory reach the library as a temporary file of JSON Lines."""

import itertools
import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from bitmill._errors import Error, InputOutputError, UsageError

# Every key that the library may read. A row's others can hold what JSON cannot, such as an image.
KEYS = frozenset((
    "text", "input_ids", "attention_mask", "messages", "conversations", "conversation", "system", "tools", "documents",
    "chat_template_kwargs", "instruction", "input", "context", "output", "response", "history", "system_prompt",
))  # fmt: skip
LONGEST_PATH = 1024


def _plain(value: Any) -> Any:
    """Arrays and tensors become lists."""
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"JSON cannot hold a {type(value).__name__}")


def _record(item: Any, column: object) -> dict[Any, Any]:
    if isinstance(item, Mapping):  # what is left out keeps its key, for the library's messages
        return {key: value if key in KEYS or key == column else None for key, value in item.items()}
    if isinstance(item, str):
        if len(item) < LONGEST_PATH and (item.startswith("hf://") or ("." in item and os.path.isfile(item))):
            raise ValueError(f"{item!r} names a file; pass files as pathlib.Path, or as `text` and `more_text`")
        return {column or "text": item}
    items = item if isinstance(item, list | tuple) else _plain(item)
    if not isinstance(items, list | tuple):
        raise TypeError(f"expected a string, a list of messages or a record, not {item!r}")
    return {column or ("messages" if not items or isinstance(items[0], Mapping | str) else "input_ids"): items}


def _lines(items: Iterable[Any], column: object) -> Iterator[str]:
    for number, item in enumerate(items, 1):
        try:
            yield json.dumps(_record(item, column), default=_plain) + "\n"
        except (TypeError, ValueError) as error:
            raise UsageError(f"item {number} of text: {error}") from None


def text_options(options: Mapping[str, Any], cleanup: ExitStack) -> dict[str, Any]:
    """The options that stand in for a `text` that is not one path. Their file lasts as long as `cleanup`."""
    text = options.get("text")
    if isinstance(text, str | bytes | os.PathLike) or not isinstance(text, Iterable):
        return {}
    if isinstance(text, Mapping) or hasattr(text, "columns"):  # iterating gives only their keys
        raise UsageError("text takes a list of documents, not a table of them; pass one split, one column, or the rows")
    items = iter(text)
    first = list(itertools.islice(items, 1))
    if not first:
        raise UsageError("text holds no document")
    if isinstance(first[0], os.PathLike):
        more = options.get("more_text") or []
        return {"text": first[0], "more_text": [*items, *([more] if isinstance(more, str | os.PathLike) else more)]}
    try:
        path = os.path.join(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="bitmill-")), "documents.jsonl")
        with open(path, "w", encoding="ascii") as file:
            file.writelines(_lines(itertools.chain(first, items), options.get("column")))
    except OSError as error:
        raise InputOutputError(f"cannot save the documents of text: {error}") from error
    return {"text": path}


@contextmanager
def naming_items(stand_ins: Mapping[str, Any]) -> Iterator[None]:
    """Has errors speak of the caller's documents, and not of the lines of their temporary file."""
    try:
        yield
    except Error as error:
        if isinstance(path := stand_ins.get("text"), str):
            message = re.sub(rf"{re.escape(path)}: line (\d+)", r"item \1 of text", str(error))
            error.args = (message.replace(f"{path}: ", "text: "),)
        raise
