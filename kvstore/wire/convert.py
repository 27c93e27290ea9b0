"""Between our values and protobuf's."""

from array import array
from collections.abc import Iterable, Sequence
from typing import Any

import grpc
from google.protobuf.message import Message

from kvstore.core import errors
from kvstore.core.advice import NEVER, Advice, Outlook, read_advice
from kvstore.core.keys import BlockKeys, Recipe, Span, read_keys
from kvstore.core.mode import Mode
from kvstore.core.prompt import Prompt
from kvstore.core.results import PrefetchResult, Reason
from kvstore.core.session import Hits
from kvstore.core.tenants import stated_tenant
from kvstore.core.tokens import as_token_array, little_endian
from kvstore.v1 import cache_pb2, session_pb2, types_pb2

REASON_TO_WIRE: dict[Reason | None, Any] = {None: types_pb2.REASON_UNSPECIFIED} | {
    reason: types_pb2.Reason.Value(f"REASON_{reason.name}") for reason in Reason
}
MODE_TO_WIRE: dict[Mode, Any] = {mode: types_pb2.Mode.Value(f"MODE_{mode.name}") for mode in Mode}
TIER_TO_WIRE: dict[str, Any] = {
    "device": types_pb2.TIER_DEVICE,
    "host": types_pb2.TIER_HOST,
    "disk": types_pb2.TIER_DISK,
    "remote": types_pb2.TIER_REMOTE,
}
_REASONS = {number: reason for reason, number in REASON_TO_WIRE.items()}
MODE_FROM_WIRE = {number: mode for mode, number in MODE_TO_WIRE.items()}
TIER_FROM_WIRE = {number: tier for tier, number in TIER_TO_WIRE.items()}

STATUS_OF_ERROR: dict[type[Exception], grpc.StatusCode] = {
    errors.NotFoundError: grpc.StatusCode.NOT_FOUND,
    errors.UnavailableError: grpc.StatusCode.UNAVAILABLE,
    errors.LimitError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.AccessError: grpc.StatusCode.PERMISSION_DENIED,
    errors.ConflictError: grpc.StatusCode.FAILED_PRECONDITION,
    errors.ConfigError: grpc.StatusCode.INVALID_ARGUMENT,
    ValueError: grpc.StatusCode.INVALID_ARGUMENT,
}
EXPECTED_ERRORS = tuple(STATUS_OF_ERROR)
_ERROR_OF_STATUS = {code: kind for kind, code in STATUS_OF_ERROR.items()} | {
    grpc.StatusCode.UNAUTHENTICATED: errors.AccessError,
    grpc.StatusCode.CANCELLED: errors.UnavailableError,
}


def reason_from_wire(number: int) -> Reason | None:
    """A reason from a later release still ends the prefetch."""
    return _REASONS.get(number, Reason.MISS)


def kind_of(error: Exception) -> type[Exception]:
    return next(kind for kind in STATUS_OF_ERROR if isinstance(error, kind))


def error_named(name: str, message: str) -> Exception:
    kinds = {kind.__name__: kind for kind in STATUS_OF_ERROR}
    return kinds.get(name, errors.KVStoreError)(message)


def late_error(address: str) -> Exception:
    return errors.UnavailableError(f"the service at {address} did not answer in time")


def error_from_rpc(error: Any, address: str) -> Exception:
    if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
        return late_error(address)
    if error.code() is grpc.StatusCode.UNIMPLEMENTED:
        return errors.ConflictError(
            f"the service at {address} lacks this call: upgrade the service"
        )
    kind, details = _ERROR_OF_STATUS.get(error.code(), errors.KVStoreError), error.details()
    if kind is errors.UnavailableError and "failed to connect" in details:
        cause = details.rpartition(": ")[2]
        details = (
            f"cannot reach a service at {address} ({cause}): is `kvstore serve` running? If it"
            " listens elsewhere, give that address, as with --service or KVSTORE_SERVICE"
        )
    return kind(details)


def tokens_to_wire(token_ids: Iterable[int], packed: bool) -> dict[str, Any]:
    """A Prompt's field for them. The first release does not know the packed one."""
    tokens = as_token_array(token_ids)
    if not packed:
        return {"token_ids": tokens.tolist()}
    return {"packed_token_ids": little_endian(tokens).tobytes()}


def _tokens_from_wire(prompt: types_pb2.Prompt) -> Sequence[int]:
    if not (packed := prompt.packed_token_ids):
        return prompt.token_ids
    if prompt.token_ids:
        raise ValueError("send token_ids or packed_token_ids, and not both")
    if len(packed) % 4:
        raise ValueError(f"packed_token_ids has 4 bytes a token, so it cannot have {len(packed)}")
    return little_endian(array("I", packed))


def prompt_to_wire(prompt: Prompt, packed: bool) -> types_pb2.Prompt:
    return types_pb2.Prompt(
        **tokens_to_wire(prompt.token_ids, packed),
        keys=read_keys(prompt.keys)[0].keys,
        salt=prompt.salt,
        salted=prompt.salted,
        tenant=prompt.tenant,
        lora=prompt.lora and dict(zip(("name", "path", "revision"), prompt.lora, strict=True)),
        media=[{"id": name, "offset": at, "length": length} for name, at, length in prompt.media],
    )


def prompt_from_wire(prompt: types_pb2.Prompt) -> Prompt:
    keys, lora, recipe = prompt.keys[:], prompt.lora, prompt.recipe
    return Prompt(
        token_ids=_tokens_from_wire(prompt),
        keys=(
            BlockKeys(
                keys, Recipe(recipe.block_size, recipe.algo, recipe.seed), prompt.salted, None
            )
            if prompt.HasField("recipe")
            else keys
        ),
        salt=prompt.salt,
        salted=prompt.salted,
        tenant=prompt.tenant,
        lora=(lora.name, lora.path, lora.revision) if prompt.HasField("lora") else None,
        media=[(item.id, item.offset, item.length) for item in prompt.media],
    )


def advice_to_wire(advice: Advice) -> types_pb2.Advice:
    if advice.outlook is Outlook.RETURNS:
        return types_pb2.Advice(return_in_seconds=advice.seconds)
    if advice.outlook is Outlook.RETAINED:
        return types_pb2.Advice(retain_seconds=advice.seconds)
    return types_pb2.Advice(never=True)


def advice_from_wire(advice: types_pb2.Advice) -> Advice:
    given = {field.name: value for field, value in advice.ListFields()}
    return_in = NEVER if advice.never else given.get("return_in_seconds")
    return read_advice(return_in, given.get("retain_seconds"))


def state_to_wire(name: str, state: PrefetchResult) -> cache_pb2.PrefetchState:
    enums = {"reason": REASON_TO_WIRE[state.reason], "tier": TIER_TO_WIRE[state.tier]}
    return cache_pb2.PrefetchState(id=name, **vars(state) | enums)


def state_from_wire(state: cache_pb2.PrefetchState) -> PrefetchResult:
    fields = to_plain(state)
    del fields["id"]
    return PrefetchResult(**fields)


def to_plain(message: Message) -> dict[str, Any]:
    """Every field, as JSON's types. Unlike protobuf's own JSON, 64-bit numbers stay numbers."""

    def plain(field: Any, value: Any) -> Any:
        if isinstance(value, Message):
            return to_plain(value)
        if field.enum_type:
            return _ENUM_READERS[field.enum_type.name](value)
        if hasattr(value, "items"):
            return dict(sorted(value.items()))
        if hasattr(value, "append"):
            return [plain(field, item) for item in value]
        return value

    return {f.name: plain(f, getattr(message, f.name)) for f in message.DESCRIPTOR.fields}


_ENUM_READERS: dict[str, Any] = {
    "Reason": reason_from_wire,
    "Mode": MODE_FROM_WIRE.get,
    "Tier": TIER_FROM_WIRE.get,
}


def span_to_wire(span: Span) -> session_pb2.Span:
    return session_pb2.Span(
        keys=span.keys, parent=span.parent, salted=span.salted, tenant=span.tenant
    )


def span_from_wire(span: session_pb2.Span) -> Span:
    keys = span.keys[:]
    if len(lengths := set(map(len, keys))) > 1 or 0 in lengths:
        raise ValueError("the keys of one chain are all as long, and none is empty")
    return Span(keys, span.parent or None, stated_tenant(span.tenant, span.salted))


def hits_from_wire(found: session_pb2.Found) -> Hits:
    return Hits(found.num_blocks, found.host_blocks, found.disk_blocks)
