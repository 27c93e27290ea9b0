"""SGLang's queued requests: each one's fetch, from its arrival until it is admitted or aborted."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from sglang.srt.runtime_context import get_parallel

from kvstore.core.keys import Span
from kvstore.engine.lockstep_store import LockstepStore
from kvstore.integrations.sglang.chains import Chain
from kvstore.integrations.sglang.hooks import Hooks

log = logging.getLogger(__name__)

# An idle scheduler spins, and would keep the GIL from the threads that it is waiting for.
_IDLE_SECONDS = 0.0002


@dataclass
class _Tracked:
    request: Any
    chain: Chain
    # The pages that the device had when the fetch began. None if it must begin anew.
    start: int | None = None
    # When the scheduler first thought of admitting it, and when it last could have.
    first_turn: float = 0.0
    turn: float = 0.0
    waited: float = 0.0
    # The tokens that it loaded, by their tier.
    loaded: dict[str, int] = field(default_factory=dict)


class Requests:
    """All that decides a collective call here is the same on every rank."""

    def __init__(self, hooks: Hooks, store: LockstepStore) -> None:
        self._hooks, self._store, self._hits = hooks, store, store.requests
        self._tracked: dict[str, _Tracked] = {}
        self._has_warned = False

    def chain(self, request: Any, token_ids: Sequence[int], limit: int | None = None) -> Chain:
        hooks, mark = self._hooks, self._hooks.forgetting.mark_of(request)
        return Chain(request, token_ids, limit, hooks.cache.page_size, hooks.adapters, mark)

    def may_cache(self, chain: Chain) -> bool:
        link = self._store.core.attachment.last_link
        if link and link.require_salt and not chain.tenant:
            if not self._has_warned:
                self._has_warned = True
                log.warning(
                    "the service has require_salt set, so requests without a cache_salt are"
                    " neither loaded nor saved"
                )
            return False
        return chain.is_cacheable

    def arrive(self, request: Any) -> None:
        """Also after a retraction."""
        self._store.follow_weights()
        chain = self.chain(request, *self._hooks.tokens_to_match(request))
        self._tracked[request.rid] = tracked = _Tracked(request, chain)
        self._fetch(tracked, self._hooks.pages_on_device(chain.key))

    def is_ready(self, request_id: str) -> bool:
        if not (tracked := self._tracked.get(request_id)):
            return True
        tracked.first_turn = tracked.first_turn or time.monotonic()
        if tracked.start is not None and not self._hits.is_ready(request_id):
            return False
        tracked.turn = time.monotonic()
        tracked.waited = tracked.waited or tracked.turn - tracked.first_turn
        if tracked.start == 0:
            return True
        # The start of its prefix may have been evicted while it waited.
        on_device = self._hooks.pages_on_device(tracked.chain.key)
        if tracked.start is None or on_device < tracked.start:
            self._fetch(tracked, on_device)
        return self._hits.is_ready(request_id)

    def hit(self, request_id: str, hashes: Sequence[str]) -> int:
        """How many of these pages, which SGLang's own cache lacks, are pinned on every rank."""
        hit = self._hits.hit(request_id)
        start = self.position(request_id, hashes) if hit else None
        return hit.stop - start if start is not None and start in hit else 0

    def position(self, request_id: str, hashes: Sequence[str]) -> int | None:
        return self._tracked[request_id].chain.position(hashes)

    def note_load(self, request_id: str, pages: int) -> None:
        by_tier, page = self._hits.sources(request_id, pages), self._hooks.cache.page_size
        self._tracked[request_id].loaded = {tier: count * page for tier, count in by_tier.items()}

    def step(self) -> None:
        self._store.follow_weights()
        for tracked in [x for x in self._tracked.values() if not self._hooks.is_queued(x.request)]:
            self._leave(tracked)
        self._hits.step()
        is_saving = self._store.tend_saves(make_way=self._hooks.is_short_of_pages)
        if (is_saving or self._hits.is_waiting) and self._hooks.has_nothing_to_run:
            time.sleep(_IDLE_SECONDS)

    def start_over(self) -> None:
        """After a flush, an erasure or a clear. Even a paused engine may have a queue."""
        for request_id, tracked in self._tracked.items():
            self._hits.drop(request_id)
            tracked.start = None

    def _fetch(self, tracked: _Tracked, start: int) -> None:
        chain, request, tracked.start = tracked.chain, tracked.request, start
        span = chain.span(0, len(chain)) if self.may_cache(chain) else Span([])
        self._hits.add(request.rid, start, span, self._hooks.priority_of(request))

    def _leave(self, tracked: _Tracked) -> None:
        """It runs or has been aborted. Its first token tells how fast a prefill is."""
        request = tracked.request
        self._hits.drop(request.rid)
        if request.output_ids or request.owner_list is None:
            del self._tracked[request.rid]
            if tracked.turn and request.output_ids and not request.retraction_count:
                self._report(tracked)

    def _report(self, tracked: _Tracked) -> None:
        request, pace, attachment = tracked.request, self._store.pace, self._store.core.attachment
        computed = len(request.origin_input_ids) - request.cached_tokens
        pace.note_prefill(computed, time.monotonic() - tracked.turn)
        if get_parallel().attn_tp_rank == 0:
            on_device = max(request.cached_tokens - sum(tracked.loaded.values()), 0)
            tokens = tracked.loaded | {"device": on_device, "computed": computed}
            rate = pace.prefill.seconds_a_token
            attachment.usage.note_request(tracked.chain.tenant, tokens, rate, tracked.waited)
