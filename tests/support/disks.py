"""A disk tier in the test's own process, and what can go wrong with its files."""

import asyncio
import mmap
import os
import random
import threading
from contextlib import asynccontextmanager, closing

import kvstore
from kvstore.core.namespace import Namespace
from kvstore.core.stats import Stats
from kvstore.core.tiers import Interrupt, Outgoing, serve_all
from kvstore.core.turns import Place
from kvstore.tiers.disk.format import BLOCKS_FILE, PAGE
from kvstore.tiers.disk.tier import DiskTier
from support.servers import wait_until


def outgoing(keys, data, parent=None, promising=False, tenant=b""):
    tenants = [tenant] * len(keys) if tenant else ()
    return Outgoing(keys, data, [parent, *keys[:-1]], lambda _: promising, tenants)


def damage_blocks(folder):
    """Changes a byte of every page."""
    with open(folder / BLOCKS_FILE, "r+b") as file, mmap.mmap(file.fileno(), 0) as pages:
        for at in range(100, len(pages), PAGE):
            pages[at] ^= 0xFF


def bytes_in(folder):
    """By the files' lengths, or by what the file system gave them if that is more."""
    found = [each.stat() for each in (folder, *folder.iterdir())]
    return max(sum(each.st_size for each in found), sum(each.st_blocks * 512 for each in found))


def namespace_of(block_bytes, model="m"):
    fields = {"block_size": "1", "hash_algo": "xxhash", "hash_seed": "", "model": model}
    return Namespace(fields | {"block_bytes": str(block_bytes)})


class Chain:
    """Blocks whose bytes follow from their keys."""

    def __init__(self, name, length, block_bytes=PAGE, tenant=b""):
        self.namespace, self.tenant = namespace_of(block_bytes), tenant
        self.keys = [(name << 32 | at).to_bytes(16) for at in range(length)]
        self.data = [random.Random(key).randbytes(block_bytes) for key in self.keys]

    async def write(self, tier, start=0, stop=None, promising=False):
        data = list(map(memoryview, self.data[start:stop]))
        parent = self.keys[start - 1] if start else None
        return await tier.write(
            self.namespace, outgoing(self.keys[start:stop], data, parent, promising, self.tenant)
        )

    async def held(self, tier):
        return [
            at for at, has in enumerate(await tier.has(self.namespace, self.keys, Place())) if has
        ]

    async def read(self, tier, judge=serve_all):
        """The positions of the blocks that it gives back. A wrong byte fails."""
        into, reports = [memoryview(mmap.mmap(-1, len(each))) for each in self.data], {}
        await tier.read(self.namespace, self.keys, into, reports.__setitem__, Interrupt(), judge)
        sound = sorted(at for at, is_sound in reports.items() if is_sound)
        assert all(into[at] == self.data[at] for at in sound)
        return sound


@asynccontextmanager
async def open_disk(folders, size="1MiB", wait=True, **settings):
    config = kvstore.CacheConfig(disk_path=folders, disk_size=size, **settings)
    with closing(DiskTier(config, stats := Stats())) as tier:
        tier.counts = stats.disk
        if wait:
            await until(lambda: all(x["state"] != "loading" for x in tier.status()["drives"]))
        yield tier


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


class Fault:
    """Makes one of os's calls on a folder's files hang or fail, until `end`."""

    def __init__(self, monkeypatch, call, folder, error=None):
        self._ended, self.calls, real = threading.Event(), 0, getattr(os, call)

        def faulty(descriptor, *arguments):
            is_ours = os.readlink(f"/proc/self/fd/{descriptor}").startswith(f"{folder}/")
            if is_ours and not self._ended.is_set():
                self.calls += 1
                if error:
                    raise OSError(error, os.strerror(error))
                self._ended.wait(60)
            return real(descriptor, *arguments)

        monkeypatch.setattr(os, call, faulty)

    def end(self):
        self._ended.set()


def wait_for_disk(service, state="up"):
    wait_until(
        lambda: {each["state"] for each in service.status()["disk_health"]["drives"]} == {state}
    )
