"""A server's status as Prometheus metrics. Each scrape asks anew, so no push pays for them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvstore.errors import ServerError
from kvstore.settings import Address
from kvstore.wire import kvstore_pb2 as pb

_SERVER = {
    "uptime_seconds": "Time since the server started.",
    "held_bytes": "Values and optimizer state of all jobs.",
    "max_bytes": "The most that the server may hold.",
}
_JOB: dict[str, tuple[str, Callable[[pb.JobStatus], float]]] = {
    "step": ("The latest step applied.", lambda job: job.step),
    "keys": ("Keys that the job has.", lambda job: job.keys),
    "held_bytes": ("Values and optimizer state.", lambda job: job.held_bytes),
    "workers": ("Workers that are here now.", lambda job: len(job.workers)),
    "expected_workers": ("The job's num_workers.", lambda job: job.num_workers),
    "waiting": ("1 while a round or barrier lacks a worker.", lambda job: bool(job.waits)),
    "failed": ("1 once the job has failed.", lambda job: bool(job.failure)),
}
_WORKER = {
    "step": (GaugeMetricFamily, "step", "The step of the worker's latest push."),
    "in_flight_bytes": (GaugeMetricFamily, "bytes_in_flight", "Requests not yet acknowledged."),
    "pushed_bytes": (CounterMetricFamily, "bytes_in", "Payload received from the worker."),
    "pulled_bytes": (CounterMetricFamily, "bytes_out", "Payload sent to the worker."),
}


def serve(address: Address, status: Callable[[], pb.ServerStatus]) -> Address:
    """Serve the metrics over HTTP for as long as this process lives. Returns where."""
    registry = CollectorRegistry()
    registry.register(_StatusCollector(status))
    ProcessCollector(registry=registry)
    try:
        server, _ = start_http_server(address.port, address.host, registry)
    except (OSError, UnicodeError) as error:
        raise ServerError(f"cannot serve metrics on {address}: {error}") from None
    return Address(address.host, server.server_port)


@dataclass(eq=False)
class _StatusCollector(Collector):
    status: Callable[[], pb.ServerStatus]

    def collect(self) -> Iterator[Metric]:
        status = self.status()
        for name, meaning in _SERVER.items():
            yield GaugeMetricFamily(f"kvstore_{name}", meaning, getattr(status, name))
        # A name's latest run alone, since a series may not repeat. The label `job` is Prometheus's.
        jobs = {job.name: job for job in status.jobs}.values()
        for name, (meaning, read) in _JOB.items():
            gauge = GaugeMetricFamily(f"kvstore_job_{name}", meaning, labels=["job_name"])
            for job in jobs:
                gauge.add_metric([job.name], read(job))
            yield gauge
        for name, (kind, field, meaning) in _WORKER.items():
            family = kind(f"kvstore_worker_{name}", meaning, labels=["job_name", "rank"])
            for job in jobs:
                for worker in job.workers:
                    family.add_metric([job.name, str(worker.rank)], getattr(worker, field))
            yield family
        labels = ["job_name", "rank", "lane"]
        lanes = GaugeMetricFamily("kvstore_worker_lane", "1 for the lane in use.", labels=labels)
        for job in jobs:
            for worker in job.workers:
                lanes.add_metric([job.name, str(worker.rank), worker.lane or "none"], 1)
        yield lanes
