"""What a policy is asked, and what it keeps on each block."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from kvstore.core.policy.lessons import Lessons
from kvstore.core.tenants import NO_TENANT

if TYPE_CHECKING:
    from kvstore.core.policy.guard import Guard


class Entry:
    """A link in a ring. An OrderedDict would take ten times the memory."""

    __slots__ = ("key", "newer", "older", "stamp")
    # How many blocks it stands for. Only the planner has entries of more than one.
    blocks = 1

    def __init__(self) -> None:
        self.key = b""
        self.older: Any = None
        self.newer: Any = None
        self.stamp: Any = None

    def link(self, older: "Entry", newer: "Entry") -> None:
        self.older, self.newer = older, newer
        older.newer = newer.older = self

    def unlink(self) -> None:
        if older := self.older:
            older.newer, self.newer.older = self.newer, older
            self.older = self.newer = None


def empty_ring() -> Entry:
    """The seam, which stands between a ring's newest entry and its oldest."""
    seam = Entry()
    seam.link(seam, seam)
    return seam


def move_to_end(seam: Entry, entries: Iterable[Entry]) -> None:
    """Make these a ring's newest, in this order. Each may be in any ring, or in none."""
    last = seam.older
    for entry in entries:
        if entry is not last:
            older = entry.older
            if older is not None:
                older.newer = newer = entry.newer
                newer.older = older
            entry.older = last
            last.newer = last = entry
    last.newer, seam.older = seam, last


def drain(seam: Entry) -> Iterator[Any]:
    """Unlinks the oldest entry each time that it is asked. The ring may change in between."""
    while (oldest := seam.newer) is not seam:
        seam.newer = newer = oldest.newer
        newer.older = seam
        oldest.older = oldest.newer = None
        yield oldest


T = TypeVar("T", bound=Entry)


@dataclass(slots=True)
class Arrival:
    """A request for a chain."""

    # Equal keys are the same block only within a scope, which is a rank or a layer group.
    scope: int
    keys: Sequence[bytes]
    # How many blocks come before each key, and in all.
    offsets: Sequence[int]
    # How many blocks the tier holds.
    tier_blocks: int
    # This many keys lie behind a window, so the request has no use for them.
    passed: int = 0
    tenant: bytes = NO_TENANT


class Policy(ABC, Generic[T]):
    # Its comparison with LRU, if it keeps one.
    guard: "Guard | None" = None

    def request(self, arrival: Arrival, held: Sequence[T | None]) -> None:
        """`held` has the block of each of its keys, or None."""

    @abstractmethod
    def use(self, chain: Sequence[T], parent: T | None) -> None:
        """These blocks, given head first, have been read or written. Some may be new."""

    def use_without_learning(self, chain: Sequence[T]) -> None:
        """As `use`, for blocks whose requests it is not told of."""
        self.use(chain, None)

    @abstractmethod
    def victims(self) -> Iterator[T]:
        """Each step removes and gives the block that is least worth keeping.

        `restore` may be called between steps. Evicted blocks are discarded after the last step.
        """

    @abstractmethod
    def restore(self, block: T) -> None:
        """A victim that could not go, now can. It has not been used since."""

    def turns_away(self, victim: T, scope: int, key: bytes) -> bool:
        """Whether the latest victim should rather stay, and this key's block not be written."""
        return False

    def note_advised(self, keys: Iterable[bytes], blocks: Iterable[T] = ()) -> None:
        """Advice now ranks these blocks, and those to be written under the keys."""

    def shorten(self, victim: T, blocks: int) -> None:
        """The planner is about to evict only this many of the blocks that a victim stands for."""

    def lessons(self) -> Lessons | None:
        """A copy of what it has learned, if it learns."""
        return None

    def recall(self, lessons: Lessons) -> None:
        """Go on from what an earlier run had learned."""

    def is_promising(self, block: T) -> bool:
        """Whether there is a sign that it will be asked for again."""
        return False

    def discard(self, blocks: Sequence[T]) -> None:
        """Forget these blocks, if they are known."""
        for block in blocks:
            block.stamp = None
            if block.older is not None:
                block.unlink()
