"""What all the drives hold together: where a new block goes, and what leaves to make room."""

import asyncio
import time
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress, count, filterfalse, islice

from kvstore.core.namespace import Namespace
from kvstore.core.quotas import Quotas
from kvstore.core.stats import NO_ROOM, OVER_BUDGET, Stats
from kvstore.tiers.disk import format
from kvstore.tiers.disk.allowances import Allowances
from kvstore.tiers.disk.drive import Drive
from kvstore.tiers.disk.format import PAGE, UNKNOWN, bytes_on_disk, pages_of
from kvstore.tiers.disk.index import Index, Ref
from kvstore.tiers.disk.recovery import Recovered
from kvstore.tiers.disk.shares import Shares, TenantIndex
from kvstore.tiers.disk.space import Space

# The event loop gets a turn after so many blocks.
_SLICE = 512
# Before a block is split over several holes, up to this many times its size is evicted, until
# this share of the drive is free. Small holes then have time to merge with their neighbours.
_PATIENCE, _SLACK = 4, 0.02
# Beyond one for each page. Victims on drives that cannot be written make no room.
_MOST_EVICTIONS = 1024
_REFUSALS_REMEMBERED = 1 << 14


@dataclass(slots=True)
class Placed:
    """A block that has its pages, and is not written yet."""

    drive: Drive
    entry: int
    tag: int
    parent: int


class Contents:
    def __init__(self, drives: Sequence[Drive], stats: Stats, quotas: Quotas | None) -> None:
        self.drives, self._stats, self.quotas = drives, stats, quotas
        # By namespace number.
        self.blocks: Counter[int] = Counter()
        # Whole pages, and blocks that are being written too.
        self.bytes_by_tenant: dict[bytes, int] = {}
        most_blocks = sum(each.space.layout.entries for each in drives)
        self.index: Index
        self._shares: Shares | None = None
        self._allowances: Allowances | None = None
        if quotas:
            self.index = TenantIndex(len(drives), most_blocks, self.tenant_of)
            self._shares = Shares(quotas, self.index, self.bytes_by_tenant)
            self._allowances = Allowances(quotas, [each.budget for each in drives])
        else:
            self.index = Index(len(drives), most_blocks)
        self.described: dict[int, Namespace] = {}
        self._described_bytes = 0
        # Each is told the namespace's number and the key's digest of every block that leaves.
        self.watchers: set[Callable[[int, int], None]] = set()
        # Why blocks were refused lately. Their descendants would be of no use.
        self._refused: OrderedDict[int, str] = OrderedDict()
        self._turn = 0

    def locate(self, ref: Ref) -> tuple[Drive, int]:
        drive, entry = self.index.locate(ref)
        return self.drives[drive], entry

    def tenant_of(self, ref: Ref) -> int:
        drive, entry = self.locate(ref)
        return drive.space.tenant[entry]

    def find(self, tags: Iterable[int]) -> list[Ref]:
        """0 for a block that no readable drive has."""
        refs, readable = list(map(self.index.find, tags)), [each.readable for each in self.drives]
        if all(readable):
            return refs
        return [ref if readable[self.index.locate(ref)[0]] else 0 for ref in refs]

    def touch(self, refs: Sequence[Ref]) -> None:
        for ref in self.index.ends(refs):
            self.index.touch(ref)
            drive, entry = self.locate(ref)
            drive.space.new_times[entry] = self.index.used_at[ref]

    def place(
        self,
        drives: Sequence[Drive],
        namespace: int,
        tenant: int,
        nbytes: int,
        tag: int,
        parent: int,
        is_promising: Callable[[], bool],
    ) -> Placed | str:
        """Pages on one of these drives, or why the block is refused. Then `enter` or `cancel`."""
        pages, cost = pages_of(nbytes), bytes_on_disk(nbytes)
        drives = [each for each in drives if each.budget.allows(cost, is_promising)]
        allowances = self._allowances
        if allowances and not allowances.allows(format.tenant_from(tenant), cost, is_promising):
            drives = []
        cause = self._refused.get(parent) if drives else OVER_BUDGET
        if not cause:
            self.index.add_child(parent)
            large_enough = [each for each in drives if each.space.pages >= pages]
            if drive := self._make_room(large_enough, pages, tenant):
                self._refused.pop(tag, None)
                self._spend(drive, tenant, cost)
                entry = drive.space.take(namespace, tenant, nbytes)
                self._count(drive.space, entry, 1)
                return Placed(drive, entry, tag, parent)
            self.index.remove_child(parent)
        self._refused[tag] = cause = cause or NO_ROOM
        if len(self._refused) > _REFUSALS_REMEMBERED:
            self._refused.popitem(last=False)
        return cause

    def enter(self, placed: Placed, key: bytes, checksum: bytes) -> None:
        """List a block that has been written."""
        index, space = self.index, placed.drive.space
        ref = index.ref(self.drives.index(placed.drive), placed.entry)
        # It was written twice at once, or its other copy is on a drive that is down.
        older = index.find(placed.tag)
        self.blocks[space.namespace[placed.entry]] += 1
        self._refused.pop(placed.tag, None)
        if older:
            self._unlist(older)
        index.add(ref, placed.tag, placed.parent)
        if older or not index.has_children(ref):
            index.touch(ref)
        space.record(placed.entry, key, checksum, placed.tag, placed.parent, index.used_at[ref])

    def learn_tenant(self, ref: Ref, key: bytes, tenant: int) -> None:
        """A block that was stored without its tenant gets it, so that an erasure finds it."""
        drive, entry = self.locate(ref)
        index, space = self.index, drive.space
        if not tenant or space.tenant[entry] not in (0, UNKNOWN) or space.tenant[entry] == tenant:
            return
        self._count(space, entry, -1)
        with index.set_aside(ref):
            space.tenant[entry] = tenant
        self._count(space, entry, 1)
        place = index.tag[ref], index.parent[ref], index.used_at[ref]
        space.record(entry, key, space.checksum(entry), *place)

    def cancel(self, placed: Placed, was_written: bool, wipe: bool = False) -> None:
        space = placed.drive.space
        if not was_written:
            cost = bytes_on_disk(space.size_of(placed.entry))
            self._spend(placed.drive, space.tenant[placed.entry], -cost)
        self._count(space, placed.entry, -1)
        space.free(placed.entry, wipe)
        self.index.remove_child(placed.parent)

    def remove(self, ref: Ref, evicted_at: int | None = None, wipe: bool = False) -> None:
        namespace = self._unlist(ref, evicted_at, wipe)
        for tell in self.watchers:
            tell(namespace, self.index.tag[ref] ^ namespace)

    def describe(self, namespace: Namespace) -> None:
        """For the admin commands. Blocks are good without their description."""
        number, size = format.namespace_number(namespace.id), _line_bytes(namespace)
        fits = self._described_bytes + size <= self.drives[0].space.layout.description_bytes
        if fits and number in self.blocks and number not in self.described:
            self.described[number] = namespace
            self._described_bytes += size
            self._save_descriptions()

    async def refs_of(self, drive: Drive, namespace: int | None) -> AsyncIterator[list[Ref]]:
        """A drive's blocks, or those of one namespace there, a few at a time."""
        async for refs in _in_slices(self.index.refs_on(self.drives.index(drive))):
            namespaces = drive.space.namespace
            yield [ref for ref in refs if namespace in (None, namespaces[self.locate(ref)[1]])]

    async def refs_of_tenants(
        self, drive: Drive, tenants: Collection[int]
    ) -> AsyncIterator[list[Ref]]:
        """These tenants' blocks on a drive, a few at a time."""
        if self.bytes_by_tenant.keys().isdisjoint(map(format.tenant_from, tenants)):
            return
        ref_of = partial(self.index.ref, self.drives.index(drive))
        for start in range(0, drive.space.num_entries, _SLICE):
            theirs = map(tenants.__contains__, drive.space.tenant[start : start + _SLICE])
            yield list(filter(self.index.is_listed, map(ref_of, compress(count(start), theirs))))
            await asyncio.sleep(0)

    async def remove_from(self, drive: Drive, namespace: int | None) -> int:
        removed = 0
        async for refs in self.refs_of(drive, namespace):
            for ref in refs:
                self.remove(ref, evicted_at=0)
            removed += len(refs)
            if not drive.is_open:  # Its index file stays as it is, for the next load.
                drive.space.new_entries.clear()
        return removed

    async def adopt(self, drive: Drive, found: Recovered) -> None:
        """List the blocks that a drive's index has."""
        index, space, times = self.index, drive.space, found.used_at
        ref_of = partial(index.ref, self.drives.index(drive))
        self._stats.disk["checksum_failures"] += found.damaged
        async for entries in _in_slices(found.blocks):
            for entry in entries:
                tag, parent = found.tag[entry], found.parent[entry]
                if index.find(tag):  # It was written again while this drive was away.
                    space.free(entry)
                    continue
                index.add_child(parent)
                index.add(ref_of(entry), tag, parent)
                self.blocks[space.namespace[entry]] += 1
                self._count(space, entry, 1)
                if len(self.drives) > 1:
                    index.rejoin(parent)
        now = time.time_ns()
        async for entries in _in_slices(found.newest_first):
            for entry in entries:
                # A time that lies ahead is damaged, or the clock has been set back.
                index.enter_as_oldest(ref_of(entry), min(times[entry], now))
        async for entries in _in_slices(filterfalse(times.__getitem__, found.blocks)):
            for ref in filterfalse(
                index.has_children, filter(index.is_listed, map(ref_of, entries))
            ):
                index.enter_as_oldest(ref, 0)
        for namespace in found.namespaces:
            self.describe(namespace)
        self._save_descriptions()

    def _make_room(self, drives: Sequence[Drive], pages: int, tenant: int) -> Drive | None:
        freed = 0
        for _ in range(pages + _MOST_EVICTIONS if drives else 0):
            if roomy := [each for each in drives if each.space.has_room(pages)]:
                if whole := [each for each in roomy if each.space.holes.largest >= pages]:
                    self._turn += 1
                    return whole[self._turn % len(whole)]
                has_slack = (each.space.holes.free >= _SLACK * each.space.pages for each in roomy)
                if freed >= _PATIENCE * pages or any(has_slack):
                    break
            if not (victim := self._choose_victim(tenant, pages)):
                break
            drive, entry = self.locate(victim)
            freed += pages_of(drive.space.size_of(entry))
            self.remove(victim, self.index.used_at[victim])
            self._stats.disk["evicted_blocks"] += 1
        roomy = [each for each in drives if each.space.has_room(pages)]
        return max(roomy, key=lambda each: each.space.holes.free, default=None)

    def _choose_victim(self, tenant: int, pages: int) -> Ref:
        if not self._shares:
            return self.index.choose_victim()
        capacity = sum(each.space.usable_pages for each in self.drives if each.is_open)
        return self._shares.choose_victim(tenant, pages * PAGE, capacity * PAGE)

    def _spend(self, drive: Drive, tenant: int, nbytes: int) -> None:
        drive.budget.spend(nbytes)
        if self._allowances:
            self._allowances.spend(format.tenant_from(tenant), nbytes)

    def _count(self, space: Space, entry: int, sign: int) -> None:
        tenant, used = format.tenant_from(space.tenant[entry]), self.bytes_by_tenant
        used[tenant] = used.get(tenant, 0) + sign * pages_of(space.size_of(entry)) * PAGE
        if not used[tenant]:
            del used[tenant]
        if self._shares:
            self._shares.judge(tenant)

    def _unlist(self, ref: Ref, evicted_at: int | None = None, wipe: bool = False) -> int:
        """Returns its namespace's number."""
        drive, entry = self.locate(ref)
        namespace = drive.space.namespace[entry]
        self.index.remove(ref, evicted_at)
        self._count(drive.space, entry, -1)
        drive.space.free(entry, wipe)
        self.blocks[namespace] -= 1
        if not self.blocks[namespace]:
            del self.blocks[namespace]
            if described := self.described.pop(namespace, None):
                self._described_bytes -= _line_bytes(described)
                self._save_descriptions()
        return namespace

    def _save_descriptions(self) -> None:
        for drive in self.drives:
            drive.new_descriptions = self.described.values()


def _line_bytes(namespace: Namespace) -> int:
    return len(format.pack_descriptions([namespace]))


async def _in_slices(numbers: Iterable[int]) -> AsyncIterator[list[int]]:
    each = iter(numbers)
    while piece := list(islice(each, _SLICE)):
        yield piece
        await asyncio.sleep(0)
