"""The files of a disk tier's folder. docs/format.md gives them byte by byte."""

import json
import re
import struct
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, Self

import xxhash

from kvstore.core.namespace import Namespace
from kvstore.core.reach import ceil_div
from kvstore.core.tenants import NO_TENANT, TENANT_BYTES, UNKNOWN_TENANT

VERSION = 1
BLOCKS_FILE, INDEX_FILE, NAMESPACES_FILE, POLICY_FILE = FILES = tuple(
    f"kvstore-v{VERSION}.{kind}" for kind in ("blocks", "index", "namespaces", "policy")
)
FILE_OF_ANY_VERSION = re.compile(r"kvstore-v(\d+)\.\w+")

# Space is given out in pages, which every drive can read and write directly.
PAGE = 4096
HEADER_BYTES = 512
ENTRY_BYTES = 128
MAX_KEY_BYTES = 32
# An entry starts with these two words. The check covers all that follows it.
USED_AT = struct.Struct("<Q")
_CHECK = struct.Struct("<Q")
_BODY = struct.Struct("<8Q16s32s")
BODY_AT = USED_AT.size + _CHECK.size
FREE_ENTRY = bytes(ENTRY_BYTES)
# Where each number is among an entry's 64-bit words, so that a start can read whole columns.
WORDS = ("used_at", "check", "namespace", "tag", "parent", "page", "length", "following", "key_len")
TENANT_WORD, CHECKSUM_WORD = 9, 10
# As `tenant_number` gives it.
UNKNOWN = int.from_bytes(UNKNOWN_TENANT, "little")

_HOUR = struct.Struct("<QQ")
# A small disk can be filled with blocks of one page. A large one needs 64 KiB on average.
_ENTRIES_FOR_ANY_DISK, _BYTES_AN_ENTRY = 1 << 22, 64 << 10


class Entry(NamedTuple):
    """A run of pages. A block's first has its key, and each names the entry of the next run."""

    namespace: int
    tag: int
    parent: int
    page: int
    length: int
    # The next entry's number plus one, or 0.
    following: int
    key: bytes
    checksum: bytes
    tenant: int = 0

    def pack(self, number: int, used_at: int) -> bytes:
        body = _BODY.pack(*self[:6], len(self.key), self.tenant, self.checksum, self.key)
        return USED_AT.pack(used_at) + _CHECK.pack(xxhash.xxh3_64_intdigest(body, number)) + body

    @classmethod
    def unpack(cls, number: int, packed: bytes) -> "Entry | None":
        """None if it is free or damaged."""
        check = _CHECK.pack(xxhash.xxh3_64_intdigest(body := packed[BODY_AT:], number))
        if len(packed) < ENTRY_BYTES or packed[USED_AT.size : BODY_AT] != check:
            return None
        *numbers, key_length, tenant, checksum, key = _BODY.unpack(body)
        return cls._make([*numbers, key[:key_length], checksum, tenant])


@dataclass(frozen=True)
class Layout:
    """The most that each of a folder's files may hold."""

    pages: int
    entries: int
    description_bytes: int

    @classmethod
    def within(cls, size: int, most_entries: int) -> Self:
        descriptions = min(ceil_div(size // 256, PAGE) * PAGE, 16 << 20)
        # The folder itself, the index's last page, and the file system's maps of the files.
        size -= descriptions + 3 * PAGE + size // 4096
        entries = max(size // _BYTES_AN_ENTRY, _ENTRIES_FOR_ANY_DISK)
        entries = min(entries, size // (PAGE + ENTRY_BYTES))
        pages = (size - entries * ENTRY_BYTES) // PAGE
        return cls(pages, min(entries, most_entries), descriptions)


def pages_of(nbytes: int) -> int:
    return ceil_div(nbytes, PAGE)


def bytes_on_disk(nbytes: int) -> int:
    """What a block in one run takes, and is charged to the write budget."""
    return pages_of(nbytes) * PAGE + ENTRY_BYTES


def entry_offset(number: int) -> int:
    return HEADER_BYTES + number * ENTRY_BYTES


def namespace_number(namespace_id: str) -> int:
    return int(namespace_id, 16)


def tenant_number(tenant: bytes) -> int:
    """0 means none, so a tenant of eight zeros is stored as unknown, and can still be erased."""
    number = int.from_bytes(tenant, "little")
    return number if number or not tenant else UNKNOWN


def tenant_from(number: int) -> bytes:
    return number.to_bytes(TENANT_BYTES, "little") if number else NO_TENANT


def tags_of(namespace: int, keys: Iterable[bytes]) -> list[int]:
    """What the index knows blocks by. Two may share a tag, and then one fails its checksum."""
    return [digest ^ namespace for digest in map(xxhash.xxh3_64_intdigest, keys)]


def checksum_of(namespace: int, key: bytes, block: memoryview) -> bytes:
    checksum = xxhash.xxh3_128(namespace.to_bytes(8) + key)
    checksum.update(block)
    return checksum.digest()


def pack_header(written_by_hour: Mapping[int, int]) -> bytes:
    hours = b"".join(_HOUR.pack(*each) for each in written_by_hour.items())
    body = hours.ljust(HEADER_BYTES - _HOUR.size, b"\0")
    return xxhash.xxh3_128_digest(body) + body


def unpack_header(header: bytes) -> dict[int, int]:
    body = header[_HOUR.size :]
    if len(header) < HEADER_BYTES or not header.startswith(xxhash.xxh3_128_digest(body)):
        return {}
    return {hour: nbytes for hour, nbytes in _HOUR.iter_unpack(body) if nbytes}


def pack_descriptions(namespaces: Iterable[Namespace]) -> bytes:
    return "".join(f"{each.id} {each.description}\n" for each in namespaces).encode()


def unpack_descriptions(text: bytes) -> list[Namespace]:
    """A line whose fields do not give its id is damaged, and is skipped."""
    found = []
    for line in text.split(b"\n"):
        name, _, description = line.partition(b" ")
        with suppress(ValueError, TypeError, AttributeError, RecursionError):
            if (namespace := Namespace(json.loads(description))).id.encode() == name:
                found.append(namespace)
    return found
