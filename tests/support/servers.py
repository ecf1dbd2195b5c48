"""Servers that a test may harm, and a client that speaks the wire contract frame by frame."""

import os
import signal
import socket
import struct
import uuid

from benchmarks.proxy import free_port
from kvstore.cluster.process import ServerProcess
from kvstore.stores.remote.lifeline import Endpoint
from kvstore.wire import kvstore_pb2 as pb
from kvstore.wire.lanes import ATTACH
from kvstore.wire.messages import SERVICE

TOKEN = "the token of a test's own servers"


class OwnServer:
    """A server that can be ended and started again on the same port. `log` has all its lines."""

    token = TOKEN

    def __init__(self, *options):
        self.log = []
        self._options, self._port = options, free_port()
        self.start()

    @property
    def address(self):
        return self.process.address

    def start(self):
        self.process = ServerProcess(
            *self._options, port=self._port, token=TOKEN, log=self._keep_line
        )

    def end(self, number=signal.SIGKILL):
        os.kill(self.process.pid, number)
        return self.process.wait(60)

    def restart(self, number):
        self.end(number)
        self.start()
        return self.address

    def close(self):
        if self.process._process.poll() is None:
            self.end()
        self.process.stop()

    def _keep_line(self, line):
        self.log.append(line.decode())


def job_on(servers, num_workers, /, **settings):
    """The settings, all but the rank, of a new job."""
    place = {"servers": [str(server.address) for server in servers], "token": servers[0].token}
    return {**place, "job": uuid.uuid4().hex, "num_workers": num_workers, "timeout": 50, **settings}


def status(server, job=None):
    """The server's status, or that of the latest run of one job (None if there is none)."""
    endpoint = Endpoint(server.address, server.token, None)
    with endpoint.channel() as channel:
        reply = channel.unary_unary(f"/{SERVICE}/Status")(b"", 30, endpoint.metadata())
    whole = pb.ServerStatus.FromString(reply)
    return whole if job is None else {each.name: each for each in whole.jobs}.get(job)


class RawWorker:
    """A worker on the TCP lane that sends whatever it is told to."""

    def __init__(self, server, **settings):
        self.job = settings.setdefault("job", uuid.uuid4().hex)
        endpoint = Endpoint(server.address, server.token, None)
        self._channel = endpoint.channel()
        request = pb.JoinRequest(**{"num_workers": 1, "worker": 1, **settings})
        self._call = self._channel.unary_stream(f"/{SERVICE}/Join")(
            request.SerializeToString(), metadata=endpoint.metadata()
        )
        self.welcome = pb.Welcome.FromString(next(self._call))
        self.socket = socket.create_connection(("127.0.0.1", self.welcome.lane_port), 30)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket.sendall(ATTACH.pack(self.welcome.session, 0))
        self._stream = self.socket.makefile("rb")
        self._sent = 0
        assert self.receive().attached

    def send(self, kind, data=b"", **fields):
        self._sent += 1
        header = pb.Request(**{"id": self._sent, "kind": kind, "payload_size": len(data), **fields})
        self.socket.sendall(frame(header, data))
        return self._sent

    def receive(self):
        """The next reply, with its payload filled in."""
        if len(length := self._stream.read(4)) < 4:
            raise ConnectionResetError("the server has closed the lane")
        reply = pb.Reply.FromString(self._stream.read(*struct.unpack("<I", length)))
        reply.payload = self._stream.read(reply.payload_size)
        return reply

    def ask(self, kind, data=b"", **fields):
        self.send(kind, data, **fields)
        return self.receive()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stream.close()
        self.socket.close()
        self._channel.close()


def frame(header, payload=b""):
    serialised = header.SerializeToString()
    return struct.pack("<I", len(serialised)) + serialised + payload


def parts(*numbers):
    return struct.pack(f"<{len(numbers)}I", *numbers)
