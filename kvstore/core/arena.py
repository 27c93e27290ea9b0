"""The host arena: anonymous shared memory, which ends with the last process that maps it."""

import ctypes
import fcntl
import mmap
import os
import sys
from contextlib import suppress
from weakref import WeakKeyDictionary

from kvstore.core.errors import ConfigError
from kvstore.core.text import format_size

# Python's mmap module has none of these.
_MAP_FIXED, _PROT_NONE, _MADV_COLLAPSE = 0x10, 0, 25
_HUGE_PAGE = 2 << 20

_libc_mmap = ctypes.CDLL(None, use_errno=True).mmap
_libc_mmap.restype = ctypes.c_void_p
_libc_mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
# The arenas that this process has mapped, and where.
_addresses: WeakKeyDictionary[mmap.mmap, int] = WeakKeyDictionary()


def create_arena(size: int) -> int:
    """A descriptor for `size` bytes."""
    if sys.platform != "linux":
        raise ConfigError("kvstore's service runs only on Linux")
    descriptor = os.memfd_create("kvstore-arena", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    try:
        os.ftruncate(descriptor, size)
        with suppress(OSError):  # The kernel is older than 6.1, or has no more of them.
            _allocate_huge_pages(descriptor, size - size % _HUGE_PAGE)
        # Allocated now, so that a shortage is an error here and not a SIGBUS later.
        os.posix_fallocate(descriptor, 0, size)
    except OSError as error:
        os.close(descriptor)
        raise ConfigError(f"host_memory: no {format_size(size)}: {error.strerror}") from None
    fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
    return descriptor


def map_arena(descriptor: int, size: int, populate: bool = True) -> mmap.mmap:
    """`populate` maps every page at once, so that no transfer pays for page faults.

    Meanwhile, the process's other threads cannot map memory. That is seconds for a large arena.
    It holds other tenants' KV, so neither a core dump nor a forked child gets it.
    """
    # Mapped over a placeholder, because mmap.mmap would keep a copy of the descriptor that a
    # forked child could not find and close.
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    address = _addresses[memory] = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    flags = mmap.MAP_SHARED | (mmap.MAP_POPULATE if populate else 0)
    _map_over(address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor)
    memory.madvise(mmap.MADV_DONTDUMP)
    return memory


def _allocate_huge_pages(descriptor: int, size: int) -> None:
    """A drive moves a huge page as one piece, and an engine maps it at once.

    Most systems give shared memory none unless asked. Each grows from one small page.
    """
    if not size:
        return
    with map_arena(descriptor, size, populate=False) as memory:
        for offset in range(0, size, _HUGE_PAGE):
            os.posix_fallocate(descriptor, offset, 1)
            memory.madvise(_MADV_COLLAPSE, offset, _HUGE_PAGE)


def _map_over(address: int, size: int, protection: int, flags: int, descriptor: int) -> None:
    if _libc_mmap(address, size, protection, flags | _MAP_FIXED, descriptor, 0) != address:
        number = ctypes.get_errno()
        raise OSError(number, f"cannot map the arena: {os.strerror(number)}")


def _let_go_after_fork() -> None:
    """A child would keep a dead service's arena alive.

    MADV_DONTFORK would leave a hole. The child could reuse it, and then lose what it had put
    there when the inherited mmap object unmaps its range.
    """
    for memory, address in _addresses.items():
        if not memory.closed:
            _map_over(address, len(memory), _PROT_NONE, mmap.MAP_PRIVATE | mmap.MAP_ANON, -1)


os.register_at_fork(after_in_child=_let_go_after_fork)
