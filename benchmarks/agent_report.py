"""The figures of a replay, as a table and as a plot."""

import itertools
import statistics
from dataclasses import astuple, dataclass
from pathlib import Path

from agent_fleet import Hit
from agent_replay import Sent
from matplotlib import rc_context
from matplotlib.figure import Figure

COLUMNS = {
    "Prompt tokens computed": "{:,.0f}",
    "Median TTFT, ms": "{:.0f}",
    "90th percentile, ms": "{:.0f}",
    "Returning turns on the device": "{:.1%}",
}


@dataclass(frozen=True)
class Figures:
    computed_tokens: int
    median_ms: float
    ninetieth_ms: float
    on_device: float


def summarize(turns: list[tuple[Sent, Hit]]) -> Figures:
    computed = sum(
        sent.prompt_tokens - hit.device_tokens - hit.loaded_tokens for sent, hit in turns
    )
    deciles = statistics.quantiles([1000 * sent.first_token_seconds for sent, _ in turns], n=10)
    # Redis holds every block, so no returning turn is left out. One missing block is a miss.
    on_device = [
        hit.device_tokens >= sent.reusable_tokens for sent, hit in turns if sent.reusable_tokens
    ]
    return Figures(computed, deciles[4], deciles[8], statistics.fmean(on_device or [0]))


def describe_routing(turns: list[tuple[Sent, Hit]]) -> str:
    first = sum(hit.engine == 0 for _, hit in turns)
    places = itertools.pairwise((sent.agent, hit.engine) for sent, hit in turns)
    moved = sum(before[0] == after[0] and before != after for before, after in places)
    return f"the engines took {first} and {len(turns) - first} turns, and {moved} changed engine"


def print_table(results: dict[str, Figures]) -> None:
    print("| |", " | ".join(COLUMNS), "|")
    print("|---" * (len(COLUMNS) + 1) + "|")
    for name, figures in results.items():
        print(f"| {name} |", " | ".join(map(str.format, COLUMNS.values(), astuple(figures))), "|")


def draw(results: dict[str, Figures], path: Path) -> None:
    figure = Figure(figsize=(11, 0.9 + 0.35 * len(results)), layout="constrained")
    panels = figure.subplots(1, len(COLUMNS), sharey=True)
    columns = zip(*map(astuple, results.values()), strict=True)
    colors = ["C0" if "kvstore" in name else "C7" for name in results]
    for axes, (title, form), values in zip(panels, COLUMNS.items(), columns, strict=True):
        bars = axes.barh(list(results), values, color=colors)
        axes.bar_label(bars, list(map(form.format, values)), padding=3)
        axes.set_title(title, loc="left", fontsize=10)
        axes.margins(x=0.35)
        axes.set_xticks([])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
