"""A worker for `vllm serve --worker-cls`. Importing it patches torch, so tests only name it."""

from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.distributed.parallel_state import get_pp_group
from vllm.v1.worker.cpu_worker import CPUWorker


class SleepingWorker(CPUWorker):
    """vLLM's CPU worker ignores sleep. This one calls the connector as the GPU worker does."""

    def sleep(self, level=1):
        get_kv_transfer_group().unregister_kv_caches()
        for tensor in self.model_runner.kv_caches:
            tensor.data.zero_()

    def wake_up(self, tags=None):
        get_kv_transfer_group().restore_kv_caches()

    def compile_or_warm_up_model(self):
        # Only a warm-up makes a later stage's input buffer, and vLLM skips it in eager mode.
        if not get_pp_group().is_first_rank:
            runner = self.model_runner
            runner.intermediate_tensors = runner.model.make_empty_intermediate_tensors(
                runner.max_num_tokens, runner.dtype, runner.device
            )
        return super().compile_or_warm_up_model()
