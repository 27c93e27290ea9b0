"""Every entry point reads a prompt the same way, and keys are as safe in any container."""

import copy
import pickle

import numpy as np
import pytest
import torch

import kvstore
from support.blocks import BLOCK_BYTES, content, fetch, save, tokens, wipe

V1, V2 = ("a", "/a", "v1"), ("a", "/a", "v2")
COPIES = [
    list,
    tuple,
    iter,
    copy.copy,
    lambda keys: keys[:],
    lambda keys: [keys[position] for position in range(len(keys))],
    lambda keys: [*keys[:1], *keys[1:]],
    lambda keys: list(reversed(list(reversed(keys)))),
    lambda keys: copy.deepcopy(list(keys)),
    lambda keys: pickle.loads(pickle.dumps(list(keys))),
    lambda keys: pickle.loads(pickle.dumps(keys)),
]
MALFORMED = [
    {"lora": "customer-a"},
    {"lora": "ab"},
    {"lora": b"ab"},
    {"lora": {"name": "a", "path": "/a", "revision": "v1"}},
    {"lora": {"a", "/a", "v1"}},
    {"lora": ("a",)},
    {"lora": (*V1, "more")},
    {"lora": ("a", None, "v1")},
    {"lora": ("a", "/a", 0)},
    {"lora": ("a", "/a", 2)},
    {"lora": ("a", "/a", "\ud800")},
    {"salt": 0},
    {"media": ("img", 0, 4)},
    {"media": [{"id": "img", "offset": 0, "length": 4}]},
    {"media": [(None, 0, 4)]},
    {"media": [("img", None, 4)]},
    {"token_ids": set(tokens(1))},
]


@pytest.fixture
def store(open_store, service):
    return open_store(service)


def test_every_entry_point_refuses_the_same_malformed_prompts(store, service):
    router, target = service.admin, {"engine": store.name}
    entry_points = [
        kvstore.block_keys,
        kvstore.RequestKeys,
        store.keys,
        store.request_keys,
        lambda **prompt: router.lookup(**prompt, **target),
        lambda **prompt: router.prefetch(**prompt, **target),
        lambda **prompt: router.get(**prompt, **target),
        lambda **prompt: router.put([bytes(BLOCK_BYTES)], **prompt, **target),
        lambda **prompt: router.explain(**prompt, **target),
    ]
    for call in entry_points:
        call(token_ids=tokens(1), lora=list(V1), salt="s", media=[["img", np.int64(0), 4]])
        for prompt in MALFORMED:
            with pytest.raises((TypeError, ValueError)):
                call(**{"token_ids": tokens(1)} | prompt)


@pytest.mark.parametrize("embeds", [torch.zeros(64), [[0.0]] * 16, np.zeros((16, 2), object)])
def test_embeddings_that_a_key_could_not_cover_are_refused(embeds):
    with pytest.raises(TypeError, match="a row for each token"):
        kvstore.block_keys(tokens(1), prompt_embeds=embeds)


def test_copied_keys_keep_their_adapters_revision(store, service):
    for prompt, copied in enumerate(COPIES):
        old, new = (store.keys(tokens(3, prompt), lora=lora) for lora in (V1, V2))
        save(store, list(copied(old)))
        wipe(store)
        assert fetch(store, old).num_blocks == 3
        for keys, hit in ((old, 3), (new, 0)):
            assert store.lookup(copied(keys)).num_blocks == hit
            assert store.lookup(list(copied(keys))[1:]).num_blocks == max(hit - 1, 0)
            got = service.admin.get(keys=copied(keys), engine=store.name)
            assert got == list(map(content, keys[:hit]))


def test_copied_keys_keep_their_salt_and_their_recipe(open_store, start_service):
    service = start_service(require_salt=True)
    store = open_store(service)
    salted = store.keys(tokens(2), salt="s")
    save(store, salted)
    foreign = kvstore.block_keys(tokens(2), block_size=8, salt="s")
    for lookup in (store.lookup, lambda keys: service.admin.lookup(keys=keys, engine=store.name)):
        for copied in COPIES:
            assert lookup(copied(salted)).num_blocks == 2
            with pytest.raises(ValueError, match="block size 8"):
                lookup(copied(foreign))
            with pytest.raises(kvstore.AccessError):
                lookup(copied(store.keys(tokens(2))))
    mixed = [salted[0], bytes(salted[1])]
    assert service.admin.lookup(keys=mixed, salted=True, engine=store.name).num_blocks == 2


def test_ordinary_keys_are_plain_bytes(store):
    keys = store.keys(tokens(2))
    assert set(map(type, [*keys, keys[0]])) == {bytes}


def test_keys_do_not_follow_later_changes_to_their_arguments(store):
    lora = list(V1)
    keys = store.keys(tokens(2), lora=lora)
    lora[2] = "v2"
    save(store, keys)
    hits = [store.lookup(store.keys(tokens(2), lora=each)).num_blocks for each in (V1, V2)]
    assert hits == [2, 0]


def test_keys_that_are_not_one_chain_are_refused(store, service):
    old, new = (store.keys(tokens(2), lora=lora) for lora in (V1, V2))
    for keys in ([old[0], new[1]], [old[0], bytes(old[1])]):
        with pytest.raises(ValueError, match="not one chain"):
            store.lookup(keys)
    with pytest.raises(TypeError, match="order"):
        store.lookup(set(old))
    with pytest.raises(TypeError, match="order"):
        service.admin.put(set(map(content, old)), keys=old, engine=store.name)


def test_a_clients_lora_may_complete_that_of_its_keys_but_not_contradict_it(store, service):
    def hit(made_for, given):
        keys = store.keys(tokens(2), lora=made_for)
        return service.admin.lookup(keys=keys, lora=given, engine=store.name).num_blocks

    save(store, store.keys(tokens(2), lora=V1))
    assert [hit(V1[:2], V1), hit(V1, V1[:2]), hit(V1[:2], V2), hit(V2, V2[:2])] == [2, 2, 0, 0]
    for made_for, given in ((V1, ("b", "/b", "v1")), (V1, V2), (None, V1)):
        with pytest.raises(ValueError, match="were made with lora"):
            hit(made_for, given)
    plain = list(map(bytes, store.keys(tokens(2), lora=V1)))
    assert service.admin.lookup(keys=plain, lora=V1, engine=store.name).num_blocks == 2
