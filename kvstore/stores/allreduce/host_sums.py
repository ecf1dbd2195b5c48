"""Sums host arrays over the workers, a bucket at a time, so that each is used while in cache.

Where it costs no more bytes than an all-reduce, each worker sends its bucket to all the others.
The update then adds them up itself, in rank order, and no sum is ever stored.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from kvstore.arrays.dtypes import FLOAT32, DType, Indices
from kvstore.arrays.intake import memory_at
from kvstore.arrays.keys import KeySet
from kvstore.comm.across import piece_bytes, run_schedule
from kvstore.comm.peers import Peers
from kvstore.compression import Compression
from kvstore.kernels import cpu
from kvstore.kernels.sweep import Operands, Segments, Sweep
from kvstore.stores.allreduce.buckets import Bucket, Plan
from kvstore.stores.allreduce.roll_call import RollCall
from kvstore.table import Table
from kvstore.wire import encodings
from kvstore.wire.buffers import Pool


class Arrival(NamedTuple):
    """Buffers of `dtype` that add up to a bucket's sum. They hold until the next arrival."""

    bucket: Bucket
    buffers: list[int]
    dtype: DType
    owners: Any = None


class HostSums:
    def __init__(self, peers: Peers, roll_call: RollCall, strategy: str | None) -> None:
        self._peers = peers
        self._roll_call = roll_call
        self._strategy = strategy
        self._pool = Pool()

    def plan(self, table: Table, keys: KeySet) -> Plan:
        plan: Plan | None = keys.plans.get(self)
        if plan is None:
            limit = piece_bytes(self._peers.size, self._strategy)
            plan = keys.plans[self] = Plan(table, keys, limit, self._swaps(1))
        return plan

    def ride_along(self, plan: Plan, addresses: Indices) -> list[Arrival] | None:
        """Pack a small group into the next roll call. It will have arrived when that is over."""
        if self._strategy is not None or plan.nbytes > self._roll_call.room:
            return None
        arrivals = []
        for bucket in plan.buckets:
            buffers = [place + bucket.offset for place in self._roll_call.places]
            bucket.pack(addresses, buffers[self._peers.rank], bucket.wide)
            arrivals.append(Arrival(bucket, buffers, bucket.wide))
        return arrivals

    def stream(
        self, plan: Plan, addresses: Indices, is_single: bool, compression: Compression | None
    ) -> Iterator[Arrival]:
        """Each bucket arrives while the next travels. `is_single`: every worker has one column."""
        previous = None
        for number, bucket in enumerate(plan.buckets):
            used = compression if bucket.is_compressible else None
            current = self._start(bucket, addresses, number % 2, is_single, used)
            if previous is not None:
                yield self._finish(*previous)
            previous = current
        if previous is not None:
            yield self._finish(*previous)

    def collect(self, plan: Plan, arrivals: Iterable[Arrival]) -> Indices:
        """A column of where each whole key's sum is, widened, until the next call."""
        _, base = self._peers.scratch("sums", plan.nbytes)
        for arrival in arrivals:
            bucket = arrival.bucket
            segments = Segments.build(bucket.wide, [bucket.size], value=base + bucket.offset)
            cpu.run(Sweep(segments, Operands.row(arrival.buffers), source_dtype=arrival.dtype))
        return base + plan.offsets

    def _swaps(self, shrinkage: float) -> bool:
        """An all-reduce sends each rank's share of the widened bucket to the others, twice."""
        return self._strategy is None and self._peers.size <= 2 * shrinkage

    def _start(
        self,
        bucket: Bucket,
        addresses: Indices,
        slot: int,
        is_single: bool,
        compression: Compression | None,
    ) -> tuple[Arrival, Any]:
        if compression is None:
            dtype = bucket.dtype if is_single else bucket.wide
        elif compression.half is not None:
            dtype = compression.half
        elif self._swaps({"2bit": 16, "1bit": 32}.get(compression.type, 0.5 / compression.ratio)):
            return self._swap_codes(bucket, addresses, compression), None
        else:
            dtype = bucket.wide
        if self._swaps(bucket.wide.itemsize / dtype.itemsize):
            return self._start_swap(bucket, addresses, slot, dtype)
        buffer, address = self._peers.scratch(("own", slot), bucket.size * bucket.wide.itemsize)
        bucket.pack(addresses, address, bucket.wide)
        arrival = Arrival(bucket, [address], bucket.wide)
        if self._strategy is None:
            return arrival, self._peers.start_all_reduce(buffer.view(bucket.wide))
        run_schedule(self._peers, "all_reduce", self._strategy, buffer.view(bucket.wide))
        return arrival, None

    def _start_swap(
        self, bucket: Bucket, addresses: Indices, slot: int, dtype: DType
    ) -> tuple[Arrival, Any]:
        peers, nbytes = self._peers, bucket.size * dtype.itemsize
        if bucket.is_one_part and addresses.shape[1] == 1 and dtype == bucket.dtype:
            address = bucket.within(addresses).item()
            own = np.frombuffer(memory_at(address, nbytes), np.uint8)
        else:
            own, address = peers.scratch(("own", slot), nbytes)
            bucket.pack(addresses, address, dtype)
        buffers, receives = [address] * peers.size, []
        for rank in peers.others:
            buffer, buffers[rank] = peers.scratch((rank, slot), nbytes)
            receives.append((rank, buffer))
        started = peers.start([(rank, own) for rank in peers.others], receives)
        return Arrival(bucket, buffers, dtype), started

    def _swap_codes(self, bucket: Bucket, addresses: Indices, compression: Compression) -> Arrival:
        own = self._pool.take(bucket.size * FLOAT32.itemsize)
        bucket.pack(addresses, own.address, FLOAT32)
        values = np.frombuffer(own.memory, FLOAT32)
        encoding = encodings.BY_COMPRESSION[compression.type]
        sent = encodings.encode(encoding, values)
        messages = self._peers.gather(values.view(np.uint8) if sent is None else sent)
        buffers = [own] * self._peers.size
        for rank in self._peers.others:
            message = messages[rank].data
            if len(message) == values.nbytes:  # raw, since codes are always shorter
                buffers[rank] = self._pool.take(values.nbytes)
                buffers[rank].memory[:] = message
            else:
                arguments = message, bucket.size, compression.threshold, self._pool
                buffers[rank] = encodings.decode(encoding, *arguments)
        return Arrival(bucket, [buffer.address for buffer in buffers], FLOAT32, buffers)

    def _finish(self, arrival: Arrival, started: Any) -> Arrival:
        if started is not None:
            self._peers.wait(started)
        return arrival
