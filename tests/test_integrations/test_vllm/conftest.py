"""Engines made of vLLM's real scheduler and a stand-in model."""

import pytest

from support.vllm_layers import SHAPES
from support.vllm_scheduler import Engine, make_config
from support.vllm_server import transfer_config


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tmp_path_factory.mktemp("model")


@pytest.fixture
def start(cleanup, model):
    def start(
        service, role="kv_both", options=None, num_blocks=64, ranks=1, layers=None, **settings
    ):
        transfer = transfer_config(role, service=service.address, drain_timeout=1, **settings)
        engine = Engine(make_config(model, transfer, **options or {}), num_blocks, ranks, layers)
        cleanup.callback(engine.close)
        return engine

    return start


@pytest.fixture
def patient(start):
    """The model here takes no time, so by default no load would be worth waiting for."""
    return lambda *arguments, **settings: start(*arguments, **{"prefetch_timeout": 10} | settings)


@pytest.fixture
def shaped(patient):
    def shaped(service, shape, options=None, **settings):
        options = (options or {}) | {"cache": SHAPES[shape].get("cache")}
        return patient(service, options=options, layers=SHAPES[shape]["layers"], **settings)

    return shaped
