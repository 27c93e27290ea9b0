import sys
import tempfile
from pathlib import Path

import pytest
import torch

import kvstore
from kvstore.integrations.transformers import CachedModel, StaticKVCache
from kvstore_kernels.mover import Mover
from support.servers import ROOT, RedisServer, Service


@pytest.fixture(scope="package")
def servers():
    with (
        tempfile.TemporaryDirectory(prefix="kvtest-", dir="/tmp") as folder,
        RedisServer(Path(folder)) as redis,
        Service(Path(folder), redis_url=redis.url, host_memory="64MiB") as service,
    ):
        yield redis, service


@pytest.fixture(autouse=True)
def one_thread(cleanup):
    """On a busy machine, threads make such small models many times slower."""
    cleanup.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(1)


@pytest.fixture
def loaded(monkeypatch):
    """A list that gains the bytes of each copy to the device."""
    sizes, copy = [], Mover.copy

    def counted(mover, arena, offsets, *others, **options):
        if options["to_device"]:
            sizes.append(len(offsets) * mover.pages.block_bytes)
        return copy(mover, arena, offsets, *others, **options)

    monkeypatch.setattr(Mover, "copy", counted)
    return sizes


@pytest.fixture
def redis(servers):
    return servers[0]


@pytest.fixture
def service(servers, redis):
    """Shared, and empty at each test's start."""
    servers[1].wait_for_no_pins()
    servers[1].admin.clear(None, ["host"])
    redis.client.flushall()
    return servers[1]


@pytest.fixture
def wrap(service, cleanup):
    """`static` has a StaticKVCache's arguments, and `config` has settings."""

    def wrap(model, blocks=32, static=None, config=None, **options):
        settings = {"service": service.address, "num_gpu_blocks_override": blocks} | (config or {})
        if static is not None:
            sizes = {"max_batch_size": 3, "max_cache_len": 128}
            options["cache"] = StaticKVCache(model, **sizes | static)
        return cleanup.enter_context(CachedModel(model, kvstore.CacheConfig(**settings), **options))

    return wrap


@pytest.fixture
def leave_in_redis(service):
    def leave_in_redis(cached, *prompt, **options):
        output = cached.generate(*prompt, **{"max_new_tokens": 20, "do_sample": False} | options)
        assert cached.store.flush().dropped == 0
        service.wait_for_no_pins()
        service.admin.clear(None, ["host"])
        return output

    return leave_in_redis


@pytest.fixture
def example_engine(service, monkeypatch, cleanup):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setenv("KVSTORE_SERVICE", service.address)
    cleanup.callback(sys.modules.pop, "batching_engine")
    from batching_engine import Engine

    def example_engine(model, num_blocks):
        model.config.name_or_path = "tiny"
        engine = Engine(model, "r1", num_blocks)
        cleanup.enter_context(engine.store)
        return engine

    return example_engine
