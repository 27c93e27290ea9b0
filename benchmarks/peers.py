"""kvstore beside LMCache, in turns, with the same threads. `make bench-peers` runs it."""

import json
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import torch

from kvstore.tools.bench.lookups import HITS, Lookups
from kvstore.tools.bench.paths import own_corner
from kvstore.tools.bench.rig import Rig
from kvstore.tools.bench.rounds import Comparison, Run, measure, timed
from kvstore.tools.local_redis import find_redis, free_port, start_redis

ROOT = Path(__file__).parents[1]
SIZE, BLOCK, ROUNDS, THREADS = 512 << 20, 2 << 20, 7, 2


class Peer:
    def __init__(self, backend: str, port: int) -> None:
        program = [str(ROOT / "scripts/lmcache-python"), str(ROOT / "benchmarks/lmcache_peer.py")]
        options = [*backend.split(), "--redis-port", str(port), "--threads", str(THREADS)]
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(program + options, stdin=pipe, stdout=pipe, text=True)
        assert self._process.stdin and self._process.stdout
        self._commands, self._replies = self._process.stdin, self._process.stdout
        if self._replies.readline().strip() != "ready":
            raise RuntimeError(f"LMCache's {backend} back end did not start")

    def run(self, command: str, repeats: int = 1) -> float:
        times: list[float] = []
        while len(times) < repeats:
            print(command, file=self._commands, flush=True)
            reply = json.loads(self._replies.readline())
            if "seconds" in reply:
                times.append(reply["seconds"])
            elif not reply["error"].startswith("Overdue"):  # A call that hangs is not counted.
                raise RuntimeError(f"LMCache, {command}: {reply['error']}")
        return sorted(times)[repeats // 2]

    def close(self) -> None:
        self._commands.close()
        self._process.wait(60)


def median_of_five(run: Callable[[str], float], hit: str) -> float:
    return statistics.median(run(hit) for _ in range(5))


def compare(stack: ExitStack, port: int, remote: bool) -> list[Comparison]:
    settings = partial(own_corner, f"redis://127.0.0.1:{port}") if remote else dict
    rig = stack.enter_context(closing(Rig(SIZE, BLOCK, "cpu", **settings())))
    lookups = Lookups(stack, **settings())
    forgetful = Lookups(stack, max_remembered_keys=1, **settings())
    backends = ("redis", "resp", "resp --chunk-tokens 256") if remote else ("local", "server")
    peers = {name: stack.enter_context(closing(Peer(name, port))) for name in backends}

    def theirs(command: str, names: Sequence[str] = backends) -> dict[str, Run]:
        repeats = 5 if command.startswith("lookup") else 1
        return {name: partial(peers[name].run, command, repeats) for name in names}

    def ways(hit: str) -> dict[str, Run]:
        return {
            "from a router": partial(median_of_five, lookups.as_router, hit),
            "never seen before": partial(median_of_five, forgetful.as_router, hit),
            "from an engine's keys": timed(partial(lookups.by_keys, hit), 5),
            "from an engine's tokens": timed(partial(lookups.by_tokens, hit), 5),
        }

    tier = "Redis" if remote else "host"
    return [
        Comparison(f"device to {tier}", rig.save, theirs("store"), SIZE),
        Comparison(f"{tier} to device", partial(rig.load, remote), theirs("load"), SIZE),
        *(
            Comparison(
                f"lookup in {tier}, {hit}, {way}",
                ours,
                theirs(f"lookup {hit}", backends if remote else ("server",)),
            )
            for hit in (HITS if remote else ["full"])
            for way, ours in ways(hit).items()
        ),
    ]


def main() -> None:
    torch.set_num_threads(THREADS)
    with tempfile.TemporaryDirectory() as directory:
        port = free_port()
        redis = start_redis(find_redis() or "redis-server", port, directory)
        try:
            for remote in (False, True):
                with ExitStack() as stack:
                    rows = measure(compare(stack, port, remote), ROUNDS, lambda *_: None)
                for row in rows:
                    ours = "{median:.2f} ({min:.2f}-{max:.2f})".format(**row["ours"])
                    each = ", ".join(f"{k} {v['median']:.2f}" for k, v in row["all_limits"].items())
                    faster = row["ratio"] if row["unit"] == "GB/s" else 1 / row["ratio"]
                    print(f"{row['path']}: {ours} {row['unit']}; LMCache {each}; {faster:.2f}x")
        finally:
            redis.kill()
            redis.wait()


if __name__ == "__main__":
    main()
