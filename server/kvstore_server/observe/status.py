"""`kvstore status`: what servers hold, who is connected, and who is being waited for."""

import argparse
import json
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any, TypeAlias
from urllib.parse import unquote

from kvstore.errors import InvalidArgumentError, KVStoreError, ServerError
from kvstore.settings import Settings
from kvstore_server.observe import sources, text
from kvstore_server.observe.options import add_server_options, server_keywords

# One server's ServerStatus, with its address and its rates; or its address and an `error`.
Report: TypeAlias = dict[str, Any]

_NO_SERVERS = (
    "you have no server running on this host; name one as HOST:PORT, or in KVSTORE_SERVERS"
)
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_server_options(parser, "all of yours on this host")
    add = parser.add_argument
    add("--watch", action="store_true", help="go on until Ctrl-C")
    add("--json", action="store_true", help="print each report as one line of JSON")
    add(
        "--interval",
        type=float,
        default=1.0,
        metavar="SECONDS",
        help="between reports, and over which rates are measured (default: 1)",
    )


def run(args: argparse.Namespace) -> int:
    if not 0.01 <= args.interval <= 86_400:
        raise InvalidArgumentError(f"--interval: expected 0.01 to 86400, got {args.interval:g}")
    settings = Settings.read(server_keywords(args))
    named = [sources.named(each, settings.token, settings.tls) for each in settings.servers]
    reports = _sample(named, [])
    if not args.watch:
        if any(report.get("jobs") for report in reports):
            time.sleep(args.interval)
            reports = _sample(named, reports)
        if not reports:
            raise ServerError(_NO_SERVERS)
        print(_render(reports, args.json))
        return int(any("error" in report for report in reports))
    while True:
        opening = "" if args.json else _CLEAR_SCREEN if sys.stdout.isatty() else "\n"
        print(opening + _render(reports, args.json), flush=True)
        time.sleep(args.interval)
        reports = _sample(named, reports)


def _sample(named: list[sources.Source], earlier: list[Report]) -> list[Report]:
    with ThreadPoolExecutor(32) as threads:  # so that silent servers are waited for together
        reports = list(threads.map(_ask, named or sources.on_this_host()))
    by_address = {report["address"]: report for report in earlier}
    for report in reports:
        add_rates(report, by_address.get(report["address"], {}))
    return reports


def _ask(source: sources.Source) -> Report:
    try:
        return {"address": source.address, **_as_dict(source.ask())}
    except KVStoreError as error:
        return {"address": source.address, "error": str(error)}


def _as_dict(value: Any) -> Any:
    """Not `json_format`, which turns 64-bit numbers into strings."""
    if hasattr(value, "DESCRIPTOR"):
        return {each.name: _as_dict(getattr(value, each.name)) for each in value.DESCRIPTOR.fields}
    return value if isinstance(value, str | int | float) else list(map(_as_dict, value))


def add_rates(report: Report, earlier: Report) -> None:
    """Add each counter's rate since `earlier`. It is None for what is new, or has begun again."""
    seconds = report.get("uptime_seconds", 0) - earlier.get("uptime_seconds", 0)

    def rate(counter: str, now: Report, then: Report) -> float | None:
        is_known = seconds > 0 and counter in then and now[counter] >= then[counter]
        return (now[counter] - then[counter]) / seconds if is_known else None

    earlier_jobs = {job["name"]: job for job in earlier.get("jobs", ())}
    for job in report.get("jobs", ()):
        earlier_job = earlier_jobs.get(job["name"], {})
        job["steps_per_second"] = rate("step", job, earlier_job)
        workers = {(each["rank"], each["peer"]): each for each in earlier_job.get("workers", ())}
        for worker in job["workers"]:
            then = workers.get((worker["rank"], worker["peer"]), {})
            for counter in ("bytes_in", "bytes_out"):
                worker[f"{counter}_per_second"] = rate(counter, worker, then)


def _render(reports: list[Report], as_json: bool) -> str:
    if as_json:
        return json.dumps({"servers": reports})
    blocks = ["\n".join(map(text.printable, _server_lines(report))) for report in reports]
    return "\n\n".join(blocks) or _NO_SERVERS


def _server_lines(report: Report) -> Iterator[str]:
    if "error" in report:
        yield f"server {report['address']}: {report['error']}"
        return
    yield (
        f"server {report['address']}: up {timedelta(seconds=int(report['uptime_seconds']))}, "
        f"{text.counted(len(report['jobs']), 'job')}, "
        f"holds {text.size(report['held_bytes'])} of {text.size(report['max_bytes'])}"
    )
    for job in report["jobs"]:
        yield from _job_lines(job)


def _job_lines(job: Report) -> Iterator[str]:
    speed = job["steps_per_second"]
    yield (
        f"  job {job['name']!r}: {'dist_async' if job['asynchronous'] else 'dist_sync'}, "
        f"{len(job['workers'])} of {text.counted(job['num_workers'], 'worker')}, "
        f"{text.counted(job['keys'], 'key')}, {text.size(job['held_bytes'])}, "
        f"step {job['step']}" + ("" if speed is None else f" ({speed:.1f}/s)")
    )
    if job["optimizer"]:
        yield f"    optimizer: {job['optimizer']}"
    if job["workers"]:
        heading = ["rank", "from", "lane", "step", "pushing", "pulling", "in flight"]
        yield from text.table([heading, *map(_worker_row, job["workers"])], indent="    ")
    for wait in job["waits"]:
        yield f"    {wait}"
    if job["failure"]:
        yield f"    FAILED: {job['failure']}"


def _worker_row(worker: Report) -> list[object]:
    rates = worker["bytes_in_per_second"], worker["bytes_out_per_second"]
    return [
        worker["rank"],
        unquote(worker["peer"].partition(":")[2]) or "-",  # gRPC says "ipv6:%5B::1%5D:4000"
        worker["lane"] or "none",
        worker["step"],
        *("-" if each is None else text.rate(each) for each in rates),
        text.size(worker["bytes_in_flight"]),
    ]
