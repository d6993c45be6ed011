"""Running one command. It runs on a thread of its own, so that Ctrl-C and callbacks stay with the caller's."""

import contextlib
import itertools
import json
import numbers
import os
import queue
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from bitmill._errors import BY_STATUS, UNSOUND, Error, OutOfMemoryError, ResultWarning, UsageError
from bitmill._library import RawListener, library
from bitmill._text import naming_items, text_options

PathLike = str | os.PathLike[str]
Scalar = PathLike | int | float
Option = Scalar | bool | Iterable[object] | None
Kind = Literal["progress", "note", "warning"]
KINDS: tuple[Kind, ...] = ("progress", "note", "warning")


@dataclass(frozen=True)
class Event:
    """For progress, `text` is the stage, and `done` and `total` count its `unit`, such as "bytes"."""

    kind: Kind
    text: str
    unit: str
    done: int
    total: int


Progress = Callable[[Event], object]


class Result(dict[str, Any]):
    """What the command prints with --json. `summary` is what it prints without."""

    summary: str = ""


def encode(value: object) -> bytes:
    if not isinstance(value, str | os.PathLike | numbers.Real):  # numpy's numbers are Real too
        raise UsageError(f"expected text, a path or a number, not {value!r}")
    encoded = os.fsencode(str(value).lower() if isinstance(value, numbers.Real) else value)
    if b"\0" in encoded:
        raise UsageError(f"{value!r} holds a zero byte")
    return encoded


def _options() -> Iterator[Any]:
    rows = map(library.bitmill_option_at, itertools.count())
    return (row.contents for row in itertools.takewhile(bool, rows))


def _values(name: str, value: Option) -> list[bytes]:
    """What to set the option to, in turn. An unknown name is left for the library, which suggests another."""
    if value is None:
        return []
    if isinstance(value, Mapping):
        value = [f"{key}={item}" for key, item in value.items()]
    if isinstance(value, str | bytes) or not isinstance(value, Sequence):
        return [encode(value)]
    values = [encode(item) for item in value]
    row = next((option for option in _options() if option.name == name.encode()), None)
    if row and row.repeatable:
        return values
    if row and not (row.value or b"").endswith(b",..."):
        raise UsageError(f"{name} takes one value, not {value!r}")
    return [b",".join(values)]


def _check(job: int, status: int) -> None:
    if status and status != UNSOUND:
        raise BY_STATUS.get(status, Error)(library.bitmill_job_error(job).decode(errors="replace"))


def _call(job: int, work: Callable[[], int], progress: Progress | None) -> int:
    """Returns the status. Whatever interrupts the wait cancels the job, and is raised once that has tidied up."""
    news: queue.SimpleQueue[Event | int] = queue.SimpleQueue()

    def listen(raw: Any, _user: object) -> None:
        event = raw.contents
        if 0 <= event.kind < len(KINDS):
            text, unit = event.text.decode(errors="replace"), event.unit.decode()
            news.put(Event(KINDS[event.kind], text, unit, event.done, event.total))

    # The thread owns the listener, which must outlive the call even if a second Ctrl-C abandons it.
    def run_to_the_end() -> None:
        listener = RawListener(listen)
        library.bitmill_job_listen(job, listener, None)
        news.put(work())

    thread = threading.Thread(target=run_to_the_end, name="bitmill")
    try:
        thread.start()
        while isinstance(item := _next(news), Event):
            if progress:
                progress(item)
            elif item.kind == "warning":
                warnings.warn(item.text, ResultWarning, stacklevel=4)
        return item
    except BaseException:
        library.bitmill_job_cancel(job)
        if thread.is_alive():
            thread.join()
        raise


def _next(news: "queue.SimpleQueue[Event | int]") -> Event | int:
    """Wakes now and then, because a signal that another thread receives does not end a wait."""
    while True:
        try:
            return news.get(timeout=0.1)
        except queue.Empty:
            continue


class _Handle:
    """Frees its job when neither the caller nor the job's thread holds it."""

    def __init__(self) -> None:
        self.job: int = library.bitmill_job_new()
        if not self.job:
            raise OutOfMemoryError("out of memory")

    def __del__(self) -> None:
        library.bitmill_job_free(self.job)


def perform(
    function_name: str, arguments: Sequence[object], progress: Progress | None, options: Mapping[str, Option]
) -> Result:
    """Calls bitmill_<function_name>(job, *arguments)."""
    handle = _Handle()
    with contextlib.ExitStack() as cleanup:
        stand_ins = text_options(options, cleanup)
        for keyword, value in {**options, **stand_ins}.items():
            name = keyword.replace("_", "-")
            for item in _values(name, value):
                _check(handle.job, library.bitmill_job_set(handle.job, encode(name), item))
        function = getattr(library, f"bitmill_{function_name}")
        with naming_items(stand_ins):
            _check(handle.job, _call(handle.job, lambda: function(handle.job, *arguments), progress))
    result = Result(json.loads(library.bitmill_job_result(handle.job)))
    result.summary = library.bitmill_job_summary(handle.job).decode(errors="replace")
    return result
