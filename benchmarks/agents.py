"""Agents' conversations through vllm-router and two engines. Run it with `make bench-agents`."""

import math
import tempfile
from contextlib import ExitStack
from pathlib import Path

import agent_traces
import click
from agent_caches import KVStore, KVStoreForAgents, LMCache, NoCache
from agent_fleet import Fleet, Sizes
from agent_replay import BLOCK_TOKENS, Scale, replay
from agent_report import describe_routing, draw, print_table, summarize
from agent_traces import Turn

# Each cache's runs: a name, and how wrong `return_in` is, or None to send none.
RUNS: dict[str, tuple[type[NoCache], dict[str, float | None]]] = {
    "none": (NoCache, {"Plain vLLM": None}),
    "lmcache": (LMCache, {"LMCache": None}),
    "kvstore": (KVStore, {"kvstore": None, "kvstore, return_in": 0.7}),
    "kvstore-share-1": (
        KVStoreForAgents,
        {"kvstore, return_in, share 1": 0.7, "kvstore, exact return_in, share 1": 0.0},
    ),
}
# The positions that the model has.
MODEL_TOKENS = 32768
# The conversations start within this share of `--minutes`.
RAMP = 0.2
COUNT, AMOUNT = click.IntRange(1), click.FloatRange(0, min_open=True)


def choose(traces: list[Path], count: int, seconds: float) -> list[list[Turn]]:
    """The first `seconds` of the first `count` conversations."""
    try:
        whole = agent_traces.read(traces) if traces else map(agent_traces.generate, range(count))
    except ValueError as error:
        raise click.ClickException(str(error)) from None
    return [[turn for turn in turns if turn.seconds <= seconds] for turns in whole][:count]


def size(conversations: list[list[Turn]], scale: Scale, device: int, host: int) -> Sizes:
    turns = [turn for each in conversations for turn in each]
    if len(turns) == len(conversations):
        raise click.ClickException("no conversation has a second turn: raise --minutes")
    longest = max(scale.prompt_tokens(turn) + scale.answer_tokens(turn) for turn in turns)
    if not 2 * BLOCK_TOKENS <= longest <= MODEL_TOKENS:
        raise click.ClickException(
            f"the longest request scales to {longest:,} tokens, and must have from"
            f" {2 * BLOCK_TOKENS} to {MODEL_TOKENS:,}: change --token-scale"
        )
    device, host = (each // scale.tokens // BLOCK_TOKENS * BLOCK_TOKENS for each in (device, host))
    if min(device, host) < longest:
        raise click.ClickException(
            "--device-tokens and --host-tokens must each hold the longest request:"
            f" give {(longest + BLOCK_TOKENS) * scale.tokens} or more"
        )
    print(f"{len(conversations)} conversations, {len(turns)} turns. Scaled, the longest has")
    print(f"{longest:,} tokens, a device holds {device:,} and a node's host memory {host:,}.")
    return Sizes(device, host, longest)


@click.command(context_settings={"show_default": True})
@click.argument("traces", nargs=-1, type=click.Path(exists=True, path_type=Path))
@click.option("--agents", type=COUNT, default=32, help="Conversations at once.")
@click.option("--minutes", type=AMOUNT, default=8, help="How much of each to replay.")
@click.option("--device-tokens", type=COUNT, default=430_000, help="An engine's own cache.")
@click.option("--host-tokens", type=COUNT, default=1_000_000, help="A node's host memory.")
@click.option("--token-scale", type=COUNT, default=64, help="Divides every count of tokens.")
@click.option("--time-scale", type=AMOUNT, default=6, help="Divides every wait.")
@click.option("--cache", "caches", type=click.Choice(RUNS), multiple=True, default=list(RUNS))
@click.option(
    "--plot",
    type=click.Path(dir_okay=False, path_type=Path),
    default=Path(tempfile.gettempdir(), "agents.svg"),
)
def main(
    traces: tuple[Path, ...],
    agents: int,
    minutes: float,
    device_tokens: int,
    host_tokens: int,
    token_scale: int,
    time_scale: float,
    caches: tuple[str, ...],
    plot: Path,
) -> None:
    """Replay TRACES, which are files or folders, or else generated conversations."""
    if not plot.parent.is_dir() or plot.suffix not in (".svg", ".png", ".pdf"):
        raise click.ClickException("--plot is an .svg, .png or .pdf file in a folder that exists")
    if not math.isfinite(minutes + time_scale):
        raise click.ClickException("--minutes and --time-scale are finite numbers")
    scale, seconds = Scale(token_scale, time_scale), 60 * minutes
    conversations = choose(list(traces), agents, seconds)
    sizes = size(conversations, scale, device_tokens, host_tokens)
    results = {}
    for cache, runs in (RUNS[name] for name in caches):
        with ExitStack() as stack:
            fleet = Fleet(stack, cache, sizes)
            for name, error in runs.items():
                with fleet.router() as router:
                    sent = replay(router, conversations, scale, RAMP * seconds, error)
                hits = fleet.hits()
                turns = [(each, hits[each.request_id]) for each in sent]
                results[name] = summarize(turns)
                print(f"{name}: {describe_routing(turns)}", flush=True)
    total = sum(each.prompt_tokens for each in sent)
    least = total - sum(each.reusable_tokens for each in sent)
    print(f"Of {total:,} prompt tokens, a perfect cache computes {least:,}.")
    print_table(results)
    draw(results, plot)
    print(f"The plot is in {plot}")


if __name__ == "__main__":
    main()
