"""What operators do to a running service."""

import asyncio
import hashlib
import logging
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from typing import Any

from kvstore.core.errors import ConflictError, LimitError, NotFoundError, UnavailableError
from kvstore.core.index import Block, Table
from kvstore.core.keys import Span
from kvstore.core.mode import Mode
from kvstore.core.namespace import Namespace
from kvstore.core.text import check_name
from kvstore.core.tiers import LowerTier
from kvstore.core.turns import Callers, Place
from kvstore.node.engines import Engine, Target
from kvstore.node.fetch import Query
from kvstore.node.hint import Hint
from kvstore.node.node import Node
from kvstore.node.status import describe_pin
from kvstore.node.targets import find_namespace

log = logging.getLogger(__name__)

_MAX_PIN_SECONDS = 366 * 86400
_MAX_PINS = 4096
_BAD_KEYS_NAMED = 100
_NAMING_SECONDS = 10.0
_SETTING_OF = {"disk": "disk_path", "remote": "redis_url"}


async def list_namespaces(node: Node) -> list[dict[str, Any]]:
    disk, remote = node.lower.disk, node.lower.remote
    in_remote = set(await remote.namespaces() if remote else ())
    known = {*in_remote, *(await disk.namespaces() if disk else ())}
    node.forget_idle_namespaces()
    engines = node.engines.by_name.values()
    listed, disk_blocks = [], disk.blocks_by_namespace() if disk else {}
    for namespace in sorted(known | set(node.host.tables), key=lambda ns: (ns.model, ns.id)):
        blocks = len(node.host.tables.get(namespace, Table()).blocks)
        on_disk = disk_blocks.pop(namespace.id, 0)
        listed.append(
            {
                "id": namespace.id,
                "fields": dict(namespace.fields),
                "host_blocks": blocks,
                "host_bytes": blocks * namespace.slot_bytes,
                "disk_blocks": on_disk,
                "disk_bytes": on_disk * namespace.block_bytes,
                "in_remote": namespace in in_remote,
                "engines": [engine.name for engine in engines if namespace in engine.namespaces],
            }
        )
    # The disk has lost these descriptions, or had no room for them. Clients expect the two fields.
    blank = {"model": "", "block_size": ""}
    return listed + [
        {"id": name, "fields": blank, "disk_blocks": count} for name, count in disk_blocks.items()
    ]


async def pin(
    node: Node, target: Target, span: Span, lifetime: float, timeout: float
) -> dict[str, Any]:
    if not 0 < lifetime <= _MAX_PIN_SECONDS:
        raise ValueError(f"a pin's lifetime is over 0 and at most a year, not {lifetime} s")
    if not span.keys:
        raise ValueError(f"the prompt is shorter than a block, {target.recipe.block_size} tokens")
    if node.mode is Mode.OFF:
        raise ConflictError("the service's mode is off, so nothing can be pinned: turn it on first")
    if len(node.holds.pins) >= _MAX_PINS:
        raise LimitError(f"there are {_MAX_PINS} pins already: unpin some")
    ids = "".join(namespace.id for namespace in target.namespaces)
    name = hashlib.sha256(ids.encode() + span.keys[-1]).hexdigest()[:12]
    size = sum(len(each.reach.needed(len(span))) * each.slot_bytes for each in target.namespaces)
    node.holds.check_pin(name, size)

    def keep(chains: Sequence[Sequence[Block]]) -> None:
        if any(chains):  # Otherwise an earlier pin of this prompt stays as it is.
            node.holds.add_pin(name, chains, lifetime)

    hint = Hint(node, name, Query(target, span, Place(party=Callers.HINTS), timeout), keep)
    await hint.run()
    if not hint.state.num_blocks:
        raise NotFoundError(f"no block of the prompt could be had ({hint.state.reason}) to pin")
    pinned = describe_pin(name, node.holds.pins[name])
    return {"pin": pinned, "total_blocks": len(span), "reason": hint.state.reason}


def unpin(node: Node, name: str) -> None:
    if not node.holds.drop_pin(name):
        raise NotFoundError(f"there is no pin {name!r}: `kvstore status` lists them")


async def name_weights(node: Node, engines: Sequence[Engine], name: str) -> None:
    """Raises if any engine has not taken the name. The others keep it."""
    answers, problems = {}, []
    for engine in engines:
        # Each of SGLang's ranks has a scheduler of its own.
        scheduler = node.engines.schedulers.get(engine.name)
        asked = [scheduler] if scheduler else [rank.control for rank in engine.ranks.values()]
        answers[engine.name] = [each.name_weights(check_name(name)) for each in asked]
    if awaited := [answer for each in answers.values() for answer in each]:
        await asyncio.wait(awaited, timeout=_NAMING_SECONDS)
    for engine_name, by_rank in answers.items():
        if not all(answer.done() for answer in by_rank):
            raise UnavailableError(f"engine {engine_name!r} does not answer, and may yet take it")
        if refusal := max((answer.result() for answer in by_rank), default="has gone"):
            problems.append(f"{engine_name!r} {refusal}")
    if problems:
        others = ". The others took the name" if len(problems) < len(engines) else ""
        raise ConflictError(f"engine {'. Engine '.join(problems)}{others}")


async def clear(node: Node, namespace_id: str | None, tiers: Collection[str]) -> dict[str, int]:
    """From the bottom up, so that no tier is refilled from one that is still to be cleared."""
    await _check_exists(node, namespace_id)

    def concerns(namespace: Namespace) -> bool:
        return namespace_id in (None, namespace.id)

    disk_failure = None
    # A save meanwhile would copy old blocks from a tier above to one that is cleared already.
    with node.saves_paused(concerns):
        values = on_disk = 0
        if node.lower.remote and "remote" in tiers:
            values = await _clear_lower(node, node.lower.remote, namespace_id)
            # Or their blocks would still be hits in this namespace.
            for namespace, formers in list(node.lower.formers.items()):
                for former in formers if namespace.id == namespace_id else ():
                    values += await node.lower.remote.erase(former.id)
        try:
            if node.lower.disk and "disk" in tiers:
                on_disk = await _clear_lower(node, node.lower.disk, namespace_id)
        except UnavailableError as error:  # A dead drive must not keep a suspect cache alive.
            disk_failure = error
        blocks = _clear_host(node, concerns) if "host" in tiers else 0
        engines = [each for each in node.engines.by_name.values() if each.has_device_pool]
        ranks = [rank for engine in engines for rank in engine.ranks.values()]
        pools = [
            rank for rank in ranks if "device" in tiers and any(map(concerns, rank.namespaces))
        ]
        for rank in pools:
            rank.control.clear_pool()
    if disk_failure:
        raise UnavailableError(f"{disk_failure}. All else is cleared: repeat this once it works")
    cleared = {
        "device_pools": len(pools),
        "host_blocks": blocks,
        "disk_blocks": on_disk,
        "remote_values": values,
    }
    log.info("cleared %s: %s", namespace_id or "every namespace", cleared)
    return cleared


async def _clear_lower(node: Node, tier: LowerTier, namespace_id: str | None) -> int:
    assert node.writer
    # Before the blocks that wait to be written are given up.
    if not tier.usable and (problem := tier.status()["problem"]):
        raise UnavailableError(f"{tier.name} is down: {problem}")
    if not await node.writer.of[tier].drain(node.config.drain_timeout):
        raise UnavailableError(f"earlier writes to {tier.name} are still under way: try again")
    return await tier.erase(namespace_id)


def _clear_host(node: Node, concerns: Callable[[Namespace], bool]) -> int:
    node.fetcher.abandon(concerns)
    tables = [table for namespace, table in node.host.tables.items() if concerns(namespace)]
    blocks = sum(map(node.host.index.clear, tables))
    node.holds.drop_cleared()
    return blocks


async def verify(
    node: Node, namespace_id: str | None, drop: bool, tiers: Collection[str]
) -> AsyncIterator[dict[str, Any]]:
    """Running totals over those of these tiers that the node has, or else over its lowest."""
    every = node.lower.tiers
    if not (named := [each for each in every if each.level in tiers] if tiers else every[-1:]):
        settings = " or ".join(_SETTING_OF[tier] for tier in tiers or _SETTING_OF)
        raise ConflictError(f"this service has no {settings}, and host memory has no checksums")
    await _check_exists(node, namespace_id)
    totals: Counter[str] = Counter()
    bad_keys: list[str] = []
    yield {}
    for tier in named:
        async for counts in tier.verify(namespace_id, drop):
            bad_keys = [*bad_keys, *counts.pop("bad_keys")][:_BAD_KEYS_NAMED]
            totals.update(counts)
            yield {**totals, "bad_keys": bad_keys}


async def _check_exists(node: Node, namespace_id: str | None) -> None:
    try:
        if namespace_id is not None:
            await find_namespace(node, namespace_id)
    except NotFoundError:
        for tier in reversed(node.lower.tiers):
            if namespace_id and await tier.has_blocks_of(namespace_id):
                return
        raise
