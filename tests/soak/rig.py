"""Two services, four engines and a router on one tier, and the checks that need them all."""

import itertools
import sys
import time
from collections import Counter
from contextlib import suppress

from kvstore.core.errors import UnavailableError
from soak import usage
from soak.content import LARGE, SMALL
from soak.plan import PATIENCE, RESUME_SECONDS
from soak.tiers import TIERS
from soak.worker import Worker
from support.fleets import answers
from support.servers import KVSTORE, Service, wait_until

_SERVICE = {
    "host_memory": "32MiB",
    "max_write_queue": "14MiB",
    "hint_ttl": 0.5,
    "redis_ttl": 15,
}


class _Service(Service):
    def __init__(self, journal, name, plan, directory, url):
        self.name, self._journal, self._checksum = name, journal, plan.checksum
        super().__init__(directory, redis_url=url, redis_timeout=plan.redis_timeout, **_SERVICE)

    def start(self):
        if not self._checksum and self.command[: len(KVSTORE)] == KVSTORE:
            self.command[: len(KVSTORE)] = [sys.executable, "-m", "soak.unchecked_service"]
        super().start()

    def kill(self):
        if self.process.poll() is not None or "Traceback" in self.log:
            self._journal.record(self.name, "error", self.log[-4000:])
        super().kill()

    def __exit__(self, *_):
        self.admin.close()
        self.kill()


class Rig:
    """Half of the processes are never killed, since a fresh process would hide a leak.

    The engines that are killed use the service that is not, and the other way round.
    """

    def __init__(self, stack, journal, plan, topology, directory):
        self.journal, self._probes = journal, itertools.count()

        def worker(name, role, *arguments):
            return stack.enter_context(Worker(journal, f"{topology}/{name}", role, *arguments))

        def service(name, url):
            started = _Service(journal, f"{topology}/{name}", plan, directory, url)
            return stack.enter_context(started)

        def engine(name, role, model, service):
            # On a busy machine, the first try to attach can time out.
            settings = {"service": service.address, "require_service": False}
            return worker(name, f"soak.engine:{role}", name, model, settings, plan)

        self.tier = TIERS[topology](stack, directory)
        url, self._relay_ports = self.tier.url, []
        if topology == "single":
            self.relay = worker("relay", "soak.relay:Relay", self.tier.servers[0].port)
            self._relay_ports = [self.relay.ask("port")]
            url = f"redis://127.0.0.1:{self._relay_ports[0]}"
        lasting, mortal = service("service-0", url), service("service-1", self.tier.url)
        self.services, self.mortal_service = [lasting, mortal], mortal
        self.engines = [
            engine("small-tensors", "TensorEngine", SMALL, lasting),
            engine("small-pool", "PoolEngine", SMALL, mortal),
            engine("large-pool", "PoolEngine", LARGE, lasting),
            engine("large-tensors", "TensorEngine", LARGE, mortal),
        ]
        self.mortal_engines = self.engines[::2]
        targets = {
            lasting.name: (lasting.address, "small-tensors"),
            mortal.name: (mortal.address, "small-pool"),
        }
        self._loads = [*self.engines, worker("router", "soak.router:Router", targets, plan)]
        self._wait_for_engines()

    def run(self):
        for load in self._loads:
            load.ask("run")

    def checksum_failures(self):
        return sum(self._status(each)["redis"]["checksum_failures"] for each in self.services)

    def expect_hits(self, without=None):
        """Time how long after the tier is healthy every engine both saves to it and hits in it."""
        wait_until(lambda: self.tier.is_healthy(without), PATIENCE)
        healthy, fault = time.monotonic(), self.journal.faults[-1][0]
        self.pass_probes(without)
        self.journal.resumes.append((fault, time.monotonic() - healthy))
        self.run()

    def pass_probes(self, without=None):
        """Each engine reads a whole new prompt that its twin on the other service has saved."""
        started, timeout = time.monotonic(), 0.5
        for at, reader in enumerate(self.engines):
            while not self._probe(self.engines[at ^ 1], reader, without, timeout):
                waited = time.monotonic() - started
                assert waited < PATIENCE, f"{reader.name} gets no hits from Redis"
                if waited > RESUME_SECONDS:
                    # The target is missed. What is left to learn is whether they resume at all.
                    timeout = 10
                    for load in self._loads:
                        load.ask("rest")
                time.sleep(0.03)

    def take_baseline(self):
        self._rest()
        self._baseline = self._measure()

    def compare_with_baseline(self):
        def growth():
            return {
                name: {kind: held[kind] - self._baseline[name][kind] for kind in held}
                for name, held in self._measure().items()
            }

        self._rest()
        with suppress(AssertionError):  # The report says what is left.
            wait_until(lambda: not usage.leaks(growth()), PATIENCE / 2)
        self.journal.growth |= growth()

    def _probe(self, writer, reader, without, timeout):
        number = next(self._probes)
        key = writer.ask("offer", number, timeout)
        # Two services that both stayed with a deposed primary would still hit each other's saves.
        primaries = self.tier.primaries(without)
        stored = any(answers(lambda s=server: s.client.exists(key)) for server in primaries)
        return stored and reader.ask("take", number, timeout)

    def _rest(self):
        for load in self._loads:
            load.ask("rest")
        self._wait_for_engines()
        with suppress(AssertionError):
            wait_until(lambda: not self._pins(), PATIENCE / 2)
        self.journal.pins += self._pins()

    def _wait_for_engines(self):
        wait_until(lambda: all(engine.ask("attached") for engine in self.engines), PATIENCE)

    def _pins(self):
        pins = Counter({each.name: each.ask("pinned_blocks") for each in self.engines})
        for service in self.services:
            status = self._status(service)
            pins[f"{service.name} pinned bytes"] = status["host"]["pinned_bytes"]
            pins[f"{service.name} queued bytes"] = status["writes"]["queued_bytes"]
            pins[f"{service.name} prefetches"] = status["prefetches"]["running"]
        return +pins

    def _status(self, service):
        def status():
            with suppress(UnavailableError):
                return service.status()

        return wait_until(status, PATIENCE)

    def _measure(self):
        ports = [server.port for server in self.tier.primaries()] + self._relay_ports
        return {
            each.name: usage.measure(each.process.pid, ports)
            for each in self.services + self._loads
        }
