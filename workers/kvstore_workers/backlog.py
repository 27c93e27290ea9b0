"""Host blocks that the lower tier lacks and that wait, unpinned, for their turn to be written."""

import asyncio
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

from kvstore.core.index import Block
from kvstore.core.namespace import Namespace
from kvstore.core.policy.base import Entry, empty_ring, move_to_end
from kvstore.core.split_dict import NUM_PARTS
from kvstore.core.tiers import HostMemory

_MOST_PASSED_OVER = 512


class Receipt:
    """One commit's blocks. `done` gives how many of them the first try did not get to the tier."""

    def __init__(self, pending: int, dropped: int = 0) -> None:
        self.pending, self.dropped = pending, dropped
        self.done: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._unsettled_above = 0
        self.settle(0)

    def wait_for(self, above: "Receipt") -> None:
        """The same blocks' receipt from a higher tier. It delays `done`, and changes no count."""

        def on_done(_: object) -> None:
            self._unsettled_above -= 1
            self.settle(0)

        self._unsettled_above += 1
        self.done = asyncio.get_running_loop().create_future()
        above.done.add_done_callback(on_done)

    def settle(self, blocks: int, dropped: int = 0) -> None:
        self.pending -= blocks
        self.dropped += dropped
        if not (self.pending or self._unsettled_above or self.done.done()):
            self.done.set_result(self.dropped)


@dataclass(frozen=True, eq=False)
class Delay:
    """Why a block is not written yet, and which commits wait for it."""

    namespace: Namespace
    # What it counts as if it leaves host memory first. None if it has been in the tier before.
    cause: str | None
    receipts: tuple[Receipt, ...] = ()


class _Waiting(Entry):
    """A block's place in its namespace's queue."""

    __slots__ = ("block", "delay")

    def __init__(self, block: Block, delay: Delay) -> None:
        self.older = self.newer = None
        self.block, self.delay = block, delay


class Backlog:
    """Namespaces take turns. Within one, the oldest block goes first, but after its ancestors.

    It is bounded by the host tier: its owner has it `forget` each block that is freed.
    `on_lost` is told how many blocks with one delay have been given up.
    """

    def __init__(self, host: HostMemory, on_lost: Callable[[Delay, int], None]) -> None:
        self._host, self._on_lost = host, on_lost
        # In an outage it comes to hold the whole host tier, so it is split as a SplitDict is.
        self._waiting: list[dict[Block, _Waiting]] = [{} for _ in range(NUM_PARTS)]
        self._count = 0
        # The seam of each namespace's ring.
        self.queues: OrderedDict[Namespace, Entry] = OrderedDict()

    def __len__(self) -> int:
        return self._count

    def __contains__(self, block: Block) -> bool:
        return block in self._waiting[block.key[-1]]

    @property
    def next_namespace(self) -> Namespace:
        return next(iter(self.queues))

    def add(self, blocks: Iterable[Block], delay: Delay) -> None:
        added = []
        for block in blocks:
            place = _Waiting(block, delay)
            earlier = self._waiting[block.key[-1]].setdefault(block, place)
            if earlier is place:
                added.append(place)
            else:
                receipts = earlier.delay.receipts + delay.receipts
                earlier.delay = replace(earlier.delay, receipts=receipts)
        if added:
            self._count += len(added)
            if delay.namespace not in self.queues:
                self.queues[delay.namespace] = empty_ring()
            move_to_end(self.queues[delay.namespace], added)

    def take(self, namespace: Namespace, most: int, heads_first: bool = True) -> dict[Block, Delay]:
        """Remove and return up to `most` blocks. Fewer or none, if it meets many cleared ones."""
        seam, taken, previous = self.queues[namespace], dict[Block, Delay](), None
        self.queues.move_to_end(namespace)
        least_left = self._count - most - _MOST_PASSED_OVER
        while seam.newer is not seam and len(taken) < most and self._count > least_left:
            if heads_first and seam.newer.block.parent is not previous:
                self._put_ancestors_first(namespace)
            place = seam.newer
            place.unlink()
            block, previous = place.block, place.block.key
            del self._waiting[previous[-1]][block]
            self._count -= 1
            if block.is_visible:
                taken[block] = place.delay
            else:
                self._on_lost(place.delay, 1)
        self._drop_if_empty(namespace)
        return taken

    def remove(self, blocks: Iterable[Block]) -> Counter[Delay]:
        """Those of them that wait here. Returns how many had each delay."""
        delays = []
        for block in blocks:
            if (place := self._waiting[block.key[-1]].pop(block, None)) is not None:
                place.unlink()
                delays.append(place.delay)
        self._count -= len(delays)
        counts = Counter(delays)
        for delay in counts:
            self._drop_if_empty(delay.namespace)
        return counts

    def forget(self, blocks: Iterable[Block]) -> None:
        """They will never be written."""
        for delay, count in self.remove(blocks).items():
            self._on_lost(delay, count)

    def discard_some(self, concerns: Callable[[Namespace], bool], most: int) -> bool:
        """Forget up to `most` blocks of these namespaces, and say whether there were any."""
        if namespace := next(filter(concerns, self.queues), None):
            self.forget(list(islice(_blocks_in(self.queues[namespace]), most)))
        return namespace is not None

    def _put_ancestors_first(self, namespace: Namespace) -> None:
        seam, held = self.queues[namespace], self._host.table(namespace).blocks
        seen = {block := seam.newer.block}  # A caller's keys can make parents go round in a circle.
        while (block := held.get(block.parent)) and block in self and block not in seen:
            seen.add(block)
            place = self._waiting[block.key[-1]][block]
            place.unlink()
            place.link(seam, seam.newer)

    def _drop_if_empty(self, namespace: Namespace) -> None:
        if (seam := self.queues.get(namespace)) and seam.newer is seam:
            seam.unlink()  # Or it would be left to the garbage collector.
            del self.queues[namespace]


def _blocks_in(seam: Entry) -> Iterator[Block]:
    place = seam.newer
    while place is not seam:
        yield place.block
        place = place.newer
