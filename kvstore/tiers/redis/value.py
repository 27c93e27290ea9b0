"""The keys and values that we store in Redis. docs/format.md gives them byte by byte."""

import os
import re
import struct
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import xxhash

from kvstore.core.reach import ceil_div
from kvstore.core.tenants import NO_TENANT, TENANT_BYTES

VERSION = 1
_MAGIC = b"KVSB"
# Magic, version, a spare field, part number, payload length, writer's id. The checksum follows.
_FIELDS = struct.Struct("<4sHHII16s")
HEADER_BYTES = _FIELDS.size + 16
# What a part leaves free of its allocation, for our header and Redis's own.
_MARGIN = 256
# Redis slows down on larger values.
PART_BYTES = (4 << 20) - _MARGIN
LARGEST_BYTES = HEADER_BYTES + PART_BYTES
# A block is refitted if it has this size, and the allocator would add more than this share to it.
_LEAST_FITTED_BYTES, _MOST_WASTE = 64 << 10, 1 / 32
# The writer's id starts so if it has a tenant. Releases that know no tenants take it as random.
_HAS_TENANT = b"TNT1"
# The first and the last byte of a value that tell its tenant.
TENANT_RANGE = _FIELDS.size - 16, _FIELDS.size - 16 + len(_HAS_TENANT) + TENANT_BYTES - 1


def new_writer(tenant: bytes) -> bytes:
    start = _HAS_TENANT + tenant if tenant else b""
    return start + os.urandom(16 - len(start))


def tenant_in(writer: bytes) -> bytes:
    if not writer.startswith(_HAS_TENANT):
        return NO_TENANT
    return writer[len(_HAS_TENANT) :][:TENANT_BYTES]


class Cut(NamedTuple):
    """A way to cut a block into parts, each of which is one value."""

    # Where each part starts, and then the block's length.
    bounds: tuple[int, ...]
    # Each part's number, as it stands in its value's name.
    labels: tuple[str, ...]

    def split(self, block: memoryview) -> list[memoryview]:
        return [block[start:stop] for start, stop in pairwise(self.bounds)]

    def names(self, namespace_id: str, keys: Sequence[bytes]) -> list[bytes]:
        """Of the blocks' values. The braces keep a block's parts on one Cluster shard."""
        return [
            f"{namespace_id}:{{{key.hex()}}}:{label}".encode()
            for key in keys
            for label in self.labels
        ]


@lru_cache(1024)
def cuts_of(block_bytes: int) -> tuple[Cut, ...]:
    """The cuts that a block of this size may be stored in. We write the first.

    The plain cut makes parts as large as they may be. The fitted one ends the last of those where
    it fills an allocation, and has one more part. Changing either would lose every stored block.
    """
    starts = range(0, block_bytes, PART_BYTES)
    plain = Cut((*starts, block_bytes), tuple(map(str, range(len(starts)))))
    last = block_bytes - starts[-1]
    below, allocated = _allocations_around(last + _MARGIN)
    if block_bytes < _LEAST_FITTED_BYTES or allocated - last <= block_bytes * _MOST_WASTE:
        return (plain,)
    # The leading zero hides these from older releases' reads, but not from their admin commands.
    labels = tuple(f"0{part}" for part in range(len(starts) + 1))
    return Cut((*starts, starts[-1] + below - _MARGIN, block_bytes), labels), plain


def bytes_in_redis(block_bytes: int) -> int:
    """About what a block takes of the server's memory."""
    parts = pairwise(cuts_of(block_bytes)[0].bounds)
    return sum(_allocations_around(stop - start + _MARGIN)[1] for start, stop in parts)


def _allocations_around(size: int) -> tuple[int, int]:
    """jemalloc's largest size under this one, and its next. It has four for each doubling."""
    step = 1 << (size - 1).bit_length() - 3
    allocated = ceil_div(size, step) * step
    return allocated - step, allocated


def make_header(name: bytes, part: int, writer: bytes, payload: memoryview) -> bytes:
    """`name` is the value's key without the prefix, so a copy under another key fails the check."""
    fields = _FIELDS.pack(_MAGIC, VERSION, 0, part, len(payload), writer)
    checksum = xxhash.xxh3_128(fields + name)
    checksum.update(payload)
    return fields + checksum.digest()


def check_header(header: bytes, name: bytes, part: int, payload: memoryview) -> bytes | None:
    """The writer's id if the value is sound. Nothing in the header is trusted before that."""
    writer = header[_FIELDS.size - 16 : _FIELDS.size]
    return writer if header == make_header(name, part, writer, payload) else None


def value_names(namespace_id: str, keys: Sequence[bytes], parts: int) -> list[bytes]:
    """The names of the blocks' values in the plain cut."""
    return Cut((), tuple(map(str, range(parts)))).names(namespace_id, keys)


class KeySpace:
    """Our corner of a Redis that others may use too."""

    def __init__(self, prefix: str) -> None:
        self.prefix = f"{prefix}:v{VERSION}:".encode()
        self.descriptions = self.prefix + b"namespaces"
        self._ours = re.compile(
            re.escape(self.prefix) + rb"([0-9a-f]{16}:\{(?:[0-9a-f]{32}){1,2}\}:([0-9]{1,6}))"
        )

    def around_key(self, namespace_id: str, label: str) -> tuple[bytes, bytes]:
        """What stands before and after a block's key, in hex, in a value's Redis key."""
        return self.prefix + f"{namespace_id}:{{".encode(), f"}}:{label}".encode()

    def pattern(self, namespace_id: str | None) -> bytes:
        """For SCAN. It can match others' keys too, so `parse` has the last word."""
        start = self.prefix + (f"{namespace_id}:".encode() if namespace_id else b"")
        return re.sub(rb"[\\*?\[\]]", rb"\\\g<0>", start) + b"*"

    def parse(self, redis_key: bytes) -> tuple[bytes, int] | None:
        """A value's name and part number, or None if the key is not one of our blocks'."""
        match = self._ours.fullmatch(redis_key)
        return (match[1], int(match[2])) if match else None
