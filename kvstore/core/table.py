"""Blocks, and the table that finds a namespace's blocks by their keys."""

from collections.abc import Iterable
from itertools import count, islice

from kvstore.core.policy.base import Entry
from kvstore.core.split_dict import SplitDict
from kvstore.core.tenants import NO_TENANT

_table_numbers = count()
_LANDMARK_EVERY = 256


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
        # Entry's fields are set here, since a call to its __init__ would double the time.
        self.key = b""
        self.older = self.newer = self.stamp = None
        self.slot = slot
        self.size = size
        self.pins = 1
        self.table: Table | None = None
        self.parent: bytes | None = None
        self.tenant = NO_TENANT
        self.children = 0
        # Out of the policy's hands, until it is used or can be evicted. An unlisted block is too.
        self.parked = True
        self.used_at = 0.0
        self.was_hit = False

    @property
    def is_visible(self) -> bool:
        """False once it has been cleared or erased, even if its removal is still to come."""
        table = self.table
        return not (table is None or table.is_dropped or self.tenant in table.blocks.hidden_tenants)


class Blocks(SplitDict[Block]):
    """Lookups miss the blocks of `hidden_tenants`."""

    def __init__(self) -> None:
        super().__init__()
        self.hidden_tenants: frozenset[bytes] = frozenset()

    def get(self, key: bytes | None) -> Block | None:
        block = self.part_of[key[-1]].get(key) if key else None
        return None if block is None or block.tenant in self.hidden_tenants else block

    def __contains__(self, key: bytes | None) -> bool:
        return self.get(key) is not None

    def __getitem__(self, key: bytes) -> Block:
        if block := self.get(key):
            return block
        raise KeyError(key)


class Table:
    """The listed blocks of one namespace. Only an `Index` adds and removes them."""

    def __init__(self) -> None:
        self.number = next(_table_numbers)
        self.blocks = Blocks()
        # How many listed children each absent parent has, in case it comes back.
        self.orphans: dict[bytes, int] = {}
        # Set once its tier has stopped looking here.
        self.is_dropped = False
        # The latest match's keys and blocks, since one request matches its chain several times.
        self._matched: tuple[list[bytes], list[Block]] = [], []
        # For a few keys, how many blocks in a row end there. Chains are evicted from their ends,
        # so the index need only drop a key with its block, and all of them if a parent goes first.
        self.landmarks: dict[bytes, int] = {}

    def count_leading(self, keys: list[bytes]) -> int:
        """As `len(match(keys))`, but it trusts a key to stand for all before it."""
        step = _LANDMARK_EVERY
        ends = range(len(keys) // step * step, 0, -step)
        known = next((end for end in ends if self.landmarks.get(keys[end - 1]) == end), 0)
        blocks = self._extend_match([], keys[known:])
        if stretch := blocks[: len(blocks) // step * step]:
            end, first = known + len(stretch), max(known, 1)
            if [block.parent for block in stretch[first - known :]] == keys[first - 1 : end - 1]:
                self.landmarks[stretch[-1].key] = end
        return known + len(blocks)

    def match(self, keys: Iterable[bytes]) -> list[Block]:
        """The leading blocks that are listed."""
        if not isinstance(keys, list):
            return self._extend_match([], keys)
        known_keys, known = self._matched
        end = len(known)
        if keys[end - 1 : end] != known_keys[-1:] or keys[:end] != known_keys:
            known = []
        blocks = self._extend_match(known.copy(), islice(keys, len(known), None))
        if len(blocks) > len(known):
            self._matched = keys[: len(blocks)], blocks.copy()
        return blocks

    def find(self, keys: list[bytes]) -> list[Block | None]:
        """Each key's block, if it is listed."""
        found: list[Block | None] = self.match(keys)  # type: ignore[assignment]
        rest, part_of = keys[len(found) :], self.blocks.part_of
        if self.blocks.hidden_tenants:
            found += map(self.blocks.get, rest)
        else:
            found += [part_of[key[-1]].get(key) for key in rest]
        return found

    def hide(self, tenants: frozenset[bytes]) -> None:
        """These, in place of those that were hidden before."""
        self.blocks.hidden_tenants = tenants
        self.forget_match()
        self.landmarks.clear()

    def forget_match(self) -> None:
        self._matched = [], []

    def _extend_match(self, blocks: list[Block], keys: Iterable[bytes]) -> list[Block]:
        part_of, hidden, block = self.blocks.part_of, self.blocks.hidden_tenants, None
        for key in keys:
            # A policy mostly ranks a block right after its child. That guess spares the lookup,
            # which in a large table misses the CPU's cache several times.
            if block is not None:
                block = block.older
            if block is None or block.key != key or block.table is not self:
                block = part_of[key[-1]].get(key)
                if block is None:
                    break
            blocks.append(block)
        if hidden:
            gaps = (at for at, block in enumerate(blocks) if block.tenant in hidden)
            del blocks[next(gaps, len(blocks)) :]
        return blocks
