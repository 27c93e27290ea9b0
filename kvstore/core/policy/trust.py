"""Notices when callers' advice costs hits, so that eviction stops going by it for a time."""

import logging

from kvstore.core.policy.guard import Guard

log = logging.getLogger(__name__)

# Advice may lose this share of the tier's blocks to LRU, or this many prompts if that is more.
_TOLERATED_SHARE, _TOLERATED_PROMPTS = 0.25, 2
# In requests. The pause doubles each time that advice fails again.
_FIRST_PAUSE, _LONGEST_PAUSE = 500, 64_000


class Trust:
    def __init__(self) -> None:
        self.is_given = True
        # The hits gained over LRU while advice was followed, and the guard's count so far.
        self._balance = self._gained = 0.0
        self._pause, self._requests_left = _FIRST_PAUSE, 0

    def update(self, guard: Guard, has_advice: bool) -> None:
        """Call it after each request."""
        gain, self._gained = guard.gained - self._gained, guard.gained
        if not self.is_given:
            self._requests_left -= 1
            # The next try must be paid for in advance, in case it fails too.
            self.is_given = self._requests_left <= 0 and guard.lead >= 2 * guard.room
        elif has_advice:
            self._balance += gain
            tolerated = max(_TOLERATED_SHARE * guard.room, _TOLERATED_PROMPTS * guard.prompt_blocks)
            if self._balance > guard.room + tolerated:
                self._balance, self._pause = guard.room + tolerated, _FIRST_PAUSE
            elif self._balance < -tolerated:
                log.warning("callers' return_in has cost hits, so eviction ignores it for a time")
                self.is_given, self._balance, self._requests_left = False, 0.0, self._pause
                self._pause = min(2 * self._pause, _LONGEST_PAUSE)
