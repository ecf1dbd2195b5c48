"""A server in a process of its own."""

import os
import selectors
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import IO, Self, cast

from kvstore.errors import ServerError
from kvstore.settings import Address
from kvstore.wire.tokens import new_token

_READY = b"kvstore server listening on "
# Both leave time for a large checkpoint: to restore it, and to write it.
_START_SECONDS = 600.0
_STOP_SECONDS = 120.0


def _log_to_stderr(line: bytes) -> None:
    sys.stderr.write(line.decode(errors="replace"))


class ServerProcess:
    """Runs `kvstore serve OPTIONS...`, by default on a free loopback port with a new token.

    The constructor does not wait, so several servers can start at once; `address` does. Each
    line that the server logs goes to `log`. If this process ends without `stop`, however it
    ends, the server exits as soon as no worker is connected.
    """

    def __init__(
        self,
        *options: str | os.PathLike[str],
        host: str = "127.0.0.1",
        port: int = 0,
        token: str | None = None,
        log: Callable[[bytes], None] = _log_to_stderr,
    ) -> None:
        self.token = token or new_token()
        command = [sys.executable, "-m", "kvstore_server", "serve", "--attached"]
        self._process = subprocess.Popen(
            [*command, f"--host={host}", f"--port={port}", *options],
            env={**os.environ, "KVSTORE_TOKEN": self.token},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
            # Ctrl-C is for the workers, which may still want to save from the server.
            start_new_session=True,
        )
        self.pid = self._process.pid
        self._last_logged = b""
        self._announced: Address | None = None
        self._settled = threading.Event()
        self._reader = threading.Thread(target=self._read_output, args=(log,), daemon=True)
        self._reader.start()
        _started.add(self)

    @cached_property
    def address(self) -> Address:
        """Where the server listens, once it does. Raises `ServerError` if it fails to start."""
        if not self._settled.wait(_START_SECONDS):
            self._process.kill()
            raise ServerError(f"the server did not start within {_START_SECONDS:.0f} s")
        if self._announced is None:
            self.stop()
            cause = self._last_logged.decode(errors="replace").strip()
            raise ServerError(f"the server did not start: {cause or f'exit code {self.wait()}'}")
        return self._announced

    def wait(self, timeout: float | None = None) -> int:
        """Wait for the server to exit, and return its exit code, as `Popen.wait` does."""
        return self._process.wait(timeout)

    def release(self) -> None:
        """Let the server exit by itself as soon as no worker is connected. Does not wait."""
        cast(IO[bytes], self._process.stdin).close()

    def stop(self) -> None:
        """End the server now, connected workers or not, and wait until it has gone.

        In a forked child this does nothing: the server is the parent's.
        """
        if self not in _started:
            return
        self._process.terminate()
        try:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_STOP_SECONDS)
        finally:
            self._process.kill()
            self._process.wait()
            self.release()
        self._reader.join(1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _read_output(self, log: Callable[[bytes], None]) -> None:
        """Pass on all that the server writes, but for its address; then reap it."""
        pipes = (self._process.stdout, self._process.stderr)
        with selectors.DefaultSelector() as selector:
            for pipe in pipes:
                selector.register(cast(IO[bytes], pipe), selectors.EVENT_READ, bytearray())
            while selector.get_map():
                for key, _ in selector.select():
                    data = os.read(key.fd, 65536)
                    *lines, key.data[:] = bytes(key.data + (data or b"\n")).split(b"\n")
                    for line in filter(None, lines):
                        self._handle_line(line, log)
                    if not data:
                        selector.unregister(key.fileobj)
                        cast(IO[bytes], key.fileobj).close()
        self._settled.set()
        self._process.wait()

    def _handle_line(self, line: bytes, log: Callable[[bytes], None]) -> None:
        if self._announced is None and _READY in line:
            self._announced = Address.parse(line.partition(_READY)[2].decode())
            self._settled.set()
            return
        self._last_logged = line
        # With nowhere to log, keep reading: a full pipe would block the server.
        with suppress(OSError, ValueError):
            log(line + b"\n")


def _release_inherited() -> None:
    """A forked child, such as a data loader, must not keep its parent's servers alive."""
    for server in _started:
        server.release()
    _started.clear()


_started: weakref.WeakSet[ServerProcess] = weakref.WeakSet()
os.register_at_fork(after_in_child=_release_inherited)
