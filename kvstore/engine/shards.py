"""The namespaces of all an engine's ranks and layer groups, as its scheduler leases them."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from kvstore.core.namespace import Namespace
from kvstore.core.reach import ceil_div
from kvstore.core.session import Shard
from kvstore.engine.joint_lease import AnyLease


@dataclass(frozen=True)
class Ticket:
    """A lease's blocks and where they go, for ranks in other processes. It can be pickled.

    It is good for as long as the scheduler holds the lease.
    """

    # For each machine.
    boot_ids: list[str]
    # By machine and namespace id: offsets in the arena, and the device blocks that they go to.
    copies: dict[tuple[int, str], tuple[list[int], list[int]]]


class Shards:
    def __init__(
        self, namespaces: Iterable[tuple[int, int, Namespace]], machines: Sequence[int]
    ) -> None:
        """Each namespace comes after its rank and its layer group. Each rank has a machine."""
        # Ranks that hold the same KV share a namespace, and one on each machine stands for all.
        self._owners: dict[tuple[int, Namespace], tuple[int, int]] = {}
        for rank, group, namespace in namespaces:
            self._owners.setdefault((machines[rank], namespace), (rank, group))
        self.namespaces = [namespace for _, namespace in self._owners]
        self.num_ranks = len(machines)
        self.key_size = self.namespaces[0].recipe.block_size
        # A hit starts and ends at a multiple of this many keys.
        self.unit = math.lcm(*(each.reach.stride for each in self.namespaces))
        reaches = {group: each.reach for (_, each), (_, group) in self._owners.items()}
        self._reaches = reaches.values()
        # Then a hit cannot be cut short: it has only the window or the state at its end.
        self.has_windows = any(reach.window for reach in self._reaches)

    def of(self, group: int | None = None) -> list[Shard]:
        return [
            Shard(rank, namespace.id)
            for (_, namespace), (rank, number) in self._owners.items()
            if group in (None, number)
        ]

    def bytes_of(self, keys: int) -> int:
        """What a hit of so many keys pins."""
        return sum(len(each.reach.needed(keys)) * each.block_bytes for each in self.namespaces)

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
        lease: AnyLease,
        start: int,
        keys: range,
        allocated: Callable[[int, slice], list[int]],
    ) -> Ticket:
        """For the blocks of `keys`, from a lease that begins at the key `start`.

        `allocated` gives the ids of a group's blocks at some positions. It leaves out any that lie
        before a window or a recurrent state.
        """
        copies = {}
        for shard, ((machine, namespace), (_, group)) in enumerate(self._owners.items()):
            stride = namespace.reach.stride
            stop, base = ceil_div(keys.stop, stride), start // stride
            block_ids = allocated(group, slice(keys.start // stride, stop))
            offsets = lease.offsets(shard, stop - len(block_ids) - base, stop - base)
            assert len(offsets) == len(block_ids), "blocks were allocated that were not promised"
            copies[machine, namespace.id] = offsets, block_ids
        return Ticket(lease.boot_ids, copies)
