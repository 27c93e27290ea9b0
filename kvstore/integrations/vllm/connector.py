"""vLLM's hooks, each handed to the scheduler's half or to the worker's."""

from collections.abc import Iterable
from typing import Any

from vllm.distributed import kv_transfer
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from kvstore.integrations.vllm.logs import log_as_vllm_does
from kvstore.integrations.vllm.messages import Handshake, Receipts, Step
from kvstore.integrations.vllm.scheduler import SchedulerHalf
from kvstore.integrations.vllm.settings import read_settings
from kvstore.integrations.vllm.shapes import read_shapes
from kvstore.integrations.vllm.worker import WorkerHalf


class KVStoreConnector(base.KVConnectorBase_V1, base.SupportsHMA):
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        log_as_vllm_does()
        shapes = read_shapes(vllm_config, kv_cache_config)
        settings = read_settings(vllm_config, kv_cache_config)
        self._half: SchedulerHalf | WorkerHalf
        if role == base.KVConnectorRole.SCHEDULER:
            self._half = self._scheduler = SchedulerHalf(vllm_config, settings, shapes)
        else:
            self._half = self._worker = WorkerHalf(vllm_config, kv_cache_config, settings, shapes)

    @property
    def requires_kv_delivery(self) -> bool:
        """A save that is dropped is only a later miss."""
        return False

    @property
    def supports_transfer_polling(self) -> bool:
        """From 0.35 on, vLLM then hears of a finished load without waiting for another step."""
        return True

    def shutdown(self) -> None:
        self._half.close()

    # In each worker.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self._worker.register(kv_caches)

    def unregister_kv_caches(self) -> None:
        self._worker.end_step(saving=False)
        self._worker.store.finish_copies()

    def get_handshake_metadata(self) -> Handshake | None:
        """Before 0.35, a MultiConnector hands the first child's to all, so ours must stay out."""
        is_child = kv_transfer.has_kv_transfer_group()
        is_child = is_child and kv_transfer.get_kv_transfer_group() is not self
        return None if is_child else self._worker.handshake()

    def handle_preemptions(self, kv_connector_metadata: Step) -> None:
        self._worker.begin_step(kv_connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        self._worker.start_loads(self._get_connector_metadata())

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request is scheduled only once its load is done."""

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **_: Any) -> None:
        """All layers are saved together, after the step."""

    def wait_for_save(self) -> None:
        self._worker.end_step()

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        loads = self._worker.store.take_loads(for_hint=False)
        failed = {name for name, sound in loads.items() if not sound}
        return base.KVConnectorTransferResults(finished_recving=set(loads), failed_recving=failed)

    def build_connector_worker_meta(self) -> Receipts | None:
        return self._worker.take_receipts()

    # In the scheduler.

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[Any, Any]) -> None:
        if ours := [each for each in metadata.values() if isinstance(each, Handshake)]:
            self._scheduler.attach(ours)
        else:
            self._scheduler.attach_beside_others(_child_handshake)

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        self._scheduler.bind(kv_cache_manager)

    def on_new_request(self, request: Any) -> None:
        self._scheduler.arrive(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.match(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.allocated(request, blocks, num_external_tokens)

    def get_external_cache_hit_sources(self, request: Any, num_external_tokens: int) -> Any:
        below, disk = self._scheduler.tokens_from_below(request)
        below, disk = min(below, num_external_tokens), min(disk, num_external_tokens)
        sources = {
            CacheHitSource.HOST: num_external_tokens - below,
            CacheHitSource.DISK: disk,
            CacheHitSource.EXTERNAL_UNSPECIFIED: below - disk,
        }
        return {source: tokens for source, tokens in sources.items() if tokens}

    def build_connector_meta(self, scheduler_output: Any) -> Step:
        return self._scheduler.plan_step(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        self._scheduler.hear(connector_output)

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, None]:
        # vLLM may free the request at once: the blocks that are being saved are pinned.
        self._scheduler.finish(request)
        return False, None

    # A MultiConnector calls this one if any of its children knows only one group of layers.
    request_finished = request_finished_all_groups

    def take_events(self) -> Iterable[Any]:
        return self._scheduler.events.take() if self._scheduler.events else ()

    def has_pending_block_frees(self) -> bool:
        """vLLM is out of blocks, and asks whether to wait for ours or to preempt."""
        return self._scheduler.make_way()

    def has_pending_push_work(self) -> bool:
        """Saves, hints and events travel only with a step, so the engine steps for them."""
        return self._scheduler.needs_a_step()

    def reset_cache(self) -> bool:
        self._scheduler.reset()
        return True


def _child_handshake(_worker: Any) -> Handshake:
    """vLLM runs this in each worker, whose connector has ours among its descendants."""
    waiting = [kv_transfer.get_kv_transfer_group()]
    while not isinstance(connector := waiting.pop(), KVStoreConnector):
        waiting += getattr(connector, "sub_connectors", ())
    return connector._worker.handshake()
