"""The worker's half: it copies what the scheduler says, and never looks anything up."""

import logging
import socket
from typing import Any

from vllm.distributed.parallel_state import get_pp_group, get_tp_group

from kvstore.config import private_host_memory
from kvstore.core.address import Address
from kvstore.core.namespace import Namespace
from kvstore.core.spec import KVSpec
from kvstore.engine.groups import Group, make_groups
from kvstore.engine.private_service import PrivateService
from kvstore.engine.rank_store import RankStore
from kvstore.integrations.vllm.describe import describe_kv, describe_layout, paged_tensors
from kvstore.integrations.vllm.messages import Handshake, Receipts, Step, namespace_of
from kvstore.integrations.vllm.settings import RANDOM_SEED, Settings, engine_name
from kvstore.integrations.vllm.shapes import Shape, refusal

log = logging.getLogger(__name__)


class WorkerHalf:
    def __init__(
        self, vllm_config: Any, kv_cache_config: Any, settings: Settings, shapes: list[Shape]
    ) -> None:
        self._vllm_config, self._kv_cache_config = vllm_config, kv_cache_config
        self._settings = settings
        self._shapes = {number: shape for number, shape in enumerate(shapes) if shape.specs}
        if not self._shapes:
            raise refusal("one of its pipeline stages has no KV cache")
        self.store = RankStore()
        self._private: str | None = None
        # The step whose saves have not been started.
        self._step: Step | None = None

    def register(self, kv_caches: dict[str, Any]) -> None:
        vllm_config, settings = self._vllm_config, self._settings
        self.store.close()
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
        service = self._choose_service(spec, groups)
        self.store.open(spec, settings, name, groups, self._namespaces(), service)

    def handshake(self) -> Handshake:
        identity, address = self.store.core.identity, str(self.store.core.attachment.address)
        return Handshake(
            identity.engine, address, socket.gethostname(), identity.rank or 0, self._fields
        )

    def begin_step(self, step: Step) -> None:
        self.end_step()  # vLLM does not end every step on every pipeline stage.
        self._step = step
        self.store.arenas.step_began()
        if step.private != self._private:
            self._private = step.private
            self.store.core.move_to(self._namespaces())
        self.store.stop_saves(step.give_up)

    def start_loads(self, step: Step) -> None:
        for for_hint, tickets in ((False, step.loads), (True, step.hint_loads)):
            for name, ticket in tickets.items():
                self.store.load(name, ticket, for_hint)

    def end_step(self, saving: bool = True) -> None:
        step, self._step = self._step, None
        if step is None:
            return
        self.store.arenas.step_ended(step.planned_at)
        for order in step.saves:
            group = self._saved_groups.get(order.group) if saving else None
            self.store.save(order.receipt, order.span, order.block_ids, group)

    def take_receipts(self) -> Receipts | None:
        numbers, hint_loads = self.store.take_receipts(), self.store.take_loads(for_hint=True)
        return Receipts(numbers, list(hint_loads.items())) if numbers or hint_loads else None

    def close(self) -> None:
        self.store.close()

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
