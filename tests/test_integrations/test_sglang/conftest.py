"""Real SGLang servers with tiny models."""

import functools
import random

import pytest

from support import sglang_models
from support.servers import wait_until
from support.sglang_flags import linker_flags
from support.sglang_server import SglangServer, preload

PAGE = 16


def prompt(length, seed=0):
    return random.Random(seed).choices(range(10, 1000), k=length)


def same(one, other):
    return one.tokens == other.tokens and one.logprobs == pytest.approx(other.logprobs, abs=1e-3)


def found(service, tokens, **how):
    """The tokens that the lower tiers hold for the service's engine."""
    how.setdefault("engine", service.status()["engines"][0]["name"])
    return service.admin.lookup(tokens, **how).num_tokens


def wait_for_hit(service, tokens, count, **how):
    """Until so many tokens have been saved, down to the lowest tier."""
    wait_until(lambda: found(service, tokens, **how) == count)
    service.wait_for_no_pins()


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    preload()

    @functools.cache
    def write(shape="full_attention", seed=0):
        return getattr(sglang_models, shape)(tmp_path_factory.mktemp(shape), seed)

    return write


@pytest.fixture
def node(start_service, redis):
    return lambda **settings: start_service(
        **{"redis_url": redis.url, "host_memory": "64MiB"} | settings
    )


@pytest.fixture
def launch(cleanup, scratch):
    """Starts a server and does not wait for it. Without settings it is plain SGLang."""

    def launch(model, *flags, overlap=True, **settings):
        if service := settings.get("service"):
            settings["service"] = service.address
        # A tiny model takes no time, so by default no load would be worth waiting for.
        ours = linker_flags(**{"prefetch_timeout": 10} | settings) if settings else ()
        server = SglangServer(scratch, model, *ours, *flags, overlap=overlap)
        cleanup.push(server)
        return server

    return launch


@pytest.fixture
def start(launch):
    return lambda *arguments, **settings: launch(*arguments, **settings).__enter__()
