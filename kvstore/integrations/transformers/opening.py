"""Choosing and opening the store for a model and its cache."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from kvstore.config import DEFAULT_HOST_MEMORY, CacheConfig, private_host_memory
from kvstore.core.errors import ConfigError
from kvstore.core.hub import hub_id_of
from kvstore.engine.store import Store
from kvstore.integrations.transformers.identity import hash_model
from kvstore.integrations.transformers.parts import KV, Samples, describe
from kvstore.integrations.transformers.pooled import Pooled
from kvstore.integrations.transformers.staged import Staged
from kvstore.integrations.transformers.static import StaticKVCache


def open_blocks(
    model: Any,
    samples: Samples,
    static: StaticKVCache | None,
    config: CacheConfig,
    name: str | None,
    state_size: int,
) -> Pooled | Staged:
    spec = describe(model, samples, hash_model(model, config.legacy_names))
    # The revision covers every weight, so the name is only for people.
    source = model.config.name_or_path
    spec = replace(
        spec,
        model=spec.model if config.legacy_names else model.config.model_type or spec.model,
        model_names=[hub_id_of(Path(source)) or "", spec.model],
        tokenizer=os.path.abspath(source) if os.path.isdir(source) else source,
        formerly={"model": spec.model},
    )
    held = spec.dtype if static is None else static.kv_cache_dtype
    if config.cache_dtype not in ("auto", held):
        raise ConfigError(
            f"cache_dtype is {config.cache_dtype}, but the KV is {held}: give CachedModel a"
            " StaticKVCache of that kv_cache_dtype"
        )
    full = [part for part in samples if isinstance(part, KV) and not part.window]
    if static is None and spec.head_dim and len(full) == len(samples) == spec.num_layers:
        if config.device == "auto":
            device = str(model.device) if model.device.type == "cuda" else "cpu"
            config = config.model_copy(update={"device": device})
        return Pooled(Store(spec, config, name), samples)
    changes: dict[str, Any] = {}
    if static is not None:
        # The dtype and the scales keep what was computed over a lossy cache in its own namespace.
        changes["cache_dtype"], spec = held, replace(spec, extra=static._scales)
        samples = {part: part.read(static._row(0, 0)) for part in samples}
    if not config.service:  # It would size its arena by the staging blocks.
        pool_bytes = DEFAULT_HOST_MEMORY if static is None else static.nbytes
        changes |= {
            "host_memory": private_host_memory(config, pool_bytes),
            "host_memory_ratio": None,
        }
    return Staged(spec, config.model_copy(update=changes), name, samples, state_size)
