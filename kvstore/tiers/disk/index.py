"""Which blocks the drives hold, and which goes next: the least recently used, tails first.

It has no object for a block. A block is a `Ref`, a position in a few columns.
"""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from kvstore.tiers.disk.column import column

# A block's drive and its first entry there, in one number. It is never 0.
Ref = int
UNLINKED = -1
_TAG_BYTES, _REF_BYTES = 8, 4


class _TagTable:
    """Tags, each with a value of a fixed width. A dict would take ten times the memory.

    A bucket is searched as bytes, which is so quick that the table never has to grow.
    """

    def __init__(self, most: int, value_bytes: int) -> None:
        self._width = _TAG_BYTES + value_bytes
        self._buckets = [bytearray() for _ in range(min(most // 128, 1 << 16) | 1)]

    def add(self, tag: int, value: bytes = b"") -> None:
        self._buckets[tag % len(self._buckets)] += tag.to_bytes(_TAG_BYTES) + value

    def has(self, tag: int) -> bool:
        return self._find(tag)[1] >= 0

    def get(self, tag: int) -> int:
        """0 if it is not there."""
        bucket, at = self._find(tag)
        return int.from_bytes(bucket[at + _TAG_BYTES : at + self._width]) if at >= 0 else 0

    def remove(self, tag: int) -> None:
        """Once, if it was added several times."""
        bucket, at = self._find(tag)
        del bucket[at : at + self._width]

    def _find(self, tag: int) -> tuple[bytearray, int]:
        bucket, wanted = self._buckets[tag % len(self._buckets)], tag.to_bytes(_TAG_BYTES)
        at = bucket.find(wanted)
        while at > 0 and at % self._width:  # It matched across two neighbours.
            at = bucket.find(wanted, at + 1)
        return bucket, at


class Index:
    """A block with children is never evicted, so only the block at which a use ended needs its
    time. Those blocks wait in a ring for each drive. Any other joins when its last child leaves.
    """

    def __init__(self, num_drives: int, most_blocks: int) -> None:
        self._num_drives = num_drives
        self._refs = _TagTable(most_blocks, _REF_BYTES)
        # A tag is here once for each child, whether or not its own block is listed.
        self._parents = _TagTable(most_blocks, 0)
        # The first positions are the rings' seams, which stand between newest and oldest.
        positions = num_drives + most_blocks
        self._older, self._newer = column(positions, "i"), column(positions, "i")
        for seam in range(num_drives):
            self._link(seam, seam, seam)
        self.tag, self.parent, self.used_at = (column(positions) for _ in range(3))
        self._listed = bytearray(num_drives)
        self._clock = 0
        # A tag's block, or 0.
        self.find = self._refs.get

    def ref(self, drive: int, entry: int) -> Ref:
        return (entry + 1) * self._num_drives + drive

    def locate(self, ref: Ref) -> tuple[int, int]:
        """Its drive and its entry."""
        return ref % self._num_drives, ref // self._num_drives - 1

    def is_listed(self, ref: Ref) -> bool:
        return ref < len(self._listed) and bool(self._listed[ref])

    def has_children(self, ref: Ref) -> bool:
        return self._parents.has(self.tag[ref])

    def refs_on(self, drive: int) -> Iterator[Ref]:
        """The index may change between two of them."""
        every = range(self.ref(drive, 0), len(self._listed), self._num_drives)
        return filter(self._listed.__getitem__, every)

    def add_child(self, parent: int) -> None:
        """Call it before room is made for the child, which must not evict its own ancestors."""
        if parent:
            self._parents.add(parent)

    def remove_child(self, parent: int, evicted_at: int | None = None) -> None:
        """A parent that was last used with an evicted child is the next to go."""
        if not parent:
            return
        self._parents.remove(parent)
        ref = self.find(parent)
        if ref and self._older[ref] == UNLINKED and not self.has_children(ref):
            if evicted_at is None:
                self.touch(ref)
            else:
                self.enter_as_oldest(ref, evicted_at)

    def add(self, ref: Ref, tag: int, parent: int) -> None:
        """After `add_child`. Unless it has children, the caller must give it a time."""
        if (missing := ref + 1 - len(self._listed)) > 0:
            self._listed += bytes(missing + 1024)
        self._older[ref] = UNLINKED
        self._refs.add(tag, ref.to_bytes(_REF_BYTES))
        self.tag[ref], self.parent[ref], self.used_at[ref], self._listed[ref] = tag, parent, 0, True

    def remove(self, ref: Ref, evicted_at: int | None = None) -> None:
        self._refs.remove(self.tag[ref])
        self._listed[ref] = False
        self._unlink(ref)
        self.remove_child(self.parent[ref], evicted_at)

    def touch(self, ref: Ref) -> None:
        # The wall clock, so that times from before a restart compare with later ones.
        self._clock = self.used_at[ref] = max(self._clock + 1, time.time_ns())
        seam = ref % self._num_drives
        self._unlink(ref)
        self._link(self._older[seam], ref, seam)

    def enter_as_oldest(self, ref: Ref, used_at: int) -> None:
        """It keeps its place if it has one."""
        if self.is_listed(ref) and self._older[ref] == UNLINKED:
            seam, self.used_at[ref] = ref % self._num_drives, used_at
            self._link(seam, ref, self._newer[seam])

    @contextmanager
    def set_aside(self, ref: Ref) -> Iterator[None]:
        """While a block's tenant changes. That counts as a use."""
        self._unlink(ref)
        yield
        self.touch(ref)

    def rejoin(self, parent: int) -> None:
        """A block only looked like its chain's end, while its child's drive was not loaded."""
        if (ref := self.find(parent)) and not self.used_at[ref]:
            self._unlink(ref)

    def ends(self, refs: Sequence[Ref]) -> Iterable[Ref]:
        """Those among a run of blocks that the next one does not continue."""
        tag, parent = self.tag, self.parent
        pairs = zip(refs, [*refs[1:], 0], strict=False)
        return [ref for ref, after in pairs if ref and parent[after] != tag[ref]]

    def choose_victim(self) -> Ref:
        """0 if every block has children. Keys that a caller made to form a circle always do."""
        while True:
            oldest = [ref for ref in self._newer[: self._num_drives] if ref >= self._num_drives]
            ref = min(oldest, key=self.used_at.__getitem__, default=0)
            if not (ref and self.has_children(ref)):
                return ref
            self._unlink(ref)

    def _link(self, older: int, ref: Ref, newer: int) -> None:
        self._older[ref], self._newer[ref] = older, newer
        self._newer[older] = self._older[newer] = ref

    def _unlink(self, ref: Ref) -> None:
        older, newer = self._older[ref], self._newer[ref]
        if older != UNLINKED:
            self._newer[older], self._older[newer] = newer, older
            self._older[ref] = UNLINKED
