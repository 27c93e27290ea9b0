"""The disk tier under vLLM's real scheduler."""

import pytest

from support.disks import wait_for_disk
from support.servers import wait_until
from support.vllm_layers import SHAPES
from support.vllm_scheduler import BLOCK_BYTES, prompt


def announced(engine):
    """What a router that follows the events takes to be on disk."""
    held = set()
    for event in list(engine.events):
        if getattr(event, "medium", None) == "STORAGE":
            is_stored = type(event).__name__ == "BlockStored"
            (held.update if is_stored else held.difference_update)(event.block_hashes)
    return held


def hashes(request):
    return [int.from_bytes(key[-8:]) for key in request.block_hashes]


def run(engine, tokens):
    request = engine.add(tokens)
    engine.run()
    return hashes(request)


def test_an_idle_engines_events_follow_the_disk(with_events, looping, start_service, scratch):
    service = start_service(disk_path=scratch / "disk", disk_size="256KiB")
    room = service.status()["disk"]["capacity_bytes"] // max(BLOCK_BYTES, 4096)
    loop, engine = looping(lambda: with_events(service))
    first = loop.call(run, engine, prompt((room - 2) * 16 + 1))
    wait_until(lambda: announced(engine) == set(first))
    second = loop.call(run, engine, prompt(5 * 16 + 1, 1))
    wait_until(lambda: announced(engine) == {*first[:-3], *second})
    service.admin.clear(None, ["disk"])
    wait_until(lambda: not announced(engine))


def test_blocks_from_redis_are_announced_once_the_disk_has_them(
    with_events, looping, patient, service, start_service, redis, scratch
):
    patient(service).hit(prompt(65))
    wait_until(lambda: len(redis.first_parts()) == 4)
    ours = start_service(redis_url=redis.url, disk_path=scratch / "disk", disk_size="1MiB")
    loop, engine = looping(lambda: with_events(ours))
    loaded = loop.call(run, engine, prompt(65))
    wait_until(lambda: announced(engine) == set(loaded))
    assert (ours.status()["remote"]["hit_blocks"], ours.status()["disk"]["blocks"]) == (4, 4)
    ours.kill()
    wait_until(lambda: not announced(engine))


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_hits_on_disk_after_a_restart(shaped, start_service, scratch, shape):
    folders = f"{scratch}/a,{scratch}/b"
    service = start_service(disk_path=folders, disk_size="64MiB", host_memory="32MiB")
    (first := shaped(service, shape)).hit(prompt(200))
    first.forget_device()
    expected = first.hit(prompt(200))
    service.process.terminate(), service.process.wait(), service.start(), wait_for_disk(service)
    assert shaped(service, shape, name="second").hit(prompt(200)) == expected > 0
    assert service.status()["disk"]["hit_blocks"]
