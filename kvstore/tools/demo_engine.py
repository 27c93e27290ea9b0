"""One of the demo's engine processes."""

import os
import time
from multiprocessing.connection import Connection
from types import SimpleNamespace
from typing import Any

import torch

from kvstore.config import CacheConfig
from kvstore.engine.store import choose_device
from kvstore.integrations.transformers import CachedModel
from kvstore.tools.models import load_model

_NEW_TOKENS = 32


def serve_one_answer(
    pipe: Connection, name: str, request: dict[str, str], settings: dict[str, Any]
) -> None:
    device = choose_device(settings["device"])
    if device.type == "cpu":
        # Or after a hit, transformers copies all cached KV once for each query head.
        os.environ.setdefault("TRANSFORMERS_SDPA_FORCE_GQA", "1")
    tokenizer, model = load_model(request["model"], device)
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": request["text"]}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    else:
        prompt = tokenizer(request["text"])["input_ids"]
    length = len(prompt) + _NEW_TOKENS
    if length > (most := getattr(model.config, "max_position_embeddings", 1 << 30)):
        raise ValueError(
            f"the prompt and answer take {length} tokens, and the model reads {most}: give a"
            " shorter --prompt-file"
        )
    input_ids = torch.tensor([prompt], device=device)
    # Both engines pay their one-time costs before the clock starts.
    model.generate(input_ids[:, :16], max_new_tokens=2, do_sample=False)
    config = CacheConfig(**settings, num_gpu_blocks_override=length // CacheConfig().block_size + 1)
    with CachedModel(model, config, name) as cached:
        pipe.send({"address": cached.store.address, "token_ids": prompt})
        pipe.recv()
        # A streamer's first call brings the prompt, and its second the first new token.
        times = [time.perf_counter()]
        clock = SimpleNamespace(put=lambda _: times.append(time.perf_counter()), end=lambda: None)
        output = cached.generate(
            input_ids,
            salt=request["salt"],
            max_new_tokens=_NEW_TOKENS,
            do_sample=False,
            streamer=clock,
        )
        flushed = cached.store.flush(timeout=120)
        if lost := flushed.dropped + flushed.pending:
            place = "Redis" if config.redis_url else f"the disk at {config.disk_path[0]}"
            raise ValueError(f"{lost} blocks could not be stored: is {place} full or read-only?")
        assert cached.last_hit
        answer = output[0, len(prompt) :].tolist()
        pipe.send(
            {
                "first_token_seconds": times[2] - times[0],
                "computed_tokens": len(prompt) - cached.last_hit.num_tokens,
                "token_ids": answer,
                "answer": tokenizer.decode(answer, skip_special_tokens=True),
            }
        )
