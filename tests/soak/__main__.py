"""Run engines and services under faults, and exit with 1 if a target is missed."""

import argparse
import json
import os
import signal
import sys
import time
from pathlib import Path

from soak.plan import TOPOLOGIES, Plan
from soak.report import render, summarize
from soak.run import run
from soak.schedule import NAMES


def read_plan():
    parser = argparse.ArgumentParser(
        "soak", description=__doc__, argument_default=argparse.SUPPRESS
    )
    add = parser.add_argument
    add("--seed", type=int, help="decides the faults, their order and the requests")
    add("--reads", type=int, help="the least blocks to read from host memory and below")
    add("--faults", type=int, help="the least faults, shared among the topologies")
    add("--seconds", type=float, help="when to stop, even if short of those counts")
    add("--topologies", nargs="+", choices=TOPOLOGIES)
    add("--only", nargs="+", choices=NAMES, metavar="FAULT", help=", ".join(NAMES))
    add("--short", action="store_true", help="each fault once and briefly, as in `make test`")
    add("--no-checksum", dest="checksum", action="store_false", help="the run must then fail")
    add("--service-nice", type=int, help="run the services under `nice`: below 0 needs root")
    add("--json", action="store_true", default=False)
    given = vars(parser.parse_args())
    as_json = given.pop("json")
    counts = {"reads": 2000, "faults": 1} if "short" in given else {}
    return Plan(**counts | given), as_json


def main():
    plan, as_json = read_plan()
    os.environ["PATH"] += os.pathsep + str(Path(__file__).parents[2] / ".tools" / "bin")
    for variable in [name for name in os.environ if name.startswith("KVSTORE_")]:
        del os.environ[variable]
    # Through the `with` blocks, so that no server is left behind.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    started = time.monotonic()
    journal = run(plan, say=lambda line: print(line, file=sys.stderr, flush=True))
    report = summarize(plan, journal, time.monotonic() - started)
    print(json.dumps(report, indent=2) if as_json else render(plan, report))
    sys.exit(1 if report["missed"] else 0)


main()
