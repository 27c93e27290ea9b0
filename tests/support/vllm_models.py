"""Small, randomly initialised models of real architectures, for a real vLLM engine."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest.mock import patch

import kvstore
from kvstore_kernels.mover import Mover

_BASE = {"vocab_size": 1000, "hidden_size": 128, "initializer_range": 0.1}
_ATTENTION = _BASE | {
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
}
_WINDOW = {"head_dim": 32, "sliding_window": 50}
_LOCAL, _GLOBAL = "sliding_attention", "full_attention"

CONFIGS = {
    "deepseek_v2": _ATTENTION
    | {
        "num_hidden_layers": 2,
        "num_key_value_heads": 4,
        "first_k_dense_replace": 2,
        "num_experts_per_tok": 2,
        # vLLM's CPU kernel takes no other width.
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
        "q_lora_rank": None,
    },
    "gemma3_text": _ATTENTION
    | _WINDOW
    | {"num_hidden_layers": 3, "layer_types": [_LOCAL, _LOCAL, _GLOBAL]},
    "gemma3n_text": _ATTENTION
    | _WINDOW
    | {
        "num_hidden_layers": 4,
        "layer_types": [_LOCAL, _GLOBAL] * 2,
        "num_kv_shared_layers": 2,
        "vocab_size_per_layer_input": 1000,
        "hidden_size_per_layer_input": 16,
        "laurel_rank": 8,
        "activation_sparsity_pattern": [0.0] * 4,
    },
    "mamba2": _BASE
    | {"num_hidden_layers": 2, "num_heads": 8, "head_dim": 32, "state_size": 16, "n_groups": 1},
    "falcon_h1": _ATTENTION
    | {
        "num_hidden_layers": 2,
        "mamba_d_ssm": 256,
        "mamba_n_heads": 8,
        "mamba_d_state": 16,
        "mamba_chunk_size": 32,
    },
}


class SmallEngine:
    """vLLM's `LLM` in a process of its own. It has the methods of `_Engine`."""

    def __init__(self, kind, folder, transfer, **options):
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._started = self._process.submit(_start, kind, str(folder), transfer, options)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        # An orderly exit spends most of its time collecting garbage.
        self._process.submit(os._exit, 0)
        self._process.shutdown()

    def __getattr__(self, method):
        self._started.result()
        return lambda *args, **kwargs: self._process.submit(_call, method, args, kwargs).result()


class _Engine:
    def __init__(self, kind, folder, transfer, options):
        os.makedirs(folder)
        os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", TMPDIR=folder)
        import torch
        import transformers
        import vllm
        from vllm.distributed.kv_transfer import get_kv_transfer_group

        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind])
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        self._llm = vllm.LLM(
            folder,
            skip_tokenizer_init=True,
            enforce_eager=True,
            block_size=32,
            kv_cache_memory_bytes=1 << 24,
            max_model_len=512,
            max_num_seqs=4,
            disable_log_stats=False,
            kv_transfer_config=transfer,
            **{"dtype": "float32"} | options,
        )
        self._sampling = vllm.SamplingParams
        self._engine_core = self._llm.llm_engine.engine_core.engine_core
        self._core = get_kv_transfer_group()._worker.store.core

    def generate(self, prompt, new_tokens=4, salt=None, unloaded_group=None, hinted=False):
        """On an empty device: the new tokens, their logprobs, and the tokens that were cached."""
        assert self._llm.reset_prefix_cache()
        movers, copy = [group.mover for group in self._core.groups], Mover.copy
        for region in (region for mover in movers for region in mover.pages.regions):
            region.view.zero_()
        if hinted:
            self._hint(prompt)
        lazy = None if unloaded_group is None else movers[unloaded_group]
        sampling = self._sampling(
            max_tokens=new_tokens, temperature=0, logprobs=0, ignore_eos=True, detokenize=False
        )
        request = {"prompt_token_ids": prompt} | ({"cache_salt": salt} if salt else {})
        with patch.object(Mover, "copy", lambda it, *a, **k: it is lazy or copy(it, *a, **k)):
            (result,) = self._llm.generate(request, sampling, use_tqdm=False)
            while self._engine_core.scheduler.has_requests():
                self._llm.llm_engine.step()
        assert not self._core.flush(60).pending
        (output,) = result.outputs
        pairs = zip(output.token_ids, output.logprobs, strict=True)
        logprobs = [each[token].logprob for token, each in pairs]
        return list(output.token_ids), logprobs, result.num_cached_tokens

    def _hint(self, prompt):
        """An engine in this process steps only when it is told to."""
        with (
            kvstore.Client(str(self._core.attachment.address)) as router,
            patch("kvstore.integrations.vllm.prefix_cache._STEP_SECONDS", 60),
        ):
            name = self._core.identity.engine
            job = router.prefetch(prompt, engine=name, tier="device", timeout=60)
            while not job.done():
                self._llm.llm_engine.step()
            assert job.result().tier == "device", job.result()

    def stored_layers(self):
        return [len(group.layers) for group in self._core.groups]

    def metric(self, name):
        return sum(each.value for each in self._llm.get_metrics() if each.name == name)


_engines = []


def _start(*arguments):
    _engines.append(_Engine(*arguments))


def _call(method, args, kwargs):
    return getattr(_engines[0], method)(*args, **kwargs)
