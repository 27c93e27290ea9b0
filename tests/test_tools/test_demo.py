"""The demo, on a real model."""

import json
import os
import signal
import subprocess

import psutil
import pytest

from kvstore.tiers.disk.format import BLOCKS_FILE
from support.servers import KVSTORE, run_cli, wait_until


@pytest.fixture
def without_redis(scratch):
    return {"PATH": str(scratch), "TMPDIR": str(scratch)}


def test_it_answers_from_the_disk_and_from_redis():
    done = run_cli("demo", "--json")
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert result["same_tokens"]
    blocks = (result["prompt_tokens"] - 1) // 16
    for name, source in (("disk", "from_disk"), ("warm", "from_redis")):
        run = result[name]
        assert "oak" in run["answer"]
        assert run[source] == run["from_remote"] == blocks > 120
        assert run["computed_tokens"] <= 16


def test_it_needs_no_redis_and_leaves_no_files(scratch, without_redis):
    (scratch / "doc.txt").write_bytes(("Tea is a drink.\r\n" * 10).encode("utf-16"))
    done = run_cli("demo", "--prompt-file", scratch / "doc.txt", env=without_redis)
    assert "the disk alone" in done.stderr
    (row,) = (line for line in done.stdout.splitlines() if "blocks from disk" in line)
    cold, from_disk = map(int, row.split()[3:])
    assert cold == 0 < from_disk
    assert "tokens are the same" in done.stdout
    assert not list(scratch.glob("kvstore-*"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "kill"])
def test_a_stopped_demo_leaves_no_files_or_processes(scratch, without_redis, number):
    with subprocess.Popen(
        [*KVSTORE, "demo"],
        env=os.environ | without_redis,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A shell's background job, which pytest may be, ignores SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as demo:
        wait_until(lambda: list(scratch.glob(f"kvstore-demo-*/{BLOCKS_FILE}")), 120)
        children = psutil.Process(demo.pid).children(recursive=True)
        (os.killpg if number == signal.SIGINT else os.kill)(demo.pid, number)
        errors = demo.communicate(timeout=60)[1]
    assert errors.endswith("error: stopped\n")
    assert "Traceback" not in errors
    assert not list(scratch.glob("kvstore-*"))
    wait_until(lambda: not any(map(is_alive, children)))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
