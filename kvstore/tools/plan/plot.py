"""Draws a plan's curves."""

import warnings
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, PercentFormatter

from kvstore.core.text import format_size
from kvstore.tools.plan.replay import NAMES
from kvstore.tools.plan.report import LOWER_TIERS

# With markers, since one capacity makes no line.
_STYLES = ("s:", "^--", "D-.")


def check_target(path: str) -> None:
    """Before the replay, which takes a while."""
    if Path(path).suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"--plot needs a name that ends in .png, .svg or .pdf, not {path}")
    if not Path(path).parent.is_dir():
        raise ValueError(f"--plot: there is no folder {Path(path).parent}")


def draw(plan: dict[str, Any], title: str, path: str) -> None:
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    results = sorted(plan["results"], key=lambda row: row["blocks"])
    for number, policy in enumerate(NAMES):
        rows = [row for row in results if row["policy"] == policy]
        sizes, color = [row["blocks"] for row in rows], f"C{number}"
        axes.plot(sizes, [row["hit_rate"] for row in rows], "o-", color=color, label=policy)
        for (field, tiers), style in zip(LOWER_TIERS.items(), _STYLES, strict=True):
            if policy == "default" and field in rows[0]:
                rates = [row[field] for row in rows]
                axes.plot(sizes, rates, style, color=color, label=f"default, with {tiers}")
    in_bytes = "host_bytes" in rows[0]
    axes.set_xscale("log")
    axes.set_xticks(
        sizes, [format_size(r["host_bytes"]) if in_bytes else f"{r['blocks']:,}" for r in rows]
    )
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.set_xlabel("host memory" if in_bytes else "capacity in blocks")
    axes.set_ylabel("hit rate")
    axes.set_ylim(bottom=0)
    axes.set_title(title, parse_math=False)
    axes.grid(alpha=0.3)
    axes.legend()
    with rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # A file may be named in any script.
        figure.savefig(path)
