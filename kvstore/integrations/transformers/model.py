"""A model whose `generate` starts from the longest stored prefix, and saves what it computes."""

import logging
import threading
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch

from kvstore.config import CacheConfig
from kvstore.core.errors import CapacityError, ConfigError
from kvstore.core.keys import RequestKeys
from kvstore.core.results import PrefetchResult
from kvstore.core.tenants import tenant_of
from kvstore.engine.job import Job
from kvstore.engine.store import Store
from kvstore.engine.tensor_store import TensorStore
from kvstore.integrations.transformers import adapters, identity, parts
from kvstore.integrations.transformers.call import Call
from kvstore.integrations.transformers.finish import Finish
from kvstore.integrations.transformers.forward import feed, forget_images, with_cache
from kvstore.integrations.transformers.opening import open_blocks
from kvstore.integrations.transformers.staged import Staged
from kvstore.integrations.transformers.states import States
from kvstore.integrations.transformers.static import StaticKVCache, set_length
from kvstore.integrations.transformers.static_layer import check_rows

log = logging.getLogger(__name__)

_MAMBA_CACHE_MODES = ("all", "align", "none")
# A model that must go on from a state token by token starts afresh if more than these are left.
_MOST_SINGLE_STEPS = 256


@dataclass
class _Row:
    """One prompt, with a cache of its own that has no padding."""

    prompt: list[int]
    request: RequestKeys
    cache: Any
    job: Job[Any]
    hit: PrefetchResult


class CachedModel:
    """Wraps a decoder model, in eval mode and on one device. Calls run one at a time.

    The weights are hashed once, here, so two processes share blocks only if theirs are the same.
    With a static `cache`, it takes batches. Recurrent states are saved at multiples of
    `mamba_block_size` tokens: at `all` of them, at the last of a prompt and of an output
    (`align`), or at `none`.

    After `generate`, `last_hits` says how much of each prompt was reused, and `finish_reasons`
    why each row of the output ended: `stop`, `length` or `capacity`.
    """

    def __init__(
        self,
        model: Any,
        config: CacheConfig | None = None,
        name: str | None = None,
        *,
        cache: StaticKVCache | None = None,
        mamba_cache_mode: str = "align",
        mamba_block_size: int | None = None,
    ) -> None:
        config = CacheConfig.load() if config is None else config
        self._state_size = config.block_size if mamba_block_size is None else mamba_block_size
        _check_state_settings(mamba_cache_mode, self._state_size, config.block_size)
        if cache is not None and getattr(cache, "_model", None) is not model:
            raise ValueError("cache must be a StaticKVCache that was made for this model")
        if problem := identity.unsafe_mode(model):
            raise ValueError(problem)
        identity.check_prefixes_are_reusable(model)
        samples = parts.find_parts(model)
        if cache is None:
            parts.check_windows(model, samples)
        recurrent = any(isinstance(part, parts.State) for part in samples)
        self.model, self._static = model, cache
        self._state_mode = mamba_cache_mode if recurrent else None
        self._single_steps = recurrent and not parts.resumes_many_tokens(model, samples)
        self._weights = identity.weights_state(model)
        self._invocations = adapters.invocations(model)
        self._logged_skips: set[str] = set()
        self._lock = threading.Lock()
        self._blocks = open_blocks(model, samples, cache, config, name, self._state_size)
        self.store: Store | TensorStore = self._blocks.store
        self.last_hits: list[PrefetchResult] = []
        self.finish_reasons: list[str] = []

    @property
    def last_hit(self) -> PrefetchResult | None:
        """The first of `last_hits`."""
        return self.last_hits[0] if self.last_hits else None

    @torch.no_grad()
    def generate(
        self,
        input_ids: torch.Tensor | None = None,
        generation_config: Any = None,
        *,
        salt: str | None = None,
        prefetch_timeout: float | None = None,
        **arguments: Any,
    ) -> Any:
        """As `model.generate`, but it ends when the cache is full.

        A prompt that cannot fit raises CapacityError, before the model runs. A call that stored
        KV could change goes to `model.generate` as it is, and `last_hit.detail` says why.
        """
        with self._lock:
            if identity.weights_state(self.model) != self._weights:
                raise ValueError("the weights or adapters have changed: make a new CachedModel")
            self.last_hits, self.finish_reasons = [], []
            if generation_config is not None:
                arguments["generation_config"] = generation_config
            if input_ids is None and (input_ids := arguments.pop("inputs", None)) is None:
                return self.model.generate(**arguments)  # It has no tokens to look up.
            call = Call(self.model, input_ids, arguments)
            invoked_at = adapters.invoked_at(input_ids, self._invocations)
            if reason := self._reason_to_skip(call, invoked_at is not None):
                return self._generate_uncached(call, reason)
            with ExitStack() as leases:
                rows = self._fetch(call, salt, prefetch_timeout, invoked_at, leases)
                return self._generate_cached(call, rows, invoked_at, tenant_of(salt))

    def close(self) -> None:
        self.store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _reason_to_skip(self, call: Call, adapter_invoked: bool) -> str | None:
        if reason := identity.unsafe_mode(self.model) or call.reason_to_skip():
            return reason
        if self._static is None and not call.is_one_unpadded_prompt:
            return "a batch or a padded prompt needs a StaticKVCache"
        # PEFT counts back from the end of each step to find where the adapter starts.
        in_pieces = self._state_mode or call.config.prefill_chunk_size
        one_step = call.is_one_unpadded_prompt and call.config.use_cache and not in_pieces
        if adapter_invoked and not one_step:
            return "it invokes an activated LoRA, and its prompt is not computed once, in one step"
        return None

    def _generate_uncached(self, call: Call, reason: str) -> Any:
        if reason not in self._logged_skips:
            self._logged_skips.add(reason)
            log.warning("A call to generate skips the KV cache: %s", reason)
        finish = Finish(call)
        ours = finish.arguments() if call.is_stepwise else {}
        output = self.model.generate(call.input_ids, **call.arguments | ours)
        miss = PrefetchResult(
            total_blocks=0, block_size=self.store.config.block_size, detail=reason
        )
        self.last_hits = [miss] * len(call.input_ids)
        sequences = getattr(output, "sequences", output)
        # A custom way of generating may return anything.
        if isinstance(sequences, torch.Tensor) and sequences.dim() == 2:
            self.finish_reasons = [why for _, why in finish.ends(sequences)]
        return output

    def _generate_cached(
        self, call: Call, rows: list[_Row], invoked_at: int | None, tenant: bytes
    ) -> Any:
        capacity = self._capacity(call, rows[0].hit)
        states = self._states(rows[0])
        forget_images(self.model)
        for row in rows:
            self._fill(call, row, states)
            self.store._core.attachment.usage.note_hit(tenant, row.hit, len(row.prompt))
        cache = self._join(call, rows)
        # Beams are reordered, so only their prompt is known to be in place.
        finish = Finish(call, capacity, states.on_step if states and call.copies == 1 else None)
        ours = finish.arguments() | with_cache(self.model, cache)
        ours |= {"attention_mask": call.mask, "cache_implementation": None}
        if self._single_steps:
            ours["prefill_chunk_size"] = None  # Each chunk would start from zeros.
        output = self.model.generate(call.input_ids, **call.arguments | ours)
        sequences = getattr(output, "sequences", output)
        if call.copies == 1 and cache.get_seq_length() != sequences.shape[1] - 1:
            raise ValueError("this way of generating cannot start from a stored prefix")
        ends = finish.ends(sequences)
        for number, row in enumerate(rows):
            end = ends[number][0] - 1 if call.copies == 1 else call.length
            self._save(row, sequences[number, call.length : end], invoked_at)
        if states:
            states.save()
        self.last_hits = [row.hit for row in rows]
        self.finish_reasons = [reason for _, reason in ends]
        parts.trim_windows(cache)
        if call.config.return_dict_in_generate and not call.config.use_cache:
            name = "cache" if "cache" in output else "past_key_values"  # By the release.
            return replace(output, **{name: None})
        return output

    def _fetch(
        self,
        call: Call,
        salt: str | None,
        timeout: float | None,
        invoked_at: int | None,
        leases: ExitStack,
    ) -> list[_Row]:
        static, size, started = self._static, self.store.config.block_size, []
        if static is not None:
            check_rows(len(call.input_ids) * call.copies, static._rows)
            static.reset()  # type: ignore[no-untyped-call]
        if isinstance(self._blocks, Staged):
            self._blocks.begin_call()
        for prompt in call.prompts():
            request = self.store.request_keys(prompt, salt)
            # At least one token must be computed, to get the first logits.
            most = len(prompt) - 1 if invoked_at is None else invoked_at
            reusable = 0 if self._state_mode == "none" else most // size
            started.append((prompt, request, self.store.prefetch(request.keys[:reusable], timeout)))
        rows = []
        for number, (prompt, request, job) in enumerate(started):
            job._prefetch.reports_usage = False  # Only we know the whole prompt.
            leases.enter_context(job.result())
            padding, row = call.length - len(prompt), number * call.copies
            cache = static._row(row, padding) if static else parts.new_cache(self.model)
            rows.append(_Row(prompt, request, cache, job, job.state()))
        return rows

    def _capacity(self, call: Call, hit: PrefetchResult) -> int | None:
        """The tokens that a row has room for. Raises CapacityError if the prompt has more."""
        if isinstance(self.store, Store):
            room = (hit.num_blocks + self.store.available_blocks) * hit.block_size
            total = len(self.store.layers[0]) * hit.block_size
        elif self._static is not None:
            room = total = self._static.get_max_length()
        else:
            return None
        if call.length > room:
            raise CapacityError(call.length, room, total, in_tokens=True)
        return room

    def _states(self, row: _Row) -> States | None:
        if self._state_mode in (None, "none"):
            return None
        assert isinstance(self._blocks, Staged)
        every = self._state_mode == "all"
        return States(self._blocks, row.cache, row.request, self._state_size, every)

    def _fill(self, call: Call, row: _Row, states: States | None) -> None:
        """Load the hit, and compute whatever `generate` cannot be left to."""
        left = len(row.prompt) - row.hit.num_tokens
        if self._single_steps and left > _MOST_SINGLE_STEPS + self._state_size:
            row.hit = replace(row.hit, num_blocks=0, from_host=0, from_remote=0, from_disk=0)
        if start := row.hit.num_tokens:
            self._blocks.load(row.job.result(), row.cache)
        advance = partial(self._advance, call, row)
        if states:
            start = states.prefill(start, advance)
        # `generate` starts all rows at one position, and feeds the rest in one step.
        if not call.is_one_unpadded_prompt or (self._single_steps and start):
            advance(start, len(row.prompt) - 1)

    def _advance(self, call: Call, row: _Row, start: int, stop: int) -> None:
        chunk_size = None if self._single_steps else call.config.prefill_chunk_size
        while start < stop:
            step = 1 if self._single_steps and start else chunk_size or stop
            token_ids = row.prompt[start : min(start + step, stop)]
            feed(self.model, row.cache, token_ids, start)
            start += len(token_ids)

    def _join(self, call: Call, rows: list[_Row]) -> Any:
        """The cache for `generate`, with a row for each copy of each prompt."""
        cache: Any = self._static or rows[0].cache
        copies = call.copies
        if self._static is not None:
            padding = call.length - len(rows[0].prompt)
            set_length(cache, padding + rows[0].cache.get_seq_length())
        if copies > 1 and cache.get_seq_length():
            cache.reorder_cache(torch.arange(len(rows) * copies) // copies * copies)
        return cache

    def _save(self, row: _Row, new_tokens: torch.Tensor, invoked_at: int | None) -> None:
        if self._state_mode == "none":
            return
        length = len(row.prompt) + len(new_tokens)
        row.request.extend(new_tokens[row.request.num_tokens - len(row.prompt) :])
        if self._static is not None:
            set_length(row.cache, length)
        storable = length if invoked_at is None else invoked_at
        keys = row.request.keys[: storable // self.store.config.block_size]
        self._blocks.save(row.job.result(), keys, row.cache)


def _check_state_settings(mode: str, size: int, block_size: int) -> None:
    if mode not in _MAMBA_CACHE_MODES:
        raise ConfigError(f"mamba_cache_mode {mode!r} is none of {', '.join(_MAMBA_CACHE_MODES)}")
    if type(size) is not int or size < 1 or size % block_size:
        raise ConfigError(f"mamba_block_size must be a multiple of {block_size}, not {size!r}")
