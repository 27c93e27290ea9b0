"""The commands that are about one prompt."""

from dataclasses import asdict
from typing import Any

import click

from kvstore.cli.options import duration_option, with_prompt
from kvstore.cli.output import progress_bar, report
from kvstore.client.admin_client import AdminClient
from kvstore.core.text import format_size

Chain = dict[str, Any]

_timeout = duration_option("--timeout", "30s", "How long to fetch for.")


@click.command()
@with_prompt
def lookup(client: AdminClient, chain: Chain, as_json: bool) -> None:
    """Count a prompt's leading blocks in host memory or Redis."""
    found = client.lookup(**chain)
    report(
        asdict(found) | {"num_tokens": found.num_tokens},
        as_json,
        f"{found.num_blocks} of {found.total_blocks} blocks are stored ({found.num_tokens} tokens)",
    )


@click.command()
@click.option("--tier", type=click.Choice(["host", "device"]), default="host", show_default=True)
@click.option("--priority", type=int, default=0, help="Lower goes first.")
@_timeout
@with_prompt
def prefetch(client: AdminClient, chain: Chain, as_json: bool, **options: Any) -> None:
    """Bring a prompt's blocks to the host tier or to an engine's device pool."""
    job = client.prefetch(**chain, **options)
    if not as_json:
        with progress_bar("prefetching", "blocks") as update:
            for state in job.progress():
                update(state.num_blocks, state.total_blocks)
    done = job.result()
    report(
        asdict(done) | {"num_tokens": done.num_tokens},
        as_json,
        f"{done.num_blocks} of {done.total_blocks} blocks are in the {done.tier} tier"
        f" ({done.reason}): {done.from_device} from the device, {done.from_host} from the host,"
        f" {done.from_remote} from Redis",
        *([f"they did not reach the device: {done.detail}"] if done.detail else []),
    )


@click.command()
@duration_option("--ttl", "1h", "The pin's lifetime.")
@_timeout
@with_prompt
def pin(client: AdminClient, chain: Chain, as_json: bool, ttl: float, timeout: float) -> None:
    """Keep a prompt's stored blocks in host memory for a time."""
    reply = client.pin(ttl, timeout, **chain)
    pinned = reply["pin"]
    report(
        reply,
        as_json,
        f"pin {pinned['id']}: {pinned['num_blocks']} of {reply['total_blocks']} blocks"
        f" ({reply['reason']}), {format_size(pinned['size_bytes'])}, for {ttl:g} s",
    )


@click.command()
@with_prompt
def why(client: AdminClient, chain: Chain, as_json: bool) -> None:
    """Say where a prompt's chain ends, and whether another namespace holds it."""
    reply = client.explain(**chain)
    report(reply, as_json, *reply["findings"])
