"""Bad neighbours. Each starts a process that misbehaves while the bystander expects service."""

import time
from contextlib import contextmanager, suppress

from soak.content import BULKY
from soak.plan import PATIENCE
from support.servers import wait_until

ARENA_BYTES = 16 << 20
_ARENA_BLOCKS = ARENA_BYTES // BULKY.block_bytes


def freeze_in_mid_save(rig, rng, seconds):
    """Its requests for room wait at a frozen service, and are granted once it is frozen itself."""
    stores = rng.randint(3, 5)
    with rig.neighbour("savers:Savers", stores) as neighbour:
        neighbour.ask("attached")

        def holds_reservations():
            neighbour.thaw()
            neighbour.ask("flush")
            rig.service.wait_for_no_pins()
            with _frozen(rig.service):
                neighbour.ask("save", rng.getrandbits(20), _ARENA_BLOCKS // 4)
                time.sleep(0.1)
                neighbour.freeze()
            return _comes_true(lambda: rig.service.pinned_bytes() >= ARENA_BYTES // 4, 2)

        wait_until(holds_reservations, PATIENCE)
        rig.journal.effects["MiB reserved by frozen engines"] += rig.service.pinned_bytes() >> 20
        rig.expect_service(seconds)
        if rng.random() < 0.5:  # Otherwise it dies with them.
            neighbour.thaw()
            neighbour.ask("flush")


def flood_saves(rig, rng, seconds):
    """Twice the write queue, while Redis pauses. The bystander saves behind that."""
    with rig.neighbour("savers:Savers", 1) as neighbour:
        with _frozen(rig.redis):
            neighbour.ask("save", rng.getrandbits(20), _ARENA_BLOCKS // 2)
            wait_until(lambda: rig.service.status()["host"]["used_bytes"] > ARENA_BYTES // 2)
            rig.journal.effects["full write queues"] += 1
            keys = rig.save()
            rig.expect_host_hit(keeps_host=True)
        rig.expect_in_redis(keys)
        rig.expect_service(seconds / 2)


def stall_gets(rig, rng, seconds):
    """The first stream has all of the arena, and the second what the first has sent."""
    lengths = _ARENA_BLOCKS, rng.randint(_ARENA_BLOCKS // 3, _ARENA_BLOCKS // 2)
    streams = len(lengths)
    with rig.neighbour("streams:Streams", rng.getrandbits(20)) as neighbour:
        neighbour.ask("stall_gets", lengths)
        # A stream may keep its pins for a second. After thirty it is ended, which proves nothing.
        let_go = _comes_true(lambda: rig.service.pinned_bytes() <= streams * BULKY.block_bytes, 9)
        rig.expect(let_go, "stalled readers keep more than a block each")
        rig.journal.effects["stalled Gets"] += streams if rig.service.pinned_bytes() else 0
        rig.expect_service(seconds / 2)
        neighbour.ask("finish_gets")


def stall_puts(rig, rng, seconds):
    streams = rng.randint(8, 16)
    with rig.neighbour("streams:Streams", rng.getrandbits(20)) as neighbour:
        neighbour.ask("stall_puts", streams)
        rig.journal.effects["stalled Puts"] += streams
        rig.expect_service(seconds)
        neighbour.ask("finish_puts")


def flood_hints(rig, rng, seconds):
    """Less urgent than the bystander, and more than a slow Redis can answer."""
    with rig.neighbour("floods:HintFlood", rng.randint(1, 9)) as neighbour:
        _flood(rig, neighbour, seconds, "hints refused", delay=0.02)


def flood_lookups(rig, rng, seconds):
    with rig.neighbour("floods:LookupFlood", rng.getrandbits(20)) as neighbour:
        _flood(rig, neighbour, seconds, "long lookups refused", delay=0.005)


def large_among_pinned(rig, rng, seconds):
    """No gap between the pins holds a large block, so evicting for one would be in vain."""
    with rig.neighbour("large_blocks:LargeAmongPinned", rng.getrandbits(20)) as neighbour:
        neighbour.ask("scatter_pins", ARENA_BYTES, rng.randint(4, 7))
        neighbour.ask("save_large")
        neighbour.ask("run")
        rig.expect_service(seconds, keeps_host=True)
        rig.journal.effects["large blocks without room"] += neighbour.ask("stop")


def interrupt_calls(rig, rng, seconds):
    with rig.neighbour("interrupts:Interrupted", rng.random()) as neighbour:
        _meanwhile(rig, neighbour, seconds, "interrupts caught")


def fork_busy_store(rig, rng, seconds):
    with rig.neighbour("forks:Forker", rng.random()) as neighbour:
        _meanwhile(rig, neighbour, seconds, "forks")


def _flood(rig, neighbour, seconds, effect, delay):
    """Redis pauses until the flood has met the service's limit, and is slow from then on."""
    rig.relay.ask("delay", delay)
    with _frozen(rig.redis):
        neighbour.ask("run")
        _comes_true(lambda: neighbour.ask("refused"), PATIENCE / 4)
    rig.expect_service(seconds)
    rig.relay.ask("delay", 0)
    refused = neighbour.ask("refused")
    rig.expect(refused, "the service took in the whole flood")
    rig.journal.effects[effect] += refused


def _meanwhile(rig, neighbour, seconds, effect):
    """For a neighbour that needs its main thread, and so cannot answer until it is done."""
    neighbour.ask("attached")
    neighbour.tell("misbehave", seconds)
    rig.expect_service(seconds)
    rig.journal.effects[effect] += neighbour.answer("misbehave")


def _comes_true(condition, seconds):
    with suppress(AssertionError):
        return wait_until(condition, seconds)
    return False


@contextmanager
def _frozen(process):
    process.freeze()
    try:
        yield
    finally:
        process.thaw()
