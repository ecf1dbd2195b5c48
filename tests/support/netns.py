"""Test hosts in network namespaces, joined by a bridge, with links that can be cut or slowed.

    with Network() as network:              # Skips the test where namespaces cannot be made.
        a, b = network.add_host(), network.add_host()
        server = a.popen([...])             # Listens on a.ipv4 or a.ipv6.
        b.limit_rate(100_000_000)
        b.delay(0.010)
        with b.partition():
            ...

The bridge has a namespace of its own, so nothing is added to the real network and no packet can
leave. The namespaces have no names: each lasts while a process is in it, and the one that holds
it exits with the test process, however that ends.
"""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from subprocess import PIPE

import psutil
import pytest

_RELAY = Path(__file__).with_name("delay_relay.py")


class Namespace:
    """A network namespace, and the processes started in it."""

    def __init__(self, cleanup):
        self._cleanup = cleanup
        holder = self._start(
            ["unshare", "--net", "cat"], bufsize=0, stdin=PIPE, stdout=PIPE, stderr=PIPE
        )
        with suppress(BrokenPipeError):
            holder.stdin.write(b"\n")
        if not holder.stdout.readline():
            pytest.skip(f"cannot make a network namespace: {holder.stderr.read().decode()}")
        self.pid = holder.pid
        self.configure("ip link set lo up")

    def command(self, command):
        """`command`, as a command line that runs it in here."""
        return ["nsenter", f"--net=/proc/{self.pid}/ns/net", *map(str, command)]

    def popen(self, command, **options):
        """`subprocess.Popen` in here. It and its children are killed when the network closes."""
        return self._start(self.command(command), **options)

    def run(self, command, *, check=True, timeout=60, **options):
        """Run `command` in here to its end, capturing its output as text."""
        process = self.popen(command, stdout=PIPE, stderr=PIPE, text=True, **options)
        stdout, stderr = process.communicate(timeout=timeout)
        assert not check or process.returncode == 0, f"{command} failed:\n{stdout}{stderr}"
        return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)

    def configure(self, *lines):
        """Run `ip` or `tc` commands; skip the test if this kernel lacks what one needs."""
        for line in lines:
            result = self.run(line.split(), check=False)
            if any(words in result.stderr for words in ("Unknown device", "kind is unknown")):
                pytest.skip(f"this kernel cannot do `{line}`: {result.stderr}")
            assert result.returncode == 0, f"{line}: {result.stderr}"

    def _start(self, command, **options):
        process = subprocess.Popen(command, start_new_session=True, **options)
        self._cleanup.callback(_end, process)
        return process


class Host(Namespace):
    """A host with one link, `eth0`, on which it has the addresses `ipv4` and `ipv6`."""

    def __init__(self, cleanup, switch, number):
        super().__init__(cleanup)
        self.ipv4, self.ipv6 = f"10.77.0.{number}", f"fd77::{number}"
        self._switch, self._port = switch, f"port{number}"
        self._plug = self._port  # The end of this host's link that is on the bridge.
        switch.configure(
            f"ip link add {self._port} up master lan type veth peer name eth0 netns {self.pid}"
        )
        self.configure(
            f"ip address add {self.ipv4}/24 dev eth0",
            f"ip address add {self.ipv6}/64 dev eth0 nodad",
            "ip link set eth0 up",
        )

    @contextmanager
    def partition(self):
        """Drop all that this host sends or is sent, silently: its link stays up."""
        self._switch.configure(f"ip link set {self._plug} nomaster")
        try:
            yield
        finally:
            self._switch.configure(f"ip link set {self._plug} master lan")

    def limit_rate(self, bits_per_second):
        """Limit this host's link, in each direction."""
        burst = max(int(bits_per_second / 8 * 0.004), 128 * 1024)
        bucket = f"root tbf rate {int(bits_per_second)}bit burst {burst} latency 50ms"
        self.configure(f"tc qdisc replace dev eth0 {bucket}")
        self._switch.configure(f"tc qdisc replace dev {self._port} {bucket}")

    def delay(self, round_trip_seconds):
        """Add this much to each round trip over this host's link, half each way. Call it once."""
        assert self._plug == self._port, "this link already has a delay"
        if not os.access("/dev/net/tun", os.R_OK | os.W_OK):
            pytest.skip("a delay needs /dev/net/tun")
        near, far, bridge = (f"{self._port}{part}" for part in ("near", "far", "bridge"))
        relay = self._switch.popen(
            [sys.executable, _RELAY, near, far, round_trip_seconds / 2], stdin=PIPE, stdout=PIPE
        )
        assert relay.stdout.readline(), "the delay relay did not start"
        self._switch.configure(
            f"ip link add {bridge} up type bridge mcast_snooping 0",
            f"ip link set {self._port} master {bridge}",
            f"ip link set {near} up master {bridge}",
            f"ip link set {far} up master lan",
        )
        self._plug, self._relay = far, relay

    def restore_link(self):
        """Undo `limit_rate` and `delay`."""
        self.run(["tc", "qdisc", "delete", "dev", "eth0", "root"], check=False)
        self._switch.run(["tc", "qdisc", "delete", "dev", self._port, "root"], check=False)
        if self._plug != self._port:
            self._relay.communicate()  # Its taps go with it.
            self._switch.configure(
                f"ip link delete {self._port}bridge", f"ip link set {self._port} master lan"
            )
            self._plug = self._port


class Network:
    """Up to 254 hosts on one bridge. A context manager."""

    def __enter__(self):
        for tool in ("ip", "tc", "unshare", "nsenter"):
            if not shutil.which(tool):
                pytest.skip(f"test hosts need `{tool}` (iproute2 and util-linux)")
        self.hosts = []
        with ExitStack() as cleanup:
            self._switch = Namespace(cleanup)
            self._switch.configure("ip link add lan up type bridge mcast_snooping 0")
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def add_host(self):
        self.hosts.append(Host(self._cleanup, self._switch, len(self.hosts) + 1))
        return self.hosts[-1]


def _end(process):
    with process:
        if process.returncode is None:
            # Not only the group: torchrun and others start their children in new sessions.
            for child in psutil.Process(process.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    child.kill()
            os.killpg(process.pid, signal.SIGKILL)
