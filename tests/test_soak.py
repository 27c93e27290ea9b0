"""The fault suite's short form. `make soak` holds it to the time bounds, on a quiet machine."""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import numpy as np
import pytest

import kvstore
from soak.content import SMALL, make_blocks, tokens, wrong_blocks
from soak.disk.gauge import Gauge
from soak.journal import Journal
from soak.ledger import Ledger
from soak.plan import DISK_BYTES, HANG_SECONDS, Plan
from soak.report import summarize
from support.servers import ROOT

_RUNS = {
    "neighbours": "--topologies neighbours",
    "single": "--topologies single",
    "fleets": "--topologies sentinel cluster",
    "unchecked": "--topologies single --only corrupt_values --faults 50 --no-checksum",
}
_DISK_RUNS = {
    "disk": "--topologies disk",
    "unchecked": "--topologies disk --only damage_while_running --faults 50 --no-checksum",
}
_TIME_BOUNDS = {"time past a deadline", "time until hits resume"}


@pytest.fixture(scope="module")
def runs():
    yield from _start(_RUNS)


@pytest.fixture(scope="module")
def disk_runs():
    """After the others, since all at once would starve a small machine."""
    yield from _start(_DISK_RUNS)


def _start(runs):
    """Started together, since they mostly wait."""
    path = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    with ExitStack() as stack:
        started = {}
        for name, flags in runs.items():
            started[name] = process = subprocess.Popen(
                [sys.executable, "-m", "soak", "--short", "--json", *flags.split()],
                stdout=subprocess.PIPE,
                env=os.environ | {"PYTHONPATH": path},
                process_group=0,
            )
            stack.callback(_stop, process)
        yield started


def _stop(process):
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(30)
    if process.returncode is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    process.stdout.close()


@pytest.mark.timeout(600)
@pytest.mark.parametrize(("name", "faults"), [("single", 13), ("fleets", 3)])
def test_under_faults_no_byte_is_wrong_hits_resume_and_nothing_leaks(runs, name, faults):
    report = json.load(runs[name].stdout)
    assert not set(report["missed"]) - _TIME_BOUNDS, json.dumps(report, indent=2)
    assert report["faults"] == faults
    assert min(report["reads_by_tier"][tier] for tier in ("remote", "remote_split")) > 0
    assert report["agreed_hits"] > 0
    # With room for a busy machine. A wait without a deadline would still show.
    assert report["worst_overrun"] < 5 + report["worst_stall"], report["worst_calls"]
    assert report["worst_resume"] < 30, report["worst_resumes"]


@pytest.mark.timeout(600)
def test_beside_bad_neighbours_an_engine_keeps_its_hits_saves_and_deadlines(runs):
    report = json.load(runs["neighbours"].stdout)
    assert not set(report["missed"]) - _TIME_BOUNDS, json.dumps(report, indent=2)
    # Each has an effect of its own, which shows that it did misbehave.
    assert report["faults"] == sum(map(bool, report["effects"].values())) == 9, report["effects"]
    assert report["worst_overrun"] < 5 + report["worst_stall"], report["worst_calls"]


@pytest.mark.timeout(600)
def test_with_the_checksum_off_the_suite_finds_wrong_bytes(runs):
    _expect_wrong_bytes(runs["unchecked"])


@pytest.mark.timeout(600)
def test_under_disk_faults_no_byte_is_wrong_hits_resume_and_nothing_leaks(disk_runs):
    report = json.load(disk_runs["disk"].stdout)
    assert not set(report["missed"]) - _TIME_BOUNDS, json.dumps(report, indent=2)
    assert report["faults"] == 7
    assert min(report["reads_by_tier"][tier] for tier in ("disk", "disk_large")) > 0
    assert report["most_on_disk"] > 0.9 * DISK_BYTES
    # The other faults wait until they have bitten.
    for effect in ("older sectors put back", "damaged records found on disk"):
        assert report["effects"][effect] > 0, report["effects"]
    assert report["worst_overrun"] < 5 + report["worst_stall"], report["worst_calls"]
    assert report["worst_resume"] < 30, report["worst_resumes"]


@pytest.mark.timeout(600)
def test_with_the_disks_checksum_off_the_suite_finds_wrong_bytes(disk_runs):
    _expect_wrong_bytes(disk_runs["unchecked"])


def _expect_wrong_bytes(run):
    report = json.load(run.stdout)
    assert "wrong blocks" in report["missed"], json.dumps(report, indent=2)
    assert run.wait() == 1


def test_folders_that_together_exceed_the_disks_size_fail_the_run(tmp_path):
    def missed():
        Gauge(journal, [tmp_path]).measure()
        return summarize(Plan(reads=0, faults=0), journal, seconds=1)["missed"]

    journal = Journal()
    for name, expected in (("folder-0", []), ("away-1", ["size of a disk"])):
        (tmp_path / name).mkdir()
        with open(tmp_path / name / "blocks", "wb") as file:
            file.truncate(DISK_BYTES // 2 + 1)
        assert missed() == expected


def test_a_block_of_another_key_or_of_two_writers_or_with_a_bit_flipped_is_wrong():
    keys = kvstore.block_keys(tokens(0, 4))
    blocks, other_writers = make_blocks(SMALL, keys, 1), make_blocks(SMALL, keys, 2)
    assert wrong_blocks(SMALL, keys, blocks) == wrong_blocks(SMALL, keys, other_writers) == []
    blocks[0] = blocks[1]
    blocks[2, 100:] = other_writers[2, 100:]
    blocks[3, -1] ^= np.uint64(1)
    assert wrong_blocks(SMALL, keys, blocks) == [0, 2, 3]


def test_a_late_call_is_excused_only_by_its_own_process_being_paused():
    journal = Journal()
    journal.pauses += [("paused", 1.0, 3.0), ("service", 1.0, 3.0)]
    journal.record("sleeper", "stall", 2.0, 2.15)
    for worker in ("paused", "running"):
        journal.record(worker, "overrun", "prefetch", 1.5, 2.0, 2.2, None)
    journal.growth["running"] = {"threads": 1, "descriptors": 0, "arenas": 0, "memory": 0}
    report = summarize(Plan(reads=0, faults=0), journal, seconds=3)
    assert report["missed"] == ["time past a deadline", "threads gained"]
    assert [(call["worker"], call["stalled"]) for call in report["worst_calls"]] == [
        ("running", 0.15)
    ]


def test_a_call_that_does_not_return_counts_as_one_hang():
    journal = Journal()
    ledger = Ledger(SimpleNamespace(send=lambda message: journal.record("engine", *message)))
    for name, timeout in (("late", -1), ("stuck", -HANG_SECONDS - 1)):
        with ledger.timed(name, timeout):
            ledger.flush()
            ledger.flush()
    report = summarize(Plan(reads=0, faults=0), journal, seconds=3)
    assert report["hang_examples"] == ["engine: stuck"]
    assert "hangs" in report["missed"]


def test_ranks_may_split_only_into_a_hit_and_0_as_their_own_service_dies_or_freezes():
    journal = Journal()
    journal.pauses += [("service", 1.0, 2.0), ("rank-1", 5.0, 6.0)]
    journal.kills.append(("service", 3.0, 3.1))
    for hits, started in (((4, 0), 0.9), ((0, 4), 2.9), ((4, 3), 1.5), ((5, 0), 5.5)):
        journal.record("rank-0", "split", hits, started, started + 0.2, "service")
    report = summarize(Plan(reads=0, faults=0), journal, seconds=7)
    assert report["missed"] == ["ranks that disagree"]
    assert report["split_examples"] == ["(4, 3) in the warm-up", "(5, 0) in the warm-up"]
