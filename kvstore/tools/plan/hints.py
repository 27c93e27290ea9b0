"""Gives a policy a trace's `return_in` hints, and ends each when the service would."""

import heapq

from kvstore.core.advice import Advice
from kvstore.core.index import Table
from kvstore.core.policy.advised import Advised
from kvstore.core.policy.advised_chain import AdvisedChain


class Hints:
    def __init__(self, policy: Advised, table: Table) -> None:
        self._policy, self._table = policy, table
        self._by_last_key: dict[bytes, AdvisedChain] = {}
        self._lapses: list[tuple[float, bytes]] = []

    def end_lapsed(self, now: float) -> None:
        while self._lapses and self._lapses[0][0] <= now:
            _, key = heapq.heappop(self._lapses)
            chain = self._by_last_key.get(key)
            if chain and chain.given + chain.advice.lifetime <= now:
                self._policy.withdraw(self._by_last_key.pop(key))

    def end_returned(self, keys: list[bytes]) -> None:
        for key in filter(self._by_last_key.__contains__, keys):
            self._policy.withdraw(self._by_last_key.pop(key))

    def give(self, advice: Advice, keys: list[bytes]) -> None:
        chain = self._policy.advise(advice, [(self._table, key) for key in keys])
        self._by_last_key[keys[-1]] = chain
        heapq.heappush(self._lapses, (chain.given + advice.lifetime, keys[-1]))
