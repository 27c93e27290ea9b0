"""A small continuous-batching engine for Llama models, which owns its KV tensors.

    python examples/batching_engine.py [MODEL]

It has no prefix cache of its own, so every reused token came from kvstore. Settings come from
KVSTORE_* variables, such as KVSTORE_SERVICE or KVSTORE_REDIS_URL.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import kvstore

BLOCK_SIZE = 16


@dataclass(eq=False)
class Request:
    tokens: list[int]
    final_length: int
    stop_token: int | None
    hashes: kvstore.RequestKeys
    job: kvstore.Job[kvstore.Hit]
    block_ids: list[int] = field(default_factory=list)
    reused: int = 0
    computed: int = 0
    saved_blocks: int = 0
    loading: kvstore.Loading | None = None
    saving: list[kvstore.Saving] = field(default_factory=list)
    finish_reason: str | None = None
    may_save: bool = True


class Engine:
    def __init__(self, model: Any, revision: str, num_blocks: int = 256) -> None:
        self.model, config = model, model.config
        self.waiting: list[Request] = []
        self.running: list[Request] = []
        self.finished: list[Request] = []
        heads, head_dim = config.num_key_value_heads, config.head_dim
        shape = (2, num_blocks, BLOCK_SIZE, heads, head_dim)
        self.kv = [torch.zeros(shape, dtype=model.dtype) for _ in model.model.layers]
        self.capacity, self.free = num_blocks * BLOCK_SIZE, list(range(num_blocks))
        spec = kvstore.KVSpec(
            model=config.name_or_path,
            revision=revision,
            num_layers=len(self.kv),
            num_kv_heads=heads,
            head_dim=head_dim,
            dtype=model.dtype,
        )
        self.store = kvstore.TensorStore(
            spec,
            kvstore.CacheConfig.load(block_size=BLOCK_SIZE),
            layers=self.kv,
            layout="kv,token,head,dim",
            block_dim=1,
            on_forget=self.forget,
        )

    def forget(self, is_erased: Callable[[str | None], bool]) -> None:
        """For `kvstore clear`. Requests under way must not save what they have loaded again."""
        for request in self.waiting + self.running:
            request.may_save &= not is_erased(None)

    def add(self, prompt: list[int], new_tokens: int, stop_token: int | None = None) -> Request:
        """The fetch starts on arrival, and runs while the request waits its turn."""
        if not prompt or new_tokens < 1:
            raise ValueError("a request needs a prompt and at least one new token")
        if len(prompt) > self.capacity:
            raise kvstore.CapacityError(len(prompt), self.capacity, self.capacity, in_tokens=True)
        hashes = self.store.request_keys(prompt)
        # The last token is always computed, to get its logits.
        job = self.store.prefetch(hashes.keys[: (len(prompt) - 1) // BLOCK_SIZE], timeout=1)
        self.waiting.append(
            Request(list(prompt), len(prompt) + new_tokens, stop_token, hashes, job)
        )
        return self.waiting[-1]

    def run(self) -> None:
        while self.waiting or self.running or self.finished:
            self.reclaim()
            self.admit()
            if self.running:
                self.step()

    def reclaim(self) -> None:
        """Blocks are reused once no save reads them. We wait only if there is no other work."""
        for request in list(self.finished):
            if all(save.wait(0 if self.running else None) for save in request.saving):
                self.free += request.block_ids
                self.finished.remove(request)

    def admit(self) -> None:
        for request in list(self.waiting):
            # The last token is never fed back, so it needs no room.
            needed = -(-min(request.final_length - 1, self.capacity) // BLOCK_SIZE)
            if needed > len(self.free) or (self.running and not request.job.done()):
                continue
            request.block_ids = [self.free.pop() for _ in range(needed)]
            with request.job.result() as hit:
                targets = request.block_ids[: hit.num_blocks]
                request.loading = self.store.load(hit, targets, layers_at_once=4)
            request.saved_blocks = hit.num_blocks
            request.reused = request.computed = hit.num_blocks * BLOCK_SIZE
            self.waiting.remove(request)
            self.running.append(request)

    def step(self) -> None:
        for request, token in zip(list(self.running), self.forward(), strict=True):
            request.computed = len(request.tokens)
            full = slice(request.saved_blocks, request.computed // BLOCK_SIZE)
            if request.may_save and (block_ids := request.block_ids[full]):
                request.saving.append(self.store.save(request.hashes.keys[full], block_ids))
                request.saved_blocks = full.stop
            request.tokens.append(token)
            request.hashes.append(token)
            if token == request.stop_token:
                request.finish_reason = "stop"
            elif len(request.tokens) == request.final_length:
                request.finish_reason = "length"
            elif request.computed == self.capacity:
                request.finish_reason = "capacity"
            if request.finish_reason:
                self.running.remove(request)
                self.finished.append(request)

    @torch.no_grad()
    def forward(self) -> list[int]:
        """The next token of each running request. Prompts and single tokens share one batch."""
        llama, batch = self.model.model, self.running
        places = [torch.arange(request.computed, len(request.tokens)) for request in batch]
        sizes = [len(place) for place in places]
        tokens = [token for request in batch for token in request.tokens[request.computed :]]
        hidden = llama.embed_tokens(torch.tensor([tokens]))
        cos, sin = llama.rotary_emb(hidden, torch.cat(places)[None])
        for number, layer in enumerate(llama.layers):
            attention, normed = layer.self_attn, layer.input_layernorm(hidden)
            query, key, value = (
                project(normed).unflatten(-1, (-1, attention.head_dim))
                for project in (attention.q_proj, attention.k_proj, attention.v_proj)
            )
            query, key = apply_rotary_pos_emb(query, key, cos, sin, unsqueeze_dim=2)
            queries, kvs = query[0].split(sizes), torch.cat([key, value]).split(sizes, dim=1)
            mixed = [
                self.attend(number, *each) for each in zip(batch, places, queries, kvs, strict=True)
            ]
            hidden = hidden + attention.o_proj(torch.cat(mixed))
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        last = hidden[0, torch.tensor(sizes).cumsum(0) - 1]
        return list(self.model.lm_head(llama.norm(last)).argmax(-1).tolist())

    def attend(
        self,
        layer: int,
        request: Request,
        place: torch.Tensor,
        query: torch.Tensor,
        kv: torch.Tensor,
    ) -> torch.Tensor:
        assert request.loading
        request.loading.wait(layer)  # Later layers may still be on their way.
        block_ids, length = torch.tensor(request.block_ids), len(request.tokens)
        self.kv[layer][:, block_ids[place // BLOCK_SIZE], place % BLOCK_SIZE] = kv
        key, value = self.kv[layer][:, block_ids].flatten(1, 2)[:, :length].transpose(1, 2)
        causal = place[:, None] >= torch.arange(length)
        mixed = torch.nn.functional.scaled_dot_product_attention(
            query.transpose(0, 1), key, value, causal, enable_gqa=True
        )
        return mixed.transpose(0, 1).flatten(1)


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    engine = Engine(model, revision=kvstore.weights_revision(name))
    system = "You answer questions about geography. Keep each answer short and plain. " * 6
    with engine.store:
        for countries in (["France"], ["Japan", "Italy", "Egypt"]):
            requests = []
            for country in countries:
                question = f"What is the capital of {country}?"
                chat = [
                    {"role": "system", "content": system},
                    {"role": "user", "content": question},
                ]
                prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)
                requests.append(engine.add(prompt["input_ids"], new_tokens=7))
            engine.run()
            for request in requests:
                print(f"reused {request.reused} tokens: {tokenizer.decode(request.tokens[-7:])!r}")


if __name__ == "__main__":
    main(*sys.argv[1:])
