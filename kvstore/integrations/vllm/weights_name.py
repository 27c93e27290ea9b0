"""Follows the name of the engine's weights, through resets and a trainer's updates."""

import logging
from collections.abc import Callable
from typing import Any

from kvstore.engine.weights import Weights
from kvstore.integrations.vllm.engine_loop import EngineLoop
from kvstore.integrations.vllm.settings import Settings

log = logging.getLogger(__name__)


class WeightsName:
    """`name` is for any thread, and the rest for the scheduler's.

    `reset` resets the connector. `move` takes it to the namespaces of the new `fields`, and says
    whether any request holds KV from before.
    """

    def __init__(
        self,
        settings: Settings,
        manager: Any,
        loop: EngineLoop,
        reset: Callable[[], None],
        move: Callable[[], bool],
    ) -> None:
        self._settings, self._manager, self._reset, self._move = settings, manager, reset, move
        self._weights = Weights(settings.fixed_weights, loop.wake)
        self.name, self.drop_name = self._weights.name, self._weights.reset
        # What the namespaces have of the name: ours, and the workers'.
        self.fields = self._workers_fields = self._weights.fields
        # vLLM's own cache may have blocks from before the weights were named.
        self.has_unnamed_blocks = False
        if settings.training_run:
            loop.watch_weight_version(self._on_weight_version)

    @property
    def workers_lag(self) -> bool:
        return self._workers_fields is not self._weights.fields

    def tell_workers(self) -> dict[str, str]:
        self._workers_fields = self.fields
        return self.fields

    def warn_of_reset(self) -> None:
        if not (self._settings.fixed_weights or self._settings.training_run):
            log.warning(
                "after this reset the engine shares no blocks: name its weights with"
                " `kvstore weights`, or set fixed_weights if they never change"
            )

    def follow(self, is_idle: bool) -> None:
        """Move to the namespaces of the present name. Not while a step has tickets."""
        if self.fields is not (fields := self._weights.fields):
            self.fields = fields
            has_old_kv = self._move()
            self.has_unnamed_blocks = "weights" in fields and (
                has_old_kv or any(block.block_hash for block in self._manager.block_pool.blocks)
            )
        if self.has_unnamed_blocks and is_idle:
            self._manager.reset_prefix_cache()

    def _on_weight_version(self, version: str) -> None:
        name = f"{self._settings.training_run}/{version}"
        if self._weights.fields != {"weights": name}:
            self._reset()
            if version.strip():
                self.name(name)
