"""A node service that belongs to one engine, and ends with it."""

import json
import os
import select
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress

from kvstore.config import CacheConfig, settings_of
from kvstore.core.address import MAX_SOCKET_PATH, Address
from kvstore.core.errors import ConfigError, UnavailableError
from kvstore.core.numa import choose_nodes, format_list


class PrivateService:
    def __init__(self, config: CacheConfig, host_memory: int, gpus: Sequence[str] = ()) -> None:
        """Call `ensure_running` to start it. `gpus` are the engine's, by their PCI addresses."""
        nodes = format_list(choose_nodes(config.host_numa_nodes, host_memory, gpus)) or "inherit"
        short_enough = len(os.fsencode(tempfile.gettempdir())) < MAX_SOCKET_PATH - 32
        self._directory = tempfile.mkdtemp(prefix="kvstore-", dir=None if short_enough else "/tmp")
        self.address = Address(path=os.path.join(self._directory, "kvstore.sock"))
        self._drain_timeout = config.drain_timeout
        # Touching the arena takes a few seconds for each GiB at the very worst.
        self._start_timeout = 30 + 5 * (host_memory >> 30)
        given = set(settings_of("service", "both")) & config.model_fields_set
        self._settings = (
            {"log_level": "warning"}
            | config.model_dump(mode="json", include=given)
            | {"host_memory": host_memory, "listen": [str(self.address), *config.listen]}
            | {"host_numa_nodes": nodes}
        )
        self._process: subprocess.Popen[bytes] | None = None

    def ensure_running(self) -> None:
        if self._process and self._process.poll() is None:
            return
        orders = {"settings": self._settings, "parent": os.getpid(), "directory": self._directory}
        # Its own session, so that Ctrl-C reaches the engine first and lets it flush.
        self._process = process = subprocess.Popen(
            [sys.executable, "-P", "-m", "kvstore.server.private_main"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError), process.stdin:
            # On stdin, because a command line would show the Redis password to everyone.
            process.stdin.write(json.dumps(orders).encode())
        with process.stdout:
            poller = select.poll()
            poller.register(process.stdout, select.POLLIN)
            answered = poller.poll(self._start_timeout * 1000)
            answer = process.stdout.readline().decode().strip() if answered else ""
        if answer != "ready":
            process.kill()
            process.wait()
            if answer:
                raise ConfigError(answer)
            raise UnavailableError("the private service did not start: its log is on stderr")

    def close(self) -> None:
        if process := self._process:
            process.terminate()
            try:
                process.wait(self._drain_timeout + 2)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
        shutil.rmtree(self._directory, ignore_errors=True)
