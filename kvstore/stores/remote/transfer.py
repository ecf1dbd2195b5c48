"""One call on its way through the servers: its frames, and when it is finished."""

from collections.abc import Callable, Sequence
from typing import Any

from kvstore.stores.calls import Call
from kvstore.stores.remote.connection import Connection
from kvstore.stores.remote.link import Link, Request
from kvstore.wire import kvstore_pb2 as pb


class Transfer:
    """Finished when its pulls are answered, and its pushes no longer need the caller's arrays.

    As a transaction, it is also committed, once every server but the first holds its share.
    """

    def __init__(
        self, connection: Connection, call: Call, on_finish: Callable[["Transfer"], None]
    ) -> None:
        self.call = call
        self.fields: dict[str, Any] = {}  # for the header of each push
        self.transaction = 0
        self.version = 0
        self.afterwards: list[Callable[[], None]] = []
        self.requests: list[list[Request]] = [[] for _ in connection.links]
        self.open = 1  # things that it waits for; the first is `start`
        self._connection = connection
        self._on_finish = on_finish
        self._commit: Request | None = None
        self._unconfirmed = 0

    def start(self, urgency: tuple[float, ...], commit: dict[str, Any] | None = None) -> None:
        links = self._connection.links
        if commit is not None:
            header = pb.Request(kind=pb.COMMIT, transaction=self.transaction, **commit)
            header.relayed = self._connection.log_position
            self._commit = _Step(self, header, self._committed)
            self._unconfirmed = len(links)
            # Server 0 gets the commit behind its share, so there it is enough that that was sent.
            self.requests[0].append(_Step(self, pb.Request(), self._confirmed, when_sent=True))
            for requests in self.requests[1:]:
                requests.append(_Step(self, pb.Request(), self._confirmed))
        for link, requests in zip(links, self.requests, strict=True):
            if requests:
                link.enqueue(urgency, requests)
        self.requests = []
        self.close_one()

    def await_receipt(self, link: Link) -> None:
        """Finish no sooner than the server has everything that is listed for it so far."""
        self.requests[link.index].append(_Step(self, pb.Request(), None))

    def close_one(self) -> None:
        self.open -= 1
        if not self.open:
            for step in self.afterwards:
                step()
            self._on_finish(self)

    def _confirmed(self, reply: Any) -> None:
        self._unconfirmed -= 1
        if not self._unconfirmed and self._commit is not None:
            self._connection.links[0].send(self._commit)
            self._commit = None

    def _committed(self, reply: Any) -> None:
        self.version = reply.version
        self._connection.relay(reply.log)
        for link in self._connection.links[1:]:  # so that the log has left before the call returns
            link.send(_Step(self, pb.Request(), None, when_sent=True))


class _Step(Request):
    """A request without a payload that a transfer waits for."""

    def __init__(
        self,
        transfer: Transfer,
        header: Any,
        then: Callable[[Any], None] | None,
        when_sent: bool = False,
    ) -> None:
        super().__init__(header)
        self._transfer = transfer
        self._then = then
        self._when_sent = when_sent
        self._is_open = True
        transfer.open += 1

    def on_sent(self) -> None:
        if self._when_sent:
            self._close(None)

    def on_reply(self, reply: Any) -> None:
        super().on_reply(reply)
        self._close(reply)

    def _close(self, reply: Any) -> None:
        if self._is_open:
            self._is_open = False
            if self._then is not None:
                self._then(reply)
            self._transfer.close_one()


class DataRequest(Request):
    """A frame of a transfer. A push on its own is done with once sent; the rest await a reply."""

    _reply_views: Sequence[memoryview] = ()

    def __init__(self, transfer: Transfer, kind: int) -> None:
        self.kind = kind
        self.transfer: Transfer | None = transfer
        self.is_awaited = kind not in (pb.PUSH, pb.PUSH_ROWS)
        self.awaits_others = self.is_awaited and not transfer.transaction
        transfer.open += 1

    def place(self, reply: Any) -> Sequence[memoryview]:
        return self._reply_views

    def on_sent(self) -> None:
        if not self.is_awaited:
            self._release()

    def on_reply(self, reply: Any) -> None:
        super().on_reply(reply)
        self.unpack()
        self._release()

    def unpack(self) -> None:
        """Move the reply's payload to the caller's arrays, if it is not there yet."""

    def _release(self) -> None:
        transfer, self.transfer = self.transfer, None
        if transfer is not None:
            transfer.close_one()
