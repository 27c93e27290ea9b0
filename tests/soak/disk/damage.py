"""Ways to damage a folder's files in place. None makes a file longer."""

import os

import numpy as np

from kvstore.tiers.disk.format import BLOCKS_FILE, ENTRY_BYTES, FILES, INDEX_FILE, PAGE

_SECTOR = 512
# In each file. A large block has over a thousand pages, so more would leave none whole.
_TIMES = {BLOCKS_FILE: 100, INDEX_FILE: 30}
_UNITS = {BLOCKS_FILE: PAGE, INDEX_FILE: ENTRY_BYTES}


def flip_bits(folder, rng):
    flipped = 0
    for name, descriptor, size in _files(folder):
        for at in rng.sample(range(size), min(size, _TIMES.get(name, 1))):
            for byte in os.pread(descriptor, 1, at):
                flipped += os.pwrite(descriptor, bytes([byte ^ 1 << rng.randrange(8)]), at)
    return {"bits flipped": flipped}


def swap_pages(folder, rng):
    """And entries of the index. Each is then sound in itself, and in another's place."""
    swapped = 0
    for name, descriptor, size in _files(folder):
        if (unit := _UNITS.get(name)) and size >= 2 * unit:
            for _ in range(_TIMES[name]):
                places = [number * unit for number in rng.sample(range(size // unit), 2)]
                pair = [os.pread(descriptor, unit, at) for at in places]
                for data, at in zip(pair, reversed(places), strict=True):
                    os.pwrite(descriptor, data, at)
                swapped += 1
    return {"pages and entries swapped": swapped}


def cut_files(folder, rng):
    cut, chosen = 0, rng.sample(FILES, rng.randint(1, len(FILES)))
    for name, descriptor, size in _files(folder):
        if size and name in chosen:
            os.ftruncate(descriptor, rng.randrange(size))
            cut += 1
    return {"files cut short": cut}


DAMAGE = (flip_bits, swap_pages, cut_files)


def copy_files(folder):
    return {name: (folder / name).read_bytes() for name in FILES}


def put_back_sectors(folder, older, rng):
    """As if some of the writes since `older` had never left the drive's cache."""
    put_back, choices = 0, np.random.default_rng(rng.getrandbits(64))
    for name, descriptor, size in _files(folder):
        count = min(size, len(older[name])) // _SECTOR
        now, then = (
            np.frombuffer(data, np.uint8, count * _SECTOR).reshape(count, _SECTOR)
            for data in (bytearray(os.pread(descriptor, size, 0)), older[name])
        )
        # Sectors are lost alone, by the page, or in long runs.
        run, share = rng.choice((1, 8, 256)), rng.choice((0.1, 0.5, 0.9))
        is_lost = (choices.random(count // run + 1) < share).repeat(run)[:count]
        is_lost &= (now != then).any(axis=1)
        now[is_lost] = then[is_lost]
        os.pwrite(descriptor, now.tobytes(), 0)
        put_back += int(is_lost.sum())
    return {"older sectors put back": put_back}


def _files(folder):
    for name in FILES:
        with open(folder / name, "r+b", buffering=0) as file:
            yield name, file.fileno(), os.fstat(file.fileno()).st_size
