"""The namespaces of all an engine's ranks and layer groups, as its scheduler leases them."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from kvstore.client.link import HostLease
from kvstore.core.namespace import Namespace
from kvstore.core.reach import ceil_div
from kvstore.core.session import Shard


@dataclass(frozen=True)
class Ticket:
    """A lease's blocks and where they go, for ranks in other processes. It can be pickled.

    It is good for as long as the scheduler holds the lease.
    """

    boot_id: str
    # For each namespace id: offsets in the arena, and the device blocks that they go to.
    copies: dict[str, tuple[list[int], list[int]]]


class Shards:
    def __init__(self, namespaces: Iterable[tuple[int, int, Namespace]], num_ranks: int) -> None:
        """Each namespace comes after its rank and its layer group."""
        # Ranks that hold the same KV share a namespace, and one of them stands for all.
        self._owners: dict[Namespace, tuple[int, int]] = {}
        for rank, group, namespace in namespaces:
            self._owners.setdefault(namespace, (rank, group))
        self.num_ranks = num_ranks
        self.key_size = next(iter(self._owners)).recipe.block_size
        # A hit starts and ends at a multiple of this many keys.
        self.unit = math.lcm(*(each.reach.stride for each in self._owners))
        self._reaches = {group: each.reach for each, (_, group) in self._owners.items()}.values()
        # Then a hit cannot be cut short: it has only the window or the state at its end.
        self.has_windows = any(reach.window for reach in self._reaches)

    def of(self, group: int | None = None) -> list[Shard]:
        return [
            Shard(rank, namespace.id)
            for namespace, (rank, number) in self._owners.items()
            if group in (None, number)
        ]

    def bytes_of(self, keys: int) -> int:
        """What a hit of so many keys pins."""
        return sum(len(each.reach.needed(keys)) * each.block_bytes for each in self._owners)

    def blocks_between(self, start: int, stop: int) -> int:
        """How many device blocks take a hit from `start` keys to `stop`."""
        needed = ((reach.needed(stop), start // reach.stride) for reach in self._reaches)
        return sum(len(range(max(blocks.start, had), blocks.stop)) for blocks, had in needed)

    def fit(self, start: int, stop: int, blocks: int) -> int:
        """How far towards `stop` so many device blocks take a hit of `start` keys."""
        if self.blocks_between(start, stop) <= blocks:
            return stop
        if self.has_windows:
            return start
        return start + blocks // self.blocks_between(0, self.unit) * self.unit

    def ticket(
        self,
        lease: HostLease,
        start: int,
        keys: range,
        allocated: Callable[[int, slice], list[int]],
    ) -> Ticket:
        """For the blocks of `keys`, from a lease that begins at the key `start`.

        `allocated` gives the ids of a group's blocks at some positions. It leaves out any that lie
        before a window or a recurrent state.
        """
        copies = {}
        for shard, (namespace, (_, group)) in enumerate(self._owners.items()):
            stride = namespace.reach.stride
            stop, base = ceil_div(keys.stop, stride), start // stride
            block_ids = allocated(group, slice(keys.start // stride, stop))
            offsets = lease.offsets(shard, stop - len(block_ids) - base, stop - base)
            assert len(offsets) == len(block_ids), "blocks were allocated that were not promised"
            copies[namespace.id] = offsets, block_ids
        return Ticket(lease.boot_id, copies)
