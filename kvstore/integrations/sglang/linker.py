"""SGLang's linker interface, on a LockstepStore."""

import logging
import os
import socket
from collections import deque
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.unified_cache.unified_cache_linker import UnifiedCacheLinker
from sglang.srt.runtime_context import get_parallel

from kvstore.config.connector import ConnectorSettings
from kvstore.core.keys import Span
from kvstore.core.spec import KVSpec
from kvstore.engine.groups import Group, make_groups
from kvstore.engine.lockstep_store import LockstepStore, Saves
from kvstore.engine.placement import machine_of, service_of, this_place
from kvstore.integrations.sglang.chains import Chain
from kvstore.integrations.sglang.describe import Numbering, describe_kv
from kvstore.integrations.sglang.hooks import Hooks
from kvstore.integrations.sglang.pools import find_pools
from kvstore.integrations.sglang.requests import Requests
from kvstore.integrations.sglang.settings import (
    engine_name,
    read_settings,
    replicas_on_this_machine,
)
from kvstore.integrations.sglang.transfers import BlockIds, LayerCounter

log = logging.getLogger(__name__)


class KVStoreLinker(UnifiedCacheLinker):
    """SGLang builds one in each rank. `load` and `offload` must answer alike on all of them."""

    supported_load_modes = ("layer_wise",)

    def __init__(
        self,
        server_args: Any,
        params: Any,
        *,
        components: Any,
        extra_config: dict[str, Any],
        forward_stream: Any = None,
    ) -> None:
        self.forward_stream = forward_stream
        settings = read_settings(extra_config, params.page_size)
        self._hooks = hooks = Hooks.find(settings)
        pools = find_pools(params, hooks.cache)
        # By SGLang's name: the layer group's number, and the pool.
        self.pools = {pool.name: (number, pool) for number, pool in enumerate(pools)}
        self.publishes_inserted_kv = any(x.window or x.recurrent for x in pools)
        self._offloads: deque[Saves] = deque()
        self._last_offloaded: str | None = None
        numbering = Numbering(pools, hooks.runner.model_config.num_hidden_layers)
        self.layer_done_counter = LayerCounter(numbering)
        spec = hooks.spec = hooks.spec or describe_kv(hooks.runner, settings, pools, numbering)
        self.store = self._open(spec, settings, make_groups(spec, settings, numbering.layers, ""))
        self.requests = Requests(hooks, self.store)
        # The request whose pages are entering the radix cache.
        self.inserting: Chain | None = None
        attachment = self.store.core.attachment
        attachment.listener.forget = lambda *question: hooks.forgetting.questions.append(question)
        attachment.listener.on_attach = self.announce_adapters
        self.store.start()
        hooks.linker = self
        log.info(
            "kvstore: engine %r is set to use the service at %s, in namespace %s",
            self.store.core.identity.engine,
            attachment.address,
            ", ".join(each.id for each in self.store.core.identity.namespaces),
        )

    def lookup(self, rid: str, transfers: list[Any]) -> list[int]:
        """It never waits: the request has been put off until its hit was pinned."""
        hashes = next(each.keys for each in transfers if each.name == PoolName.KV)
        pages = self.requests.hit(rid, hashes)
        return [pages] if 0 < pages <= len(hashes) else []

    def load(self, rid: str, transfers: list[Any]) -> bool:
        blocks = {}
        for group, hashes, block_ids in self._read(transfers):
            start = self.requests.position(rid, hashes)
            assert start is not None, "SGLang loads only what it has looked up"
            blocks[group] = start, block_ids
        self.requests.note_load(rid, max((len(each.keys) for each in transfers), default=0))
        self.store.queue_load(rid, blocks)
        return True

    def cancel_queued_load(self, rid: str) -> bool:
        return self.store.cancel_load(rid)

    def start_layer_wise_loading(self) -> int:
        batch = self.store.start_loads()
        return self.layer_done_counter.add(batch) if batch else -1

    def finish_layer_wise_loading(self, counter_index: int) -> bool:
        batch = self.layer_done_counter.batches.pop(counter_index, None)
        return not batch or self.store.finish_loads(batch)

    def offload(self, transfers: list[Any], session_id: str | None = None) -> bool:
        """One that saves nothing is reported as failed, so SGLang offers its pages again later."""
        self._offloads.append(self.store.save(self._blocks_to_save(transfers)))
        self._last_offloaded = _last_hash(transfers)
        return True

    def publish_inserted_kv(self, transfers: list[Any]) -> Saves | None:
        """A prefix that turns out to be shared gets its window or state only after its offload."""
        offloaded, self._last_offloaded = self._last_offloaded, None
        late = [each for each in transfers if each.name != PoolName.KV]
        if not late or offloaded == _last_hash(transfers):
            return None
        return self.store.save(self._blocks_to_save(late))

    def num_completed_offloads(self) -> int:
        return sum(1 for _ in takewhile(Saves.done, self._offloads))

    def pop_completed_offload(self) -> bool:
        return self._offloads.popleft().is_whole

    def reset(self) -> None:
        self.store.forget_copies()
        self._offloads.clear()
        self.layer_done_counter.batches.clear()
        self.requests.start_over()

    def close(self) -> None:
        self._hooks.linker = None
        self.store.close()

    def announce_adapters(self) -> None:
        core = self.store.core
        with core.lock:
            self._hooks.adapters.announce(core.attachment.adapters.add)

    def _open(
        self, spec: KVSpec, settings: ConnectorSettings, groups: Sequence[Group]
    ) -> LockstepStore:
        hooks, rank = self._hooks, spec.rank
        machine = machine_of(rank, hooks.gather(this_place(get_parallel().node_rank)))
        name = hooks.gather(settings.name or f"{socket.gethostname()}-{os.getpid()}")[0]
        service = service_of(
            rank,
            machine,
            settings,
            sum(group.pool_bytes for group in groups),
            replicas_on_this_machine(),
            lambda own: hooks.gather(own)[machine.ranks[0]],
        )
        name, weights = engine_name(name, machine.number), hooks.updates.weights
        return LockstepStore(spec, settings, name, groups, service, machine, weights, hooks.least)

    def _read(self, transfers: list[Any]) -> list[tuple[int, list[str], BlockIds]]:
        """Each layer group's hashes and device blocks. A pool without layers has no group."""
        parts = []
        for transfer in transfers:
            if transfer.name in self.pools and transfer.keys:
                group, pool = self.pools[transfer.name]
                parts.append((group, transfer.keys, BlockIds(transfer.device_indices, pool.slots)))
        ready = self.record_transfer_ready()
        for _, _, block_ids in parts:
            block_ids.ready = ready
        return parts

    def _blocks_to_save(self, transfers: list[Any]) -> dict[int, tuple[Span, BlockIds]] | None:
        self.store.follow_weights()
        chain = self.inserting
        if chain is None or self._hooks.updates.has_stale_kv or not self.store.can_save:
            return None
        if not self.requests.may_cache(chain) or (chain.adapter and chain.adapter.is_mixed):
            return None
        blocks = {}
        for group, hashes, block_ids in self._read(transfers):
            if (start := chain.position(hashes)) is None:
                return None
            blocks[group] = chain.span(start, start + len(hashes)), block_ids
        return blocks


def _last_hash(transfers: list[Any]) -> str | None:
    return next((each.keys[-1] for each in transfers if each.keys), None)
