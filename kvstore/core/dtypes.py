"""What each dtype name means. It does not import torch, so the service can check a config."""

import re

from kvstore.core.text import suggest

# Our name: (the attribute of `torch`, bytes an element).
DTYPES = {
    "float32": ("float32", 4),
    "float16": ("float16", 2),
    "bfloat16": ("bfloat16", 2),
    "int8": ("int8", 1),
    "uint8": ("uint8", 1),
    "fp8_e4m3": ("float8_e4m3fn", 1),
    "fp8_e5m2": ("float8_e5m2", 1),
}
# What kvstore itself can quantize to.
CODES = ("int8", "fp8_e4m3", "fp8_e5m2")
# Engines' own formats, which pass through as bytes with their scales. Name another `packed:NAME`.
PACKED = ("fp8_ds_mla", "fp8_inc", "fp8_per_token_head", "int8_per_token_head", "nvfp4")
_ALIASES = {
    "fp32": "float32",
    "fp16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
    "fp8": "fp8_e4m3",
} | {in_torch: name for name, (in_torch, _) in DTYPES.items()}


def dtype_name(dtype: object) -> str:
    """Our name for a string or a `torch.dtype`."""
    text = str(dtype).strip().lower().removeprefix("torch.")
    name = _ALIASES.get(text, text)
    if name not in DTYPES:
        raise ValueError(f"{dtype!r} is none of {', '.join(DTYPES)}{suggest(text, DTYPES)}")
    return name


def cache_dtype_name(dtype: object) -> str:
    """As `dtype_name`, but it may also be `auto`, the model's dtype, or a packed format."""
    text = str(dtype).strip().lower()
    if text in ("auto", *PACKED) or re.fullmatch(r"packed:\w{1,64}", text):
        return text
    try:
        return dtype_name(dtype)
    except ValueError:
        names = ("auto", *DTYPES, *PACKED, "packed:NAME")
        raise ValueError(f"{dtype!r} is none of {', '.join(names)}{suggest(text, names)}") from None
