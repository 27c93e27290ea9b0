"""A service with a small disk over two folders."""

import sys
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection

import kvstore
from soak.disk.control import Control
from soak.plan import DISK_BYTES, FOLDERS, PATIENCE
from soak.service import WatchedService
from support.servers import free_port, wait_until


class DiskService(WatchedService):
    def __init__(self, journal, name, plan, directory, at_rest, **settings):
        self._at_rest = at_rest
        self.drives = directory / name.replace("/", "-")
        self.folders = [self.drives / f"folder-{number}" for number in FOLDERS]
        self._control_path, self._http_port = self.drives.with_suffix(".control"), free_port()
        self.control = Control.open(self._control_path)
        settings |= {
            "disk_path": ",".join(map(str, self.folders)),
            "disk_size": DISK_BYTES,
            "metrics_listen": f"127.0.0.1:{self._http_port}",
        }
        super().__init__(journal, name, plan, directory, **settings)

    def start(self):
        self.control.end()
        self.control.writes_under_way = 0
        super().start()

    @contextmanager
    def calls_broken(self, *how, **details):
        self.control.begin(*how, **details)
        try:
            yield
        finally:
            self.control.end()

    def status(self):
        return self._ask(self.admin.status)

    def clear(self, namespace, tiers):
        self._ask(lambda: self.admin.clear(namespace, tiers))

    def send_reads_to_disk(self):
        self.clear(None, ["host"])

    def health(self):
        return self.status()["disk_health"]

    def state_of(self, folder):
        return self.health()["drives"][folder]["state"]

    def is_mended(self):
        return all(
            each["state"] == "up" and not each["problem"] for each in self.health()["drives"]
        )

    def expect_healthz(self):
        def passes_healthz():
            with closing(HTTPConnection("127.0.0.1", self._http_port, timeout=PATIENCE)) as http:
                http.request("GET", "/healthz")
                return http.getresponse().status == 200

        self._ask(passes_healthz)

    def _ask(self, question):
        """On a busy machine the load can starve a service. Only silence without it is a hang."""

        def answer():
            with suppress(kvstore.UnavailableError):
                return question()

        if reply := answer():
            return reply
        self._journal.effects["questions that had to be repeated at rest"] += 1
        with self._at_rest():
            return wait_until(answer, PATIENCE)

    def _program(self, module):
        wrapper = "soak.disk.faulty_service"
        return [sys.executable, "-m", wrapper, str(self._control_path), str(self.drives), module]
