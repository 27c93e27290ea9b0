"""What the scheduler's half knows of a request, and what it reports of it."""

import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from kvstore.engine.pace import Pace
from kvstore.engine.usage import Usage


@dataclass
class Tracked:
    request: Any
    tenant: bytes
    # The adapter's revision, which comes as None if its blocks must not be cached.
    revision: Future[str | None] | None
    arrived: float = field(default_factory=time.monotonic)
    # The leading keys that vLLM has on the device.
    local: int = 0
    # The tokens that it loaded through us, since it last had no blocks.
    loaded: int = 0
    # Of those, the ones that were not in host memory, and how many of these were on disk.
    from_below: tuple[int, int] = 0, 0
    # When vLLM first asked about it, when its blocks were first ready, and their copy's times.
    asked_at: float | None = None
    ready_at: float | None = None
    load_began: float = 0.0
    load_seconds: float = 0.0
    load_failed: bool = False
    running: bool = False
    reported: bool = False
    # Its KV is from before a reset.
    stale: bool = False
    # When its prefill began, and how many tokens that has.
    prefill: tuple[float, int] | None = None

    def time_prefill(self, pace: Pace) -> None:
        if self.prefill and self.request.num_output_tokens:
            (began, tokens), self.prefill = self.prefill, None
            if not self.request.num_preemptions:
                pace.note_prefill(tokens, time.monotonic() - began)

    def report(self, usage: Usage, pace: Pace, key_size: int, has_siblings: bool) -> None:
        """As it starts to run, when any failed load has been taken off its computed tokens."""
        if self.reported:
            return
        self.reported, prompt = True, self.request.num_prompt_tokens
        cached, local = min(self.request.num_computed_tokens, prompt), self.local * key_size
        loaded = max(min(self.loaded, cached - local), 0)
        # What another connector has loaded was computed elsewhere.
        device = min(cached, local) if has_siblings else cached - loaded
        below, disk = (min(count, loaded) for count in self.from_below)
        tokens = {"device": device, "host": loaded - below, "disk": disk, "remote": below - disk}
        tokens["computed"] = prompt - device - loaded
        # Its time in the queue, and waiting for free blocks, would have passed anyway.
        fetch_seconds = self.ready_at - self.asked_at if self.ready_at and self.asked_at else 0
        waited = fetch_seconds + self.load_seconds
        usage.note_request(self.tenant, tokens, pace.prefill.seconds_a_token, waited)
