"""`kvstore doctor`: try what a job needs, and say what to do about whatever fails."""

import argparse
import json

from kvstore.settings import Settings
from kvstore_server.observe import text
from kvstore_server.observe.doctor import gpus, host, servers
from kvstore_server.observe.doctor.findings import Finding, guarded
from kvstore_server.observe.options import add_server_options, server_keywords

_REINSTALL = "In a new virtual environment, run `pip install .` in the kvstore source directory."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_server_options(parser, "one that it starts")
    parser.add_argument("--json", action="store_true", help="print findings as one line of JSON")


def run(args: argparse.Namespace) -> int:
    settings = Settings.read(server_keywords(args))
    sections = {
        "Versions": host.versions(),
        "This host": host.abilities(),
        "GPUs": gpus.examine(),
        "Servers": servers.examine(settings),
    }
    found: dict[str, list[Finding]] = {}
    for title, findings in sections.items():
        found[title] = []
        if not args.json:
            print(title, flush=True)
        for finding in guarded(findings, "the check", _REINSTALL):
            found[title].append(finding)
            if not args.json:
                print("\n".join(map(text.printable, _lines(finding))), flush=True)
    problems = sum(finding.is_problem for findings in found.values() for finding in findings)
    if args.json:
        listed = [{"section": title, **each._asdict()} for title in found for each in found[title]]
        print(json.dumps({"problems": problems, "findings": listed}))
    else:
        print(f"{text.counted(problems, 'problem')}." if problems else "No problems.")
    return int(problems > 0)


def _lines(finding: Finding) -> list[str]:
    lines = [f"  {'PROBLEM' if finding.is_problem else 'ok':7}  {finding.fact}"]
    below = [*finding.table, *([f"Remedy: {finding.remedy}"] if finding.is_problem else [])]
    return lines + [" " * 11 + line for line in below]
