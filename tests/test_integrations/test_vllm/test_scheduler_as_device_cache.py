"""vLLM's prefix cache under the tests for every `DeviceCache`."""

import pytest

from kvstore.integrations.vllm import prefix_cache
from support.device_cache_suite import *  # noqa: F403


class Device:
    def __init__(self, engine, service):
        self._engine, self._service = engine, service

    def store(self, tokens):
        self._engine.hit(tokens)
        self._engine.forget_device()

    def hint(self, tokens):
        return self._engine.hint(self._service, tokens)

    def own_hit(self, tokens):
        request = self._engine.add(tokens, 2)
        self._engine.run()
        was_loaded = request.request_id in self._engine.loaded
        return 0 if was_loaded else self._engine.began_at[request.request_id]

    def is_idle(self):
        return self._engine.free_blocks == 63  # vLLM keeps one as its null block.


@pytest.fixture
def device(patient, service, monkeypatch):
    monkeypatch.setattr(prefix_cache, "_STEP_SECONDS", 3600)  # The test steps the engine.
    return Device(patient(service), service)
