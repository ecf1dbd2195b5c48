"""Measure kvstore beside its peers. Exits with 1 if a contender fails or gives a wrong result."""

import argparse
import sys
from collections.abc import Sequence

from benchmarks import report
from benchmarks.session import Session
from benchmarks.suites import HEADLINE, SUITES

_GROUPS = {"headline": [suite.__name__ for suite in HEADLINE], "all": list(SUITES)}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", default="headline", choices=[*_GROUPS, *SUITES], type=str.lower)
    add("--only", nargs="+", default=[], type=str.lower, help="cases whose name has one of these")
    add("--contenders", nargs="+", default=[], type=str.lower, help="columns with these names")
    add("--seconds", type=float, default=0.7, help="time for each figure (%(default)s)")
    add("--min-steps", type=int, default=5, help="fewest steps for each figure (%(default)s)")
    add("--save", action="store_true", help="keep the results, and rewrite the docs from them")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    names = [options.suites] if isinstance(options.suites, str) else options.suites
    chosen = {
        suite: [
            case
            for case in SUITES[suite]()
            if any(text in case.name.lower() for text in options.only or [""])
        ]
        for name in names
        for suite in _GROUPS.get(name, [name])
    }
    columns = {c.lower() for cases in chosen.values() for case in cases for c in case.columns}
    if not columns:
        parser.error(f"no case's name has {' or '.join(options.only)}")
    if not columns.issuperset(options.contenders):
        parser.error(f"the contenders in these cases are: {', '.join(sorted(columns))}")
    if options.save and (options.only or options.contenders):
        parser.error("--save needs whole suites")
    if options.min_steps < 1:
        parser.error("--min-steps must be at least 1")

    session, failed = Session(options.seconds, options.min_steps), False
    for suite, cases in chosen.items():
        rows = []
        try:
            for case in cases:
                rows.append(case.run(session, options.contenders))
                print(f"{suite:10} {report.line(rows[-1])}", flush=True)
        finally:
            session.dismiss()
        failed |= any(row["failures"] for row in rows)
        if options.save:
            report.save(suite, rows)
    if options.save:
        report.publish()
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
