"""Which faults a topology gets, and in what order."""

from soak import faults as f
from soak import neighbour_faults as n
from soak.disk import faults as d
from soak.plan import DISK, NEIGHBOURS

_ANYWHERE = [
    f.freeze_redis,
    f.throttle_redis,
    f.drop_connections,
    f.fill_allkeys_lru,
    f.fill_noeviction,
    f.corrupt_values,
    f.kill_engine,
    f.pause_engine,
    f.pause_rank,
    f.kill_service,
    f.pause_service,
]
_FAILOVERS = [f.hand_over, f.kill_primary, f.freeze_primary]
_NEIGHBOURS = [
    n.freeze_in_mid_save,
    n.stall_gets,
    n.stall_puts,
    n.flood_hints,
    n.flood_lookups,
    n.flood_saves,
    n.large_among_pinned,
    n.interrupt_calls,
    n.fork_busy_store,
]
_DISK = [
    d.damage_while_running,
    d.kill_in_torn_write,
    d.cut_power,
    d.move_folder,
    d.fill_disk,
    d.fail_writes,
    d.hang_reads,
]
# Left out of the short form, for its time.
_MORE_DISK = [
    d.kill_in_mid_write,
    d.kill_in_torn_write,
    d.replace_folder,
    d.delete_folder,
    d.fill_disk_before_growth,
    d.damage_while_stopped,
    d.fail_reads,
    d.slow_disk,
    d.hang_writes,
]
_DECKS = {
    NEIGHBOURS: _NEIGHBOURS,
    "single": [*_ANYWHERE, f.kill_redis, f.kill_redis, f.slow_link],
    "sentinel": [*_ANYWHERE, *_FAILOVERS],
    "cluster": [*_ANYWHERE, *_FAILOVERS, f.reshard, f.reshard],
    DISK: [*_DISK, *_MORE_DISK, f.kill_redis, f.kill_engine, f.pause_service],
}
# Waiting for a fleet to be whole again takes seconds, so each fails over once, and last.
_SHORT = {
    NEIGHBOURS: _NEIGHBOURS,
    "single": [*_ANYWHERE, f.kill_redis, f.slow_link],
    "sentinel": [f.hand_over],
    "cluster": [f.reshard, f.kill_primary],
    DISK: _DISK,
}
NAMES = sorted({fault.__name__ for faults in _DECKS.values() for fault in faults})


def deck(plan, topology):
    faults = (_SHORT if plan.short and not plan.only else _DECKS)[topology]
    return [fault for fault in faults if not plan.only or fault.__name__ in plan.only]


def deal(plan, topology, rng):
    """Whole shuffled decks, so that every fault comes up about as often."""
    faults = deck(plan, topology)
    if plan.short and not plan.only:
        return faults
    count, dealt = -(-plan.faults // len(plan.topologies)), []
    while faults and len(dealt) < count:
        dealt += rng.sample(faults, len(faults))
    return dealt[:count]
