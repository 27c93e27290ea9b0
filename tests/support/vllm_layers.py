"""vLLM's real cache specs for each shape of layer, grouped and placed by its own planner."""

from dataclasses import dataclass, field

import torch
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.core import kv_cache_planning as planning
from vllm.v1.core import kv_cache_utils
from vllm.v1.core import single_type_kv_cache_manager as managers

PAGE = 16
# From 0.34 on, a layer's manager has the rules that its spec had before.
HAS_MANAGERS = hasattr(kv, "ManagerConfig")


@dataclass
class Layer:
    kind: str
    page: dict
    rules: dict = field(default_factory=dict)

    def to_vllm(self):
        if not HAS_MANAGERS:
            return getattr(kv, f"{self.kind}Spec")(**self.page, **self.rules)
        own_spec = self.kind in ("MLAAttention", "Mamba")
        spec = getattr(kv, f"{self.kind}Spec") if own_spec else kv.AttentionSpec
        manager = getattr(managers, self.kind.replace("MLA", "Full") + "Manager")
        rules = kv.ManagerConfig(manager, manager.Params(**self.rules))
        return kv.KVCacheLayerConfig(rules, spec(**self.page))


def attention(kind="FullAttention", rules=None, **page):
    plain = {"block_size": PAGE, "num_kv_heads": 1, "head_size": 8, "dtype": torch.float32}
    return Layer(kind, plain | page, rules or {})


def window(tokens, **page):
    return attention("SlidingWindow", {"sliding_window": tokens}, **page)


def latent(**page):
    return attention("MLAAttention", max_tp_shards=1, **page)


def mamba(block_size=PAGE, aligned=True, padded=None, **rules):
    """A state of two dtypes, in 448 bytes."""
    states = {"shapes": ((3, 32), (8, 8)), "dtypes": (torch.bfloat16, torch.float32)}
    if HAS_MANAGERS:
        rules["enable_prefix_caching"] = aligned
    else:
        rules["mamba_cache_mode"] = "align" if aligned else "none"
    return Layer("Mamba", states | {"block_size": block_size, "page_size_padded": padded}, rules)


CHECKPOINTS = {"num_prefill_checkpoint_blocks": 1, "prefill_checkpoint_alignment": 1}
WIDE = attention(block_size=2 * PAGE)
PACKED = {"dtype": torch.uint8, "kv_quant_mode": kv.KVQuantMode.FP8_PER_TENSOR}
SHAPES = {
    "latent": {"layers": [latent(head_size=24)] * 2},
    "fp8_ds_mla and an index": {
        "layers": [
            latent(head_size=576, cache_dtype_str="fp8_ds_mla", state_content_bytes=656, **PACKED),
            latent(head_size=132, dtype=torch.uint8),
        ]
    },
    "fp8 with a scale for each token": {
        "layers": [
            attention(
                dtype=torch.uint8,
                kv_quant_mode=kv.KVQuantMode.FP8_PER_TOKEN_HEAD,
                state_content_bytes=24,
            )
        ]
    },
    "window": {"layers": [window(40)] * 2},
    "windows": {"layers": [window(40), window(40), attention(), window(17)]},
    "fp8 window with blocks of its own size": {
        "layers": [window(40, **PACKED, head_size=16), attention()]
    },
    "chunks": {
        "layers": [attention("ChunkedLocalAttention", {"attention_chunk_size": 48}), attention()]
    },
    "mamba": {"layers": [mamba()] * 2},
    "hybrid": {"layers": [mamba(32, padded=2048), mamba(32, padded=2048), WIDE]},
    "hybrid with checkpoints": {"layers": [mamba(32, padded=2048, **CHECKPOINTS), WIDE]},
    "hybrid with partial hits": {
        "layers": [mamba(32, padded=2048), WIDE],
        "cache": {"prefix_match_unit": 8, "prefix_cache_retention_interval": None},
    },
    "hybrid, block by block in memory": {
        "layers": [mamba(32), window(40, block_size=32), WIDE],
        "cache": {"kv_cache_layout": "BLHNC"},
    },
}


def plan_cache(vllm_config, layers, num_blocks):
    """The workers' cache config, the scheduler's, and its block size, as the engine makes them."""
    cache = vllm_config.cache_config
    if not HAS_MANAGERS and any(layer.kind == "Mamba" for layer in layers.values()):
        cache.mamba_cache_mode = "align"
    cache.num_gpu_blocks = cache.num_gpu_blocks_override = num_blocks
    specs = {name: layer.to_vllm() for name, layer in layers.items()}
    groups = planning.get_kv_cache_groups(vllm_config, specs)
    workers = planning.get_kv_cache_config_from_groups(vllm_config, groups, num_blocks)
    workers.kv_cache_layout = cache.kv_cache_layout
    cache.block_size = min(getattr(each, "kv_cache_spec", each).block_size for each in groups)
    scheduler = kv_cache_utils.generate_scheduler_kv_cache_config([workers])
    sizes = kv_cache_utils.resolve_kv_cache_block_sizes(scheduler, vllm_config)
    alignment = kv_cache_utils.resolve_cache_hit_alignment_tokens(scheduler, vllm_config, *sizes)
    for each in (workers, scheduler):
        each.hash_block_size, each.cache_hit_alignment_tokens = sizes[1], alignment
    return workers, scheduler, sizes[0]
