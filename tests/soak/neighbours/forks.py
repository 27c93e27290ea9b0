"""An engine that forks, as a data loader does, while its other threads use the store."""

import os
import random
import signal
import time
import traceback
from functools import partial
from pathlib import Path

from soak.content import SMALL, tokens
from soak.ledger import Load
from soak.neighbours.stores import fill, open_store, read
from soak.plan import HANG_SECONDS

_THREADS, _PROMPTS, _PROMPT_BLOCKS = 2, 8, 64
# However slow the machine.
_LEAST_FORKS = 12
_HAS_ARENA = 3


class Forker:
    def __init__(self, ledger, address, seed):
        self._ledger, self._rng = ledger, random.Random(seed)
        self._store = open_store(address, SMALL, (_THREADS + 1) * _PROMPT_BLOCKS)
        self._prompts = [self._store.keys(tokens(n, _PROMPT_BLOCKS)) for n in range(_PROMPTS)]
        requests = [partial(self._request, random.Random(f"{seed} {n}")) for n in range(_THREADS)]
        self._load = Load(ledger, requests, lambda _: 0)

    def attached(self):
        return self._store.attached

    def misbehave(self, seconds):
        """Returns how many times it forked."""
        until, forks, statuses = time.monotonic() + seconds, 0, set()
        self._load.run()
        while forks < _LEAST_FORKS or time.monotonic() < until:
            time.sleep(self._rng.random() / 100)
            forks += 1
            if not (child := os.fork()):
                self._be_child()
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            if status == -signal.SIGALRM:
                self._ledger.send("hang", "a forked child's call")
                break
            statuses.add(status)
        self._load.rest()
        for status in statuses - {0}:
            what = "maps the arena" if status == _HAS_ARENA else f"ended with {status}"
            self._ledger.send("error", f"a forked child {what}")
        return forks

    def _request(self, rng):
        keys, store = rng.choice(self._prompts), self._store
        timed = self._ledger.timed("a request beside a fork", HANG_SECONDS / 2)
        with timed, store.prefetch(keys).result() as lease:
            if hit := lease.num_blocks:
                self._ledger.check(SMALL, keys[:hit], read(store, lease.block_ids))
            if hit < len(keys):
                lease.extend(len(keys) - hit)
                fill(store, SMALL, keys[hit:], lease.block_ids[hit:])
                store.commit(keys, lease)

    def _be_child(self):
        """It keeps away from the ledger, whose lock another thread may have held."""
        try:
            signal.alarm(int(HANG_SECONDS))
            for keys in self._prompts[:2]:
                self._store.lookup(keys, 0.01)
                self._store.prefetch(keys, 0.01).result().release()
            self._store.flush(0.01)
            self._store.close()
            maps = Path("/proc/self/maps")
            os._exit(_HAS_ARENA if maps.exists() and "kvstore-arena" in maps.read_text() else 0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
