"""Keeps results.json, and writes it into the docs. `python -m benchmarks.report` only writes."""

import datetime
import inspect
import json
import platform
import re
import tomllib
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import TypedDict

import psutil

from benchmarks.case import Row, Verdict
from benchmarks.suites import SUITES
from benchmarks.task import CORES
from benchmarks.team import MXNET_VERSION, ROOT

_RESULTS = "benchmarks/results.json"
_REASONS = "benchmarks/reasons.toml"
_CHART = "docs/performance.svg"
_BEGIN, _END = "<!-- benchmarks:begin -->", "<!-- benchmarks:end -->"

_PACKAGES = ("kvstore-ps", "numpy", "numba", "grpcio", "torch", "mpich")
_PEERS = ("MXNet", "Gloo", "MPICH")
_HEADLINES = {"local": "One process", "dist": "2 workers, one host", "tcp": "2 workers, TCP"}
_UNITS = {"s": {"s": 1, "ms": 1e-3, "µs": 1e-6}, "B": {"GB": 1e9, "MB": 1e6, "kB": 1e3}}


class Run(TypedDict):
    """One run of one suite."""

    date: str
    machine: str
    versions: dict[str, str]
    rows: list[Row]


def amount(value: float, unit: str) -> str:
    """`value` to three figures, in the largest unit that it fills."""
    value, units = float(f"{value:.3g}"), _UNITS[unit]
    name = next((name for name, size in units.items() if value >= size), list(units)[-1])
    return f"{value / units[name]:.3g} {name}"


def _judgement(verdict: Verdict) -> str:
    ratio = "" if verdict["ratio"] is None else f" ({verdict['ratio']:.2f}x)"
    return f"{verdict['target']}: {'met' if verdict['met'] else '**missed**'}{ratio}"


def line(row: Row) -> str:
    """A row, for a terminal."""
    figures = [f"{label} {amount(value, row['unit'])}" for label, value in row["figures"].items()]
    failures = [f"{label} FAILED ({error})" for label, error in row["failures"].items()]
    verdicts = [_judgement(verdict).replace("**missed**", "MISSED") for verdict in row["verdicts"]]
    return " | ".join([f"{row['name']:24}", ", ".join(figures + failures), *verdicts])


def save(suite: str, rows: list[Row], root: Path = ROOT) -> None:
    """Replace one suite's results, and keep the others'."""
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = psutil.virtual_memory().total / 2**30
    machine = f"{CORES} cores of {names[0] if names else platform.machine()}, {memory:.0f} GiB"
    versions = {"python": platform.python_version(), "mxnet": MXNET_VERSION}
    versions |= {package: version(package) for package in _PACKAGES}
    # An error's text can hold paths, and the terminal has shown it.
    rows = [{**row, "failures": dict.fromkeys(row["failures"], "failed")} for row in rows]
    run = Run(date=str(datetime.date.today()), machine=machine, versions=versions, rows=rows)
    results = _load(root) | {suite: run}
    (root / _RESULTS).write_text(json.dumps(results, indent=1) + "\n")


def publish(root: Path = ROOT) -> None:
    """Rewrite the tables of docs/performance.md, and the README's table and chart."""
    results = _load(root)
    reasons = tomllib.loads((root / _REASONS).read_text())
    sections = [_section(s, results[s], reasons.get(s, {})) for s in SUITES if s in results]
    _splice(root / "docs/performance.md", "\n\n".join([_provenance(results), *sections]))
    headlines = {title: results[s]["rows"] for s, title in _HEADLINES.items() if s in results}
    if headlines:
        _draw(headlines, root / _CHART)
        chart = f"![How many times faster than MXNet each contender is]({_CHART})"
        _splice(root / "README.md", f"{chart}\n\n{_headline_table(headlines)}")


def _load(root: Path) -> dict[str, Run]:
    path = root / _RESULTS
    return json.loads(path.read_text()) if path.exists() else {}


def _splice(path: Path, content: str) -> None:
    before, begin, rest = path.read_text().partition(_BEGIN)
    _, end, after = rest.partition(_END)
    if not end:
        raise SystemExit(f"{path} needs the lines {_BEGIN} and {_END}")
    path.write_text(f"{before}{begin}\n{content}\n{end}{after}")


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))


def _cell(row: Row, label: str) -> str:
    if label in row["figures"]:
        return amount(row["figures"][label], row["unit"])
    return "**failed**" if label in row["failures"] else ""


def _provenance(results: Mapping[str, Run]) -> str:
    suites: dict[str, list[str]] = {}
    for suite, run in results.items():
        versions = ", ".join(f"{name} {number}" for name, number in run["versions"].items())
        suites.setdefault(f"on {run['date']} on {run['machine']}, with {versions}", []).append(
            suite
        )
    return "\n\n".join(f"Measured {how}: {', '.join(names)}." for how, names in suites.items())


def _section(suite: str, run: Run, reasons: Mapping[str, str]) -> str:
    rows = run["rows"]
    labels = list(dict.fromkeys(c for row in rows for c in (*row["figures"], *row["failures"])))
    cells = [
        [
            row["name"],
            *(_cell(row, c) for c in labels),
            "<br>".join(map(_judgement, row["verdicts"])),
        ]
        for row in rows
    ]
    missed = [row["name"] for row in rows if not all(v["met"] for v in row["verdicts"])]
    notes = [f"- Missed, {name}: {reasons.get(name, 'no reason is recorded.')}" for name in missed]
    introduction = f"{inspect.getdoc(SUITES[suite])}\n\n`python -m benchmarks {suite}`"
    table = _table(["Case", *labels, "Targets"], cells)
    return "\n\n".join([f"### {suite}", introduction, table, "\n".join(notes)]).strip()


def _best(row: Row, contender: str) -> float | None:
    """A contender's figure; the best, if it ran in several ways."""
    figures = [value for label, value in row["figures"].items() if label.split()[0] == contender]
    return min(figures, default=None)


def _headline_table(headlines: Mapping[str, list[Row]]) -> str:
    contenders, cells = ("kvstore", "kv.empty", *_PEERS), []
    for title, rows in headlines.items():
        for row in (row for row in rows if row["name"].startswith("resnet50")):
            figures = [_best(row, contender) for contender in contenders]
            amounts = [amount(figure, "s") if figure else "" for figure in figures]
            cells.append([title, row["name"], *amounts])
    return _table(["Setting", "Step", *contenders], cells)


def _draw(headlines: Mapping[str, list[Row]], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    colours = {"kvstore": "#1f6feb", "Gloo": "#9aa4af", "MPICH": "#e3b341"}
    figure = Figure(figsize=(3.6 * len(headlines), 4.4), layout="constrained")
    panels = figure.subplots(1, len(headlines), sharex=True, sharey=True, squeeze=False)[0]
    legend = {}
    for panel, (title, rows) in zip(panels, headlines.items(), strict=True):
        present = [name for name in colours if any(_best(row, name) for row in rows)]
        height = 0.84 / max(2, len(present))
        for slot, contender in enumerate(present):
            for place, row in enumerate(rows):
                theirs, mxnet = _best(row, contender), _best(row, "MXNet")
                if theirs and mxnet:
                    at, ratio = place + (slot - (len(present) - 1) / 2) * height, mxnet / theirs
                    bar = panel.barh(at, ratio - 1, height, left=1, color=colours[contender])
                    panel.bar_label(bar, [f"{ratio:.1f}"], fontsize=7, padding=2)
                    legend[contender] = bar
        panel.set(title=title, xscale="log", xlabel="times faster than MXNet", xmargin=0.12)
        panel.set_yticks(range(len(rows)), [row["name"] for row in rows])
        panel.xaxis.set_major_formatter("{x:g}")
        panel.xaxis.set_minor_formatter("")
        panel.axvline(1, color="black", linewidth=0.8)
        panel.spines[["top", "right", "left"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=3, frameon=False)
    with matplotlib.rc_context({"svg.hashsalt": "kvstore", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})  # the same results give the same file


if __name__ == "__main__":
    publish()
