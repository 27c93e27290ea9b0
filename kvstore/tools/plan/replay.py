"""Each request's hit, in blocks: its leading blocks that are present when it arrives."""

import heapq
from collections.abc import Iterator, Sequence
from itertools import takewhile

from kvstore.core.advice import Advice
from kvstore.core.index import Index, Table
from kvstore.core.policy.advised import Advised
from kvstore.core.policy.choice import POLICIES
from kvstore.tools.plan.hints import Hints

Chain = Sequence[bytes]

NAMES = (*POLICIES, "optimal")


def replay(policy: str, chains: Sequence[Chain], capacity: int) -> Iterator[int]:
    return _optimal(chains, capacity) if policy == "optimal" else _served(policy, chains, capacity)


def replay_with_hints(
    policy: str,
    chains: Sequence[Chain],
    capacity: int,
    seconds: Sequence[float | None],
    advice: Sequence[Advice | None],
) -> Iterator[int]:
    """Each request's advice is given as soon as its blocks are saved."""
    now = 0.0
    advised = Advised(POLICIES[policy](), capacity, lambda: now)
    index, table = Index(advised, lambda _: None), Table()
    hints = Hints(advised, table)
    for chain, time, its_advice in zip(map(list, chains), seconds, advice, strict=True):
        now = time or 0.0
        hints.note_request(chain, now)
        yield _serve(index, table, chain, capacity)
        if its_advice and chain:
            hints.give(its_advice, chain)


def _served(policy: str, chains: Sequence[Chain], capacity: int) -> Iterator[int]:
    index, table = Index(POLICIES[policy](), lambda _: None), Table()
    return (_serve(index, table, list(chain), capacity) for chain in chains)


def _serve(index: Index, table: Table, chain: list[bytes], capacity: int) -> int:
    """The calls that the service makes on its index for a prefetch, and then for a save."""
    hit = len(table.match(chain))
    index.record_request(table, chain)
    found = table.find(chain)
    index.pin(pinned := list(filter(None, found)))
    lacking = [at for at, block in enumerate(found) if block is None]
    index.evict_for_reuse(1, max(index.num_blocks + len(lacking) - capacity, 0))
    while index.num_blocks + len(lacking) > capacity and index.evict(ancestors=True):
        pass
    del lacking[capacity - index.num_blocks :]
    keys = [chain[at] for at in lacking]
    parents = [chain[at - 1] if at else None for at in lacking]
    slots = index.create_all(range(len(keys)), 1)
    listed = index.publish_all(slots, table, keys, parents)
    # A trace's keys may repeat, and then name one block.
    pinned += slots if listed == slots else [slot for slot in slots if slot.table]
    index.touch(pinned)
    index.unpin(pinned)
    return hit


def _optimal(chains: Sequence[Chain], capacity: int) -> Iterator[int]:
    """Drops the block that is next used furthest ahead, which takes knowing the future."""
    # Uses are numbered through the whole trace, so within a request the deepest is furthest.
    uses = [key for chain in chains for key in chain]
    next_use, upcoming = [0] * len(uses), dict[bytes, int]()
    for use in reversed(range(len(uses))):
        next_use[use] = upcoming.get(uses[use], 0)
        upcoming[uses[use]] = use
    held: set[bytes] = set()
    furthest: list[int] = []
    start = 0
    for chain in chains:
        yield sum(1 for _ in takewhile(held.__contains__, chain))
        stop = start + len(chain)
        held.difference_update(chain)
        for use in next_use[start:stop]:
            if use >= stop:  # What is never used again is not worth a place.
                held.add(uses[use])
                heapq.heappush(furthest, -use)
        while len(held) > capacity:
            held.remove(uses[-heapq.heappop(furthest)])
        start = stop
