"""The process around an LMCache peer: it keeps LMCache off the network, and answers commands.

It prints `ready`, then answers each line on stdin with {"seconds": X} or {"error": "..."}.
"""

import json
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import NoReturn, TextIO

# Each does its work once, and returns the seconds that count.
Commands = Mapping[str, Callable[[], float]]

_TIMEOUT = 120


class Overdue(BaseException):
    """Not an Exception, which LMCache would swallow and report as a miss."""


def answer_commands(
    prepare: Callable[[ExitStack], Commands], timeouts: Mapping[str, int]
) -> NoReturn:
    """Import LMCache no sooner than in `prepare`. `timeouts` go by a command's first word."""
    # By descriptor, so that C++ code and children cannot write among the answers either.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    # An inherited setting could turn on a controller or coordinator, which reach the network.
    for name in [name for name in os.environ if name.startswith("LMCACHE_")]:
        del os.environ[name]
    os.environ.update(LMCACHE_TRACK_USAGE="false", DO_NOT_TRACK="1", LMCACHE_LOG_LEVEL="ERROR")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    status = 0
    try:
        with ExitStack() as stack:
            with _deadline(_TIMEOUT):
                commands = prepare(stack)
            _answer(commands, timeouts, answers)
    except BaseException:
        traceback.print_exc()
        status = 1
    # The keys and children are gone. LMCache's threads would hold up an ordinary exit.
    os._exit(status)


def _answer(commands: Commands, timeouts: Mapping[str, int], answers: TextIO) -> None:
    print("ready", file=answers, flush=True)
    for line in sys.stdin:
        command = line.strip()
        try:
            if command not in commands:
                raise ValueError(f"unknown command {command!r}")
            with _deadline(timeouts.get(command.split()[0], _TIMEOUT)):
                answer = json.dumps({"seconds": commands[command]()})
        except (Exception, Overdue) as error:
            answer = json.dumps({"error": f"{type(error).__name__}: {error}"})
        print(answer, file=answers, flush=True)


@contextmanager
def _deadline(seconds: int) -> Iterator[None]:
    def expire(*_: object) -> None:
        raise Overdue(f"no answer in {seconds} s")

    signal.signal(signal.SIGALRM, expire)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)
