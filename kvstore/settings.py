"""The settings of a store: keywords first, then `KVSTORE_*` environment variables."""

# ruff: noqa: RUF009  (`_setting` makes a field, not a shared default)

import math
import operator
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from kvstore.errors import InvalidArgumentError


class Address(NamedTuple):
    """Where a server listens."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        """Read `host:port`, with an IPv6 host in brackets."""
        host, _, port = text.strip().rpartition(":")
        bracketed = host.startswith("[") and host.endswith("]")
        host = host.strip("[] ").lower()
        has_port = port.strip().isdecimal() and 0 < int(port) < 65536
        if not host or not has_port or (":" in host and not bracketed):
            raise ValueError(f"expected host:port or [ipv6]:port, got {text!r}")
        return cls(host, int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def one_of(*choices: str) -> Callable[[Any], str]:
    """A parser that takes one of `choices`, in any letter case."""

    def parse(value: Any) -> str:
        choice = str(value).strip().lower()
        if choice not in choices:
            raise ValueError(f"expected one of {', '.join(choices)}, got {value!r}")
        return choice

    return parse


def _integer(minimum: int) -> Callable[[Any], int]:
    def parse(value: Any) -> int:
        number = int(value) if isinstance(value, str) else operator.index(value)
        if number < minimum:
            raise ValueError(f"expected at least {minimum}, got {number}")
        return number

    return parse


def _seconds(value: Any) -> float:
    seconds = float(value.total_seconds() if hasattr(value, "total_seconds") else value)
    if math.isnan(seconds) or seconds <= 0:
        raise ValueError(f"expected a positive number of seconds, got {value!r}")
    return seconds


def _addresses(value: Any) -> tuple[Address, ...]:
    items = value.split(",") if isinstance(value, str) else value
    addresses = tuple(Address.parse(str(item)) for item in items if str(item).strip())
    if len(set(addresses)) < len(addresses):
        raise ValueError("a server is listed twice")
    return addresses


def _text(value: Any) -> str:
    return str(value).strip()


def _file(value: Any) -> Path:
    """Absolute, so that it stays the same file if the working folder changes."""
    return Path(os.path.realpath(os.path.expanduser(value)))


def _setting(default: Any, parse: Callable[[Any], Any], *, secret: bool = False) -> Any:
    return field(default=default, metadata={"parse": parse}, repr=not secret)


@dataclass(frozen=True)
class Settings:
    """What `kvstore.create` takes beside the store's name. None means "not given"."""

    reduce: str = _setting("sum", one_of("sum", "mean"))
    strategy: str | None = _setting(None, one_of("centralized", "tree", "ring"))
    placement: Any = _setting(None, lambda value: value)  # the store reads it
    servers: tuple[Address, ...] = _setting((), _addresses)
    rank: int | None = _setting(None, _integer(0))
    num_workers: int | None = _setting(None, _integer(1))
    job: str = _setting("default", _text)
    token: str | None = _setting(None, _text, secret=True)
    tls: Path | None = _setting(None, lambda value: Path(value).expanduser())
    timeout: float = _setting(1800.0, _seconds)
    transport: str = _setting("auto", one_of("auto", "grpc", "tcp", "shm"))
    staleness: int | None = _setting(None, _integer(0))
    min_workers: int | None = _setting(None, _integer(1))
    timeline: Path | None = _setting(None, _file)

    @classmethod
    def read(cls, keywords: Mapping[str, Any]) -> "Settings":
        """Check `keywords`, and fill in what they leave out from the environment."""
        names = cls.__dataclass_fields__
        for name in keywords.keys() - names.keys():
            raise InvalidArgumentError(f"unknown setting {name!r}; valid: {', '.join(names)}")
        return cls(**{name: cls.read_one(name, keywords.get(name)) for name in names})

    @classmethod
    def read_one(cls, name: str, value: Any = None) -> Any:
        """`value`, checked; or if it is None, the environment's; or else the default."""
        source, setting = name, cls.__dataclass_fields__[name]
        if value is None:
            source = f"KVSTORE_{name.upper()}"
            value = os.environ.get(source, "").strip() or None
        try:
            return setting.default if value is None else setting.metadata["parse"](value)
        except (TypeError, ValueError) as error:
            raise InvalidArgumentError(f"{source}: {error}") from None
