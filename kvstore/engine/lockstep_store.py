"""One rank's store, in an engine whose ranks each run the same scheduler."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from kvstore.config.connector import ConnectorSettings
from kvstore.core.address import Address
from kvstore.core.keys import Span
from kvstore.core.mode import Mode
from kvstore.core.namespace import Namespace
from kvstore.core.spec import KVSpec
from kvstore.engine.admission import Admission, Waiting
from kvstore.engine.batch_load import BatchLoad
from kvstore.engine.core import Core, make_identity
from kvstore.engine.groups import Group
from kvstore.engine.lockstep import Least, Lockstep
from kvstore.engine.pace import Pace
from kvstore.engine.placement import Machine
from kvstore.engine.private_service import PrivateService
from kvstore.engine.save import PATIENCE, Save, finish_saves
from kvstore.engine.shards import Shards
from kvstore.engine.weights import Weights

# By layer group: the position of the first key, and a device block for each key from there on.
Blocks = Mapping[int, tuple[int, Sequence[int]]]


@dataclass
class Saves:
    """`is_whole` says, once they are done, whether all their blocks reached host memory."""

    is_whole: bool
    parts: list[Save] = field(default_factory=list)
    _heard: int = 0

    def done(self) -> bool:
        return self._heard == len(self.parts)

    def hear(self, wanted: int, saved: int) -> None:
        self.is_whole &= saved == wanted
        self._heard += 1


class LockstepStore:
    """It is called on the scheduler's thread. `requests` decides their hits.

    To a service, the engine is only the ranks on its machine: no rank speaks for the others.
    """

    def __init__(
        self,
        spec: KVSpec,
        settings: ConnectorSettings,
        name: str,
        groups: Sequence[Group],
        service: Address | PrivateService,
        machine: Machine,
        weights: Weights,
        least: Least,
    ) -> None:
        self._weights, self._weights_fields = weights, weights.fields
        self._groups, local_ranks = groups, len(machine.ranks)
        identity = replace(
            make_identity(spec, name, groups, has_device_pool=False),
            num_ranks=local_ranks,
            rank=machine.ranks.index(spec.rank),
            namespaces=self._namespaces(),
            formers={},
        )
        self.core = Core(settings, groups, identity, service)
        self.core.attachment.listener.name_weights = weights.name
        self._saves_shard = [machine.saves(spec.rank, spec.tp_rank, each) for each in groups]
        self.pace = Pace(settings.prefetch_timeout, "prefetch_timeout" in settings.model_fields_set)
        admission = Admission(self.core.attachment, self.pace, settings.max_promised, local_ranks)
        self.requests = Lockstep(admission, least)
        self.requests.use(self._shards())
        self._queued: dict[str, tuple[Waiting | None, Blocks]] = {}
        self._loading: dict[BatchLoad, list[Waiting]] = {}
        # Each with when it began.
        self._saves: dict[Save, float] = {}

    def start(self) -> None:
        try:
            self.core.attachment.start()
        except BaseException:
            self.core.close()
            raise

    @property
    def can_save(self) -> bool:
        return self.core.attachment.mode is Mode.ON and bool(self.core.attachment.link)

    @property
    def destination(self) -> object:
        """When it changes, what was saved before may no longer be found."""
        link = self.core.attachment.last_link
        return link and link.boot_id, self.core.identity.namespaces

    def follow_weights(self) -> None:
        """Move to the namespaces of the weights' present name. Not between a hit and its load."""
        if self._weights_fields is not (fields := self._weights.fields):
            self._weights_fields = fields
            self.core.move_to(self._namespaces())
            self.requests.use(self._shards())

    def queue_load(self, request_id: str, blocks: Blocks) -> None:
        """For blocks of the request's hit."""
        has_hit = bool(self.requests.hit(request_id))
        self._queued[request_id] = self.requests.take(request_id) if has_hit else None, blocks

    def cancel_load(self, request_id: str) -> bool:
        queued = self._queued.pop(request_id, None)
        if queued and queued[0]:
            self.requests.release(queued[0])
        return bool(queued)

    def start_loads(self) -> BatchLoad | None:
        if not self._queued:
            return None
        batch, queued, self._queued = BatchLoad(self.core), self._queued.values(), {}
        self._loading[batch] = [waiting for waiting, _ in queued if waiting]
        for waiting, blocks in queued:
            if not (waiting and (lease := waiting.lease)):
                batch.has_failed = True
                continue
            for group, (first, block_ids) in blocks.items():
                start = first - waiting.start
                stop, shards = start + len(block_ids), self.core.shards_of(group)
                batch.add(
                    lease.arena, {n: lease.offsets(n, start, stop) for n in shards}, block_ids
                )
        return batch

    def finish_loads(self, batch: BatchLoad) -> bool:
        """Wait for the copies, and say whether all their blocks came."""
        batch.wait()
        for waiting in self._loading.pop(batch, ()):
            self.requests.release(waiting)
        return not batch.has_failed

    def save(self, blocks: Mapping[int, tuple[Span, Sequence[int]]] | None) -> Saves:
        """By layer group. None saves nothing, and counts as a failure."""
        saves = Saves(is_whole=blocks is not None)
        for group, (span, block_ids) in (blocks or {}).items():
            if shards := [n for n in self.core.shards_of(group) if self._saves_shard[n]]:
                save = Save(self.core, span, block_ids, shards, partial(saves.hear, len(span)))
                saves.parts.append(save)
                self._saves[save] = time.monotonic()
                save.start()
        return saves

    def tend_saves(self, make_way: bool) -> bool:
        """Whether any is running. With `make_way`, those that are slow are told to stop."""
        self._saves = {save: began for save, began in self._saves.items() if not save.done()}
        for save, began in self._saves.items() if make_way else ():
            if time.monotonic() - began > PATIENCE:
                save.stop()
        return bool(self._saves)

    def finish_saves(self) -> None:
        """The engine needs their blocks now. Those that do not end in a moment are dropped."""
        finish_saves(self._saves)

    def forget_copies(self) -> None:
        """Returns once nothing reads or writes the device's blocks any more."""
        for request_id in list(self._queued):
            self.cancel_load(request_id)
        for batch in list(self._loading):
            self.finish_loads(batch)
        self.finish_saves()

    def close(self) -> None:
        if not self.core.closed:
            self.core.flush(self.core.config.drain_timeout)
            self.forget_copies()
            self.core.close()

    def _namespaces(self) -> tuple[Namespace, ...]:
        return tuple(Namespace(dict(each.fields) | self._weights_fields) for each in self._groups)

    def _shards(self) -> Shards:
        identity = self.core.identity
        named = zip(self._groups, identity.namespaces, strict=True)
        own = [(identity.rank or 0, group.number, namespace) for group, namespace in named]
        return Shards(own, [0] * identity.num_ranks)
