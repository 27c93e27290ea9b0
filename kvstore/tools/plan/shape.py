"""How many bytes of KV a token takes."""

from typing import Any

from kvstore.core.dtypes import DTYPES, dtype_name


def from_shape(layers: int, kv_heads: int, head_dim: int, dtype: str | None) -> int:
    return 2 * layers * kv_heads * head_dim * _item_bytes(dtype)


def from_model(model: str, dtype: str | None) -> int:
    """From its config alone. Recurrent state is left out, and a window counts in full."""
    from transformers import AutoConfig

    try:
        whole = AutoConfig.from_pretrained(model)
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read {model}'s config: {str(error).splitlines()[0]}") from None
    config: Any = whole.get_text_config(decoder=True)

    def field(name: str) -> Any:
        return getattr(config, name, None)

    if not field("num_attention_heads"):
        raise ValueError(f"{model} has no attention layers, so its cache is not sized by the token")
    kinds = field("layer_types") or field("layers_block_type") or [""] * config.num_hidden_layers
    own = kinds[: len(kinds) - (field("num_kv_shared_layers") or 0)]
    layers = sum("linear" not in kind and "mamba" not in kind for kind in own)
    if field("kv_lora_rank"):
        return int(layers * (config.kv_lora_rank + config.qk_rope_head_dim) * _item_bytes(dtype))
    heads = field("num_key_value_heads") or config.num_attention_heads
    head_dim = field("head_dim") or config.hidden_size // config.num_attention_heads
    return from_shape(layers, heads, head_dim, dtype)


def _item_bytes(dtype: str | None) -> int:
    """Engines run in 16 bits unless they are told otherwise."""
    return DTYPES[dtype_name(dtype)][1] if dtype and dtype.lower() != "auto" else 2
