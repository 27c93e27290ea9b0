"""No argument, error or Ctrl-C leaves a store unable to keep its deadlines."""

import dis
import itertools
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from decimal import Decimal

import numpy as np
import pytest
import torch

import kvstore
from kvstore_workers.device_copy import CopyLoop
from kvstore_workers.timers import Timers
from support.blocks import SPEC, fetch, outcome, save, tokens, wipe
from support.servers import ROOT, wait_until


def test_a_timeout_of_any_number_type_leaves_the_timers_running(open_store, service, cleanup):
    store = open_store(service, service_timeout=60)
    service.freeze()
    cleanup.callback(service.thaw)
    for timeout in (np.float32(0.05), np.float16(0.05), torch.tensor(0.05), Decimal("0.05"), 0.05):
        job = store.prefetch(store.keys(tokens(2)), timeout=timeout)
        assert wait_until(lambda job=job: job.reason) == "timeout"


def test_a_native_handler_for_ctrl_c_outlives_a_stores_call():
    code = """if True:
        import faulthandler, signal
        from kvstore_workers.interrupts import uninterrupted
        signal.signal(signal.SIGINT, signal.default_int_handler)
        faulthandler.register(signal.SIGINT, chain=False)
        uninterrupted(lambda: None)()
        signal.raise_signal(signal.SIGINT)
    """
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


def test_timers_outlive_odd_times_and_failing_actions(cleanup, caplog):
    timers, fired = Timers("test"), threading.Event()
    cleanup.callback(timers.close)
    timers.after(1e300, fired.set)
    timers.after(np.float32(0.01), sys.exit)
    wait_until(lambda: "SystemExit" in caplog.text)
    with pytest.raises(ValueError, match="nan"):
        timers.after(float("nan"), fired.set)
    timers.after(0.2, fired.set)
    assert fired.wait(15)


def test_the_copy_thread_outlives_a_copy_that_cannot_even_fail(cleanup, caplog):
    class Broken:
        priority = 0

        def step(self):
            raise RuntimeError("in step")

        def fail(self, _):
            raise RuntimeError("in fail")

    loop = CopyLoop("test")
    cleanup.callback(loop.close, 15)
    loop.wake(Broken())
    loop.wake(Broken())
    wait_until(lambda: caplog.text.count("carries on") == 2)


def test_a_store_attaches_again_after_a_failed_heartbeat(open_store, service, caplog):
    store = open_store(service)
    with store._core.lock:
        store._core.counts["read_bytes"] = "not a number"
    wait_until(lambda: "reporting to it, failed" in caplog.text)
    service.kill()
    service.start()
    wait_until(lambda: service.admin.engines())


@contextmanager
def interrupt_at(point, interrupt):
    """Call `interrupt` at the nth place where Python would run a signal handler.

    Those are a function's start and the return from a call. It says whether there were so many.
    """
    places, reached = itertools.count(), []

    def ours(frame):
        name = frame.f_code.co_filename
        return name.startswith(str(ROOT)) and "/.venv/" not in name and "/tests/" not in name

    def profile(frame, event, _):
        if event not in ("call", "c_return") or reached:
            return
        running = dis.opname[frame.f_code.co_code[frame.f_lasti]]
        if event == "c_return" and "CALL" not in running:
            return
        # Python prints and drops what a finalizer raises.
        inside = ours(frame) or (ours(frame.f_back) and "weakref" not in frame.f_code.co_filename)
        if inside and next(places) == point:
            reached.append(True)
            interrupt()

    sys.setprofile(profile)
    try:
        yield reached
    except KeyboardInterrupt:
        assert reached
    else:
        assert not reached, "the interrupt was lost"
    finally:
        sys.setprofile(None)


def at_every_point(call, check, interrupt=lambda: signal.raise_signal(signal.SIGINT)):
    for point in itertools.count():
        with interrupt_at(point, interrupt) as reached:
            call(point)
        check()
        if not reached:
            assert point > 3
            return


@pytest.fixture(autouse=True)
def default_handler(cleanup):
    """A test run that was started in the background ignores SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    cleanup.callback(signal.signal, signal.SIGINT, before)


@pytest.fixture
def lock_is_free(cleanup):
    other_thread = cleanup.enter_context(ThreadPoolExecutor(1))

    def take(lock):
        return lock.acquire(timeout=15) and not lock.release()

    return lambda store: other_thread.submit(take, store._core.lock).result()


def test_no_handlers_exception_leaves_the_lock_held(open_store, service, lock_is_free):
    def check():
        if not lock_is_free(store):
            store._core.lock.release()  # So that the store can close.
            pytest.fail("the lock was left held")

    def interrupt():
        raise KeyboardInterrupt

    store = open_store(service)
    keys = store.keys(tokens(2))
    save(store, keys)
    at_every_point(lambda _: (store.lookup(keys), store.flush()), check, interrupt)


def test_a_ctrl_c_anywhere_in_a_request_leaves_the_store_whole(open_store, service, lock_is_free):
    store = open_store(service, blocks=8)
    stored, new_keys, held = store.keys(tokens(2)), store.keys(tokens(2000, 1)), []
    save(store, stored)

    def request(number):
        keys = new_keys[number : number + 1]
        store.lookup(keys)
        held.append(store.allocate(1))
        store.commit(keys, held[0])
        held[0].release()
        held.append(store.prefetch(stored, timeout=30).result())

    def check():
        assert lock_is_free(store)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        while held:
            held.pop().release()
        wait_until(lambda: store.available_blocks == 8)
        assert store.flush(15).pending == 0
        assert outcome(store, stored, timeout=30) == (2, "complete")
        wipe(store)

    at_every_point(request, check)
    assert fetch(store, stored).from_host == 2
    service.wait_for_no_pins()


def test_an_interrupted_save_or_load_leaves_no_copy_running(service, cleanup):
    config, layers = kvstore.CacheConfig(service=service.address), torch.ones(2, 4, 64)
    store = cleanup.enter_context(kvstore.TensorStore(SPEC, config, layers=[*layers], layout="x"))
    stored, new_keys, handles = store.keys(tokens(1)), store.keys(tokens(2000, 1)), []
    assert store.save(stored, [0]).wait()
    with store.prefetch(stored, timeout=30).result() as hit:

        def request(number):
            handles.append(store.save(new_keys[number : number + 1], [1]))
            handles.append(store.load(hit, [2]))

        def check():
            while handles:
                handles.pop().wait()
            assert not store._core.running and not hit._loads

        at_every_point(request, check)
    service.wait_for_no_pins()
