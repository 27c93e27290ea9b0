"""Our linker with a fault put in, to show that the tests would notice one."""

import time

from kvstore.integrations.sglang import KVStoreLinker


class SlowCopies(KVStoreLinker):
    """A forward pass that did not wait for its layers would read them before they had come."""

    def __init__(self, *arguments, **named):
        super().__init__(*arguments, **named)
        for group in self.store.core.groups:
            group.mover.copy = _delayed(group.mover.copy)


class SkipsAPool(KVStoreLinker):
    """It does not load the pool that a request's id starts with."""

    def load(self, rid, transfers):
        return super().load(rid, [each for each in transfers if not rid.startswith(each.name)])


class Faulty(SlowCopies, SkipsAPool):
    pass


def _delayed(copy):
    def delayed(*arguments, to_device, **named):
        time.sleep(0.1 if to_device else 0)
        return copy(*arguments, to_device=to_device, **named)

    return delayed
