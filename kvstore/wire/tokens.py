"""Tokens, and the private files through which a server hands its own to its user's clients."""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from kvstore.errors import ServerError
from kvstore.settings import Address
from kvstore.wire.hosts import host_id, is_this_host


def new_token() -> str:
    """256 random bits, as text that is safe in a header, a file or a shell."""
    return secrets.token_hex(32)


def publish_token(port: int, token: str) -> Path:
    """Leave `token` where only this user finds it, for this host's server on `port`."""
    path = _token_path(port)
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if path.parent.stat().st_uid != os.geteuid():
            raise PermissionError("it belongs to another user")
        path.parent.chmod(0o700)
        descriptor, draft = tempfile.mkstemp(dir=path.parent)
        with open(descriptor, "w", encoding="utf-8") as file:
            file.write(token)
        os.replace(draft, path)
    except OSError as error:
        raise ServerError(
            f"cannot write the token to {path.parent}: {error}; "
            "set KVSTORE_TOKEN, or XDG_STATE_HOME to a folder of your own"
        ) from None
    return path


def withdraw_token(port: int) -> None:
    """Remove what `publish_token` left, if it is still there."""
    _token_path(port).unlink(missing_ok=True)


def find_token(address: Address) -> str | None:
    """The token that this user's server at `address` published. Always None for another host."""
    with suppress(OSError):
        token = _token_path(address.port).read_text(encoding="utf-8").strip()
        if token and is_this_host(address.host):
            return token
    return None


def _token_path(port: int) -> Path:
    # Not XDG_RUNTIME_DIR: it is emptied at logout, and batch jobs do not have one.
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "kvstore", "tokens", f"{host_id()}-{port}")
