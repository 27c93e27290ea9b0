"""Several ranks as one engine."""

import dataclasses

import pytest

import kvstore
from support.blocks import SPEC, check, save, tokens, wipe
from support.servers import Engine, wait_until, within


def everywhere(ranks, expression):
    for rank in ranks:
        rank.send(expression)
    return [rank.receive() for rank in ranks]


@pytest.mark.parametrize("kind", ["tp", "pp"])
def test_two_rank_processes_act_as_one_engine(cleanup, service, redis, kind):
    ranks = [
        cleanup.enter_context(
            Engine("big", {"service": service.address}, **{f"{kind}_size": 2, f"{kind}_rank": n})
        )
        for n in range(2)
    ]

    def forget():
        everywhere(ranks, "wipe(store)")
        service.admin.clear(None, ["host"])

    everywhere(ranks, "save(store, keys(8))")
    forget()
    done = service.admin.prefetch(tokens(8), engine="big", tier="device").result()
    assert (done.num_blocks, done.tier, done.from_remote) == (8, "device", 8)
    assert everywhere(ranks, "fetch(store, keys(8)).from_device") == [8, 8]

    # One rank's middle block is evicted.
    forget()
    redis.client.delete(ranks[1]("f'kvstore:v1:{store.namespace}:{{{keys(8)[5].hex()}}}:0'"))
    assert everywhere(ranks, "store.lookup(keys(8)).num_blocks") == [5, 5]
    assert everywhere(ranks, "outcome(store, keys(8))") == [[5, "miss"], [5, "miss"]]
    assert service.admin.prefetch(tokens(8), engine="big").result().num_blocks == 5

    # One rank has less room.
    ranks[0]("globals().update(held=store.allocate(29))")
    assert everywhere(ranks, "outcome(store, keys(8))") == [[3, "capacity"], [3, "capacity"]]
    ranks[0]("held.release()")

    # One rank is late, and then the two are in step again.
    ranks[1].freeze()
    with within(2):
        assert ranks[0]("outcome(store, keys(4), timeout=0.3)") == [0, "timeout"]
        job = service.admin.prefetch(tokens(4), engine="big", tier="device", timeout=0.3)
        assert (job.result().num_blocks, job.result().tier, job.reason) == (4, "host", "timeout")
    ranks[1].thaw()
    wait_until(lambda: ranks[1]("store.attached"))
    assert ranks[1]("outcome(store, keys(4), timeout=0.3)") == [0, "timeout"]
    assert everywhere(ranks, "outcome(store, keys(4))") == [[4, "complete"], [4, "complete"]]

    ranks[1].kill()
    wait_until(lambda: service.admin.engines()[0].attached_ranks == 1)
    with within(2):
        assert ranks[0]("outcome(store, keys(4), timeout=30)") == [0, "miss"]
    with pytest.raises(kvstore.UnavailableError, match="1 of its 2 ranks"):
        service.admin.lookup(tokens(4), engine="big")
    assert ranks[0]("store.available_blocks") == 32


def test_four_ranks_with_the_same_kv_store_and_fetch_one_copy(open_store, service, redis):
    specs = [dataclasses.replace(SPEC, tp_size=4, tp_rank=n, tp_replicated=True) for n in range(4)]
    ranks = [open_store(service, spec, "latent") for spec in specs]
    keys = ranks[0].keys(tokens(6))
    for rank in ranks:
        save(rank, keys)
        wipe(rank)
    assert service.status()["host"]["blocks"] == len(redis.client.keys("*:0")) == 6
    service.admin.clear(None, ["host"])
    for rank, job in [(rank, rank.prefetch(keys)) for rank in ranks]:
        assert job.result().num_blocks == 6
        rank.spec = specs[0]  # Rank 0 saved first, so all hold its bytes.
        check(rank, keys, job.result().block_ids)
    assert redis.client.info("commandstats")["cmdstat_get"]["calls"] == 6


def test_ranks_that_do_not_belong_together_are_refused(open_store, service):
    first, second = (dataclasses.replace(SPEC, tp_size=2, tp_rank=n) for n in range(2))
    with pytest.raises(ValueError, match="same name"):
        open_store(service, first)
    with pytest.raises(kvstore.ConfigError, match="share one service"):
        open_store(None, first, "big")
    open_store(service, first, "big")
    with pytest.raises(kvstore.ConflictError, match=r"block size 16.*block size 32"):
        open_store(service, second, "big", block_size=32)
    with pytest.raises(ValueError, match="tp_rank is 2, but tp_size is 2"):
        dataclasses.replace(first, tp_rank=2)


def test_a_busy_rank_gives_up_on_a_frozen_service(open_store, service, monkeypatch):
    specs = [dataclasses.replace(SPEC, tp_size=2, tp_rank=n) for n in range(2)]
    store, _ = (open_store(service, spec, "big", service_timeout=30) for spec in specs)
    save(store, keys := store.keys(tokens(2)))
    timers, after = store._core.timers, store._core.timers.after
    monkeypatch.setattr(timers, "after", lambda seconds, action: after(seconds + 0.03, action))
    service.freeze()
    job = store.prefetch(keys, timeout=0.1)
    wait_until(job.done, 10)
    assert (job.result().num_blocks, job.reason) == (0, "timeout")


def test_a_rank_that_stalls_or_is_replaced_still_agrees(cleanup, service):
    def start(rank):
        engine = Engine("big", {"service": service.address}, tp_size=2, tp_rank=rank)
        return cleanup.enter_context(engine)

    ranks = [start(0), start(1)]
    everywhere(ranks, "save(store, keys(4))")
    # A call through PyDLL keeps the GIL, as a long garbage collection does.
    stall = "__import__('ctypes').PyDLL(None).usleep(900_000)"
    for _ in range(2):
        ranks[1]("globals().update(job=store.prefetch(keys(4), timeout=0.6))")
        ranks[1].send(f"{stall} or job.result().num_blocks")
        assert ranks[0]("outcome(store, keys(4), timeout=0.6)[0]") == ranks[1].receive()
    ranks[1].kill()
    ranks[1] = start(1)
    ranks[1]("store.name")
    assert everywhere(ranks, "outcome(store, keys(4))") == [[4, "complete"], [4, "complete"]]
