"""Calls into libzq."""

import ctypes
import functools
import json
import logging
import os
import sys
from collections.abc import Callable, Generator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

NATIVE = Path(__file__).parent / "native"
COMMAND = NATIVE / ("zq.exe" if sys.platform == "win32" else "zq")
# Python runs its signal handlers only between two waits.
POLL_MILLISECONDS = 50

log = logging.getLogger("zq")


class Error(RuntimeError):
    """What zq could not do, and why."""


class UsageError(Error, ValueError):
    """A mistake in the arguments themselves."""


class Progress(NamedTuple):
    """How far a stage has come. The unit is "bytes" or "steps"."""

    stage: str
    done: int
    total: int
    unit: str


OnProgress = Callable[[Progress], object] | None
Name = str | os.PathLike[str]


@functools.cache
def load() -> tuple[ctypes.CDLL, int]:
    """Returns the library, and the process that its threads live in."""
    library = ctypes.CDLL(str(NATIVE / {"darwin": "libzq.dylib", "win32": "libzq.dll"}.get(sys.platform, "libzq.so")))
    library.zq_start.argtypes, library.zq_start.restype = [ctypes.c_char_p], ctypes.c_uint64
    library.zq_next.argtypes, library.zq_next.restype = [ctypes.c_uint64, ctypes.c_int32], ctypes.c_void_p
    library.zq_end.argtypes, library.zq_end.restype = [ctypes.c_uint64], None
    library.zq_free.argtypes, library.zq_free.restype = [ctypes.c_void_p], None
    return library, os.getpid()


def forked() -> bool:
    return load()[1] != os.getpid()


def given(options: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in options.items() if value is not None}


def stream(request: Mapping[str, object], progress: OnProgress = None) -> Generator[str, None, Any]:
    """Yields a call's pieces, and returns its result. Any exception cancels it."""
    if forked():
        raise Error('zq cannot run in a fork of a process that has used it: take the start method "spawn"')
    try:
        text = json.dumps({**request, "command": COMMAND}, default=os.fspath, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise UsageError(f"an argument is no text, path, finite number or list of those: {error}") from None
    library = load()[0]
    call = library.zq_start(text.encode())
    try:
        while True:
            if not (pointer := library.zq_next(call, POLL_MILLISECONDS)):
                continue
            event = json.loads(ctypes.string_at(pointer))
            library.zq_free(pointer)
            if "result" in event:
                return event["result"]
            if "error" in event:
                raise (UsageError if event["usage"] else Error)(event["error"])
            if "piece" in event:
                yield event["piece"]
            elif "message" in event:
                log.log(logging.WARNING if event["warning"] else logging.INFO, "%s", event["message"])
            elif progress and "stage" in event:
                progress(Progress(*(event[field] for field in Progress._fields)))
    finally:
        if not forked():
            library.zq_end(call)


def run(request: Mapping[str, object], progress: OnProgress = None) -> Any:
    """Returns the result of a call that has no pieces."""
    call = stream(request, progress)
    try:
        while True:
            next(call)
    except StopIteration as end:
        return end.value
