import hashlib
import json
import os
import struct
import subprocess
import sys
from pathlib import Path

import cbor2
import numpy as np
import pytest
import torch

import kvstore
from kvstore.core import keys as keys_module
from kvstore.core.keys import ALGORITHMS

# Computed by vLLM 0.35.0.
VECTORS = json.loads((Path(__file__).parents[1] / "data/vllm_hash_vectors.json").read_text())[
    "cases"
]
TOKENS = list(range(1000, 1080))


def arguments_of(case):
    embeds = case["prompt_embeds_f32_le_hex"]
    return {
        "block_size": case["block_size"],
        "algo": case["algo"],
        "seed": case["pythonhashseed"],
        "salt": case["cache_salt"],
        "lora": case["lora"] and (case["lora"]["name"], case["lora"]["path"]),
        "media": [(item["identifier"], item["offset"], item["length"]) for item in case["mm"]],
        "prompt_embeds": embeds
        and torch.tensor(np.frombuffer(bytes.fromhex(embeds), "<f4")).view(-1, 2),
    }


@pytest.mark.parametrize("case", VECTORS, ids=lambda case: case["name"])
def test_keys_are_vllms_whether_tokens_come_at_once_or_one_by_one(case):
    expected = list(map(bytes.fromhex, case["expected"]["block_hashes"]))
    assert kvstore.block_keys(case["token_ids"], **arguments_of(case)) == expected
    request = kvstore.RequestKeys(**arguments_of(case))
    for token in case["token_ids"]:
        request.append(token)
    assert request.keys == expected
    assert request.num_tokens == len(case["token_ids"])


def test_a_request_hashes_each_block_once_behind_one_read_only_view(monkeypatch):
    encode, digest = ALGORITHMS["sha256"]
    hashed = []
    counting = (encode, lambda data: hashed.append(data) or digest(data))
    monkeypatch.setitem(keys_module.ALGORITHMS, "sha256", counting)
    request = kvstore.RequestKeys(TOKENS[:20], algo="sha256")
    view = request.keys
    request.extend(TOKENS[20:])
    assert request.keys is view
    assert len(view) == 5
    assert len(hashed) == 1 + 5
    with pytest.raises(TypeError):
        view[0] = b""
    assert not hasattr(view, "append")


@pytest.mark.parametrize("hash_seed", [None, "1", "2"])
def test_fresh_interpreters_agree(hash_seed):
    code = (
        "import kvstore, kvstore.core.keys as k; print([kvstore.block_keys(range(1000, 1080),"
        " algo=a, salt='lora', lora=('mm', 'mm'))[-1].hex() for a in k.ALGORITHMS])"
    )
    env = {name: value for name, value in os.environ.items() if name != "PYTHONHASHSEED"}
    env |= {"PYTHONHASHSEED": hash_seed} if hash_seed else {}
    printed = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
    # Equal strings that are other objects, which pickle would write differently.
    salt, lora = "".join(["lo", "ra"]), ("".join(["m", "m"]), "".join(["m", "m"]))
    ours = [kvstore.block_keys(TOKENS, algo=a, salt=salt, lora=lora)[-1].hex() for a in ALGORITHMS]
    assert printed.strip() == str(ours)


@pytest.mark.parametrize("algo", ALGORITHMS)
@pytest.mark.parametrize(
    "convert",
    [tuple, iter, np.array, torch.tensor, lambda ids: list(np.array(ids, dtype=np.int32))],
)
def test_lists_arrays_and_tensors_agree(algo, convert):
    assert kvstore.block_keys(convert(TOKENS), algo=algo) == kvstore.block_keys(TOKENS, algo=algo)


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_extras_never_collide(algo):
    variants = [
        {},
        {"salt": "x"},
        {"lora": ("x", "")},
        {"lora": ("ab", "c")},
        {"lora": ("a", "bc")},
        {"media": [("x", 0, 4)]},
        {"seed": "x"},
    ]
    chains = [kvstore.block_keys(TOKENS, algo=algo, **variant) for variant in variants]
    assert len({key for chain in chains for key in chain}) == 5 * len(variants)


@pytest.mark.parametrize("block_size", [1, 16, 104, 300])
def test_tokens_that_spell_the_encoders_mark_are_hashed_like_any_others(block_size):
    awkward = [int.from_bytes(word) for word in (b"hABC", b"DEFG", b"EFGH", b"h", b"AB")]
    token_ids = np.random.default_rng(0).choice([*awkward, 0, 2**32 - 1], 900).tolist()
    key, expected = hashlib.sha256(cbor2.dumps("0")).digest(), []
    for start in range(0, 900 - block_size + 1, block_size):
        block = (key, token_ids[start : start + block_size], None)
        expected.append(key := hashlib.sha256(cbor2.dumps(block, canonical=True)).digest())
    assert kvstore.block_keys(token_ids, block_size, seed=0) == expected


def test_blocks_before_an_image_are_shared_and_the_rest_are_not():
    cat, dog = (kvstore.block_keys(TOKENS, media=[(name, 35, 10)]) for name in ("cat", "dog"))
    assert [a == b for a, b in zip(cat, dog, strict=True)] == [True, True, False, False, False]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"token_ids": "hello"}, "tokenize"),
        ({"token_ids": [1.5]}, "integers"),
        ({"token_ids": [[1, 2]]}, "flat"),
        ({"token_ids": [-1]}, "between 0"),
        ({"token_ids": [], "algo": "md5"}, "sha256_cbor"),
        ({"token_ids": [], "block_size": 0}, "block_size"),
        ({"token_ids": [], "salt": b"x"}, "salt"),
        ({"token_ids": [], "lora": "ab"}, "name, path"),
        ({"token_ids": [], "media": [("a", -1, 4)]}, "offset"),
    ],
)
def test_bad_input_is_explained(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kvstore.block_keys(**arguments)


def test_sglangs_keys_grow_like_any_other_and_refuse_what_they_cannot_cover():
    growing = kvstore.RequestKeys(TOKENS[:20], algo="sglang", salt="s")
    growing.extend(TOKENS[20:])
    assert growing.keys == kvstore.block_keys(TOKENS, algo="sglang", salt="s")
    first = hashlib.sha256(struct.pack("<2I", 1, 2)).digest()
    second = hashlib.sha256(first + struct.pack("<2I", 3, 4)).digest()
    assert kvstore.block_keys([1, 2, 3, 4, 5], 2, "sglang") == [first, second]
    for odd in ({"seed": 1}, {"media": [("image", 0, 1)]}):
        with pytest.raises(ValueError, match="SGLang"):
            kvstore.block_keys(TOKENS, algo="sglang", **odd)
