"""The benchmark harness works, and notices a wrong result. Nothing here depends on a time."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from benchmarks import data, reference, report
from benchmarks.case import Case, Target, timed
from benchmarks.session import Session
from benchmarks.suites import SHM, SUITES
from benchmarks.team import ROOT


def test_a_case_is_measured_and_written_into_the_docs(tmp_path):
    task = replace(SHM, workload="tiny", optimizer="adam", steps=3)
    case = Case("tiny, adam", timed(task) | {"limit": 1e-12}, [Target(1, ["limit"])])
    session = Session(seconds=0, min_steps=1)
    try:
        row = case.run(session)
    finally:
        session.dismiss()
    assert row["failures"] == {}

    for name in ("docs/performance.md", "benchmarks/reasons.toml"):
        (tmp_path / name).parent.mkdir()
        shutil.copy(ROOT / name, tmp_path / name)
    report.save("cost", [row], tmp_path)
    report.publish(tmp_path)
    page = (tmp_path / "docs/performance.md").read_text()
    assert f"| tiny, adam | {report.amount(row['figures']['kvstore'], 's')} |" in page
    assert "within limit: **missed**" in page


def test_one_wrong_element_fails_the_check():
    task = replace(SHM, workload="ragged")
    expected = reference.dense(task, 199, 1)
    got = data.fill(np.empty(task.shapes[199], "float32"), expected)
    data.check(task, "key 199", got, expected)
    got[50_000] += 0.01
    with pytest.raises(data.WrongResultError, match="key 199"):
        data.check(task, "key 199", got, expected)


@pytest.mark.parametrize("suite", SUITES)
def test_every_target_compares_columns_that_its_case_has(suite):
    for case in SUITES[suite]():
        assert all(target.columns() <= case.columns.keys() for target in case.targets), case.name
