"""Turns a model checkpoint into a smaller one that a serving runtime loads.

    import bitmill
    print(bitmill.quantize("HuggingFaceTB/SmolLM2-135M-Instruct", "out", format="mlx", bits=4).summary)

Each function is the command of its name. A model is a folder, one .safetensors file or a name on the hub. Keywords are
the command's options, with underscores: `group_size=64`, `force=True`, `drop=["mtp", "vision"]`,
`set={"expert": "affine3-g64"}`.

`text` is a path, a list of pathlib.Path, or any iterable of documents: strings, conversations (lists of messages), or
records such as the rows of a `datasets.Dataset`.

`progress` is called on the caller's thread with each Event. Without it, warnings go to the `warnings` module. Ctrl-C,
or an exception from `progress`, cancels the job. Any failure is an Error.
"""

import ctypes

from bitmill._errors import (
    Error,
    InputError,
    InputOutputError,
    OutOfMemoryError,
    ResultWarning,
    UnsupportedError,
    UsageError,
)
from bitmill._job import Event, Option, PathLike, Progress, Result, encode, perform
from bitmill._library import library

__all__ = [
    "Error",
    "Event",
    "InputError",
    "InputOutputError",
    "Option",
    "OutOfMemoryError",
    "Progress",
    "Result",
    "ResultWarning",
    "UnsupportedError",
    "UsageError",
    "calibrate",
    "check",
    "convert",
    "evaluate",
    "inspect",
    "ladder",
    "plan",
    "quantize",
    "run",
]

__version__: str = library.bitmill_version().decode()


def inspect(model: PathLike, *, progress: Progress | None = None, **options: Option) -> Result:
    """Describes a model, or a recipe."""
    return perform("inspect", [encode(model)], progress, options)


def plan(
    model: PathLike, output: PathLike | None = None, *, progress: Progress | None = None, **options: Option
) -> Result:
    """Works out what `quantize` would write. With `output`, saves that as an editable recipe."""
    return perform("plan", [encode(model), None if output is None else encode(output)], progress, options)


def quantize(model: PathLike, output: PathLike, *, progress: Progress | None = None, **options: Option) -> Result:
    """Writes a whole checkpoint into the folder `output`."""
    return perform("quantize", [encode(model), encode(output)], progress, options)


def ladder(model: PathLike, output: PathLike, *, progress: Progress | None = None, **options: Option) -> Result:
    """Writes a checkpoint for each of `sizes`, such as [3, 4, "24GB"], within the folder `output`, and scores them."""
    return perform("ladder", [encode(model), encode(output)], progress, options)


def convert(model: PathLike, output: PathLike, *, progress: Progress | None = None, **options: Option) -> Result:
    """Repacks a checkpoint into another `format` without rounding it again."""
    return perform("convert", [encode(model), encode(output)], progress, options)


def check(
    model: PathLike, output: PathLike | None = None, *, progress: Progress | None = None, **options: Option
) -> Result:
    """Audits a checkpoint. Faults raise nothing: the result lists them under "findings" and counts the "errors".

    With `fix=True`, writes a mended copy into `output`, unless it would still have an error: "output" is then None.
    """
    return perform("check", [encode(model), None if output is None else encode(output)], progress, options)


def calibrate(model: PathLike, output: PathLike, *, progress: Progress | None = None, **options: Option) -> Result:
    """Saves, in the file `output`, what each matrix is fed on `text`."""
    return perform("calibrate", [encode(model), encode(output)], progress, options)


def evaluate(*models: PathLike, progress: Progress | None = None, **options: Option) -> Result:
    """The command `eval`: scores each model on `text`, and with `source`, against that model."""
    names = (ctypes.c_char_p * len(models))(*map(encode, models))
    return perform("evaluate", [names, len(models)], progress, options)


def run(model: PathLike, *, progress: Progress | None = None, **options: Option) -> Result:
    """Continues `prompt` with the model's likeliest tokens. With `chat=True`, answers it."""
    return perform("run", [encode(model)], progress, options)
