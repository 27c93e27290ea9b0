"""A Store's pool under the tests for every `DeviceCache`."""

import pytest

from support.blocks import fetch, save, wipe
from support.device_cache_suite import *  # noqa: F403


class Device:
    def __init__(self, store, service):
        self._store, self._router = store, service.admin

    def store(self, tokens):
        save(self._store, self._store.keys(tokens))
        wipe(self._store)

    def hint(self, tokens):
        return self._router.prefetch(tokens, engine=self._store.name, tier="device").result()

    def own_hit(self, tokens):
        keys = self._store.keys(tokens)
        if not (hit := fetch(self._store, keys).from_device):
            save(self._store, keys)
        return 16 * hit

    def is_idle(self):
        return self._store.available_blocks == 64


@pytest.fixture
def device(open_store, service):
    return Device(open_store(service, blocks=64), service)
