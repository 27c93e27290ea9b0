"""Prompts, and blocks that check themselves."""

import time
from dataclasses import dataclass
from functools import cache

import numpy as np

import kvstore

BLOCK_TOKENS = 16
LAYERS = 2


@dataclass(frozen=True)
class Model:
    name: str
    kv_heads: int
    head_dim: int
    # The blocks in a prompt, and in the one that tests whether hits have resumed.
    longest: int
    probe_blocks: int
    # Prompts in use at once, together well over an arena, and how many are replaced a second.
    prompts: int
    turnover: float
    # Each engine's requests at once, and the pause after each, which leaves the machine some air.
    threads: int
    pause: float

    @property
    def spec(self):
        return kvstore.KVSpec(
            model=self.name,
            revision="r1",
            num_layers=LAYERS,
            num_kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            dtype="float16",
        )

    @property
    def page_shape(self):
        return 2, BLOCK_TOKENS, self.kv_heads, self.head_dim

    @property
    def block_words(self):
        return LAYERS * 2 * BLOCK_TOKENS * self.kv_heads * self.head_dim * 2 // 8

    @property
    def block_bytes(self):
        return self.block_words * 8

    def pick_prompt(self, rng):
        """The monotonic clock is the machine's, so all processes draw from the same prompts."""
        newest = int(time.monotonic() * self.turnover) + self.prompts
        among = 2 if rng.random() < 0.15 else self.prompts
        number = (newest - rng.randrange(among)) % (1 << 30)
        return tokens(number, rng.randint(self.longest // 3, self.longest))

    def probe_prompt(self, number):
        return tokens((1 << 30) + number, self.probe_blocks)


# 4 KiB, and 4.25 MiB, which Redis holds in two parts.
SMALL = Model("small", 1, 32, 192, 32, prompts=80, turnover=4, threads=2, pause=0.05)
LARGE = Model("large", 68, 512, 3, 1, prompts=6, turnover=0.3, threads=1, pause=0.3)
# 4 KiB for the bystander, and 256 KiB for its neighbours. Neither makes requests unasked.
BYSTANDER = Model("bystander", 1, 32, 0, 64, prompts=0, turnover=0, threads=0, pause=0)
BULKY = Model("bulky", 8, 256, 0, 32, prompts=0, turnover=0, threads=0, pause=0)


def tokens(number, num_blocks):
    return [number, *range(1, num_blocks * BLOCK_TOKENS)]


def make_blocks(model, keys, writers):
    """A row of words for each key. Each word follows from its place, the key and the writer.

    Two writers' KV for the same tokens can differ, so the first word names the writer, and a
    block that is pieced together from two fails its check.
    """
    seeds = np.frombuffer(b"".join(key[:16] for key in keys), np.uint64).reshape(-1, 2)
    writers = np.broadcast_to(np.asarray(writers, np.uint64), len(keys))
    blocks = _pattern(model.block_words) * (seeds[:, :1] | np.uint64(1))
    blocks += (seeds[:, 1] + writers)[:, None]
    blocks[:, 0] = writers
    return blocks


def wrong_blocks(model, keys, blocks):
    """The positions of the rows that are not what some writer stored under their keys."""
    expected = make_blocks(model, keys, blocks[:, 0])
    return np.flatnonzero((blocks != expected).any(axis=1)).tolist()


@cache
def _pattern(words):
    return np.random.default_rng(0).integers(1 << 64, size=words, dtype=np.uint64)
