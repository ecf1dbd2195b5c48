"""A timeline of what workers and servers do, as one Chrome trace file that Perfetto opens.

Every process of a job adds its events to the same file, a batch at a time and under a lock. The
file is a JSON array with one event to a line, and is whole after each batch. A beginning is written
without waiting for its end, so what never finished is there too.

Nothing here is imported, and no method is wrapped, unless a timeline is asked for.
"""

import atexit
import fcntl
import itertools
import logging
import os
import secrets
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import msgspec

from kvstore.errors import InvalidArgumentError

log = logging.getLogger("kvstore")

MAX_FILE_BYTES = 256 << 20  # then it becomes the previous file, and a new one begins
MAX_PENDING_EVENTS = 100_000  # in one process, while the disk is slow

_BATCH_SECONDS = 0.1
_LOCK_SECONDS = 2.0
_LONGEST_LINE = 1 << 16
_HEADER = b'[{"ph":"M","name":"kvstore timeline","pid":0,"tid":0,"args":{}}\n'

Details: TypeAlias = dict[str, object]


def now() -> int:
    """Microseconds on the wall clock, the only one that hosts have in common."""
    return time.time_ns() // 1000


def keys_in_words(first: object, count: int) -> str:
    return repr(first) + (f" and {count - 1} more" if count > 1 else "")


def error_in_words(error: BaseException) -> str:
    return repr(error)[:1000]


class Track:
    """One worker's or server's rows in the timeline. Any thread may call these methods."""

    def __init__(self, path: Path, title: str) -> None:
        self._writer = writer_for(path)
        self._title = f"{title} on {socket.gethostname()!r}"
        self._pid = 1 + secrets.randbelow(2**31 - 1)  # real ones repeat from host to host
        self._numbers = itertools.count()

    def timed(
        self, function: Callable[..., Any], describe: Callable[..., tuple[str, Details]]
    ) -> Callable[..., Any]:
        """`function`, drawn on its thread's row as `describe` says, given the same arguments."""

        @wraps(function)
        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            name, details = describe(*arguments, **keywords)
            self._add("B", name, details)
            outcome: Details = {}
            try:
                return function(*arguments, **keywords)
            except BaseException as error:
                outcome["error"] = error_in_words(error)
                raise
            finally:
                self._add("E", name, outcome)

        return wrapper

    def begin(self, name: str, details: Details, since: int | None = None) -> Callable[..., None]:
        """Open a span that may overlap others. To end it, call the result with any more details."""
        identity = {"cat": "kvstore", "id2": {"local": hex(next(self._numbers))}}
        self._add("b", name, details, ts=since or now(), **identity)
        return lambda **outcome: self._add("e", name, outcome, **identity)

    def mark(self, name: str, details: Details) -> None:
        """Note something that takes no time."""
        self._add("i", name, details, s="t")

    def flush(self) -> None:
        self._writer.flush()

    def _add(self, phase: str, name: str, details: Details, **more: object) -> None:
        thread = threading.current_thread()
        # Perfetto takes a thread's id to be unique across processes.
        tid = (self._pid + (thread.native_id or 0)) % 2**31
        event = {"ph": phase, "name": name, "ts": now(), "pid": self._pid, "tid": tid}
        event.update(more, args=details)
        self._writer.add(event, (self._pid, tid, self._title, thread.name))


_Row: TypeAlias = tuple[int, int, str, str]  # a process and a thread, and their names


class Writer:
    """This process's way to one file. A fault of the disk costs events, and never the job."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._pending: deque[tuple[Details, _Row]] = deque()
        self._lost = 0
        self._has_warned = False
        self._process = os.getpid()
        self._flushing = threading.Lock()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with suppress(TimeoutError):  # a stopped process has the lock; `flush` will say so
                self._append(b"")
        except OSError as error:
            raise InvalidArgumentError(
                f"cannot write the timeline {str(path)!r}: {error}"
            ) from None
        threading.Thread(target=self._keep_flushing, name="kvstore-timeline", daemon=True).start()
        atexit.register(self.flush)

    def add(self, event: Details, row: _Row) -> None:
        if len(self._pending) < MAX_PENDING_EVENTS:
            self._pending.append((event, row))
        else:
            self._lost += 1

    def flush(self) -> None:
        if os.getpid() != self._process:  # a forked child has a copy of its parent's events
            return
        with self._flushing:
            batch = [self._pending.popleft() for _ in range(len(self._pending))]
            if not batch:
                return
            lost, self._lost = self._lost, 0
            try:
                self._append(_lines(batch, lost))
            except OSError as error:
                self._lost += lost + len(batch)
                if not self._has_warned:
                    log.warning("the timeline %r is losing events: %s", str(self._path), error)
                self._has_warned = True

    def _keep_flushing(self) -> None:
        while True:
            time.sleep(_BATCH_SECONDS)
            self.flush()

    def _append(self, lines: bytes) -> None:
        deadline = time.monotonic() + _LOCK_SECONDS
        while not self._try_to_append(lines):
            if time.monotonic() > deadline:
                raise TimeoutError("another process keeps it locked")
            time.sleep(0.002)

    def _try_to_append(self, lines: bytes) -> bool:
        # Opened each time: that, with the lock, is what makes NFS show other hosts' writes.
        with open(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            try:
                return self._write(file, lines)
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # closing would leave it to a forked child

    def _write(self, file: BinaryIO, lines: bytes) -> bool:
        """False if the file is, or has now been, moved aside."""
        path, status = self._path, os.fstat(file.fileno())
        if not path.exists() or not os.path.samestat(status, path.stat()):
            return False
        if status.st_size == 0:
            file.write(_HEADER)
        elif file.read(len(_HEADER)) != _HEADER:
            raise FileExistsError("it exists, and is not a kvstore timeline")
        elif status.st_size > MAX_FILE_BYTES:
            path.replace(path.with_name(f"{path.name}.previous"))
            return False
        else:  # after the last newline is the bracket, or half a line of a process that was killed
            start = file.seek(max(0, status.st_size - _LONGEST_LINE))
            file.seek(start + file.read().rfind(b"\n") + 1)
        file.write(lines + b"]")
        file.truncate()
        return True


def _lines(batch: Sequence[tuple[Details, _Row]], lost: int) -> bytes:
    """Each batch names its rows, since it may be the first of its process in a new file."""
    events: list[Details] = []
    for pid, tid, process, thread in dict.fromkeys(row for _, row in batch):
        for kind, name in (("process_name", process), ("thread_name", thread)):
            text = name.encode(errors="replace").decode()
            events.append({"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": {"name": text}})
    events += [event for event, _ in batch]
    if lost:
        place = {field: events[-1][field] for field in ("ts", "pid", "tid")}
        events.append({"ph": "i", "name": "events lost", **place, "args": {"count": lost}})
    return b"".join([b",%b\n" % msgspec.json.encode(event) for event in events])


_writers: dict[Path, Writer] = {}
os.register_at_fork(after_in_child=_writers.clear)


def writer_for(path: Path) -> Writer:
    """Raises `InvalidArgumentError` if the file cannot be written, or is not a timeline."""
    return _writers.get(path) or _writers.setdefault(path, Writer(path))
