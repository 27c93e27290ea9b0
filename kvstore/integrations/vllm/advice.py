"""The advice that a request carries: ours in `kv_transfer_params`, or vLLM's own KV hints."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from kvstore.core.advice import MAX_SECONDS, Advice, read_advice
from kvstore.core.prompt import Prompt
from kvstore.core.tenants import tenant_of

_HINTS_PROTOCOL, _ACTION_VERSION = "0.1", "1"
_DEFAULT_RETAIN_SECONDS = 300.0
_MAX_LEASE_ID, _MAX_ACTIONS = 256, 64


@dataclass
class RequestAdvice:
    advice: Advice | None = None
    # vLLM's lease ids: those that this request's blocks are retained under, and those it ends.
    names: list[bytes] = field(default_factory=list)
    released: list[bytes] = field(default_factory=list)
    # What was wrong with each value that is left out.
    problems: list[str] = field(default_factory=list)


def read_request_advice(request: Any) -> RequestAdvice:
    """Whatever a caller has sent, this does not raise."""
    found, retains = RequestAdvice(), dict[bytes, Advice]()
    for action in _cpu_actions(request.kv_hints):
        try:
            name = _lease_name(action, request.cache_salt)
            if action.action_type == "cpu.release":
                found.released.append(name)
                retains.pop(name, None)
            else:
                retains[name] = _retention(action.payload.get("ttl_s"))
        except ValueError as error:
            found.problems.append(f"{action.action_type}: {error}")
    if retains:
        found.advice = max(retains.values(), key=lambda advice: advice.seconds)
        found.names = list(retains)
    params = request.kv_transfer_params
    if params and (ours := params.get("kvstore")) is not None:
        try:
            if not (isinstance(ours, dict) and ours.keys() <= {"return_in", "retain"}):
                raise ValueError('it must look like {"return_in": SECONDS}')
            found.advice, found.names = read_advice(**ours), []
        except ValueError as error:
            found.problems.append(f"kv_transfer_params.kvstore: {error}")
    return found


def prompt_of(request: Any, num_keys: int, revision: str | None, with_tokens: bool) -> Prompt:
    """A request so far, as a router's hint for it would reach the scheduler."""
    lora = request.lora_request
    media = request.mm_features if with_tokens else ()
    return Prompt(
        token_ids=request.all_token_ids[:] if with_tokens else (),
        keys=request.block_hashes[:num_keys],
        salt=request.cache_salt or "",
        salted=bool(request.cache_salt),
        tenant=tenant_of(request.cache_salt),
        lora=(lora.lora_name, lora.lora_path, revision) if revision else None,
        media=[
            (each.identifier, each.mm_position.offset, each.mm_position.length) for each in media
        ],
    )


def _cpu_actions(envelope: Any) -> Iterator[Any]:
    """Other actions and other versions are meant for somebody else."""
    if envelope and envelope.protocol_version == _HINTS_PROTOCOL:
        for action in envelope.actions[:_MAX_ACTIONS]:
            is_known = action.action_version.partition(".")[0] == _ACTION_VERSION
            if is_known and action.action_type in ("cpu.retain", "cpu.release"):
                yield action


def _lease_name(action: Any, salt: str | None) -> bytes:
    """It covers the salt, so that one tenant cannot release another's."""
    lease_id = action.payload.get("lease_id")
    if not (isinstance(lease_id, str) and 0 < len(lease_id) <= _MAX_LEASE_ID):
        raise ValueError(f"lease_id is text of 1 to {_MAX_LEASE_ID} characters")
    return hashlib.sha256(ascii((salt or "", lease_id)).encode()).digest()[:16]


def _retention(seconds: object) -> Advice:
    """As in vLLM's own offloading, too long a time is cut short."""
    if isinstance(seconds, int | float) and seconds > MAX_SECONDS:
        seconds = MAX_SECONDS
    return read_advice(retain=_DEFAULT_RETAIN_SECONDS if seconds is None else seconds)
