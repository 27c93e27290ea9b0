"""What an engine says about its model's KV cache."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kvstore.core.dtypes import dtype_name
from kvstore.core.reach import ceil_div


@dataclass(frozen=True, kw_only=True)
class LayerGroup:
    """Layers whose blocks are kept and used together, by their numbers on this rank.

    `block_size` is a multiple of the config's, which is the default. With `sliding_window`, in
    tokens, a hit needs only the blocks inside the window. A `recurrent` group's block is the state
    after its last token, and a hit needs only the last. `layout` stands in for the store's.
    """

    layers: Sequence[int]
    block_size: int | None = None
    sliding_window: int | None = None
    recurrent: bool = False
    tp_replicated: bool = False
    layout: str | None = None

    def __post_init__(self) -> None:
        layers = tuple(self.layers)
        if not layers or any(type(number) is not int or number < 0 for number in layers):
            raise ValueError(f"a group's layers are one or more numbers from 0 up, not {layers}")
        _require_counts(self, "block_size", "sliding_window", optional=True)
        if self.recurrent and self.sliding_window:
            raise ValueError("a recurrent group has no sliding_window")
        object.__setattr__(self, "layers", tuple(sorted(layers)))


@dataclass(frozen=True, kw_only=True)
class KVSpec:
    """One rank's KV cache. Engines share blocks only if their specs are equal.

    `revision` must change whenever the weights do. `num_layers` and `num_kv_heads` are this
    rank's own. Set `tp_replicated` if every tensor-parallel rank holds the same KV, as with
    latent attention, to store it once. `extra` takes whatever else changes the KV, such as RoPE
    overrides, weight quantization or scales.

    A TensorStore needs no `num_kv_heads` or `head_dim`, and takes `groups` for a model whose
    layers are not all full attention.

    The last four do not decide who shares. `total_kv_heads` is the whole model's, and is needed
    only with `store_tp_size` where ranks outnumber heads. `model_names` also find the engine as a
    `model`, and `tokenizer` is a path or hub id for the CLI. `formerly` has the `model`, `revision`
    or `extra.NAME` under which the same KV was stored before, and Redis is asked for that too.
    """

    model: str
    revision: str
    num_layers: int
    num_kv_heads: int | None = None
    head_dim: int | None = None
    dtype: Any
    tp_rank: int = 0
    tp_size: int = 1
    pp_rank: int = 0
    pp_size: int = 1
    tp_replicated: bool = False
    extra: Mapping[str, str] = field(default_factory=dict, hash=False)
    groups: Sequence[LayerGroup] = ()
    total_kv_heads: int | None = field(default=None, compare=False)
    model_names: Sequence[str] = field(default=(), compare=False)
    tokenizer: str = field(default="", compare=False)
    formerly: Mapping[str, str] = field(default_factory=dict, compare=False)

    def __post_init__(self) -> None:
        for name in ("model", "revision"):
            if not isinstance(value := getattr(self, name), str) or not value:
                raise ValueError(f"{name} must be a string that is not empty, not {value!r}")
        _require_counts(self, "num_layers", "tp_size", "pp_size")
        _require_counts(self, "num_kv_heads", "head_dim", "total_kv_heads", optional=True)
        object.__setattr__(self, "groups", tuple(self.groups))
        if not all(isinstance(group, LayerGroup) for group in self.groups):
            raise ValueError("groups must be a sequence of LayerGroup")
        grouped = [number for group in self.groups for number in group.layers]
        if len(set(grouped)) < len(grouped) or max(grouped, default=0) >= self.num_layers:
            raise ValueError(f"each of the {self.num_layers} layers is in one group at most")
        for kind in ("tp", "pp"):
            rank, size = getattr(self, f"{kind}_rank"), getattr(self, f"{kind}_size")
            if type(rank) is not int or not 0 <= rank < size:
                raise ValueError(f"{kind}_rank is {rank!r}, but {kind}_size is {size}")
        if not all(isinstance(text, str) for pair in self.extra.items() for text in pair):
            raise ValueError("extra must map strings to strings")
        if not isinstance(self.formerly, Mapping):
            raise ValueError(f'formerly is like {{"model": "old-name"}}, not {self.formerly!r}')
        texts = (*self.model_names, self.tokenizer, *self.formerly, *self.formerly.values())
        if isinstance(self.model_names, str) or not all(isinstance(text, str) for text in texts):
            raise ValueError(
                "model_names is a list of strings, and tokenizer and formerly hold text"
            )
        for name in self.formerly:
            if name not in ("model", "revision") and not name.startswith("extra."):
                raise ValueError(f"formerly takes model, revision and extra.NAME, not {name!r}")
        object.__setattr__(
            self, "model_names", tuple(dict.fromkeys(filter(None, self.model_names)))
        )
        object.__setattr__(self, "dtype", dtype_name(self.dtype))
        object.__setattr__(self, "extra", dict(self.extra))

    @property
    def rank(self) -> int:
        return self.pp_rank * self.tp_size + self.tp_rank

    @property
    def num_ranks(self) -> int:
        return self.pp_size * self.tp_size


def spec_fields(spec: KVSpec, group: LayerGroup, as_released: bool = False) -> dict[str, str]:
    """The spec's part of a namespace. The first release kept replicated KV apart by `tp_size`."""
    tp = f"{spec.tp_rank}/{spec.tp_size}"
    if spec.tp_replicated or group.tp_replicated:
        tp = f"all/{spec.tp_size if as_released else 1}"
    heads = f", {spec.num_kv_heads} heads of {spec.head_dim}" if spec.head_dim else ""
    return {
        "model": spec.model,
        "revision": spec.revision,
        "dtype": spec.dtype,
        "shape": f"{spec.num_layers} layers{heads}",
        "shard": f"tp {tp}, pp {spec.pp_rank}/{spec.pp_size}",
    } | {f"extra.{name}": value for name, value in spec.extra.items()}


def group_fields(group: LayerGroup, key_size: int) -> dict[str, str]:
    """The group's part of a namespace. `key_size` is the tokens that one key covers."""
    size, fields = group.block_size or key_size, {}
    if size % key_size:
        raise ValueError(
            f"a group's block_size, {size}, is no multiple of the config's, {key_size}"
        )
    if size != key_size:
        fields["keys_per_block"] = str(size // key_size)
    if group.recurrent:
        fields["window_blocks"] = "1"
    elif window := group.sliding_window:
        # The next token is in its own window, which leaves one fewer to the hit.
        fields |= {
            "sliding_window": str(window),
            "window_blocks": str(ceil_div(window - 1, size) or 1),
        }
    return fields


def _require_counts(owner: object, *names: str, optional: bool = False) -> None:
    for name in names:
        value = getattr(owner, name)
        if (type(value) is not int or value < 1) and not (optional and value is None):
            raise ValueError(f"{name} must be a positive integer, not {value!r}")
