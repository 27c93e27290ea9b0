"""Gives every rank of an engine the same hit: the shortest."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from kvstore.core.results import Reason

Verdict = tuple[int, Reason]


@dataclass
class _Round:
    votes: dict[int, Verdict] = field(default_factory=dict)
    voters: list[Callable[[int, Reason], None]] = field(default_factory=list)
    deadline: float = float("inf")
    timer: asyncio.TimerHandle | None = None


class Agreement:
    """A topic is used once. A rank that comes too late votes alone, and so gets 0 like the rest."""

    def __init__(self, num_ranks: int) -> None:
        self._num_ranks = num_ranks
        self._rounds: dict[bytes, _Round] = {}

    def vote(
        self,
        rank: int,
        topic: bytes,
        hit: Verdict,
        deadline: float,
        tell: Callable[[int, Reason], None],
        exact: bool,
    ) -> None:
        """`deadline` is in Unix time, so that it holds even if we read the vote late.

        With `exact`, a rank cannot serve a shorter hit than its own, so unequal votes give 0.
        """
        current = self._rounds.setdefault(topic, _Round())
        current.votes[rank] = hit
        current.voters.append(tell)
        current.deadline = min(current.deadline, deadline)
        if current.timer:
            current.timer.cancel()
        time_left = current.deadline - time.time()
        if time_left <= 0:
            self._settle(topic, (0, Reason.TIMEOUT))
        elif len(current.votes) == self._num_ranks:
            shortest, longest = min(current.votes.values()), max(current.votes.values())
            self._settle(
                topic, (0, shortest[1]) if exact and shortest[0] < longest[0] else shortest
            )
        else:
            loop = asyncio.get_running_loop()
            current.timer = loop.call_later(time_left, self._settle, topic, (0, Reason.TIMEOUT))

    def abandon(self) -> None:
        """A rank has gone."""
        for topic in list(self._rounds):
            self._settle(topic, (0, Reason.MISS))

    def _settle(self, topic: bytes, verdict: Verdict) -> None:
        current = self._rounds.pop(topic)
        if current.timer:
            current.timer.cancel()
        for tell in current.voters:
            tell(*verdict)
