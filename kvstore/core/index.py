"""Which blocks a tier holds, who has pinned them, and which goes next.

The device pool and the host tier each have one. It is not thread-safe. Its loops take whole
batches and call little, since a call for each block costs more than the work itself.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

from kvstore.core.policy.base import Arrival, Policy
from kvstore.core.table import Block, Table
from kvstore.core.tenants import NO_TENANT

__all__ = ["Block", "Index", "Suits", "Table", "sizes_by_tenant"]

Suits = Callable[[Block], bool]


class Index:
    def __init__(self, policy: Policy[Block], free: Callable[[list[Block]], None]) -> None:
        self._policy = policy
        self._free = free
        # Unpinned blocks whose turn came while they had children.
        self._ancestors: OrderedDict[Block, None] = OrderedDict()
        self.num_blocks = self.pinned_size = 0
        # The size of each tenant's listed blocks, for those that have any.
        self.size_of_tenant: Counter[bytes] = Counter()

    def create(self, slot: int, size: int, tenant: bytes = NO_TENANT) -> Block:
        return self.create_all([slot], size, tenant)[0]

    def create_all(self, slots: Sequence[int], size: int, tenant: bytes = NO_TENANT) -> list[Block]:
        """Only an index with quotas counts a slot as its tenant's before it is published."""
        self.pinned_size += size * len(slots)
        return [Block(slot, size) for slot in slots]

    def publish(
        self,
        block: Block,
        table: Table,
        key: bytes,
        parent: bytes | None,
        tenant: bytes = NO_TENANT,
    ) -> Block:
        return self.publish_all([block], table, [key], [parent], tenant)[0]

    def publish_all(
        self,
        blocks: Sequence[Block],
        table: Table,
        keys: Sequence[bytes],
        parents: Sequence[bytes | None],
        tenant: bytes = NO_TENANT,
    ) -> list[Block]:
        """List filled, pinned blocks of one size. Returns each, or the one that its key has."""
        part_of, orphans = table.blocks.part_of, table.orphans
        if table.blocks.hidden_tenants:
            in_the_way = dict.fromkeys(filter(None, (part_of[key[-1]].get(key) for key in keys)))
            self.remove_all([block for block in in_the_way if not block.is_visible])
        listed, added, previous = [], len(blocks), None
        for block, key, parent in zip(blocks, keys, parents, strict=True):
            block.key = key
            held = part_of[key[-1]].setdefault(key, block)
            listed.append(held)
            if held is not block:
                added -= 1
                continue
            block.table, block.parent, block.tenant = table, parent, tenant
            if orphans and key in orphans:
                block.children = orphans.pop(key)
            if previous is not None and parent is previous.key:
                previous.children += 1
            elif parent:
                self._count_child(table, parent, +1)
            previous = block
        if added:
            self.num_blocks += added
            self.size_of_tenant[tenant] += added * blocks[0].size
            table.blocks.split_if_large()
        return listed

    def pin(self, blocks: Iterable[Block]) -> None:
        size = 0
        for block in blocks:
            if block.pins == 0:
                assert block.table is not None, "its slot has been freed"
                size += block.size
            block.pins += 1
        self.pinned_size += size

    def unpin(self, blocks: Iterable[Block]) -> None:
        size, freed = 0, []
        for block in blocks:
            block.pins = pins = block.pins - 1
            if pins == 0:
                size += block.size
                if block.parked:
                    if block.table is None:
                        freed.append(block)
                    else:
                        self._reconsider(block)
        self.pinned_size -= size
        if freed:
            self._free(freed)

    def record_request(
        self, table: Table, keys: list[bytes], passed: int = 0, tenant: bytes = NO_TENANT
    ) -> None:
        """Tell the policy of a request's whole chain, once, as it arrives."""
        offsets = range(len(keys) + 1)
        arrival = Arrival(table.number, keys, offsets, self.num_blocks, passed, tenant)
        self._policy.request(arrival, table.find(keys))

    def touch(self, chain: Sequence[Block]) -> None:
        """Record that one request used these blocks, given head first."""
        ancestors, has_unlisted = self._ancestors, False
        for block in chain:
            if block.parked:
                if block.table is None:
                    has_unlisted = True
                    continue
                block.parked = False
                if block in ancestors:
                    ancestors.pop(block)
        if has_unlisted:
            chain = [block for block in chain if block.table is not None]
        if chain:
            first = chain[0]
            assert first.table
            self._policy.use(chain, first.table.blocks.get(first.parent))

    def evict(self, ancestors: bool = False) -> Block | None:
        """Free an unpinned block. One with children goes last, and only with `ancestors`."""
        if block := self.choose_victim(ancestors):
            self.remove(block)
        return block

    def evict_for_reuse(
        self, size: int, most: int, tenant: bytes = NO_TENANT, suits: Suits | None = None
    ) -> list[Block]:
        """As up to `most` calls of `evict`. It stops before a victim that `suits` turns down.

        Nothing is freed: the caller reuses their slots, for this tenant's new blocks of this size.
        """
        return self._unlist(islice(self._leaves(self._policy.victims(), suits), most))

    def choose_victim(self, ancestors: bool = False) -> Block | None:
        """The block that `evict` would free. The caller must `remove` it or `reprieve` it."""
        if block := next(self._leaves(self._policy.victims()), None):
            return block
        while ancestors and self._ancestors:
            block = self._ancestors.popitem(last=False)[0]
            if not block.pins:
                return block
        return None

    def reprieve(self, victim: Block) -> None:
        self._reconsider(victim)

    def remove(self, block: Block) -> None:
        self.remove_all([block])

    def remove_all(self, blocks: Iterable[Block]) -> None:
        """Unlist them. Whoever has one pinned can still read it."""
        if freed := [block for block in self._unlist(blocks) if block.pins == 0]:
            self._free(freed)

    def clear(self, table: Table) -> None:
        self.remove_all(reversed(list(table.blocks.values())))

    def _leaves(self, victims: Iterator[Block], suits: Suits | None = None) -> Iterator[Block]:
        """The victims that can go, while they suit. Those with pins or children are parked."""
        for block in victims:
            block.parked = True
            if block.pins != 0:
                continue
            if block.children != 0:
                self._ancestors[block] = None
            elif suits is None or suits(block):
                yield block
            else:
                self.reprieve(block)
                return

    def _unlist(self, blocks: Iterable[Block]) -> list[Block]:
        """It takes them one by one, since a block's going can make its parent the next victim."""
        gone, ancestors, table = [], self._ancestors, None
        for block in blocks:
            if block.table is not table or table is None:
                table = block.table
                assert table is not None
                table.forget_match()
                part_of, landmarks = table.blocks.part_of, table.landmarks
            key, parent_key = block.key, block.parent
            del part_of[key[-1]][key]
            block.table, block.parked = None, True
            gone.append(block)
            if block in ancestors:
                ancestors.pop(block)
            if block.children != 0:
                table.orphans[key] = block.children
                landmarks.clear()
            elif key in landmarks:
                del landmarks[key]
            if parent_key:
                parent = part_of[parent_key[-1]].get(parent_key)
                if parent is None or parent.parked:
                    self._count_child(table, parent_key, -1)
                else:
                    parent.children -= 1
        self.num_blocks -= len(gone)
        self._policy.discard(gone)
        for tenant, size in sizes_by_tenant(gone):
            self.size_of_tenant[tenant] -= size
            if not self.size_of_tenant[tenant]:
                del self.size_of_tenant[tenant]
        return gone

    def _count_child(self, table: Table, parent_key: bytes, change: int) -> None:
        parent = table.blocks.part_of[parent_key[-1]].get(parent_key)
        if parent is not None:
            parent.children += change
            if parent.parked and not parent.pins:
                self._reconsider(parent)
        elif children := table.orphans.pop(parent_key, 0) + change:
            table.orphans[parent_key] = children

    def _reconsider(self, block: Block) -> None:
        if block.children:
            self._ancestors[block] = None
        else:
            self._ancestors.pop(block, None)
            block.parked = False
            self._policy.restore(block)


def sizes_by_tenant(blocks: Iterable[Block]) -> Iterator[tuple[bytes, int]]:
    """The total size of each run of one tenant's blocks."""
    tenant, size = NO_TENANT, 0
    for block in blocks:
        if block.tenant is not tenant:
            if size:
                yield tenant, size
            tenant, size = block.tenant, 0
        size += block.size
    if size:
        yield tenant, size
