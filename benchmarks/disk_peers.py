"""What the disk tier is held against: fio, and LMCache's local disk back end."""

import json
import os
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from kvstore.tools.bench.rounds import Run

ROOT = Path(__file__).parents[1]
# An engine, a number of threads, and the depth of each.
FIO_SETTINGS = (("psync", 4, 1), ("libaio", 1, 8), ("libaio", 2, 32))


def fio_runs(file: Path, action: str, size: int, block_bytes: int) -> dict[str, Run]:
    """`action` is "write" or "read". After the first write, all overwrite, as a full tier does."""

    def run(engine: str, threads: int, depth: int) -> float:
        options = (
            f"--name=bench --rw={action} --direct=1 --bs={block_bytes} --ioengine={engine}"
            f" --iodepth={depth} --thread --numjobs={threads} --size={size // threads}"
            f" --offset_increment={size // threads} --group_reporting --output-format=json"
        )
        command = ["fio", *options.split(), f"--filename={file.name}"]
        report = subprocess.run(command, cwd=file.parent, stdout=subprocess.PIPE, check=True).stdout
        figures = json.loads(report)["jobs"][0][action]
        if figures["io_bytes"] != size:
            raise RuntimeError(f"fio moved {figures['io_bytes']} of {size} bytes")
        # By its own clock, which leaves out its start.
        return float(size / figures["bw_bytes"])

    with file.open("ab") as opened:
        os.posix_fallocate(opened.fileno(), 0, size)
    return {"{}, {} x depth {}".format(*each): partial(run, *each) for each in FIO_SETTINGS}


class LMCache:
    def __init__(self, process: subprocess.Popen[str]) -> None:
        assert process.stdin and process.stdout
        self._commands, self._replies = process.stdin, process.stdout
        if self._replies.readline().strip() != "ready":
            raise RuntimeError("LMCache did not start")

    def run(self, action: str, setting: str) -> float:
        print(action, setting, file=self._commands, flush=True)
        reply = json.loads(self._replies.readline())
        if "error" in reply:
            raise RuntimeError(f"LMCache, {action} {setting}: {reply['error']}")
        return float(reply["seconds"])


@contextmanager
def start_lmcache(folder: Path, size: int, settings: Sequence[str]) -> Iterator[LMCache]:
    """lmcache_disk.py says what a setting is."""
    program = [ROOT / "scripts/lmcache-python", ROOT / "benchmarks/lmcache_disk.py"]
    command, pipe = [*map(str, (*program, folder, size)), *settings], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:
        yield LMCache(process)
