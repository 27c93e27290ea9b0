"""Whatever a public call is given, it works or raises a documented error, and harms nothing.

Each round makes one call with one or two of its arguments replaced. A failure names its seed.
"""

import asyncio
import inspect
import logging
import random
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch

import kvstore
from support.blocks import BLOCK_BYTES, SPEC, content, fetch, save, tokens, wipe
from support.servers import wait_until

ROUNDS = 600
DOCUMENTED = (TypeError, ValueError, kvstore.KVStoreError)
ODD = [
    *(None, True, False, 0, 1, -1, 2**31, 2**32, 2**64, -(2**64), 10**400),
    *(0.5, 1.0, -0.0, 1e-320, 1e300, float("nan"), float("inf"), 1j),
    *(Decimal("0.5"), Fraction(1, 2), np.float32(0.5), np.float16(2), np.int8(1), np.uint64(2)),
    *(np.bool_(True), np.array(0.5), np.array([1, 2]), np.zeros((2, 2)), np.array([], int)),
    *(torch.tensor(1), torch.tensor(0.5), torch.tensor([1, 2]), torch.ones(32, 2)),
    *("", "1", "ab", "abc", "\0", "\ud800", "é" * 5000, b"", b"ab", bytes(32), bytearray(32)),
    *((), [], {}, {1, 2}, {"a": 1, "b": 2}, range(2), [None], [[1, 2]], [1, 1], [-1], [0.5]),
    *(["a", "b"], ("a", 1), ("a", "\0"), ("a", "b", 1), ("a", "b", None), ("a", "b", "\ud800")),
    *([("a", 0, 1)], [("a", 2**40, 1)], [("a", 0, 0)], [(1, 0, 1)], [b""], [bytes(32)] * 2),
    *(Path("a"), object(), int, len),
]

pytestmark = pytest.mark.parametrize("seed", [0, 1])


@pytest.fixture(autouse=True)
def no_error_in_the_background(caplog):
    yield
    logged = caplog.get_records("call")
    assert [each.message for each in logged if each.levelno >= logging.ERROR] == []


def odd_calls(seed, calls):
    """`calls` has each function, with a maker of sound arguments for a round."""
    rng = random.Random(seed)
    for number in range(1, ROUNDS + 1):
        function, sound = rng.choice(calls)
        arguments = sound(number)
        for name in rng.sample(sorted(arguments), min(rng.choice([1, 1, 2]), len(arguments))):
            arguments[name] = rng.choice(ODD)
        yield function, arguments


class Outcomes:
    """Swallows the documented errors. Both outcomes must be common, or the test shows nothing."""

    def __init__(self):
        self.worked = self.refused = 0

    def of(self, function, arguments):
        self._call = f"{function.__qualname__}({arguments!r:.2000})"
        return self

    def __enter__(self):
        pass

    def __exit__(self, kind, error, _):
        self.worked += kind is None
        self.refused += isinstance(error, DOCUMENTED)
        if error:
            error.add_note(self._call)
        return isinstance(error, DOCUMENTED)

    def check(self):
        assert min(self.worked, self.refused) > ROUNDS // 30


def try_all(seed, calls):
    outcomes = Outcomes()
    for function, arguments in odd_calls(seed, calls):
        with outcomes.of(function, arguments):
            function(**arguments)
    outcomes.check()


def prompt(number):
    return {"token_ids": tokens(2, number), "salt": "s", "lora": ("a", "/a", "v1"), "media": ()}


def test_making_keys(seed):
    def sound(number):
        recipe = {"block_size": 16, "algo": "sha256", "seed": None, "prompt_embeds": None}
        return prompt(number) | recipe

    try_all(seed, [(kvstore.block_keys, sound)])


def test_a_store(seed, open_store, service):
    store = open_store(service)
    save(store, store.keys(tokens(4)))

    def keys(number):
        return {"keys": store.keys(tokens(2, number))}

    def prefetch(**arguments):
        store.prefetch(**arguments).result().release()

    def commit(count, keys):
        with store.allocate(count) as lease:
            store.commit(keys, lease)

    calls = [
        (lambda **arguments: store.lookup(store.keys(**arguments)), prompt),
        (store.lookup, lambda number: keys(number) | {"timeout": 1}),
        (prefetch, lambda number: keys(number) | {"timeout": 1, "priority": 0}),
        (commit, lambda number: keys(number) | {"count": 2}),
        (store.flush, lambda _: {"timeout": 1}),
    ]
    try_all(seed, calls)
    wait_until(lambda: store.available_blocks == 32)
    wipe(store)
    assert fetch(store, store.keys(tokens(4)), timeout=30).from_host == 4
    service.wait_for_no_pins()
    wait_until(lambda: service.status()["device"]["pinned_bytes"] == 0)


def test_a_tensor_store(seed, service, cleanup):
    config, layers = kvstore.CacheConfig(service=service.address), torch.rand(2, 4, 64)
    store = cleanup.enter_context(kvstore.TensorStore(SPEC, config, layers=[*layers], layout="x"))
    stored, expected = store.keys(tokens(2)), layers[:, :2].clone()
    assert store.save(stored, [0, 1]).wait()
    hit = store.prefetch(stored, timeout=30).result()

    def load(layer, **arguments):
        loading = store.load(**arguments)
        loading.wait()
        loading.wait(layer)

    def save(timeout, **arguments):
        saving = store.save(**arguments)
        assert saving.wait()
        saving.wait(timeout)

    blocks = {"block_ids": [2, 3], "group": 0}
    options = {"hit": hit, "start": 0, "layers_at_once": 1, "priority": 0, "layer": 0}
    calls = [
        (load, lambda _: blocks | options),
        (save, lambda number: blocks | {"keys": store.keys(tokens(2, number)), "timeout": 1}),
        (hit.positions, lambda _: {"group": 0}),
    ]
    try_all(seed, calls)
    layers.zero_()
    store.load(hit, [0, 1]).wait()
    assert torch.equal(layers[:, :2], expected)
    hit.release()
    service.wait_for_no_pins()


@pytest.mark.parametrize("kind", [kvstore.Client, kvstore.AsyncClient])
def test_a_client(seed, kind, open_store, service):
    store = open_store(service, name="a")
    save(store, store.keys(tokens(4)))

    def by_tokens(number):
        return prompt(number) | {"engine": "a", "timeout": 5}

    def by_keys(number):
        keys = store.keys(tokens(2, number))
        return {"keys": keys, "salted": False, "namespace": store.namespace, "timeout": 5}

    async def settled(result):
        return await result if inspect.iscoroutine(result) else result

    async def route():
        client, outcomes, calls = kind(service.address, grace=30), Outcomes(), []
        for chain in (by_tokens, by_keys):
            calls += [
                (client.lookup, chain),
                (client.get, chain),
                (client.prefetch, lambda n, c=chain: c(n) | {"tier": "device", "priority": 0}),
                (client.put, lambda n, c=chain: c(n) | {"blocks": [bytes(BLOCK_BYTES)] * 2}),
            ]
        for function, arguments in odd_calls(seed, calls):
            with outcomes.of(function, arguments):
                result = await settled(function(**arguments))
                if inspect.isawaitable(result):
                    await result
        outcomes.check()
        got = await settled(client.get(tokens(4), engine="a"))
        await settled(client.close())
        return got

    assert asyncio.run(route()) == list(map(content, store.keys(tokens(4))))
