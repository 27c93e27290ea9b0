"""Real processes on loopback."""

import json
import os
import re
import signal
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager
from pathlib import Path

import redis

from kvstore.client.admin_client import AdminClient
from kvstore.tools.local_redis import find_redis, free_port, start_redis

KVSTORE = [sys.executable, "-m", "kvstore"]
ROOT = Path(__file__).parents[2]


def wait_until(condition, seconds=15):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition did not come true in time"
        time.sleep(0.01)
    return result


@contextmanager
def within(seconds):
    """For deadlines, with room for a busy machine. Speed is the benchmark's business."""
    started = time.monotonic()
    yield
    assert time.monotonic() - started < seconds


def run_cli(*arguments, stdin=None, env=None):
    return subprocess.run(
        [*KVSTORE, *map(str, arguments)],
        input=stdin or "",
        capture_output=True,
        text=True,
        timeout=170,
        env=os.environ | (env or {}),
    )


class Process:
    def kill(self):
        self.process.kill()
        self.process.wait()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


class RedisServer(Process):
    def __init__(self, directory, *settings):
        self.directory, self.settings, self.port = directory, settings, free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis(port=self.port, host="127.0.0.1", protocol=2)
        self.start()

    def start(self):
        assert find_redis(), "redis-server is not installed: `make test` installs it"
        self.process = start_redis(find_redis(), self.port, str(self.directory), *self.settings)

    def key(self, store, key, part=0):
        """For a small block, or else give the part's label."""
        return f"kvstore:v1:{store.namespace}:{{{key.hex()}}}:{part}"

    def first_parts(self):
        """The Redis key of each block's first value, whatever its cut."""
        return [key for label in ("0", "00") for key in self.client.keys(f"kvstore:*}}:{label}")]

    def lose(self, namespace_id, key):
        name = f"kvstore:v1:{namespace_id}:{{{key.hex()}}}"
        assert self.client.delete(f"{name}:0", f"{name}:00")

    def __exit__(self, *_):
        self.client.close()
        self.kill()


class Service(Process):
    """`kvstore serve`, on a Unix socket and on any further addresses in `also`."""

    def __init__(self, directory, also=(), runner=(), **settings):
        self.path = directory / f"{uuid.uuid4().hex[:6]}.sock"
        self.address, self._log = f"unix://{self.path}", self.path.with_suffix(".log")
        self.command = [*runner, *KVSTORE, "serve"]
        for address in (self.address, *also):
            self.command += ["--listen", address]
        for name, value in ({"host_memory": "4MiB"} | settings).items():
            self.command += [
                "--" + name.replace("_", "-"),
                *([] if value is True else [str(value)]),
            ]
        self.admin = None
        self.start()

    def start(self):
        with self._log.open("w") as log:
            self.process = subprocess.Popen(self.command, stderr=log)
        wait_until(lambda: "ready on" in self.log or self.process.poll() is not None, 60)
        assert self.process.poll() is None, self.log
        self.tcp = next(iter(re.findall(r"(?:127\.0\.0\.1|localhost):\d+(?=,)", self.log)), None)
        if self.admin:
            self.admin.close()
        self.admin = AdminClient(self.address)

    @property
    def log(self):
        return self._log.read_text()

    def status(self):
        return self.admin.status()

    def cli(self, *arguments, **options):
        return run_cli(*arguments, "--service", self.address, **options)

    def json(self, *arguments):
        done = self.cli(*arguments, "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def wait_for_no_pins(self):
        wait_until(lambda: self.status()["host"]["pinned_bytes"] == 0)

    def wait_for_redis(self, healthy=True):
        wait_until(lambda: self.status()["redis"]["healthy"] == healthy)

    def __exit__(self, *_):
        self.admin.close()
        self.kill()
        assert "Traceback" not in self.log, self.log


class Engine(Process):
    """A process with a Store, which evaluates the expressions that it is sent."""

    def __init__(self, name, settings, **spec):
        self.process = subprocess.Popen(
            [sys.executable, "-m", "support.engine_main", json.dumps([name, settings, spec])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=ROOT / "tests",
        )

    def send(self, expression):
        print(expression, file=self.process.stdin, flush=True)

    def receive(self):
        return json.loads(self.process.stdout.readline())

    def __call__(self, expression):
        self.send(expression)
        return self.receive()

    def __exit__(self, *_):
        self.kill()
        self.process.stdin.close()
        self.process.stdout.close()
