"""The keys and values that we store in Redis. docs/format.md gives them byte by byte."""

import os
import re
import struct
from collections.abc import Sequence

import xxhash

from kvstore.core.reach import ceil_div
from kvstore.core.tenants import NO_TENANT, TENANT_BYTES

VERSION = 1
_MAGIC = b"KVSB"
# Magic, version, a spare field, part number, payload length, writer's id. The checksum follows.
_FIELDS = struct.Struct("<4sHHII16s")
HEADER_BYTES = _FIELDS.size + 16
# Redis slows down on larger values. The margin keeps a full part within a 4 MiB allocation.
PART_BYTES = (4 << 20) - 256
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


def count_parts(block_bytes: int) -> int:
    return ceil_div(block_bytes, PART_BYTES)


def split(block: memoryview) -> list[memoryview]:
    return [block[start : start + PART_BYTES] for start in range(0, len(block), PART_BYTES)]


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
    """The names of the blocks' values. The braces keep a block's parts on one Cluster shard."""
    return [
        f"{namespace_id}:{{{key.hex()}}}:{part}".encode() for key in keys for part in range(parts)
    ]


class KeySpace:
    """Our corner of a Redis that others may use too."""

    def __init__(self, prefix: str) -> None:
        self.prefix = f"{prefix}:v{VERSION}:".encode()
        self.descriptions = self.prefix + b"namespaces"
        self._ours = re.compile(
            re.escape(self.prefix) + rb"([0-9a-f]{16}:\{(?:[0-9a-f]{32}){1,2}\}:([0-9]{1,6}))"
        )

    def around_key(self, namespace_id: str, part: int) -> tuple[bytes, bytes]:
        """What stands before and after a block's key, in hex, in a value's Redis key."""
        return self.prefix + f"{namespace_id}:{{".encode(), b"}:%d" % part

    def pattern(self, namespace_id: str | None) -> bytes:
        """For SCAN. It can match others' keys too, so `parse` has the last word."""
        start = self.prefix + (f"{namespace_id}:".encode() if namespace_id else b"")
        return re.sub(rb"[\\*?\[\]]", rb"\\\g<0>", start) + b"*"

    def parse(self, redis_key: bytes) -> tuple[bytes, int] | None:
        """A value's name and part number, or None if the key is not one of our blocks'."""
        match = self._ours.fullmatch(redis_key)
        return (match[1], int(match[2])) if match else None
