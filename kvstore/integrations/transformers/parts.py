"""What each layer of a transformers cache holds, and how to read and write it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from transformers import __version__, cache_utils

from kvstore.core.spec import KVSpec
from kvstore.integrations.transformers.forward import feed
from kvstore.integrations.transformers.identity import model_name
from kvstore.integrations.transformers.static_layer import StaticKVLayer

# By exact type, since a subclass may hold more: whether it has (KV, recurrent state).
_KINDS: dict[type, tuple[bool, bool]] = {
    cache_utils.DynamicLayer: (True, False),
    cache_utils.DynamicSlidingWindowLayer: (True, False),
}
# vLLM and SGLang hold transformers to earlier releases, whose other layers are laid out otherwise.
IS_CURRENT = hasattr(cache_utils, "DynamicCompressedLayer")
EmptyLayer: Any = cache_utils.DummyLayer if IS_CURRENT else cache_utils.DynamicLayer
if IS_CURRENT:
    _KINDS |= {
        cache_utils.DynamicCompressedLayer: (True, False),
        cache_utils.LinearAttentionLayer: (False, True),
        cache_utils.LinearAttentionAndFullAttentionLayer: (True, True),
        cache_utils.DummyLayer: (False, False),
    }
_RELEASE = tuple(map(int, __version__.split(".")[:2]))
_PROBE = [1, 2, 3, 4, 5]


@dataclass(frozen=True)
class KV:
    """A layer's tensors that have an entry for each token: K and V, or a latent, and an index."""

    layer: int
    window: int | None

    def read(self, cache: Any) -> dict[str, torch.Tensor]:
        """The first row's tensors, token first. A window may have dropped the earliest."""
        held = cache.layers[self.layer]
        if isinstance(held, StaticKVLayer):
            return held.read()
        index = {name: each[0] for name, each in getattr(held, "compressed_states", {}).items()}
        return {"k": held.keys[0].transpose(0, 1), "v": held.values[0].transpose(0, 1)} | index

    def write(self, cache: Any, tensors: Mapping[str, torch.Tensor], length: int) -> None:
        """Fill an empty layer with the last of its `length` tokens."""
        held = cache.layers[self.layer]
        if isinstance(held, StaticKVLayer):
            held.write(tensors, length)
            return
        key, value = (tensors[side].transpose(0, 1)[None] for side in "kv")
        # An empty update readies the layer. A full one would copy everything again.
        held.update(key[:, :, :0], value[:, :, :0])
        held.keys, held.values = key, value
        if self.window:
            held.cumulative_length = length
        for name in tensors.keys() - {"k", "v"}:
            held.compressed_states[name] = tensors[name][None]


@dataclass(frozen=True)
class State:
    """A layer's recurrent state, which stands for all the tokens so far."""

    layer: int

    def read(self, cache: Any) -> dict[str, torch.Tensor]:
        """The first row's states. The next step overwrites them."""
        held = cache.layers[self.layer]
        return {
            f"{kind}.{number}": state[0]
            for kind, states in (("conv", held.conv_states), ("ssm", held.recurrent_states))
            for number, state in states.items()
            if state is not None
        }

    def write(self, cache: Any, tensors: Mapping[str, torch.Tensor], length: int) -> None:
        held = cache.layers[self.layer]
        for name, state in tensors.items():
            kind, number = name.split(".")
            update = held.update_conv_state if kind == "conv" else held.update_recurrent_state
            update(state[None], int(number))
            held.has_previous_state[int(number)] = True
        held.cumulative_length_linear.fill_(length)


Part = KV | State
# Each part, with tensors of its shapes and dtypes.
Samples = Mapping[Part, Mapping[str, torch.Tensor]]


def new_cache(model: Any) -> Any:
    cache: Any = cache_utils.DynamicCache(config=model.config)
    for layer in cache.layers:
        if type(layer) is cache_utils.DynamicSlidingWindowLayer:
            layer.activate_past_recording()  # Or it would drop blocks before they are saved.
    return cache


def check_windows(model: Any, samples: Samples) -> None:
    """An earlier release cannot attend to a window whose past is being recorded."""
    if _RELEASE < (5, 19) and any(isinstance(part, KV) and part.window for part in samples):
        raise ValueError(
            f"{type(model).__name__} has sliding windows, which need transformers 5.19 or later,"
            f" and this is {__version__}"
        )


def trim_windows(cache: Any) -> None:
    """Make a saved cache like one of transformers' own, which keeps only what its windows need."""
    for layer in cache.layers:
        if type(layer) is cache_utils.DynamicSlidingWindowLayer:
            layer.crop(0)
            layer.record_past = False


def find_parts(model: Any) -> Samples:
    """From the cache of one real step, since configs name these sizes in many ways."""
    name, cache = type(model).__name__, new_cache(model)
    if model.config.is_encoder_decoder or not model._supports_default_dynamic_cache():
        raise ValueError(f"{name} is not a decoder that uses transformers' own cache")
    for number, layer in enumerate(cache.layers):
        if type(layer) not in _KINDS:
            raise ValueError(
                f"layer {number} of {name} has a {type(layer).__name__}, which kvstore cannot store"
                + ("" if IS_CURRENT else " before transformers 5.27")
            )
    feed(model, cache, _PROBE, 0)
    found: dict[Part, dict[str, torch.Tensor]] = {}
    for number, layer in enumerate(cache.layers):
        has_kv, has_state = _KINDS[type(layer)]
        if (has_kv and layer.keys is None) or (has_state and not State(number).read(cache)):
            raise ValueError(f"layer {number} of {name} keeps its state outside the cache")
        if has_kv:
            part = KV(number, getattr(layer, "sliding_window", None))
            found[part] = part.read(cache)
            lengths = {len(each) for each in found[part].values()}
            if lengths != {len(_PROBE)} or getattr(layer, "compression_tails", None):
                raise ValueError(f"layer {number} of {name} does not keep an entry for each token")
        if has_state:
            found[State(number)] = State(number).read(cache)
    if len({each.device for tensors in found.values() for each in tensors.values()}) != 1:
        raise ValueError(f"the cache of {name} is not on one device")
    return found


def describe(model: Any, samples: Samples, revision: str) -> KVSpec:
    """The spec has heads and a head_dim only if all K and V share one shape and dtype."""
    kv = [tensors for part, tensors in samples.items() if isinstance(part, KV)]
    kinds = {(each.shape[1:], each.dtype) for tensors in kv for each in tensors.values()}
    (heads, head_dim), dtype = kinds.pop() if len(kinds) == 1 else ((None, None), model.dtype)
    return KVSpec(
        model=model_name(model),
        revision=revision,
        num_layers=len(new_cache(model).layers),
        num_kv_heads=heads,
        head_dim=head_dim,
        dtype=dtype,
    )


def resumes_many_tokens(model: Any, samples: Samples) -> bool:
    """Whether a step of several tokens starts from the state in the cache.

    Mamba's, for one, starts from zeros. Steps of one token are always right: `generate` takes them.
    """
    results = []
    for steps in ([[6, 7]], [[6], [7]]):
        cache = new_cache(model)
        for part, tensors in samples.items():
            # A large state makes its loss stand out from rounding, in any dtype.
            gain = {name: 16 if name.startswith("ssm") else 1 for name in tensors}
            part.write(cache, {name: tensors[name] * gain[name] for name in tensors}, len(_PROBE))
        for number, token_ids in enumerate(steps):
            feed(model, cache, token_ids, len(_PROBE) + number)
        results.append([each.float() for part in samples for each in part.read(cache).values()])
    return all(
        (together - singly).norm() <= 0.1 * singly.norm()
        for together, singly in zip(*results, strict=True)
    )
