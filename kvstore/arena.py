"""The host arena: anonymous shared memory, which ends with the last process that maps it."""

import fcntl
import mmap
import os
import secrets
import sys

from kvstore.errors import ConfigError
from kvstore.text import format_size


def create_arena(size: int) -> int:
    """A descriptor for `size` bytes."""
    if sys.platform == "linux":
        descriptor = os.memfd_create("kvstore-arena", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        try:
            # Allocated now, so that a shortage is an error here and not a SIGBUS later.
            os.posix_fallocate(descriptor, 0, size)
        except OSError as error:
            os.close(descriptor)
            raise ConfigError(f"host_memory: no {format_size(size)}: {error.strerror}") from None
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
    else:
        import _posixshmem

        name = f"/kvstore-{secrets.token_hex(8)}"
        descriptor = _posixshmem.shm_open(name, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600)
        _posixshmem.shm_unlink(name)
        os.ftruncate(descriptor, size)
    return descriptor


def map_arena(descriptor: int, size: int, populate: bool = True) -> mmap.mmap:
    """`populate` maps every page at once, so that no transfer pays for page faults.

    Meanwhile, the process's other threads cannot map memory. That is seconds for a large arena.
    """
    flags = getattr(mmap, "MAP_POPULATE", 0) if populate else 0
    return mmap.mmap(descriptor, size, mmap.MAP_SHARED | flags)
