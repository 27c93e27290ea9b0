"""Remembered keys are exactly those that hashing gives."""

import random
from itertools import product

import pytest

import kvstore
from kvstore.core.keys import ALGORITHM_NAMES, DEFAULT_SEED, Recipe
from kvstore.core.prompt import Prompt
from kvstore.core.prompt_keys import STRETCH, PromptKeys, RecentStretches

RECIPE = Recipe(2, "sha256_cbor", DEFAULT_SEED)


def make(recent, prompt, recipe=RECIPE):
    """Checks its keys, and returns how many stretches were hashed."""
    keys, hashed = PromptKeys(recipe, prompt, recent), 0
    while len(keys.own) < keys.total:
        hashed += keys.add_stretch()
    extras = {"salt": prompt.salt, "lora": prompt.lora, "media": prompt.media}
    own = kvstore.block_keys(prompt.token_ids, **vars(recipe), **extras)
    assert keys.own == own
    assert keys.span == Prompt(keys=own, salt=prompt.salt, lora=prompt.lora).span()
    return hashed


def test_nothing_crosses_salts_adapters_media_or_recipes():
    recent, tokens = RecentStretches(1 << 20), [7] * (6 * STRETCH + 3)
    salts = "", "a", "b"
    adapters = None, ("n", "p", "1"), ("n", "p", "2"), ("n", "q", "1"), ("m", "p", "1")
    media = (), [("x", 0, 3)], [("y", 0, 3)], [("x", 1, 3)], [("x", 3 * STRETCH, 3)]
    recipes = [Recipe(2, algo, DEFAULT_SEED) for algo in ALGORITHM_NAMES]
    recipes += [Recipe(1, "sha256_cbor", DEFAULT_SEED), Recipe(2, "sha256_cbor", "other")]
    for salt, lora, items, recipe in product(salts, adapters, media, recipes):
        if not (items and recipe.algo == "sglang"):
            prompt = Prompt(tokens, salt=salt, lora=lora, media=items)
            make(recent, prompt, recipe)
            assert make(recent, prompt, recipe) == 1


@pytest.mark.parametrize("most_keys", [1, 3 * STRETCH, 1 << 20])
def test_prompts_that_grow_fork_and_repeat_themselves(most_keys):
    recent, chance, chats = RecentStretches(most_keys), random.Random(0), [[]]
    for _ in range(150):
        earlier = chance.choice(chats)
        cut = chance.choice([len(earlier), chance.randint(0, len(earlier))])
        turn = [chance.randrange(2)] * chance.choice([1, 2 * STRETCH, 4 * STRETCH, 99])
        chats.append(earlier[:cut] + turn)
        make(recent, Prompt(chats[-1]))


def test_only_a_new_turn_is_hashed_while_there_is_room():
    recent = RecentStretches(10 * STRETCH)
    first, second = (list(range(start, start + 16 * STRETCH)) for start in (0, 1))
    assert make(recent, Prompt(first)) == 8
    assert make(recent, Prompt(first + [1] * 2 * STRETCH)) == 1
    assert make(recent, Prompt(second)) == 8
    assert make(recent, Prompt(first)) == 8
