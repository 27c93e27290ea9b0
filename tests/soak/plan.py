"""What a run does, and the targets that it is held to."""

from dataclasses import dataclass

# Three shapes of Redis that break, a healthy one whose service has bad neighbours, and disks.
NEIGHBOURS, DISK = "neighbours", "disk"
TOPOLOGIES = (NEIGHBOURS, "single", "sentinel", "cluster", DISK)
# Each service's `disk_size`. The prompts in use take about twice as much.
DISK_BYTES = 64 << 20
FOLDERS = (0, 1)

LATE_SECONDS = 0.1
RESUME_SECONDS = 5.0
# Allocators keep some of what a burst took.
MEMORY_SLACK = 32 << 20
# A service opens connections to a primary as it needs them, and keeps this many.
POOLED_CONNECTIONS = 10
# For whatever must happen in the end, however busy the machine is.
PATIENCE = 60.0
# A call that still runs this long after its deadline is taken never to return.
HANG_SECONDS = 30.0
# How long past its timeout the router waits. It counts for transfers, and for a paused service.
ROUTER_GRACE = 0.5


@dataclass(frozen=True, kw_only=True)
class Plan:
    seed: int = 1
    reads: int = 1_340_000
    faults: int = 335
    # No fault starts later than this, and a run that is then short of its counts has failed.
    seconds: float = 1500.0
    topologies: tuple[str, ...] = TOPOLOGIES
    # Names of faults to choose from. If empty, all.
    only: tuple[str, ...] = ()
    # Each fault once, on one topology, and not for long.
    short: bool = False
    checksum: bool = True
    # Shows how much of a late call is the service's wait for a core.
    service_nice: int = 0

    @property
    def redis_timeout(self):
        return 1.0 if self.short else 2.0

    @property
    def warm_up_seconds(self):
        return 0.6 if self.short else 4.0

    @property
    def bystander_timeouts(self):
        """Within these it must be served in full: the defaults, or ample for a busy machine."""
        return {"service_timeout": 20, "prefetch_timeout": 20} if self.short else {}

    def reads_by_end_of(self, topology):
        """The neighbours have no share, since they have no steady load."""
        loaded = [each for each in self.topologies if each != NEIGHBOURS]
        return self.reads * (loaded.index(topology) + 1) / len(loaded) if topology in loaded else 0

    def pause(self, usual, request_seconds):
        """After a request. A short run gives way, or on a busy machine it would choke itself."""
        return 2 * usual + min(4 * request_seconds, 2) if self.short else usual

    def duration(self, fault, rng):
        """How long a fault lasts. Some outlast the services' timeouts, and some end within them."""
        if self.short:
            return 1.3 if fault in ("freeze_redis", "pause_service") else 0.4
        return rng.choice((0.3, 0.5, 0.8, 1.3, 2.4))
