"""One worker's process tree, as the launcher sees it."""

import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from kvstore.errors import PeerLostError, ServerError
from kvstore_server.launcher.console import Console, relay

_KEEPER = Path(__file__).with_name("keeper.py")
_TAIL_BYTES = 4096


class Worker:
    """Runs `command` under a keeper, in a session of its own, with its output on `console`."""

    def __init__(
        self, rank: int, command: Sequence[str], environment: Mapping[str, str], console: Console
    ) -> None:
        self.rank = rank
        self._console = console
        self._stderr_tail = b""
        keepers_end, lifeline = os.pipe()
        self._lifeline = os.fdopen(lifeline, "wb")
        try:
            self._keeper = subprocess.Popen(
                [sys.executable, "-P", _KEEPER, str(keepers_end), *command],
                env=environment,
                stdin=None if rank == 0 else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[keepers_end],
                start_new_session=True,
            )
        finally:
            os.close(keepers_end)
        self._relays = [
            threading.Thread(target=self._relay, args=(pipe, stream), daemon=True)
            for pipe, stream in ((self._keeper.stdout, 1), (self._keeper.stderr, 2))
        ]
        for thread in self._relays:
            thread.start()

    @property
    def lost_another(self) -> bool:
        """Whether its last words were that another process of the job had gone."""
        errors = f"{PeerLostError.__name__}|{ServerError.__name__}"
        return re.search(rf"\b({errors}): ".encode(), self._stderr_tail) is not None

    def send_signal(self, number: int) -> None:
        """Signal the command's process group, as a terminal would."""
        if self._keeper.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._keeper.pid, number)

    def kill(self) -> None:
        """Have the keeper kill the command and all that it started."""
        self._lifeline.close()

    def wait(self) -> int:
        """Wait until the tree has gone and its output is printed; return the exit code."""
        # Not reaping the keeper yet keeps its group's id reserved, in case it was itself killed.
        os.waitid(os.P_PID, self._keeper.pid, os.WEXITED | os.WNOWAIT)
        self.send_signal(signal.SIGKILL)
        code = self._keeper.wait()
        self.kill()
        for thread in self._relays:
            # What escaped a killed keeper may hold the pipe open for ever.
            thread.join(None if code >= 0 else 1)
        return code

    def _relay(self, pipe: IO[bytes], stream: int) -> None:
        def write(data: bytes) -> None:
            if stream == 2:
                self._stderr_tail = (self._stderr_tail + data)[-_TAIL_BYTES:]
            self._console.write(stream, f"rank {self.rank}", data)

        # If our own output is closed, as by `| head`, closing the pipe tells the worker so.
        with pipe, suppress(OSError):
            relay(pipe.fileno(), write)
