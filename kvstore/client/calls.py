"""The requests and replies that the blocking and the asyncio client share."""

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypedDict, Unpack

from kvstore.core.advice import read_advice
from kvstore.core.fingerprint import fingerprint_files
from kvstore.core.keys import (
    BlockKeys,
    Lora,
    Media,
    as_lora,
    as_media,
    as_salt,
    read_keys,
)
from kvstore.core.results import EngineInfo, LookupResult
from kvstore.core.tenants import NO_TENANT, UNKNOWN_TENANT, parse_tenant
from kvstore.core.text import check_timeout
from kvstore.core.tokens import UNORDERED
from kvstore.v1 import blocks_pb2, cache_pb2, types_pb2
from kvstore.wire.convert import (
    TIER_TO_WIRE,
    advice_to_wire,
    prompt_from_wire,
    to_plain,
    tokens_to_wire,
)

_PIECE_BYTES = 1 << 20


class Chain(TypedDict, total=False):
    """Which blocks a call is about, besides its token ids."""

    # One of these three. A namespace is an id, or a mapping of its fields.
    engine: str | None
    model: str | None
    namespace: str | Mapping[str, str] | None
    # In place of token ids. `salted` says that plain bytes were made with a salt.
    keys: Sequence[bytes] | None
    salted: bool
    # Whose such keys are: the id that `kvstore tenant` prints. It implies `salted`.
    tenant: str | None
    salt: str | None
    lora: Lora | None
    media: Iterable[Media]


def chain_fields(
    token_ids: Iterable[int] | None, packed: bool = False, **chain: Unpack[Chain]
) -> dict[str, Any]:
    """The `target` and `prompt` of a request."""
    if unknown := chain.keys() - Chain.__annotations__.keys():
        raise TypeError(f"unexpected argument {min(unknown)!r}")
    engine, model, namespace = chain.get("engine"), chain.get("model"), chain.get("namespace")
    if [engine, model, namespace].count(None) != 2:
        raise ValueError("give exactly one of engine, model and namespace")
    if isinstance(namespace, Mapping):
        target = types_pb2.Target(namespace=types_pb2.Namespace(fields=namespace))
    else:
        target = types_pb2.Target(engine=engine, model=model, namespace_id=namespace)
    keys, lora, salted = chain.get("keys"), as_lora(chain.get("lora")), chain.get("salted", False)
    salted = salted is not None and bool(operator.index(salted))
    if keys is None and isinstance(token_ids, BlockKeys):
        keys, token_ids = token_ids, None
    if (token_ids is None) == (keys is None):
        raise ValueError("give either token ids or keys")
    recipe, salt, tenant = None, as_salt(chain.get("salt")), b""
    if keys is not None:
        # Plain bytes among the keys cannot say whether they are salted, so the caller may.
        (span, origin), is_whole = read_keys(keys), isinstance(keys, BlockKeys)
        keys = span.keys
        if origin:
            lora = _adapter_of_keys(origin.lora, lora)
            salted = origin.salted or (salted and bytes in map(type, keys) and not is_whole)
            tenant = origin.tenant
            recipe = types_pb2.Recipe(**vars(origin.recipe))
    if (name := chain.get("tenant")) is not None:
        tenant, salted = _tenant_of_keys(name, keys, tenant), True
    media = as_media(chain.get("media", ()))
    prompt = types_pb2.Prompt(
        **tokens_to_wire(() if token_ids is None else token_ids, packed),
        keys=keys,
        recipe=recipe,
        salt=salt,
        tenant=tenant,
        salted=salted,
        lora=lora and dict(zip(("name", "path", "revision"), lora, strict=False)),
        media=[{"id": i, "offset": at, "length": n} for i, at, n in media],
    )
    return {"target": target, "prompt": prompt}


def block_fields(token_ids: Iterable[int] | None, **chain: Unpack[Chain]) -> dict[str, Any]:
    """As `chain_fields`, for a caller who handles KV: its own adapter's files name the revision.

    The service would take the revision that an engine last used, which may be an older one.
    """
    fields = chain_fields(token_ids, **chain)
    if (lora := fields["prompt"].lora).path and not lora.revision:
        lora.revision = fingerprint_files(lora.path) or ""
    return fields


def unpack_tokens(prompt: types_pb2.Prompt) -> None:
    """For a service of the first release."""
    prompt.token_ids.extend(prompt_from_wire(prompt).token_ids)
    prompt.ClearField("packed_token_ids")


def _tenant_of_keys(name: object, keys: Sequence[bytes] | None, made_for: bytes) -> bytes:
    if keys is None:
        raise ValueError("`tenant` goes with keys: give token ids their salt")
    if not isinstance(name, str):
        raise TypeError(f"tenant must be a str, not {type(name).__name__}")
    if not (tenant := parse_tenant(name)):
        raise ValueError("keys without a salt have no `tenant`: leave it out")
    if made_for not in (NO_TENANT, UNKNOWN_TENANT, tenant):
        raise ValueError("these keys were made with another tenant's salt")
    return tenant


def _adapter_of_keys(made_for: Lora | None, given: Lora | None) -> Lora | None:
    """`lora=` may add the revision that the keys lack, but not contradict them."""
    if not given:
        return made_for
    if made_for and made_for[:2] == given[:2]:
        revisions = {*made_for[2:], *given[2:]} - {""}
        if len(revisions) < 2:
            return given[0], given[1], "".join(revisions)
    raise ValueError(f"these keys were made with lora={made_for!r}, not {given!r}")


def timeout_field(timeout: float | None) -> dict[str, Any]:
    return {"timeout_seconds": None if timeout is None else check_timeout(timeout, 0)}


def prefetch_request(
    chain: dict[str, Any], tier: str, timeout: float | None, priority: int
) -> cache_pb2.PrefetchRequest:
    if tier not in ("device", "host"):
        raise ValueError(f'tier must be "device" or "host", not {tier!r}')
    return cache_pb2.PrefetchRequest(
        **chain, **timeout_field(timeout), tier=TIER_TO_WIRE[tier], priority=priority
    )


def advise_request(
    chain: dict[str, Any], return_in: float | str | None, retain: float | None
) -> cache_pb2.AdviseRequest:
    return cache_pb2.AdviseRequest(**chain, advice=advice_to_wire(read_advice(return_in, retain)))


def put_requests(chain: dict[str, Any], blocks: Iterable[Any]) -> Iterator[blocks_pb2.PutRequest]:
    if isinstance(blocks, UNORDERED):
        raise TypeError("blocks must be in the prompt's order, which a set does not keep")
    # Checked here: gRPC would report an error inside the stream as a cancelled call.
    views = [memoryview(block).cast("B") for block in blocks]
    if len(sizes := {len(view) for view in views}) > 1:
        raise ValueError(f"blocks are all of one size, but these have {sorted(sizes)} bytes")

    def requests() -> Iterator[blocks_pb2.PutRequest]:
        yield blocks_pb2.PutRequest(**chain, block_bytes=len(views[0]) if views else 0)
        # Small blocks share a message, since each message can cost a round trip.
        step = max(_PIECE_BYTES // max(sizes | {1}), 1)
        for first in range(0, len(views), step):
            data = b"".join(views[first : first + step])
            for start in range(0, len(data), _PIECE_BYTES):
                yield blocks_pb2.PutRequest(data=data[start : start + _PIECE_BYTES])

    return requests()


def join_pieces(pieces: Iterable[blocks_pb2.GetResponse]) -> list[bytes]:
    blocks, partial = [], []
    for piece in pieces:
        partial.append(piece.data)
        if piece.end_of_block:
            blocks.append(b"".join(partial))
            partial = []
    return blocks


def lookup_result(reply: cache_pb2.LookupResponse) -> LookupResult:
    fields = to_plain(reply)
    del fields["takes_packed_tokens"]
    return LookupResult(**fields)


def engine_infos(reply: cache_pb2.ListEnginesResponse) -> list[EngineInfo]:
    return [EngineInfo(**to_plain(engine)) for engine in reply.engines]
