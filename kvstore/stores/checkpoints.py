"""Saving and loading a store. Every worker makes the call, and the lowest rank does the file work.

`kvstore.checkpoint` has the format.
"""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from kvstore.arrays.dtypes import HostArray
from kvstore.arrays.keys import Key, KeySet
from kvstore.checkpoint import disk, folder, manifest, residuals, tensors
from kvstore.checkpoint.contents import (
    Contents,
    SavedKey,
    SavedSettings,
    key_of,
    residual_of,
    tensor_of,
)
from kvstore.checkpoint.team import Team
from kvstore.checkpoint.tensors import Batch, TensorFile
from kvstore.compression import Compression
from kvstore.errors import (
    ArgumentTypeError,
    CheckpointError,
    CheckpointNotFoundError,
    InvalidArgumentError,
    KVStoreError,
)
from kvstore.initializer import constant
from kvstore.stores.first_values import FirstValues
from kvstore.stores.training import Training
from kvstore.table import VALUE, state_names

if TYPE_CHECKING:
    from kvstore.stores.base import KVStore

AnyPath: TypeAlias = str | os.PathLike[str]

_STATES_NOTE = "kvstore_optimizer_states"  # holds the manifest of a file of optimizer states


def save(store: "KVStore", path: AnyPath, metadata: Any) -> None:
    team = _team(store)

    def prepare() -> list[list[Key]]:
        _pass_on_settings(store)
        return [residuals.owed_keys(sender) for sender in store._senders]

    owed = team.each(prepare)
    gathering = residuals.Gathering(team, store._directory, store._senders, owed)

    def write() -> None:
        contents = _describe(store, with_settings=True)
        contents.compression = store._compression.params() if store._compression else None
        contents.residuals = [keys for worker in owed for keys in worker]
        try:
            contents.metadata = manifest.plain(metadata)
        except (TypeError, ValueError) as error:
            raise ArgumentTypeError(f"metadata must be JSON data: {error}") from None
        weights = _batches(store, contents.keys, VALUE)
        state = [*_state_batches(store, contents.keys), gathering.batch()]
        folder.write(_checked_path(path), contents.plain(), weights, state)

    def take_part() -> None:
        try:
            if team.leads:
                write()
        finally:
            gathering.finish()

    team.each(take_part)


def save_optimizer_states(store: "KVStore", path: AnyPath, dump_optimizer: bool) -> None:
    team = _team(store)

    def write() -> None:
        _require_optimizer(store, "save_optimizer_states")
        target, contents = _checked_path(path), _describe(store, with_settings=dump_optimizer)
        notes = {_STATES_NOTE: manifest.encode({"contents": contents.plain()})}
        with disk.explained("write", target), disk.replacing(target) as file:
            tensors.write(file, _state_batches(store, contents.keys), notes)

    team.each(lambda: _pass_on_settings(store))
    team.lead(write)


def load(store: "KVStore", path: AnyPath, check: Callable[[Any], object] | None) -> Any:
    with ExitStack() as files:
        return _Load(store, files, with_values=True).run(path, check)


def load_optimizer_states(store: "KVStore", path: AnyPath) -> None:
    with ExitStack() as files:
        _Load(store, files, with_values=False).run(path)


def _team(store: "KVStore") -> Team:
    return Team(store.rank, store._meet(), store._send, store._receive)


def _checked_path(path: AnyPath) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"expected a path, got {type(path).__name__}")
    if not os.fspath(path) or "\0" in os.fspath(path):
        raise InvalidArgumentError(f"{path!r} is not a path")
    return Path(os.path.expanduser(path))


def _require_optimizer(store: "KVStore", action: str) -> None:
    if store._training is None:
        raise InvalidArgumentError(f"{action} needs an optimizer; call set_optimizer first")


def _pass_on_settings(store: "KVStore") -> None:
    """A change since the last push may have changed which arrays the optimizer keeps."""
    training = store._training
    if training is not None and training.revision != training.optimizer.revision:
        store._configure(training.optimizer.frozen(), keep_state=True)
        training.revision, training.is_checked = training.optimizer.revision, False


def _describe(store: "KVStore", with_settings: bool) -> Contents:
    keys = [
        SavedKey(spec.key, spec.dtype.name, spec.shape, spec.optimize) for spec in store._directory
    ]
    if store._training is None:
        return Contents(keys)
    optimizer, pushes = store._training.optimizer, store._training.pushes.tolist()
    updates = store._update_counts(_select(store, keys)) if keys else []
    for number, (key, spec) in enumerate(zip(keys, store._directory, strict=True)):
        key.state = state_names(spec, optimizer)
        key.updates, key.pushes = updates[number], pushes[number]
    return Contents(keys, optimizer.name, SavedSettings.of(optimizer) if with_settings else None)


def _select(store: "KVStore", keys: Sequence[SavedKey]) -> KeySet:
    return store._directory.select(tuple(key.key for key in keys))


def _by_state(keys: Sequence[SavedKey]) -> dict[str, list[SavedKey]]:
    holders: dict[str, list[SavedKey]] = {}
    for key in keys:
        for name in key.state:
            holders.setdefault(name, []).append(key)
    return holders


def _by_dtype(store: "KVStore", keys: Sequence[SavedKey]) -> list[KeySet]:
    dtypes = dict.fromkeys(key.dtype for key in keys)
    return [_select(store, [key for key in keys if key.dtype == dtype]) for dtype in dtypes]


def _batches(store: "KVStore", keys: Sequence[SavedKey], name: str) -> list[Batch]:
    def pieces(chosen: KeySet) -> Iterator[HostArray]:  # not begun until it is the batch's turn
        yield from store._export(chosen, name)

    return [
        Batch([tensor_of(spec, name) for spec in chosen.specs], pieces(chosen))
        for chosen in _by_dtype(store, keys)
    ]


def _state_batches(store: "KVStore", keys: Sequence[SavedKey]) -> list[Batch]:
    holders = _by_state(keys)
    return [batch for name in holders for batch in _batches(store, holders[name], name)]


class _Load:
    """One worker's part in a load. Nothing changes until every worker has passed `_check`."""

    def __init__(self, store: "KVStore", files: ExitStack, with_values: bool) -> None:
        self._store = store
        self._files = files
        self._with_values = with_values
        self._team = _team(store)
        self._contents = Contents([])
        self._new: list[FirstValues] = []
        self._weights: TensorFile | None = None  # these two on the leader only
        self._state: TensorFile | None = None

    def run(self, path: AnyPath, check: Callable[[Any], object] | None = None) -> Any:
        team = self._team
        source, data = team.lead(lambda: self._open(_checked_path(path)))
        team.each(lambda: self._check(source, data, check))
        team.each(self._create_keys)
        team.lead(self._restore_values)
        team.each(self._restore_optimizer)  # after the values, of which some state is a copy
        team.lead(self._restore_state)
        if self._with_values:
            team.each(self._restore_compression)
        return self._contents.metadata

    def _open(self, path: Path) -> tuple[str, Any]:
        if not self._with_values:
            _require_optimizer(self._store, "load_optimizer_states")
        with disk.explained("read", path):
            if not path.exists():
                raise CheckpointNotFoundError(f"there is no checkpoint at {path}")
        if not self._with_values:
            self._state = self._files.enter_context(TensorFile(path))
            if self._state.checksum is None or _STATES_NOTE not in self._state.notes:
                raise CheckpointError(f"{path} is damaged, or not from save_optimizer_states")
            return str(path), manifest.decode(self._state.notes[_STATES_NOTE], path).get("contents")
        if path.name == folder.MANIFEST and path.is_file():
            path = path.parent
        if path.is_dir():
            checkpoint = self._files.enter_context(folder.Checkpoint(path))
            self._weights, self._state = checkpoint.weights, checkpoint.state
            return str(path), checkpoint.contents
        self._weights = self._files.enter_context(TensorFile(path))
        if _STATES_NOTE in self._weights.notes:
            raise CheckpointError(f"{path} holds optimizer states; use load_optimizer_states")
        has_ints = any(isinstance(spec.key, int) for spec in self._store._directory)
        keys = [
            SavedKey(key_of(name, has_ints), dtype.name, shape)
            for name, dtype, shape in self._weights.tensors.values()
        ]
        return str(path), Contents(keys).plain()

    def _check(self, source: str, data: Any, check: Callable[[Any], object] | None) -> None:
        with _blaming(source):
            self._contents = Contents.read(data)
            if check is not None:
                check(self._contents.metadata)
            self._check_keys()
            self._check_optimizer()
            self._check_compression()
            if self._team.leads:
                self._check_tensors()
        saved = {key.key for key in self._contents.keys}
        if absent := [spec.key for spec in self._store._directory if spec.key not in saved]:
            warnings.warn(
                f"{source} has nothing for {len(absent)} of the store's keys, such as "
                f"{absent[0]!r}; they keep their values, and their optimizer state starts afresh",
                stacklevel=7,  # the caller of `load`
            )

    def _check_keys(self) -> None:
        directory, missing = self._store._directory, []
        for key in self._contents.keys:
            saved = key.spec()
            if key.key not in directory and self._with_values:
                missing.append(saved)
                continue
            held = directory[key.key]
            same_role = key.optimize in (None, held.optimize)
            if (saved.shape, saved.dtype) != (held.shape, held.dtype) or not same_role:
                raise CheckpointError(
                    f"key {key.key!r} is {held.describe()} in the store, "
                    f"and {saved.describe()} in the file"
                )
        if len({key.key for key in self._contents.keys}) < len(self._contents.keys):
            raise CheckpointError("it lists a key twice")
        directory.check_new([spec.key for spec in missing])
        for optimize in (True, False):
            if specs := [spec for spec in missing if spec.optimize == optimize]:
                zeros = [constant(spec.shape, dtype=spec.dtype) for spec in specs]
                items = tuple(spec.key for spec in specs), zeros
                self._new.append(FirstValues(directory, items, optimize))

    def _check_optimizer(self) -> None:
        contents = self._contents
        optimizer = contents.optimizer_after(self._store.optimizer, rehearsal=True)
        if optimizer is not None and contents.optimizer is not None:
            optimizer.advance_to(optimizer.begin_num_update + contents.step)  # a scheduler may fail
        for key in contents.keys:
            kept = state_names(key.spec(), optimizer if contents.optimizer is not None else None)
            if sorted(kept) != sorted(key.state):
                raise CheckpointError(
                    f"key {key.key!r} was saved with the state {list(key.state)}, "
                    f"and {optimizer!r} keeps {list(kept)}"
                )

    def _check_compression(self) -> None:
        contents, own = self._contents, self._store._compression
        saved = None if contents.compression is None else Compression.read(contents.compression)
        if saved is not None and own is not None and own != saved:
            raise CheckpointError(
                f"it was saved with compression {saved.params()}, and the store has {own.params()}"
            )
        lossy = saved is not None and saved.half is None
        able = {key.key for key in contents.keys if lossy and Compression.applies_to(key.spec())}
        if not all(able.issuperset(keys) for keys in contents.residuals):
            raise CheckpointError("it lists a residual for a key that cannot have one")

    def _check_tensors(self) -> None:
        specs = {key.key: key.spec() for key in self._contents.keys}
        weights = [tensor_of(spec, VALUE) for spec in specs.values() if self._with_values]
        state = [tensor_of(specs[k.key], name) for k in self._contents.keys for name in k.state]
        for sender, keys in enumerate(self._contents.residuals):
            state += [residual_of(specs[key], sender) for key in keys]
        for file, wanted in ((self._weights, weights), (self._state, state)):
            for tensor in wanted:
                if file is None or file.tensors.get(tensor.name) != tensor:
                    raise CheckpointError(
                        f"it lacks the tensor {tensor.name!r}, {tensor.dtype}{list(tensor.shape)}"
                    )

    def _create_keys(self) -> None:
        for first in self._new:
            self._store._create(first)

    def _restore_values(self) -> None:
        if self._weights is not None:
            self._restore(self._weights, self._contents.keys, VALUE)

    def _restore_optimizer(self) -> None:
        store, keys = self._store, self._contents.keys
        optimizer = self._contents.optimizer_after(store.optimizer, rehearsal=False)
        if optimizer is None:
            return
        training = Training(optimizer, store._directory)
        training.pushes[_select(store, keys).numbers] = [key.pushes for key in keys]
        training.step = self._contents.step
        optimizer.advance_to(optimizer.begin_num_update + training.step)
        store._configure(optimizer.frozen(), keep_state=False)
        store._training, store._updater = training, None

    def _restore_state(self) -> None:
        store, keys = self._store, self._contents.keys
        if self._state is not None and self._contents.optimizer is not None and keys:
            for name, holders in _by_state(keys).items():
                self._restore(self._state, holders, name)
            store._set_update_counts(_select(store, keys), [key.updates for key in keys])

    def _restore(self, file: TensorFile, keys: Sequence[SavedKey], name: str) -> None:
        for chosen in _by_dtype(self._store, keys):
            names = [tensor_of(spec, name).name for spec in chosen.specs]
            self._store._restore(chosen, name, file.reader(names))

    def _restore_compression(self) -> None:
        store, contents = self._store, self._contents
        if contents.compression is not None:
            store._compression = Compression.read(contents.compression)
        for sender in store._senders:
            sender.table.configure(sender.table.optimizer, keep_state=False)
        residuals.scatter(
            self._team, store._directory, store._sender, contents.residuals, self._state
        )


@contextmanager
def _blaming(source: str) -> Iterator[None]:
    try:
        yield
    except (KVStoreError, ArithmeticError, TypeError, ValueError) as error:
        raise CheckpointError(f"cannot load {source}: {error}") from error
