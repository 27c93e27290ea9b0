"""Whatever fails below it, SGLang gives the same answers, and soon."""

import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from kvstore import UnavailableError
from kvstore.client.admin_client import AdminClient
from support.servers import wait_until, within

from .conftest import found, prompt, same, wait_for_hit

SMALL_POOL = "--max-total-tokens", 1024, "--chunked-prefill-size", 256


def chat(engine, seed, turns=3, abort=False):
    """Its answers, turn by turn. Chats share their start in threes."""
    tokens, answers = prompt(130, seed % 3), []
    for turn in range(turns):
        tokens = tokens + prompt(70, 100 * seed + turn + 7)
        if abort:
            give_up(engine, tokens + prompt(40, seed), f"{seed}-{turn}-{time.monotonic()}")
        answers.append(engine.generate(tokens, new_tokens=24))
        tokens = tokens + answers[-1].tokens
    return answers


def give_up(engine, tokens, rid):
    body = {"input_ids": tokens, "rid": rid, "sampling_params": {"max_new_tokens": 24}}
    with ThreadPoolExecutor(1) as pool:
        pool.submit(engine.request, "POST", "/generate", body)
        time.sleep(random.uniform(0, 0.05))
        engine.request("POST", "/abort_request", {"rid": rid})


def chats(engine, seeds, **how):
    with ThreadPoolExecutor(len(seeds)) as pool:
        return [x for each in pool.map(lambda seed: chat(engine, seed, **how), seeds) for x in each]


def attached_ranks(admin):
    with suppress(UnavailableError):
        return [each["attached_ranks"] for each in admin.status()["engines"]]


def from_storage(answers):
    details = (each.meta_info.get("cached_tokens_details") or {} for each in answers)
    return sum(each.get("storage") or 0 for each in details)


@pytest.mark.parametrize(
    ("shape", "ranks", "overlap"),
    [("full_attention", 2, True), ("sliding_window", 1, False), ("mamba_hybrid", 1, True)],
)
def test_chats_with_aborts_all_end_in_small_pools(shape, ranks, overlap, models, node, launch):
    service = node(host_memory="2MiB")
    plain = launch(models(shape))
    engine = launch(
        models(shape), *SMALL_POOL, "--tp-size", ranks, service=service, overlap=overlap
    )
    expected = chats(plain.__enter__(), range(9))
    answers = chats(engine.__enter__(), range(9), abort=True)
    assert all(map(same, answers, expected))
    assert from_storage(answers) > 0
    service.wait_for_no_pins()
    engine.forget_device_cache()  # SGLang checks then that it has all its pages back.
    assert engine.running


def test_no_answer_changes_when_redis_and_the_service_are_killed(models, node, launch, redis):
    service = node()
    plain = launch(models())
    engine = launch(models(), *SMALL_POOL, "--tp-size", 2, service=service, fixed_weights=True)
    expected = chats(plain.__enter__(), range(9))
    engine.__enter__()
    for victim in (redis, service):
        with ThreadPoolExecutor(1) as pool:
            before = service.status()["host"]["queried_blocks"]
            running = pool.submit(chats, engine, range(9))
            wait_until(lambda before=before: service.status()["host"]["queried_blocks"] > before)
            victim.kill()
            assert not running.done()
            assert all(map(same, running.result(), expected))
        victim.start()
    wait_until(lambda: attached_ranks(service.admin) == [2])
    answers = chats(engine, range(9))
    assert all(map(same, answers, expected))
    assert from_storage(answers) > 0
    service.wait_for_no_pins()


def test_others_go_on_while_a_request_waits_for_redis(models, start_service, launch, proxy, node):
    here, there = node(), start_service(redis_url=proxy.url, host_memory="64MiB", redis_timeout=60)
    first = launch(models(), service=here)
    second = launch(models(), service=there, prefetch_timeout=60)
    tokens = prompt(330)
    computed = first.__enter__().generate(tokens)
    wait_for_hit(here, tokens, 320)
    proxy.hold_after = 0
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(second.__enter__().generate, tokens)
        assert proxy.holding.wait(30)
        assert len(second.generate(prompt(10, seed=1), new_tokens=20).tokens) == 20
        assert not waiting.done()
        proxy.resume.set()
        assert waiting.result().cached_tokens == 320
    assert same(waiting.result(), computed)


def test_a_frozen_redis_or_service_costs_a_request_only_its_patience(models, node, launch, redis):
    service = node(redis_timeout=60)
    plain = launch(models())
    engine = launch(models(), *SMALL_POOL, service=service, prefetch_timeout=0.2)
    plain.__enter__(), engine.__enter__()
    for seed, victim in enumerate((redis, service)):
        victim.freeze()
        # Each needs the pages that the save of the one before has locked.
        for tokens in (prompt(800, seed + at) for at in (10, 20, 30)):
            with within(10):
                answer = engine.generate(tokens, new_tokens=40)
            assert same(answer, plain.generate(tokens, new_tokens=40))
        victim.thaw()
    service.wait_for_no_pins()


def test_a_lone_request_takes_the_pages_that_a_stuck_save_has_locked(models, node, start):
    service = node()
    engine = start(
        models(),
        "--max-total-tokens",
        512,
        service=service,
        service_timeout=60,
        prefetch_timeout=0.1,
    )
    engine.generate(prompt(5))
    service.freeze()
    with ThreadPoolExecutor(2) as pool, within(30):
        # Neither is long enough to be looked up, and together they outgrow the pool.
        both = [pool.submit(engine.generate, prompt(10, x), new_tokens=450) for x in (1, 2)]
        assert [len(each.result().tokens) for each in both] == [450, 450]
    service.thaw()


def test_the_engine_starts_without_its_service_and_attaches_later(models, node, start):
    service, tokens = node(), prompt(330)
    service.kill()
    engine = start(models(), service=service)
    engine.generate(tokens)
    service.start()
    wait_until(lambda: service.status()["engines"])
    assert found(service, tokens) == 0
    engine.generate(tokens + prompt(30, seed=1))
    wait_for_hit(service, tokens, 320)


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def private_service_of(engine):
    processes = psutil.Process(engine.pid).children(recursive=True)
    (private,) = [each for each in processes if "kvstore.server.private_main" in each.cmdline()]
    return private


def test_a_private_service_with_a_disk_outlives_a_kill_and_a_restart(models, start, scratch):
    address, tokens = f"unix://{scratch}/own.sock", prompt(330)
    settings = {"listen": [address], "disk_path": str(scratch / "disk"), "disk_size": "64MiB"}
    engine = start(models(), "--tp-size", 2, host_memory="16MiB", **settings)
    private = private_service_of(engine)
    private.send_signal(signal.SIGKILL)
    wait_until(lambda: private.pid not in psutil.pids())
    with AdminClient(address) as admin:
        wait_until(lambda: attached_ranks(admin) == [2], 60)
    computed = engine.generate(tokens)
    engine.terminate()
    engine = start(models(), "--tp-size", 2, host_memory="16MiB", **settings)
    loaded, private = engine.generate(tokens), private_service_of(engine)
    engine.__exit__()
    # It tidies up once its engine has gone, and the test's own cleanup must not race with that.
    wait_until(lambda: has_ended(private), 60)
    assert loaded.cached_tokens == 320
    assert same(loaded, computed)
