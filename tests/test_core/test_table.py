"""A table's shortcuts give what a plain dict would."""

import random
import time
from itertools import takewhile

import pytest

from kvstore.core.extents import Extents
from kvstore.core.index import Index, Table
from kvstore.core.policy.choice import POLICIES


def add(index, table, keys, tenant=b""):
    slots = index.create_all(range(len(keys)), 1)
    listed = index.publish_all(slots, table, keys, [None, *keys[:-1]], tenant)
    index.touch(listed)
    index.unpin(slots)


@pytest.mark.parametrize("policy", POLICIES)
def test_matches_are_exact_while_tables_grow_split_and_shrink(policy):
    draw, index = random.Random(0), Index(POLICIES[policy](time.monotonic), lambda _: None)
    tables = Table(), Table()
    trunk = [draw.randbytes(8) for _ in range(300)]
    chains = [
        trunk[: draw.randrange(300)] + [draw.randbytes(8) for _ in range(500)] for _ in range(40)
    ]
    held = {table: set() for table in tables}
    for _ in range(400):
        table, chain = draw.choice(tables), draw.choice(chains)
        if draw.random() < 0.7:
            add(index, table, keys := chain[: draw.randrange(400, len(chain))])
            held[table].update(keys)
        elif found := list(filter(None, table.find(chain))):
            index.remove_all(gone := draw.sample(found, 2))
            held[table].difference_update(block.key for block in gone)
        for each in tables:
            matched = each.match(chain)
            assert [x.key for x in matched] == list(takewhile(held[each].__contains__, chain))
            assert each.count_leading(chain) == len(matched)
            assert all(block.table is each for block in matched)
            assert [bool(x) for x in each.find(chain)] == [key in held[each] for key in chain]
    assert [len(table.blocks.parts) for table in tables] == [256, 256]
    assert index.num_blocks == sum(map(len, held.values()))


@pytest.mark.parametrize("linked", [True, False])
@pytest.mark.parametrize("loss", ["tail", "middle", "hidden"])
def test_a_count_follows_every_loss(loss, linked):
    index, table = Index(POLICIES["lru"](time.monotonic), lambda _: None), Table()
    keys = [number.to_bytes(4) for number in range(1000)]
    for part in [keys] if linked else [keys[:300], keys[300:]]:
        add(index, table, part, b"tenant")
    assert [table.count_leading(keys[:end]) for end in (600, 1000, 1000)] == [600, 1000, 1000]
    assert bool(table.landmarks) == linked
    if loss == "hidden":
        table.hide(frozenset([b"tenant"]))
    else:
        index.remove_all(table.match(keys)[:298:-1] if loss == "tail" else table.find([keys[299]]))
    assert table.count_leading(keys) == (0 if loss == "hidden" else 299)


def test_hidden_blocks_miss_and_give_way_to_new_ones():
    index, table, keys = (
        Index(POLICIES["lru"](time.monotonic), lambda _: None),
        Table(),
        [b"a", b"b", b"c"],
    )
    add(index, table, keys[:1])
    add(index, table, keys, b"erased")
    assert len(old := table.match(keys)) == 3
    table.hide(frozenset([b"erased"]))
    assert (table.match(keys), table.find(keys)) == (old[:1], [old[0], None, None])
    add(index, table, keys, b"other")
    assert [block.tenant for block in table.match(keys)] == [b"", b"other", b"other"]
    assert index.size_of_tenant == {b"": 1, b"other": 2}


def test_a_batch_of_extents_is_as_one_at_a_time():
    draw, batched, single, taken = random.Random(0), Extents(1 << 14), Extents(1 << 14), {}
    for _ in range(500):
        size, most = draw.choice([64, 192, 1024]), draw.randrange(20)
        ours = taken.setdefault(size, [])
        if draw.random() < 0.5:
            offsets = batched.take_many(size, most)
            assert offsets == [x for _ in range(most) if (x := single.take(size)) is not None]
            ours += offsets
        else:
            draw.shuffle(ours)
            batched.give_many(ours[:most], size)
            for offset in ours[:most]:
                single.give(offset, size)
            del ours[:most]
        assert batched.largest == single.largest
