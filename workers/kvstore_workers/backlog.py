"""Host blocks that the lower tier lacks and that wait, unpinned, for their turn to be written."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from kvstore.core.index import Block
from kvstore.core.namespace import Namespace
from kvstore.core.tiers import HostMemory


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


class Backlog:
    """Namespaces take turns. Within one, the oldest block goes first, but after its ancestors.

    It is bounded by the host tier: its owner has it `forget` each block that is freed.
    """

    def __init__(self, host: HostMemory, on_lost: Callable[[Delay], None]) -> None:
        self._host, self._on_lost = host, on_lost
        self._delays: dict[Block, Delay] = {}
        self.queues: OrderedDict[Namespace, OrderedDict[Block, None]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._delays)

    def __contains__(self, block: Block) -> bool:
        return block in self._delays

    @property
    def next_namespace(self) -> Namespace:
        return next(iter(self.queues))

    def add(self, blocks: Iterable[Block], delay: Delay) -> None:
        for block in blocks:
            if earlier := self._delays.get(block):
                self._delays[block] = replace(earlier, receipts=earlier.receipts + delay.receipts)
                continue
            if delay.namespace not in self.queues:
                self.queues[delay.namespace] = OrderedDict()
            self._delays[block] = delay
            self.queues[delay.namespace][block] = None

    def take(self, namespace: Namespace, most: int, heads_first: bool = True) -> dict[Block, Delay]:
        """Remove and return up to `most` blocks."""
        queue, held = self.queues[namespace], self._host.table(namespace).blocks
        self.queues.move_to_end(namespace)
        taken: dict[Block, Delay] = {}
        while queue and len(taken) < most:
            block = next(iter(queue))
            seen = {block}  # A caller's keys can make parents go round in a circle.
            while heads_first and (parent := held.get(block.parent or b"")) in queue:
                if parent is None or parent in seen:
                    break
                seen.add(block := parent)
                queue.move_to_end(block, last=False)
            delay = self.remove(block)
            if block.table is None:  # It was cleared, and only a pin keeps it.
                self._on_lost(delay)
            else:
                taken[block] = delay
        return taken

    def remove(self, block: Block) -> Delay:
        delay = self._delays.pop(block)
        queue = self.queues[delay.namespace]
        del queue[block]
        if not queue:
            del self.queues[delay.namespace]
        return delay

    def discard(self, concerns: Callable[[Namespace], bool]) -> None:
        for namespace in list(filter(concerns, self.queues)):
            for block in list(self.queues[namespace]):
                self._on_lost(self.remove(block))

    def forget(self, block: Block) -> None:
        """The block has left host memory."""
        if block in self._delays:
            self._on_lost(self.remove(block))
