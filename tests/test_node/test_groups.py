"""Models of several layer groups: the hit is the longest prefix that every group can serve."""

import dataclasses
import math
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import kvstore
from kvstore import LayerGroup
from kvstore.core.reach import Reach, longest_hit
from support.blocks import content, tokens
from support.servers import wait_until

FULL, WINDOW, STATE = range(3)
HYBRID = kvstore.KVSpec(
    model="org/hybrid",
    revision="r1",
    num_layers=6,
    dtype="float16",
    groups=[
        LayerGroup(layers=[0, 3]),
        LayerGroup(layers=[1], sliding_window=40),
        LayerGroup(layers=[2], recurrent=True, block_size=64, layout="conv,ssm"),
    ],
)


class Engine:
    """Block ids are positions. Layers 4 and 5 use the KV of others."""

    def __init__(self, cleanup, service, spec=HYBRID, name=None):
        attention = [torch.zeros(32, 2, 16, 8, dtype=torch.float16) for _ in range(3)]
        self.padded = torch.zeros(8, 512, dtype=torch.uint8)
        state = [
            self.padded[:, :96].view(torch.float16),
            self.padded[:, 96:352].view(torch.float32),
        ]
        self.tensors = [attention[::2], attention[1:2], state]
        layers = [attention[0], attention[1], state, attention[2], None, attention[0]]
        config = kvstore.CacheConfig(service=service.address)
        self.store = cleanup.enter_context(
            kvstore.TensorStore(spec, config, name, layers=layers, layout="kv,token,dim")
        )
        self.keys = self.store.keys(tokens(22))

    def pages(self, group, position):
        return [tensor[position].view(torch.uint8).flatten() for tensor in self.tensors[group]]

    def expected(self, group, position):
        size = sum(map(len, self.pages(group, position)))
        return bytearray(content(self.keys[position], size, 8 * self.store.spec.rank + group))

    def save(self, group, positions):
        stride = 4 if group == STATE else 1
        for at in positions:
            pages = self.pages(group, at)
            data = torch.frombuffer(self.expected(group, at), dtype=torch.uint8)
            for page, piece in zip(pages, data.split(list(map(len, pages))), strict=True):
                page.copy_(piece)
            self.store.save(self.keys[at * stride : (at + 1) * stride], [at], group=group)
        assert self.store.flush().dropped == 0

    def save_all(self, states=range(5)):
        self.save(FULL, range(22))
        self.save(WINDOW, range(22))
        self.save(STATE, states)

    def fetch(self, count=22, **options):
        """The hit in keys, once every block that it needs has been loaded over poison."""
        for tensor in [*self.tensors[FULL], *self.tensors[WINDOW], self.padded]:
            tensor.view(torch.uint8).fill_(0xEE)
        self.job = self.store.prefetch(self.keys[:count], **options)
        with self.job.result() as hit:
            self.positions = [hit.positions(group) for group in range(3)]
            for group, positions in enumerate(self.positions):
                self.store.load(hit, positions, group=group).wait()
                for at in positions:
                    assert bytes(torch.cat(self.pages(group, at))) == self.expected(group, at)
        assert (self.padded[:, 352:] == 0xEE).all()
        return hit.num_blocks

    def name_in_redis(self, service, group, key_position):
        (described,) = [e for e in service.status()["engines"] if e["name"] == self.store.name]
        namespace = described["namespace_ids"][3 * self.store.spec.rank + group]
        return f"kvstore:v1:{namespace}:{{{self.keys[key_position].hex()}}}:0"


def test_the_hit_is_the_longest_that_trying_every_length_finds():
    for seed in range(3000):
        draw = random.Random(seed)
        reaches = [Reach(draw.randint(1, 3), draw.randint(0, 3)) for _ in range(draw.randint(1, 3))]
        held = [bytes(draw.choices([0, 1], [1, 5], k=draw.randint(0, 16))) for _ in reaches]
        limit = draw.randint(0, 16)
        served = [
            hit
            for hit in range(0, limit + 1, math.lcm(*(reach.stride for reach in reaches)))
            if all(
                at < len(flags) and flags[at]
                for reach, flags in zip(reaches, held, strict=True)
                for at in range(hit // reach.stride)[-reach.window :]
            )
        ]
        assert longest_hit(reaches, held, limit) == served[-1], seed


def test_only_the_window_and_the_last_state_come_from_redis(cleanup, service, redis):
    engine = Engine(cleanup, service)
    engine.save_all()
    service.admin.clear(None, ["host"])
    assert engine.store.lookup(engine.keys).num_blocks == 20
    assert engine.fetch() == 20
    assert engine.positions == [range(20), range(17, 20), range(4, 5)]
    assert (engine.job.reason, engine.job.state().from_remote) == ("complete", 20)
    assert redis.client.info("commandstats")["cmdstat_get"]["calls"] == 24
    # A layer that shares another's KV takes no room.
    assert redis.client.strlen(engine.name_in_redis(service, FULL, 0)) == 48 + 2 * 512
    assert [engine.fetch(count) for count in (0, 3, 4, 11)] == [0, 0, 4, 8]
    service.wait_for_no_pins()


@pytest.mark.parametrize("in_host", [True, False])
@pytest.mark.parametrize(("states", "hit"), [([], 0), ([0, 2], 12), ([1], 8)])
def test_attention_that_reaches_further_than_the_state_does_not_count(
    cleanup, service, states, hit, in_host
):
    engine = Engine(cleanup, service)
    engine.save_all(states)
    if not in_host:
        service.admin.clear(None, ["host"])
    assert engine.store.lookup(engine.keys).num_blocks == hit
    assert (engine.fetch(), engine.job.reason) == (hit, "miss")
    host = service.status()["host"]
    assert host["queried_blocks"] == 22 + 3 + 1 > host["hit_blocks"]


def test_a_gap_in_a_window_moves_the_hit_back_and_one_behind_it_costs_nothing(
    cleanup, service, redis
):
    engine = Engine(cleanup, service)
    engine.save_all()
    for group, position, hit in ((WINDOW, 2, 20), (WINDOW, 17, 16), (FULL, 15, 12), (STATE, 11, 8)):
        assert redis.client.delete(engine.name_in_redis(service, group, position))
        service.admin.clear(None, ["host"])
        assert engine.fetch() == hit
    findings = service.admin.explain(token_ids=tokens(22), engine=engine.store.name)["findings"]
    assert "after 15 of 22 blocks" in findings[0]
    assert "in layers 0,3" in findings[0]
    assert "together serve only 8 blocks" in findings[1]


def test_a_fetch_that_fails_falls_back_on_the_hit_in_host_memory(cleanup, service, redis):
    engine = Engine(cleanup, service)
    engine.save_all()
    service.admin.clear(None, ["host"])
    assert engine.fetch(8) == 8
    redis.client.setrange(engine.name_in_redis(service, STATE, 19), 60, b"rot")
    assert (engine.fetch(), engine.job.reason) == (8, "miss")
    redis.freeze()
    assert (engine.fetch(timeout=1), engine.job.reason) == (8, "timeout")
    engine.store.prefetch(engine.keys).cancel()
    redis.thaw()
    wait_until(lambda: engine.fetch() == 16)
    service.wait_for_no_pins()


def test_blocks_behind_a_window_are_the_first_to_make_room(cleanup, start_service):
    spec = dataclasses.replace(
        HYBRID, num_layers=1, groups=[LayerGroup(layers=[0], sliding_window=32)]
    )
    config = kvstore.CacheConfig(service=start_service(host_memory=20 * 512).address)
    layers = [torch.zeros(12, 2, 16, 8, dtype=torch.float16)]
    store = cleanup.enter_context(kvstore.TensorStore(spec, config, layers=layers, layout="kv"))

    def serve(keys):
        with store.prefetch(keys).result() as hit:
            store.save(keys[hit.num_blocks :], range(len(keys) - hit.num_blocks))
        assert store.flush().dropped == 0

    idle, talk, new = (store.keys(tokens(count, n)) for n, count in enumerate([6, 14, 8]))
    for keys in (idle, talk[:12], talk, new):
        serve(keys)
    assert [store.lookup(keys).num_blocks for keys in (idle, talk, new)] == [6, 14, 8]


def test_a_router_warms_every_group(cleanup, service):
    engine = Engine(cleanup, service)
    engine.save_all(states=[2])
    service.admin.clear(None, ["host"])
    result = service.admin.prefetch(tokens(22), engine=engine.store.name).result()
    assert (result.num_tokens, result.from_remote) == (12 * 16, 12)
    assert service.status()["host"]["blocks"] == 12 + 3 + 1
    assert (engine.fetch(), engine.job.state().from_host) == (12, 12)
    service.wait_for_no_pins()


def test_ranks_aim_at_one_end_and_get_nothing_if_they_reach_different_ones(cleanup, service, redis):
    specs = [dataclasses.replace(HYBRID, tp_rank=rank, tp_size=2) for rank in range(2)]
    ranks = [Engine(cleanup, service, spec, "pair") for spec in specs]
    ranks[0].save_all()
    ranks[1].save_all(states=range(3))

    def fetch(counts):
        service.admin.clear(None, ["host"])
        with ThreadPoolExecutor(2) as threads:
            return list(threads.map(Engine.fetch, ranks, counts))

    assert fetch([22, 22]) == [12, 12]
    redis.client.setrange(ranks[1].name_in_redis(service, STATE, 11), 60, b"rot")
    assert fetch([22, 22]) == [0, 0]
    assert fetch([22, 22]) == [8, 8]


def test_bad_groups_and_bad_calls_are_refused(cleanup, service):
    def with_groups(*groups):
        return dataclasses.replace(HYBRID, groups=groups)

    engine = Engine(cleanup, service)
    engine.save_all()
    store, hit = engine.store, engine.store.prefetch(engine.keys).result()
    for words, call in {
        "one group at most": lambda: with_groups(LayerGroup(layers=[1]), LayerGroup(layers=[1])),
        "one or more numbers": lambda: LayerGroup(layers=[]),
        "no sliding_window": lambda: LayerGroup(layers=[0], recurrent=True, sliding_window=4),
        "layer 1 has tensors": lambda: Engine(cleanup, service, with_groups(HYBRID.groups[0])),
        "no multiple": lambda: Engine(
            cleanup,
            service,
            with_groups(LayerGroup(layers=[0, 1, 3], block_size=24), HYBRID.groups[2]),
        ),
        "use TensorStore": lambda: kvstore.Store(HYBRID),
        "no layer group 3": lambda: store.load(hit, [0], group=3),
        "blocks 17 to 20, not 16": lambda: store.load(hit, [0], group=WINDOW, start=16),
        "4 keys each": lambda: store.save(engine.keys[:1], [0], group=STATE),
    }.items():
        with pytest.raises(ValueError, match=words):
            call()
