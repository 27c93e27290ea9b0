"""The arena's memory, with huge pages and without."""

import mmap
import os
from pathlib import Path

import pytest

from kvstore.core import arena

_NO_SUCH_ADVICE = 9999


@pytest.mark.parametrize("advice", [arena._MADV_COLLAPSE, _NO_SUCH_ADVICE])
@pytest.mark.parametrize("size", [4096, 2 << 20, (5 << 20) + 64])
def test_it_has_its_exact_size_and_all_its_pages(cleanup, monkeypatch, size, advice):
    monkeypatch.setattr(arena, "_MADV_COLLAPSE", advice)
    cleanup.callback(os.close, descriptor := arena.create_arena(size))
    found = os.fstat(descriptor)
    assert found.st_size == size <= found.st_blocks * 512
    with arena.map_arena(descriptor, size) as one, arena.map_arena(descriptor, size) as other:
        one[-1] = 7
        assert other[:] == bytes(size - 1) + b"\x07"


def _huge_page_bytes(cleanup, size):
    cleanup.callback(os.close, descriptor := arena.create_arena(size))
    with arena.map_arena(descriptor, size) as memory:
        return arena.locate_arena(memory).huge_page_bytes


def test_a_size_that_is_no_multiple_of_a_huge_page_gets_them_too(cleanup):
    if _huge_page_bytes(cleanup, 32 << 20) < 32 << 20:
        pytest.skip("this kernel gives shared memory no huge pages, or has none left")
    assert _huge_page_bytes(cleanup, (33 << 20) + 64) == 32 << 20


def test_it_starts_on_a_huge_pages_boundary_whatever_holes_the_process_has(cleanup):
    size = (33 << 20) + 64
    cleanup.callback(os.close, descriptor := arena.create_arena(size))
    neighbours = [cleanup.enter_context(mmap.mmap(-1, size)) for _ in range(7)]
    for hole in neighbours[1::2]:
        hole.close()
    with arena.map_arena(descriptor, size) as memory:
        assert arena._addresses[memory] % (2 << 20) == 0


def test_without_huge_pages_none_are_reported(cleanup):
    assert _huge_page_bytes(cleanup, 1 << 20) == 0


def test_mapping_it_leaves_no_address_space_behind(cleanup):
    def reserved():
        return Path("/proc/self/maps").read_text().count(" ---p ")

    cleanup.callback(os.close, descriptor := arena.create_arena(size := (3 << 20) + 64))
    before = reserved()
    with arena.map_arena(descriptor, size):
        assert reserved() <= before


def test_an_arena_is_sealed_under_a_python_that_lacks_the_calls_for_it(monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)
    monkeypatch.delattr("fcntl.F_ADD_SEALS", raising=False)
    descriptor = arena.create_arena(1 << 20)
    try:
        assert not os.get_inheritable(descriptor)
        for size in (0, 2 << 20):
            with pytest.raises(PermissionError):
                os.ftruncate(descriptor, size)
    finally:
        os.close(descriptor)
