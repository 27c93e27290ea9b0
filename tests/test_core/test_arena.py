"""The arena's memory, with huge pages and without."""

import os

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
