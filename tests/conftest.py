import os
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

import kvstore
from support.blocks import SPEC
from support.proxy import Proxy
from support.servers import RedisServer, Service

os.environ["PATH"] = f"{Path(__file__).parents[1] / '.tools/bin'}{os.pathsep}{os.environ['PATH']}"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# Tests run side by side, and torch's threads spin while they wait for each other.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"
for variable in [name for name in os.environ if name.startswith("KVSTORE_")]:
    del os.environ[variable]


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def scratch(cleanup):
    """A folder whose path is short enough for Unix sockets."""
    path = tempfile.mkdtemp(prefix="kvtest-", dir="/tmp")
    cleanup.callback(shutil.rmtree, path)
    return Path(path)


@pytest.fixture(params=["redis-server", "valkey-server"])
def either_product(request, monkeypatch):
    """Name it before any fixture that starts a server."""
    if not (program := shutil.which(request.param)):
        pytest.skip(f"{request.param} is not installed")
    monkeypatch.setattr("support.servers.find_redis", lambda: program)


@pytest.fixture
def start_redis(cleanup, scratch):
    return lambda *settings: cleanup.enter_context(RedisServer(scratch, *settings))


@pytest.fixture
def redis(start_redis):
    return start_redis()


@pytest.fixture
def proxy(cleanup, redis):
    return cleanup.enter_context(Proxy(redis.port))


@pytest.fixture
def start_service(cleanup, scratch):
    return lambda **settings: cleanup.enter_context(Service(scratch, **settings))


@pytest.fixture
def service(start_service, redis):
    return start_service(redis_url=redis.url)


@pytest.fixture
def open_store(cleanup):
    def open_store(service=None, spec=SPEC, name=None, blocks=32, **settings):
        if service:
            settings["service"] = service.address
        settings = {"device": "cpu", "drain_timeout": 2} | settings
        config = kvstore.CacheConfig(num_gpu_blocks_override=blocks, **settings)
        return cleanup.enter_context(kvstore.Store(spec, config, name))

    return open_store
