"""Runs things in turns, since a machine's speed drifts, and sums up their times."""

import gc
import statistics
import timeit
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

# Does the work once, and returns the seconds that count.
Run = Callable[[], float]


@dataclass
class Comparison:
    """Of several ways to reach the limit, the fastest counts. With `size`, figures are rates."""

    path: str
    ours: Run
    limits: Mapping[str, Run]
    size: int | None = None


def measure(
    comparisons: Sequence[Comparison], rounds: int, update: Callable[[int, int], None]
) -> list[dict[str, Any]]:
    seconds: dict[tuple[str, str], list[float]] = defaultdict(list)
    for number in range(rounds + 1):
        for each in comparisons:
            for name, run in {"": each.ours, **each.limits}.items():
                taken = run()
                if number:  # The first round pays for first touches, on every side.
                    seconds[each.path, name].append(taken)
        update(number, rounds)
    results = []
    for each in comparisons:
        ours = _spread(seconds[each.path, ""], each.size)
        figures = {name: _spread(seconds[each.path, name], each.size) for name in each.limits}
        best = min(each.limits, key=lambda name: statistics.median(seconds[each.path, name]))
        results.append(
            {
                "path": each.path,
                "unit": "GB/s" if each.size else "ms",
                "ours": ours,
                "limit": figures[best],
                "limit_is": best,
                "ratio": ours["median"] / figures[best]["median"],
                "all_limits": figures,
            }
        )
    return results


def timed(call: Callable[[], object], repeats: int = 15) -> Run:
    """For work that is too short to time once."""
    # timeit turns the garbage collector off, and real callers run with it on.
    return lambda: statistics.median(timeit.repeat(call, gc.enable, number=1, repeat=repeats))


def _spread(seconds: list[float], size: int | None) -> dict[str, float]:
    values = [size / each / 1e9 if size else each * 1000 for each in seconds]
    return {"median": statistics.median(values), "min": min(values), "max": max(values)}
