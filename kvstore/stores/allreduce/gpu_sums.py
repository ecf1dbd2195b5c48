"""Sums GPU arrays over the workers: onto one GPU in each worker, and then across those."""

from collections.abc import Sequence

from kvstore.arrays.dtypes import Indices
from kvstore.arrays.keys import KeySet
from kvstore.comm.across import ThroughHost, join_nccl
from kvstore.comm.communicator import Communicator, Span
from kvstore.comm.copies import Copies
from kvstore.comm.gpus import Gpus
from kvstore.comm.peers import Peers
from kvstore.comm.schedules import DEFAULT_STRATEGY, Operation
from kvstore.comm.team import Layout, Run, Team
from kvstore.kernels.cuda import CudaBackend


class _TwoLevels:
    """A team's `reduce` that goes on to add the other workers' sums."""

    def __init__(self, within: Communicator | None, across: Communicator | None) -> None:
        self._within, self._across = within, across
        self.takes_any_memory = within is None and across is not None

    def run(self, operation: Operation, spans: Sequence[Span]) -> None:
        assert operation == "reduce"
        if self._within is not None:
            self._within.run(operation, spans)
        if self._across is not None:
            on_root = [
                Span(dtype, size, 0, (sources[root],), (targets[root],))
                for dtype, size, root, sources, targets in spans
            ]
            self._across.run("all_reduce", on_root)


class GpuSums:
    """Every worker makes one in the same call. `home` is the GPU that gets the sums."""

    def __init__(self, gpus: Gpus, home: CudaBackend, peers: Peers, strategy: str | None) -> None:
        self.home = home
        self._gpus, self._peers = gpus, peers
        self._teams: dict[tuple[int, ...], Team] = {}
        self._across: Communicator | None = None
        if peers.others and strategy is not None:
            self._across = ThroughHost(home, peers, strategy)
        elif peers.others:
            self._across = gpus.nccls[self] = join_nccl(home, peers)

    def sum(
        self, keys: KeySet, addresses: Indices, devices: tuple[int, ...], is_single: bool
    ) -> Indices:
        """Queue the sums, and return a column of where they will be on `home`, widened.

        `home` is among `devices`. `is_single`: every worker has one column, so that all of them
        can send a large key from where it is.
        """
        team = self._team(devices)
        name = team, is_single
        layout: Layout | None = keys.plans.get(name)
        if layout is None:
            root = team.ranks.index(self.home)
            runs = [Run(spec.dtype, spec.size, root) for spec in keys.specs]
            layout = keys.plans[name] = Layout(runs, is_single and self._across is not None)
        return team.reduce(layout, addresses)[:, None]

    def finish(self) -> None:
        """Wait for all queued work, which may itself be waiting for another worker."""
        check = self._peers.patience()

        def is_done() -> bool:
            check()
            return self.home.is_idle()

        if self._across is not None:
            self._gpus.wait(is_done)
        self._gpus.finish()

    def _team(self, devices: tuple[int, ...]) -> Team:
        if devices not in self._teams:
            own = self._gpus.team(devices, DEFAULT_STRATEGY)
            within = Copies(own.ranks, DEFAULT_STRATEGY) if len(own.ranks) > 1 else None
            self._teams[devices] = Team(own.ranks, own.columns, _TwoLevels(within, self._across))
        return self._teams[devices]
