"""Two services, five engines and a router on one tier, and the checks that need them all."""

import itertools
import multiprocessing
import time

from soak.base_rig import BaseRig
from soak.certificates import Certificates
from soak.content import LARGE, SMALL
from soak.plan import PATIENCE, RESUME_SECONDS
from soak.service import WatchedService
from soak.tiers import TIERS
from soak.worker import Worker
from support.fleets import answers
from support.servers import wait_until

SERVICE = {
    "host_memory": "32MiB",
    "max_write_queue": "14MiB",
    "hint_ttl": 0.5,
    "redis_ttl": 15,
}


class Rig(BaseRig):
    """Half of the processes are never killed, since a fresh process would hide a leak.

    The engines that are killed use the service that is not, and the other way round.
    """

    def __init__(self, stack, journal, plan, topology, directory):
        self.journal, self._plan, self._probes = journal, plan, itertools.count()

        def worker(name, role, *arguments):
            return stack.enter_context(Worker(journal, f"{topology}/{name}", role, *arguments))

        def engine(name, role, model, service, *more):
            # On a busy machine, the first try to attach can time out.
            settings = {"service": service.address, "require_service": False}
            return worker(name, f"soak.{role}", name, model, settings, plan, *more)

        tls = Certificates(directory)
        self.relays, self._relay_ports = [], []
        lasting, mortal = self._start_services(stack, topology, directory, tls, worker)
        self.services, self.mortal_service = [lasting, mortal], mortal
        self.engines = [
            engine("small-tensors", "engine:TensorEngine", SMALL, lasting),
            engine("small-pool", "engine:PoolEngine", SMALL, mortal),
            engine("large-pool", "engine:PoolEngine", LARGE, lasting),
            engine("large-tensors", "engine:TensorEngine", LARGE, mortal),
        ]
        self.mortal_engines = self.engines[::2]
        ends = [stack.enter_context(end) for end in multiprocessing.Pipe()]
        self.ranks = [
            engine("rank-0", "ranks:Leader", SMALL, mortal, ends[0], mortal.name),
            engine("rank-1", "ranks:Follower", SMALL, mortal, ends[1]),
        ]
        targets = {
            lasting.name: ({"address": lasting.tcp} | tls.client_settings, "small-tensors"),
            mortal.name: ({"address": mortal.address}, "small-pool"),
        }
        self.stores = self.engines + self.ranks
        self.loads = [*self.stores, worker("router", "soak.router:Router", targets, plan)]
        self._wait_for_stores()

    def warm_up(self):
        self.pass_probes()
        # Seals need each shard's admin thread once its replica is listed, which can take a while.
        for service in self.services:
            service.admin.namespaces(measure_remote=True)
        self.run()
        time.sleep(self._plan.warm_up_seconds)

    def checksum_failures(self):
        return sum(each.status()["redis"]["checksum_failures"] for each in self.services)

    def expect_hits(self, without=None):
        """Time how long after the tier is healthy every engine both saves to it and hits in it."""
        wait_until(lambda: self.tier.is_healthy(without), PATIENCE)
        healthy, fault = time.monotonic(), self.journal.faults[-1][0]
        self.pass_probes(without)
        self.journal.resumes.append((fault, time.monotonic() - healthy))
        self.run()

    def pass_probes(self, without=None):
        """Each engine reads a whole new prompt that its twin on the other service has saved.

        The ranks have no twin, and must agree on the whole of a new prompt of their own.
        """
        started, timeout = time.monotonic(), 0.5
        for reader in (*self.engines, self.ranks[0]):
            while not self._probe(reader, without, timeout):
                waited = time.monotonic() - started
                assert waited < PATIENCE, f"{reader.name} gets no hits"
                if waited > RESUME_SECONDS:
                    # The target is missed. What is left to learn is whether they resume at all.
                    timeout = 10
                    self.rest()
                time.sleep(0.03)

    def _start_services(self, stack, topology, directory, tls, worker):
        """And the tier below them. Returns the one that is never killed, and the other."""
        journal, plan = self.journal, self._plan

        def service(name, url, **settings):
            settings |= SERVICE | {"redis_url": url, "redis_timeout": plan.redis_timeout}
            started = WatchedService(journal, f"{topology}/{name}", plan, directory, **settings)
            return stack.enter_context(started)

        self.tier = TIERS[topology](stack, directory, tls)
        urls = [self.tier.url] * 2
        if topology == "single":
            ports = self.tier.tls_port, self.tier.servers[0].port
            self.relays = [worker(f"relay-{port}", "soak.relay:Relay", port) for port in ports]
            self._relay_ports = secure, plain = [relay.ask("port") for relay in self.relays]
            urls = tls.redis_url(secure), f"redis://127.0.0.1:{plain}"
        lasting = service("service-0", urls[0], also=["127.0.0.1:0"], **tls.service_settings)
        mortal = service("service-1", urls[1])
        return lasting, mortal

    def _probe(self, reader, without, timeout):
        number = next(self._probes)
        if reader in self.ranks:
            return reader.ask("hit_together", number, timeout)
        key = self.engines[self.engines.index(reader) ^ 1].ask("offer", number, timeout)
        # Two services that both stayed with a deposed primary would still hit each other's saves.
        primaries = self.tier.primaries(without)
        stored = any(answers(lambda s=server: s.client.exists(key)) for server in primaries)
        return stored and reader.ask("take", number, timeout)

    def _redis_ports(self):
        return [server.port for server in self.tier.primaries()] + self._relay_ports
