"""Where one drive's blocks lie, and which pages and entries are free. It does no I/O."""

from array import array
from collections.abc import Iterator

from kvstore.core.extents import Extents
from kvstore.tiers.disk.column import column
from kvstore.tiers.disk.format import FREE_ENTRY, PAGE, Entry, Layout, pages_of


class Space:
    """The index file's entries as columns, since an object for each would take far more memory.

    A block is known by the number of its first entry. It lies in one run of pages if a hole is
    large enough, and else in several, so that a large block never evicts out of order.
    """

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.columns = [column(layout.entries) for _ in range(7)]
        self.namespace, self.page, self.length, self.following, self.tenant = self.columns[:5]
        self._checksum_halves = self.columns[5:]
        # How many entries the index file has, free ones included.
        self.num_entries = 0
        # The blocks file's present size, and the free pages within it.
        self.pages, self.holes = 0, Extents(0)
        self.free_entries = array("I")
        # Erased blocks' runs, as a page and a count. They become holes once they are wiped.
        self.unwiped = array("Q")
        # What the index file has yet to be told: whole entries, and times of use.
        self.new_entries: dict[int, bytes] = {}
        self.new_times: dict[int, int] = {}

    @property
    def used_pages(self) -> int:
        return self.pages - self.holes.free

    @property
    def usable_pages(self) -> int:
        """Small blocks may use up the entries before the pages."""
        is_out_of_entries = self.num_entries == self.layout.entries and not self.free_entries
        return self.used_pages if is_out_of_entries else self.pages

    def add_pages(self, count: int) -> None:
        self.holes.give(self.pages, count)
        self.pages += count

    def has_room(self, pages: int) -> bool:
        if self.holes.free < pages:
            return False
        most_runs = 1 if self.holes.largest >= pages else min(pages, len(self.holes))
        return len(self.free_entries) + self.layout.entries - self.num_entries >= most_runs

    def take(self, namespace: int, tenant: int, nbytes: int) -> int:
        """There must be room."""
        numbers: list[int] = []
        while nbytes:
            pages = min(pages_of(nbytes), self.holes.largest)
            page, number = self.holes.take(pages), self._new_entry()
            assert page is not None
            self.namespace[number], self.page[number], self.following[number] = namespace, page, 0
            self.length[number], self.tenant[number] = min(nbytes, pages * PAGE), tenant
            nbytes -= self.length[number]
            if numbers:
                self.following[numbers[-1]] = number + 1
            numbers.append(number)
        return numbers[0]

    def free(self, block: int, wipe: bool = False) -> None:
        self.new_times.pop(block, None)
        for number in self.entries_of(block):
            self.new_entries[number] = FREE_ENTRY
            self.free_entries.append(number)
            if wipe:
                self.unwiped.extend((self.page[number], pages_of(self.length[number])))
            else:
                self.holes.give(self.page[number], pages_of(self.length[number]))

    def entries_of(self, block: int) -> Iterator[int]:
        while block >= 0:
            yield block
            block = self.following[block] - 1

    def runs(self, block: int) -> list[tuple[int, int]]:
        if not self.following[block]:
            return [(self.page[block] * PAGE, self.length[block])]
        return [(self.page[each] * PAGE, self.length[each]) for each in self.entries_of(block)]

    def size_of(self, block: int) -> int:
        if not self.following[block]:
            return self.length[block]
        return sum(map(self.length.__getitem__, self.entries_of(block)))

    def checksum(self, block: int) -> bytes:
        first, second = self._checksum_halves
        return (first[block] | second[block] << 64).to_bytes(16, "little")

    def record(
        self, block: int, key: bytes, checksum: bytes, tag: int, parent: int, used_at: int
    ) -> None:
        """The block's pages have been written."""
        first, second = self._checksum_halves
        second[block], first[block] = divmod(int.from_bytes(checksum, "little"), 1 << 64)
        namespace, tenant = self.namespace[block], self.tenant[block]
        for number in self.entries_of(block):
            run = self.page[number], self.length[number], self.following[number]
            own_key = key if number == block else b""
            entry = Entry(namespace, tag, parent, *run, own_key, checksum, tenant)
            self.new_entries[number] = entry.pack(number, used_at)

    def _new_entry(self) -> int:
        if self.free_entries:
            return self.free_entries.pop()
        self.num_entries += 1
        return self.num_entries - 1
