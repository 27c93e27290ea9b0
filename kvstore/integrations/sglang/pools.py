"""SGLang's device pools as layer groups. What we do not know to be whole is refused by name."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.memory_pool import (
    DSATokenToKVPool,
    HybridLinearKVPool,
    MHATokenToKVPool,
    MLATokenToKVPool,
)
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
from sglang.srt.runtime_context import get_disagg, get_exec, get_parallel

from kvstore.core.errors import ConfigError

_ROWS_ARE_TOKENS = "kv,token,head,dim"
_LAYOUTS = {"nhd": _ROWS_ARE_TOKENS, "hnd": "kv,head,token,dim", "vectorized_5d": "aiter 5d"}


@dataclass(frozen=True)
class Pool:
    """The layers that one of SGLang's transfers is about. Each tensor counts blocks first."""

    name: Any
    # By the layer's number in the model.
    layers: Mapping[int, list[torch.Tensor]]
    layout: str
    # So many of a transfer's indices stand for one block.
    slots: int
    # The tokens before a hit's end that it needs.
    window: int | None = None
    recurrent: bool = False
    replicated: bool = False
    heads: int | None = None


def refusal(cause: str) -> ConfigError:
    return ConfigError(f"kvstore cannot serve this SGLang engine, since {cause}")


def find_pools(params: Any, cache: Any) -> list[Pool]:
    _refuse_flags(params)
    allocator, page = params.token_to_kv_pool_allocator, params.page_size
    kv, windows = allocator.get_kvcache(), [cache.components[x] for x in cache.window_slots()]
    if len(windows) != (type(kv) is SWAKVPool):
        raise refusal(f"its {type(kv).__name__} has {len(windows)} windows in the radix cache")
    if type(kv) is SWAKVPool:
        full, sliding = (
            {layer: at for layer, (at, slides) in kv.layers_mapping.items() if slides == wanted}
            for wanted in (False, True)
        )
        name, window = windows[0].pool_name, windows[0].sliding_window_size
        pools = [
            attention_pool(PoolName.KV, kv.full_kv_pool, full, page),
            attention_pool(name, kv.swa_kv_pool, sliding, page, window),
        ]
    elif type(kv) is HybridLinearKVPool:
        pools = [
            attention_pool(PoolName.KV, kv.full_kv_pool, kv.full_attention_layer_id_mapping, page)
        ]
    else:
        pools = [attention_pool(PoolName.KV, kv, {at: at for at in range(kv.layer_num)}, page)]
    if ComponentType.MAMBA in cache.components:
        pools.append(_states(allocator.state))
    elif params.request_mamba_only or type(kv) is HybridLinearKVPool:
        raise refusal("its recurrent state is kept out of the radix cache")
    return [pool for pool in pools if pool.layers]


def _refuse_flags(params: Any) -> None:
    parallel = get_parallel()
    drafts = params.mtp_draft_device_pools or params.sidecar_draft_device_pools or params.is_eagle
    only_decodes = get_disagg().disaggregation_mode == "decode"
    causes = {
        "its draft model has a KV cache of its own (--speculative-algorithm)": drafts,
        "it has context parallelism": parallel.attn_cp_size > 1 or parallel.attn_dcp_size > 1,
        "it only decodes, and so loads nothing (--disaggregation-mode)": only_decodes,
        "it is a diffusion model (--dllm-algorithm)": get_exec().dllm.dllm_algorithm,
        "its windows are replayed and not cached": params.decoder_swa_bounded_replay,
    }
    for cause in filter(causes.get, causes):
        raise refusal(cause)


def attention_pool(
    name: Any, pool: Any, places: Mapping[int, int], page: int, window: int | None = None
) -> Pool:
    """`places` has each layer's index in the pool. A subclass may keep more than we would see."""
    if (kind := type(pool)) not in (MHATokenToKVPool, MLATokenToKVPool, DSATokenToKVPool):
        raise refusal(f"its KV cache is a {kind.__name__}")
    # One more is for padding. The tensors may be longer still, with no memory behind the rest.
    count = pool.size // page + 1
    if kind is MHATokenToKVPool:
        if pool.k_scale_buffer is not None or pool.native_k_scale_buffer is not None:
            raise refusal("its --kv-cache-dtype keeps scales beside the pages")
        if not (layout := _LAYOUTS.get(pool.kv_cache_layout)):
            raise refusal(f"its KV layout is {pool.kv_cache_layout}")
        rows = page if layout == _ROWS_ARE_TOKENS else None
        layers = {
            layer: [_blocks(half[at], rows, count) for half in (pool.k_buffer, pool.v_buffer)]
            for layer, at in places.items()
        }
        return Pool(name, layers, layout, page, window, heads=pool.head_num)
    if pool.kv_scale_buffer is not None:
        raise refusal("its --kv-cache-dtype keeps scales beside the pages")
    if kind is DSATokenToKVPool and pool.index_kpool != 1:
        raise refusal("its index cache pools several tokens' keys")
    layers = {layer: _latent(pool, at, page, count) for layer, at in places.items()}
    layers = {layer: tensors for layer, tensors in layers.items() if tensors}
    return Pool(name, layers, "latent", page, window, replicated=True)


def _latent(pool: Any, at: int, page: int, count: int) -> list[torch.Tensor]:
    tensors = [_blocks(pool.kv_buffer[at], page, count)]
    if type(pool) is DSATokenToKVPool:
        tensors.append(_blocks(pool.index_k_with_scale_buffer[at], None, count))
    # A layer that uses another's latent or index has an empty one.
    return [tensor for tensor in tensors if tensor.numel()]


def _states(state: Any) -> Pool:
    if state.ckpt_pool is not None:
        raise refusal("its recurrent state is cached in 8 bits")
    if state.short_conv_pool.enabled or state.ngram_pool.enabled or state.own_state is not None:
        raise refusal("its recurrent state has parts outside the Mamba pool")
    cache = state.pool.mamba_cache
    parts = [part for part in (*cache.conv, cache.temporal) if part.numel()]
    layers = {layer: [part[at] for part in parts] for layer, at in state.layer_map.items()}
    return Pool(PoolName.MAMBA, layers, "state", 1, recurrent=True)


def _blocks(tensor: torch.Tensor, rows: int | None, count: int) -> torch.Tensor:
    """`rows` of the tensor make a block. None if each row is one already."""
    if rows is None:
        return tensor[:count]
    count = min(count, len(tensor) // rows)
    return tensor[: count * rows].view(count, rows, *tensor.shape[1:])
