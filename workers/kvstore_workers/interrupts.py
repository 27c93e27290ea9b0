"""Keeps a Ctrl-C that the program catches from leaving a lock held or a change half made."""

import _signal  # type: ignore[import-not-found]  # The `signal` module's wrappers are slow.
import ctypes
import os
import sys
import threading
from collections.abc import Callable
from functools import wraps
from operator import attrgetter
from typing import Any, ParamSpec, TypeVar
from weakref import WeakSet

P = ParamSpec("P")
T = TypeVar("T")


class SafeCondition(threading.Condition):
    """A Condition that neither a signal handler's exception nor a fork can leave locked."""

    # Condition's own methods are Python, so a handler can raise between them and the `with`
    # block. These lead straight to the lock's, which are C.
    _lock: Any
    __enter__: Any = property(attrgetter("_lock.__enter__"))
    __exit__: Any = property(attrgetter("_lock.__exit__"))

    if sys.version_info >= (3, 14):
        # Here a handler can raise right after a `with` has called C, but not after it calls Python.
        def __enter__(self) -> bool:
            depth = self._lock._recursion_count()
            try:
                return bool(self._lock.acquire())
            except BaseException:
                if self._lock._recursion_count() > depth:
                    self._lock.release()
                raise

    def __init__(self) -> None:
        super().__init__()
        _conditions.add(self)

    def wait(self, timeout: float | None = None) -> bool:
        try:
            return super().wait(timeout)
        except BaseException:
            # Interrupted just after letting go of the lock, which the caller's `with` will release.
            if not self._is_owned():  # type: ignore[attr-defined]
                self.acquire()
            raise


def uninterrupted(function: Callable[P, T]) -> Callable[P, T]:
    """A Ctrl-C during the call is raised when it has ended. A program's own handler is left be."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if (
            _signal.getsignal(_signal.SIGINT) is not _signal.default_int_handler
            or threading.get_ident() != threading.main_thread().ident
        ):
            return function(*args, **kwargs)
        _put_off.clear()
        # Python does not know of a handler that C code has installed, and would lose it.
        _sigaction(_signal.SIGINT, None, _native_handler)
        try:
            _signal.signal(_signal.SIGINT, _put_off_interrupt)
            return function(*args, **kwargs)
        finally:
            _signal.signal(_signal.SIGINT, _signal.default_int_handler)
            _sigaction(_signal.SIGINT, _native_handler, None)
            if _put_off:
                raise KeyboardInterrupt

    return call


_conditions: WeakSet[SafeCondition] = WeakSet()
_put_off: list[int] = []
# PyDLL keeps the GIL, which another thread could otherwise hold for milliseconds.
_sigaction = ctypes.PyDLL(None).sigaction
_native_handler = ctypes.create_string_buffer(256)


def _put_off_interrupt(number: int, _frame: object) -> None:
    _put_off.append(number)


def _reset_after_fork() -> None:
    """The threads that held these locks, or had put off Ctrl-C, do not exist in the child."""
    for condition in _conditions:
        condition._at_fork_reinit()  # type: ignore[attr-defined]
    if _signal.getsignal(_signal.SIGINT) is _put_off_interrupt:
        _signal.signal(_signal.SIGINT, _signal.default_int_handler)


os.register_at_fork(after_in_child=_reset_after_fork)
