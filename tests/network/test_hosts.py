"""Two hosts in network namespaces, each with a server and a worker, behind TLS."""

import sys
import time
import uuid
from contextlib import ExitStack, closing
from subprocess import PIPE

import pytest

import kvstore
from kvstore.wire import tls
from support.netns import Network
from support.processes import Worker, wait_until
from support.servers import TOKEN

PORT, LANE_PORT = 7000, 7001

# Values differ by rank, step and position, and their sums are exact.
TRAIN = """
def gradient(rank, step, size):
    return (np.arange(size) % 251 * (rank + 1) + step).astype("float32")

def train(steps):
    for step in range(steps):
        values = [gradient(kv.rank, step, size) for size in sizes]
        kv.pushpull(list(range(len(sizes))), values)
        for value, size in zip(values, sizes):
            assert (value == gradient(0, step, size) + gradient(1, step, size)).all()

kv.init(list(range(len(sizes))), [kvstore.initializer.constant(size) for size in sizes])
"""


class Cluster:
    def __init__(self, cleanup, folder):
        network = cleanup.enter_context(Network())
        self.hosts = [network.add_host(), network.add_host()]
        addresses = [address for host in self.hosts for address in (host.ipv4, host.ipv6)]
        tls.make_certificates(folder, addresses)
        environment = {"KVSTORE_TOKEN": TOKEN, "KVSTORE_TLS": str(folder)}
        serve = [sys.executable, "-m", "kvstore_server", "serve", "--host=::", f"--port={PORT}"]
        serve += [f"--lane-port={LANE_PORT}", f"--tls={folder}", "--require-client-certificate"]
        servers = [
            host.popen(["env", f"KVSTORE_TOKEN={TOKEN}", *serve], stdout=PIPE)
            for host in self.hosts
        ]
        self.workers = [
            cleanup.enter_context(closing(Worker(host.popen, environment))) for host in self.hosts
        ]
        assert all(b"listening" in server.stdout.readline() for server in servers)

    def begin(self, sizes=(1_500_001, 10), servers=None, **settings):
        """Start a job, and return each worker's lanes."""
        servers = servers or [f"{host.ipv4}:{PORT}" for host in self.hosts]
        settings |= {"servers": servers, "num_workers": 2, "job": uuid.uuid4().hex, "timeout": 100}
        lanes = [w.create(rank=rank, **settings) for rank, w in enumerate(self.workers)]
        self.run(TRAIN, sizes=sizes)
        return lanes

    def start(self, code, **names):
        for worker in self.workers:
            worker.start(code, **names)

    def results(self):
        return [worker.result(120) for worker in self.workers]

    def run(self, code, **names):
        self.start(code, **names)
        return self.results()


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    with ExitStack() as cleanup:
        yield Cluster(cleanup, tmp_path_factory.mktemp("tls"))


@pytest.fixture
def cluster(shared_cluster):
    yield shared_cluster
    shared_cluster.hosts[1].restore_link()
    shared_cluster.run("""
        try:
            kv.close()
        except kvstore.KVStoreError:
            pass
    """)


@pytest.mark.parametrize("family", ["ipv4", "ipv6"])
def test_a_worker_uses_shared_memory_on_its_own_host_and_tcp_for_the_rest(cluster, family):
    servers = [f"[{getattr(host, family)}]:{PORT}" for host in cluster.hosts]
    assert cluster.begin(servers=servers) == [["shm", "tcp"], ["tcp", "shm"]]
    cluster.run("train(2)")


def test_a_server_is_closed_to_other_hosts_by_default_and_in_plain_text_when_told(cluster):
    serve = ["env", f"KVSTORE_TOKEN={TOKEN}", sys.executable, "-m", "kvstore_server", "serve"]
    far = cluster.hosts[1]
    closed = far.popen([*serve, "--port=7100"], stdout=PIPE)
    plain = far.popen([*serve, "--port=7200", "--host=0.0.0.0", "--no-tls"], stdout=PIPE)
    assert all(b"listening" in server.stdout.readline() for server in (closed, plain))
    with closing(Worker(cluster.hosts[0].popen)) as worker:
        with pytest.raises(kvstore.ServerError, match="refused"):
            worker.create(servers=f"{far.ipv4}:7100", token=TOKEN, timeout=0.1)
        with pytest.raises(kvstore.AuthenticationError):
            worker.create(servers=f"{far.ipv4}:7200")
        assert worker.create(servers=f"{far.ipv4}:7200", token=TOKEN) == ["tcp"]
        assert worker.run("kv.init(0, np.arange(3)); kv.pull(0)") == [0, 1, 2]


@pytest.mark.parametrize("action", ["prohibit", "blackhole"])
def test_grpc_serves_where_the_tcp_lane_cannot_be_reached_and_the_log_says_so(cluster, action):
    # A connection that is prohibited fails at once. One whose answers are dropped times out.
    host = cluster.hosts[action == "blackhole"]
    rule = f"ipproto tcp {'sport' if action == 'blackhole' else 'dport'} {LANE_PORT} {action}"
    cluster.workers[0].log.clear()
    with ExitStack() as stack:
        host.configure(f"ip rule add {rule}")
        stack.callback(host.configure, f"ip rule delete {rule}")
        assert cluster.begin() == [["shm", "grpc"], ["tcp", "shm"]]
    cluster.run("train(2)")
    (line,) = wait_until(lambda: [line for line in cluster.workers[0].log if "gRPC lane" in line])
    assert f"{cluster.hosts[1].ipv4}:{PORT} on port {LANE_PORT}" in line


@pytest.mark.parametrize("lane", ["auto", "grpc"])
def test_a_short_partition_in_mid_step_loses_nothing(cluster, lane):
    cluster.begin(transport=lane)
    with cluster.hosts[1].partition():
        cluster.start("train(2)")
        time.sleep(0.5)
    cluster.results()


def test_a_lasting_partition_is_an_error_on_both_sides_that_names_the_other(cluster):
    cluster.begin()
    cluster.run("train(1)")
    with cluster.hosts[1].partition():
        began = time.monotonic()
        cluster.start("train(1)")
        for worker, other in zip(cluster.workers, (1, 0), strict=True):
            with pytest.raises(
                (kvstore.PeerLostError, kvstore.ServerError),
                match=f"rank {other}|{cluster.hosts[other].ipv4}",
            ):
                worker.result()
        assert time.monotonic() - began < 10


@pytest.mark.parametrize("lane", ["auto", "grpc"])
@pytest.mark.parametrize(
    ("bits_per_second", "seconds"),
    [(100_000_000, 0.5), pytest.param(8_000_000, 20, marks=pytest.mark.slow)],
)
def test_a_full_link_is_not_taken_for_a_dead_one(cluster, lane, bits_per_second, seconds):
    cluster.hosts[1].limit_rate(bits_per_second)
    cluster.begin(sizes=[int(bits_per_second * seconds / 32)], transport=lane)
    began = time.monotonic()
    cluster.run("train(1)")
    assert time.monotonic() - began > 0.9 * seconds


@pytest.mark.parametrize("lane", ["auto", "grpc"])
def test_keys_do_not_each_wait_for_a_round_trip_over_a_link_with_delay(cluster, lane):
    cluster.hosts[1].delay(0.05)
    cluster.begin(sizes=[500_000, *[100] * 1000], transport=lane)
    began = time.monotonic()
    cluster.run("train(2)")
    assert 2 * 0.05 < time.monotonic() - began < 1000 * 0.05
