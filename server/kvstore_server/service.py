"""The gRPC service, with health and reflection. Its threads hand all work to the loop."""

import hmac
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import partial
from typing import Any

from kvstore.errors import InvalidArgumentError, KVStoreError, LimitError
from kvstore.wire import kvstore_pb2 as pb
from kvstore.wire import limits, messages
from kvstore.wire.lanes import ATTACH, GrpcLane, import_grpc
from kvstore_server.jobs import Jobs
from kvstore_server.loop import Loop

grpc = import_grpc()

_OPTIONS = (
    *limits.GRPC_OPTIONS,
    ("grpc.so_reuseport", 0),  # or a second server would share the port, and half the workers
    ("grpc.http2.min_ping_interval_without_data_ms", 100),
    ("grpc.http2.max_ping_strikes", 0),
)
_REFLECTION_THREADS = 4


class Service:
    """`welcome` holds the fields of a Welcome that are the same for every worker."""

    def __init__(self, loop: Loop, jobs: Jobs, token: str, welcome: pb.Welcome) -> None:
        from grpc_health.v1 import health, health_pb2, health_pb2_grpc
        from grpc_reflection.v1alpha import reflection

        self._loop = loop
        self._jobs = jobs
        self._welcome = welcome
        # Each open call holds a thread, and they are only started when needed.
        threads = ThreadPoolExecutor(2 * limits.MAX_WORKERS + 64, "kvstore-grpc")
        self.server = grpc.server(threads, interceptors=[_Guard(token)], options=_OPTIONS)
        handlers = {
            "Join": grpc.unary_stream_rpc_method_handler(
                self._join, pb.JoinRequest.FromString, pb.Welcome.SerializeToString
            ),
            "Exchange": grpc.stream_stream_rpc_method_handler(self._exchange),
            "Status": grpc.unary_unary_rpc_method_handler(
                self._status, pb.StatusRequest.FromString, pb.ServerStatus.SerializeToString
            ),
        }
        self.server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(messages.SERVICE, handlers)]
        )
        self.health = health.HealthServicer()
        self.health.set(messages.SERVICE, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(self.health, self.server)
        names = [messages.SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self.server)

    def _join(self, request: pb.JoinRequest, context: Any) -> Iterator[pb.Welcome]:
        ended, peer = threading.Event(), context.peer()
        try:
            welcome = self._loop.call(lambda: self._jobs.join(request, peer, ended)).result()
        except CancelledError:
            context.abort(grpc.StatusCode.UNAVAILABLE, "the server is stopping")
        except KVStoreError as error:
            detail = messages.error_message(error).SerializeToString()
            context.set_trailing_metadata([(messages.ERROR_METADATA, detail)])
            context.abort(_status_for(error), str(error)[:1000])

        def end() -> None:
            ended.set()
            self._loop.call(lambda: self._jobs.lose_lifeline(welcome.session, ended))

        if not context.add_callback(end):
            end()
        welcome.MergeFrom(self._welcome)
        yield welcome
        ended.wait()

    def _exchange(self, requests: Iterator[bytes], context: Any) -> Iterator[bytes]:
        attach = dict(context.invocation_metadata()).get(messages.ATTACH_METADATA, b"")
        if len(attach) != ATTACH.size:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"no {messages.ATTACH_METADATA}")
        lane = GrpcLane(pb.Request)
        lane.listen(requests, lambda: None)
        secret, acknowledged = ATTACH.unpack(attach)
        self._loop.call(lambda: self._jobs.attach(secret, acknowledged, lane, None))
        if not context.add_callback(lane.end_outgoing):
            lane.end_outgoing()
        return lane.outgoing()

    def _status(self, request: pb.StatusRequest, context: Any) -> pb.ServerStatus:
        return self._loop.call(self._jobs.status).result()


class _Guard(grpc.ServerInterceptor):  # type: ignore[misc,name-defined]
    """Checks the token before any message is read. Health and reflection reveal no job's data."""

    def __init__(self, token: str) -> None:
        self._expected = f"Bearer {token}".encode()
        self._refusal = grpc.stream_stream_rpc_method_handler(
            lambda _, context: context.abort(grpc.StatusCode.UNAUTHENTICATED, "wrong or no token")
        )
        self._reflection_threads = ThreadPoolExecutor(_REFLECTION_THREADS, "kvstore-reflection")

    def intercept_service(self, continuation: Callable[[Any], Any], details: Any) -> Any:
        given = dict(details.invocation_metadata).get("authorization", "").encode()
        if hmac.compare_digest(given, self._expected) or details.method.startswith("/grpc.health."):
            return continuation(details)
        if details.method.startswith("/grpc.reflection."):
            return (handler := continuation(details)) and self._rationed(handler)
        return self._refusal

    def _rationed(self, handler: Any) -> Any:
        """An open stream holds a thread, and callers with no token may hold only a few."""
        behaviour: Any = partial(handler.stream_stream)
        behaviour.experimental_thread_pool = self._reflection_threads
        return grpc.stream_stream_rpc_method_handler(
            behaviour, handler.request_deserializer, handler.response_serializer
        )


def _status_for(error: KVStoreError) -> Any:
    if isinstance(error, LimitError):
        return grpc.StatusCode.RESOURCE_EXHAUSTED
    if isinstance(error, InvalidArgumentError):
        return grpc.StatusCode.INVALID_ARGUMENT
    return grpc.StatusCode.ABORTED
