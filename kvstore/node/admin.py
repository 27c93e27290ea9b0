"""What operators do to a running service."""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from kvstore.core.errors import ConflictError, KVStoreError, NotFoundError, UnavailableError
from kvstore.core.index import Table
from kvstore.core.keys import Span
from kvstore.core.namespace import Namespace
from kvstore.core.session import OLDER_RELEASE
from kvstore.core.text import check_name
from kvstore.core.tiers import LowerTier
from kvstore.node import pins
from kvstore.node.engines import Engine, Target
from kvstore.node.fleet import Fleet
from kvstore.node.forgetting import gather_answers
from kvstore.node.holds import PinTerms
from kvstore.node.node import Node
from kvstore.node.status import describe_pin
from kvstore.node.sweep import sweep
from kvstore.node.targets import find_namespace

log = logging.getLogger(__name__)

_BAD_KEYS_NAMED = 100
_NAMING_SECONDS = 10.0
_CLEARING_SECONDS = 5.0
# For a namespace whose description a tier has lost. Clients expect these two fields.
_NO_DESCRIPTION = {"model": "", "block_size": ""}
_SETTING_OF = {"disk": "disk_path", "remote": "redis_url"}


async def list_namespaces(node: Node, measure_remote: bool) -> dict[str, Any]:
    """As a ListNamespacesResponse's fields."""
    listed = {each["id"]: each for each in await _describe_namespaces(node)}
    reply: dict[str, Any] = {}
    try:
        if measure_remote and node.lower.remote:
            found, reply["remote_is_estimate"] = await node.lower.remote.census()
            for name, fields in found.items():
                entry = listed.setdefault(name, {"id": name, "fields": _NO_DESCRIPTION})
                size = int(entry["fields"].get("block_bytes", 0))
                entry |= fields | {"remote_bytes": fields["remote_blocks"] * size}
    except UnavailableError as error:
        reply["remote_problem"] = str(error)
    return reply | {"namespaces": list(listed.values())}


async def _describe_namespaces(node: Node) -> list[dict[str, Any]]:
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
    return listed + [
        {"id": name, "fields": _NO_DESCRIPTION, "disk_blocks": count}
        for name, count in disk_blocks.items()
    ]


async def pin(
    node: Node, fleet: Fleet | None, target: Target, span: Span, terms: PinTerms, timeout: float
) -> dict[str, Any]:
    """Pinning a prompt again renews its pin, which keeps its label and stays the fleet's."""
    name = pins.pin_id(target, span)
    held = node.holds.pins.get(name)
    if earlier := node.holds.fleet_pins.get(name) or (held and held.terms):
        terms = replace(
            terms, label=terms.label or earlier.label, fleet=terms.fleet or earlier.fleet
        )
    if terms.fleet and not fleet:
        raise ConflictError("a fleet's pin is recorded in Redis, and this service has no redis_url")
    if terms.fleet and fleet:
        fleet.pins.check(name, target)
    state = await pins.hold(node, name, target, span, terms, timeout)
    described = describe_pin(node, name, terms)
    try:
        if terms.fleet and fleet:
            await fleet.pins.add(name, target, span, terms, state.num_blocks)
    except KVStoreError:
        node.holds.drop_pin(name)
        raise
    return {"pin": described, "total_blocks": len(span), "reason": state.reason}


async def unpin(node: Node, fleet: Fleet | None, name: str) -> None:
    if fleet and name not in node.holds.pins:
        await fleet.sync()  # Another node may have just recorded it.
    if fleet and name in fleet.pins:
        await fleet.pins.remove(name)
    elif not node.holds.drop_pin(name):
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


async def clear(node: Node, namespace_id: str | None, tiers: Collection[str]) -> dict[str, Any]:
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
        blocks, sweeping = _clear_host(node, concerns) if "host" in tiers else (0, None)
        every = node.engines.by_name.values() if "device" in tiers else ()
        devices = await _clear_devices(node, [x for x in every if any(map(concerns, x.namespaces))])
    if sweeping:
        await asyncio.shield(sweeping)  # It must end even if the caller gives up.
    if disk_failure:
        raise UnavailableError(f"{disk_failure}. All else is cleared: repeat this once it works")
    cleared = devices | {"host_blocks": blocks, "disk_blocks": on_disk, "remote_values": values}
    log.info("cleared %s: %s", namespace_id or "every namespace", cleared)
    return cleared


async def _clear_devices(node: Node, engines: Sequence[Engine]) -> dict[str, Any]:
    answers = node.forgetting.tell_to_clear(engine.name for engine in engines)
    blocks, refusals = await gather_answers(answers, _CLEARING_SECONDS)
    for engine in engines:
        # A Store of an earlier release knows only this notice, and does not answer it.
        if engine.has_device_pool and refusals.get(engine.name) == OLDER_RELEASE:
            del refusals[engine.name]
            for rank in engine.ranks.values():
                rank.control.clear_pool()
    return {
        "device_pools": sum(len(each.ranks) for each in engines if each.name not in refusals),
        "device_blocks": blocks,
        "unreached": [f"engine {name!r} {refusal}" for name, refusal in refusals.items()],
    }


async def _clear_lower(node: Node, tier: LowerTier, namespace_id: str | None) -> int:
    assert node.writer
    # Before the blocks that wait to be written are given up.
    if not tier.usable and (problem := tier.status()["problem"]):
        raise UnavailableError(f"{tier.name} is down: {problem}")
    if not await node.writer.of[tier].drain(node.config.drain_timeout):
        raise UnavailableError(f"earlier writes to {tier.name} are still under way: try again")
    return await tier.erase(namespace_id)


def _clear_host(
    node: Node, concerns: Callable[[Namespace], bool]
) -> tuple[int, "asyncio.Task[Any]"]:
    """How many blocks miss from now on, and the task that frees them."""
    node.fetcher.abandon(concerns)
    tables = set(map(node.host.renew_table, list(filter(concerns, node.host.tables))))
    blocks = sum(len(table.blocks) for table in tables)
    return blocks, node.tasks.start(sweep(node.host, node.holds, lambda x: x.table in tables))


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
