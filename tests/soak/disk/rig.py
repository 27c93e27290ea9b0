"""The usual engines on two services with disks. The one that is never killed has Redis too."""

import time
from contextlib import contextmanager
from functools import partial

from soak.disk.gauge import Gauge
from soak.disk.service import DiskService
from soak.plan import PATIENCE
from soak.rig import SERVICE, Rig
from soak.tiers import Single
from support.servers import wait_until


class DiskRig(Rig):
    def warm_up(self):
        # A service starts its threads that read from Redis at the first such read.
        wait_until(self._read_from_redis, PATIENCE)
        # So that every fault meets evictions.
        for engine in self.engines[2:]:
            wait_until(partial(self._fill, engine), PATIENCE)
        super().warm_up()

    def expect_hits(self):
        super().expect_hits()
        self.expect_healthz()

    def expect_healthz(self):
        for service in self.services:
            service.expect_healthz()

    def expect_disk_hit(self, service):
        """Its small engine saves a new prompt and reads it from disk. Returns its number."""
        engine, deadline = self._small_engine(service), time.monotonic() + PATIENCE
        while not self._save_and_take(engine, number := next(self._probes), 2):
            assert time.monotonic() < deadline, f"{engine.name} gets no hits from the disk"
            time.sleep(0.03)
        return number

    def still_has(self, service, number):
        return self._take(self._small_engine(service), number, 2)

    def compare_with_baseline(self):
        super().compare_with_baseline()
        # The other service's count starts again at each kill.
        self.journal.effects["blocks evicted from a disk"] += self._evicted(self.services[0])

    def _start_services(self, stack, topology, directory, tls, worker):
        def service(name, **settings):
            name, settings = f"{topology}/{name}", settings | SERVICE
            started = DiskService(
                self.journal, name, self._plan, directory, self._at_rest, **settings
            )
            return stack.enter_context(started)

        self.tier = Single(stack, directory, tls)
        redis = {"redis_url": self.tier.url, "redis_timeout": self._plan.redis_timeout}
        services = [
            service("service-0", also=["127.0.0.1:0"], **redis, **tls.service_settings),
            service("service-1"),
        ]
        stack.enter_context(Gauge(self.journal, [each.drives for each in services]))
        return services

    @contextmanager
    def _at_rest(self):
        was_running = self.is_running
        self.rest()
        yield
        if was_running:
            self.run()

    def _probe(self, reader, without, timeout):
        if reader in self.ranks:
            return super()._probe(reader, without, timeout)
        is_mended = self._service_of(reader).is_mended()
        return is_mended and self._save_and_take(reader, next(self._probes), timeout)

    def _save_and_take(self, engine, number, timeout):
        engine.ask("offer", number, timeout)
        return self._take(engine, number, timeout)

    def _take(self, engine, number, timeout):
        """No other service can read this disk, so the tiers above it are cleared."""
        if not engine.ask("attached"):
            return False
        self._service_of(engine).clear(engine.ask("namespace"), ["host", "device"])
        return engine.ask("take_from_disk", number, timeout)

    def _read_from_redis(self):
        engine, number = self.engines[0], next(self._probes)
        engine.ask("offer", number, 2)
        self.services[0].clear(engine.ask("namespace"), ["host", "disk"])
        return engine.ask("take", number, 2)

    def _fill(self, engine):
        engine.ask("offer", next(self._probes), 2)
        return self._evicted(self._service_of(engine))

    def _evicted(self, service):
        return service.status()["disk"]["evicted_blocks"]

    def _service_of(self, engine):
        return self.services[self.engines.index(engine) % 2]

    def _small_engine(self, service):
        return self.engines[self.services.index(service)]
