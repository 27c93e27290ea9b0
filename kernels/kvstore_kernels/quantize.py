"""8-bit codes in plain torch. Every kernel gives these results, bit for bit."""

import torch

# The largest code of each kind. Leaving out -128 keeps int8 symmetric.
LIMITS = {torch.int8: 127.0, torch.float8_e4m3fn: 448.0, torch.float8_e5m2: 57344.0}
# No scale is smaller, so nothing divides by zero or depends on how a device treats subnormals.
LEAST_SCALE = 2.0**-100


def quantize(values: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The nearest codes to `values / scales`. Outliers and infinities saturate, and NaN is 0."""
    scaled = (values.float() / scales).nan_to_num_(0.0).clamp_(-LIMITS[dtype], LIMITS[dtype])
    return (scaled if dtype.is_floating_point else scaled.round_()).to(dtype)


def dequantize(codes: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`codes * scales`, which never overflows `dtype`."""
    most = torch.finfo(dtype).max
    return (codes.float() * scales).clamp_(-most, most).to(dtype)


def row_scales(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """For each row of the last dimension, the scale that fits its largest finite value."""
    largest = values.float().nan_to_num(0.0, 0.0, 0.0).abs_().amax(-1, keepdim=True)
    # A GPU divides by a number through its reciprocal, so every device multiplies by that.
    return (largest * (1 / LIMITS[dtype])).clamp_(min=LEAST_SCALE)
