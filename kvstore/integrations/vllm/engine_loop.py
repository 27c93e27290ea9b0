"""What we need of vLLM's scheduler and engine loop, and no connector hook gives.

All of it is private to vLLM, so the tests cover it on each release. Whatever is missing only
keeps hints in the host tier, or kvstore out of a MultiConnector.
"""

import functools
import inspect
import socket
from collections.abc import Callable
from typing import Any

from vllm.v1.engine import EngineCoreRequestType

from kvstore.core.errors import ConfigError

_WAKEUP = getattr(EngineCoreRequestType, "WAKEUP", None)


class EngineLoop:
    """Make it while vLLM builds its scheduler: both are then found among our callers."""

    def __init__(self) -> None:
        self._scheduler = caller_with("set_pause_state")
        self._core = caller_with("pause_scheduler")
        # An engine in its caller's own process has no queue, and steps only when it is told to.
        self._queue = getattr(self._core, "input_queue", None) if _WAKEUP else None

    @property
    def can_wake(self) -> bool:
        return self._queue is not None

    @property
    def is_known(self) -> bool:
        return self._scheduler is not None

    @property
    def is_resting(self) -> bool:
        """Paused, asleep or shutting down. Its KV cache may not even be mapped."""
        if self._scheduler and self._scheduler.pause_state.name != "UNPAUSED":
            return True
        return self.can_wake and not self._core.is_running()

    def wake(self, even_at_rest: bool = False) -> None:
        """Make an idle engine ask the connector for work. Thread-safe."""
        # Whatever else is in the queue has the same effect.
        if (
            self._queue is not None
            and self._queue.empty()
            and (even_at_rest or not self.is_resting)
        ):
            self._queue.put_nowait((_WAKEUP, None))

    def publish_address(self, engine: str, service: str) -> None:
        """Let vLLM's API server, which may be on another machine, ask where our service is."""
        if self._core:
            self._core.kvstore_address = lambda: (engine, service, socket.gethostname())

    def ask_workers(self, question: Callable[[Any], Any]) -> list[Any]:
        """Run a function in each worker. Only while vLLM starts, when no step is under way."""
        if self._core is None:
            raise ConfigError("kvstore cannot run under a MultiConnector in this release of vLLM")
        return list(self._core.collective_rpc(question))

    def watch_adapters(self, on_loaded: Callable[[Any], object]) -> None:
        """vLLM shows a connector an adapter only with a request, which a hint comes before."""
        if add_lora := getattr(self._core, "add_lora", None):

            @functools.wraps(add_lora)  # vLLM decodes the argument by its annotation.
            def add_and_tell(lora_request: Any) -> Any:
                added = add_lora(lora_request)
                on_loaded(lora_request)
                return added

            self._core.add_lora = add_and_tell

    def watch_weight_version(self, on_set: Callable[[str], None]) -> None:
        """A trainer sets it with its update of the weights."""
        if not (set_version := getattr(self._core, "set_weight_version", None)):
            raise ConfigError("training_run needs vLLM's weight version, which this release lacks")

        @functools.wraps(set_version)
        def set_and_tell(weight_version: str) -> None:
            set_version(weight_version)
            on_set(weight_version)

        self._core.set_weight_version = set_and_tell


def caller_with(method: str) -> Any:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if hasattr(type(owner := frame.f_locals.get("self")), method):
            return owner
    return None
