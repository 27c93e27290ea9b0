"""What every rig checks at rest: that nothing is pinned, and that no process has grown."""

from collections import Counter
from contextlib import suppress

from soak import usage
from soak.plan import PATIENCE
from support.servers import wait_until


class BaseRig:
    """A rig has a `journal`, `services`, `loads`, and the `stores` among those loads."""

    is_running = False

    def run(self):
        self.is_running = True
        for load in self.loads:
            load.ask("run")

    def rest(self):
        self.is_running = False
        for load in self.loads:
            load.ask("rest")

    def take_baseline(self):
        self._settle()
        self._baseline = self._measure()

    def compare_with_baseline(self):
        def growth():
            return {
                name: {kind: held[kind] - self._baseline[name][kind] for kind in held}
                for name, held in self._measure().items()
            }

        self._settle()
        with suppress(AssertionError):  # The report says what is left.
            wait_until(lambda: not usage.leaks(growth()), PATIENCE / 2)
        self.journal.growth |= growth()

    def _settle(self):
        self.rest()
        self._wait_for_stores()
        with suppress(AssertionError):
            wait_until(lambda: not self._pins(), PATIENCE / 2)
        self.journal.pins += self._pins()

    def _wait_for_stores(self):
        wait_until(lambda: all(store.ask("attached") for store in self.stores), PATIENCE)

    def _pins(self):
        pins = Counter({each.name: each.ask("pinned_blocks") for each in self.stores})
        for service in self.services:
            status = service.status()
            pins[f"{service.name} pinned bytes"] = status["host"]["pinned_bytes"]
            pins[f"{service.name} queued bytes"] = status["writes"]["queued_bytes"]
            pins[f"{service.name} prefetches"] = status["prefetches"]["running"]
        return +pins

    def _measure(self):
        ports = self._redis_ports()
        return {
            each.name: usage.measure(each.process.pid, ports) for each in self.services + self.loads
        }
