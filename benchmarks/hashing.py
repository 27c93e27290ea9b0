"""Hashing 131,072 tokens, beside vLLM's own hasher. `make bench-vllm` runs it."""

import os
import random
from functools import partial
from typing import Any

from vllm import SamplingParams
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.request import Request

import kvstore
from kvstore.core.keys import ALGORITHMS
from kvstore.tools.bench.rounds import Comparison, measure, timed


def main() -> None:
    os.environ["PYTHONHASHSEED"] = "0"
    tokens = random.Random(0).choices(range(128_000), k=131_072)
    request = Request("r", tokens, SamplingParams(), None)
    for algo in ALGORITHMS:
        digest = get_hash_fn_by_name(algo)
        init_none_hash(digest)
        theirs: Any = partial(get_request_block_hasher(16, digest), request)
        ours = partial(kvstore.block_keys, tokens, algo=algo, seed="0")
        assert ours() == theirs()
        comparison = Comparison(algo, timed(ours, 3), {"vLLM": timed(theirs, 3)})
        (row,) = measure([comparison], 9, lambda *_: None)
        mine, vllms = row["ours"]["median"], row["limit"]["median"]
        print(f"{algo:12} kvstore {mine:.1f} ms, vLLM {vllms:.1f} ms: {vllms / mine:.2f}x as fast")


if __name__ == "__main__":
    main()
