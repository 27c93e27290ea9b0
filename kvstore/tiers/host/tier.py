"""The host tier: blocks in the arena, within its exact size."""

import os
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from operator import attrgetter

from kvstore.core.arena import create_arena, locate_arena, map_arena
from kvstore.core.extents import Extents
from kvstore.core.index import Block, Index, Suits, Table
from kvstore.core.namespace import Namespace
from kvstore.core.policy.advised import Advised
from kvstore.core.policy.choice import POLICIES
from kvstore.core.quotas import Quotas
from kvstore.core.stats import Stats
from kvstore.core.tenants import NO_TENANT
from kvstore.tiers.host.places import Places
from kvstore.tiers.host.quota_index import QuotaIndex

# Eviction follows the policy for this many times the room needed, before a run of
# neighbours goes instead.
_PATIENCE = 2
# The search for such a run holds up the event loop, so it gives up after this many blocks.
_MAX_SEARCHED = 1 << 16
# For the same reason, a batch ends once this many of its slots have had to be found one by one.
_MAX_SINGLY = 128
_MAX_DEAD_ENDS = 256


class HostTier:
    def __init__(
        self,
        size: int,
        stats: Stats,
        policy: str = "default",
        quotas: Quotas | None = None,
        numa_nodes: Sequence[int] = (),
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.size = size
        self.descriptor = create_arena(size, numa_nodes)
        memory = map_arena(self.descriptor, size)
        self._memory, self.location = memoryview(memory), locate_arena(memory)
        self._stats = stats
        self._extents = Extents(size)
        self._places = Places()
        self._hidden: Counter[bytes] = Counter()
        # The last keys of saves that were lately turned away. What follows one could never hit.
        self._dead_ends: dict[tuple[str, bytes | None], None] = {}
        # Where the last search for a run gave up, if it did.
        self._search_from: int | None = None
        self._by_quota: QuotaIndex | None = None
        make_policy = partial(POLICIES[policy], clock)
        if quotas:
            self._by_quota = QuotaIndex(make_policy, size, quotas, clock, self._free)
            self.policy: Advised = self._by_quota.policy
            self.index: Index = self._by_quota
        else:
            self.policy = Advised(make_policy(), size, clock)
            self.index = Index(self.policy, self._free)
        self.tables: dict[Namespace, Table] = {}
        self.namespaces: dict[str, Namespace] = {}
        # The bytes of all their descriptions.
        self.described_bytes = 0
        # What saves have reserved and not yet committed.
        self.reserved_bytes = 0
        # Once set, no slot is handed out again, so engines can finish their loads after we exit.
        self.sealed = False
        # Each is told of every block that is freed, if it was ever published.
        self.watchers: set[Callable[[list[Block]], None]] = set()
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
        """Any blocks that it has become invisible, and must be swept."""
        self.tables.pop(namespace).is_dropped = True
        del self.namespaces[namespace.id]
        self.described_bytes -= len(namespace.description)

    def renew_table(self, namespace: Namespace) -> Table:
        """Give it an empty table. Returns the old one, whose blocks must be swept."""
        old, self.tables[namespace] = self.tables[namespace], Table()
        old.is_dropped, self.tables[namespace].number = True, old.number
        return old

    def hide(self, tenants: Collection[bytes]) -> None:
        """Their blocks become invisible. Publish none of theirs until they are swept and shown."""
        self._hidden.update(tenants)
        for table in self.tables.values():
            table.hide(table.blocks.hidden_tenants.union(tenants))

    def show(self, tenants: Collection[bytes]) -> None:
        """Ends one `hide`. Erasures of one tenant can overlap."""
        self._hidden -= Counter(tenants)
        for table in self.tables.values():
            table.hide(table.blocks.hidden_tenants.intersection(self._hidden))

    def sweep(self, concerns: Callable[[Block], bool]) -> Iterator[list[Block]]:
        """Each step removes those of a few neighbouring blocks, so their holes merge at once."""
        for row in self._places.rows():
            blocks = [x for x in row if x is not None and x.table is not None and concerns(x)]
            self.index.remove_all(blocks)
            yield blocks

    def reserve_many(
        self, namespace: Namespace, most: int, spare_ancestors: bool, tenant: bytes
    ) -> list[Block]:
        """As up to `most` calls of `reserve`. It gives fewer if they are slow to find."""
        size, blocks, singly = namespace.slot_bytes, list[Block](), 0
        while len(blocks) < most and singly < _MAX_SINGLY and not self.sealed:
            wanted = most - len(blocks)
            offsets = self._extents.take_many(size, wanted) or self._reuse(size, wanted, tenant)
            if offsets:
                blocks += self._create(offsets, size, tenant)
            elif block := self.reserve(namespace, spare_ancestors, tenant):
                blocks.append(block)
            else:
                break
            singly += len(offsets) <= 1
        return blocks

    def reserve_if_worth(
        self, namespace: Namespace, keys: Sequence[bytes], tenant: bytes
    ) -> tuple[list[Block], bool]:
        """Slots for the first of these keys, and whether the policy has turned the next away."""
        if self.sealed or self._by_quota:
            return [], False
        size, scope = namespace.slot_bytes, self.table(namespace).number
        offsets, is_turned_away = self._extents.take_many(size, len(keys)), False
        blocks, rest = self._create(offsets, size, tenant) if offsets else [], keys[len(offsets) :]
        next_key, turns_away = iter(rest).__next__, self.policy.turns_away

        def is_worth_less(victim: Block) -> bool:
            nonlocal is_turned_away
            is_turned_away = turns_away(victim, scope, next_key())
            return not is_turned_away

        if rest and (offsets := self._reuse(size, len(rest), tenant, is_worth_less)):
            blocks += self._create(offsets, size, tenant)
        return blocks, is_turned_away

    def note_turned_away(self, namespace: Namespace, keys: Sequence[bytes]) -> None:
        self._stats.declined_blocks += len(keys)
        self._dead_ends[namespace.id, keys[-1]] = None
        if len(self._dead_ends) > _MAX_DEAD_ENDS:
            del self._dead_ends[next(iter(self._dead_ends))]

    def note_reserved(self, namespace: Namespace, last_key: bytes) -> None:
        """A save may follow this key before it is published."""
        self._dead_ends.pop((namespace.id, last_key), None)

    def is_dead_end(self, namespace: Namespace, key: bytes | None) -> bool:
        is_absent = key is not None and key not in self.table(namespace).blocks
        return is_absent and (namespace.id, key) in self._dead_ends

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
        return self._create([offset], size, tenant)[0]

    def publish(
        self,
        block: Block,
        namespace: Namespace,
        key: bytes,
        parent: bytes | None,
        tenant: bytes = NO_TENANT,
    ) -> Block:
        return self.publish_all([block], namespace, [key], [parent], tenant)[0]

    def publish_all(
        self,
        blocks: list[Block],
        namespace: Namespace,
        keys: Sequence[bytes],
        parents: Sequence[bytes | None],
        tenant: bytes,
    ) -> list[Block]:
        """Make filled slots visible. The caller's pins move to the blocks that are returned."""
        # Behind a window, a block's descendants do not need it.
        parents = [None] * len(keys) if namespace.reach.window else parents
        listed = self.index.publish_all(blocks, self.table(namespace), keys, parents, tenant)
        needless = [] if listed == blocks else [block for block in blocks if block.table is None]
        if needless:
            self.index.pin([x for x, block in zip(listed, blocks, strict=True) if x is not block])
            self.release(needless)
        self._stats.host["written_bytes"] += (len(blocks) - len(needless)) * namespace.block_bytes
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

    def views(self, blocks: Sequence[Block], namespace: Namespace) -> list[memoryview]:
        memory, size = self._memory, namespace.block_bytes
        return [memory[block.slot : block.slot + size] for block in blocks]

    def close(self) -> None:
        os.close(self.descriptor)

    def _create(self, offsets: list[int], size: int, tenant: bytes) -> list[Block]:
        blocks = self.index.create_all(offsets, size, tenant)
        self._places.add(blocks, size)
        return blocks

    def _reuse(self, size: int, most: int, tenant: bytes, may_go: Suits = bool) -> list[int]:
        """The offsets of victims of this size. They need not pass through the free space."""
        touches_hole = self._extents.touches_hole

        def suits(victim: Block) -> bool:
            """One beside a hole must join it, so that small holes add up to a slot in time."""
            return victim.size == size and not touches_hole(victim.slot, size) and may_go(victim)

        victims = self.index.evict_for_reuse(size, most, tenant, suits)
        self._stats.host["evicted_blocks"] += len(victims)
        self._tell_watchers(victims)
        return [victim.slot for victim in victims]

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

    def _free(self, blocks: list[Block]) -> None:
        self._tell_watchers([block for block in blocks if block.key])
        for size, alike in groupby(blocks, attrgetter("size")):
            offsets = [block.slot for block in alike]
            self._places.remove(offsets, size)
            self._extents.give_many(offsets, size)

    def _tell_watchers(self, freed: list[Block]) -> None:
        for tell in self.watchers:
            tell(freed)
