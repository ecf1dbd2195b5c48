"""Runs one worker's command, and sees that nothing it started outlives it or the launcher.

A script: `keeper.py LIFELINE COMMAND...`. LIFELINE is a pipe whose other end only the launcher
holds, so it closes even if the launcher is killed with SIGKILL. The exit code is the command's,
or 128 plus the signal that killed it.
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

import psutil

_PR_SET_CHILD_SUBREAPER = 36


def keep(lifeline: int, command: list[str]) -> int:
    """Run `command` until it exits or `lifeline` closes, then kill all that descends from it."""
    # Orphans, daemons included, now become this process's children instead of init's.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)
    # Signals go to the whole process group, and are the command's to act on.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    try:
        worker = subprocess.Popen(command)
    except OSError as error:
        print(f"cannot run {command[0]!r}: {error.strerror}", file=sys.stderr)
        return 126

    def kill_when_cut() -> None:
        os.read(lifeline, 1)
        _kill_descendants()

    threading.Thread(target=kill_when_cut, daemon=True).start()
    pid = status = 0
    while pid != worker.pid:
        pid, status = os.wait()
    worker.returncode = code = os.waitstatus_to_exitcode(status)

    # A process may fork while it is being killed, so go on until there is no child at all.
    with suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                _kill_descendants()
                os.wait()
    return code if code >= 0 else 128 - code


def _kill_descendants() -> None:
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            process.kill()


if __name__ == "__main__":
    sys.exit(keep(int(sys.argv[1]), sys.argv[2:]))
