"""A checkpoint on disk: a folder with a manifest, the weights, and all other tensors.

A save writes all three under staged names that carry its id, and commits by renaming the
manifest. The other two are renamed afterwards, and until then a reader finds them by the id.
So whenever a save stops, the manifest that is in place has its files.
"""

import fcntl
import logging
import os
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from kvstore.checkpoint import disk, manifest, tensors
from kvstore.checkpoint.tensors import Batch, TensorFile
from kvstore.errors import CheckpointError, CheckpointNotFoundError

MANIFEST = "manifest.json"
WEIGHTS = "weights.safetensors"
STATE = "state.safetensors"

_log = logging.getLogger(__name__)

_NAMES = (MANIFEST, WEIGHTS, STATE)
_STAGED = re.compile(rf"\.({'|'.join(map(re.escape, _NAMES))})\.([0-9a-f]{{32}})")


def write(
    folder: Path, contents: Any, weights: Iterable[Batch], state: Iterable[Batch] = ()
) -> None:
    """Make or replace the checkpoint in `folder`. `contents` is anything that JSON holds."""
    with disk.explained("write a checkpoint to", folder):
        disk.make_folder(folder)
        with _locked(folder):
            _refuse_foreign_files(folder)
            _settle(folder)
            save_id, checksums = secrets.token_hex(16), {}
            try:
                for name, batches in ((WEIGHTS, weights), (STATE, state)):
                    with disk.new_file(_staged(folder, name, save_id)) as file:
                        checksums[name] = tensors.write(file, batches)
                text = manifest.encode({"id": save_id, "files": checksums, "contents": contents})
                with disk.new_file(_staged(folder, MANIFEST, save_id)) as file:
                    file.write(text.encode())
                disk.sync_folder(folder)
                _staged(folder, MANIFEST, save_id).replace(folder / MANIFEST)
            finally:
                _settle(folder)


def _staged(folder: Path, name: str, save_id: str) -> Path:
    return folder / f".{name}.{save_id}"


def _settle(folder: Path) -> None:
    """Finish the save that has committed, and remove what any other left behind."""
    staged = [match for name in os.listdir(folder) if (match := _STAGED.fullmatch(name))]
    if not staged:
        return
    disk.sync_folder(folder)  # the commit must reach the disk before the old files leave it
    opening = _opening(folder / MANIFEST)
    for match in staged:
        if match[2].encode() in opening:
            (folder / match[0]).replace(folder / match[1])
        else:
            (folder / match[0]).unlink()


def _opening(path: Path) -> bytes:
    """Enough of a file to tell whose it is, and from which save."""
    try:
        with path.open("rb") as file:
            return file.read(4096)
    except FileNotFoundError:
        return b""


def _refuse_foreign_files(folder: Path) -> None:
    present = [folder / name for name in _NAMES if (folder / name).exists()]
    marks = (manifest.KIND.encode(), tensors.SEAL.encode())
    foreign = [path for path in present if not any(mark in _opening(path) for mark in marks)]
    # One bad file beside two of ours is a damaged checkpoint, which may be replaced.
    if foreign and len(present) - len(foreign) < 2:
        raise CheckpointError(f"{foreign[0]} is not part of a checkpoint, and would be overwritten")


@contextmanager
def _locked(folder: Path, mode: int = fcntl.LOCK_EX) -> Iterator[None]:
    """Take turns with other processes, except on file systems that cannot lock a folder."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):
            try:
                fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
            except BlockingIOError:
                _log.warning("waiting for another save or load of %r", str(folder))
                fcntl.flock(descriptor, mode)
        yield
    finally:
        with suppress(OSError):  # closing is not enough if this process has forked meanwhile
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


class Checkpoint:
    """An open checkpoint, all of whose bytes have been checked. A later save does not affect it."""

    def __init__(self, folder: Path) -> None:
        with (
            disk.explained("read the checkpoint", folder),
            _locked(folder, fcntl.LOCK_SH),
            ExitStack() as files,
        ):
            if not (folder / MANIFEST).exists():
                if any((folder / name).exists() for name in _NAMES):
                    raise CheckpointError(f"{folder} is incomplete: it has no {MANIFEST}")
                raise CheckpointNotFoundError(f"there is no checkpoint in {folder}")
            fields = manifest.decode((folder / MANIFEST).read_bytes(), folder / MANIFEST)
            match fields:
                case {"id": str(save_id), "files": dict(checksums), "contents": contents}:
                    self.contents: Any = contents
                case _:
                    raise CheckpointError(f"{folder / MANIFEST} is damaged: a field is missing")

            def opened(name: str) -> TensorFile:
                staged = _staged(folder, name, save_id)
                is_staged = _STAGED.fullmatch(f".{name}.{save_id}") and staged.exists()
                file = files.enter_context(TensorFile(staged if is_staged else folder / name))
                if file.checksum is None or file.checksum != checksums.get(name):
                    raise CheckpointError(f"{file.path} is damaged, or is from another checkpoint")
                return file

            self.weights, self.state = opened(WEIGHTS), opened(STATE)
            self._files = files.pop_all()

    def close(self) -> None:
        self._files.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
