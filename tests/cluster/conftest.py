import os
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

ENGINE_PREFIXES = ("KVSTORE_", "SLURM_", "PMI_", "OMPI_", "RANK", "WORLD_SIZE", "MASTER_")


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch, tmp_path):
    """No engine's variables, this Python's commands first, and private folders."""
    for name in list(os.environ):
        if name.startswith(ENGINE_PREFIXES):
            monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


class Jobs:
    """Starts commands in a folder, and finds all that descends from them by a marked variable."""

    def __init__(self, folder):
        self.folder = folder
        self.mark = uuid.uuid4().hex
        self.started = []

    def environment(self, **variables):
        return {**os.environ, "TEST_JOB_MARK": self.mark, **variables}

    def script(self, source):
        path = self.folder / "script.py"
        path.write_text(source)
        return path

    def start(self, *command, **variables):
        process = subprocess.Popen(
            list(map(str, command)),
            cwd=self.folder,
            env=self.environment(**variables),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        self.started.append(process)
        return process

    def run(self, *command, expect=0, **variables):
        """The command's stdout and stderr, once it has exited with `expect` and left nothing."""
        return self.finish(self.start(*command, **variables), expect)

    def finish(self, process, expect=0):
        stdout, stderr = (text.decode(errors="replace") for text in process.communicate(None, 120))
        assert process.returncode == expect, stdout + stderr
        self.assert_all_gone()
        return stdout, stderr

    def alive(self):
        return [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get("TEST_JOB_MARK") == self.mark
        ]

    def assert_all_gone(self):
        deadline = time.monotonic() + 20
        while alive := self.alive():
            assert time.monotonic() < deadline, f"left behind: {alive}"
            time.sleep(0.05)


@pytest.fixture
def jobs(tmp_path):
    jobs = Jobs(tmp_path)
    yield jobs
    for process in jobs.alive():
        with suppress(psutil.NoSuchProcess):
            process.kill()
    for process in jobs.started:
        with process:
            process.kill()
