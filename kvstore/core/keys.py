"""Block keys: chained prefix hashes, byte for byte as vLLM or SGLang computes them."""

import hashlib
import operator
import pickle
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, ClassVar, NamedTuple, overload

import cbor2
import xxhash

from kvstore.core import sglang_keys
from kvstore.core.tenants import NO_TENANT, UNKNOWN_TENANT, stated_tenant, tenant_of
from kvstore.core.tokens import TEXT, UNORDERED, as_token_array

DEFAULT_SEED = "vllm-none-hash"

Lora = tuple[str, str] | tuple[str, str, str]
Media = tuple[str, int, int]


def _sha256(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


_pickle = partial(pickle.dumps, protocol=5)

# vLLM asks for canonical CBOR, which differs from the plain kind only in maps and floats.
ALGORITHMS: dict[str, tuple[Callable[[Any], bytes], Callable[[bytes], bytes]]] = {
    "sha256": (_pickle, _sha256),
    "sha256_cbor": (cbor2.dumps, _sha256),
    "xxhash": (_pickle, xxhash.xxh3_128_digest),
    "xxhash_cbor": (cbor2.dumps, xxhash.xxh3_128_digest),
}
SGLANG = "sglang"
ALGORITHM_NAMES = (*ALGORITHMS, SGLANG)


@dataclass(frozen=True)
class Recipe:
    """How tokens become keys."""

    block_size: int
    algo: str
    seed: str

    def __post_init__(self) -> None:
        if self.algo not in ALGORITHM_NAMES:
            names = ", ".join(ALGORITHM_NAMES)
            raise ValueError(f"unknown hash algorithm {self.algo!r}: use {names}")
        if self.algo == SGLANG and self.seed != DEFAULT_SEED:
            raise ValueError("SGLang's hashes have no seed: leave it out")
        if type(self.block_size) is not int or self.block_size < 1:
            raise ValueError(f"block_size must be a positive integer, not {self.block_size!r}")

    def __str__(self) -> str:
        return f"block size {self.block_size}, {self.algo}, seed {self.seed!r}"

    def check(self, keys: Iterable[bytes]) -> "tuple[Span, Lora | None]":
        """Refuse keys that this recipe cannot have made. Gives their span and their adapter."""
        span, origin = read_keys(keys)
        if origin and origin.recipe != self:
            raise ValueError(f"these keys were made for {origin.recipe}, but {self} is in use")
        size = 16 if self.algo.startswith("xxhash") else 32
        if set(map(len, span.keys)) - {size}:
            raise ValueError(f"keys made with {self.algo} are {size} bytes long, and these are not")
        return span, origin.lora if origin else None


class Origin(NamedTuple):
    """What a key's bytes do not show, but a store must know."""

    recipe: Recipe
    salted: bool
    lora: Lora | None
    tenant: bytes = NO_TENANT


class Key(bytes):
    """A key as callers get it. It knows its origin, so that any list of keys does too.

    Each origin has a subclass, which makes a key no larger than plain bytes.
    """

    __slots__ = ()
    origin: ClassVar[Origin]

    def __reduce__(self) -> tuple[Any, ...]:
        return _make_key, (self.origin, bytes(self))


@lru_cache(maxsize=1024)
def _key_type(origin: Origin) -> type[bytes]:
    # These have little to forget, and some serializers refuse a subclass of bytes.
    if origin == (Recipe(16, "sha256_cbor", DEFAULT_SEED), False, None, NO_TENANT):
        return bytes
    return type("Key", (Key,), {"__slots__": (), "origin": origin})


def _make_key(origin: Origin, data: bytes) -> bytes:
    return _key_type(origin)(data)


class BlockKeys(Sequence[bytes]):
    """A read-only sequence of keys that remembers how it was made. So do its slices and keys."""

    __slots__ = ("_keys", "_tenant", "lora", "parent", "recipe", "salted")

    def __init__(
        self,
        keys: list[bytes],
        recipe: Recipe,
        salted: bool,
        lora: Lora | None,
        parent: bytes | None = None,
    ) -> None:
        self._keys, self._tenant = keys, stated_tenant(NO_TENANT, salted)
        self.recipe = recipe
        self.salted = salted
        self.lora = lora
        self.parent = parent

    def __len__(self) -> int:
        return len(self._keys)

    def __iter__(self) -> Iterator[bytes]:
        return map(_key_type(self._origin), self._keys)

    @overload
    def __getitem__(self, index: int) -> bytes: ...
    @overload
    def __getitem__(self, index: slice) -> "BlockKeys": ...
    def __getitem__(self, index: int | slice) -> "bytes | BlockKeys":
        if not isinstance(index, slice):
            return _make_key(self._origin, self._keys[index])
        start, _, step = index.indices(len(self))
        parent = self._keys[start - 1] if start > 0 else self.parent
        part = BlockKeys(self._keys[index], *self._origin[:3], parent if step > 0 else None)
        part._tenant = self._tenant
        return part

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BlockKeys | list | tuple) and self._keys == list(other)

    def __repr__(self) -> str:
        return f"<{len(self)} block keys: {self.recipe}>"

    @property
    def _origin(self) -> Origin:
        return Origin(self.recipe, self.salted, self.lora, self._tenant)


class RequestKeys:
    """The keys of one request, growing with its tokens. Each block is hashed once.

    `lora` is `(name, path)` or `(name, path, revision)`, `media` is `[(id, offset, length)]`,
    and `prompt_embeds` is a tensor or array with a row for each prompt token.
    """

    def __init__(
        self,
        token_ids: Iterable[int] = (),
        block_size: int = 16,
        algo: str = "sha256_cbor",
        seed: str | int | None = None,
        salt: str | None = None,
        lora: Lora | None = None,
        media: Iterable[Media] = (),
        prompt_embeds: Any = None,
    ) -> None:
        recipe = Recipe(block_size, algo, DEFAULT_SEED if seed is None else str(seed))
        lora = as_lora(lora)
        self._lora = [("lora", *lora[:2])] if lora else []
        self._salt = as_salt(salt)
        self._media = _media_by_block(as_media(media), block_size)
        self._embeds = _check_embeds(prompt_embeds)
        if algo != SGLANG:
            self._encode, self._digest = ALGORITHMS[algo]
            self._last = self._digest(self._encode(recipe.seed))
        elif self._media or self._embeds is not None:
            raise ValueError("only SGLang can make its keys for media or embeddings: send those")
        else:
            adapter = sglang_keys.adapter_id(*lora[:2]) if lora else ""
            self._last = sglang_keys.first_parent(self._salt, adapter)
        self._unhashed = array("I")
        self._keys: list[bytes] = []
        self._view = BlockKeys(self._keys, recipe, bool(self._salt), lora)
        self._view._tenant = tenant_of(self._salt)
        self.extend(token_ids)

    @property
    def keys(self) -> BlockKeys:
        """The keys of the full blocks so far. Always the same object, which grows."""
        return self._view

    @property
    def num_tokens(self) -> int:
        return len(self._keys) * self._view.recipe.block_size + len(self._unhashed)

    def append(self, token_id: int) -> None:
        self.extend((token_id,))

    def extend(self, token_ids: Iterable[int]) -> None:
        self._unhashed += as_token_array(token_ids)
        size, keys = self._view.recipe.block_size, self._keys
        if not (end := len(self._unhashed) // size * size):
            return
        if self._view.recipe.algo == SGLANG:
            keys += sglang_keys.chain(self._last, self._unhashed[:end], size)
        else:
            self._hash_as_vllm(end)
        self._last = keys[-1]
        del self._unhashed[:end]

    def _hash_as_vllm(self, end: int) -> None:
        size, keys = self._view.recipe.block_size, self._keys
        encode, digest, last = self._encode, self._digest, self._last
        # Without an adapter or media, only a prompt's first block has extras.
        plain = not (self._lora or self._media) and self._embeds is None
        split = (0 if keys else size) if plain else end
        for tokens in _blocks(self._unhashed[:split], size):
            keys.append(last := digest(encode((last, tokens, self._extras(len(keys))))))
        rest = self._unhashed[split:end]
        if encode is _pickle:
            keys += [last := digest(encode((last, each, None))) for each in _blocks(rest, size)]
        else:
            before, _, after = encode((last, [0] * size, None)).partition(last)
            between, none = after[: -size - 1], after[-1:]
            pieces = _cbor_each(rest, size)
            keys += [last := digest(before + last + between + each + none) for each in pieces]

    def _extras(self, block: int) -> tuple[object, ...] | None:
        extras: list[object] = [*self._lora, *self._media.get(block, ())]
        if block == 0 and self._salt:
            extras.append(("cache_salt", self._salt))
        if self._embeds is not None:
            size = self._view.recipe.block_size
            rows = self._embeds[block * size : (block + 1) * size]
            extras.append(("prompt_embeds", _sha256(_raw_bytes(rows))))
        return tuple(extras) or None


def block_keys(
    token_ids: Iterable[int],
    block_size: int = 16,
    algo: str = "sha256_cbor",
    seed: str | int | None = None,
    salt: str | None = None,
    lora: Lora | None = None,
    media: Iterable[Media] = (),
    prompt_embeds: Any = None,
) -> BlockKeys:
    """One key for each full block of `token_ids`. See RequestKeys for the arguments."""
    return RequestKeys(token_ids, block_size, algo, seed, salt, lora, media, prompt_embeds).keys


@dataclass(frozen=True)
class Span:
    """A stretch of a chain, as the keys that its blocks are stored under."""

    keys: list[bytes]
    parent: bytes | None = None
    tenant: bytes = NO_TENANT

    @property
    def salted(self) -> bool:
        return bool(self.tenant)

    def __len__(self) -> int:
        return len(self.keys)

    def parent_of(self, position: int) -> bytes | None:
        return self.keys[position - 1] if position else self.parent

    def cut(self, start: int, stop: int | None = None) -> "Span":
        return Span(self.keys[start:stop], self.parent_of(start), self.tenant)

    def for_adapter(self, revision: str) -> "Span":
        """An adapter can be retrained under its old name, so its keys also cover its revision."""
        suffix = revision.encode()

        def bind(key: bytes) -> bytes:
            return _sha256(key + suffix)[: len(key)]

        return Span(list(map(bind, self.keys)), self.parent and bind(self.parent), self.tenant)


# Every entry point reads a prompt's arguments with the functions from here to `as_media`.


def read_keys(keys: Iterable[bytes]) -> tuple[Span, Origin | None]:
    """A caller's keys, not yet bound to an adapter's revision, and their origin if it is known."""
    if isinstance(keys, BlockKeys):
        return Span(keys._keys.copy(), keys.parent, keys._tenant), keys._origin
    if isinstance(keys, UNORDERED):
        raise TypeError("keys must be in the prompt's order, which a set does not keep")
    keys = list(keys)
    kinds = set(map(type, keys))
    if not all(kind is bytes or issubclass(kind, Key) for kind in kinds):
        raise TypeError("keys must be a sequence of bytes: make them from the token ids first")
    origins = {kind.origin for kind in kinds if issubclass(kind, Key)}
    if not origins:
        return Span(keys), None
    recipe, _, lora, _ = next(iter(origins))
    if any((each.recipe, each.lora) != (recipe, lora) for each in origins) or (
        lora and bytes in kinds
    ):
        raise ValueError("these keys are not one chain: their adapters or hash settings differ")
    salted = bytes not in kinds and all(each.salted for each in origins)
    tenants = {stated_tenant(each.tenant, each.salted) for each in origins}
    tenant = (tenants.pop() if len(tenants) == 1 else UNKNOWN_TENANT) if salted else NO_TENANT
    return Span(keys, None, tenant), Origin(recipe, salted, lora, tenant)


def as_salt(salt: object) -> str:
    """Empty if there is none."""
    return "" if salt is None else _text(salt, "salt")


def as_lora(lora: Any) -> Lora | None:
    """A copy, without the revision if that is None."""
    if lora is None:
        return None
    if not _is_record(lora, 2, 3):
        raise ValueError(f"lora must be (name, path) or (name, path, revision), not {lora!r:.200}")
    name, path = _text(lora[0], "lora"), _text(lora[1], "lora")
    if len(lora) == 2 or lora[2] is None:
        return name, path
    return name, path, _text(lora[2], "lora")


def as_media(media: Iterable[Any]) -> list[Media]:
    """In the order of their offsets."""
    items = []
    for item in media:
        if not _is_record(item, 3):
            raise ValueError(f"media must be a list of (id, offset, length), but has {item!r:.200}")
        name = _text(item[0], "a media id")
        offset, length = operator.index(item[1]), operator.index(item[2])
        if offset < 0 or not 0 < length <= 1 << 24:
            raise ValueError(f"media {name!r} has offset {offset} and length {length}")
        items.append((name, offset, length))
    return sorted(items, key=operator.itemgetter(1))


def _is_record(value: Any, *lengths: int) -> bool:
    return not isinstance(value, (*TEXT, *UNORDERED, Mapping)) and len(value) in lengths


def _check_embeds(embeds: Any) -> Any:
    if embeds is None:
        return None
    # Otherwise a block's key would cover something else than that block's values.
    if getattr(embeds, "ndim", 0) < 2 or getattr(embeds.dtype, "hasobject", False):
        raise TypeError("prompt_embeds must be a tensor or array with a row for each token")
    return embeds


def _blocks(tokens: Sequence[int], size: int) -> Iterator[tuple[int, ...]]:
    return zip(*[iter(tokens)] * size, strict=True)


def _cbor_each(tokens: Sequence[int], size: int) -> list[bytes]:
    """Each block's encoded tokens, from one call with marks between the blocks.

    That hashes a prompt of 32k tokens 1.4 times as fast as a call for each block.
    Among encoded tokens every fifth byte at least is below 0x1B, so the mark cannot occur there.
    """
    mark = "ABCDEFGH"
    marked: list[object] = [mark] * (len(tokens) // size * (size + 1))
    for position in range(size):
        marked[position + 1 :: size + 1] = tokens[position::size]
    return cbor2.dumps(marked).split(cbor2.dumps(mark))[1:]


def _text(value: object, name: str) -> str:
    """A fresh copy, because pickle writes a string differently if it has met that object."""
    if not isinstance(value, str):
        raise TypeError(f"{name} must be made of str, not {type(value).__name__}")
    return value.encode().decode()


def _media_by_block(media: Iterable[Media], size: int) -> dict[int, list[tuple[str, str, int]]]:
    by_block: dict[int, list[tuple[str, str, int]]] = {}
    for item_id, offset, length in media:
        for block in range(offset // size, (offset + length - 1) // size + 1):
            by_block.setdefault(block, []).append(("mm", item_id, offset - block * size))
    return by_block


def _raw_bytes(rows: Any) -> bytes:
    if hasattr(rows, "detach"):
        import torch

        rows = rows.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
    return bytes(rows.tobytes())
