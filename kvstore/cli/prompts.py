"""`lookup`, `prefetch` and `why`."""

from collections.abc import Callable
from dataclasses import asdict
from operator import itemgetter
from typing import Any

import click

from kvstore.cli.fleet import Answer, Fleet, Node, NotHereError, ask
from kvstore.cli.fleet_report import node_table, replies, report_nodes
from kvstore.cli.options import fetch_timeout_option
from kvstore.cli.output import complain, progress_bar, report
from kvstore.cli.prompt_options import GivenPrompt, PromptOn, with_prompt
from kvstore.client.admin_client import Reply
from kvstore.core.errors import KVStoreError, NotFoundError
from kvstore.core.mode import Mode

_TOKENS_BEFORE_THE_END = 24
_IS_OFF = "the mode is off, so every prompt misses: run `kvstore mode on` to use the cache"


@click.command()
@with_prompt
def lookup(fleet: Fleet, prompt_on: PromptOn, as_json: bool) -> None:
    """Count how many of a prompt's leading blocks are cached, and in which tiers.

    Give the prompt as --request, --tokens, --keys or --text. Nothing is loaded or pinned.
    """

    def look_up(node: Node) -> Reply:
        found = node.client.lookup(**prompt_on(node).chain)
        return asdict(found) | {"num_tokens": found.num_tokens}

    if not fleet.is_one_node:
        answers = _ask_all(fleet, lambda node: look_up(node) | {"mode": node.status["mode"]})
        _report_lookups(answers, as_json)
        return
    found = look_up(fleet.nodes[0])
    stored = found["num_blocks"]
    is_off = not stored and fleet.client.status()["mode"] == Mode.OFF
    on_disk = f" {found['disk_blocks']} on disk," if found["disk_blocks"] else ""
    below = ", disk or Redis" if on_disk else " or Redis"
    report(
        found,
        as_json,
        f"{stored} of {found['total_blocks']} blocks are stored ({found['num_tokens']} tokens)",
        f"leading blocks: {found['device_blocks']} on the device, {found['host_blocks']} in host"
        f" memory,{on_disk} {stored} in host memory{below}",
        *[f"the prompt is shorter than one block of {found['block_size']} tokens"]
        * (not found["total_blocks"]),
        *[_IS_OFF] * is_off,
    )
    if is_off and as_json:
        complain("warning", _IS_OFF)


def _ask_all(fleet: Fleet, question: Callable[[Node], Reply]) -> list[Answer]:
    def unless_unknown(node: Node) -> Reply:
        try:
            return question(node)
        except NotFoundError as error:
            raise NotHereError(str(error)) from None

    return ask(fleet.nodes, unless_unknown)


def _report_lookups(answers: list[Answer], as_json: bool) -> None:
    def row(found: Reply) -> list[object]:
        stored = f"{found['num_blocks']} of {found['total_blocks']}"
        return [stored, *(found[f"{tier}_blocks"] for tier in ("device", "host", "disk"))]

    whole = sum(0 < each["num_blocks"] == each["total_blocks"] for each in replies(answers))
    report_nodes(
        answers,
        as_json,
        node_table(["stored", "device", "host", "disk"], answers, row),
        f"{whole} of {len(answers)} nodes can load every block",
        *(f"{each.node}: {_IS_OFF}" for each in answers if each.reply.get("mode") == Mode.OFF),
    )


@click.command()
@click.option(
    "--tier",
    type=click.Choice(["host", "device"]),
    default="host",
    show_default=True,
    help="Where to load the blocks: host memory, or the engine's GPU (device).",
)
@click.option(
    "--priority",
    type=int,
    default=0,
    show_default=True,
    metavar="N",
    help="Prefetches with a lower number go first.",
)
@fetch_timeout_option
@with_prompt
def prefetch(fleet: Fleet, prompt_on: PromptOn, as_json: bool, **options: Any) -> None:
    """Load a prompt's stored blocks into host memory or an engine's GPU.

    Give the prompt as --request, --tokens, --keys or --text.
    """
    job = fleet.client.prefetch(**prompt_on(fleet.nodes[0]).chain, **options)
    if not as_json:
        with progress_bar("prefetching", "blocks") as update:
            for state in job.progress():
                update(state.num_blocks, state.total_blocks)
    done = job.result()
    report(
        asdict(done) | {"num_tokens": done.num_tokens},
        as_json,
        f"{done.num_blocks} of {done.total_blocks} blocks are in the {done.tier} tier"
        f" ({done.reason}): {done.from_device} from the device, {done.from_host} from host memory,"
        f" {done.from_disk} from disk, {done.from_redis} from Redis",
        *([f"they did not reach the device: {done.detail}"] if done.detail else []),
    )


@click.command()
@with_prompt
def why(fleet: Fleet, prompt_on: PromptOn, as_json: bool) -> None:
    """Explain a miss: where a prompt's cached prefix ends, and whether another namespace has it.

    Give the prompt as --request, --tokens, --keys or --text. With --engine-url, --tokenizer or
    --text, this also shows the text at which the miss begins.
    """

    def explain(node: Node) -> Reply:
        prompt = prompt_on(node)
        reply = node.client.explain(**prompt.chain)
        try:
            if text := _text_at_the_end(prompt, reply["chains"]):
                reply["text"] = text
        except (KVStoreError, ValueError) as error:
            complain("warning", f"cannot show the text: {error}")
        return reply

    if fleet.is_one_node:
        reply = explain(fleet.nodes[0])
        report(reply, as_json, *_findings(reply))
        return
    answers, lines = _ask_all(fleet, explain), []
    for answer in answers:
        if not answer.error:
            lines += [f"{answer.node}:", *(f"  {line}" for line in _findings(answer.reply))]
    report_nodes(answers, as_json, *lines)


def _findings(reply: Reply) -> list[str]:
    (end, *others), lines = reply["findings"], []
    if text := reply.get("text"):
        lines += [f'  stored up to: "{text["stored"]}"'] if text["stored"] else []
        lines += [f'  first missing: "{text["missing"]}"']
    return [end, *lines, *others]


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
