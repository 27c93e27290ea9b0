"""How many bytes of KV a token takes."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kvstore.core.dtypes import DTYPES, dtype_name

# transformers' names for the kinds of layer. Only the first set's caches grow with the prompt.
_WITH_KV = {"attention", "hybrid", "hybrid_sliding"} | {
    f"{kind}_attention" for kind in ("full", "sliding", "chunked", "indexed")
}
_WITHOUT_KV = {"linear_attention", "mamba", "conv", "recurrent", "mlp", "moe", "dummy"}
# With these, layers run several times, or read each other's KV.
_UNSIZED_SETTINGS = ("n_recurrent_loops", "loop_num_passes", "kv_source_layers")
_GIVE_SHAPE = "give --layers, --kv-heads and --head-dim instead"


def from_shape(layers: int, kv_heads: int, head_dim: int, dtype: str | None) -> int:
    return 2 * layers * kv_heads * head_dim * _item_bytes(dtype)


def from_model(model: str, dtype: str | None) -> int:
    """From its config alone. Recurrent state is left out, and a window counts in full."""
    from transformers import AutoConfig

    if model.startswith((".", "/", "~")) and not Path(model).exists():
        raise ValueError(f"cannot read {model}'s config: there is no such folder")
    item_bytes = _item_bytes(dtype)
    try:
        whole = AutoConfig.from_pretrained(model, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read {model}'s config: {str(error).splitlines()[0]}") from None
    try:
        return items_per_token(whole) * item_bytes
    except ValueError as error:
        raise ValueError(f"{model} {error}") from None


def items_per_token(whole: Any) -> int:
    config = whole.get_text_config(decoder=True)
    if name := next((name for name in _UNSIZED_SETTINGS if _field(config, name)), None):
        raise ValueError(f"has {name}, so we cannot size its cache: {_GIVE_SHAPE}")
    items = 0
    for at, kind in _layers_with_kv(config):
        layer = config.per_layer_config[at] if _field(config, "is_heterogeneous") else config
        items += _kv_items(layer, "sliding" in kind)
        items += _index_items(layer, at) if kind == "indexed_attention" else 0
    if not items:
        raise ValueError("has no attention layers, so its cache is not sized by the token")
    return items


def _layers_with_kv(config: Any) -> Iterator[tuple[int, str]]:
    """Each one's number and kind."""
    count = _field(config, "num_hidden_layers") or 0
    kinds = _field(config, "layer_types", "layers_block_type") or ["attention"] * count
    modes, of_images = _field(config, "kv_sharing_modes"), _field(config, "cross_attention_layers")
    for at, kind in enumerate(kinds[: len(kinds) - (_field(config, "num_kv_shared_layers") or 0)]):
        if kind in _WITHOUT_KV or (modes and modes[at] == "reuse") or at in (of_images or ()):
            continue
        if kind not in _WITH_KV:
            raise ValueError(f"has {kind!r} layers, whose cache we cannot size: {_GIVE_SHAPE}")
        yield at, kind


def _kv_items(layer: Any, is_window: bool) -> int:
    def setting(name: str) -> Any:
        return _field(layer, f"swa_{name}", name) if is_window else _field(layer, name)

    if not (query_heads := setting("num_attention_heads")):
        return 0
    if setting("kv_lora_rank"):
        return int(layer.kv_lora_rank + layer.qk_rope_head_dim)
    heads = setting("num_key_value_heads") or query_heads
    if layer.model_type == "mimo_v2_flash" and is_window:  # Only its code says so.
        heads = 2 * layer.num_key_value_heads
    key_dim = setting("head_dim") or layer.hidden_size // query_heads
    return int(heads * (key_dim + (setting("v_head_dim") or key_dim)))


def _index_items(layer: Any, at: int) -> int:
    """Sparse attention keeps a small key of its own, by which it picks tokens."""
    if (kinds := _field(layer, "indexer_types")) and kinds[at] == "shared":
        return 0
    size = _field(layer, "index_head_dim", "indexer_head_dim") or 0
    return int(size // (_field(layer, "indexer_compress_ratio") or 1))


def _field(config: Any, *names: str) -> Any:
    """The first of these that is set."""
    return next(filter(None, (getattr(config, name, None) for name in names)), None)


def _item_bytes(dtype: str | None) -> int:
    """Engines run in 16 bits unless they are told otherwise."""
    return DTYPES[dtype_name(dtype)][1] if dtype and dtype.lower() != "auto" else 2
