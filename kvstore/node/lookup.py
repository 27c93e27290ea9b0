"""A router's lookup. It hashes the prompt only as far as some tier or engine has it."""

import time
from typing import NamedTuple

from kvstore.core.keys import Span
from kvstore.core.prompt import Prompt
from kvstore.core.prompt_keys import STRETCH, PromptKeys
from kvstore.core.reach import EVERY_BLOCK
from kvstore.core.session import Hits
from kvstore.node.devices import DeviceCount
from kvstore.node.elsewhere import FindElsewhere
from kvstore.node.engines import Target
from kvstore.node.hasher import FEW_STRETCHES
from kvstore.node.node import Node
from kvstore.node.targets import check_prompt, hash_prompt

# While the tiers have it all, a prompt is hashed and asked about in parts that double.
# Hashing the next part during Redis's answer is slower, since its thread then waits for the GIL.
_LEAST_PART = 16 * STRETCH


class Found(NamedTuple):
    hits: Hits
    device_blocks: int
    total_blocks: int


async def look_up(node: Node, target: Target, prompt: Prompt, timeout: float) -> Found:
    deadline, prompt = time.monotonic() + timeout, check_prompt(node, target, prompt)

    def time_left() -> float:
        return max(deadline - time.monotonic(), 0)

    if prompt.keys or not _can_go_by_parts(target):
        prompt, span = await hash_prompt(node, target.recipe, prompt)
        on_device = DeviceCount(node, target, prompt.keys, span)
        elsewhere = FindElsewhere(node.engines, target, span, time_left())
        hits = await node.lookup(target.namespaces, span, time_left())
        hits = await elsewhere.shorten(hits, time_left())
        return Found(hits, await on_device.result(time_left()), len(span))

    keys = await node.hasher.begin(target.recipe, prompt)
    if keys.total - len(keys.own) <= FEW_STRETCHES * STRETCH:
        await node.hasher.extend(keys, keys.total)
    asked, on_device = len(keys.own), DeviceCount(node, target, keys.own, keys.span)
    started, hits = time.monotonic(), await _ask_by_parts(node, target, keys, deadline)
    node.stats.observe("lookup", "host", time.monotonic() - started)
    device_blocks = await on_device.result(time_left())
    # vLLM leaves out a hit's last block if it has a draft model.
    if asked - 1 <= device_blocks and asked < keys.total:
        await node.hasher.extend(keys, keys.total)
        on_device = DeviceCount(node, target, keys.own, keys.span)
        device_blocks = max(await on_device.result(time_left()), device_blocks)
    return Found(hits, device_blocks, keys.total)


def _can_go_by_parts(target: Target) -> bool:
    """A window can hit at a prompt's end though its start is gone. Other machines are far."""
    is_local = not any(engine.ranks_elsewhere for engine in target.engines)
    return is_local and all(each.reach == EVERY_BLOCK for each in target.namespaces)


async def _ask_by_parts(node: Node, target: Target, keys: PromptKeys, deadline: float) -> Hits:
    async def ask(part: Span) -> Hits:
        return await node.survey_tiers(target.namespaces, part, deadline, hashed_here=True)

    asked = len(keys.own)
    hits = await ask(keys.span.cut(0))
    while hits.num_blocks == asked < keys.total:
        await node.hasher.extend(keys, asked + max(asked, _LEAST_PART))
        pairs = zip(hits, await ask(part := keys.span.cut(asked)), strict=True)
        hits = Hits(*(count + added if count == asked else count for count, added in pairs))
        asked += len(part)
    return hits
