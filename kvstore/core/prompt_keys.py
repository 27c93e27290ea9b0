"""A prompt's keys, made only as far as they are needed, and not again for a recent prompt."""

import hashlib
from collections import OrderedDict

from kvstore.core.keys import Recipe, RequestKeys, Span
from kvstore.core.prompt import Prompt
from kvstore.core.tenants import tenant_of
from kvstore.core.tokens import as_token_array

# Keys are made and remembered this many at a time, counted from the prompt's start.
STRETCH = 64
# The engine's own keys, and those that the blocks are stored under, which differ with an adapter.
Stretch = tuple[tuple[bytes, ...], tuple[bytes, ...]]


class RecentStretches:
    """By a digest of all that decides them. It holds no token and no salt."""

    def __init__(self, most_keys: int) -> None:
        self._stretches: OrderedDict[bytes, Stretch] = OrderedDict()
        self._room = most_keys

    def recall(self, digest: bytes) -> Stretch | None:
        if stretch := self._stretches.get(digest):
            self._stretches.move_to_end(digest)
        return stretch

    def remember(self, digest: bytes, stretch: Stretch) -> None:
        self._stretches[digest] = stretch
        self._room -= _count_keys(stretch)
        while self._room < 0:
            self._room += _count_keys(self._stretches.popitem(last=False)[1])


class PromptKeys(RequestKeys):
    """`own` and `span` grow with each `add_stretch`, until they have `total` keys."""

    def __init__(self, recipe: Recipe, prompt: Prompt, recent: RecentStretches) -> None:
        extras = prompt.salt, prompt.lora, prompt.media
        super().__init__((), recipe.block_size, recipe.algo, recipe.seed, *extras)
        self._prompt, self._recent, self._size = prompt, recent, recipe.block_size
        self._context = hashlib.sha256(ascii((recipe, prompt.salt, prompt.lora)).encode())
        self.total = len(prompt.token_ids) // recipe.block_size
        self.own = self._keys
        self.span = Span([], None, tenant_of(prompt.salt))

    def add_stretch(self) -> bool:
        """Whether it had to be hashed."""
        blocks = range(len(self.own), min(len(self.own) + STRETCH, self.total))
        where = slice(blocks.start * self._size, blocks.stop * self._size)
        tokens = as_token_array(self._prompt.token_ids[where])
        # The key before it stands for all earlier tokens.
        naming = self._context.copy()
        naming.update(self._last)
        if self._media:
            naming.update(ascii(list(map(self._media.get, blocks))).encode())
        naming.update(b"\0%d\0" % blocks.start)
        naming.update(tokens)
        if stretch := self._recent.recall(digest := naming.digest()):
            self.own += stretch[0]
            self.span.keys.extend(stretch[1])
            self._last = self.own[-1]
            return False
        self.extend(tokens)
        own = stored = tuple(self.own[blocks.start :])
        if lora := self._prompt.lora:
            stored = tuple(Span(list(own)).for_adapter(lora[2]).keys)
        self.span.keys.extend(stored)
        if len(blocks) == STRETCH:
            self._recent.remember(digest, (own, stored))
        return True


def _count_keys(stretch: Stretch) -> int:
    own, stored = stretch
    return len(own) if own is stored else 2 * len(own)
