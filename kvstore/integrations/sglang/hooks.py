"""Every use of SGLang's scheduler and radix cache that is outside the linker's interface.

That interface looks a prefix up on the scheduler's thread, when the request's turn has come. So
we also listen for a request's arrival, and put it off while its blocks are on their way.
"""

import inspect
import itertools
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch.distributed
from sglang.srt.managers import io_struct as io
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.scheduler_components.request_list import ListKind
from sglang.srt.mem_cache.base_prefix_cache import EvictParams, MatchPrefixParams
from sglang.srt.mem_cache.unified_cache.linker_attachment import LinkerAttachment
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang.srt.runtime_context import get_parallel

from kvstore.config.connector import ConnectorSettings
from kvstore.core.session import Forgotten
from kvstore.integrations.sglang.chains import Adapters
from kvstore.integrations.sglang.forgetting import Forgetting
from kvstore.integrations.sglang.pools import refusal
from kvstore.integrations.sglang.updates import Updates

if TYPE_CHECKING:
    from kvstore.integrations.sglang.linker import KVStoreLinker

_QUEUES = ListKind.WAITING, ListKind.PD_BOOTSTRAP
# SGLang refuses these while a save is running.
_NEED_IDLE = (
    io.CheckpointReqInput,
    io.FlushCacheReqInput,
    io.ReleaseMemoryOccupationReqInput,
    io.UpdateCacheLinkerReqInput,
)
# With several ranks, a poll is a collective call.
_DECODE_STEPS_A_POLL = 16
# A prefix that stays on the device is offered again this often, in case the tiers have lost it.
_OFFER_SECONDS = 60.0
_ADAPTER_LOADS = io.LoadLoRAAdapterReqInput, io.LoadLoRAAdapterFromTensorsReqInput


class Hooks:
    """It outlives a linker that is detached, so that the next one knows of every update."""

    def __init__(self, scheduler: Any, cache: Any, settings: ConnectorSettings) -> None:
        self._scheduler, self.cache = scheduler, cache
        self.runner = scheduler.tp_worker.model_runner
        self.linker: KVStoreLinker | None = None
        nonce = self.gather(secrets.token_hex(8))[0]
        self.updates, self.forgetting = Updates(settings, nonce), Forgetting(nonce)
        self._steps, self._destination = itertools.count(), object()
        self._offer_again_at = 0.0
        self.adapters = Adapters(self.runner)
        # What the first linker made of the model's files, which may have changed since.
        self.spec: Any = None
        _wrap(scheduler, "init_request_dispatcher", self._wrap_dispatcher)
        _wrap(scheduler, "_prefetch_kvcache", self._arrive)
        _wrap(cache, "check_prefetch_progress", self._is_ready)
        _wrap(cache, "check_hicache_events", self._step)
        _wrap(cache, "_linker_offload_skip_prefix", self._inserting)
        _wrap(cache, "evict_for_alloc", self._evict)
        _wrap(cache, "reset", self._flush)

    @classmethod
    def find(cls, settings: ConnectorSettings) -> "Hooks":
        """SGLang gives a linker neither its scheduler nor its cache, but both are our callers."""
        callers = [each.frame.f_locals.get("self") for each in inspect.stack(0)]
        scheduler = next((each for each in callers if isinstance(each, Scheduler)), None)
        owner = next((each for each in callers if isinstance(each, LinkerAttachment)), None)
        if not (scheduler and owner):
            raise refusal("this release does not build its linker from its scheduler")
        if not hasattr(scheduler, "kvstore_hooks"):
            scheduler.kvstore_hooks = cls(scheduler, owner._cache, settings)
        hooks: Hooks = scheduler.kvstore_hooks
        return hooks

    def gather(self, item: Any) -> list[Any]:
        """Each rank's item, among those that hold one request's KV."""
        group = get_parallel().attn_tp_group
        items = [item] * group.world_size
        if len(items) > 1:
            torch.distributed.all_gather_object(items, item, group=group.cpu_group)
        return items

    def least(self, numbers: list[int]) -> list[int]:
        tensor = torch.tensor(numbers, dtype=torch.int)
        self.cache._all_reduce_attn_groups(tensor, torch.distributed.ReduceOp.MIN)
        return tensor.tolist()

    def pages_on_device(self, key: Any) -> int:
        match = self.cache.match_prefix(MatchPrefixParams(key=key))
        return int(match.device_prefix_len // self.cache.page_size)

    @staticmethod
    def is_queued(request: Any) -> bool:
        return request.owner_list is not None and request.owner_list.kind in _QUEUES

    @staticmethod
    def tokens_to_match(request: Any) -> tuple[Sequence[int], int]:
        """Its tokens, and how many of them SGLang would take from a cache."""
        request.refresh_fill_ids()
        tokens = request.full_untruncated_fill_ids
        is_plain = request.positional_embed_overrides is None
        return tokens, request._compute_max_prefix_len(len(tokens)) if is_plain else 0

    def priority_of(self, request: Any) -> int:
        """Lower goes first."""
        priority = int(request.priority or 0) if self._scheduler.enable_priority_scheduling else 0
        return priority if self._scheduler.schedule_low_priority_values_first else -priority

    @property
    def has_nothing_to_run(self) -> bool:
        return bool(self._scheduler.last_batch is None)

    @property
    def is_short_of_pages(self) -> bool:
        """Whether the last step turned a request away for that."""
        return bool(self._scheduler.prefill_admission_no_token and self._scheduler.waiting_queue)

    @property
    def _has_locked_pages(self) -> bool:
        """For saves. It is the same on every rank."""
        flow = self.cache.linker
        return bool(self.linker and (flow.pending_offloads or flow.pending_publications))

    def _arrive(
        self, original: Callable[..., None], request: Any, *more: Any, **named: Any
    ) -> None:
        self.adapters.note_request(request)
        self.forgetting.note_request(request)
        if self.linker:
            self.linker.requests.arrive(request)
        original(request, *more, **named)

    def _is_ready(self, original: Callable[[Any], bool], handle: Any) -> bool:
        return (not self.linker or self.linker.requests.is_ready(handle.rid)) and original(handle)

    def _step(self, original: Callable[[], None]) -> None:
        original()
        if not (linker := self.linker):
            return
        linker.requests.step()
        batch = self._scheduler.last_batch
        is_decoding = batch is not None and batch.forward_mode.is_decode()
        if not (next(self._steps) % _DECODE_STEPS_A_POLL and is_decoding):
            self._hear_news(linker)
        if self.forgetting.have_earlier_requests_ended():
            self._evict_all()

    def _hear_news(self, linker: "KVStoreLinker") -> None:
        """What one rank has heard from its service, all must act on in the same step."""
        questions, destination = self.forgetting.questions, linker.store.destination
        has_moved = destination != self._destination or time.monotonic() > self._offer_again_at
        own = bool(questions), has_moved
        nobody_is_asked, nobody_has_moved = self.least([not each for each in own])
        if not nobody_has_moved:
            self._destination, self._offer_again_at = destination, time.monotonic() + _OFFER_SECONDS
            # This wipes SGLang's notes of which pages we have, so that it offers them again.
            for is_on in (False, True):
                self.cache.tree_core.enable_external_cache_linker = is_on
        if not nobody_is_asked:
            heard = [questions.popleft() for _ in range(len(questions))]
            asked = itertools.chain(*self.gather([what for what, _ in heard]))
            live = itertools.chain(*self._scheduler.request_lists().values())
            blocks = 0
            if self.forgetting.begin(asked, live):
                linker.requests.start_over()
                blocks = self._evict_all()
            for _, tell in heard:
                tell(Forgotten(blocks if get_parallel().attn_tp_rank == 0 else 0))

    def _evict_all(self) -> int:
        self._finish_saves()
        evicted = self.cache.evict(EvictParams(num_tokens=self.cache.full_evictable_size()))
        return int(evicted.num_tokens_evicted // self.cache.page_size)

    @contextmanager
    def _inserting(self, original: Any, req: Any, token_ids: Sequence[int]) -> Iterator[None]:
        """An offload names only hashes. The request tells their parent, salt and adapter."""
        with original(req, token_ids):
            if linker := self.linker:
                linker.inserting = linker.requests.chain(req, token_ids)
            try:
                yield
            finally:
                if linker:
                    linker.inserting = None

    def _evict(self, original: Callable[[Any], Any], demand: Any) -> Any:
        """Pages that are being saved are locked. SGLang would abort a request for lack of them."""
        cache, result = self.cache, original(demand)
        if self._has_locked_pages:
            wanted = cache._demand_by_type(demand).items()
            if any(count and count > cache._pool_available(kind) for kind, count in wanted):
                self._finish_saves()
                result.add(original(demand))
        return result

    def _flush(self, original: Callable[[], None]) -> None:
        original()
        self.updates.note_flush()
        self.adapters.note_flush()

    def _wrap_dispatcher(self, original: Callable[[], None]) -> None:
        original()
        _wrap(self._scheduler, "_request_dispatcher", self._dispatch)

    def _dispatch(self, original: Callable[[Any], Any], request: Any) -> Any:
        changes_weights = self.updates.changes_weights(request)
        if changes_weights or isinstance(request, _NEED_IDLE):
            self._finish_saves()
        if changes_weights:
            self.updates.begin()
        answer = original(request)
        if changes_weights:
            (succeeded,) = self.least([getattr(answer, "success", True)])
            self.updates.end(request, bool(succeeded), self._holds_kv())
        elif isinstance(request, io.UpdateWeightVersionReqInput):
            self.updates.follow_version()
        elif isinstance(request, _ADAPTER_LOADS) and answer.success:
            self.adapters.note_load(request.lora_id, isinstance(request, _ADAPTER_LOADS[0]))
            if self.linker:
                self.linker.announce_adapters()
        return answer

    def _holds_kv(self) -> bool:
        cached = self.cache.full_evictable_size() + self.cache.full_protected_size()
        return bool(cached or not self._scheduler.is_fully_idle(ignore_waiting=True))

    def _finish_saves(self) -> None:
        if self.linker and self._has_locked_pages:
            self.linker.store.finish_saves()
            UnifiedRadixCache.check_hicache_events(self.cache)  # It unlocks them.


def _wrap(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    """On this object alone. The hook's first argument is what it stands in for."""
    if not hasattr(owner, name):
        raise refusal(f"this release's {type(owner).__name__} has no {name}")
    setattr(owner, name, partial(hook, getattr(owner, name)))
