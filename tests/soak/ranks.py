"""An engine of two tensor-parallel ranks, each in a process of its own."""

import dataclasses
import threading
import time

from soak.engine import TIMEOUTS, PoolEngine


class _Rank(PoolEngine):
    def __init__(self, ledger, name, model, settings, plan, rank, pipe):
        self._rank, self._pipe, self._turn = rank, pipe, threading.Lock()
        # One thread decides the requests, since all ranks must make the same calls.
        model = dataclasses.replace(model, name="sharded", threads=1, prompts=24, turnover=1)
        super().__init__(ledger, name, model, settings, plan)

    def _open(self, _, settings):
        return super()._open("sharded", settings, tp_size=2, tp_rank=self._rank)

    def _content_keys(self, keys):
        """So that the other rank's block is a wrong one."""
        return [bytes([self._rank]) + key for key in keys]

    def _hit(self, prompt, timeout):
        return self._serve(0, self._store.keys(prompt), timeout).num_blocks


class Leader(_Rank):
    """Rank 0 passes each request on, and compares the two hits."""

    def __init__(self, ledger, name, model, settings, plan, pipe, service):
        self._service = service
        super().__init__(ledger, name, model, settings, plan, 0, pipe)

    def hit_together(self, number, timeout):
        prompt = self._model.probe_prompt(number)
        self._both_hit(prompt, timeout)
        return self._both_hit(prompt, timeout) == [self._model.probe_blocks] * 2

    def _request(self, lane, rng):
        self._both_hit(self._model.pick_prompt(rng), rng.choice(TIMEOUTS))

    def _both_hit(self, prompt, timeout):
        with self._turn:
            started = time.monotonic()
            self._pipe.send((prompt, timeout))
            try:
                own = self._hit(prompt, timeout)
            finally:
                other = self._pipe.recv()
        if own == other:
            self._ledger.count(votes=1, agreed_hits=own > 0)
        else:
            self._ledger.count(votes=1)
            self._ledger.send("split", (own, other), started, time.monotonic(), self._service)
        return [own, other]


class Follower(_Rank):
    def __init__(self, ledger, name, model, settings, plan, pipe):
        super().__init__(ledger, name, model, settings, plan, 1, pipe)
        self.run, self.rest = lambda: None, ledger.flush
        threading.Thread(target=self._follow, daemon=True).start()

    def _follow(self):
        while True:
            self._pipe.send(self._hit(*self._pipe.recv()))
