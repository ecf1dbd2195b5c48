"""Which host this is, and which addresses are its own."""

import hashlib
import ipaddress
import socket
from pathlib import Path


def host_id() -> str:
    """A name shared by exactly the processes that share this one's loopback interface."""
    # Host names repeat, and a container or network namespace has a loopback of its own.
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    network = Path("/proc/self/ns/net").stat().st_ino
    return hashlib.sha256(f"{boot} {network}".encode()).hexdigest()[:16]


def resolve(host: str) -> list[str]:
    """The IP addresses that `host` stands for: none, if it is unknown."""
    try:
        return [str(entry[4][0]) for entry in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)]
    except (OSError, UnicodeError):
        return []


def source_address(destination: str) -> str | None:
    """This host's address on the route to an IP address, if there is a route. Sends nothing."""
    family = socket.AF_INET6 if ":" in destination else socket.AF_INET
    try:
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((destination, 9))
            return str(probe.getsockname()[0])
    except OSError:
        return None


def is_loopback(address: str) -> bool:
    """Whether an IP address is a loopback one."""
    return ipaddress.ip_address(address).is_loopback


def is_this_host(host: str) -> bool:
    """Whether every address that `host` stands for is one of this host's own."""
    addresses = resolve(host)
    return bool(addresses) and all(_is_own(address) for address in addresses)


def _is_own(address: str) -> bool:
    wildcard = ipaddress.ip_address(address).is_unspecified
    # A host sends to its own addresses from themselves, and to no other address so.
    return wildcard or is_loopback(address) or source_address(address) == address
