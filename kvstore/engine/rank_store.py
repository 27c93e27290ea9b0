"""One rank's copies, in an engine whose scheduler holds the leases and sends tickets."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

from kvstore.config import CacheConfig
from kvstore.core.address import Address
from kvstore.core.keys import Span
from kvstore.core.mode import Mode
from kvstore.core.namespace import Namespace
from kvstore.core.session import Forget, Forgotten
from kvstore.core.spec import KVSpec
from kvstore.engine.arenas import Arenas
from kvstore.engine.core import Core, make_identity
from kvstore.engine.groups import Group
from kvstore.engine.load import Load
from kvstore.engine.placement import Machine
from kvstore.engine.private_service import PrivateService
from kvstore.engine.running_saves import RunningSaves
from kvstore.engine.save import COPY_SECONDS, Save, finish_saves
from kvstore.engine.save_fence import SaveFence
from kvstore.engine.shards import Ticket


class RankStore:
    """It looks nothing up. The scheduler names each copy, and polls for those that have ended."""

    def __init__(self) -> None:
        self._core: Core | None = None
        # By whether it is for a hint, and by name. None where the arena was gone.
        self._loads: dict[tuple[bool, str], list[Load] | None] = {}
        # None where there was nothing for this rank to do.
        self._saves: dict[int, Save | None] = {}
        self.fence = SaveFence()

    @property
    def core(self) -> Core:
        assert self._core, "the engine has not given us its tensors"
        return self._core

    def open(
        self,
        spec: KVSpec,
        config: CacheConfig,
        name: str,
        groups: Sequence[Group],
        namespaces: tuple[Namespace, ...],
        service: Address | PrivateService,
        machine: Machine,
        steps_in_flight: int,
    ) -> None:
        """It may be closed and opened again on other tensors. Earlier copies are still reported."""
        identity = make_identity(spec, name, groups, False)
        formers = identity.formers if namespaces == identity.namespaces else {}
        identity = replace(
            identity, namespaces=namespaces, formers=formers, local_ranks=machine.ranks
        )
        self._core, self._machine = Core(config, groups, identity, service), machine.number
        self._saves_shard = [machine.saves(spec.rank, spec.tp_rank, each) for each in groups]
        self.arenas = Arenas(self._core, steps_in_flight)
        self._running = RunningSaves(self._core)
        self._core.attachment.listener.forget = self._forget
        self._core.attachment.start()

    def load(self, name: str, ticket: Ticket, for_hint: bool) -> None:
        """Requests' loads go before hints'."""
        core, self._loads[for_hint, name] = self.core, None
        if arena := self.arenas.get(ticket.boot_ids[self._machine]):
            copies = enumerate(ticket.copies[self._machine, x.namespace_id] for x in core.shards)
            loads = self._loads[for_hint, name] = [
                Load(core, arena, {shard: offsets}, block_ids, priority=int(for_hint))
                for shard, (offsets, block_ids) in copies
                if block_ids
            ]
            for load in loads:
                core.loader.wake(load)

    def save(
        self, receipt: int, span: Span, block_ids: Sequence[int], shards: Iterable[int]
    ) -> None:
        """If none of the shards is this rank's to save, the receipt is given at once."""
        self._saves[receipt], shards = None, [each for each in shards if self._saves_shard[each]]
        if shards and self.core.attachment.mode is Mode.ON:
            with self.core.lock:  # So that an erasure either bars the save or finds it.
                if not self.fence.bars(span.tenant):
                    save = self._saves[receipt] = Save(self.core, span, block_ids, shards)
                    self._running.start(save, span.tenant)

    def stop_saves(self, receipts: Iterable[int]) -> None:
        for save in filter(None, map(self._saves.get, receipts)):
            save.stop()

    def take_loads(self, for_hint: bool) -> dict[str, bool]:
        """Those that have ended, each with whether all its blocks came."""
        ended = {
            name: loads is not None and not any(load.error for load in loads)
            for (is_hint, name), loads in self._loads.items()
            if is_hint == for_hint and all(map(Load.done, loads or ()))
        }
        for name in ended:
            del self._loads[for_hint, name]
        return ended

    def take_receipts(self) -> list[int]:
        """The receipts of finished saves, whose device blocks may be reused."""
        ended = [receipt for receipt, save in self._saves.items() if not save or save.done()]
        for receipt in ended:
            del self._saves[receipt]
        return ended

    def finish_copies(self) -> None:
        """Returns once nothing reads or writes the device's blocks any more."""
        loads = [load for each in self._loads.values() for load in each or ()]
        with self.core.lock:
            if not self.core.lock.wait_for(lambda: all(map(Load.done, loads)), COPY_SECONDS):
                raise RuntimeError("a copy to the device hangs, so its blocks cannot go")
        finish_saves(filter(None, self._saves.values()))

    def close(self) -> None:
        if core := self._core:
            core.flush(core.config.drain_timeout)
            core.close()
            self._core = None
            self.arenas.clear()

    def _forget(self, what: Forget, tell: Callable[[Forgotten], None]) -> None:
        """The blocks are the scheduler's to drop, and to count."""
        self._running.stop(self.fence.hear(what), partial(tell, Forgotten()))
