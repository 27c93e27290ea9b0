"""Which of vLLM's blocks are final, and their way down, as the scheduler sees it.

Attention blocks are saved as they fill. A recurrent state is as large for one token as for a
thousand, so we save only those that vLLM keeps in its own cache, and each request's last.
"""

import itertools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from vllm.v1.core.kv_cache_utils import make_block_hash_with_group_id

from kvstore.core.keys import Span
from kvstore.core.reach import Reach
from kvstore.engine.erasures import Erased
from kvstore.integrations.vllm.messages import SaveOrder
from kvstore.integrations.vllm.pins import Pin, Pins, real_tail
from kvstore.integrations.vllm.shapes import Shape

# How long a save may keep blocks that vLLM wants.
_PATIENCE = 0.1


@dataclass
class _Run:
    """A request from when it gets its blocks until it loses them."""

    request: Any
    # The keys between two positions, or None if they cannot be cached yet.
    span: Callable[[int, int], Span | None]
    saved_keys: int = 0
    # The tokens in its last whole state, and that state's block in each recurrent group.
    state: tuple[int, Pin] | None = None


@dataclass
class Saving:
    """`first` is the position of its first block, among its group's."""

    request: Any
    first: int
    order: SaveOrder
    pin: Pin
    receipts: int = 0
    wanted_since: float | None = None
    is_erased: bool = False


class Saves:
    def __init__(
        self, manager: Any, pins: Pins, shapes: list[Shape], key_size: int, speculates: bool
    ) -> None:
        self._manager, self._pins = manager, pins
        self._sizes, self._key_size = [shape.block_size for shape in shapes], key_size
        self._attention = [group for group, shape in enumerate(shapes) if not shape.recurrent]
        self._recurrent = [group for group, shape in enumerate(shapes) if shape.recurrent]
        # A hit ends only where every group's blocks do.
        self._unit = math.lcm(*self._sizes)
        # With drafts, we cannot tell where a step will turn out to have ended.
        self._follows_states = bool(self._recurrent) and not speculates
        self._runs: dict[str, _Run] = {}
        self._saving: dict[int, Saving] = {}
        self._unsent: list[SaveOrder] = []
        self._receipts = itertools.count()

    @property
    def pending(self) -> bool:
        return bool(self._saving)

    @property
    def has_erased(self) -> bool:
        """Whether a worker may still be saving what has been erased."""
        return any(saving.is_erased for saving in self._saving.values())

    def any_for(self, erased: Erased) -> bool:
        """Thread-safe."""
        return any(erased.covers(each.order.span.tenant) for each in self._saving.copy().values())

    def begin(self, request: Any, span: Callable[[int, int], Span | None]) -> None:
        """It saves from its first block, so that whatever a lower tier has lost is filled in."""
        run = self._runs[request.request_id] = _Run(request, span)
        self._keep_state(run, request.num_computed_tokens)
        self._save_last_state(run)

    def advance(self, output: Any) -> None:
        """Called before vLLM adds this step's tokens to each request's computed ones."""
        for request_id, tokens in output.num_scheduled_tokens.items():
            if run := self._runs.get(request_id):
                end = run.request.num_computed_tokens + tokens
                self._save_attention(run, end)
                if self._follows_states:
                    self._keep_state(run, end)
        for request_id, offers in output.kv_connector_block_state.boundary_state_offloads.items():
            if run := self._runs.get(request_id):
                for offer in offers:
                    self._save_offer(run, output.num_scheduled_tokens.get(request_id, 0), *offer)

    def end(self, request_id: str, has_blocks: bool) -> None:
        """It has finished, or has lost its blocks to a preemption."""
        if run := self._runs.pop(request_id, None):
            request = run.request
            # With async scheduling, a block's hash is known only after the step that filled it.
            if has_blocks:
                computed = request.num_computed_tokens - request.num_in_flight_tokens
                self._save_attention(run, min(computed, request.num_tokens - 1))
            self._save_last_state(run)

    def take_orders(self) -> list[SaveOrder]:
        orders, self._unsent = self._unsent, []
        return orders

    def hear(self, receipt: int, num_ranks: int) -> Saving | None:
        """The save, if this was the last rank to end it."""
        saving = self._saving[receipt]
        saving.receipts += 1
        if saving.receipts < num_ranks:
            return None
        self._pins.release(self._saving.pop(receipt).pin)
        return saving

    def make_way(self) -> bool:
        """vLLM wants blocks. True if some will be free soon, since only a save holds them."""
        in_the_way = [each for each in self._saving.values() if each.pin.is_last]
        for saving in in_the_way:
            saving.wanted_since = saving.wanted_since or time.monotonic()
        return bool(in_the_way)

    def overdue(self) -> list[int]:
        limit = time.monotonic() - _PATIENCE
        return [
            receipt
            for receipt, saving in self._saving.items()
            if saving.is_erased or (saving.wanted_since and saving.wanted_since < limit)
        ]

    def forget(self, runs_too: bool) -> None:
        """Drop what the workers have not been told to save."""
        for order in self.take_orders():
            self._pins.release(self._saving.pop(order.receipt).pin)
        for run in self._runs.values():
            self._drop_state(run)
        if runs_too:
            self._runs.clear()

    def drop_requests(self, is_erased: Callable[[Any], bool]) -> None:
        """Nothing more of theirs is saved. What the workers have begun becomes `overdue`."""
        for saving in self._saving.values():
            saving.is_erased = is_erased(saving.request)
        for order in self.take_orders():
            if self._saving[order.receipt].is_erased:
                self._pins.release(self._saving.pop(order.receipt).pin)
            else:
                self._unsent.append(order)
        for request_id, run in list(self._runs.items()):
            if is_erased(run.request):
                self._drop_state(self._runs.pop(request_id))

    def _save_attention(self, run: _Run, tokens: int) -> None:
        # Speculative tokens have no hashes yet, so they are never counted here.
        keys = min(tokens // self._key_size, len(run.request.block_hashes))
        if keys <= run.saved_keys or run.span(0, 0) is None:
            return
        tables = self._manager.get_blocks(run.request.request_id).blocks
        for group in self._attention:
            stride = self._sizes[group] // self._key_size
            stop = min(keys // stride, len(tables[group]))
            if blocks := real_tail(tables[group][run.saved_keys // stride : stop]):
                self._order(run, group, stop, blocks)
        run.saved_keys = keys

    def _keep_state(self, run: _Run, tokens: int) -> None:
        """A step that ends where a block does leaves its state there, and the next moves on."""
        if self._recurrent and tokens and not tokens % self._unit:
            tables = self._manager.get_blocks(run.request.request_id).blocks
            blocks = [tables[group][tokens // self._sizes[group] - 1] for group in self._recurrent]
            assert not any(block.is_null for block in blocks), "vLLM keeps no state there"
            self._drop_state(run)
            run.state = tokens, self._pins.hold(blocks)

    def _save_last_state(self, run: _Run) -> None:
        if run.state:
            tokens, pin = run.state
            for group, block in zip(self._recurrent, pin.blocks, strict=True):
                self._order(run, group, tokens // self._sizes[group], [block])
            self._drop_state(run)

    def _drop_state(self, run: _Run) -> None:
        if run.state:
            self._pins.release(run.state[1])
            run.state = None

    def _save_offer(
        self, run: _Run, scheduled: int, group: int, block_id: int, tokens: int
    ) -> None:
        request, block = run.request, self._manager.block_pool.blocks[block_id]
        key = request.block_hashes[tokens // self._key_size - 1]
        # An offer made between steps may name a block that has been reused since.
        if tokens % self._unit or block.block_hash != make_block_hash_with_group_id(key, group):
            return
        # A step that starts inside a block and passes its end may leave an older state there.
        size, start = self._sizes[group], request.num_computed_tokens
        if not tokens - size < start < tokens < start + scheduled:
            self._order(run, group, tokens // size, [block])

    def _order(self, run: _Run, group: int, stop: int, blocks: Sequence[Any]) -> None:
        """Save the blocks that come before position `stop` in a group's table."""
        stride, first = self._sizes[group] // self._key_size, stop - len(blocks)
        if stop * stride > len(run.request.block_hashes):
            return
        if span := run.span(first * stride, stop * stride):
            ids = [block.block_id for block in blocks]
            order = SaveOrder(next(self._receipts), group, Reach(stride).chain(span), ids)
            self._saving[order.receipt] = Saving(run.request, first, order, self._pins.hold(blocks))
            self._unsent.append(order)
