"""The service's own schedule for Python's garbage collector."""

import gc
import resource
import weakref
from types import SimpleNamespace

import pytest

from kvstore.server import collector

MIB = 1 << 20


class Cycle:
    def __init__(self):
        self.me = self


@pytest.fixture
def service(cleanup, monkeypatch):
    """Every collection counts as slow, and the test says how large the process is."""
    cleanup.callback(gc.set_threshold, *gc.get_threshold())
    cleanup.callback(gc.unfreeze)
    state = SimpleNamespace(memory=64 * MIB, blocks=0)
    monkeypatch.setattr(collector, "own_memory", lambda: state.memory)
    monkeypatch.setattr(collector, "_SLOW_SECONDS", -1)
    state.collect = collector.Collector(lambda: state.blocks).collect
    return state


def test_short_lived_cycles_are_collected(service):
    garbage = weakref.ref(Cycle())
    service.collect()
    assert garbage() is None


def test_frozen_cycles_go_once_memory_grows_without_the_index(service):
    garbage = weakref.ref(survivor := Cycle())
    service.collect()
    del survivor
    service.memory, service.blocks = 500 * MIB, 1_000_000
    service.collect()
    assert garbage(), "a growing index must not bring a full collection"
    service.memory = 800 * MIB
    service.collect()
    assert garbage() is None


def test_it_needs_no_spare_descriptor():
    collector.own_memory()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        assert collector.own_memory() > MIB
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
