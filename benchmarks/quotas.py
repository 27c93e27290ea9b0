"""A tenant's hits in the host tier beside a flood, and what quotas cost when there is none.

usage: quotas.py TRACE... [--requests N] [--blocks N]
"""

import argparse
import time
from collections.abc import Sequence
from pathlib import Path

from kvstore.core.quotas import Quotas
from kvstore.core.tenants import tenant_of
from kvstore.tools.plan.trace import read_trace
from support.flood import FLOODER, QUIET, flooded, hits

Chains = Sequence[Sequence[bytes]]

# The quiet tenant's share, the flooder's requests for each of its own, and whether they return.
FLOODS = ((0.25, 1, False), (0.5, 3, True), (0.75, 8, False))


def beside_a_flood(chains: Chains, blocks: int, policy: str) -> None:
    requests = [(QUIET, chain) for chain in chains]
    for share, rate, returning in FLOODS:
        alone = hits(requests, int(share * blocks), policy)[QUIET]
        flood = list(flooded(requests, rate, returning=returning))
        without, within = (
            hits(flood, blocks, policy, quotas)[QUIET] / alone
            for quotas in (None, Quotas(share, {FLOODER: 1 - share}))
        )
        print(
            f"  share {share}, flood {rate}x of {'like traffic' if returning else 'new prompts'}:"
            f" {alone} hits alone,"
            f" {without:.1%} of them without quotas, {within:.1%} with"
        )


def without_a_flood(chains: Chains, blocks: int, policy: str) -> None:
    """Conversations, told apart by their second block, are dealt out to the tenants."""
    for tenants, share in ((2, 0.75), (8, 0.25), (100_000, 0.25)):
        numbers: dict[bytes, int] = {}
        requests = []
        for chain in chains:
            number = numbers.setdefault(chain[:2][-1], len(numbers)) % tenants
            tenant = tenant_of(str(number))
            requests.append((tenant, [tenant + key for key in chain]))
        found, seconds = [], []
        for quotas in (None, Quotas(share, {})):
            started = time.process_time()
            found.append(hits(requests, blocks, policy, quotas).total())
            seconds.append(time.process_time() - started)
        print(
            f"  {min(tenants, len(numbers))} tenants of share {share}, no flood:"
            f" {found[1] / found[0]:.1%} of the hits without quotas,"
            f" in {seconds[1] / seconds[0]:.1f}x the time"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="+")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--blocks", type=int, default=6000)
    options = parser.parse_args()
    for path in options.traces:
        chains = read_trace(path).chains[: options.requests]
        for policy in ("default", "lru"):
            print(f"{Path(path).name}, {len(chains)} requests, {options.blocks} blocks, {policy}:")
            beside_a_flood(chains, options.blocks, policy)
            without_a_flood(chains, options.blocks, policy)


if __name__ == "__main__":
    main()
