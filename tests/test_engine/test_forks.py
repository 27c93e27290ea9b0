"""A forked child cannot hang on its parent's store. Neither it nor a core dump has the arena."""

import dataclasses
import os
import re
import signal
import threading
import traceback
from contextlib import suppress
from pathlib import Path

import pytest
import torch

import kvstore
from support.blocks import SPEC, fetch, outcome, save, tokens, wipe

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def in_child(check):
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(25)
            check()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0


def arena_flags(process="self"):
    maps = Path(f"/proc/{process}/smaps").read_text()
    return re.findall(r"kvstore-arena.*?VmFlags:([^\n]*)", maps, re.S)


def test_a_child_forked_while_the_lock_is_held_finds_its_pool_and_nothing_else(open_store, service):
    store, holding = open_store(service), threading.Event()
    below, on_device = store.keys(tokens(2)), store.keys(tokens(2, 1))
    save(store, below)
    wipe(store)
    save(store, on_device)
    let_go = threading.Event()
    os.register_at_fork(before=let_go.set)

    def hold():
        with store._core.lock:
            holding.set()
            let_go.wait(30)
            threading.Event().wait(0.05)

    def check():
        assert not store.attached
        assert [store.lookup(keys).num_blocks for keys in (below, on_device)] == [0, 2]
        assert store.prefetch(below).result().num_blocks == 0
        assert store.prefetch(on_device).result().num_blocks == 2
        store.commit(store.keys(tokens(1, 2)), store.allocate(1))
        assert store.flush().dropped == 1
        store.close()

    threading.Thread(target=hold).start()
    assert holding.wait(15)
    in_child(check)
    assert fetch(store, below, timeout=30).from_host == 2


def test_a_store_whose_lock_a_fork_cannot_get_is_closed_in_the_child(open_store, service):
    store, holding, forked = open_store(service), threading.Event(), threading.Event()

    def hold():
        with store._core.lock:
            holding.set()
            forked.wait(60)

    def check():
        with pytest.raises(ValueError, match="closed"):
            store.lookup(store.keys(tokens(1)))

    threading.Thread(target=hold).start()
    assert holding.wait(15)
    try:
        in_child(check)
    finally:
        forked.set()
    assert outcome(store, store.keys(tokens(1)), timeout=30) == (0, "miss")


def test_what_was_under_way_ends_in_the_child(service, cleanup):
    config = kvstore.CacheConfig(service=service.address, service_timeout=60)
    store = kvstore.TensorStore(SPEC, config, layers=[*torch.ones(2, 4, 64)], layout="x")
    keys = cleanup.enter_context(store).keys(tokens(1))
    assert store.save(keys, [0]).wait()
    hit = cleanup.enter_context(store.prefetch(keys, timeout=30).result())
    service.freeze()
    cleanup.callback(service.thaw)
    job, saving = store.prefetch(keys, timeout=60), store.save(store.keys(tokens(1, 1)), [1])

    def check():
        assert saving.done()
        assert job.result().num_blocks == 0
        with pytest.raises(kvstore.UnavailableError):
            store.load(hit, [2]).wait()

    in_child(check)
    assert not (job.done() or saving.done())


def test_a_child_does_not_wait_for_its_parents_ranks(open_store, service):
    specs = [dataclasses.replace(SPEC, tp_rank=rank, tp_size=2) for rank in range(2)]
    first, second = (open_store(service, spec, "a") for spec in specs)
    keys = first.keys(tokens(2))
    for rank in (first, second):
        save(rank, keys)
    job = first.prefetch(keys, timeout=60)

    def check():
        assert job.result().num_blocks == 0

    in_child(check)
    assert outcome(second, keys, timeout=60) == (2, "complete")
    assert job.result().num_blocks == 2


def test_a_child_holds_no_part_of_the_arena(open_store, service):
    def holds():
        targets = []
        for descriptor in Path("/proc/self/fd").iterdir():
            with suppress(FileNotFoundError):
                targets.append(os.readlink(descriptor))
        return arena_flags() + [target for target in targets if "kvstore-arena" in target]

    def check():
        assert not holds()

    open_store(service)
    assert holds()
    in_child(check)


def test_no_core_dump_has_the_arena(open_store, service):
    open_store(service)
    for process in ("self", service.process.pid):
        assert {"dd" in flags.split() for flags in arena_flags(process)} == {True}
