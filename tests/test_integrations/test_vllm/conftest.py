"""Engines made of vLLM's real scheduler and a stand-in model."""

import pytest
from vllm.config import KVEventsConfig

from support.vllm_layers import SHAPES
from support.vllm_loop import Loop
from support.vllm_scheduler import Engine, make_config
from support.vllm_server import transfer_config


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Real engines run one test at a time, and the scheduler's tests beside them."""
    for item in items:
        is_light = item.path.name.startswith("test_scheduler")
        item.add_marker(pytest.mark.xdist_group("scheduler" if is_light else "engines"))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tmp_path_factory.mktemp("model")


@pytest.fixture
def start(cleanup, model):
    def start(
        service, role="kv_both", options=None, num_blocks=64, ranks=1, layers=None, **settings
    ):
        """`service` may be a list, with that of each rank's machine."""
        services = service if isinstance(service, list) else None
        service, ranks = (services[0], len(services)) if services else (service, ranks)
        transfer = transfer_config(role, service=service.address, drain_timeout=1, **settings)
        vllm_config = make_config(transfer=transfer, **{"folder": model} | (options or {}))
        engine = Engine(vllm_config, num_blocks, ranks, layers, services)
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


@pytest.fixture
def looping(cleanup):
    def looping(make_engine):
        loop = Loop(make_engine)
        cleanup.callback(loop.close)
        return loop, loop.engine

    return looping


@pytest.fixture
def with_events(model, cleanup):
    def with_events(service):
        transfer = transfer_config(service=service.address, prefetch_timeout=10)
        vllm_config = make_config(model, transfer)
        vllm_config.kv_events_config = KVEventsConfig(enable_kv_cache_events=True, publisher="null")
        engine = Engine(vllm_config)
        cleanup.callback(engine.close)
        engine.events = []
        engine.scheduler.kv_event_publisher.publish = lambda batch: engine.events.extend(
            batch.events
        )
        return engine

    return with_events
