"""A node service whose crashes go into the journal."""

import sys
import time
from contextlib import suppress

import kvstore
from soak.plan import PATIENCE
from support.servers import KVSTORE, Service, wait_until


class WatchedService(Service):
    def __init__(self, journal, name, plan, directory, **settings):
        self.name, self._journal, self._plan = name, journal, plan
        super().__init__(directory, **settings)

    def start(self):
        if self.command[: len(KVSTORE)] == KVSTORE:
            program = self._program("kvstore" if self._plan.checksum else "soak.unchecked_service")
            nice = ["nice", f"-n{self._plan.service_nice}"] if self._plan.service_nice else []
            self.command[: len(KVSTORE)] = [*nice, *program]
        try:
            super().start()
        except BaseException:
            # At its first start, no `with` block has it yet.
            self.process.kill()
            raise

    def status(self):
        """Waits for a service that is busy, or only just back."""

        def status():
            with suppress(kvstore.UnavailableError):
                return self.admin.status()

        return wait_until(status, PATIENCE)

    def pinned_bytes(self):
        return self.status()["host"]["pinned_bytes"]

    def kill(self):
        if self.process.poll() is not None or "Traceback" in self.log:
            self._journal.record(self.name, "error", self.log[-4000:])
        self.killed_at = time.monotonic()
        super().kill()

    def __exit__(self, *_):
        self.admin.close()
        self.kill()

    def _program(self, module):
        return [sys.executable, "-m", module]
