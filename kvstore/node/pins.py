"""Operators' pins on this node."""

import hashlib
from collections.abc import Sequence

from kvstore.core.errors import ConflictError, LimitError, NotFoundError
from kvstore.core.index import Block
from kvstore.core.keys import Span
from kvstore.core.mode import Mode
from kvstore.core.results import PrefetchResult
from kvstore.core.turns import Callers, Place
from kvstore.node.engines import Target
from kvstore.node.fetch import Query
from kvstore.node.hint import Hint
from kvstore.node.holds import PinTerms
from kvstore.node.node import Node

_MAX_SECONDS = 366 * 86400
_MAX_PINS = 4096
_MAX_LABEL = 200


def pin_id(target: Target, span: Span) -> str:
    if not span.keys:
        raise ValueError(f"the prompt is shorter than a block, {target.recipe.block_size} tokens")
    ids = "".join(namespace.id for namespace in target.namespaces)
    return hashlib.sha256(ids.encode() + span.keys[-1]).hexdigest()[:12]


def check_terms(lifetime: float, label: str) -> None:
    if not 0 < lifetime <= _MAX_SECONDS:
        raise ValueError(
            f"a pin lasts more than 0 s and at most a year, not {lifetime / 86400:,.0f} days"
        )
    if len(label) > _MAX_LABEL or not label.isprintable():
        raise ValueError(f"a pin's label is at most {_MAX_LABEL} printable characters")


async def hold(
    node: Node, name: str, target: Target, span: Span, terms: PinTerms, timeout: float
) -> PrefetchResult:
    """Fetch the prompt's blocks, and keep those that can be had."""
    if node.mode is Mode.OFF:
        raise ConflictError("the service's mode is off, so nothing can be pinned: turn it on first")
    if len(node.holds.pins) >= _MAX_PINS and name not in node.holds.pins:
        raise LimitError(f"there are {_MAX_PINS} pins already: unpin some")
    size = sum(len(each.reach.needed(len(span))) * each.slot_bytes for each in target.namespaces)
    node.holds.check_pin(name, size)

    def keep(chains: Sequence[Sequence[Block]]) -> None:
        if any(chains):  # Otherwise an earlier pin of this prompt stays as it is.
            node.holds.add_pin(name, chains, terms)

    hint = Hint(node, name, Query(target, span, Place(party=Callers.HINTS), timeout), keep)
    await hint.run()
    if not hint.state.num_blocks:
        raise NotFoundError(
            f"nothing to pin: no block of this prompt could be loaded ({hint.state.reason})."
            " Send it to an engine first"
        )
    return hint.state
