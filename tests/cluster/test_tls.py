import socket
import ssl
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from kvstore.errors import InvalidArgumentError
from kvstore.wire import tls
from kvstore_server.cli import main


@pytest.fixture
def folder(tmp_path):
    tls.make_certificates(tmp_path / "tls", [" Node-1.Example ", "127.0.0.1", "[::1]"])
    return tmp_path / "tls"


def handshake(client, server, name):
    """Send a byte from server to client; raise the client's error, or else the server's."""
    client.verify_flags |= ssl.VERIFY_X509_STRICT
    near, far = socket.socketpair()

    def serve():
        with server.wrap_socket(far, server_side=True) as peer:
            peer.sendall(b"x")

    with ThreadPoolExecutor() as pool:
        served = pool.submit(serve)
        with client.wrap_socket(near, server_hostname=name) as peer:
            served.result()
            return peer.recv(1)


def grpc_echo(client_folder, server_folder, require_client_certificate):
    with ThreadPoolExecutor() as pool:
        echo = {"Echo": grpc.unary_unary_rpc_method_handler(lambda request, _: request)}
        server = grpc.server(pool, [grpc.method_handlers_generic_handler("test", echo)])
        credentials = tls.grpc_server_credentials(server_folder, require_client_certificate)
        target = f"127.0.0.1:{server.add_secure_port('127.0.0.1:0', credentials)}"
        server.start()
        credentials = tls.grpc_client_credentials(client_folder)
        try:
            with grpc.secure_channel(target, credentials, [("grpc.enable_http_proxy", 0)]) as line:
                return line.unary_unary("/test/Echo")(b"x", timeout=20)
        finally:
            server.stop(None).wait()


@pytest.mark.parametrize("name", ["node-1.example", "127.0.0.1", "::1"])
def test_each_listed_host_is_accepted(folder, name):
    assert handshake(tls.client_context(folder), tls.server_context(folder, True), name) == b"x"


def test_a_host_that_is_not_listed_is_refused(folder):
    with pytest.raises(ssl.SSLCertVerificationError, match="mismatch"):
        handshake(tls.client_context(folder), tls.server_context(folder, False), "node-2.example")


def test_another_folders_server_is_refused(folder, tmp_path):
    other = tmp_path / "other"
    tls.make_certificates(other, ["127.0.0.1"])
    with pytest.raises(ssl.SSLCertVerificationError):
        handshake(tls.client_context(folder), tls.server_context(other, False), "127.0.0.1")
    with pytest.raises(grpc.RpcError):
        grpc_echo(folder, other, False)


def test_a_client_needs_a_certificate_only_where_one_is_required(folder):
    assert grpc_echo(folder, folder, True) == b"x"
    (folder / "client.pem").unlink()
    (folder / "client.key").unlink()
    client = tls.client_context(folder)
    assert handshake(client, tls.server_context(folder, False), "::1") == b"x"
    assert grpc_echo(folder, folder, False) == b"x"
    with pytest.raises(ssl.SSLError, match="PEER_DID_NOT_RETURN_A_CERTIFICATE"):
        handshake(client, tls.server_context(folder, True), "::1")
    with pytest.raises(grpc.RpcError):
        grpc_echo(folder, folder, True)


def test_keys_are_private(folder):
    modes = {path.name: path.stat().st_mode & 0o777 for path in folder.glob("*.key")}
    assert modes == {"server.key": 0o600, "client.key": 0o600}


def test_a_folder_with_any_of_the_files_is_left_as_it_is(tmp_path):
    (tmp_path / "client.key").write_text("precious")
    with pytest.raises(InvalidArgumentError, match=r"already holds client\.key"):
        tls.make_certificates(tmp_path, ["a"])
    assert [path.read_text() for path in tmp_path.iterdir()] == ["precious"]


@pytest.mark.parametrize("hosts", [[], [""], ["node:5000"], ["a b"]])
def test_bad_hosts_make_nothing(tmp_path, hosts):
    with pytest.raises(InvalidArgumentError, match="host"):
        tls.make_certificates(tmp_path / "tls", hosts)
    assert not (tmp_path / "tls").exists()


@pytest.mark.parametrize(
    ("name", "load"),
    [
        ("ca.pem", tls.grpc_client_credentials),
        ("client.key", tls.grpc_client_credentials),
        ("server.pem", tls.grpc_server_credentials),
        ("server.key", tls.server_context),
    ],
)
def test_a_damaged_or_missing_file_is_named(folder, name, load):
    (folder / name).write_text("damaged")
    with pytest.raises(InvalidArgumentError, match=f"cannot load .*{name}"):
        load(folder)
    (folder / name).unlink()
    with pytest.raises(InvalidArgumentError, match=f"{name}, which is missing"):
        load(folder)


def test_the_certs_command_makes_a_folder_once(tmp_path, capsys):
    command = ["certs", str(tmp_path), "--hosts", "a,b", "fd00::1"]
    assert main(command) == 0
    for name in ("a", "b", "fd00::1"):
        assert handshake(tls.client_context(tmp_path), tls.server_context(tmp_path), name) == b"x"
    assert main(command) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith(f"kvstore certs: {tmp_path} already holds ca.pem")
