"""All that a run has seen."""

import threading
from collections import Counter
from typing import NamedTuple


class Overrun(NamedTuple):
    worker: str
    call: str
    started: float
    due: float
    ended: float
    service: str | None


class Split(NamedTuple):
    """A request for which an engine's ranks got different hits."""

    hits: tuple[int, int]
    started: float
    ended: float
    service: str


class Journal:
    """Times are on the monotonic clock, which all processes share."""

    def __init__(self):
        self._lock = threading.Lock()
        self.counts, self.effects = Counter(), Counter()
        self.wrong, self.errors, self.stalls = [], [], []
        self.overruns, self.splits, self.hangs = {}, [], []
        # What a neighbour cost the bystander.
        self.losses = []
        # (process, start, end).
        self.pauses, self.kills = [], []
        # (fault, start) and (fault, seconds).
        self.faults, self.resumes = [], []
        # By process: what it holds at the end, less what it held before the first fault.
        self.growth = {}
        self.pins = Counter()
        # The most bytes that one service's folders were seen to take.
        self.most_on_disk = 0

    @property
    def reads(self):
        """A hit in the device pool moves no bytes, so it does not count."""
        return self.counts["host"] + self.counts["disk"] + self.counts["remote"]

    @property
    def is_hopeless(self):
        """Going on would only bury the first failure."""
        return bool(self.wrong or self.hangs)

    def record(self, worker, kind, *body):
        with self._lock:
            if kind == "counts":
                self.counts.update(*body)
            elif kind == "overrun":
                overrun = Overrun(worker, *body)
                self.overruns[worker, overrun.started] = overrun
            elif kind == "stall":
                self.stalls.append(body)
            elif kind == "split":
                self.splits.append(Split(*body))
            elif kind == "hang":
                self.hangs.append(f"{worker}: {body[0]}")
            elif kind == "wrong":
                self.wrong += [f"{worker}: block {key}" for key in body[0]]
            else:
                self.errors.append(f"{worker}: {body[0]}")
