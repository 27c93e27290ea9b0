"""The scheduler's half: it decides what is loaded and saved, and holds the leases."""

import logging
import socket
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from kvstore.client.tunnel import Tunnel
from kvstore.core.address import Address
from kvstore.core.advice import Outlook
from kvstore.core.errors import ConfigError
from kvstore.core.keys import Span
from kvstore.core.namespace import Namespace
from kvstore.core.reach import ceil_div
from kvstore.core.session import Identity
from kvstore.engine.admission import Admission, Waiting
from kvstore.engine.device_hints import DeviceHints
from kvstore.engine.erasures import Erased
from kvstore.engine.machines import Machines
from kvstore.engine.pace import LEAST_WAIT, Pace
from kvstore.engine.shards import Shards, Ticket
from kvstore.integrations.vllm.adapters import Adapters
from kvstore.integrations.vllm.advice import prompt_of, read_request_advice
from kvstore.integrations.vllm.engine_loop import EngineLoop
from kvstore.integrations.vllm.events import Events
from kvstore.integrations.vllm.forgetting import Forgetter
from kvstore.integrations.vllm.hint_blocks import HintBlocks
from kvstore.integrations.vllm.messages import Handshake, Step
from kvstore.integrations.vllm.pins import Pins, allocated_ids
from kvstore.integrations.vllm.prefix_cache import Copy, PrefixCache
from kvstore.integrations.vllm.saves import Saves
from kvstore.integrations.vllm.settings import Settings
from kvstore.integrations.vllm.shapes import Shape, why_uncacheable
from kvstore.integrations.vllm.tracked import Tracked
from kvstore.integrations.vllm.weights_name import WeightsName
from kvstore_workers.timers import Timers

log = logging.getLogger(__name__)

_ADAPTER_SECONDS = 1.0
# However many hints it could join in turn, a request then loads its blocks itself.
_JOIN_SECONDS = 5.0
# What releases of vLLM call a request that must compute its whole prompt.
_SKIPS = ("skip_reading_prefix_cache", "skip_reading_external_kv")


class SchedulerHalf:
    def __init__(self, vllm_config: Any, settings: Settings, shapes: list[Shape]) -> None:
        self._vllm_config, self._settings, self._shapes = vllm_config, settings, shapes
        self._size = settings.block_size
        self._loads_on = vllm_config.kv_transfer_config.is_kv_consumer
        self._saves_on = vllm_config.kv_transfer_config.is_kv_producer
        if cause := why_uncacheable(vllm_config):
            log.warning("kvstore neither loads nor saves for this engine: %s", cause)
            self._loads_on = self._saves_on = False
        self._warned: set[str] = set()
        self._pace = Pace(
            settings.prefetch_timeout, "prefetch_timeout" in settings.model_fields_set
        )
        self._adapters = Adapters(self._announce_adapter, sampled=settings.legacy_names)
        self._lock = threading.Condition()
        self._attachment: Machines | None = None
        self._requests: dict[str, Tracked] = {}
        # Each with its request, and the keys that are being copied.
        self._loading: dict[str, tuple[Waiting, Any, range]] = {}
        self._loads: dict[str, Ticket] = {}
        # A request that vLLM has been answered about in this step, and has not admitted.
        self._turned_away: Any = None
        self._short_of_blocks = self._has_siblings = False
        self.events: Events | None = None

    def bind(self, manager: Any) -> None:
        self._manager, self._loop = manager, EngineLoop()
        self._loop.watch_adapters(self._adapters.note)
        self._weights = WeightsName(self._settings, manager, self._loop, self._reset, self._move)
        pins = Pins(manager.block_pool, self._on_cache_emptied)
        speculates = self._vllm_config.speculative_config is not None
        self.saves = saves = Saves(manager, pins, self._shapes, self._size, speculates)
        self._forgetter = Forgetter(manager.block_pool, pins, saves, self._loop, self._on_erased)
        self._tenants, share = self._forgetter.tenants, self._settings.device_hint_share
        self._hint_blocks = HintBlocks(manager, pins, self._tenants, share)

    def attach(self, ranks: list[Handshake]) -> None:
        if self._attachment:  # vLLM shakes hands again after each sleep.
            return
        self._ranks = ranks = sorted(ranks, key=lambda rank: rank.rank)
        if ranks[0].machine != socket.gethostname():
            raise ConfigError(
                f"kvstore needs the first rank on the scheduler's machine, not {ranks[0].machine}"
            )
        takes_hints = self._loads_on and self._manager.enable_caching and self._loop.is_known
        takes_hints &= self._settings.enable_prefix_caching
        identity = Identity(ranks[0].engine, len(ranks), has_device_pool=takes_hints)
        address = Address.parse(ranks[0].service)
        self._timers = timers = Timers("kvstore-hints")
        tunnels = [Tunnel(rank.relay) for rank in ranks if rank.relay]
        self._machines = [rank.machine_number for rank in ranks]
        self._attachment = attachment = Machines(
            self._settings, identity, address, tunnels, self._machines, self._lock, timers
        )
        self._loop.publish_address(identity.engine, str(address))
        events = self._vllm_config.kv_events_config
        if events and events.enable_kv_cache_events:
            lookahead = self._vllm_config.num_hash_lookahead_tokens
            kinds = self._manager.kv_cache_event_metadata
            self.events = Events(attachment, self._shapes, kinds, lookahead, self._loop.wake)
        self._cache = PrefixCache(
            self._hint_blocks, self._loop, self._adapters, self.events, self._lock, timers, self
        )
        self._hints = DeviceHints(self._cache, self._lock, timers, attachment.counts)
        listener = self._hints.listener
        listener.name_weights, listener.forget = self._weights.name, self._forgetter.forget
        listener.on_attach, listener.on_evicted = self._adapters.announce_again, self._on_evicted
        listener.on_close = self._loop.wake  # To tell routers that the host's blocks are gone.
        listener.count_device = self._count_device
        self._admission = Admission(attachment, self._pace, self._settings.max_promised)
        self._use_namespaces()
        ids = ", ".join(dict.fromkeys(each.id for each in self._shards.namespaces))
        log.info(
            "engine %r is set to use the service at %s, namespaces %s",
            identity.engine,
            address,
            ids,
        )
        attachment.start(listener)

    def attach_beside_others(self, handshake: Callable[[Any], Handshake]) -> None:
        """Under a MultiConnector. `handshake` is run in each worker."""
        self._has_siblings = True
        if not self._attachment:
            self.attach(self._loop.ask_workers(handshake))

    def arrive(self, request: Any) -> None:
        self._forgetter.carry_out()
        self._follow_weights()
        tracked = self._track(request)
        if self._can_load(tracked) and not self._awaits_adapter(tracked):
            find = self._manager.coordinator.find_longest_cache_hit
            on_device = find(request.block_hashes, request.num_tokens - 1)[1] // self._size
            self._want(tracked, on_device - on_device % self._shards.unit)

    def match(self, request: Any, computed_tokens: int) -> int | None:
        """Tokens past `computed_tokens` that every rank can load, or None to be asked again."""
        tracked = self._track(request)
        tracked.asked_at = tracked.asked_at or time.monotonic()
        if not self._loads:  # So a request that waited out a pause runs under the new name.
            self._follow_weights()
        tokens = self._match(tracked, computed_tokens)
        self._turned_away = None if tokens is None else request
        return tokens

    def allocated(self, request: Any, blocks: Any, external_tokens: int) -> None:
        request_id, self._turned_away = request.request_id, None
        self._hint_blocks.mark_used(request.block_hashes, blocks.blocks)
        self._tenants.note_hit(request, blocks.blocks)
        self._hints.mark_used(request.block_hashes)
        tracked = self._requests[request_id]
        tracked.loaded += external_tokens
        if tracked.revision:
            self._adapters.mark_cached(request.lora_request, tracked.revision)
        if not external_tokens:
            self._admission.drop(request_id)
            return
        local = tracked.local
        keys = range(local, local + ceil_div(external_tokens, self._size))
        waiting = self._admission.detach(request_id)
        self._loading[request_id] = waiting, request, keys
        tracked.from_below, tracked.load_began = self.tokens_from_below(request), time.monotonic()
        assert waiting.lease
        ids = partial(allocated_ids, blocks.blocks)
        self._loads[request_id] = self._shards.ticket(waiting.lease, waiting.start, keys, ids)
        if self.events:
            self.events.loaded(request, waiting.start, waiting.span.cut(0, waiting.hit))

    def tokens_from_below(self, request: Any) -> tuple[int, int]:
        """Those that were not in host memory, and how many of them were on disk."""
        if not (loading := self._loading.get(request.request_id)):
            return 0, 0
        return loading[0].from_remote * self._size, loading[0].from_disk * self._size

    def make_way(self) -> bool:
        """vLLM is out of blocks. True if some that we hold will soon be free."""
        self._short_of_blocks = True
        return self.saves.make_way() or self._cache.has_loans

    def needs_a_step(self) -> bool:
        self._forgetter.carry_out()
        has_events = self._forgetter.has_events or (self.events and self.events.pending)
        has_news = self._weights.workers_lag or has_events
        has_news = has_news and not self._loop.is_resting
        return self._cache.needs_a_step() or self.saves.pending or bool(has_news)

    def loads(self) -> list[Copy]:
        return [Copy(request.block_hashes, keys) for _, request, keys in self._loading.values()]

    def blocks_to_spare(self) -> int:
        """What requests are about to need, or all the blocks if a running one found none."""
        if self._short_of_blocks:
            return len(self._manager.block_pool.blocks)
        requests = [each.request for each in self._requests.values() if each.running]
        requests += [request for _, request, _ in self._loading.values()]
        requests += [self._turned_away] if self._turned_away else []
        left = [max(each.num_tokens - each.num_computed_tokens, 0) for each in requests]
        return sum(tokens // shape.block_size + 1 for tokens in left for shape in self._shapes)

    def plan_step(self, output: Any) -> Step:
        with self._forgetter.planning():
            return self._plan_step(output)

    def _plan_step(self, output: Any) -> Step:
        assert self._attachment
        now, saves = time.monotonic(), self.saves
        for request_id in output.preempted_req_ids or ():
            saves.end(request_id, has_blocks=False)
        for request_id in output.num_scheduled_tokens:
            tracked = self._requests[request_id]
            request = tracked.request
            if not tracked.running:
                tracked.running = True
                tracked.prefill = now, request.num_tokens - request.num_computed_tokens
                tracked.report(self._attachment.usage, self._pace, self._size, self._has_siblings)
                is_old = tracked.stale or self._tenants.is_erased(request)
                if self._saves_on and not (is_old or self._hit_is_doubtful(tracked)):
                    saves.begin(request, partial(self._span, tracked))
            tracked.time_prefill(self._pace)
        if self._turned_away:
            saves.make_way()
        saves.advance(output)
        self._admission.end_step()
        loads, self._loads = self._loads, {}
        hint_loads = self._cache.plan_step()
        self._turned_away, self._short_of_blocks = None, False
        names = self._weights.tell_workers(), self._attachment.oldest_sessions
        fence = self._forgetter.confirm(bool(output.num_scheduled_tokens or loads or hint_loads))
        step = Step(*names, loads, hint_loads, saves.take_orders(), saves.overdue(), *fence)
        self._follow_weights()  # Not before, since this step's tickets name the old namespaces.
        return step

    def hear(self, output: Any) -> None:
        for request_id in output.finished_recving or ():
            if loading := self._loading.pop(request_id, None):
                self._admission.release(loading[0])
                self._cache.copy_ended()
                if tracked := self._requests.get(request_id):
                    tracked.load_seconds = time.monotonic() - tracked.load_began
        for request_id in output.failed_recving:
            # If vLLM is set to recompute, it asks about the request again.
            if tracked := self._requests.get(request_id):
                tracked.load_failed = True
        receipts = output.kv_connector_worker_meta
        for receipt in receipts.numbers if receipts else ():
            if (saved := self.saves.hear(receipt, len(self._ranks))) and self.events:
                self.events.saved(saved.request, saved.order.group, saved.first, saved.order.span)
        for name, sound in receipts.hint_loads if receipts else ():
            self._cache.hear(name, sound)
        self._forgetter.hear(receipts.awaited if receipts else ())

    def finish(self, request: Any) -> None:
        self._admission.drop(request.request_id)
        self.saves.end(request.request_id, has_blocks=True)
        if tracked := self._requests.pop(request.request_id, None):
            tracked.time_prefill(self._pace)
            has_advice = request.kv_transfer_params or request.kv_hints
            # Advice would leave an erased tenant's prompt with the service.
            if has_advice and not self._tenants.is_erased(request):
                self._advise(tracked)

    def reset(self) -> None:
        """The weights may have changed. Others still use the old blocks, so none is deleted."""
        self._weights.warn_of_reset()
        self._reset()

    def _reset(self) -> None:
        fixed = self._settings.fixed_weights
        # Whatever the weights, a sleep may discard the device's blocks before the next step.
        self.saves.forget(runs_too=not fixed)
        self._cache.reset()
        if fixed:
            return
        self._weights.drop_name()
        self._follow_weights()

    def close(self) -> None:
        if self._attachment:
            self._attachment.close()
            self._timers.close()
        self._adapters.close()

    def _match(self, tracked: Tracked, computed_tokens: int) -> int | None:
        request = tracked.request
        tracked.running = tracked.stale = False  # vLLM asks only about a request with no KV.
        tracked.loaded = 0
        local = tracked.local = computed_tokens // self._size
        waiting = self._admission.get(request.request_id)
        if waiting and (waiting.start + len(waiting.span)) * self._size >= request.num_tokens:
            # NixlConnector cuts a prompt that another engine will decode, after we have seen it.
            self._admission.drop(request.request_id)
            waiting = None
        if waiting is None or waiting.start > local:  # Preempted, or its device hit has shrunk.
            if self._awaits_adapter(tracked):
                return None if time.monotonic() - tracked.arrived < _ADAPTER_SECONDS else 0
            if not self._can_load(tracked):
                return 0
            waiting = self._want(tracked, local)
        if waiting.start + len(waiting.span) <= local:
            return 0
        ready = self._admission.ready(waiting)
        if ready is None:
            return None
        keys = max(waiting.start + ready - local, 0)
        return None if keys and self._joins_a_hint(tracked) else keys * self._size

    def _advise(self, tracked: Tracked) -> None:
        """Pass on what a finished request says of its conversation's future."""
        assert self._attachment
        request, found = tracked.request, read_request_advice(tracked.request)
        if found.problems:
            with self._lock:
                self._attachment.counts["ignored_advice"] += len(found.problems)
            self._warn_once(
                "a request's advice is ignored, and counted from now on", found.problems[0]
            )
        stop = min(request.num_computed_tokens, request.num_tokens - 1) // self._size
        span = self._span(tracked, 0, stop - stop % self._shards.unit) or Span([])
        # What is retained is used at any time, which LRU ranks well.
        if span.keys and found.advice and found.advice.outlook is not Outlook.RETAINED:
            self._hint_blocks.advise(found.advice, request, len(span), self._size)
        if (link := self._attachment.link) and (found.advice or found.released):
            # Only KV events need the tokens, and they cannot describe the last block's lookahead.
            with_tokens = bool(self.events) and not self._vllm_config.num_hash_lookahead_tokens
            revision = tracked.revision.result() if tracked.revision and span.keys else None
            prompt = prompt_of(request, len(span), revision, with_tokens)
            link.advise(
                span, found.advice if span.keys else None, prompt, found.names, found.released
            )

    def _joins_a_hint(self, tracked: Tracked) -> bool:
        """It waits for a hint's copy of its next blocks, and then hits vLLM's own cache."""
        now = time.monotonic()
        tracked.ready_at = tracked.ready_at or now
        waited, hashes = now - tracked.ready_at, tracked.request.block_hashes
        # A hint that shares the request's reads hears of them at about the same time.
        patient = waited < LEAST_WAIT
        return waited < _JOIN_SECONDS and self._cache.will_bring(hashes, tracked.local, patient)

    def _hit_is_doubtful(self, tracked: Tracked) -> bool:
        """Whether it starts from blocks that other weights, or its adapter's, may have left."""
        request = tracked.request
        has_own_hit = request.num_computed_tokens > tracked.loaded
        if has_own_hit and self._weights.has_unnamed_blocks:
            self._warn_once(
                "the weights were named while requests ran. Those that hit vLLM's own cache are not"
                " saved until the engine has been idle: pause it for the next update"
            )
            return True
        if not (tracked.revision and has_own_hit and self._adapters.is_mixed(request.lora_request)):
            return False
        self._warn_once(
            f"adapter {request.lora_request.lora_name!r} was reloaded with other weights, and vLLM"
            " may serve the old ones' blocks. Requests that hit those are not saved: reset vLLM's"
            " prefix cache"
        )
        return True

    def _warn_once(self, message: str, example: str = "") -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning("%s%s", message, example and f": {example}")

    def _on_evicted(self, keys: list[bytes], on_disk: bool) -> None:
        if self.events:
            self.events.on_evicted(keys, on_disk)

    def _on_erased(self, erased: Erased, blocks: list[Any]) -> None:
        self._hint_blocks.discard(blocks)
        self._cache.forget(erased)
        self._hints.forget(erased)

    def _count_device(self, keys: Iterator[bytes]) -> int:
        return 0 if self._forgetter.is_due else self._hint_blocks.count(list(keys), self._shards)

    def _on_cache_emptied(self) -> None:
        self._weights.has_unnamed_blocks = False
        self._hint_blocks.forget()
        self._adapters.forget_cached()
        self._cache.reset()
        if self.events:  # vLLM has told routers to forget all of this engine's blocks.
            self.events.reset()

    def _announce_adapter(self, adapter: tuple[str, str, str]) -> None:
        if self._attachment:
            self._attachment.announce_adapter(adapter)

    def _follow_weights(self) -> None:
        self._weights.follow(is_idle=not (self._requests or self._loading))

    def _move(self) -> bool:
        """Whatever has been computed until now may be from other weights."""
        self.saves.forget(runs_too=True)
        for tracked in self._requests.values():
            tracked.stale = tracked.request.num_computed_tokens > 0
        self._cache.reset()
        if self.events:
            self.events.reset()
        self._use_namespaces()
        return any(tracked.stale for tracked in self._requests.values())

    def _use_namespaces(self) -> None:
        namespaces = [
            (rank.rank, group, Namespace(fields | self._weights.fields))
            for rank in self._ranks
            for group, fields in rank.namespace_fields
        ]
        self._shards = Shards(namespaces, self._machines)
        assert self._attachment
        self._attachment.use(self._shards)
        self._admission.use(self._shards)
        self._cache.shards = self._shards
        if self.events:
            self.events.shards = self._shards

    def _track(self, request: Any) -> Tracked:
        tracked = self._requests.get(request.request_id)
        if tracked is None or tracked.request is not request:
            revision = request.lora_request and self._adapters.note(request.lora_request)
            tenant = self._tenants.tenant_of(request)
            tracked = self._requests[request.request_id] = Tracked(request, tenant, revision)
        return tracked

    def _can_load(self, tracked: Tracked) -> bool:
        skips = any(getattr(tracked.request, name, False) for name in _SKIPS)
        # Only one connector may load a request, and our shorter hit would cost the whole prefill.
        params = tracked.request.kv_transfer_params
        if self._has_siblings and params and params.get("do_remote_prefill"):
            return False
        return self._loads_on and not (skips or tracked.load_failed)

    def _awaits_adapter(self, tracked: Tracked) -> bool:
        return tracked.revision is not None and not tracked.revision.done()

    def _want(self, tracked: Tracked, start: int) -> Waiting:
        request = tracked.request
        # The last token is always computed, to get its logits.
        stop = (request.num_tokens - 1) // self._size
        chain = self._span(tracked, 0, stop - stop % self._shards.unit) or Span([])
        # A full host tier needs it before the save, to tell whether the prompt is worth its room.
        advice = read_request_advice(request).advice if request.kv_transfer_params else None
        if advice and (advice.outlook is Outlook.RETAINED or self._tenants.is_erased(request)):
            advice = None
        return self._admission.add(request.request_id, start, chain, request.priority, advice)

    def _span(self, tracked: Tracked, start: int, stop: int) -> Span | None:
        """None if the service would refuse it, or while we cannot tell which adapter made it."""
        request, link = tracked.request, self._attachment and self._attachment.last_link
        if link and link.require_salt and not request.cache_salt:
            self._warn_once(
                "the service has require_salt set, so requests without a cache_salt are neither"
                " loaded nor saved"
            )
            return None
        hashes = request.block_hashes
        span = Span(hashes[start:stop], hashes[start - 1] if start else None, tracked.tenant)
        if tracked.revision is None:
            return span
        if self._awaits_adapter(tracked) or (revision := tracked.revision.result()) is None:
            return None
        return span.for_adapter(revision)
