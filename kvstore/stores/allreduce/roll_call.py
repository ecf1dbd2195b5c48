"""Before workers move any data, each tells all the others what it is about to do.

They swap a digest of their terms, and the terms themselves only if the digests differ. So all of
them go ahead or all of them raise, and nobody adds bytes that mean different things. A small push
rides along, and then costs one message.
"""

import json
import struct
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import xxhash

from kvstore.arrays.keys import KeySpec
from kvstore.comm.peers import Peers
from kvstore.compression import Compression
from kvstore.errors import InvalidArgumentError, PeerLostError
from kvstore.optimizer import Optimizer

_HEADER = struct.Struct("<Qqd")  # digest, count, learning rate
_HEADER_BYTES = 64
_ROOM_BYTES = 64 << 10  # for all that rides along to one worker
_CLOSING = 0  # in place of a digest


class Disagreement(InvalidArgumentError):
    """Every worker raises it from the same call, which has changed nothing."""


class Terms:
    """Facts that must be the same on all workers, each with what it is about."""

    def __init__(self, *facts: tuple[str, str]) -> None:
        self.facts = facts
        self.digest = xxhash.xxh3_64_intdigest(json.dumps(facts).encode())

    @classmethod
    def of_keys(cls, specs: Iterable[KeySpec], manner: str = "") -> "Terms":
        subject, facts = "the keys or their order", []
        for spec in specs:
            facts.append((subject, f"key {spec.key!r} next"))
            facts.append((f"key {spec.key!r}", f"{spec.describe()} {manner}".strip()))
        return cls(*facts, (subject, "no more keys in this group"))

    @classmethod
    def of_optimizer(cls, optimizer: Optimizer | None, since: int) -> "Terms":
        """All but the learning rate, of which rank 0's is used."""
        subject = "the optimizer"
        if optimizer is None:
            return cls((subject, "none"))
        described = optimizer.describe()
        settings = {
            **{name: v for name, v in described.hyperparameters.items() if name != "learning_rate"},
            "lr_mult": dict(sorted(described.lr_mult.items(), key=repr)),
            "wd_mult": dict(sorted(described.wd_mult.items(), key=repr)),
        }
        return cls(
            (subject, described.name),
            *[(subject, f"{name}={value!r}") for name, value in settings.items()],
            (subject, f"one that was set after {since} pushes"),
        )

    @staticmethod
    @lru_cache(maxsize=64)
    def of_update(has_updater: bool, compression: Compression | None) -> "Terms":
        return Terms(
            ("the updater", "one" if has_updater else "none"),
            ("gradient compression", str(compression.params()) if compression else "none"),
        )


class Answers(NamedTuple):
    counts: tuple[int, ...]  # by rank
    learning_rate: float  # rank 0's


class RollCall:
    """`room` bytes can ride along. `places` has their address for each rank, this one's too."""

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self.room = _ROOM_BYTES // max(len(peers.others), 1) // _HEADER_BYTES * _HEADER_BYTES
        width = _HEADER_BYTES + self.room
        memory, address = peers.scratch("roll call", peers.size * width)
        self.places = [address + rank * width + _HEADER_BYTES for rank in range(peers.size)]
        self._rows = list(memory.reshape(peers.size, width))
        self._receives = [(rank, self._rows[rank]) for rank in peers.others]

    def take(
        self, terms: Sequence[Terms], count: int = 0, learning_rate: float = 0.0, nbytes: int = 0
    ) -> Answers:
        """Wait for all workers, and return only if they have the same `terms`."""
        digest = 1
        for part in terms:
            digest = (digest * 0x9E3779B97F4A7C15 + part.digest) % 2**64
        digest = max(digest, _CLOSING + 1)
        digests, counts, rates = zip(*self._swap(digest, count, learning_rate, nbytes), strict=True)
        if digests.count(digest) == len(digests):
            return Answers(counts, rates[0])
        if _CLOSING in digests:
            raise PeerLostError(
                f"rank {digests.index(_CLOSING)} closed its store while rank {self._peers.rank} "
                f"was in {self._peers.purpose}; every worker must make the same calls"
            )
        raise self._explain(terms)

    def say_goodbye(self) -> None:
        """Wait until every worker has finished the calls that this one has made."""
        self._swap(_CLOSING, 0, 0.0, 0)

    def _swap(
        self, digest: int, count: int, learning_rate: float, nbytes: int
    ) -> list[tuple[int, int, float]]:
        peers = self._peers
        own = self._rows[peers.rank][: _HEADER_BYTES + nbytes]
        _HEADER.pack_into(own.data, 0, digest, count, learning_rate)
        peers.wait(peers.start([(rank, own) for rank in peers.others], self._receives))
        return [_HEADER.unpack_from(row.data) for row in self._rows]

    def _explain(self, terms: Sequence[Terms]) -> Disagreement:
        facts = [fact for part in terms for fact in part.facts]
        own = bytearray(json.dumps([*facts, ("the call", "nothing more")]).encode())
        texts = self._peers.gather(np.frombuffer(own, np.uint8))
        first = json.loads(texts[0].tobytes())
        for rank, text in enumerate(texts):
            for ours, theirs in zip(first, json.loads(text.tobytes()), strict=False):
                if ours != theirs:
                    return Disagreement(
                        f"workers disagree on {ours[0]}: rank 0 has {ours[1]}, and rank {rank} "
                        f"has {theirs[1]}. All must make the same calls in the same order"
                    )
        return Disagreement("workers disagree on how a call is grouped")
