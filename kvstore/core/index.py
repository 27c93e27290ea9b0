"""Which blocks a tier holds, who has pinned them, and which goes next.

The device pool and the host tier each have one. It is not thread-safe.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence
from itertools import count, takewhile

from kvstore.core.policy.base import Entry, Policy
from kvstore.core.tenants import NO_TENANT

_table_numbers = count()


class Block(Entry):
    """A slot in use. It starts pinned and unlisted, and is freed once it is neither."""

    __slots__ = (
        "children",
        "parent",
        "parked",
        "pins",
        "size",
        "slot",
        "table",
        "tenant",
        "used_at",
        "was_hit",
    )

    def __init__(self, slot: int, size: int) -> None:
        super().__init__()
        self.slot = slot
        self.size = size
        self.pins = 1
        self.table: Table | None = None
        self.parent: bytes | None = None
        self.tenant = NO_TENANT
        self.children = 0
        # Out of the policy's hands, until it is used or can be evicted.
        self.parked = True
        self.used_at = 0.0
        self.was_hit = False


class Table:
    """The listed blocks of one namespace."""

    def __init__(self) -> None:
        self.number = next(_table_numbers)
        self.blocks: dict[bytes, Block] = {}
        # How many listed children each absent parent has, in case it comes back.
        self.orphans: dict[bytes, int] = {}

    def match(self, keys: Iterable[bytes]) -> list[Block]:
        """The leading blocks that are listed."""
        return list(takewhile(bool, map(self.blocks.get, keys)))  # type: ignore[arg-type]


class Index:
    def __init__(self, policy: Policy[Block], free: Callable[[Block], None]) -> None:
        self._policy = policy
        self._free = free
        # Unpinned blocks whose turn came while they had children.
        self._ancestors: OrderedDict[Block, None] = OrderedDict()
        self.pinned_size = 0
        # The size of each tenant's listed blocks, for those that have any.
        self.size_of_tenant: Counter[bytes] = Counter()

    def create(self, slot: int, size: int, tenant: bytes = NO_TENANT) -> Block:
        """Only an index with quotas counts a slot as its tenant's before `publish`."""
        self.pinned_size += size
        return Block(slot, size)

    def publish(
        self,
        block: Block,
        table: Table,
        key: bytes,
        parent: bytes | None,
        tenant: bytes = NO_TENANT,
    ) -> Block:
        """List a filled, pinned block and return it, or return the one that the key has."""
        block.key = key
        listed = table.blocks.setdefault(key, block)
        if listed is block:
            self._policy.num_blocks += 1
            block.table, block.parent, block.tenant = table, parent, tenant
            self.size_of_tenant[tenant] += block.size
            block.children = table.orphans.pop(key, 0)
            if parent is not None:
                self._count_child(table, parent, +1)
        return listed

    def pin(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            if not block.pins:
                assert block.table is not None, "its slot has been freed"
                self.pinned_size += block.size
            block.pins += 1

    def unpin(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            block.pins -= 1
            if block.pins:
                continue
            self.pinned_size -= block.size
            if block.table is None:
                self._free(block)
            elif block.parked:
                self._reconsider(block)

    def record_request(
        self, table: Table, keys: Sequence[bytes], passed: int = 0, tenant: bytes = NO_TENANT
    ) -> None:
        """Tell the policy of a request's whole chain, once, as it arrives."""
        self._policy.request(table.number, keys, list(map(table.blocks.get, keys)), passed)

    def touch(self, chain: Sequence[Block]) -> None:
        """Record that one request used these blocks, given head first."""
        listed = [block for block in chain if block.table is not None]
        for block in listed:
            if block.parked:
                block.parked = False
                self._ancestors.pop(block, None)
        if listed:
            first = listed[0]
            assert first.table
            self._policy.use(listed, first.table.blocks.get(first.parent or b""))

    def evict(self, ancestors: bool = False) -> Block | None:
        """Free an unpinned block. One with children goes last, and only with `ancestors`."""
        if block := self.choose_victim(ancestors):
            self.remove(block)
        return block

    def choose_victim(self, ancestors: bool = False) -> Block | None:
        """The block that `evict` would free. The caller must `remove` it or `reprieve` it."""
        while (block := self._policy.pop()) is not None:
            block.parked = True
            if not block.pins:
                if not block.children:
                    return block
                self._ancestors[block] = None
        while ancestors and self._ancestors:
            block = self._ancestors.popitem(last=False)[0]
            if not block.pins:
                return block
        return None

    def reprieve(self, victim: Block) -> None:
        self._reconsider(victim)

    def remove(self, block: Block) -> None:
        """Unlist a block. Whoever has it pinned can still read it."""
        table = block.table
        assert table is not None
        del table.blocks[block.key]
        block.table = None
        self._policy.num_blocks -= 1
        self.size_of_tenant[block.tenant] -= block.size
        if not self.size_of_tenant[block.tenant]:
            del self.size_of_tenant[block.tenant]
        self._policy.discard(block)
        self._ancestors.pop(block, None)
        if block.children:
            table.orphans[block.key] = block.children
        if block.parent is not None:
            self._count_child(table, block.parent, -1)
        if not block.pins:
            self._free(block)

    def clear(self, table: Table) -> int:
        blocks = list(table.blocks.values())
        for block in reversed(blocks):
            self.remove(block)
        return len(blocks)

    def _count_child(self, table: Table, parent_key: bytes, change: int) -> None:
        parent = table.blocks.get(parent_key)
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
