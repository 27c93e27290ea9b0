"""The host arena: anonymous shared memory, which ends with the last process that maps it."""

import ctypes
import errno
import fcntl
import mmap
import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

from kvstore.core import numa
from kvstore.core.errors import ConfigError
from kvstore.core.text import format_size

# Python's mmap module has none of these.
_MAP_FIXED, _PROT_NONE, _MADV_COLLAPSE = 0x10, 0, 25
# Pythons that are built for an old C library, as conda's is, lack these and `os.memfd_create`.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_SEAL_SHRINK, _F_SEAL_GROW = 1033, 2, 4
_HUGE_PAGE = 2 << 20
_MOST_HOLES = 16

_libc = ctypes.CDLL(None, use_errno=True)
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc_mmap = _libc.mmap
_libc_mmap.restype = ctypes.c_void_p
_libc_mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
# The arenas that this process has mapped, and where.
_addresses: WeakKeyDictionary[mmap.mmap, int] = WeakKeyDictionary()


class Location(NamedTuple):
    """Where the kernel has put an arena. `bytes_by_node` is empty if it does not say."""

    bytes_by_node: dict[int, int]
    huge_page_bytes: int


def create_arena(size: int, nodes: Sequence[int] = ()) -> int:
    """A descriptor for `size` bytes, which lie on these NUMA nodes in turn, 2 MiB at a time."""
    if sys.platform != "linux":
        raise ConfigError("kvstore's service runs only on Linux")
    if (descriptor := _libc.memfd_create(b"kvstore-arena", _MFD_CLOEXEC | _MFD_ALLOW_SEALING)) < 0:
        raise OSError(code := ctypes.get_errno(), f"memfd_create: {os.strerror(code)}")
    try:
        os.ftruncate(descriptor, size)
        # Allocated now, so that a shortage is an error here and not a SIGBUS later.
        with map_arena(descriptor, size, populate=False) as memory:
            offsets = range(0, size, _HUGE_PAGE)
            if not nodes:
                _allocate(descriptor, memory, offsets)
            for turn, node in enumerate(nodes):
                with numa.allocating_from(node, _addresses[memory], size):
                    _allocate(descriptor, memory, offsets[turn :: len(nodes)])
    except OSError as error:
        os.close(descriptor)
        raise ConfigError(f"host_memory: no {format_size(size)}: {error.strerror}") from None
    fcntl.fcntl(descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW)
    return int(descriptor)


def map_arena(descriptor: int, size: int, populate: bool = True) -> mmap.mmap:
    """`populate` maps every page at once, so that no transfer pays for page faults.

    Meanwhile, the process's other threads cannot map memory. That is seconds for a large arena.
    It holds other tenants' KV, so neither a core dump nor a forked child gets it.
    """
    # Mapped over a placeholder, because mmap.mmap would keep a copy of the descriptor that a
    # forked child could not find and close.
    memory = _placeholder(size)
    address = _addresses[memory] = _address_of(memory)
    flags = mmap.MAP_SHARED | (mmap.MAP_POPULATE if populate else 0)
    _map_over(address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor)
    memory.madvise(mmap.MADV_DONTDUMP)
    return memory


def locate_arena(memory: mmap.mmap) -> Location:
    """`memory` is a populated mapping from `map_arena`."""
    address, huge_page_bytes = _addresses[memory], 0
    with suppress(OSError, IndexError):
        ours = Path("/proc/self/smaps").read_bytes().split(b"\n%08x-" % address)[1]
        huge_page_bytes = int(ours.split(b"ShmemPmdMapped:")[1].split()[0]) << 10
    return Location(numa.bytes_by_node(address), huge_page_bytes)


def _allocate(descriptor: int, memory: mmap.mmap, offsets: range) -> None:
    """2 MiB at each offset, as a huge page if it can: a drive moves one as one piece.

    Most systems give shared memory none unless asked. Each grows from one small page, and on
    that page's NUMA node. The kernel's own interleaving would put all of those on one node.
    """
    has_huge_pages = True
    for offset in offsets:
        length = min(_HUGE_PAGE, len(memory) - offset)
        if has_huge_pages and length == _HUGE_PAGE:
            os.posix_fallocate(descriptor, offset, 1)
            try:
                memory.madvise(_MADV_COLLAPSE, offset, length)
                continue
            except OSError as error:
                # Any other error means a kernel older than 6.1, or that it has no more of them.
                has_huge_pages = error.errno == errno.EAGAIN
        os.posix_fallocate(descriptor, offset, length)


def _placeholder(size: int) -> mmap.mmap:
    """Starts on a huge page's boundary if it can, since only then are huge pages mapped whole.

    mmap.mmap takes no address, so this leaves it an aligned hole of just its size.
    """
    flags, room = mmap.MAP_PRIVATE | mmap.MAP_ANON, size + 2 * _HUGE_PAGE
    start = _libc_mmap(None, room, _PROT_NONE, flags, -1, 0)
    if start == ctypes.c_void_p(-1).value:
        return mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    first = start + _HUGE_PAGE - start % _HUGE_PAGE
    end = first + size + -size % mmap.PAGESIZE
    _libc.munmap(first, size)
    with ExitStack() as meanwhile:
        meanwhile.callback(_libc.munmap, start, first - start)
        meanwhile.callback(_libc.munmap, end, start + room - end)
        # The kernel may prefer other holes of about that size, so those are plugged first.
        for _ in range(_MOST_HOLES):
            if _address_of(memory := mmap.mmap(-1, size, mmap.MAP_PRIVATE)) % _HUGE_PAGE == 0:
                return memory
            meanwhile.enter_context(memory)
        return mmap.mmap(-1, size, mmap.MAP_PRIVATE)


def _address_of(memory: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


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
