"""Draws a store's calls on the timeline, by wrapping its methods once."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from kvstore.errors import KVStoreError
from kvstore.stores.base import KVStore
from kvstore.stores.calls import Call
from kvstore.stores.dispatch import Handle
from kvstore.timeline import Details, Track, error_in_words, keys_in_words

_METHODS = (
    "init", "broadcast", "set_optimizer", "barrier", "wait_for_version", "save", "load",
    "save_optimizer_states", "load_optimizer_states",
)  # fmt: skip


def record(store: KVStore, path: Path, job: str) -> None:
    """Record `store` from now on; or, if the file cannot be written, close it and raise."""
    try:
        track = Track(path, f"rank {store.rank} of job {job!r} ({store.type})")
    except KVStoreError as error:
        store._abandon(error)
        raise
    for name in _METHODS:
        if hasattr(store, name):
            setattr(store, name, track.timed(getattr(store, name), partial(_just, name)))
    timed_close = track.timed(store._close, partial(_just, "close"))

    def close(leaving: bool) -> None:
        try:
            timed_close(leaving)
        finally:
            track.flush()  # the process may end with no other chance to write

    vars(store)["_close"] = close
    _Calls(store, track)


class _Calls:
    """A blocking call is drawn on its thread's row, and any other on a row of its own."""

    def __init__(self, store: KVStore, track: Track) -> None:
        self._track = track
        self._blocking: set[Call] = set()
        self._in_background: dict[Call, Callable[..., None]] = {}
        dispatcher, engine = store._dispatcher, store._dispatcher._engine
        self._run, self._submit = track.timed(store._run, _describe), dispatcher.submit
        self._start, self._advance = engine.start, engine.advance
        vars(store)["_run"], vars(dispatcher)["submit"] = self.run, self.submit
        engine.start, engine.advance = self.start, self.advance

    def run(self, call: Call) -> None:
        self._blocking.add(call)
        try:
            self._run(call)
        finally:
            self._blocking.remove(call)

    def submit(self, call: Call, result: object = None) -> Handle:
        handle, (_, details) = self._submit(call, result), _describe(call)
        timed_wait = self._track.timed(handle.wait, lambda timeout: ("wait", details))

        def wait(timeout: float | None = None) -> object:
            try:
                return timed_wait(timeout)
            finally:
                if handle.done():  # or this cycle would keep its result until a collection
                    vars(handle).pop("wait", None)

        vars(handle)["wait"] = wait
        return handle

    def start(self, call: Call) -> bool:
        if call not in self._blocking:
            name, details = _describe(call)
            self._in_background[call] = self._track.begin(f"{name}_async", details)
        try:
            is_finished = self._start(call)
        except BaseException as error:
            self._end([call], error)
            raise
        self._end([call] if is_finished else [])
        return is_finished

    def advance(self) -> Sequence[Call]:
        try:
            finished = self._advance()
        except BaseException as error:
            self._end(list(self._in_background), error)
            raise
        self._end(finished)
        return finished

    def _end(self, calls: Sequence[Call], error: BaseException | None = None) -> None:
        for call in calls:
            if end := self._in_background.pop(call, None):
                failure = error or call.error
                end(**({"error": error_in_words(failure)} if failure else {}))


def _describe(call: Call) -> tuple[str, Details]:
    pushes, pulls = bool(call.pushes or call.row_pushes), bool(call.pulls or call.row_pulls)
    name = "push" * pushes + "pull" * pulls or "nothing"
    dense, sparse = (call.pushes, call.row_pushes) if pushes else (call.pulls, call.row_pulls)
    firsts = [key for group in dense for key in group.keys.keys[:1]]
    firsts += [group.spec.key for group in sparse[:1]]
    count = sum(len(group.keys) for group in dense) + len(sparse)
    details: Details = {"keys": keys_in_words(firsts[0], count)} if firsts else {}
    if dense:
        details["bytes"] = sum(group.keys.nbytes for group in dense)
    if sparse:
        details["rows"] = sum(len(piece.ids) for group in sparse for piece in group.pieces)
    return name, details


def _just(name: str, /, *arguments: Any, **keywords: Any) -> tuple[str, Details]:
    return name, {}
