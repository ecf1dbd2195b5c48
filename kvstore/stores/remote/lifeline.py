"""The open Join call by which a worker and a server each know that the other is alive.

gRPC's own threads answer its pings, so a worker that holds the GIL for a minute is not mistaken
for one that is frozen or cut off.
"""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from kvstore.errors import AuthenticationError, KVStoreError, ServerError, UnsupportedError
from kvstore.settings import Address
from kvstore.wire import kvstore_pb2 as pb
from kvstore.wire import limits, messages, tls
from kvstore.wire.lanes import import_grpc
from kvstore.wire.tokens import find_token

grpc = import_grpc()
log = logging.getLogger("kvstore")

_START_SECONDS = 5  # a server that is started beside its workers gets this long to listen
_CONNECT_SECONDS = 10
_RETRY_SECONDS = 0.05

_first_grpc_user = cache(os.getpid)


class Endpoint:
    """A server's address, with what it takes to be let in. It reads `tls_folder` only once."""

    def __init__(self, address: Address, token: str | None, tls_folder: Path | None) -> None:
        self.address = address
        self.tls_folder = tls_folder
        self.tls_context = tls.client_context(tls_folder) if tls_folder else None
        self._token = token
        self._found_token: str | None = None
        self._credentials = tls.grpc_client_credentials(tls_folder) if tls_folder else None

    def channel(self, connect_seconds: float = _CONNECT_SECONDS) -> Any:
        if _first_grpc_user() != os.getpid():  # it would wait for threads that were not forked
            raise UnsupportedError(
                "this process was forked after its parent had used gRPC, so it cannot reach a "
                'server; fork earlier, or use multiprocessing.get_context("spawn")'
            )
        options = [
            *limits.GRPC_OPTIONS,
            ("grpc.enable_http_proxy", 0),  # a cluster's proxy variables are for the internet
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.min_reconnect_backoff_ms", int(1000 * connect_seconds)),  # the connect timeout
        ]
        if self._credentials is None:
            return grpc.insecure_channel(f"dns:///{self.address}", options)
        return grpc.secure_channel(f"dns:///{self.address}", self._credentials, options)

    def metadata(self) -> list[tuple[str, Any]]:
        if not self._token:  # its file is gone while the server restarts
            self._found_token = find_token(self.address) or self._found_token
        token = self._token or self._found_token or ""
        if not token.isascii() or not token.isprintable():
            raise AuthenticationError("a token must be printable ASCII")
        return [("authorization", f"Bearer {token}")]

    def explain(self, error: Any) -> KVStoreError:
        """The library's error for a failed RPC."""
        if detail := dict(error.trailing_metadata() or ()).get(messages.ERROR_METADATA):
            return messages.read_error(pb.Error.FromString(detail))
        if error.code() == grpc.StatusCode.UNAUTHENTICATED:
            problem = "refused the token" if self._token else "needs a token"
            return AuthenticationError(
                f"the server at {self.address} {problem}; give its own in token= or KVSTORE_TOKEN"
            )
        with_tls = "with" if self.tls_context else "without"
        return ServerError(
            f"cannot reach a kvstore server at {self.address}, {with_tls} TLS: {error.details()}"
        )


class Lifeline:
    """Joins a job, and rejoins in the background whenever the call is cut.

    `on_change` is called, from another thread, after `welcome` or `error` has changed.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        request: pb.JoinRequest,
        timeout: float,
        on_change: Callable[[], None],
        is_returning: bool,
    ) -> None:
        self.endpoint = endpoint
        self.error: KVStoreError | None = None
        self.is_up = True
        self.channel: Any = None
        # For a server that is there, but busy.
        self.answer_seconds = min(max(timeout, _CONNECT_SECONDS), threading.TIMEOUT_MAX)
        self._request = request
        self._timeout = timeout
        self._on_change = on_change
        self._closing = threading.Event()
        self._lock = threading.Lock()
        patience = timeout if is_returning else min(timeout, _START_SECONDS)
        self.welcome, call = self._join(patience, _CONNECT_SECONDS)
        name = f"kvstore-lifeline-{endpoint.address}"
        threading.Thread(target=self._watch, args=(call,), name=name, daemon=True).start()

    def close(self) -> None:
        with self._lock:
            self._closing.set()
            self.channel.close()

    def _join(self, patience: float, connect_seconds: float) -> tuple[pb.Welcome, Any]:
        deadline = time.monotonic() + patience
        while True:
            with self._lock:
                if self._closing.is_set():
                    raise ServerError("the store was closed")
                if self.channel is not None:
                    self.channel.close()
                self.channel = self.endpoint.channel(connect_seconds)
                join = self.channel.unary_stream(
                    f"/{messages.SERVICE}/Join",
                    pb.JoinRequest.SerializeToString,
                    pb.Welcome.FromString,
                )
                call = join(self._request, metadata=self.endpoint.metadata())
            try:
                return self._first_message(call), call
            except grpc.RpcError as error:
                is_unreachable = error.code() in (
                    grpc.StatusCode.UNAVAILABLE,
                    grpc.StatusCode.CANCELLED,
                )
                if not is_unreachable or time.monotonic() >= deadline:
                    self.channel.close()
                    raise self.endpoint.explain(error) from None
            except BaseException:
                self.channel.close()
                raise
            self._closing.wait(_RETRY_SECONDS)

    def _first_message(self, call: Any) -> Any:
        limit = threading.Timer(self.answer_seconds, call.cancel)  # gRPC's would end the whole call
        limit.daemon = True
        limit.start()
        try:
            return next(call)
        finally:
            limit.cancel()

    def _watch(self, call: Any) -> None:
        address = self.endpoint.address
        while self.error is None:
            with contextlib.suppress(grpc.RpcError):
                for _ in call:
                    pass
            if self._closing.is_set():
                return
            self.is_up, patience = False, float(limits.RESUME_SECONDS)
            if self.welcome.recoverable:
                patience = self._timeout
                log.warning("lost the server at %s; waiting for it to come back", address)
            self._request.session = self.welcome.session
            self._request.server_instance = self.welcome.server_instance
            try:
                self.welcome, call = self._join(patience, limits.RESUME_SECONDS)
                self.is_up = True
            except ServerError as error:
                self.error = ServerError(f"lost the server at {address} ({error})")
            except KVStoreError as error:
                self.error = type(error)(f"at {address}: {error}")
            self._on_change()
