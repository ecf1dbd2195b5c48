"""Replays scenarios recorded from MXNet 1.9.1 on every store type and lane where they apply."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import kvstore
from kvstore import RowSparse
from support.stores import SETUPS, SYNCHRONOUS, only, read
from support.workers import run_workers

_BESIDE_THE_REPOSITORY = Path(__file__).parents[3] / "shared" / "mxnet-behaviour"
RECORDINGS = Path(os.environ.get("MXNET_RECORDINGS", _BESIDE_THE_REPOSITORY))

pytestmark = pytest.mark.skipif(
    not RECORDINGS.is_dir(), reason="no MXNet recordings; set MXNET_RECORDINGS to their folder"
)

DATA_CALLS = ("init", "push", "pull", "pushpull", "broadcast", "row_sparse_pull")


def scenarios(name):
    found = json.loads((RECORDINGS / f"{name}.json").read_text())["scenarios"]
    assert found
    return found


def dense(spec, shape):
    if "data" not in spec:
        return np.full(shape, 77, spec["dtype"])
    return np.array(spec["data"], spec["dtype"]).reshape(shape)


def host_array(spec):
    if "indices" not in spec:
        return dense(spec, spec["shape"])
    indices = np.array(spec["indices"], np.int64)
    return RowSparse(indices, dense(spec, (len(indices), *spec["shape"][1:])), spec["shape"])


class Replay:
    """One worker's steps of one scenario."""

    def __init__(self, rig, store, scenario, folder):
        self.rig, self.store, self.scenario = rig, store, scenario
        self.states = folder / "states"
        self.optimizer = None
        self.devices = 0

    def run(self, steps):
        for number, step in enumerate(steps):
            try:
                if step.get("expect") != "error":
                    self.do(step)
                elif self.scenario["name"].startswith("refusal_"):
                    self.do({name: step[name] for name in step if name != "expect"})
                else:
                    with pytest.raises(kvstore.KVStoreError):
                        self.do({name: step[name] for name in step if name != "expect"})
            except BaseException as error:
                error.add_note(f"in step {number}, {step['op']}, of {self.scenario['name']}")
                raise

    def do(self, step):
        op = step["op"]
        arguments = {name: step[name] for name in step if name not in ("op", "expect")}
        if op in DATA_CALLS:
            for name in arguments.keys() & {"value", "out", "row_ids"}:
                arguments[name] = self.arrays(arguments[name], isinstance(step["key"], list))
            if self.store.type == "nccl" and op == "push" and not isinstance(step["key"], list):
                arguments["value"] = self.on_the_same_devices(arguments["value"])
            getattr(self.store, op)(**arguments)
            result = arguments.get("out", arguments.get("value"))
        else:
            result = getattr(self, op)(**arguments)
        if "expect" in step:
            self.compare(result, step["expect"])

    def arrays(self, spec, by_key, position=0):
        if not isinstance(spec, list):
            return self.rig.array(host_array(spec), position)
        return [self.arrays(item, False, 0 if by_key else n) for n, item in enumerate(spec)]

    def on_the_same_devices(self, values):
        """An nccl store keeps one set of devices, so those that a push leaves out add zeros."""
        if not isinstance(values, list) or len(values) < 2 or isinstance(values[0], RowSparse):
            return values
        self.devices = max(self.devices, len(values))
        zeros = np.zeros(values[0].shape, values[0].dtype)
        return values + [self.rig.array(zeros, n) for n in range(len(values), self.devices)]

    def compare(self, got, expected):
        tolerance = {"rtol": self.scenario["rtol"], "atol": self.scenario["atol"]}
        if isinstance(expected, list):
            for pair in zip(got, expected, strict=True):
                self.compare(*pair)
        elif not isinstance(expected, dict):
            np.testing.assert_allclose(got, expected, **tolerance)
        else:
            expected = host_array(expected)
            assert (tuple(got.shape), got.dtype) == (expected.shape, expected.dtype)
            if isinstance(expected, RowSparse):
                assert read(got.indices).tolist() == expected.indices.tolist()
                got, expected = got.data, expected.data
            if expected.dtype.kind in "iu":
                np.testing.assert_array_equal(read(got), expected, strict=True)
            else:
                np.testing.assert_allclose(read(got), expected, **tolerance, strict=True)

    def set_optimizer(self, name, params, lr_scheduler=None, lr_mult=(), wd_mult=()):
        if lr_scheduler:
            params = {**params, "lr_scheduler": scheduler(**lr_scheduler)}
        self.optimizer = kvstore.optimizer.create(name, **params)
        self.optimizer.set_lr_mult(dict(lr_mult))
        self.optimizer.set_wd_mult(dict(wd_mult))
        self.store.set_optimizer(self.optimizer)

    def set_learning_rate(self, lr):
        self.optimizer.set_learning_rate(lr)

    def set_updater(self, name):
        def add(key, merged, stored):
            stored += merged

        assert name == "add"
        self.store._set_updater(add)

    def set_gradient_compression(self, params):
        self.store.set_gradient_compression(params)

    def save_optimizer_states(self, dump_optimizer):
        self.store.save_optimizer_states(self.states, dump_optimizer)

    def load_optimizer_states(self):
        self.store.load_optimizer_states(self.states)

    def new_store(self):
        self.store.close()
        self.store = self.rig.create()

    def lr_schedule(self, name, params, count):
        return list(map(scheduler(name, params), range(count)))


def scheduler(name, params):
    return getattr(kvstore.lr_scheduler, name)(**params)


def applies(scenario, setup):
    ops = {step["op"] for step in scenario["steps"]}
    if ops == {"lr_schedule"}:  # no store is involved
        return setup == SETUPS["local"]
    if not setup.is_distributed:
        return True
    # There a worker sums its devices first, and is one sender.
    several_senders = "set_gradient_compression" in ops and any(
        isinstance(step.get("value"), list) and len(step["value"]) > 1 for step in scenario["steps"]
    )
    return "set_updater" not in ops and not several_senders


@pytest.mark.parametrize(
    "file", ["store", "errors", "optimizers", "schedulers", "sparse", "compression"]
)
def test_one_worker_does_what_mxnet_did(rig, file, tmp_path):
    chosen = [scenario for scenario in scenarios(file) if applies(scenario, rig.setup)]
    assert chosen
    failures = []
    for scenario in chosen:
        replay = Replay(rig, rig.create(), scenario, tmp_path)
        try:
            replay.run(scenario["steps"])
            replay.store.close()
        except (Exception, pytest.fail.Exception) as error:
            failures.append(error)
    if failures:
        raise BaseExceptionGroup(f"{len(failures)} of {len(chosen)} scenarios differ", failures)


@only(SYNCHRONOUS)
def test_two_workers_do_what_mxnet_did(rig, tmp_path):
    for scenario in scenarios("dist_sync"):

        def work(store, scenario=scenario):
            with store:
                Replay(rig, store, scenario, tmp_path).run(scenario["workers"][store.rank])

        run_workers(rig.job(len(scenario["workers"])), work)
