"""Which used keys a lower tier gets to hear of."""

import os

from kvstore_workers.renewals import Renewals


def test_each_key_of_growing_and_forking_chains_waits_once_and_in_order():
    trunk, fork = ([os.urandom(32) for _ in range(count)] for count in (10_000, 300))
    renewals = Renewals()
    for chain in (trunk[:5000], trunk[:5001], trunk, trunk[:700] + fork, trunk):
        renewals.add(chain)
    assert renewals.take(1000) == trunk[:1000]
    renewals.add(trunk)
    assert renewals.take(20_000) == trunk[1000:] + fork + trunk[:1000]
    assert not renewals
    assert not renewals.keys
