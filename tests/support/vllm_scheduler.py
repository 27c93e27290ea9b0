"""vLLM's real scheduler and connector factory, around a model that only checks its KV."""

import itertools
import pickle
import random
import time
from collections import deque
from types import SimpleNamespace
from unittest.mock import patch

import transformers
from vllm import SamplingParams, config
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.platforms import current_platform
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import DraftTokenIds, KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from kvstore.integrations.vllm import placement, worker
from support.vllm_layers import PAGE, attention, plan_cache
from support.vllm_stand_in import StandIn

# Of the default layers.
BLOCK_BYTES = 2 * PAGE * 16 * 4


def prompt(length, number=0):
    return random.Random(number).choices(range(1000), k=length)


# No kernel runs here, and 0.35.0 would refuse this CPU for lack of them.
@patch.object(type(current_platform), "check_and_update_config", lambda *_: None)
def make_config(
    folder,
    transfer,
    is_async=False,
    algo="sha256",
    policy="fcfs",
    drafts=0,
    cache=None,
    back_end=None,
    **model,
):
    if not (folder / "config.json").exists():
        llama = transformers.LlamaConfig(
            architectures=["LlamaForCausalLM"], max_position_embeddings=8192
        )
        llama.save_pretrained(folder)
        (folder / "pytorch_model.bin").write_bytes(b"weights")
    vllm_config = config.VllmConfig(
        model_config=config.ModelConfig(
            str(folder), dtype="float32", skip_tokenizer_init=True, enforce_eager=True, **model
        ),
        cache_config=config.CacheConfig(block_size=PAGE, prefix_caching_hash_algo=algo),
        scheduler_config=config.SchedulerConfig(
            max_num_seqs=8,
            max_num_batched_tokens=100,
            max_model_len=8192,
            is_encoder_decoder=False,
            async_scheduling=is_async,
            policy=policy,
        ),
        device_config=config.DeviceConfig("cpu"),
        kv_transfer_config=transfer and config.KVTransferConfig(**transfer),
    )
    vllm_config.scheduler_config.async_scheduling = is_async
    for name, value in ({"kv_cache_layout": "LBHNC"} | (cache or {})).items():
        setattr(vllm_config.cache_config, name, value)
    if back_end:
        named = SimpleNamespace(get_name=lambda: back_end)
        vllm_config.compilation_config.static_forward_context.update(
            {
                f"model.layers.{n}.attn": SimpleNamespace(get_attn_backend=lambda: named)
                for n in range(4)
            }
        )
    if drafts:
        vllm_config.speculative_config = config.SpeculativeConfig(
            method="ngram",
            num_speculative_tokens=drafts,
            target_model_config=vllm_config.model_config,
            target_parallel_config=vllm_config.parallel_config,
        )
    return vllm_config


class Engine:
    def __init__(self, vllm_config, num_blocks=64, ranks=1, layers=None, services=None):
        """With `services`, each rank is on the machine of the one at its place in that list."""
        self._services = services
        layers = {
            f"model.layers.{number}.attn": layer
            for number, layer in enumerate(layers or [attention()] * 2)
        }
        self.config = vllm_config
        for_workers, for_scheduler, block_size = plan_cache(vllm_config, layers, num_blocks)
        key_size = for_workers.hash_block_size
        self.model = StandIn(vllm_config, for_workers, layers, ranks)
        self.workers = [
            self._worker(for_workers, n, ranks)
            for n in range(ranks)
            if vllm_config.kv_transfer_config
        ]
        is_async = vllm_config.scheduler_config.async_scheduling
        self.scheduler = (AsyncScheduler if is_async else Scheduler)(
            vllm_config,
            for_scheduler,
            StructuredOutputManager(vllm_config),
            block_size=block_size,
            hash_block_size=key_size,
        )
        if self.workers:
            greetings = {
                (0, n): each.get_handshake_metadata() for n, each in enumerate(self.workers)
            }
            self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(greetings)
        digest = get_hash_fn_by_name(vllm_config.cache_config.prefix_caching_hash_algo)
        init_none_hash(digest)
        self._hasher = get_request_block_hasher(key_size, digest)
        self._aggregator = KVOutputAggregator(ranks)
        self._depth, self._in_flight, self._names = int(is_async), deque(), itertools.count()
        # For each request: the tokens that were run, and the first of them.
        self.computed, self.began_at = {}, {}
        # The requests that loaded blocks through the connector, and how many copies hints made.
        self.loaded, self.hint_copies = set(), 0
        self.seconds_a_token = 0

    @property
    def name(self):
        return self.workers[0]._worker.store.core.identity.engine

    @property
    def free_blocks(self):
        return self.scheduler.kv_cache_manager.block_pool.get_num_free_blocks()

    def hint(self, service, prompt=None, **options):
        """Steps until a router's prefetch to the device has ended, and returns its result."""
        job = service.admin.prefetch(prompt, engine=self.name, tier="device", **options)
        while not job.done():
            self.step()
        return job.result()

    def forget_device(self):
        assert self.scheduler.reset_prefix_cache()
        self.model.poison()

    def add(self, prompt, new_tokens=1, kv_transfer_params=None, **options):
        extra = {"kv_transfer_params": kv_transfer_params}
        sampling = SamplingParams(max_tokens=new_tokens, ignore_eos=True, extra_args=extra)
        name = f"r{next(self._names)}"
        request = Request(name, list(prompt), sampling, None, block_hasher=self._hasher, **options)
        self.model.tokens[name], self.computed[name] = list(prompt), 0
        self.scheduler.add_request(request)
        return request

    def step(self):
        if self.scheduler.has_requests():
            plan = self.scheduler.schedule()
            self._in_flight.append((plan, self.execute(plan)))
            if not plan.total_num_scheduled_tokens:
                time.sleep(0.001)
        if len(self._in_flight) > (self._depth if self.scheduler.has_requests() else 0):
            plan, output = self._in_flight.popleft()
            self.scheduler.update_from_output(plan, output)
            if count := self.config.num_speculative_tokens:
                drafts = [self.model.draft(name, count) for name in output.req_ids]
                self.scheduler.update_draft_token_ids(DraftTokenIds(output.req_ids, drafts))

    def run(self):
        while self.scheduler.has_requests() or self._in_flight:
            self.step()
        for each in self.workers:
            each._worker.store.core.flush(10)

    def hit(self, prompt, new_tokens=1, **options):
        """Runs one request on an empty device cache, and returns the prompt tokens not computed."""
        self.forget_device()
        request = self.add(prompt, new_tokens, **options)
        self.run()
        assert request.num_output_tokens == new_tokens
        return self.began_at[request.request_id]

    def execute(self, plan):
        self.model.prepare(plan)
        if self.workers:
            self.loaded.update(plan.kv_connector_metadata.loads)
            self.hint_copies += len(plan.kv_connector_metadata.hint_loads)
        for each in self.workers:
            step = pickle.loads(pickle.dumps(plan.kv_connector_metadata))
            each.handle_preemptions(step)
            each.bind_connector_metadata(step)
        names, sampled = list(plan.num_scheduled_tokens), self.model.forward(plan)
        for new in plan.scheduled_new_reqs:
            self.began_at.setdefault(new.req_id, new.num_computed_tokens)
        for name, count in plan.num_scheduled_tokens.items():
            self.computed[name] += count
            time.sleep(count * self.seconds_a_token)
        outputs, rows = [], {}
        if "req_id_to_index" in ModelRunnerOutput.__dataclass_fields__:
            rows["req_id_to_index"] = {name: row for row, name in enumerate(names)}
        for each in self.workers or [None]:
            outputs.append(ModelRunnerOutput(names, **rows, sampled_token_ids=sampled))
            if each:
                each.start_load_kv(None)
                each.wait_for_save()
                results = each.get_transfer_results(plan.finished_req_ids)
                outputs[-1].kv_connector_output = KVConnectorOutput(
                    finished_recving=results.finished_recving,
                    failed_recving=results.failed_recving,
                    kv_connector_worker_meta=each.build_connector_worker_meta(),
                )
                each.clear_connector_metadata()
        return self._aggregator.aggregate(outputs)

    def close(self):
        for each in (self.scheduler, *reversed(self.workers)):
            each.shutdown()

    def _worker(self, kv_cache_config, rank, ranks):
        services = self._services

        def group(number):
            return lambda: SimpleNamespace(
                rank_in_group=number, broadcast_object=lambda item, _: item
            )

        with (
            patch.multiple(worker, get_tp_group=group(rank), get_pp_group=group(0)),
            patch.multiple(
                self.config.parallel_config, tensor_parallel_size=ranks, nnodes=1 + bool(services)
            ),
            patch.object(
                placement, "gather", lambda _, it: [it] if isinstance(it, str) else services
            ),
            patch.dict(
                self.config.kv_transfer_config.kv_connector_extra_config,
                {"service": services[rank].address} if services else {},
            ),
        ):
            connector = KVConnectorFactory.create_connector(
                self.config, KVConnectorRole.WORKER, kv_cache_config
            )
            connector.register_kv_caches(self.model.caches[rank])
        return connector
