"""Engines that save a great deal at once."""

from soak.content import BULKY, tokens
from soak.neighbours.stores import open_store, save


class Savers:
    def __init__(self, ledger, address, count):
        self._stores = [open_store(address, BULKY, BULKY.probe_blocks) for _ in range(count)]

    def attached(self):
        return all(store.attached for store in self._stores)

    def save(self, first_prompt, blocks):
        for number, store in enumerate(self._stores, first_prompt):
            save(store, BULKY, store.keys(tokens(number, blocks)))

    def flush(self):
        for store in self._stores:
            assert not store.flush().pending, "a save never ended"
