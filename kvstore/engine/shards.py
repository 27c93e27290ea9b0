"""The namespaces of all ranks and layer groups, as the scheduler leases them."""

import math
from collections.abc import Sequence
from typing import Any

from kvstore.client.link import HostLease, Shard
from kvstore.core.namespace import Namespace
from kvstore.integrations.vllm.messages import Handshake, namespace_of


class Shards:
    def __init__(self, ranks: Sequence[Handshake], private: str | None) -> None:
        # Ranks that hold the same KV share a namespace, and one of them stands for all.
        self._owners: dict[Namespace, tuple[int, int]] = {}
        for rank in ranks:
            for group, fields in rank.namespace_fields.items():
                self._owners.setdefault(namespace_of(fields, private), (rank.rank, group))
        self.num_ranks = len(ranks)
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
        """How many of vLLM's blocks take a hit from `start` keys to `stop`."""
        needed = ((reach.needed(stop), start // reach.stride) for reach in self._reaches)
        return sum(len(range(max(blocks.start, had), blocks.stop)) for blocks, had in needed)

    def fit(self, start: int, stop: int, blocks: int) -> int:
        """How far towards `stop` so many of vLLM's blocks take a hit of `start` keys."""
        if self.blocks_between(start, stop) <= blocks:
            return stop
        if self.has_windows:
            return start
        return start + blocks // self.blocks_between(0, self.unit) * self.unit

    def copies(
        self, lease: HostLease, start: int, keys: range, tables: Sequence[Sequence[Any]]
    ) -> dict[str, tuple[list[int], list[int]]]:
        """What fills vLLM's blocks for `keys`, from a lease that begins at the key `start`."""
        copies = {}
        for shard, (namespace, (_, group)) in enumerate(self._owners.items()):
            stride = namespace.reach.stride
            stop, base = -(-keys.stop // stride), start // stride
            # vLLM allocates nothing before a window or a state.
            blocks = real_tail(tables[group][keys.start // stride : stop])
            offsets = lease.offsets(shard, stop - len(blocks) - base, stop - base)
            assert len(offsets) == len(blocks), "vLLM allocated blocks that were not promised"
            copies[namespace.id] = offsets, [block.block_id for block in blocks]
        return copies


def real_tail(blocks: Sequence[Any]) -> Sequence[Any]:
    """The blocks after the last of vLLM's null blocks."""
    first = len(blocks)
    while first and not blocks[first - 1].is_null:
        first -= 1
    return blocks[first:]
