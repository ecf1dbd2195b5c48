"""Count what each strategy of the `device` store costs, on fake GPUs. It needs no hardware.

The step is one `pushpull` of all keys with SGD. The output is the table in `docs/collectives.md`.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np

import kvstore
from benchmarks.task import WORKLOADS, Shape
from kvstore import testing
from kvstore.comm.schedules import STRATEGIES


class Traffic(NamedTuple):
    launches: int  # on all GPUs
    busiest_link: int  # bytes from one GPU to another
    busiest_gpu: int  # bytes into one GPU, or out of it


def count(shapes: list[Shape], devices: int, strategy: str | None) -> Traffic:
    keys = list(range(len(shapes)))
    with testing.fake_gpus(devices) as gpus, kvstore.create("device", strategy=strategy) as store:
        store.init(keys, [np.zeros(shape, "f4") for shape in shapes])
        store.set_optimizer("sgd")
        arrays = [[gpu.array(np.full(shape, gpu.id, "f4")) for gpu in gpus] for shape in shapes]
        store.pushpull(keys, arrays)
        with gpus.steady_state() as counters:
            store.pushpull(keys, arrays)
    ports: Counter[tuple[str, int]] = Counter()
    for (sender, receiver), nbytes in counters.peer_bytes.items():
        ports.update({("out", sender): nbytes, ("in", receiver): nbytes})
    return Traffic(counters.kernels, max(counters.peer_bytes.values()), max(ports.values()))


def main() -> None:
    print("| Keys | GPUs | Strategy | Launches | Busiest link, MB | Busiest GPU, MB |")
    print("| --- | --- | --- | --- | --- | --- |")
    for workload in "resnet50", "big":
        for devices in 4, 8:
            for strategy in STRATEGIES:
                launches, link, gpu = count(WORKLOADS[workload], devices, strategy)
                cells = workload, devices, strategy, launches, round(link / 1e6), round(gpu / 1e6)
                print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
