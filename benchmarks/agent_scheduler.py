"""vLLM's scheduler, which also prints where each prompt came from. Its API gives only a sum."""

from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler


class Reporting(Scheduler):  # type: ignore[misc]
    def update_from_output(self, *arguments: Any) -> Any:
        clients = super().update_from_output(*arguments)
        for output in (each for client in clients.values() for each in client.outputs):
            if stats := output.prefill_stats:
                hits = f"{stats.num_local_cached_tokens} {stats.num_external_cached_tokens}"
                # One piece, since the API server writes to the same log.
                print(f"prefill of {output.request_id} {hits};", flush=True)
        return clients
