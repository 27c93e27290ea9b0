"""Each request's hit, in blocks: its leading blocks that are present when it arrives."""

import heapq
from collections.abc import Iterator, Sequence
from itertools import repeat

from kvstore.core.advice import Advice
from kvstore.core.index import Block, Index, Table
from kvstore.core.policy.advised import Advised
from kvstore.core.policy.base import Arrival, Policy
from kvstore.core.policy.choice import POLICIES
from kvstore.tools.plan.hints import Hints
from kvstore.tools.plan.runs import Runs

NAMES = (*POLICIES, "optimal")


def replay(
    policy: str,
    requests: Sequence[Runs],
    capacity: int,
    seconds: Sequence[float] | None = None,
    advice: Sequence[Advice | None] = (),
    has_lower_tier: bool = False,
) -> Iterator[int]:
    """Without `seconds`, requests come a second apart. Advice comes with its request."""
    if policy == "optimal":
        yield from _optimal(requests, capacity)
        return
    times = seconds or range(len(requests))
    now = times[0] if times else 0.0
    ranking, table = POLICIES[policy](lambda: now), Table()
    hints = None
    if any(advice):
        ranking = advised = Advised(ranking, capacity, lambda: now)
        hints = Hints(advised, table)
    tier = _Tier(ranking, table, capacity, has_lower_tier)
    for runs, time, its_advice in zip(requests, times, advice or repeat(None), strict=False):
        now = time
        if hints:
            hints.end_lapsed(now)
        yield tier.ask(runs)
        if hints:
            hints.end_returned(runs.keys)
            if its_advice and runs.keys:
                hints.give(its_advice, runs.keys)
        tier.save(runs)


class _Run(Block):
    """The leading `blocks` of a run. Its `size` is the same."""

    __slots__ = ("blocks",)

    def __init__(self, blocks: int) -> None:
        super().__init__(0, blocks)
        self.blocks = blocks


class _Tier:
    """Makes the calls that the service makes on its index, with a run in place of each block."""

    def __init__(
        self, policy: Policy[Block], table: Table, capacity: int, has_lower_tier: bool
    ) -> None:
        self._policy, self._table, self._capacity = policy, table, capacity
        # A block that is on its way down must pass through host memory.
        self._may_turn_away = not has_lower_tier
        self._index = Index(policy, lambda _: None)
        self._free = capacity
        # The policy may turn to another victim after any block, so a long run goes in steps.
        self._step = max(capacity // 128, 1)

    def ask(self, runs: Runs) -> int:
        table, (keys, offsets) = self._table, runs
        found, held = table.find(keys), self._capacity - self._free
        self._policy.request(Arrival(table.number, keys, offsets, held), found)
        hit = offsets[-1]
        for run, start, stop in zip(found, offsets, offsets[1:], strict=False):
            if run is None:
                hit = min(hit, start)
            elif run.size < stop - start:
                hit = min(hit, start + run.size)
                if run.table:  # The save writes a run from its start.
                    self._remove(run)
        return hit

    def save(self, runs: Runs) -> None:
        index, table, (keys, offsets) = self._index, self._table, runs
        found = table.find(keys)
        index.pin(filter(None, found))
        for at in [at for at, run in enumerate(found) if run is None]:
            if keys[at] in table.blocks:  # A trace's keys may repeat.
                continue
            wanted = offsets[at + 1] - offsets[at]
            while self._free < wanted and self._evict_for(keys[at], wanted - self._free):
                pass
            if blocks := min(wanted, self._free):
                self._free -= blocks
                parent = keys[at - 1] if at else None
                found[at] = index.publish(_Run(blocks), table, keys[at], parent)
            if blocks < wanted:
                break
        index.touch(chain := list(filter(None, found)))
        index.unpin(chain)

    def _evict_for(self, key: bytes, lacking: int) -> bool:
        index = self._index
        if not (victim := index.choose_victim(ancestors=True)):
            return False
        if self._may_turn_away and self._policy.turns_away(victim, self._table.number, key):
            index.reprieve(victim)
            return False
        lacking = min(lacking, self._step)
        if victim.size <= lacking:
            self._remove(victim)
            return True
        assert isinstance(victim, _Run)
        self._policy.shorten(victim, lacking)
        victim.size = victim.blocks = victim.size - lacking
        self._free += lacking
        index.reprieve(victim)
        return True

    def _remove(self, run: Block) -> None:
        self._free += run.size
        self._index.remove(run)


def _optimal(requests: Sequence[Runs], capacity: int) -> Iterator[int]:
    """Drops the block that is next used furthest ahead, which takes knowing the future."""
    # Uses are numbered through the whole trace, so within a request the deepest is furthest.
    uses = [key for keys, _ in requests for key in keys]
    next_use, upcoming = [0] * len(uses), dict[bytes, int]()
    for use in reversed(range(len(uses))):
        next_use[use] = upcoming.get(uses[use], 0)
        upcoming[uses[use]] = use
    # How many of each run's blocks are held.
    held: dict[bytes, int] = {}
    furthest: list[int] = []
    start = used = 0
    for keys, offsets in requests:
        hit, stop = 0, start + len(keys)
        for at, key in enumerate(keys):
            blocks, use = held.pop(key, 0), next_use[start + at]
            used -= blocks
            if hit == offsets[at]:
                hit = min(hit + blocks, offsets[at + 1])
            if use >= stop:  # What is never used again is not worth a place.
                held[key] = offsets[at + 1] - offsets[at]
                used += held[key]
                heapq.heappush(furthest, -use)
        yield hit
        while used > capacity:
            key = uses[-furthest[0]]
            dropped = min(held[key], used - capacity)
            held[key] -= dropped
            used -= dropped
            if not held[key]:
                del held[key]
                heapq.heappop(furthest)
        start = stop
