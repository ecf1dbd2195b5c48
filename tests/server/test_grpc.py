"""The server as any gRPC client sees it."""

import os
import queue
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from kvstore.stores.remote.lifeline import Endpoint, grpc

ROOT = Path(__file__).parents[2]
SERVICE = "kvstore.v1.KVStore"


@pytest.fixture
def channel(small_server):
    with Endpoint(small_server.address, None, None).channel() as channel:
        yield channel


def test_generated_stubs_are_enough_to_init_push_and_pull(small_server, tmp_path):
    generator = ROOT / ".venv-proto" / "bin" / "python"
    if not generator.exists():
        pytest.skip("`make test` installs the generator")
    outputs = f"--python_out={tmp_path}", f"--grpc_python_out={tmp_path}"
    protoc = [generator, "-m", "grpc_tools.protoc", "-I.", *outputs, "kvstore.proto"]
    subprocess.run(protoc, cwd=ROOT / "proto", check=True)
    client = Path(__file__).with_name("stub_client.py")
    output = subprocess.check_output(
        [sys.executable, client, str(small_server.address), small_server.token],
        env={**os.environ, "PYTHONPATH": str(tmp_path)},
        timeout=60,
    )
    assert output == b"done\n"


@pytest.mark.parametrize("service", ["", SERVICE])
def test_health_needs_no_token(channel, service):
    reply = health_pb2_grpc.HealthStub(channel).Check(
        health_pb2.HealthCheckRequest(service=service)
    )
    assert reply.status == health_pb2.HealthCheckResponse.SERVING


def test_reflection_describes_the_service(channel):
    request = reflection_pb2.ServerReflectionRequest
    stub = reflection_pb2_grpc.ServerReflectionStub(channel)
    listing, found = stub.ServerReflectionInfo(
        iter([request(list_services=""), request(file_containing_symbol=SERVICE)])
    )
    assert SERVICE in [service.name for service in listing.list_services_response.service]
    file = FileDescriptorProto.FromString(found.file_descriptor_response.file_descriptor_proto[0])
    assert [method.name for method in file.service[0].method] == ["Join", "Exchange", "Status"]


def test_idle_streams_without_a_token_do_not_each_take_a_thread(small_server, channel):
    server, silence = psutil.Process(small_server.pid), queue.SimpleQueue()
    before, health = server.num_threads(), health_pb2_grpc.HealthStub(channel)
    reflect = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo
    calls = [reflect(iter(silence.get, None)) for _ in range(60)]
    for _ in range(60):
        calls.append(health.Watch(health_pb2.HealthCheckRequest()))
        next(calls[-1])
    after = server.num_threads()
    for call in calls:
        call.cancel()
        silence.put(None)
    assert after - before < 30


@pytest.mark.parametrize("method", ["Join", "Exchange", "Status"])
@pytest.mark.parametrize("metadata", [[], [("authorization", "Bearer wrong")]])
def test_a_call_without_the_token_is_refused_before_its_first_message(channel, method, metadata):
    silence = queue.SimpleQueue()
    call = channel.stream_stream(f"/{SERVICE}/{method}")(iter(silence.get, None), 30, metadata)
    assert call.code() == grpc.StatusCode.UNAUTHENTICATED
    silence.put(None)
