"""Follows what SGLang's control requests do to its weights."""

import logging
from typing import Any

from sglang.srt.managers import io_struct as io
from sglang.srt.runtime_context import get_exec, get_serving

from kvstore.config.connector import ConnectorSettings
from kvstore.engine.weights import Weights

log = logging.getLogger(__name__)

# Even one that fails may have changed some of the weights.
_WEIGHT_UPDATES = (
    io.UpdateWeightFromDiskReqInput,
    io.UpdateWeightsFromDistributedReqInput,
    io.UpdateWeightsFromTensorReqInput,
    io.UpdateWeightsFromIPCReqInput,
    io.PluginWeightUpdateReqInput,
    io.BeginWeightUpdateReqInput,
    io.EndWeightUpdateReqInput,
)


class Updates:
    def __init__(self, settings: ConnectorSettings, nonce: str) -> None:
        self._settings = settings
        self.weights = Weights(settings.fixed_weights, lambda: None, nonce)
        # The radix cache or a running request has KV from earlier weights.
        self.has_stale_kv = False
        # The version that stands for earlier weights, and so cannot name the present ones.
        self._used_version = get_serving().weight_version
        self._is_in_session = self._has_failed = self._awaits_version = False

    def note_flush(self) -> None:
        self.has_stale_kv = False
        if not (self._settings.fixed_weights or self._settings.training_run):
            self._go_private("a flush", ", or set fixed_weights if they never change")

    @staticmethod
    def changes_weights(request: Any) -> bool:
        return isinstance(request, _WEIGHT_UPDATES) or _spoils_weights(request)

    def begin(self) -> None:
        self._go_private("a weight update", "")

    def end(self, request: Any, succeeded: bool, holds_kv: bool) -> None:
        self.weights.reset()  # A name that came meanwhile was for the weights before.
        is_spoilt = not succeeded or _spoils_weights(request)
        self._has_failed = is_spoilt or (self._has_failed and self._is_in_session)
        if isinstance(request, io.BeginWeightUpdateReqInput):
            self._is_in_session |= succeeded
        elif isinstance(request, io.EndWeightUpdateReqInput):
            self._is_in_session = False
        self.has_stale_kv, self._awaits_version = holds_kv, True
        if holds_kv and not self._is_in_session:
            log.warning("SGLang has KV from the weights before, so kvstore saves nothing: flush it")
        self.follow_version()

    def follow_version(self) -> None:
        """With `training_run`, a new version names the weights of the update before it."""
        run, version = self._settings.training_run, get_serving().weight_version
        if not run or self._is_in_session or version == self._used_version:
            return
        if not self._awaits_version:  # They may have been changed in a way that we cannot see.
            log.warning("version %r follows no weight update, so it shares no blocks", version)
            self.weights.reset()
            return
        self._used_version = version
        if version.strip() and not self._has_failed:
            self._awaits_version = False
            self.weights.name(f"{run}/{version}")

    def _go_private(self, cause: str, remedy: str) -> None:
        if not (self._settings.training_run or "private" in self.weights.fields):
            log.warning(
                "after %s the engine shares no blocks: name its weights with `kvstore weights`%s",
                cause,
                remedy,
            )
        self.weights.reset()


def _spoils_weights(request: Any) -> bool:
    """Whether it leaves them undefined until the next update."""
    if isinstance(request, io.ReleaseMemoryOccupationReqInput):
        flags = get_exec().features
        are_lost = flags.enable_memory_saver and not flags.enable_weights_cpu_backup
        return bool(are_lost and "weights" in (request.tags or ["weights"]))
    return isinstance(request, io.CheckWeightsReqInput) and request.action == "reset_tensors"
