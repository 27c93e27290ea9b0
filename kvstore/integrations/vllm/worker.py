"""The worker's half: it copies what the scheduler says, and never looks anything up."""

import logging
import socket
import time
from dataclasses import replace
from typing import Any

from vllm.distributed.parallel_state import get_pp_group, get_tp_group

from kvstore.config import private_host_memory
from kvstore.core.address import Address
from kvstore.core.mode import Mode
from kvstore.core.namespace import Namespace
from kvstore.core.spec import KVSpec
from kvstore.engine.arenas import Arenas
from kvstore.engine.core import Core, make_identity
from kvstore.engine.groups import Group, make_groups
from kvstore.engine.load import Load
from kvstore.engine.private_service import PrivateService
from kvstore.engine.save import Save
from kvstore.integrations.vllm.describe import describe_kv, describe_layout, paged_tensors
from kvstore.integrations.vllm.messages import Handshake, LoadOrder, Receipts, Step, namespace_of
from kvstore.integrations.vllm.settings import RANDOM_SEED, Settings, engine_name
from kvstore.integrations.vllm.shapes import Shape, refusal

log = logging.getLogger(__name__)

# How long going to sleep waits for saves, and then for the copy that cannot be stopped.
_SAVE_PATIENCE = 0.1
_COPY_SECONDS = 60.0


class WorkerHalf:
    def __init__(
        self, vllm_config: Any, kv_cache_config: Any, settings: Settings, shapes: list[Shape]
    ) -> None:
        self._vllm_config, self._kv_cache_config = vllm_config, kv_cache_config
        self._settings = settings
        self._shapes = {number: shape for number, shape in enumerate(shapes) if shape.specs}
        if not self._shapes:
            raise refusal("one of its pipeline stages has no KV cache")
        self._core: Core | None = None
        self._private: str | None = None
        # The step whose saves have not been started.
        self._step: Step | None = None
        # None where the arena was gone.
        self._loads: dict[str, list[Load] | None] = {}
        self._hint_loads: dict[str, list[Load] | None] = {}
        # By receipt. None where there was nothing for this rank to do.
        self._saves: dict[int, Save | None] = {}

    @property
    def core(self) -> Core:
        assert self._core, "vLLM has not registered its KV caches"
        return self._core

    def register(self, kv_caches: dict[str, Any]) -> None:
        vllm_config, settings = self._vllm_config, self._settings
        self.close()
        shapes = list(self._shapes.values())
        layers = paged_tensors(shapes, kv_caches)
        layout = describe_layout(self._kv_cache_config, layers[0].device)
        ranks = get_tp_group().rank_in_group, get_pp_group().rank_in_group
        spec = describe_kv(vllm_config, settings, shapes, layout, layers[0].device, *ranks)
        groups = make_groups(spec, settings, layers, layout)
        # From vLLM's numbers to ours, for the groups that this rank saves.
        self._saved_groups = {
            number: ours
            for ours, (number, shape) in enumerate(self._shapes.items())
            if not (shape.replicated and spec.tp_rank)
        }
        name, private = engine_name(vllm_config, settings), {}
        if settings.hash_seed == RANDOM_SEED:
            private = {"private": name}
            log.warning(
                "vLLM's hash seed is random, so no other replica and no restart can hit this"
                " engine's blocks: set PYTHONHASHSEED, or use a sha256 algorithm"
            )
        self._fields = {
            number: dict(group.fields) | private
            for number, group in zip(self._shapes, groups, strict=True)
        }
        identity = replace(make_identity(spec, name, groups, False), namespaces=self._namespaces())
        self._core = Core(settings, groups, identity, self._choose_service(spec, groups))
        self._arenas = Arenas(self._core)
        self._core.attachment.start()

    def handshake(self) -> Handshake:
        identity, address = self.core.identity, str(self.core.attachment.address)
        return Handshake(
            identity.engine, address, socket.gethostname(), identity.rank or 0, self._fields
        )

    def begin_step(self, step: Step) -> None:
        self.end_step()  # vLLM does not end every step on every pipeline stage.
        self._step = step
        self._arenas.step_began()
        if step.private != self._private:
            self._private = step.private
            self.core.move_to(self._namespaces())
        for save in filter(None, map(self._saves.get, step.give_up)):
            save.stop()

    def start_loads(self, step: Step) -> None:
        for order in step.loads:
            self._loads[order.request_id] = self._start_load(order, priority=0)
        for order in step.hint_loads:
            self._hint_loads[order.request_id] = self._start_load(order, priority=1)

    def end_step(self, saving: bool = True) -> None:
        step, self._step = self._step, None
        if step is None:
            return
        self._arenas.step_ended(step.planned_at)
        for order in step.saves:
            save, group = None, self._saved_groups.get(order.group)
            if saving and group is not None and self.core.attachment.mode is Mode.ON:
                save = Save(self.core, order.span, order.block_ids, group=group)
                save.start()
            self._saves[order.receipt] = save

    def finish_copies(self) -> None:
        """Returns once nothing reads or writes the device's blocks any more."""
        self.end_step(saving=False)
        orders = (*self._loads.values(), *self._hint_loads.values())
        loads = [load for each in orders for load in each or ()]
        with self.core.lock:
            if not self.core.lock.wait_for(lambda: all(map(Load.done, loads)), _COPY_SECONDS):
                raise RuntimeError("a copy to the device hangs, so its blocks cannot go")
        deadline = time.monotonic() + _SAVE_PATIENCE
        for save in filter(None, self._saves.values()):
            if not save.wait(max(deadline - time.monotonic(), 0)):
                save.stop()
                if not save.wait(_COPY_SECONDS):
                    raise RuntimeError("a copy from the device hangs, so its blocks cannot go")

    def take_finished_loads(self) -> tuple[set[str], set[str]]:
        """The requests that no load writes to any more, and those of them that lack a block."""
        finished = _take_finished(self._loads)
        return set(finished), {name for name, sound in finished.items() if not sound}

    def take_receipts(self) -> Receipts | None:
        numbers = [number for number, save in self._saves.items() if not save or save.done()]
        for number in numbers:
            del self._saves[number]
        hint_loads = list(_take_finished(self._hint_loads).items())
        return Receipts(numbers, hint_loads) if numbers or hint_loads else None

    def close(self) -> None:
        if self._core:
            self._core.flush(self._settings.drain_timeout)
            self._core.close()
            self._core = None
            self._arenas.clear()

    def _start_load(self, order: LoadOrder, priority: int) -> list[Load] | None:
        core, arena = self.core, self._arenas.get(order.boot_id)
        if not arena:
            return None
        copies = enumerate(order.copies[shard.namespace_id] for shard in core.shards)
        loads = [
            Load(core, arena, offsets, block_ids, group, priority=priority)
            for group, (offsets, block_ids) in copies
            if block_ids
        ]
        for load in loads:
            core.loader.wake(load)
        return loads

    def _namespaces(self) -> tuple[Namespace, ...]:
        return tuple(namespace_of(fields, self._private) for fields in self._fields.values())

    def _choose_service(self, spec: KVSpec, groups: list[Group]) -> Address | PrivateService:
        settings, first = self._settings, None
        if settings.service:
            return Address.parse(settings.service)
        if spec.rank == 0:
            # vLLM lays its groups over each other, in one pool.
            pool_bytes = spec.num_ranks * max(group.pool_bytes for group in groups)
            first = PrivateService(settings, private_host_memory(settings, pool_bytes))
            first.ensure_running()
        address = get_tp_group().broadcast_object(first and first.address, 0)
        shared: Address = get_pp_group().broadcast_object(address, 0)
        return first or shared


def _take_finished(orders: dict[str, list[Load] | None]) -> dict[str, bool]:
    """Remove the orders that have ended, and say of each whether all its blocks came."""
    finished = {
        name: loads is not None and not any(load.error for load in loads)
        for name, loads in orders.items()
        if all(load.done() for load in loads or ())
    }
    for name in finished:
        del orders[name]
    return finished
