"""include/bitmill.h in ctypes."""

import ctypes
import os
import sys
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any


class RawEvent(ctypes.Structure):
    _fields_ = (("kind", c_int), ("text", c_char_p), ("unit", c_char_p), ("done", c_int64), ("total", c_int64))


class RawOption(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("value", c_char_p),
        ("help", c_char_p),
        ("commands", c_char_p),
        ("repeatable", c_int),
    )


RawListener = ctypes.CFUNCTYPE(None, POINTER(RawEvent), c_void_p)

# The result's type, then the arguments'.
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "version": (c_char_p,),
    "option_at": (POINTER(RawOption), c_size_t),
    "job_new": (c_void_p,),
    "job_free": (None, c_void_p),
    "job_set": (c_int, c_void_p, c_char_p, c_char_p),
    "job_result": (c_char_p, c_void_p),
    "job_summary": (c_char_p, c_void_p),
    "job_error": (c_char_p, c_void_p),
    "job_listen": (None, c_void_p, RawListener, c_void_p),
    "job_cancel": (None, c_void_p),
    "inspect": (c_int, c_void_p, c_char_p),
    "plan": (c_int, c_void_p, c_char_p, c_char_p),
    "quantize": (c_int, c_void_p, c_char_p, c_char_p),
    "ladder": (c_int, c_void_p, c_char_p, c_char_p),
    "convert": (c_int, c_void_p, c_char_p, c_char_p),
    "check": (c_int, c_void_p, c_char_p, c_char_p),
    "calibrate": (c_int, c_void_p, c_char_p, c_char_p),
    "evaluate": (c_int, c_void_p, POINTER(c_char_p), c_size_t),
    "run": (c_int, c_void_p, c_char_p),
}


def _load() -> ctypes.CDLL:
    """The library that BITMILL_LIBRARY names, or else the wheel's own, or else the system's."""
    own = Path(__file__).with_name("libbitmill.so")
    system = "libbitmill.0.dylib" if sys.platform == "darwin" else "libbitmill.so.0"
    try:
        loaded = ctypes.CDLL(os.getenv("BITMILL_LIBRARY") or (str(own) if own.exists() else system))
    except OSError as error:
        raise ImportError(f"cannot load bitmill's library: {error}") from None
    for name, (result, *arguments) in SIGNATURES.items():
        function = getattr(loaded, f"bitmill_{name}")
        function.restype, function.argtypes = result, arguments
    return loaded


library = _load()
