"""What an engine's weights are called once a reset may have changed them."""

import itertools
import logging
import secrets
import threading
from collections.abc import Callable

log = logging.getLogger(__name__)


class Weights:
    """`fields` are added to every namespace. A change makes a new dict, and calls `wake`.

    Ranks that each have one of these give it the same random `nonce`, to stay in one namespace.
    """

    def __init__(self, are_fixed: bool, wake: Callable[[], None], nonce: str = "") -> None:
        self._are_fixed, self._wake = are_fixed, wake
        self._nonce, self._resets = nonce or secrets.token_hex(8), itertools.count()
        self._lock = threading.Lock()
        self.fields: dict[str, str] = {}

    def reset(self) -> None:
        with self._lock:
            self.fields = {"private": f"{self._nonce}-{next(self._resets)}"}

    def name(self, name: str) -> str:
        """Thread-safe. Gives why it will not, or nothing."""
        with self._lock:
            if not name.strip():
                return "takes no blank name"
            if self.fields == {"weights": name}:
                return ""
            if self._are_fixed:
                return "has fixed_weights set"
            if "private" not in self.fields:
                return "has had no reset since its weights were last named: reset it first"
            self.fields = {"weights": name}
        log.warning("the engine's weights are now named %r", name)
        self._wake()
        return ""
