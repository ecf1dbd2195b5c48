"""TLS for every lane, from one folder.

A TLS folder holds `ca.pem`, `server.pem`, `server.key`, `client.pem` and `client.key`. A server
needs its own pair, and `ca.pem` if it checks clients. A client needs `ca.pem`, and presents its
pair if the folder has one.
"""

import os
import ssl
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kvstore.errors import InvalidArgumentError

Folder = str | os.PathLike[str]


def make_certificates(directory: Folder, hosts: Iterable[str]) -> None:
    """Fill a TLS folder for servers that clients reach by any of `hosts` (names or addresses).

    The authority's key is not kept, so nothing more can be signed with it. If any of the five
    files exists, nothing is written.
    """
    from kvstore.wire.certificates import issue

    folder = Path(directory).expanduser()
    files = issue(hosts.split(",") if isinstance(hosts, str) else hosts)
    if taken := [name for name in files if os.path.lexists(folder / name)]:
        raise InvalidArgumentError(f"{folder} already holds {', '.join(taken)}; use a new folder")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            mode = 0o600 if name.endswith(".key") else 0o644
            descriptor = os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
            with open(descriptor, "wb") as file:
                file.write(content)
    except OSError as error:
        raise InvalidArgumentError(f"cannot write certificates to {folder}: {error}") from None


def client_context(directory: Folder) -> ssl.SSLContext:
    """A context that trusts the folder's authority alone, and checks the server's name."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    _trust_authority(context, directory)
    if _has_client_pair(directory):
        _present(context, directory, "client")
    return context


def server_context(directory: Folder, require_client_certificate: bool = False) -> ssl.SSLContext:
    """A context that presents the folder's server certificate."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    _present(context, directory, "server")
    if require_client_certificate:
        _trust_authority(context, directory)
        context.verify_mode = ssl.CERT_REQUIRED
    return context


def grpc_client_credentials(directory: Folder) -> Any:
    """The `grpc.ChannelCredentials` that match `client_context`."""
    import grpc

    client_context(directory)  # gRPC would report a damaged file only as a failed connection.
    pair = _read_pair(directory, "client") if _has_client_pair(directory) else (None, None)
    return grpc.ssl_channel_credentials(_find(directory, "ca.pem").read_bytes(), *pair)


def grpc_server_credentials(directory: Folder, require_client_certificate: bool = False) -> Any:
    """The `grpc.ServerCredentials` that match `server_context`."""
    import grpc

    # gRPC would report a damaged file only as a port that it cannot bind.
    server_context(directory, require_client_certificate)
    authority = _find(directory, "ca.pem").read_bytes() if require_client_certificate else None
    return grpc.ssl_server_credentials(
        [_read_pair(directory, "server")], authority, require_client_certificate
    )


def _find(directory: Folder, name: str) -> Path:
    path = Path(directory).expanduser() / name
    if not os.path.isfile(path):
        raise InvalidArgumentError(f"TLS needs {path}, which is missing; `kvstore certs` makes it")
    return path


def _has_client_pair(directory: Folder) -> bool:
    """Half a pair counts, so that the missing half is reported."""
    folder = Path(directory).expanduser()
    return os.path.lexists(folder / "client.pem") or os.path.lexists(folder / "client.key")


def _read_pair(directory: Folder, role: str) -> tuple[bytes, bytes]:
    key, certificate = _find(directory, f"{role}.key"), _find(directory, f"{role}.pem")
    return key.read_bytes(), certificate.read_bytes()


def _trust_authority(context: ssl.SSLContext, directory: Folder) -> None:
    authority = _find(directory, "ca.pem")
    with _loading(str(authority)):
        context.load_verify_locations(authority)


def _present(context: ssl.SSLContext, directory: Folder, role: str) -> None:
    certificate, key = _find(directory, f"{role}.pem"), _find(directory, f"{role}.key")
    with _loading(f"{certificate} with the unencrypted key {key}"):
        # Without a password, OpenSSL would stop to ask for one on the terminal.
        context.load_cert_chain(certificate, key, password="")


@contextmanager
def _loading(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidArgumentError(f"cannot load {what}: {error}") from None
