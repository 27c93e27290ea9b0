"""Tenants' requests, replayed on a real host tier with the calls that the service makes."""

import itertools
from collections import Counter
from contextlib import closing

from kvstore.core.namespace import Namespace
from kvstore.core.stats import Stats
from kvstore.core.tenants import tenant_of
from kvstore.tiers.host.tier import HostTier

QUIET, FLOODER = tenant_of("quiet"), tenant_of("flooder")
SLOT = 64


def namespace_of(size):
    fields = {"model": "m", "block_size": "16", "hash_algo": "sha256", "hash_seed": ""}
    return Namespace(fields | {"block_bytes": str(size)})


SMALL = namespace_of(SLOT)


def serve(host, tenant, chain, namespace=SMALL):
    """A prefetch and then a save. Returns the hit."""
    table = host.table(namespace)
    hit = len(table.match(chain))
    host.index.record_request(table, chain, 0, tenant)
    host.index.pin(pinned := list(filter(None, map(table.blocks.get, chain))))
    slots = {}
    for at in range(hit, len(chain)):
        if chain[at] not in table.blocks:
            if not (slot := host.reserve(namespace, bool(pinned), tenant)):
                break
            slots[at] = slot
    for at, slot in slots.items():
        parent = chain[at - 1] if at else None
        pinned.append(host.publish(slot, namespace, chain[at], parent, tenant))
    host.index.touch(table.match(chain))
    host.release(pinned)
    return hit


def hits(requests, blocks, policy, quotas=None):
    """By tenant. A request is the arguments of `serve`."""
    found, now = Counter(), 0
    with closing(HostTier(blocks * SLOT, Stats(), policy, quotas, clock=lambda: now)) as host:
        for tenant, *request in requests:
            now += tenant != FLOODER  # A flood does not slow the others down.
            found[tenant] += serve(host, tenant, *request)
    return found


def flooded(requests, rate, namespace=SMALL, returning=False):
    """After each request, `rate` more of the same length from the flooder.

    They share nothing, or with `returning` are copies of the same traffic under other keys.
    """
    fresh = (b"flood %d" % number for number in itertools.count())
    for request in requests:
        yield request
        for copy in range(rate):
            chain = [b"%d %s" % (copy, key) if returning else next(fresh) for key in request[1]]
            yield FLOODER, chain, namespace
