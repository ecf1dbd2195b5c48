"""Merges the output of many processes into one stream, with a label on each line."""

import os
import re
import select
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

_PIECES = re.compile(rb"\r?\n|\r|[^\r\n]+")
_LINE_WAIT_SECONDS = 0.1
_CHUNK = 65536


@dataclass
class Lines:
    """Labels lines. It works on bytes, so any encoding passes through.

    A line that one source left unfinished is ended when another writes, except that progress
    bars, which begin with a carriage return, take turns on one line.
    """

    _unfinished: bytes | None = None  # The label of the line that the cursor is on.
    _rewound: bool = False  # The cursor is back at its start.
    _is_bar: bool = False

    def format(self, label: bytes, data: bytes) -> bytes:
        """What to print when the source called `label` writes `data`."""
        out = bytearray()
        for piece in _PIECES.findall(data):
            if self._unfinished not in (None, label) and not (self._is_bar and piece == b"\r"):
                out += b"\n"
                self._unfinished, self._is_bar = None, False
            if piece == b"\r":
                self._unfinished, self._rewound, self._is_bar = label, True, True
            else:
                ends_line = piece.endswith(b"\n")
                if self._unfinished is None or (self._rewound and not ends_line):
                    out += label
                self._unfinished, self._rewound = None if ends_line else label, False
                self._is_bar &= not ends_line
            out += piece
        return bytes(out)


@dataclass
class _Destination:
    lines: Lines = field(default_factory=Lines)
    lock: threading.Lock = field(default_factory=threading.Lock)


class Console:
    """This process's stdout (1) and stderr (2), for many threads to write to."""

    def __init__(self) -> None:
        stdout = _Destination()
        # On a terminal the two share a cursor.
        self._destinations = {
            1: stdout,
            2: stdout if os.path.sameopenfile(1, 2) else _Destination(),
        }

    def write(self, stream: int, source: str, data: bytes) -> None:
        """Print `data` on `stream`, with `[source]` before each line."""
        destination = self._destinations[stream]
        with destination.lock:
            rest = memoryview(destination.lines.format(f"[{source}] ".encode(), data))
            while rest:
                try:
                    rest = rest[os.write(stream, rest) :]
                except BlockingIOError:
                    select.select([], [stream], [])


def relay(pipe: int, write: Callable[[bytes], None]) -> None:
    """Copy `pipe` to `write` until it closes, in whole lines unless one stays unfinished."""
    readable = select.poll()
    readable.register(pipe, select.POLLIN)
    partial, deadline = b"", 0.0
    while True:
        # `print` writes a line in several pieces, and another's line must not come between them.
        if partial and (
            len(partial) >= _CHUNK
            or (left := deadline - time.monotonic()) <= 0
            or not readable.poll(left * 1000)
        ):
            write(partial)
            partial = b""
        if not (data := os.read(pipe, _CHUNK)):
            break
        if not partial or b"\n" in data:
            deadline = time.monotonic() + _LINE_WAIT_SECONDS
        lines, newline, partial = (partial + data).rpartition(b"\n")
        write(lines + newline)
    write(partial)
