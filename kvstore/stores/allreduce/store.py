"""`dist_allreduce`: each worker is a `device` store whose pushes are first summed over the job.

All copies start as rank 0's and get the same updates, so they stay equal and a pull asks nobody.
"""

from collections.abc import Sequence

from kvstore.arrays.dtypes import Indices, widened
from kvstore.arrays.group import Group
from kvstore.arrays.intake import HOST, device_of
from kvstore.arrays.keys import KeySet
from kvstore.arrays.sparse import RowGroup
from kvstore.compression import Sender
from kvstore.kernels.sweep import NOTHING, Operands
from kvstore.optimizer import Optimizer
from kvstore.settings import Settings
from kvstore.stores.allreduce.copies import gather_rows
from kvstore.stores.allreduce.gpu_sums import GpuSums
from kvstore.stores.allreduce.host_sums import HostSums
from kvstore.stores.allreduce.lockstep import LockstepStore, named_keys
from kvstore.stores.allreduce.roll_call import Disagreement, Terms
from kvstore.stores.calls import Call
from kvstore.stores.routes import Route, Share

_PUSH = Terms(("the call", "push"))


class AllreduceStore(LockstepStore):
    def __init__(self, name: str, settings: Settings) -> None:
        super().__init__(name, settings)
        self._host_sums = HostSums(self._peers, self._roll_call, settings.strategy)
        self._gpu_sums: GpuSums | None = None
        self._pushes = 0
        self._optimizer_terms = Terms.of_optimizer(None, 0)
        self._optimizer_since = 0  # pushes before its state was last emptied

    def _configure(self, optimizer: Optimizer | None, keep_state: bool) -> None:
        super()._configure(optimizer, keep_state)
        self._optimizer_since = self._optimizer_since if keep_state else self._pushes
        self._optimizer_terms = Terms.of_optimizer(optimizer, self._optimizer_since)

    def _sender(self, position: int) -> Sender:
        return super()._sender(0)  # a worker sums its devices first

    def _start(self, call: Call) -> bool:
        self._check_in_step()
        if not call.pushes and not call.row_pushes:
            return super()._start(call)
        try:
            self._push_call(call)
        except Disagreement:
            if self._training is not None:
                self._training.uncount(call)
            raise
        except BaseException as error:
            self._fail(error, call)
            raise
        return True

    def _push_call(self, call: Call) -> None:
        terms = self._terms_of(call)
        outs = call.pulls[0] if call.is_round_trip and self._updater is None else None
        is_pulled = False
        for group in call.pushes:
            push = self._push_on_gpu if self._needs_gpu(group) else self._push_on_host
            is_pulled = push(group, terms, call.learning_rate or 0.0, outs)
        for rows in call.row_pushes:
            self._push_all_rows(rows, terms, call.learning_rate or 0.0)
        self._pushes += 1
        if not is_pulled and (call.pulls or call.row_pulls):
            pulls = Call()
            pulls.pulls, pulls.row_pulls = call.pulls, call.row_pulls
            super()._start(pulls)

    def _needs_gpu(self, group: Group) -> bool:
        if not group.on_host or self._gpu_sums is None:
            return not group.on_host
        has_moved = not self._homes.moved.keys().isdisjoint(group.keys.numbers.tolist())
        return has_moved or self._compression is not None  # the residuals are all in one place

    def _push_on_host(
        self, group: Group, terms: Sequence[Terms], rate: float, outs: Group | None
    ) -> bool:
        """Returns whether it has filled `outs` too."""
        table, sums, keys, addresses = self._table, self._host_sums, group.keys, group.addresses
        targets = outs.addresses if outs is not None and outs.on_host else None
        plan, columns = sums.plan(table, keys), addresses.shape[1]
        # Compressing changes the residuals, so it must wait for the roll call.
        may_ride = self._compression is None and self._peers.others
        riders = sums.ride_along(plan, addresses) if may_ride else None
        counts, rate = self._roll_call.take(terms, columns, rate, plan.nbytes if riders else 0)
        divisor = sum(counts) if self._is_mean else 1
        if self._compression is not None:
            addresses = self._sender(0).compress(keys, addresses)
        if not self._peers.others:
            self._update_whole(keys, addresses, False, divisor, rate, targets)
            return targets is not None
        arrivals = riders or sums.stream(plan, addresses, max(counts) == 1, self._compression)
        takes_norms = plan.cuts_keys and any(
            table.needs_norms(selection, rate) for selection in table.select_keys(keys)
        )
        if takes_norms or self._updater is not None:
            self._update_whole(keys, sums.collect(plan, arrivals), True, divisor, rate, targets)
            return targets is not None
        for arrival in arrivals:
            bucket, dtype = arrival.bucket, arrival.dtype
            sources = bucket.unpacked(arrival.buffers, dtype)
            filled = NOTHING if targets is None else Operands.of(bucket.within(targets))
            table.update(bucket.selection, sources, filled, divisor, rate, dtype)
        return targets is not None

    def _update_whole(
        self,
        keys: KeySet,
        sources: Indices,
        are_wide: bool,
        divisor: int,
        rate: float,
        targets: Indices | None,
    ) -> None:
        if self._updater is not None:
            for (table, entry), row in zip(self._held(keys), sources, strict=True):
                dtype = widened(entry.spec.dtype) if are_wide else None
                self._merge_for_updater(table, entry, row, divisor, dtype)
            return
        filled = NOTHING if targets is None else Operands.of(targets)
        for selection in self._table.select_keys(keys):
            dtype = widened(selection.dtype) if are_wide else None
            self._table.update(selection, Operands.of(sources), filled, divisor, rate, dtype)

    def _push_on_gpu(
        self, group: Group, terms: Sequence[Terms], rate: float, outs: Group | None
    ) -> bool:
        """Returns whether it has filled `outs` too."""
        keys, addresses, devices = group.keys, group.addresses, group.devices
        counts, rate = self._roll_call.take(terms, len(devices), rate)
        with self._gpus.working():
            sums = self._on_gpu(devices)
            home, is_single = sums.home, max(counts) == 1
            self._gpus.follow(devices, group.streams, group)
            share = self._move_home(keys)
            sender = self._sender_for(0, home.device) if self._compression else None
            if HOST in devices or home.device not in devices or sender is not None:
                addresses = self._fetched(home, group, range(len(keys)))
                addresses = addresses if sender is None else sender.compress(keys, addresses)
                devices = (home.device,) * addresses.shape[1]
            sources = sums.sum(keys, addresses, devices, is_single)
            # From here on NCCL would wait for a worker that failed, without saying which.
            self._roll_call.take(terms)
            filled = NOTHING
            if outs is not None and self._gpus.ranks(outs.devices) == [home] * len(outs.devices):
                self._gpus.follow(outs.devices, outs.streams, outs)
                filled = Operands.of(outs.addresses)
            divisor = sum(counts) if self._is_mean else 1
            self._update_share(share, sources, True, divisor, rate, filled)
            sums.finish()
        return filled is not NOTHING

    def _move_home(self, keys: KeySet) -> Share:
        assert self._gpu_sums is not None
        share: Share | None = keys.plans.get(self._gpu_sums)
        if share is None:
            self._homes.settle(keys.numbers.tolist(), [self._gpu_sums.home])
            share = keys.plans[self._gpu_sums] = Route(keys, None, self._homes).far[0]
        return share

    def _on_gpu(self, devices: Sequence[int]) -> GpuSums:
        """The first GPU that a worker pushes from holds all its keys that are not on the host."""
        if self._gpu_sums is None:
            home = self._gpus.rank(next(device for device in devices if device != HOST))
            self._gpu_sums = GpuSums(self._gpus, home, self._peers, self._settings.strategy)
            self._is_all_on_host = False
        return self._gpu_sums

    def _push_all_rows(self, rows: RowGroup, terms: Sequence[Terms], rate: float) -> None:
        counts, rate = self._roll_call.take(terms, len(rows.pieces), rate)
        if not rows.on_host:
            with self._gpus.working():
                self._on_gpu([device_of(piece.data) for piece in rows.pieces])
                self._move_home(self._directory.select((rows.spec.key,)))
        if self._peers.others:
            rows = gather_rows(self._peers, self._bridge.rows_to_host(rows), counts)
        update = Call()
        update.row_pushes, update.learning_rate = (rows,), rate
        super()._start(update)

    def _terms_of(self, call: Call) -> list[Terms]:
        """All that decides the result of a call's pushes. It also names them, for waits."""
        terms, purposes = [_PUSH], []
        sets = [(group.keys, "", group.on_host) for group in call.pushes]
        for rows in call.row_pushes:
            sets.append((self._directory.select((rows.spec.key,)), "as rows ", rows.on_host))
        for keys, form, on_host in sets:
            name = "terms", form, on_host
            if name not in keys.plans:
                # A GPU rounds differently from the host, so the copies would drift apart.
                manner = form + ("from the host" if on_host else "from a GPU")
                keys.plans[name] = Terms.of_keys(keys.specs, manner), named_keys(keys.keys)
            terms.append(keys.plans[name][0])
            purposes.append(keys.plans[name][1])
        self._peers.purpose = "a push of " + " and ".join(purposes[:3])
        update = Terms.of_update(self._updater is not None, self._compression)
        return [*terms, update, self._optimizer_terms]
