"""The commands that are about one prompt."""

from dataclasses import asdict
from operator import itemgetter
from typing import Any

import click

from kvstore.cli.options import duration_option
from kvstore.cli.output import progress_bar, report
from kvstore.cli.prompt_options import GivenPrompt, with_prompt
from kvstore.client.admin_client import AdminClient
from kvstore.core.errors import KVStoreError
from kvstore.core.text import format_size, printable

_TOKENS_BEFORE_THE_END = 24

_timeout = duration_option("--timeout", "30s", "How long to fetch for.")


@click.command()
@with_prompt
def lookup(client: AdminClient, prompt: GivenPrompt, as_json: bool) -> None:
    """Count a prompt's leading blocks on the device, in host memory, on disk and in Redis."""
    found = client.lookup(**prompt.chain)
    on_disk = f" {found.disk_blocks} on disk," if found.disk_blocks else ""
    report(
        asdict(found) | {"num_tokens": found.num_tokens},
        as_json,
        f"{found.num_blocks} of {found.total_blocks} blocks are stored ({found.num_tokens} tokens)",
        f"leading blocks: {found.device_blocks} on the device, {found.host_blocks} in host memory,"
        f"{on_disk} {found.num_blocks} in host memory{' or below' if on_disk else ' or Redis'}",
    )


@click.command()
@click.option("--tier", type=click.Choice(["host", "device"]), default="host", show_default=True)
@click.option("--priority", type=int, default=0, help="Lower goes first.")
@_timeout
@with_prompt
def prefetch(client: AdminClient, prompt: GivenPrompt, as_json: bool, **options: Any) -> None:
    """Bring a prompt's blocks to the host tier or to an engine's device pool."""
    job = client.prefetch(**prompt.chain, **options)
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
        f" {done.from_disk} from disk, {done.from_redis} from Redis",
        *([f"they did not reach the device: {done.detail}"] if done.detail else []),
    )


@click.command()
@duration_option("--ttl", "1h", "The pin's lifetime.")
@_timeout
@with_prompt
def pin(
    client: AdminClient, prompt: GivenPrompt, as_json: bool, ttl: float, timeout: float
) -> None:
    """Keep a prompt's stored blocks in host memory for a time."""
    reply = client.pin(ttl, timeout, **prompt.chain)
    pinned = reply["pin"]
    report(
        reply,
        as_json,
        f"pin {pinned['id']}: {pinned['num_blocks']} of {reply['total_blocks']} blocks"
        f" ({reply['reason']}), {format_size(pinned['size_bytes'])}, for {ttl:g} s",
    )


@click.command()
@with_prompt
def why(client: AdminClient, prompt: GivenPrompt, as_json: bool) -> None:
    """Say where a prompt's chain ends, and whether another namespace holds it."""
    reply = client.explain(**prompt.chain)
    (end, *others), lines = reply["findings"], []
    try:
        if text := _text_at_the_end(prompt, reply["chains"]):
            reply["text"] = text
            lines += [f'  stored up to: "{text["stored"]}"'] if text["stored"] else []
            lines += [f'  first missing: "{text["missing"]}"']
    except (KVStoreError, ValueError) as error:
        click.echo(f"warning: cannot show the text: {printable(str(error))}", err=True)
    report(reply, as_json, end, *lines, *others)


def _text_at_the_end(prompt: GivenPrompt, chains: list[dict[str, Any]]) -> dict[str, str] | None:
    """The last stored tokens, and the whole of the next block: a change can be anywhere in it."""
    shortest = min(chains, key=itemgetter("num_blocks"))
    token_ids = prompt.chain["token_ids"]
    if shortest["num_blocks"] == shortest["total_blocks"] or not (token_ids and prompt.detokenize):
        return None
    end = shortest["num_blocks"] * shortest["block_size"]
    stored = token_ids[max(end - _TOKENS_BEFORE_THE_END, 0) : end]
    return {
        "stored": prompt.detokenize(stored) if stored else "",
        "missing": prompt.detokenize(token_ids[end : end + shortest["block_size"]]),
    }
