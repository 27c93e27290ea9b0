"""A router that looks up, hints, puts and gets over gRPC, on every service."""

import random
from contextlib import suppress
from functools import partial

import numpy as np

import kvstore
from kvstore import Client
from soak.content import SMALL, make_blocks
from soak.ledger import Load
from soak.plan import ROUTER_GRACE

_WRITER = 7


def _connect(dial):
    """So that no timed call includes the first handshake."""
    client = Client(**dial, grace=ROUTER_GRACE)
    with suppress(kvstore.UnavailableError):
        client.engines()
    return client


class Router:
    def __init__(self, ledger, targets, plan):
        """`targets` maps a service's name to how to dial it and an engine of the small model."""
        self._ledger = ledger
        requests = [
            partial(
                self._request,
                _connect(dial),
                service,
                engine,
                random.Random(f"{plan.seed} {service}"),
            )
            for service, (dial, engine) in targets.items()
        ]
        load = Load(ledger, requests, partial(plan.pause, 0.15))
        self.run, self.rest = load.run, load.rest

    def _request(self, client, service, engine, rng):
        tokens, timeout = SMALL.pick_prompt(rng), rng.choice((0.02, 0.1, 0.25))
        timed = partial(self._ledger.timed, service=service)
        call = rng.choice((self._lookup, self._hint, self._hint, self._get, self._put))
        try:
            call(client, timed, rng, tokens, engine=engine, timeout=timeout)
        except (kvstore.UnavailableError, kvstore.NotFoundError):
            self._ledger.count(router_refused=1)  # The service or the engine is away.
        else:
            self._ledger.count(router_answered=1)

    def _lookup(self, client, timed, rng, tokens, **request):
        with timed("router lookup", request["timeout"]):
            client.lookup(tokens, **request)

    def _hint(self, client, timed, rng, tokens, **request):
        with timed("router prefetch", 0):
            job = client.prefetch(tokens, tier=rng.choice(("host", "device")), **request)
        with timed("router result", request["timeout"]):
            job.result()
        if rng.random() < 0.3:
            with timed("router release", 0):
                job.release()

    def _get(self, client, timed, rng, tokens, **request):
        # The timeout covers the fetch, and the grace the transfer of what was fetched.
        with self._ledger.timed("router get", request["timeout"] + ROUTER_GRACE):
            blocks = client.get(tokens, **request)
        if blocks:
            rows = np.frombuffer(b"".join(blocks), np.uint64).reshape(len(blocks), -1)
            self._ledger.check(SMALL, kvstore.block_keys(tokens)[: len(blocks)], rows)
            self._ledger.count(grpc=len(blocks))

    def _put(self, client, timed, rng, tokens, **request):
        blocks = make_blocks(SMALL, kvstore.block_keys(tokens), _WRITER)
        # Only the client knows a put's timeout, so it always takes the grace too.
        with self._ledger.timed("router put", request["timeout"] + ROUTER_GRACE):
            client.put(blocks, tokens, **request)
