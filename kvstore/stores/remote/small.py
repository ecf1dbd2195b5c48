"""The short way for a call that is one small frame. Its cost is all Python, so steps count."""

from typing import Any, NamedTuple

from kvstore.arrays.dtypes import HALVES
from kvstore.kernels import cpu
from kvstore.kernels.sweep import NOTHING, Operands, Segments, Sweep
from kvstore.stores.calls import Call
from kvstore.stores.remote.link import Link, Request
from kvstore.stores.remote.sharding import Layout
from kvstore.wire import kvstore_pb2 as pb
from kvstore.wire.limits import REQUEST_COST

_SMALL_BYTES = 128 << 10  # up to here, a copy costs less than arranging to do without it


class Frame(NamedTuple):
    server: int
    parts: bytes
    segments: Segments


def only_frame(call: Call, layout: Layout) -> Frame | None:
    """The one frame of a small push, pull or round trip of host arrays."""
    groups = [*call.pushes, *call.pulls]
    is_simple = len(groups) == 1 and not (call.row_pushes or call.row_pulls)
    if not (is_simple or call.is_round_trip) or groups[0].streams or groups[-1].streams:
        return None
    keys = groups[0].keys
    if keys.nbytes > _SMALL_BYTES:
        return None
    frames: list[Frame] | None = keys.plans.get(layout)
    if frames is None:
        frames = keys.plans[layout] = [
            Frame(server, bundle.parts, bundle.segments(bundle.dtype))
            for server, bundles in enumerate(layout.bundles(keys))
            for bundle in bundles
        ]
    if len(frames) != 1 or (len(groups[0].devices) > 1 and frames[0].segments.dtype in HALVES):
        return None  # a sum of halves travels widened
    return frames[0]


class SmallRequest(Request):
    """One buffer holds its payload and then its reply. It adds its call to `finished`."""

    def __init__(self, call: Call, frame: Frame, step: int, finished: list[Call]) -> None:
        self.cost = REQUEST_COST + frame.segments.nbytes
        self.is_awaited = self.awaits_others = bool(call.pulls)
        self._call: Call | None = call  # until it is finished
        self._frame, self._step, self._finished = frame, step, finished

    def prepare(self, link: Link) -> None:
        call, (_, parts, segments) = self._call, self._frame
        assert call is not None
        self._buffer, offset = link.take(segments.nbytes)
        header = self.header = pb.Request(kind=pb.PULL, parts=parts)
        if call.pulls and offset:
            header.reply_offsets = offset
        if not call.pushes:
            return
        inputs = call.pushes[0].addresses
        cpu.run(Sweep(segments, Operands.of(inputs), NOTHING, 1, None, self._buffer.address))
        header.kind = pb.PUSH_PULL if call.pulls else pb.PUSH
        header.step, header.payload_size = self._step, segments.nbytes
        if call.learning_rate is not None:
            header.learning_rate = call.learning_rate
        if inputs.shape[1] > 1:
            header.arrays = inputs.shape[1]
        if offset:
            header.payload_offsets = offset
        else:
            self.payload = (self._buffer.memory,)

    def on_sent(self) -> None:
        if self._call is not None and not self.is_awaited:
            self._finished.append(self._call)
            self._call = None

    def place(self, reply: Any) -> tuple[memoryview]:
        return (self._buffer.memory,)

    def on_reply(self, reply: Any) -> None:
        super().on_reply(reply)
        if self._call is not None:
            for group in self._call.pulls:
                outs = Operands.of(group.addresses)
                cpu.run(Sweep(self._frame.segments, NOTHING, outs, 1, None, self._buffer.address))
            self._finished.append(self._call)
            self._call = None
