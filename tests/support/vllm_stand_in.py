"""A model that only checks its KV, in tensors that vLLM has allocated.

Every byte follows from the tokens up to it, and every step reads back all that a real layer would.
"""

import itertools
import random

import torch
from vllm.v1.kv_cache_interface import is_mamba_prefill_checkpoint_valid
from vllm.v1.worker.utils import allocate_kv_cache


def _fold(value, token):
    return (31 * value + token + 1) % 99991


class StandIn:
    def __init__(self, vllm_config, kv_cache_config, layers, ranks):
        self._config, self._layers = kv_cache_config, layers
        layout = vllm_config.cache_config.get_resolved_kv_cache_layout()
        self.caches = [
            allocate_kv_cache(kv_cache_config, torch.device("cpu"), layout) for _ in range(ranks)
        ]
        self.weights = 0
        # How many neighbouring ranks hold the same KV head.
        self.replicas = 1
        # Then 16-bit pages hold only -1, 0 and 1, which 8-bit codes keep exactly.
        self.survives_8_bits = False
        self.tokens, self._tables, self._state_columns = {}, {}, {}
        self._rng = random.Random(0)

    def poison(self):
        for pages in self._all_pages():
            pages.fill_(255)

    def prepare(self, plan):
        """What a model runner writes before it calls any hook of a connector."""
        for pages in self._all_pages():
            pages[plan.new_block_ids_to_zero or []] = 0
            for source, target in plan.kv_cache_block_copies or ():
                pages[target] = pages[source]

    def forward(self, plan):
        """The tokens that each scheduled request gains."""
        cached, starts = plan.scheduled_cached_reqs, {}
        for new in plan.scheduled_new_reqs:
            self._start(new.req_id, new.block_ids)
            starts[new.req_id] = new.num_computed_tokens
        for name, blocks, start in zip(
            cached.req_ids, cached.new_block_ids, cached.num_computed_tokens, strict=True
        ):
            starts[name] = start
            if name in getattr(cached, "resumed_req_ids", ()):
                self._start(name, blocks)
            elif blocks:
                for table, more in zip(self._tables[name], blocks, strict=True):
                    table += more
        drafts = plan.scheduled_spec_decode_tokens
        return [
            self._run(name, starts[name], starts[name] + count, drafts.get(name, []))
            for name, count in plan.num_scheduled_tokens.items()
        ]

    def draft(self, name, count):
        """Most are right."""
        *_, value = itertools.accumulate(self.tokens[name], _fold)
        drafts = []
        for _ in range(count):
            drafts.append((value + (self._rng.random() < 0.2)) % 1000)
            value = _fold(value, drafts[-1])
        return drafts

    def _all_pages(self):
        return [tensor.view(torch.uint8) for cache in self.caches for tensor in cache.values()]

    def _start(self, name, tables):
        self._tables[name], self._state_columns[name] = list(map(list, tables)), {}

    def _run(self, name, start, end, drafts):
        tokens = self.tokens[name]
        values = list(itertools.accumulate((tokens + drafts)[:end], _fold))
        sampled = []
        for value, draft in zip(values[len(tokens) - 1 :], [*drafts, None], strict=False):
            sampled.append(value % 1000)
            if draft != sampled[-1]:
                break
        accepted = min(end, len(tokens) + len(sampled) - 1) if sampled else end
        for group, table in zip(self._config.kv_cache_groups, self._tables[name], strict=True):
            size = getattr(group, "kv_cache_spec", group).block_size
            for (rank, cache), layer in itertools.product(
                enumerate(self.caches), group.layer_names
            ):
                pages = cache[layer].view(torch.uint8)
                if self._layers[layer].kind == "Mamba":
                    expected = self._bytes(values, layer, rank, pages.shape[-1])
                    steps = start, accepted, end
                    self._recur(name, (layer, rank), pages[:, 0, 0], table, size, expected, steps)
                    continue
                for head in range(heads := pages.shape[1]):
                    shard = rank // self.replicas * heads + head
                    expected = self._bytes(values, layer, shard, pages.shape[-1])
                    if self.survives_8_bits and cache[layer].dtype == torch.bfloat16:
                        expected = (expected[:, ::2] % 3).bfloat16().sub(1).view(torch.uint8)
                    self._attend(name, layer, pages[:, head], table, size, expected, start)
        tokens += sampled
        return sampled

    def _bytes(self, values, layer, shard, width):
        shard = 0 if self._layers[layer].page.get("max_tp_shards") == 1 else shard
        salt = self.weights + 101 * list(self._layers).index(layer) + 1009 * shard
        mixed = (torch.tensor(values)[:, None] + salt) * torch.arange(1, 2 * width, 2)
        return (mixed % 65521).to(torch.uint8)

    def _attend(self, name, layer, pages, table, size, expected, start):
        rules, first = self._layers[layer].rules, 0
        if "sliding_window" in rules:
            first = max(start - rules["sliding_window"] + 1, 0)
        elif "attention_chunk_size" in rules:
            first = start - start % rules["attention_chunk_size"]
        places = torch.arange(len(expected))
        blocks, rows = torch.tensor(table)[places // size], places % size
        pages[blocks[start:], rows[start:]] = expected[start:]
        read = pages[blocks[first:], rows[first:]]
        assert torch.equal(read, expected[first:]), f"{name} read wrong KV in {layer}"

    def _recur(self, name, layer, pages, table, size, expected, steps):
        """The state moves to the block of the step's last token, as in vLLM's align mode."""
        start, accepted, end = steps
        columns, rules = self._state_columns[name], self._layers[layer[0]].rules
        if start:
            state = pages[table[columns.get(layer, (start - 1) // size)]]
            assert torch.equal(state, expected[start - 1]), f"{name} read a wrong state in {layer}"
        columns[layer] = (end - 1) // size
        pages[table[columns[layer]]] = expected[accepted - 1]
        boundary = accepted - accepted % size
        drafted = end > len(self.tokens[name])
        if drafted and boundary > start:
            pages[table[boundary // size - 1]] = expected[boundary - 1]
        unit = self._config.cache_hit_alignment_tokens
        checkpoint, alignment = (end - 1) // unit * unit, rules.get("prefill_checkpoint_alignment")
        if is_mamba_prefill_checkpoint_valid(
            start, end, checkpoint, self._config.hash_block_size, size, alignment
        ):
            pages[table[columns[layer] - 1]] = expected[checkpoint - 1]
