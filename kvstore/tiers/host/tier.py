"""The host tier: blocks in the arena, within its exact size."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from kvstore.core.arena import create_arena, locate_arena, map_arena
from kvstore.core.extents import Extents
from kvstore.core.index import Block, Index, Table
from kvstore.core.namespace import Namespace
from kvstore.core.policy.advised import Advised
from kvstore.core.policy.choice import POLICIES
from kvstore.core.quotas import Quotas
from kvstore.core.stats import Stats
from kvstore.core.tenants import NO_TENANT
from kvstore.tiers.host.quota_index import QuotaIndex

# Eviction follows the policy for this many times the room needed, before a run of
# neighbours goes instead.
_PATIENCE = 2
# The search for such a run holds up the event loop, so it gives up after this many blocks.
_MAX_SEARCHED = 1 << 16


class _Places:
    """Blocks by offset, in rows of one size, at a tenth of the memory of a dict."""

    _ROW = 256

    def __init__(self) -> None:
        self._rows: defaultdict[int, dict[int, list[Block | None]]] = defaultdict(dict)

    def set(self, offset: int, size: int, block: Block | None) -> None:
        rows, (row, column) = self._rows[size], divmod(offset // size, self._ROW)
        if row not in rows:
            rows[row] = [None] * self._ROW
        rows[row][column] = block

    def starting_at(self, offset: int) -> Block | None:
        for size, rows in self._rows.items():
            row, column = divmod(offset // size, self._ROW)
            if row in rows and (block := rows[row][column]) and block.slot == offset:
                return block
        return None


class HostTier:
    def __init__(
        self,
        size: int,
        stats: Stats,
        policy: str = "default",
        quotas: Quotas | None = None,
        numa_nodes: Sequence[int] = (),
    ) -> None:
        self.size = size
        self.descriptor = create_arena(size, numa_nodes)
        memory = map_arena(self.descriptor, size)
        self._memory, self.location = memoryview(memory), locate_arena(memory)
        self._stats = stats
        self._extents = Extents(size)
        self._places = _Places()
        # Where the last search for a run gave up, if it did.
        self._search_from: int | None = None
        self._by_quota: QuotaIndex | None = None
        if quotas:
            self._by_quota = QuotaIndex(POLICIES[policy], size, quotas, time.monotonic, self._free)
            self.policy: Advised = self._by_quota.policy
            self.index: Index = self._by_quota
        else:
            self.policy = Advised(POLICIES[policy](), size, time.monotonic)
            self.index = Index(self.policy, self._free)
        self.tables: dict[Namespace, Table] = {}
        self.namespaces: dict[str, Namespace] = {}
        # The bytes of all their descriptions.
        self.described_bytes = 0
        # What saves have reserved and not yet committed.
        self.reserved_bytes = 0
        # Once set, no slot is handed out again, so engines can finish their loads after we exit.
        self.sealed = False
        # Each is told of every block that is freed.
        self.watchers: set[Callable[[Block], None]] = set()
        self.on_release: Callable[[], None] = lambda: None
        # Lets go of some pins that may give way, and says whether there were any.
        self.yield_pins: Callable[[], bool] = lambda: False
        # The same, of one tenant's pins.
        self.yield_pins_of: Callable[[bytes], bool] = lambda _: False
        # How many such pins each block has.
        self.count_yielding_pins: Callable[[], Mapping[Block, int]] = dict

    @property
    def used_bytes(self) -> int:
        return self.size - self._extents.free

    def table(self, namespace: Namespace) -> Table:
        table = self.tables.get(namespace)
        if table is None:
            table = self.tables[namespace] = Table()
            self.namespaces[namespace.id] = namespace
            self.described_bytes += len(namespace.description)
        return table

    def forget(self, namespace: Namespace) -> None:
        """It must have no blocks."""
        del self.tables[namespace], self.namespaces[namespace.id]
        self.described_bytes -= len(namespace.description)

    def reserve(
        self, namespace: Namespace, spare_ancestors: bool = False, tenant: bytes = NO_TENANT
    ) -> Block | None:
        """A pinned slot that nobody else can see, or None if there is no room."""
        if self.sealed:
            return None
        size, freed, by_quota = namespace.slot_bytes, 0, self._by_quota
        run: list[Block] = []
        while (offset := self._extents.take(size)) is None:
            if run and freed >= _PATIENCE * size:
                self._evict_neighbour(run.pop())
                continue
            victim = (
                by_quota.choose_by_quota(tenant, size, self._extents.free) if by_quota else None
            )
            if victim is None and by_quota and not by_quota.may_take_from_all(tenant, size):
                if self.yield_pins_of(tenant):
                    continue
                victim = None if spare_ancestors else by_quota.ancestor_of(tenant)
            elif victim is None:
                victim = self.index.choose_victim()
                if victim is None and self.yield_pins():
                    continue
                victim = victim or self.index.choose_victim(ancestors=not spare_ancestors)
            if victim is None:
                return None
            # Small blocks evicted here and there may never make room, so first see that some can.
            if victim.size < size and not run and not (run := self._find_run(victim, size, tenant)):
                self.index.reprieve(victim)
                return None
            self._evict(victim)
            freed += victim.size
        block = self.index.create(offset, size, tenant)
        self._places.set(offset, size, block)
        return block

    def publish(
        self,
        block: Block,
        namespace: Namespace,
        key: bytes,
        parent: bytes | None,
        tenant: bytes = NO_TENANT,
    ) -> Block:
        """Make a filled slot visible. The caller's pin moves to the block that is returned."""
        # Behind a window, a block's descendants do not need it.
        parent = None if namespace.reach.window else parent
        listed = self.index.publish(block, self.table(namespace), key, parent, tenant)
        if listed is block:
            self._stats.host["written_bytes"] += namespace.block_bytes
        else:
            self.index.pin([listed])
            self.release([block])
        return listed

    def release(self, blocks: Sequence[Block], used: bool = False) -> None:
        """Unpin. With `used`, the blocks are a chain that a request has just used."""
        if used:
            self.index.touch(blocks)
        self.index.unpin(blocks)
        self.on_release()

    def is_promising(self, block: Block) -> bool:
        """Whether a request is likely to ask for it again."""
        return self.policy.is_promising(block)

    def view(self, block: Block, namespace: Namespace) -> memoryview:
        return self._memory[block.slot : block.slot + namespace.block_bytes]

    def close(self) -> None:
        os.close(self.descriptor)

    def _find_run(self, near: Block, size: int, tenant: bytes) -> list[Block]:
        """Neighbours, last first, whose eviction would leave a hole of `size`, if any would."""
        first = near.slot
        if self._search_from is not None and self._places.starting_at(self._search_from):
            first = self._search_from
        if by_quota := self._by_quota:

            def is_protected(block: Block) -> bool:
                return block.tenant != tenant and by_quota.is_within_quota(block.tenant)

            confined = not by_quota.may_take_from_all(tenant, size)
            if confined or not by_quota.is_within_quota(near.tenant):
                run = self._search(first, size, {}, is_protected)
                if run or confined:
                    return run[::-1]
        run = self._search(first, size, {})
        if not run and (yielding := self.count_yielding_pins()):
            run = self._search(first, size, yielding)
        return run[::-1]

    def _search(
        self,
        first: int,
        size: int,
        yielding: Mapping[Block, int],
        is_protected: Callable[[Block], bool] | None = None,
    ) -> list[Block]:
        """Once round the arena. Pins beyond the `yielding` ones keep a block out of a run."""
        searched, self._search_from = 0, None
        for start, stop in ((first, self.size), (0, min(first + size, self.size))):
            offset, run = start, list[Block]()
            while offset < stop and searched < _MAX_SEARCHED:
                if hole_end := self._extents.end_of_hole(offset):
                    offset = hole_end
                else:
                    block = self._places.starting_at(offset)
                    assert block
                    offset += block.size
                    run.append(block)
                    pinned = block.pins and block.pins > yielding.get(block, 0)
                    if pinned or (is_protected and is_protected(block)):
                        searched += len(run)
                        start, run = offset, []
                        if searched >= _MAX_SEARCHED:
                            self._search_from = block.slot
                if offset - start >= size:
                    return run
        return []

    def _evict_neighbour(self, block: Block) -> None:
        while block.pins and self.yield_pins():
            pass
        if block.table is not None and not block.pins:
            self._evict(block)

    def _evict(self, block: Block) -> None:
        self.index.remove(block)
        self._stats.host["evicted_blocks"] += 1

    def _free(self, block: Block) -> None:
        for tell in self.watchers:
            tell(block)
        self._places.set(block.slot, block.size, None)
        self._extents.give(block.slot, block.size)
