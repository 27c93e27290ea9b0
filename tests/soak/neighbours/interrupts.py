"""An engine that catches Ctrl-C inside its store's calls, and goes on using the store."""

import dis
import itertools
import random
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from soak.content import SMALL, tokens
from soak.neighbours.stores import fill, open_store, read, save
from soak.plan import HANG_SECONDS
from support.servers import wait_until

_POOL_BLOCKS = 8
# However slow the machine.
_LEAST_INTERRUPTS = 100


class Interrupted:
    def __init__(self, ledger, address, seed):
        self._ledger, self._rng = ledger, random.Random(seed)
        self._store = open_store(address, SMALL, _POOL_BLOCKS)
        self._numbers, self._held = itertools.count(self._rng.getrandbits(20)), []
        self._stored = self._store.keys(tokens(next(self._numbers), 2))
        save(self._store, SMALL, self._stored)
        self._other_thread = ThreadPoolExecutor(1)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.unraisablehook = _print_unless_interrupt

    def attached(self):
        return self._store.attached

    def misbehave(self, seconds):
        """Returns how many interrupts it caught."""
        until, caught = time.monotonic() + seconds, 0
        with _interrupt_at(None) as places:
            self._request()
        points = next(places)
        while caught < _LEAST_INTERRUPTS or time.monotonic() < until:
            # A lock that the interrupt left held would let this thread through.
            self._other_thread.submit(self._check).result()
            try:
                with _interrupt_at(self._rng.randrange(points)):
                    self._request()
            except KeyboardInterrupt:
                caught += 1
        self._other_thread.submit(self._check).result()
        return caught

    def _request(self):
        store, held = self._store, self._held
        keys = store.keys(tokens(next(self._numbers), 1))
        store.lookup(keys)
        held.append(store.allocate(1))
        fill(store, SMALL, keys, held[0].block_ids)
        store.commit(keys, held[0])
        held[0].release()
        held.append(store.prefetch(self._stored).result())
        store.flush()

    def _check(self):
        """The store is whole: no block is lost to it, its saves end, and it hits."""
        store = self._store
        with self._ledger.timed("a request after Ctrl-C", HANG_SECONDS / 2):
            while self._held:
                self._held.pop().release()
            assert not store.flush().pending, "a save never ends after Ctrl-C"
            with suppress(AssertionError):
                wait_until(lambda: store.available_blocks == _POOL_BLOCKS, HANG_SECONDS / 2)
            assert store.available_blocks == _POOL_BLOCKS, "the pool lost a block to Ctrl-C"
            with store.prefetch(self._stored).result() as lease:
                assert lease.num_blocks == len(self._stored), "a hit is short after Ctrl-C"
                self._ledger.check(SMALL, self._stored, read(store, lease.block_ids))
            store.allocate(_POOL_BLOCKS).release()  # So that the next hit comes from below.


def _print_unless_interrupt(dropped):
    """Extension modules drop some of them."""
    if dropped.exc_type is not KeyboardInterrupt:
        sys.__unraisablehook__(dropped)


@contextmanager
def _interrupt_at(point):
    """Raise SIGINT at the nth place in kvstore where Python would run a handler.

    Those are a function's start and the return from a call. A timer would seldom meet the few
    that matter, and not by the seed.
    """
    places = itertools.count()

    def module(frame):
        return frame.f_globals.get("__name__", "")

    def profile(frame, event, _):
        if event == "c_return":
            if "CALL" not in dis.opname[frame.f_code.co_code[frame.f_lasti]]:
                return
        elif event != "call":
            return
        # Python prints and drops what a finalizer raises.
        called = module(frame.f_back).startswith("kvstore") and "weakref" not in module(frame)
        if (called or module(frame).startswith("kvstore")) and next(places) == point:
            signal.raise_signal(signal.SIGINT)

    sys.setprofile(profile)
    try:
        yield places
    finally:
        sys.setprofile(None)
