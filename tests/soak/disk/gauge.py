"""Watches how much each service's folders take."""

import threading
from contextlib import suppress

from support.disks import bytes_in

_SECONDS = 0.02


class Gauge:
    """`drives` are folders of folders, so that one that is moved aside still counts."""

    def __init__(self, journal, drives):
        self._journal, self._drives, self._ended = journal, drives, threading.Event()
        self._thread = threading.Thread(target=self._watch)

    def __enter__(self):
        self._thread.start()

    def __exit__(self, *_):
        self._ended.set()
        self._thread.join()

    def measure(self):
        for each in self._drives:
            with suppress(FileNotFoundError):  # A folder is being moved or deleted.
                taken = sum(map(bytes_in, each.iterdir()))
                self._journal.most_on_disk = max(self._journal.most_on_disk, taken)

    def _watch(self):
        while not self._ended.wait(_SECONDS):
            self.measure()
