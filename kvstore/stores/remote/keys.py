"""A job's keys as one worker sees them: creating them, finding them, and copying them whole."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby

import numpy as np

from kvstore.arrays.dtypes import HostArray, widened
from kvstore.arrays.intake import address_of
from kvstore.arrays.keys import Key, KeySet, KeySpec
from kvstore.errors import InvalidArgumentError, KVStoreError
from kvstore.initializer import Initializer
from kvstore.stores.remote.connection import Connection, Question
from kvstore.stores.remote.link import Link
from kvstore.stores.remote.sharding import Layout, Piece, packed_parts, place
from kvstore.table import VALUE
from kvstore.wire import kvstore_pb2 as pb
from kvstore.wire import messages
from kvstore.wire.buffers import SharedHeap

_CHUNK_BYTES = 2 << 20  # two are in flight, and stay in cache

_Questions = list[tuple[Link, Question]]


class RemoteKeys:
    def __init__(self, connection: Connection) -> None:
        self.layout = Layout(len(connection.links))
        self.state = pb.JobState()  # as of the last look-up
        self._connection = connection

    def look_up(self, keys: Sequence[Key], wait: bool = False) -> dict[Key, list[pb.Key]]:
        """Each server's description of those of `keys` that exist.

        With `wait` they all do, unless this worker is the leader.
        """
        first, *others = self._connection.links
        found: dict[Key, list[pb.Key]] = {}
        for batch in messages.header_sized(list(map(messages.key_name, keys))):
            reply = self._connection.ask(first, pb.LOOKUP, keys=batch, wait=wait)
            self.state = reply.state
            replies = self._connection.ask_each(
                others if reply.keys else [], pb.LOOKUP, keys=reply.keys
            )
            found |= _by_key([reply, *replies])
        return found

    def discover(self, keys: Sequence[Key], is_early: bool) -> dict[Key, list[pb.Key]]:
        """`look_up` for keys that a call names and this worker has not initialised.

        A worker that `is_early` cannot know whether the leader has had time for its `init`, so it
        waits. Once the job has been pushed to, a missing key is taken for a mistake.
        """
        found = self.look_up(keys)
        if is_early and len(found) < len(keys) and not (self.state.step or self.state.version):
            found = self.look_up(keys, wait=True)
        return found

    def define(
        self,
        specs: Sequence[KeySpec],
        rules: Sequence[Initializer | None],
        found: Mapping[Key, Sequence[pb.Key]],
        rank: int,
    ) -> None:
        """Learn where the keys that were `found` live, and allocate the rest on every server.

        Others see new keys only after `open`.
        """
        for spec in specs:
            if spec.key in found:
                held = messages.read_spec(found[spec.key][0]).describe()
                if held != spec.describe():
                    raise InvalidArgumentError(
                        f"workers disagree on key {spec.key!r}: the job has it as {held}, "
                        f"and rank {rank} gave {spec.describe()}"
                    )
        new = {spec: rule for spec, rule in zip(specs, rules, strict=True) if spec.key not in found}
        described = {**found, **self._create(new)}
        for spec in specs:
            descriptions = described[spec.key]
            first_parts = [description.first_part for description in descriptions]
            for shard in self.layout.add(spec, descriptions[0].bounds, first_parts):
                nbytes = (shard.stop - shard.start) * spec.dtype.itemsize
                self._connection.links[shard.server].expect(len(shard.parts), nbytes)

    def _create(self, new: Mapping[KeySpec, Initializer | None]) -> dict[Key, list[pb.Key]]:
        links, ask_each = self._connection.links, self._connection.ask_each
        bounds = place(list(new), self.state.server_bytes)
        keys = list(map(messages.key_message, new, bounds, new.values()))
        batches = list(messages.header_sized(keys))
        if len(batches) * len(links) > 1:  # one request is all or nothing by itself
            self._rehearse(batches)
        created: dict[Key, list[pb.Key]] = {}
        try:
            for batch in batches:
                created |= _by_key(ask_each(links, pb.CREATE, keys=batch))
        except KVStoreError:
            if len(batches) * len(links) > 1 and self._connection.error is None:
                ask_each(links, pb.DISCARD)  # another job has taken the room since the rehearsal
            raise
        return created

    def _rehearse(self, batches: list[list[pb.Key]]) -> None:
        """Have every server check all of the keys, before any server allocates one."""
        links = self._connection.links
        planned = [0] * len(links)
        for batch in batches:
            headers = (
                pb.Request(kind=pb.CREATE, keys=batch, dry_run=True, planned_bytes=nbytes)
                for nbytes in planned
            )
            replies = self._connection.ask_all(
                list(zip(links, map(Question, headers), strict=True))
            )
            planned = [reply.planned_bytes for reply in replies]

    def open(self) -> None:
        # Server 0 is last, so that whatever it shows, the others have.
        self._connection.ask_each(self._connection.links[1:], pb.OPEN)
        self._connection.ask(self._connection.links[0], pb.OPEN)

    def update_counts(self, keys: Sequence[Key]) -> list[int]:
        found = self.look_up(keys)
        return [max(description.updates for description in found[key]) for key in keys]

    def set_update_counts(self, keys: Sequence[Key], counts: Sequence[int]) -> None:
        named = [messages.key_name(key, updates=n) for key, n in zip(keys, counts, strict=True)]
        for batch in messages.header_sized(named):
            self._connection.ask_each(self._connection.links, pb.SET_COUNTS, keys=batch)

    def export(self, keys: KeySet, name: str) -> Iterator[HostArray]:
        """The servers read one chunk while the caller uses the one before."""
        return self._one_ahead(self._chunks(keys, name, pb.PULL), lambda chunk: None)

    def restore(self, keys: KeySet, name: str, read_into: Callable[[HostArray], None]) -> None:
        for _ in self._one_ahead(self._chunks(keys, name, pb.WRITE), read_into):
            pass

    def _one_ahead(
        self, chunks: Iterator[tuple[HostArray, _Questions]], fill: Callable[[HostArray], None]
    ) -> Iterator[HostArray]:
        """Yield each chunk when its requests are answered, with those of the next on their way."""
        pending: deque[tuple[HostArray, _Questions]] = deque()

        def oldest() -> HostArray:
            chunk, questions = pending.popleft()
            self._connection.answers(questions)
            return chunk

        try:
            for chunk, questions in chunks:
                fill(chunk)
                pending.append((chunk, questions))
                self._connection.pose(questions)
                self._connection.catch_up()
                if len(pending) > 1:
                    yield oldest()
            if pending:
                yield oldest()
        except GeneratorExit:
            # The collector may do this on any thread, so the store must not be driven. Only an
            # export is dropped, and each of its requests keeps its chunk until it is answered.
            raise
        except BaseException:  # a server may still be using a chunk that is about to be freed
            while pending and self._connection.error is None:
                with suppress(KVStoreError):
                    oldest()
            raise

    def _chunks(self, keys: KeySet, name: str, kind: int) -> Iterator[tuple[HostArray, _Questions]]:
        """Consecutive pieces of keys of one dtype, in two buffers by turns, with their requests."""
        dtype = keys.specs[0].dtype if name == VALUE else widened(keys.specs[0].dtype)
        capacity = _CHUNK_BYTES // dtype.itemsize
        links = self._connection.links
        heap = next(filter(None, (link.shared for link in links)), None)
        buffers = [(heap.array if heap else np.empty)(capacity, dtype) for _ in range(2)]
        for number, pieces in enumerate(_filling(self.layout.pieces(keys), capacity)):
            buffer, filled, questions = buffers[number % 2], 0, []
            for server, group in groupby(pieces, lambda piece: piece.server):
                run = list(group)
                size = sum(piece.size for piece in run)
                memory = buffer[filled : filled + size].view(np.uint8)
                filled += size
                parts = packed_parts([piece.part for piece in run])
                header = pb.Request(kind=kind, parts=parts, array=name)  # type: ignore[arg-type]
                questions.append((links[server], _question(header, memory, links[server].shared)))
            yield buffer[:filled], questions


def _question(header: pb.Request, memory: HostArray, heap: SharedHeap | None) -> Question:
    """A PULL into `memory` or a WRITE from it, which a server that shares `heap` does in place."""
    offset = heap.offset_of(address_of(memory)) if heap else b""
    if header.kind == pb.PULL:
        header.reply_offsets = offset
        return Question(header, into=memory.data)
    question = Question(header, [memory.data])
    if offset:
        header.payload_offsets, question.payload = offset, ()
    return question


def _by_key(replies: Sequence[pb.Reply]) -> dict[Key, list[pb.Key]]:
    rows = zip(*(reply.keys for reply in replies), strict=True)
    return {messages.read_key_name(descriptions[0]): list(descriptions) for descriptions in rows}


def _filling(pieces: Iterator[Piece], capacity: int) -> Iterator[list[Piece]]:
    chunk, filled = list[Piece](), 0
    for piece in pieces:
        if filled + piece.size > capacity or len(chunk) == 65_536:
            yield chunk
            chunk, filled = [], 0
        chunk.append(piece)
        filled += piece.size
    if chunk:
        yield chunk
