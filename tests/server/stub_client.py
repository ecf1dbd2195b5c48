"""`stub_client.py ADDRESS TOKEN`: two workers written from `proto/kvstore.proto` alone."""

import queue
import struct
import sys

import grpc
import kvstore_pb2 as pb
import kvstore_pb2_grpc


class Worker:
    def __init__(self, address, token, rank):
        self.channel = grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
        stub = kvstore_pb2_grpc.KVStoreStub(self.channel)
        metadata = [("authorization", f"Bearer {token}")]
        request = pb.JoinRequest(job="stubs", rank=rank, num_workers=2, worker=rank + 1)
        self.lifeline = stub.Join(request, metadata=metadata)
        attach = "kvstore-attach-bin", next(self.lifeline).session + bytes(8)
        self.requests, self.count = queue.SimpleQueue(), 0
        self.replies = stub.Exchange(iter(self.requests.get, None), metadata=[*metadata, attach])
        assert next(self.replies).attached

    def send(self, kind, **fields):
        self.requests.put(
            pb.Request(id=self.count + 1, acknowledged=self.count, kind=kind, **fields)
        )

    def receive(self):
        reply = next(self.replies)
        self.count += 1
        assert reply.id == self.count and not reply.HasField("error"), reply
        while len(reply.payload) < reply.payload_size:
            reply.payload += next(self.replies).payload
        return reply

    def ask(self, kind, **fields):
        self.send(kind, **fields)
        return self.receive()


def floats(values):
    return struct.pack(f"<{len(values)}f", *values)


SIZE = 300_000  # two parts
first, second = (Worker(*sys.argv[1:], rank) for rank in range(2))
key = pb.Key(text="w", shape=[SIZE], dtype=pb.FLOAT32)
start = first.ask(pb.CREATE, keys=[key]).keys[0].first_part
parts = struct.pack("<2I", start, start + 1)
first.ask(pb.WRITE, parts=parts, payload=floats(range(SIZE)))
first.ask(pb.OPEN)
sgd = pb.Optimizer(name="sgd", hyperparameters={"learning_rate": pb.Hyperparameter(number=0.5)})
first.ask(pb.CONFIGURE, optimizer=sgd, generation=1)

assert second.ask(pb.LOOKUP, keys=[pb.Key(text="w")], wait=True).keys[0].shape == [SIZE]
assert second.ask(pb.PULL, parts=parts).payload == floats(range(SIZE))
first.send(pb.PUSH, parts=parts, payload=floats([n % 7 for n in range(SIZE)]))
second.send(pb.PUSH, parts=parts, payload=floats([n % 5 for n in range(SIZE)]))
expected = floats([n - (n % 7 + n % 5) / 2 for n in range(SIZE)])
for worker in (first, second):
    worker.receive()
    assert worker.ask(pb.PULL, parts=parts).payload == expected
    worker.ask(pb.GOODBYE)
    worker.channel.close()

assert "kvstore" not in sys.modules
print("done")
