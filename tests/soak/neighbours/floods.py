"""Routers that ask for more than the service can serve, and go on when they are refused."""

import itertools

import grpc

from kvstore.v1 import cache_pb2
from soak.content import tokens
from soak.ledger import Load
from soak.neighbours.namespace import TARGET
from soak.plan import PATIENCE

_LONG_PROMPT_BLOCKS = 8192


class _Flood:
    def __init__(self, ledger, address, method, requests, at_once, pause):
        self._channel = grpc.insecure_channel(address)
        self._method = self._channel.unary_unary(f"/kvstore.v1.CacheService/{method}")
        self._requests, self._at_once, self._calls, self._refused = requests, at_once, [], 0
        self.run = Load(ledger, [self._top_up], lambda _: pause).run

    def refused(self):
        return self._refused

    def _top_up(self):
        for call in [call for call in self._calls if call.done()]:
            self._calls.remove(call)
            if call.code() is grpc.StatusCode.RESOURCE_EXHAUSTED:
                self._refused += 1
            else:
                call.result()
        while len(self._calls) < self._at_once:
            self._calls.append(self._method.future(next(self._requests)))


class HintFlood(_Flood):
    def __init__(self, ledger, address, priority):
        fields = {"target": TARGET, "timeout_seconds": PATIENCE, "priority": priority}
        requests = (
            cache_pb2.PrefetchRequest(
                prompt={"token_ids": tokens(n, 8)}, **fields
            ).SerializeToString()
            for n in itertools.count()
        )
        super().__init__(ledger, address, "Prefetch", requests, at_once=32, pause=0.05)


class LookupFlood(_Flood):
    def __init__(self, ledger, address, number):
        prompt = {"token_ids": tokens(number, _LONG_PROMPT_BLOCKS)}
        request = cache_pb2.LookupRequest(target=TARGET, prompt=prompt, timeout_seconds=PATIENCE)
        requests = itertools.repeat(request.SerializeToString())
        # Half as many again as the service lets in.
        super().__init__(ledger, address, "Lookup", requests, at_once=96, pause=0.2)
