"""`kvstore status` and the metrics, against real servers."""

import json
import os
import re
import socket
import sys
import urllib.request
from subprocess import PIPE

import numpy as np
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvstore.errors import AuthenticationError
from kvstore_server.observe import sources, status
from support.netns import Network
from support.processes import wait_until
from support.workers import run_workers

AWKWARD = 'a "job"\\\n\x1b[2J{é}'
KEY = "w\x1b[31m\n"
VALUE = np.arange(1000, dtype=np.float32)


@pytest.fixture
def stalled(server, make_job, request):
    """A job in its second step, which only rank 0 has pushed. Gives its name."""
    name = AWKWARD + request.node.name
    stores = make_job(2, servers=[server], job=name, transport="tcp")

    def step(kv):
        kv.init(KEY, VALUE)
        kv.set_optimizer("adam")
        kv.pushpull(KEY, VALUE * (kv.rank + 1))

    run_workers(stores, step)
    stores[0].push(KEY, VALUE)
    ask = sources.named(server.address, server.token, None).ask
    wait_until(lambda: any(job.waits for job in ask().jobs if job.name == name))
    yield name
    stores[1].push(KEY, VALUE)


def job_in(output, name):
    (report,) = json.loads(output)["servers"]
    return next(job for job in report["jobs"] if job["name"] == name)


def test_it_says_who_is_waited_for_and_on_which_key(command, server, stalled):
    code, out, _ = command("status", server.address, "--interval=0.01")
    assert code == 0
    assert f"job {stalled!r}: dist_sync, 2 of 2 workers, 1 key, 12.7 KiB, step 1 (0.0/s)" in out
    assert re.search(r"0 +127\.0\.0\.1:\d+ +tcp +2 +0 B/s", out)
    assert f"key {KEY!r} waits for rank 1" in out
    assert "optimizer: Adam()" in out
    assert "of 1.0 GiB" in out


def test_json_has_numbers_and_names_as_they_are(command, server, stalled):
    job = job_in(command("status", server.address, "--json", "--interval=0.01").out, stalled)
    counts = [(w["rank"], w["step"], w["bytes_in"], w["bytes_out"]) for w in job["workers"]]
    assert counts == [(0, 2, 12_000, 4000), (1, 1, 4000, 4000)]  # rank 0 sent the first value too


def test_no_text_of_a_server_reaches_the_terminal_raw(command, server, make_job):
    _, second = make_job(2, servers=[server], job="raw")
    with pytest.raises(ValueError, match="gone"), second:
        raise ValueError("gone\x1b]0;title\x07\nserver 1: fine")
    ask = sources.named(server.address, server.token, None).ask
    wait_until(lambda: any(job.failure for job in ask().jobs if job.name == "raw"))
    out = command("status", server.address, "--interval=0.01").out
    assert re.search("FAILED: rank 1 .*gone.*server 1: fine", out)
    assert all(line.isprintable() for line in out.split("\n"))


def test_watching_reports_the_rates_since_the_last_report(command, server, make_job, monkeypatch):
    (kv,) = make_job(1, servers=[server], job="watched")
    kv.init("w", VALUE)
    pushes = [3]

    def pause(seconds):
        if not pushes:
            raise KeyboardInterrupt
        for _ in range(pushes.pop()):
            kv.push("w", VALUE)
        kv.pull("w")

    monkeypatch.setattr(status, "time", type("Clock", (), {"sleep": pause}))
    code, out, _ = command("status", server.address, "--watch", "--json")
    assert code == 130
    first, second = out.splitlines()
    before, after = (json.loads(line)["servers"][0]["uptime_seconds"] for line in (first, second))
    assert job_in(first, "watched")["steps_per_second"] is None
    job = job_in(second, "watched")
    (worker,) = job["workers"]
    rates = job["steps_per_second"], worker["bytes_in_per_second"], worker["bytes_out_per_second"]
    assert np.multiply(rates, after - before) == pytest.approx([3, 12_000, 4000])


def test_a_counter_that_began_again_has_no_rate():
    def report(uptime, step):
        return {"uptime_seconds": uptime, "jobs": [{"name": "a", "step": step, "workers": []}]}

    for later in report(11, 2), report(1, 60):  # a new run, and a new server
        status.add_rates(later, report(10, 50))
        assert later["jobs"][0]["steps_per_second"] is None


def test_a_server_that_is_down_does_not_hide_the_others(command, server):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        dead = f"127.0.0.1:{unused.getsockname()[1]}"
        code, out, _ = command("status", dead, server.address, "--interval=0.01")
    assert code == 1
    assert f"server {dead}: cannot reach" in out
    assert f"server {server.address}: up" in out


def test_a_wrong_token_shows_nothing(command, server, stalled, monkeypatch):
    monkeypatch.setenv("KVSTORE_TOKEN", "wrong")
    code, out, _ = command("status", server.address)
    assert (code, "refused the token" in out, "dist_sync" in out) == (1, True, False)


@pytest.mark.parametrize(
    ("words", "cause"), [(["node1"], "host:port"), (["--interval=nan"], "--interval")]
)
def test_bad_arguments_are_named(command, words, cause):
    code, _, err = command("status", *words)
    assert (code, cause in err) == (1, True)


def test_it_finds_a_launched_job_with_no_address_or_token():
    kvstore = [sys.executable, "-m", "kvstore_server"]
    worker = "import kvstore; kv = kvstore.create('dist_sync'); print('in'); input()"
    with Network() as network:
        host = network.add_host()
        nothing = host.run([*kvstore, "status"], check=False)
        assert (nothing.returncode, "no server running" in nothing.stderr) == (1, True)
        launch = [*kvstore, "launch", "--", sys.executable, "-c", worker]
        assert host.popen(launch, stdin=PIPE, stdout=PIPE).stdout.readline() == b"[rank 0] in\n"
        out = host.run([*kvstore, "status", "--json", "--interval=0.01"]).stdout
    assert [worker["lane"] for worker in job_in(out, "default")["workers"]] == ["shm"]


def test_the_local_socket_is_for_one_user(server, monkeypatch):
    (source,) = [each for each in sources.on_this_host() if each.address == str(server.address)]
    assert source.ask().max_bytes == 1 << 30
    somebody_else = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: somebody_else)
    with pytest.raises(AuthenticationError, match="another user"):
        source.ask()


@pytest.mark.skipif(os.geteuid() != 0, reason="it takes root to act as another user")
def test_a_server_tells_another_user_nothing(server):
    (source,) = [each for each in sources.on_this_host() if each.address == str(server.address)]
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(30)
        os.seteuid(65534)
        try:
            connection.connect(f"\0{source.ask.args[0]}")
        finally:
            os.seteuid(0)
        assert connection.recv(1) == b""


def metrics_url(server):
    _ = server.address
    return wait_until(lambda: re.search(r"http://\S+", "".join(server.log)))[0]


def test_metrics_give_each_job_and_worker_under_its_own_name(server, stalled):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(metrics_url(server), timeout=30) as reply:
        families = list(text_string_to_metric_families(reply.read().decode()))
    values = {
        (sample.name, sample.labels.get("rank"), sample.labels.get("lane")): sample.value
        for family in families
        for sample in family.samples
        if sample.labels.get("job_name", stalled) == stalled
    }
    assert values["kvstore_max_bytes", None, None] == 1 << 30
    assert values["kvstore_job_step", None, None] == 1
    assert values["kvstore_job_waiting", None, None] == 1
    assert values["kvstore_job_failed", None, None] == 0
    assert [values["kvstore_worker_step", rank, None] for rank in "01"] == [2, 1]
    assert values["kvstore_worker_pushed_bytes_total", "0", None] == 12_000
    assert values["kvstore_worker_lane", "1", "tcp"] == 1
    assert values["process_resident_memory_bytes", None, None] > 0


def test_metrics_are_off_unless_asked_for_and_then_on_loopback(server, shared_servers):
    def listening(each):
        _ = each.address
        connections = psutil.Process(each.pid).net_connections("tcp")
        return {one.laddr.port: one.laddr.ip for one in connections if one.status == "LISTEN"}

    port = int(re.search(r":(\d+)/", metrics_url(server))[1])
    assert listening(server)[port] == "127.0.0.1"
    assert len(listening(shared_servers[0])) == len(listening(server)) - 1


def test_a_metrics_host_without_a_port_is_refused(command):
    code, _, err = command("serve", "--port=0", "--metrics-host=127.0.0.1")
    assert (code, "needs --metrics-port" in err) == (1, True)
