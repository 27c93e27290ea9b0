"""Each request's hit, in blocks: its leading blocks that are present when it arrives."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile

from kvstore.core.index import Index, Table
from kvstore.core.policy.choice import POLICIES

Chain = Sequence[bytes]

NAMES = (*POLICIES, "optimal")


def replay(policy: str, chains: Sequence[Chain], capacity: int) -> Iterator[int]:
    return _optimal(chains, capacity) if policy == "optimal" else _served(policy, chains, capacity)


def _served(policy: str, chains: Iterable[Chain], capacity: int) -> Iterator[int]:
    """The calls that the service makes on its index for a prefetch, and then for a save."""
    index, table = Index(POLICIES[policy](), lambda _: None), Table()
    for chain in map(list, chains):
        yield len(table.match(chain))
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
