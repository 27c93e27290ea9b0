"""Why a prompt missed."""

from dataclasses import replace
from operator import or_
from typing import Any

from kvstore.core.keys import Recipe, Span
from kvstore.core.mode import Mode
from kvstore.core.namespace import Namespace
from kvstore.core.prompt import Prompt
from kvstore.core.reach import EVERY_BLOCK, longest_hit
from kvstore.core.stats import OVER_BUDGET, Stats
from kvstore.core.turns import Place
from kvstore.node.engines import Target
from kvstore.node.node import Node
from kvstore.node.targets import hash_prompt, resolve, stored_namespaces, with_revision

_MAX_NEIGHBOURS = 64
# These follow from other fields, so they are named only when nothing else differs.
_DERIVED = {"block_bytes", "pages", "cache_dtype"}


async def explain(node: Node, target: Target, prompt: Prompt) -> dict[str, Any]:
    _, span = await resolve(node, target, prompt)
    chains = [await _measure(node, namespace, span) for namespace in target.namespaces]
    shortest = min(chains, key=lambda chain: int(chain["num_blocks"]))
    ours = target.namespaces[chains.index(shortest)]
    neighbours = await _neighbours(node, target, prompt, ours, _tokens(shortest))
    findings = [_describe_end(shortest, ours, several=len(chains) > 1)]
    if node.mode is not Mode.OFF and any(each.reach != EVERY_BLOCK for each in target.namespaces):
        hit, *_ = await node.lookup(target.namespaces, span, node.config.prefetch_timeout)
        if hit < shortest["num_blocks"]:
            findings.append(
                f"The layer groups together serve only {hit} blocks: a window or a recurrent"
                " state is missing at each later end."
            )
    if shortest["blocks_after_gap"]:
        findings.append(
            f"{shortest['blocks_after_gap']} later blocks are stored, so the missing one was"
            " evicted or dropped. The next save of this prompt fills the gap."
        )
    for chain in neighbours:
        fields = ", ".join(
            f"{each['field']} is {each['theirs']!r} there and {each['ours']!r} here"
            for each in chain["differences"]
        )
        findings.append(
            f"Namespace {chain['namespace_id']} holds {_tokens(chain)} tokens of it, but {fields}."
        )
    if prompt.salt:
        plain = replace(prompt, salt="")
        _, unsalted = await hash_prompt(node, ours.recipe, with_revision(target, plain))
        if (await _measure(node, ours, unsalted))["num_blocks"] > shortest["num_blocks"]:
            findings.append("More of it is stored without a salt than with this one.")
    if node.mode is not Mode.ON:
        findings.append(f"The service's mode is {node.mode}.")
    for tier in node.lower.tiers:
        if problem := tier.status()["problem"]:
            findings.append(f"{tier.name.capitalize()} has a problem: {problem}")
    if node.lower.disk and shortest["disk_blocks"] < shortest["total_blocks"]:
        findings += _disk_findings(node.lower.disk.status(), node.stats)
    if ours.private:
        findings.append("The engine's namespace is private, so it shares blocks with no other.")
    if any(engine.ranks_elsewhere for engine in target.engines):
        findings.append(
            "This covers the ranks on this machine. The hit is the shortest over all the engine's"
            " machines, so ask their services too."
        )
    if len(findings) == 1 and span.keys and not shortest["num_blocks"]:
        findings.append(
            "No other namespace holds it. It was never saved, was evicted or declined for lack of"
            " room, or was saved with another salt, adapter or first block."
        )
    return {"chains": chains, "neighbours": neighbours, "findings": findings}


async def _neighbours(
    node: Node, target: Target, prompt: Prompt, ours: Namespace, our_tokens: int
) -> list[dict[str, Any]]:
    known = {*await stored_namespaces(node), *node.host.tables} - {*target.namespaces}
    known -= {former for each in target.namespaces for former in node.lower.formers.get(each, ())}
    nearest = sorted(
        known, key=lambda ns: (ns.model != ours.model, len(ours.differences(ns)), ns.id)
    )
    spans: dict[Recipe, Span] = {}
    found = []
    for namespace in nearest[:_MAX_NEIGHBOURS]:
        recipe = namespace.recipe
        if prompt.keys and recipe != ours.recipe:
            continue
        if recipe not in spans:
            _, spans[recipe] = await hash_prompt(node, recipe, with_revision(target, prompt))
        chain = await _measure(node, namespace, spans[recipe])
        if _tokens(chain) > our_tokens:
            differences = ours.differences(namespace)
            differences = [each for each in differences if each[0] not in _DERIVED] or differences
            names = ("field", "ours", "theirs")
            found.append(
                chain | {"differences": [dict(zip(names, d, strict=True)) for d in differences]}
            )
    return found


async def _measure(node: Node, namespace: Namespace, span: Span) -> dict[str, Any]:
    reach, in_host = namespace.reach, node.host.table(namespace).blocks
    keys = reach.chain(span).keys
    held = bytes(key in in_host for key in keys)
    host_blocks = longest_hit([reach], [held], len(span))
    disk_blocks = 0
    for tier, name in () if namespace.private else node.lower.sources(namespace):
        below = bytes(map(bool, await tier.has(name, keys, Place())))
        held = bytes(map(or_, held, below))
        if tier is node.lower.disk:
            disk_blocks = longest_hit([reach], [below], len(span))
    leading = longest_hit([reach], [held], len(span))
    return {
        "namespace_id": namespace.id,
        "num_blocks": leading,
        "host_blocks": host_blocks,
        "disk_blocks": disk_blocks,
        "total_blocks": len(held) * reach.stride,
        "block_size": namespace.recipe.block_size,
        "blocks_after_gap": sum(held[leading // reach.stride :]),
    }


def _disk_findings(disk: dict[str, Any], stats: Stats) -> list[str]:
    findings = []
    if any(drive["state"] == "loading" for drive in disk["drives"]):
        findings.append("The disk's index is still loading, so its blocks miss for now.")
    if refused := stats.dropped_by_disk[OVER_BUDGET]:
        findings.append(f"disk_write_budget has kept {refused} saved blocks off the disk.")
    return findings


def _tokens(chain: dict[str, Any]) -> int:
    return int(chain["num_blocks"] * chain["block_size"])


def _describe_end(chain: dict[str, Any], namespace: Namespace, several: bool) -> str:
    held, total = chain["num_blocks"], chain["total_blocks"]
    if not total:
        return f"The prompt is shorter than one block of {chain['block_size']} tokens."
    if held == total:
        on_disk = f" and {chain['disk_blocks']} on disk" if chain["disk_blocks"] else ""
        in_host = f"{chain['host_blocks']} in host memory"
        return f"All {total} blocks are stored: {in_host}{on_disk}."
    shard = f", on shard {namespace.fields.get('shard')}" if several else ""
    if layers := namespace.fields.get("layers"):
        shard += f", in layers {layers}"
    return (
        f"The cached prefix ends after {held} of {total} blocks, at token {_tokens(chain)}{shard}."
    )
