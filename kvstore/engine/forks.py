"""Leaves a forked child with stores that are whole, and detached for good."""

import os
import threading
from typing import Protocol
from weakref import WeakSet

from kvstore_workers.interrupts import SafeCondition

# A store's lock is held for milliseconds. A fork does not wait for ever on one that is not.
_LOCK_SECONDS = 2.0


class Forkable(Protocol):
    lock: SafeCondition

    def detach_in_child(self, whole: bool) -> None:
        """`whole` says that the fork came with the lock held, and so between two changes."""


_watched: WeakSet[Forkable] = WeakSet()
# Held through a fork, so that forks take turns.
_watched_lock = threading.RLock()
# For the fork under way: whose lock it got.
_locked: dict[Forkable, bool] = {}


def watch_forks(owner: Forkable) -> None:
    with _watched_lock:
        _watched.add(owner)


def _before() -> None:
    _watched_lock.acquire()
    for owner in _watched:
        _locked[owner] = owner.lock.acquire(timeout=_LOCK_SECONDS)


def _in_parent() -> None:
    while _locked:
        owner, locked = _locked.popitem()
        if locked:
            owner.lock.release()
    _watched_lock.release()


def _in_child() -> None:
    """The owners' locks have been reset by now, since SafeCondition registered earlier."""
    _watched_lock.release()
    while _locked:
        owner, locked = _locked.popitem()
        owner.detach_in_child(locked)


os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
