"""Reads a folder's index at a start, and trusts none of it. It runs on a thread."""

import heapq
import os
import struct
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import compress, count, islice
from operator import eq, itemgetter

import xxhash

from kvstore.core.namespace import Namespace
from kvstore.tiers.disk import format
from kvstore.tiers.disk.column import column
from kvstore.tiers.disk.folder import Folder
from kvstore.tiers.disk.format import ENTRY_BYTES, FREE_ENTRY, PAGE, WORDS, Layout
from kvstore.tiers.disk.space import Space

# Work is done in pieces of this many entries, since one call into C keeps the GIL to its end.
_PIECE = 8192
_BODIES = struct.Struct(f"{format.BODY_AT}x{ENTRY_BYTES - format.BODY_AT}s")
_SPACE_WORDS = [
    *map(WORDS.index, ("namespace", "page", "length", "following")),
    format.TENANT_WORD,
    format.CHECKSUM_WORD,
    format.CHECKSUM_WORD + 1,
]
_entry_numbers = partial(array, "I")


@dataclass
class Recovered:
    space: Space
    written_by_hour: dict[int, int]
    namespaces: list[Namespace]
    lessons: bytes
    # These have a value for every entry.
    tag: memoryview
    parent: memoryview
    used_at: memoryview
    damaged: int = 0
    # The blocks' first entries.
    blocks: "array[int]" = field(default_factory=_entry_numbers)
    # Those of them that have a time of use.
    newest_first: "array[int]" = field(default_factory=_entry_numbers)


def recover(folder: Folder, layout: Layout, note_progress: Callable[[], None]) -> Recovered:
    """An entry may be older than its pages. The block's checksum then fails when it is read."""
    pages_before = os.fstat(folder.blocks).st_size // PAGE
    folder.cut_to(layout.pages, layout.entries, layout.description_bytes)
    found = Recovered(
        Space(layout),
        format.unpack_header(os.pread(folder.index, format.HEADER_BYTES, 0)),
        format.unpack_descriptions(os.pread(folder.descriptions, layout.description_bytes, 0)),
        os.pread(folder.lessons, layout.description_bytes, 0),
        tag=column(layout.entries),
        parent=column(layout.entries),
        used_at=column(layout.entries),
    )
    space = found.space
    space.pages = min(pages_before, layout.pages)
    in_use, sound, has_key = _read_entries(folder, found, note_progress)
    _claim_pages(space, sound, note_progress)
    kept = _join_runs(found, sound, has_key, note_progress)
    for number in compress(count(), map(int.__gt__, sound, kept)):
        space.holes.give(space.page[number], format.pages_of(space.length[number]))
    timed = filter(found.used_at.__getitem__, found.blocks)
    found.newest_first.extend(_in_order(timed, found.used_at.__getitem__, note_progress))
    found.newest_first.reverse()
    space.free_entries.extend(compress(count(), map((0).__eq__, kept)))
    space.free_entries.reverse()
    lost = list(compress(count(), map(int.__gt__, in_use, kept)))
    space.new_entries = dict.fromkeys(lost, FREE_ENTRY)
    # What a smaller disk_size has cut off is not damaged.
    found.damaged = len(lost) if pages_before <= layout.pages else 0
    return found


def _in_order(
    numbers: Iterable[int], key: Callable[[int], int], note_progress: Callable[[], None]
) -> Iterator[int]:
    """As `sorted`, without its memory for a million objects or its long hold on the GIL."""
    each, pieces = iter(numbers), []
    while piece := _entry_numbers(sorted(islice(each, _PIECE), key=key)):
        pieces.append(piece)
        note_progress()
    merged = heapq.merge(*pieces, key=key)
    while piece := _entry_numbers(islice(merged, _PIECE)):
        yield from piece
        note_progress()


def _read_entries(
    folder: Folder, found: Recovered, note_progress: Callable[[], None]
) -> tuple[bytearray, bytearray, bytearray]:
    """Fill the columns. Says of each entry whether it is in use, is sound, and has a key."""
    in_use, sound, has_key = bytearray(), bytearray(), bytearray()
    columns = [
        *zip(found.space.columns, _SPACE_WORDS, strict=True),
        *((getattr(found, name), WORDS.index(name)) for name in ("tag", "parent", "used_at")),
    ]
    while True:
        first = found.space.num_entries = len(sound)
        wanted = min(_PIECE, found.space.layout.entries - first)
        piece = os.pread(folder.index, wanted * ENTRY_BYTES, format.entry_offset(first))
        piece += b"\xff" * (-len(piece) % ENTRY_BYTES)  # An entry that was cut short fails.
        if not piece:
            return in_use, sound, has_key
        words, stride = array("Q", piece), ENTRY_BYTES // 8
        for values, word in columns:
            values[first : first + len(piece) // ENTRY_BYTES] = words[word::stride]
        checks = words[WORDS.index("check") :: stride]
        bodies = map(itemgetter(0), _BODIES.iter_unpack(piece))
        in_use.extend(map(bool, checks))
        sound.extend(map(eq, checks, map(xxhash.xxh3_64_intdigest, bodies, count(first))))
        has_key.extend(map(bool, words[WORDS.index("key_len") :: stride]))
        note_progress()


def _claim_pages(space: Space, sound: bytearray, note_progress: Callable[[], None]) -> None:
    """Find the holes. After a power cut two entries may claim one page, and only one stays."""
    end, page, length = 0, space.page, space.length
    for number in _in_order(compress(count(), sound), page.__getitem__, note_progress):
        start = page[number]
        stop = start + (length[number] + PAGE - 1) // PAGE
        if end <= start < stop <= space.pages:
            if start > end:
                space.holes.give(end, start - end)
            end = stop
        else:
            sound[number] = False
    if end < space.pages:
        space.holes.give(end, space.pages - end)


def _join_runs(
    found: Recovered, sound: bytearray, has_key: bytearray, note_progress: Callable[[], None]
) -> bytearray:
    """List the blocks that have all their runs, and say of each entry whether it is of one."""
    space, kept = found.space, bytearray(len(sound))
    for block in compress(count(), map(int.__and__, sound, has_key)):
        if space.following[block]:
            numbers, checksum = {block}, space.checksum(block)
            number = space.following[block] - 1
            while 0 <= number < len(sound) and sound[number] and not has_key[number]:
                if kept[number] or number in numbers or space.checksum(number) != checksum:
                    break
                numbers.add(number)
                number = space.following[number] - 1
            if number >= 0:
                continue
            for number in numbers:
                kept[number] = True
        kept[block] = True
        found.blocks.append(block)
        if not block % _PIECE:
            note_progress()
    return kept
