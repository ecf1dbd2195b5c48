"""Workers in processes of their own, which a test can drive, freeze and kill.

The test sends code as text, so that it reads in place. This file is also the worker's program.
"""

import ast
import json
import os
import queue
import signal
import subprocess
import sys
import textwrap
import threading
import time

import numpy as np
import psutil

import kvstore


class Worker:
    """A Python process in which `np`, `kvstore`, `os` and `time` are imported."""

    def __init__(self, popen=subprocess.Popen, environment=None):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        environment = {**os.environ, **(environment or {})}
        self.process = popen([sys.executable, __file__], env=environment, text=True, **pipes)
        self.log = []
        self._replies = queue.SimpleQueue()
        self._readers = [
            threading.Thread(target=lambda s=stream, t=take: [*map(t, s), t("")], daemon=True)
            for stream, take in (
                (self.process.stdout, self._replies.put),
                (self.process.stderr, self.log.append),
            )
        ]
        for reader in self._readers:
            reader.start()

    def start(self, code, **names):
        """Begin running `code`, with `names` defined."""
        request = json.dumps([textwrap.dedent(code), names], default=str)
        print(request, file=self.process.stdin, flush=True)

    def result(self, timeout=60):
        """The value of the code's last expression. Raises the library's errors as themselves."""
        line = self._replies.get(timeout=timeout)
        assert line, f"the worker has exited:\n{''.join(self.log)}"
        error, value = json.loads(line)
        if error:
            raise getattr(kvstore, error)(value) if hasattr(kvstore, error) else Crash(error, value)
        return value

    def run(self, code, **names):
        self.start(code, **names)
        return self.result()

    def create(self, kind="dist_sync", **settings):
        """Make the store `kv`, and return its lanes."""
        return self.run(
            "kv = kvstore.create(kind, **settings); kv.lanes", kind=kind, settings=settings
        )

    def signal(self, number):
        self.process.send_signal(number)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def close(self):
        """End it and whatever it has forked."""
        if self.process.poll() is None:
            for child in psutil.Process(self.process.pid).children(recursive=True):
                child.kill()
        self.kill()
        self.process.stdin.close()


class Crash(Exception):
    """A worker's code raised something that is not one of the library's errors."""


def wait_until(is_true, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := is_true()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.01)
    return value


def _serve():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    scope = {"np": np, "kvstore": kvstore, "os": os, "time": time}
    for line in sys.stdin:
        code, names = json.loads(line)
        scope.update(names)
        module = ast.parse(code)
        last = module.body.pop().value if isinstance(module.body[-1], ast.Expr) else None
        try:
            exec(compile(module, "<test>", "exec"), scope)
            reply = None, last and eval(compile(ast.Expression(last), "<test>", "eval"), scope)
        except (Exception, KeyboardInterrupt) as error:
            reply = type(error).__name__, str(error)
        print(json.dumps(reply, default=lambda array: array.tolist()), flush=True)


if __name__ == "__main__":
    _serve()
