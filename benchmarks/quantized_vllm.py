"""What 8-bit lower tiers cost in quality, through a real vLLM and a real Redis.

Each choice of codes gets an engine. It computes a prefix, forgets it, loads it from Redis, and
scores the text that follows.
"""

import argparse
import math
import multiprocessing
import os
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

from kvstore.client.admin_client import AdminClient
from kvstore.tools.local_redis import redis_or_own

MODEL, PREFIX, SCORED = "HuggingFaceTB/SmolLM2-135M-Instruct", 2016, 512
SAMPLE = Path(__file__).parents[1] / "kvstore/tools/demo.txt"


class Scores(NamedTuple):
    logprobs: list[float]
    top_tokens: list[int]
    block_bytes: int


def score(settings: dict[str, Any], prompts: int) -> Scores:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    import vllm
    from vllm.distributed.kv_transfer import get_kv_transfer_group

    transfer = {
        "kv_connector": "KVStoreConnector",
        "kv_connector_module_path": "kvstore.integrations.vllm",
        "kv_role": "kv_both",
        "kv_connector_extra_config": settings | {"prefetch_timeout": 60},
    }
    sizes = {"block_size": 32, "kv_cache_memory_bytes": 1 << 28, "max_model_len": 2560}
    llm = vllm.LLM(
        MODEL, dtype="bfloat16", enforce_eager=True, kv_transfer_config=transfer, **sizes
    )
    core = get_kv_transfer_group()._worker.store.core
    text = "\n".join(topics[name] for name in ("execmodel", "objects", "types"))
    ids = llm.get_tokenizer()(text, verbose=False)["input_ids"]
    scores = Scores([], [], core.namespace.block_bytes)
    # vLLM then gives logprobs for the part of the prompt that it computes.
    scoring = vllm.SamplingParams(
        max_tokens=1, prompt_logprobs=1, detokenize=False, skip_reading_prefix_cache=False
    )
    with closing(AdminClient(str(core.attachment.address))) as admin:
        for start in range(0, prompts * (PREFIX + SCORED), PREFIX + SCORED):
            prompt = ids[start : start + PREFIX + SCORED + 1]
            first = {"prompt_token_ids": prompt[: PREFIX + 1]}
            llm.generate(first, vllm.SamplingParams(max_tokens=1), use_tqdm=False)
            while llm.llm_engine.engine_core.engine_core.scheduler.has_requests():
                llm.llm_engine.step()
            assert not core.flush(60).pending
            assert llm.reset_prefix_cache()
            admin.clear(None, ["host"])
            (result,) = llm.generate({"prompt_token_ids": prompt}, scoring, use_tqdm=False)
            assert result.num_cached_tokens == PREFIX
            for token, place in zip(
                prompt[-SCORED:], result.prompt_logprobs[-SCORED:], strict=True
            ):
                scores.logprobs.append(place[token].logprob)
                scores.top_tokens.append(min(place, key=lambda each: place[each].rank))
    core.close()
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, choices=range(1, 5), default=4)
    parser.add_argument("--kvstore", default="kvstore", help="one that has the transformers extra")
    options = parser.parse_args()
    prompts = options.prompts
    with tempfile.TemporaryDirectory() as folder, redis_or_own(None) as url:
        scales = f"{folder}/scales.safetensors"
        calibrate = [options.kvstore, "calibrate", MODEL, str(SAMPLE), "-o", scales]
        subprocess.run(calibrate, check=True, stdout=subprocess.DEVNULL)
        choices: dict[str, dict[str, Any]] = {
            "lossless": {},
            "int8, computed": {"offload_dtype": "int8", "calculate_kv_scales": True},
            "int8, calibrated": {"offload_dtype": "int8", "kv_scales": scales},
        }
        results: dict[str, Scores] = {}
        for name, settings in choices.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as engine:
                ours = engine.submit(score, settings | {"redis_url": url}, prompts).result()
            exact = results.setdefault("lossless", ours)
            perplexity, usual = (
                math.exp(-sum(x.logprobs) / len(x.logprobs)) for x in (ours, exact)
            )
            same = sum(map(int.__eq__, ours.top_tokens, exact.top_tokens)) / len(ours.top_tokens)
            print(
                f"{name}: {exact.block_bytes / ours.block_bytes:.2f}x the blocks, perplexity"
                f" {perplexity:.3f} ({perplexity / usual - 1:+.2%}), same top token {same:.1%}",
                flush=True,
            )


if __name__ == "__main__":
    main()
