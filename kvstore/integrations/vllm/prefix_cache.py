"""vLLM's prefix cache as the `DeviceCache` that routers' hints land in.

Hints arrive on the link's thread, but vLLM's blocks are touched only on the scheduler's, during a
step. The workers then copy them, as they do for a request.
"""

import threading
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

from kvstore.core.session import Shard
from kvstore.engine.device_fill import DeviceFill
from kvstore.engine.device_hints import DeviceHint
from kvstore.engine.erasures import Erased
from kvstore.engine.shards import Shards, Ticket
from kvstore.integrations.vllm.adapters import Adapters
from kvstore.integrations.vllm.engine_loop import EngineLoop
from kvstore.integrations.vllm.events import Events
from kvstore.integrations.vllm.hint_blocks import HintBlocks, Loan
from kvstore.integrations.vllm.pins import allocated_ids
from kvstore_workers.timers import Timers

# Borrowed blocks cannot be evicted, so a copy should take a GPU about as long as one step.
_LOAN_BYTES_A_RANK = 2 << 30
# How long a hint waits for the next step of an engine that we cannot wake.
_STEP_SECONDS = 0.25
# Once hints have taken this much of a step, the others wait for the next.
_BUDGET_SECONDS = 0.002
# What a KV event can describe. vLLM holds token ids in 32 bits with a sign.
_MAX_TOKEN_ID, _MAX_MEDIA = 2**31 - 1, 4096

_RESTING = "the engine is paused, asleep or shutting down"
_RESET = "the engine's prefix cache was reset meanwhile"
_ERASED = "the prompt's blocks were erased or cleared meanwhile"
_NO_WAKEUP = "the engine is idle, and this vLLM gives no way to wake it"
_NO_TOKENS = "the engine publishes KV events, which need the prompt's token ids and not only keys"
_ODD_PROMPT = f"KV events cannot hold a token id over {_MAX_TOKEN_ID}, or over {_MAX_MEDIA} media"
_NOT_SERVED = (
    "vLLM does not serve a hit that ends there, as it drops the last block for a draft model"
)
_NO_ADAPTER = "the engine has not loaded that revision of the adapter"
_COPY_FAILED = "the copy to the device failed"


class Copy(NamedTuple):
    """Blocks on their way to the device: these positions of a chain with these keys of vLLM's."""

    hashes: Sequence[bytes]
    keys: range

    def brings(self, hashes: Sequence[bytes], start: int, whole: bool) -> bool:
        """Whether it brings another chain's key at `start`. With `whole`, all up to its own end."""
        last = self.keys.stop - 1 if whole else start
        return start in self.keys and last < len(hashes) and hashes[last] == self.hashes[last]


class Requests(Protocol):
    """What hints must know of the engine's requests, to stay out of their way."""

    def blocks_to_spare(self) -> int:
        """The free blocks that hints must leave."""

    def loads(self) -> Iterable[Copy]:
        """The requests' own copies that are running."""


@dataclass
class _Waiting:
    """A hint that has not started. `revision` is that of the adapter that vLLM has, if any."""

    lora: Any = None
    revision: Future[str | None] | None = None


class PrefixCache:
    """`accept` and `wake` may be called from any thread, and the rest from the scheduler's."""

    shards: Shards

    def __init__(
        self,
        blocks: HintBlocks,
        loop: EngineLoop,
        adapters: Adapters,
        events: Events | None,
        lock: threading.Condition,
        timers: Timers,
        requests: Requests,
    ) -> None:
        self.blocks, self._loop, self._adapters, self._events = blocks, loop, adapters, events
        self._lock, self._timers, self.requests = lock, timers, requests
        self._waiting: dict[DeviceHint, _Waiting] = {}
        self._running: dict[DeviceHint, VllmPlacement] = {}
        self._woken: set[DeviceHint] = set()
        # Those whose next blocks somebody else is copying.
        self._parked: set[DeviceHint] = set()
        # By the name of the loan's request.
        self._copying: dict[str, VllmPlacement] = {}

    def accept(self, hint: DeviceHint) -> None:
        prompt, waiting = hint.order.prompt, _Waiting()
        if prompt.lora:
            waiting.lora = self._adapters.loaded(*prompt.lora[:2])
        if self._loop.is_resting:
            hint.decline(_RESTING)
        elif self._events and prompt.keys and not prompt.token_ids:
            hint.decline(_NO_TOKENS)
        elif self._events and (
            max(prompt.token_ids, default=0) > _MAX_TOKEN_ID or len(prompt.media) > _MAX_MEDIA
        ):
            hint.decline(_ODD_PROMPT)
        elif prompt.lora and not waiting.lora:
            hint.decline(_NO_ADAPTER)
        else:
            self._waiting[hint] = waiting
            if waiting.lora:
                waiting.revision = self._adapters.revision(waiting.lora)
                waiting.revision.add_done_callback(lambda _: self.wake(hint))
            else:
                self.wake(hint)
            if not self._loop.can_wake:
                self._timers.after(_STEP_SECONDS, partial(self._give_up_on_a_step, hint))

    def wake(self, hint: DeviceHint) -> None:
        with self._lock:
            self._woken.add(hint)
        self._loop.wake()

    @property
    def has_loans(self) -> bool:
        return bool(self._copying)

    def needs_a_step(self) -> bool:
        """vLLM asks this before it lets a pause complete, so hints give way to one here."""
        if self._waiting or self._running or self._woken:
            if self._loop.is_resting:
                self._decline_all(_RESTING)
            elif self._woken or not self._loop.can_wake:
                return True
        return self.has_loans

    def plan_step(self) -> dict[str, Ticket]:
        """The copies that can begin, by the name of each one's loan."""
        if not (self._waiting or self._running or self._woken):
            return {}
        with self._lock:
            if self._loop.is_resting:
                self._decline_all(_RESTING)
            loads, until = {}, time.monotonic() + _BUDGET_SECONDS
            for hint in sorted(self._woken, key=attrgetter("order.priority", "order.deadline")):
                self._woken.remove(hint)
                if waiting := self._waiting.pop(hint, None):
                    self._start(hint, waiting)
                elif (placement := self._running.get(hint)) and (load := placement.next_load()):
                    name, loads[name] = load
                    self._copying[name] = placement
                if time.monotonic() > until:
                    break
            for hints in (self._waiting, self._running):
                for hint in [hint for hint in hints if hint.ended]:
                    del hints[hint]
            return loads

    def hear(self, name: str, sound: bool) -> None:
        """One rank has ended its part of a copy."""
        placement = self._copying[name]
        placement.receipts.append(sound)
        if len(placement.receipts) < self.shards.num_ranks:
            return
        del self._copying[name]
        hint, loan = placement.hint, placement.loan
        assert hint.fill and loan
        with self._lock:
            if not all(placement.receipts):
                hint.decline(_COPY_FAILED)
            sound = all(placement.receipts) and not placement.is_void
            hint.fill.copied(sound)
        if sound and self._events:
            span = placement.span.cut(loan.keys.start, loan.keys.stop)
            self._events.loaded(loan.request, loan.keys.start, span)
        self._parked.add(hint)
        self.copy_ended()

    def copy_ended(self) -> None:
        if self._parked:
            with self._lock:
                self._woken |= self._parked
                self._parked.clear()

    def park_behind_a_copy(self, placement: "VllmPlacement", start: int) -> bool:
        """Put a hint aside until a copy ends, if a running one brings its next blocks."""
        # Half a window, or a state from before the place where two chains part, is of no use.
        whole, copies = self.shards.has_windows, (*self._copies(), *self.requests.loads())
        if parked := any(copy.brings(placement.hashes, start, whole) for copy in copies):
            self._parked.add(placement.hint)
        return parked

    def will_bring(self, hashes: Sequence[bytes], start: int, patient: bool) -> bool:
        """Whether a request should wait for a hint, whose next copy is all of blocks that it needs.

        If `patient`, so it should for a hint that the service has not answered yet.
        """
        if any(copy.brings(hashes, start, whole=True) for copy in self._copies()):
            return True
        with self._lock:
            for hint, placement in self._running.items():
                if hint.ended or hint in self._parked or not (fill := hint.fill) or fill.copying:
                    continue
                ready = fill.in_host > max(start, fill.copied_to)
                keys = range(fill.in_host if ready else len(placement.hashes))
                if (ready or patient) and Copy(placement.hashes, keys).brings(hashes, start, ready):
                    self._woken.add(hint)
                    return True
        return False

    def reset(self) -> None:
        self._decline_all(_RESET)

    def forget(self, erased: Erased) -> None:
        with self._lock:
            for hint in (*self._waiting, *self._running):
                if erased.covers(hint.order.span.tenant):
                    hint.decline(_ERASED)
            for placement in self._copying.values():
                placement.is_void |= erased.covers(placement.span.tenant)

    def _copies(self) -> list[Copy]:
        return [Copy(each.hashes, each.loan.keys) for each in self._copying.values() if each.loan]

    def _start(self, hint: DeviceHint, waiting: _Waiting) -> None:
        lora = hint.order.prompt.lora
        if hint.ended:
            return
        if lora and waiting.revision:
            if waiting.revision.result() != lora[2]:
                hint.decline(_NO_ADAPTER)
                return
            self._adapters.mark_cached(waiting.lora, waiting.revision)
        placement = self._running[hint] = VllmPlacement(
            self, hint, waiting.lora, bool(self._events)
        )
        hint.start(placement, len(hint.order.span) * placement.key_size > self.blocks.max_tokens)

    def _decline_all(self, cause: str) -> None:
        with self._lock:
            for hint in (*self._waiting, *self._running):
                hint.decline(cause)
            for placement in self._copying.values():
                placement.is_void = True
            for hints in (self._waiting, self._running, self._woken, self._parked):
                hints.clear()

    def _give_up_on_a_step(self, hint: DeviceHint) -> None:
        with self._lock:
            if self._waiting.pop(hint, None):
                self._woken.discard(hint)
                hint.decline(_NO_WAKEUP)


class VllmPlacement:
    """A hint's chain in vLLM's pool. It pins blocks only while the workers copy into them."""

    streams = False

    def __init__(self, cache: PrefixCache, hint: DeviceHint, lora: Any, has_events: bool) -> None:
        self._cache, self.hint, self._lora = cache, hint, lora
        self._prompt, self._shards = hint.order.prompt, cache.shards
        self.shards: Sequence[Shard] = self._shards.of()
        self.key_size = self._shards.key_size
        tokens = cache.blocks.max_tokens - 1
        # A window or a state serves only its own end, and a request leaves its last token out.
        if self._shards.has_windows and self._prompt.token_ids:
            tokens = min(tokens, len(self._prompt.token_ids) - 1)
        stop = min(len(hint.order.span), tokens // self.key_size)
        self.span = hint.order.span.cut(0, stop - stop % self._shards.unit)
        self.hashes = list(self._prompt.keys[: len(self.span)])
        if not has_events:
            self._prompt = replace(self._prompt, token_ids=(), media=())
        self.loan: Loan | None = None
        self.receipts: list[bool] = []
        # Set by a reset, a pause or an erasure: the copy ends, and its blocks are then freed.
        self.is_void = False
        cache.blocks.renew(self._match()[1])

    def next_load(self) -> tuple[str, Ticket] | None:
        fill = self.hint.fill
        assert fill
        if fill.copying or not fill.next_copy():
            return None
        assert fill.lease and self.loan
        loan, self.receipts = self.loan, []
        ids = partial(allocated_ids, loan.tables)
        return loan.request.request_id, self._shards.ticket(fill.lease, fill.first, loan.keys, ids)

    def match(self) -> int:
        return self._match()[0]

    def borrow(self, start: int, stop: int) -> int | None:
        cache, shards = self._cache, self._shards
        if cache.park_behind_a_copy(self, start):
            return None
        if not shards.has_windows:
            units = _LOAN_BYTES_A_RANK * shards.num_ranks // shards.bytes_of(shards.unit)
            stop = min(stop, start + max(units, 2) * shards.unit)
        reserved, tenant = cache.requests.blocks_to_spare(), self.span.tenant
        self.loan = cache.blocks.borrow(self._prompt, tenant, self._lora, stop, shards, reserved)
        return len(self.loan.keys) if self.loan else 0

    def publish(self) -> None:
        assert self.loan
        self._cache.blocks.end(self.loan, publish=True)
        start = self.loan.keys.start
        if (self._shards.has_windows or not start) and self.match() <= start:
            self.hint.decline(_NOT_SERVED)

    def give_back(self) -> None:
        assert self.loan
        self._cache.blocks.end(self.loan, publish=False)

    def wake(self, fill: DeviceFill) -> None:
        # Each copy makes vLLM go over the whole chain, so the batches grow with it.
        done = fill.lease and fill.lease.reason
        if done or fill.in_host - fill.copied_to >= fill.copied_to // 4:
            self._cache.wake(self.hint)

    def release(self) -> None:
        """Nothing is pinned."""

    def _match(self) -> tuple[int, Sequence[Sequence[Any]]]:
        return self._cache.blocks.match(self.hashes, len(self.span), self._shards)
