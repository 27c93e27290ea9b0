"""Who holds which device blocks. It has no tensors."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from kvstore.core.errors import CapacityError
from kvstore.core.index import Block, Index, Table
from kvstore.core.keys import Span
from kvstore.core.policy.lru import LRU
from kvstore.engine.erasures import Erased
from kvstore.engine.hint_share import HintShare

# A copy takes milliseconds. One that takes this long will not end.
_COPY_SECONDS = 10.0


class Kind(Enum):
    """Why blocks are pinned. When the pool is short, the first four give way, in this order."""

    HINT = auto()
    # A prefetch's result that nobody is waiting for.
    UNCLAIMED = auto()
    PREFETCH = auto()
    SAVE = auto()
    COPY = auto()
    LEASE = auto()


@dataclass(eq=False)
class Claim:
    kind: Kind
    # Asks the holder to release it, at once or when its running copy ends.
    revoke: Callable[[], None] | None = None
    blocks: list[Block] = field(default_factory=list)

    @property
    def block_ids(self) -> list[int]:
        return [block.slot for block in self.blocks]


class BlockPool:
    """Every method needs `lock` held."""

    def __init__(
        self,
        num_blocks: int,
        lock: threading.Condition,
        patience: float,
        counts: Counter[str],
        hint_share: float,
    ) -> None:
        self.num_blocks = num_blocks
        self._lock, self._patience, self._counts = lock, patience, counts
        self._free = list(reversed(range(num_blocks)))
        self._index = Index(LRU(), self._on_free)
        self.hinted = HintShare[Block](int(hint_share * num_blocks), lambda block: not block.pins)
        self.table = Table()
        self._claims: dict[Kind, dict[Claim, None]] = {kind: {} for kind in Kind}
        self._leases_on = [0] * num_blocks
        self._num_leased = 0

    @property
    def available(self) -> int:
        """What `allocate` can give: all but the leased blocks."""
        return self.num_blocks - self._num_leased

    @property
    def num_pinned(self) -> int:
        return self._index.pinned_size

    @property
    def num_used(self) -> int:
        return self.num_blocks - len(self._free)

    @property
    def is_saving(self) -> bool:
        return bool(self._claims[Kind.SAVE])

    def share(self, claim: Claim, blocks: Sequence[Block]) -> None:
        self._index.pin(blocks)
        self._add(claim, blocks)
        if claim.kind is not Kind.HINT:
            self.hinted.discard(blocks)

    def match(self, claim: Claim, keys: Sequence[bytes]) -> int:
        """Extend a claim on a prefix of `keys` as far as the pool can, and say by how much."""
        found = self.table.match(map(keys.__getitem__, range(len(claim.blocks), len(keys))))
        self.share(claim, found)
        return len(found)

    def allocate(self, claim: Claim, count: int) -> None:
        """Add exactly `count` blocks for a running request, or raise and change nothing."""
        give_up_saves = time.monotonic() + self._patience
        while self.num_blocks - self.num_pinned < count:
            if count > self.available:
                raise CapacityError(count, self.available, self.num_blocks)
            if any(map(self._revoke, (Kind.HINT, Kind.UNCLAIMED, Kind.PREFETCH))):
                continue
            if self.is_saving and (wait := give_up_saves - time.monotonic()) > 0:
                self._lock.wait(wait)
            elif not self._revoke(Kind.SAVE) and not self._lock.wait(_COPY_SECONDS):
                raise CapacityError(count, self.num_blocks - self.num_pinned, self.num_blocks)
        self._take(claim, count)

    def allocate_for_prefetch(self, claim: Claim, count: int) -> int:
        """Add up to `count` blocks without waiting, and return how many."""
        for kind in (Kind.HINT, Kind.UNCLAIMED):
            while self.num_blocks - self.num_pinned < count and self._revoke(kind):
                pass
        count = min(count, self.num_blocks - self.num_pinned)
        self._take(claim, count)
        return count

    def allocate_for_hint(self, claim: Claim, count: int, hint: Claim) -> int:
        """The same within the hints' share, for the hint that holds `hint`."""
        self._unpin_hinted(count, hint)
        count = min(self.hinted.room(count, len(self._free)), self.num_blocks - self.num_pinned)
        self._take(claim, count, hint)
        self.hinted.add(claim.blocks)
        return count

    def publish(self, blocks: Sequence[Block], span: Span) -> None:
        """Make filled blocks hittable. One whose key has a block already stays its holder's own."""
        new = [position for position, block in enumerate(blocks) if not block.key]
        keys, parents = [span.keys[at] for at in new], list(map(span.parent_of, new))
        self._index.publish_all([blocks[at] for at in new], self.table, keys, parents, span.tenant)
        self._index.touch(blocks)

    def convert(self, claim: Claim, kind: Kind) -> None:
        blocks = self._remove(claim, 0)
        claim.kind = kind
        self._add(claim, blocks)
        self._lock.notify_all()

    def release(self, claim: Claim, keep: int = 0) -> None:
        """Let go of all but the first `keep` blocks. They stay hittable until they are reused."""
        blocks = self._remove(claim, keep)
        if claim.kind is not Kind.SAVE:
            self._index.touch(blocks)
        self._index.unpin(reversed(blocks))
        self._lock.notify_all()

    def forget(self, erased: Erased) -> int:
        """Unlist those tenants' blocks, and say how many. Whoever has them pinned keeps them."""
        blocks = [block for block in self.table.blocks.values() if erased.covers(block.tenant)]
        self._index.remove_all(reversed(blocks))
        self.hinted.discard(blocks)
        return len(blocks)

    def _take(self, claim: Claim, count: int, for_hint: Claim | None = None) -> None:
        for block in self.hinted.oldest(self._unpin_hinted(count, for_hint)):
            self._index.remove(block)
            self._counts["evicted_blocks"] += 1
        victims = self._index.evict_for_reuse(1, max(count - len(self._free), 0))
        self._counts["evicted_blocks"] += len(victims)
        self._on_free(victims)
        while len(self._free) < count:
            evicted = self._index.evict(ancestors=True)
            assert evicted
            self._counts["evicted_blocks"] += 1
        self._add(claim, self._index.create_all([self._free.pop() for _ in range(count)], 1))

    def _unpin_hinted(self, count: int, for_hint: Claim | None) -> int:
        """Unpin the hinted blocks that an allocation is to evict first, and say how many those are.

        A hint takes the pins of older hints only.
        """
        due = min(count - len(self._free), self.hinted.surplus(count if for_hint else 0))
        idle = len(self.hinted.oldest(due))
        for claim in list(self._claims[Kind.HINT]) if idle < due else ():
            if idle >= due or claim is for_hint:
                break
            if claim.revoke and claim.blocks[-1] in self.hinted:
                revoke, claim.revoke = claim.revoke, None
                revoke()
                idle = len(self.hinted.oldest(due))
        return due

    def _on_free(self, blocks: list[Block]) -> None:
        self._free += [block.slot for block in blocks]
        self.hinted.discard(blocks)

    def _add(self, claim: Claim, blocks: Sequence[Block]) -> None:
        claim.blocks += blocks
        if claim.blocks:
            self._claims[claim.kind][claim] = None
        if claim.kind is Kind.LEASE:
            for block in blocks:
                self._num_leased += not self._leases_on[block.slot]
                self._leases_on[block.slot] += 1

    def _remove(self, claim: Claim, keep: int) -> list[Block]:
        blocks = claim.blocks[keep:]
        del claim.blocks[keep:]
        if not claim.blocks:
            self._claims[claim.kind].pop(claim, None)
        if claim.kind is Kind.LEASE:
            for block in blocks:
                self._leases_on[block.slot] -= 1
                self._num_leased -= not self._leases_on[block.slot]
        return blocks

    def _revoke(self, kind: Kind) -> bool:
        """Revoke one claim that is in the way: the oldest idle one, or the newest running one."""
        claims = self._claims[kind]
        for claim in claims if kind in (Kind.HINT, Kind.UNCLAIMED) else reversed(claims):
            if claim.revoke and not all(self._leases_on[b.slot] for b in reversed(claim.blocks)):
                revoke, claim.revoke = claim.revoke, None
                revoke()
                return True
        return False
