"""The engine that behaves, whatever its neighbours do."""

import kvstore
from soak.content import BYSTANDER
from soak.engine import PoolEngine

_TIGHT = 0.05


class Bystander(PoolEngine):
    """Its pool holds one prompt, so a hit on any other comes from below."""

    def __init__(self, ledger, settings, plan):
        super().__init__(ledger, "bystander", BYSTANDER, settings, plan)
        self._timeout = self._store.config.prefetch_timeout
        self._router = kvstore.Client(settings["service"], grace=self._timeout)
        self.rest = ledger.flush

    def save(self, number):
        """Returns its blocks' Redis keys."""
        self._empty_pool()
        keys = self._keys(number)
        with self._store.allocate(len(keys)) as lease:
            self._compute(keys, lease.block_ids)
            with self._ledger.timed("commit", 0):
                self._store.commit(keys, lease)
        return [self._redis_key(key) for key in keys]

    def flush(self):
        self._flush(self._timeout)

    def read(self, number):
        self._empty_pool()
        state = self._serve(0, self._keys(number), self._timeout, save=False)
        return {
            "blocks": state.num_blocks,
            "from host": state.from_host,
            "reason": str(state.reason),
        }

    def look_up(self, number):
        """As its router does. Returns the blocks found, or why there is no answer."""
        prompt = BYSTANDER.probe_prompt(number)
        try:
            with self._ledger.timed("router lookup", self._timeout):
                found = self._router.lookup(prompt, engine="bystander", timeout=self._timeout)
        except kvstore.KVStoreError as error:
            return repr(error)
        return found.num_blocks

    def hurry(self, number):
        """Calls whose deadlines are too near to promise a hit, but must be kept all the same."""
        keys = self._keys(number)
        with self._ledger.timed("lookup", _TIGHT):
            self._store.lookup(keys, _TIGHT)
        self._serve(0, keys, _TIGHT, save=False)
        self._flush(_TIGHT)

    def _keys(self, number):
        return self._store.keys(BYSTANDER.probe_prompt(number))

    def _empty_pool(self):
        with self._ledger.timed("allocate", self._store.config.service_timeout):
            self._store.allocate(self._pool_blocks).release()
