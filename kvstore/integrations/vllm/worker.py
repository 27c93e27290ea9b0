"""The worker's half: it copies what the scheduler says, and never looks anything up."""

import logging
import socket
from typing import Any

from vllm.distributed.parallel_state import get_pp_group, get_tp_group

from kvstore.core.namespace import Namespace
from kvstore.core.spec import KVSpec
from kvstore.engine.groups import make_groups
from kvstore.engine.rank_store import RankStore
from kvstore.integrations.vllm.describe import describe_kv, describe_layout
from kvstore.integrations.vllm.messages import Handshake, Receipts, Step
from kvstore.integrations.vllm.pages import page_orders, paged_tensors
from kvstore.integrations.vllm.placement import Placement
from kvstore.integrations.vllm.settings import RANDOM_SEED, Settings, engine_name
from kvstore.integrations.vllm.shapes import Shape, refusal

log = logging.getLogger(__name__)


class WorkerHalf:
    def __init__(
        self, vllm_config: Any, kv_cache_config: Any, settings: Settings, shapes: list[Shape]
    ) -> None:
        self._vllm_config, self._kv_cache_config = vllm_config, kv_cache_config
        self._settings = settings
        self._looks_inside_pages = bool(settings.store_tp_size) or settings.offload_dtype != "auto"
        # Each with vLLM's number for its group.
        self._shapes = [
            (number, part)
            for number, shape in enumerate(shapes)
            for part in (shape.by_kind_of_page() if self._looks_inside_pages else [shape])
            if part.specs
        ]
        if not self._shapes:
            raise refusal("one of its pipeline stages has no KV cache")
        self.store = RankStore()
        self._spec: KVSpec | None = None
        self._placement: Placement | None = None
        self._weights_fields: dict[str, str] = {}
        # The step whose saves have not been started.
        self._step: Step | None = None

    def register(self, kv_caches: dict[str, Any]) -> None:
        vllm_config, settings = self._vllm_config, self._settings
        self.store.close()
        numbers, shapes = [number for number, _ in self._shapes], [each for _, each in self._shapes]
        layers = paged_tensors(shapes, kv_caches)
        layout = describe_layout(self._kv_cache_config, layers[0].device)
        ranks = get_tp_group().rank_in_group, get_pp_group().rank_in_group
        # The scheduler keeps the first names, even if the files have changed since.
        spec = self._spec = self._spec or describe_kv(
            vllm_config, settings, shapes, layout, layers[0].device, *ranks
        )
        orders = page_orders(vllm_config, shapes, settings) if self._looks_inside_pages else []
        groups = make_groups(spec, settings, layers, layout, orders=orders)
        if not self._placement:
            # vLLM lays its groups over each other, in one pool.
            pool_bytes = max(
                sum(each.pool_bytes for each in groups if numbers[each.number] == number)
                for number in numbers
            )
            talk, parallel = (get_tp_group(), get_pp_group()), vllm_config.parallel_config
            name = engine_name(vllm_config, settings)
            self._placement = Placement(parallel, talk, settings, name, spec.rank, pool_bytes)
        name, private = self._placement.engine_name, {}
        if settings.hash_seed == RANDOM_SEED:
            private = {"private": name}
            log.warning(
                "vLLM's hash seed is random, so no other replica and no restart can hit this"
                " engine's blocks: set PYTHONHASHSEED, or use a sha256 algorithm"
            )
        self._fields = [(numbers[each.number], dict(each.fields) | private) for each in groups]
        place = self._placement.service, self._placement.machine
        # With async scheduling, one more than the pipeline has stages.
        self.store.open(spec, settings, name, groups, self._namespaces(), *place, spec.pp_size + 1)

    def handshake(self) -> Handshake:
        assert self._placement
        identity, address = self.store.core.identity, str(self.store.core.attachment.address)
        machine, relay = self._placement.machine, self._placement.relay
        ours = identity.engine, address, socket.gethostname(), identity.rank or 0, self._fields
        return Handshake(*ours, machine.number, relay.address if relay else None)

    def begin_step(self, step: Step) -> None:
        self.end_step()  # vLLM does not end every step on every pipeline stage.
        self._step = step
        self.store.arenas.step_began()
        self.store.fence.begin_step(step.steps_with_kv, step.forgotten)
        if step.weights_fields != self._weights_fields:
            self._weights_fields = step.weights_fields
            self.store.core.move_to(self._namespaces())
        if self._placement and (relay := self._placement.relay):
            relay.end_sessions_before(step.oldest_sessions[self._placement.machine.number])
        self.store.stop_saves(step.give_up)

    def start_loads(self, step: Step) -> None:
        for for_hint, tickets in ((False, step.loads), (True, step.hint_loads)):
            for name, ticket in tickets.items():
                self.store.load(name, ticket, for_hint)

    def end_step(self, saving: bool = True) -> None:
        step, self._step = self._step, None
        if step is None:
            return
        self.store.arenas.step_ended()
        for order in step.saves:
            shards = [at for at, (group, _) in enumerate(self._fields) if group == order.group]
            self.store.save(order.receipt, order.span, order.block_ids, shards if saving else [])

    def take_receipts(self) -> Receipts | None:
        numbers, hint_loads = self.store.take_receipts(), self.store.take_loads(for_hint=True)
        awaited = self.store.fence.awaited()
        if not (numbers or hint_loads or awaited):
            return None
        return Receipts(numbers, list(hint_loads.items()), [awaited] if awaited else [])

    def close(self) -> None:
        self.store.close()
        if self._placement:
            self._placement.close()

    def _namespaces(self) -> tuple[Namespace, ...]:
        return tuple(Namespace(fields | self._weights_fields) for _, fields in self._fields)
