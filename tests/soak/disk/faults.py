"""The disk's faults. Each breaks something for about `seconds`, and returns once it is mended."""

import errno
import resource
import shutil
import time
from contextlib import contextmanager

from soak.disk.control import CALLS, FAIL, HANG, READS, SLOW, TEAR, WRITES
from soak.disk.damage import DAMAGE, copy_files, put_back_sectors
from soak.plan import DISK_BYTES, FOLDERS, PATIENCE
from support.servers import wait_until

# The service waits this long for a folder that has gone, and then makes a new one.
_RECREATE_SECONDS = 10.0


def kill_in_mid_write(rig, rng, seconds):
    with _restarting(rig, _kill_in_a_write):
        time.sleep(seconds / 2)


def kill_in_torn_write(rig, rng, seconds):
    """The kernel ends most writes that it has begun, so here one stops part of the way."""
    service = rig.mortal_service
    call, label = rng.choice((("pwritev", "blocks"), ("pwrite", "the index")))
    saved = rig.expect_disk_hit(service)

    def tear_and_kill(rig):
        service.control.begin(TEAR, [call], FOLDERS)
        wait_until(lambda: service.control.struck, PATIENCE)
        service.kill()
        rig.journal.effects[f"kills in a torn write of {label}"] += 1

    with _restarting(rig, tear_and_kill):
        # Or the load would soon evict the prompt.
        rig.rest()
    wait_until(lambda: rig.still_has(service, saved), PATIENCE / 2)
    rig.journal.effects["prompts that outlasted a kill"] += 1
    rig.run()


def cut_power(rig, rng, seconds):
    older = {folder: copy_files(folder) for folder in rig.mortal_service.folders}
    time.sleep(seconds)
    with _restarting(rig, _kill_in_a_write):
        for folder, files in older.items():
            rig.journal.effects.update(put_back_sectors(folder, files, rng))
    _read_from_disk(rig, rig.mortal_service, seconds, since=0)


def damage_while_stopped(rig, rng, seconds):
    with _restarting(rig, _kill_in_a_write):
        _damage(rig, rig.mortal_service, rng)
    _read_from_disk(rig, rig.mortal_service, seconds, since=0)


def damage_while_running(rig, rng, seconds):
    service = rng.choice(rig.services)
    found = service.health()["checksum_failures"]
    for _ in range(10):  # On a busy machine, few blocks are read meanwhile.
        _damage(rig, service, rng)
        if _read_from_disk(rig, service, seconds, since=found):
            return


def move_folder(rig, rng, seconds):
    service, number = rng.choice(rig.services), rng.choice(FOLDERS)
    folder = service.folders[number]
    away = folder.rename(folder.with_name(f"away-{number}"))
    _expect_left_out(rig, service, number, "folders moved away")
    time.sleep(seconds)
    # On a slow machine, the service may have made a new one by now.
    if folder.exists():
        shutil.rmtree(folder)
    away.rename(folder)


def replace_folder(rig, rng, seconds):
    """Someone deletes it and makes an empty one."""
    service, number = rng.choice(rig.services), rng.choice(FOLDERS)
    shutil.rmtree(service.folders[number])
    _expect_left_out(rig, service, number, "folders deleted")
    service.folders[number].mkdir(exist_ok=True)


def delete_folder(rig, rng, seconds):
    """Nobody mends it, so the time to resume counts from when the service should."""
    service, number = rng.choice(rig.services), rng.choice(FOLDERS)
    shutil.rmtree(service.folders[number])
    due = time.monotonic() + _RECREATE_SECONDS
    _expect_left_out(rig, service, number, "folders deleted")
    time.sleep(max(due - time.monotonic(), 0))


def fill_disk(rig, rng, seconds):
    with _full(rig, rng.choice(rig.services), rng):
        time.sleep(seconds)


def fill_disk_before_growth(rig, rng, seconds):
    """A new folder's file cannot be given its size."""
    service, number = rng.choice(rig.services), rng.choice(FOLDERS)
    with _full(rig, service, rng):
        shutil.rmtree(service.folders[number])
        service.folders[number].mkdir()
        wait_until(lambda: "grow" in service.health()["drives"][number]["problem"], PATIENCE)
        rig.journal.effects["files that could not grow"] += 1
        time.sleep(seconds)


def fail_reads(rig, rng, seconds):
    _break_calls(rig, rng, seconds, "failed reads", FAIL, READS, errno=errno.EIO)


def fail_writes(rig, rng, seconds):
    calls = rng.choice((WRITES, ["pwritev"], ["pwrite"], ["fsync"]))
    cause = rng.choice((errno.EIO, errno.ENOSPC, errno.EROFS))
    _break_calls(rig, rng, seconds, "failed writes", FAIL, calls, errno=cause)


def slow_disk(rig, rng, seconds):
    calls, delay = rng.choice((READS, WRITES, CALLS)), rng.choice((0.02, 0.1, 0.5))
    _break_calls(rig, rng, seconds, "slow calls", SLOW, calls, delay=delay)


def hang_reads(rig, rng, seconds):
    _hang(rig, rng, "reads that hung", READS)


def hang_writes(rig, rng, seconds):
    _hang(rig, rng, "writes that hung", rng.choice((WRITES, ["pwritev"], ["pwrite"])))


@contextmanager
def _restarting(rig, kill):
    """The body runs while the service is down."""
    service = rig.mortal_service
    kill(rig)
    rig.journal.kills.append((service.name, service.killed_at, time.monotonic()))
    yield
    service.start()


def _kill_in_a_write(rig):
    """The write may end before the signal lands, so the count is read again afterwards."""
    service, deadline = rig.mortal_service, time.monotonic() + PATIENCE
    while not service.control.writes_under_way:
        assert time.monotonic() < deadline, f"{service.name} writes nothing"
        time.sleep(0.0002)
    service.kill()
    when = "in mid-write" if service.control.writes_under_way else "just after a write"
    rig.journal.effects[f"kills {when}"] += 1


def _damage(rig, service, rng):
    """Each way in some folder, so that a cut file does not always hide the rest."""
    for damage in DAMAGE:
        rig.journal.effects.update(damage(rng.choice(service.folders), rng))


def _read_from_disk(rig, service, seconds, since):
    """Damage counts only if it is read before it is evicted."""
    service.send_reads_to_disk()
    time.sleep(seconds)
    found = service.health()["checksum_failures"] - since
    rig.journal.effects["damaged records found on disk"] += found
    return found


def _expect_left_out(rig, service, number, label):
    """The service says that the folder is out, stays healthy, and goes on with the other."""
    wait_until(lambda: service.state_of(number) != "up", PATIENCE)
    rig.expect_healthz()
    rig.expect_disk_hit(service)
    rig.journal.effects[label] += 1


@contextmanager
def _full(rig, service, rng):
    """The kernel refuses writes past the limit, which leaves room for the service's log."""
    pid, errors = service.process.pid, service.health()["errors"]
    limit = len(service.log) + rng.randrange(64 << 10, DISK_BYTES // 4)
    before = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (limit, before[1]))
    wait_until(lambda: service.health()["errors"] > errors, PATIENCE)
    yield
    rig.expect_healthz()
    rig.journal.effects["errors of a full disk"] += service.health()["errors"] - errors
    resource.prlimit(pid, resource.RLIMIT_FSIZE, before)


def _break_calls(rig, rng, seconds, label, mode, calls, **details):
    service, folders = rng.choice(rig.services), rng.sample(FOLDERS, rng.randint(1, len(FOLDERS)))
    with service.calls_broken(mode, calls, folders, **details):
        service.send_reads_to_disk()
        wait_until(lambda: service.control.struck, PATIENCE)
        time.sleep(seconds)
        rig.expect_healthz()
    rig.journal.effects[label] += service.control.struck


def _hang(rig, rng, label, calls):
    """It lasts until the service has left the folder out, which takes `disk_timeout`."""
    service, number = rng.choice(rig.services), rng.choice(FOLDERS)
    with service.calls_broken(HANG, calls, [number]):
        service.send_reads_to_disk()
        _expect_left_out(rig, service, number, "folders left out for a hang")
    rig.journal.effects[label] += service.control.struck
