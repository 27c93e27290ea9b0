"""One service, a healthy Redis, and a bystander that is owed every hit and every save."""

import itertools
import random
import time
from contextlib import suppress

from soak.base_rig import BaseRig
from soak.certificates import Certificates
from soak.content import BYSTANDER
from soak.neighbour_faults import ARENA_BYTES, flood_lookups
from soak.plan import PATIENCE
from soak.schedule import deck
from soak.service import WatchedService
from soak.tiers import Single
from soak.worker import Worker
from support.servers import wait_until

_ROUNDS = 3
_WHOLE = BYSTANDER.probe_blocks


class Neighbourhood(BaseRig):
    """There is no other load, so whatever the bystander loses, it loses to the neighbour."""

    def __init__(self, stack, journal, plan, topology, directory):
        self.journal, self._topology, self._numbers = journal, topology, itertools.count()
        self._plan = plan
        tls = Certificates(directory)
        tier = Single(stack, directory, tls)
        self.redis = tier.servers[0]
        self.relay = stack.enter_context(self.worker("relay", "relay:Relay", tier.tls_port))
        self._relay_port = self.relay.ask("port")
        self.service = stack.enter_context(
            WatchedService(
                journal,
                f"{topology}/service",
                plan,
                directory,
                host_memory=ARENA_BYTES,
                max_prefetches=64,
                redis_url=tls.redis_url(self._relay_port),
                # Redis is never out, however slow the link or the machine.
                redis_timeout=PATIENCE,
            )
        )
        settings = {"service": self.service.address, "require_service": False}
        self._bystander = stack.enter_context(
            self.worker(
                "bystander", "bystander:Bystander", settings | plan.bystander_timeouts, plan
            )
        )
        self.services = [self.service]
        self.stores = self.loads = [self._bystander]
        self._wait_for_stores()

    def worker(self, name, role, *arguments):
        return Worker(self.journal, f"{self._topology}/{name}", f"soak.{role}", *arguments)

    def neighbour(self, role, *arguments):
        return self.worker("neighbour", f"neighbours.{role}", self.service.address, *arguments)

    def warm_up(self):
        """With a flood, since allocators keep what the first one takes. Only more is a leak."""
        self._lay_out_prompts()
        if flood_lookups in deck(self._plan, self._topology):
            flood_lookups(self, random.Random(0), 0)
        else:
            self.expect_service(0)
        self._lay_out_prompts()

    def expect_hits(self):
        started = time.monotonic()
        self._lay_out_prompts()
        self.journal.resumes.append((self.journal.faults[-1][0], time.monotonic() - started))

    def expect_service(self, seconds, keeps_host=False):
        """For at least `seconds`, the bystander hits in both tiers and its saves reach Redis."""
        for number in self._in_redis:
            until = time.monotonic() + seconds / _ROUNDS
            self.expect_host_hit(keeps_host)
            found = self._bystander.ask("look_up", number)
            self.expect(found == _WHOLE, f"its router's lookup gave {found} of {_WHOLE} blocks")
            hit = self._bystander.ask("read", number)
            self.expect(hit["blocks"] == _WHOLE, f"a prompt of {_WHOLE} in Redis gave {hit}")
            self.expect_in_redis(self.save())
            self._bystander.ask("hurry", next(self._numbers))
            while time.monotonic() < until:
                self.expect_host_hit(keeps_host)
                time.sleep(0.01)

    def expect_host_hit(self, keeps_host):
        """A neighbour whose blocks fit may push the prompt out to Redis, unless `keeps_host`."""
        hit = self._bystander.ask("read", self._in_host)
        whole = hit["from host" if keeps_host else "blocks"] == _WHOLE
        self.expect(whole, f"a prompt of {_WHOLE} in host memory gave {hit}")

    def save(self, number=None):
        return self._bystander.ask("save", next(self._numbers) if number is None else number)

    def expect_in_redis(self, keys):
        self._bystander.ask("flush")
        stored = self.redis.client.exists(*keys)
        self.expect(stored == len(keys), f"{stored} of {len(keys)} saved blocks reached Redis")

    def expect(self, met, otherwise):
        self.journal.record(self._bystander.name, "counts", {"bystander_checks": 1})
        if not met:
            fault = self.journal.faults[-1][0] if self.journal.faults else "the warm-up"
            self.journal.losses.append(f"{fault}: {otherwise}")

    def _lay_out_prompts(self):
        """Leaves the tiers with nothing but a prompt in Redis for each round, and one in both."""
        with suppress(AssertionError):
            wait_until(lambda: not self._pins(), PATIENCE / 2)
        self.journal.pins += self._pins()
        self.redis.client.flushall()
        self._in_host, *self._in_redis = itertools.islice(self._numbers, _ROUNDS + 1)
        for number in self._in_redis:
            self.expect_in_redis(self.save(number))
        self.service.admin.clear(None, ["host"])
        self.expect_in_redis(self.save(self._in_host))

    def _redis_ports(self):
        return [self._relay_port]
