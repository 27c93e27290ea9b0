"""A run: for each topology, warm up, break things one after another, and come to rest."""

import random
import tempfile
import time
import traceback
from contextlib import ExitStack
from pathlib import Path

from soak.disk.rig import DiskRig
from soak.journal import Journal
from soak.neighbourhood import Neighbourhood
from soak.plan import DISK, NEIGHBOURS
from soak.rig import Rig
from soak.schedule import deal
from soak.worker import Worker


def run(plan, say):
    journal, deadline = Journal(), time.monotonic() + plan.seconds
    with Worker(journal, "sleeper", "soak.sleeper:Sleeper"):
        for topology in plan.topologies:
            kind = {NEIGHBOURS: Neighbourhood, DISK: DiskRig}.get(topology, Rig)
            try:
                with ExitStack() as stack:
                    # Short enough for Unix sockets.
                    folder = tempfile.TemporaryDirectory(prefix="kvsoak-", dir="/tmp")
                    rig = kind(stack, journal, plan, topology, Path(stack.enter_context(folder)))
                    _soak(rig, plan, topology, deadline, say)
            except Exception:
                journal.record(topology, "error", traceback.format_exc())
                break
    return journal


def _soak(rig, plan, topology, deadline, say):
    journal, rng = rig.journal, random.Random(f"{plan.seed} {topology}")
    rig.warm_up()
    rig.take_baseline()
    rig.run()
    for fault in deal(plan, topology, rng):
        # A generator of its own, so that what it finds in Redis cannot change the later faults.
        seconds, own_rng = plan.duration(fault.__name__, rng), random.Random(rng.random())
        if journal.is_hopeless or (started := time.monotonic()) > deadline:
            break
        name = f"{topology}/{fault.__name__}"
        journal.faults.append((name, started))
        fault(rig, own_rng, seconds)
        rig.expect_hits()
        say(
            f"{len(journal.faults):4} {name:30} {time.monotonic() - started:5.1f} s,"
            f" hits after {journal.resumes[-1][1]:.2f} s, {journal.reads:,} reads"
        )
    reads = plan.reads_by_end_of(topology)
    while journal.reads < reads and time.monotonic() < deadline and not journal.is_hopeless:
        time.sleep(0.1)
    rig.compare_with_baseline()
