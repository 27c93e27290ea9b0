"""Checks of the disk tier's folders, each with what to do about it. They change nothing."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from kvstore.config import CacheConfig
from kvstore.core.checks import Check, result
from kvstore.core.errors import ConfigError
from kvstore.core.text import format_size
from kvstore.tiers.disk import limits
from kvstore.tiers.disk.folder import IN_USE, Refusal, check_contents, is_locked, mount_point

_USUAL_BLOCK = 256 << 10
_IN_MEMORY = ("tmpfs", "ramfs")


def check_disk(config: CacheConfig, is_serving: bool) -> Iterator[Check]:
    """A service that `is_serving` holds the folders' locks itself."""
    if not config.disk_size:
        return
    share, by_device = config.disk_size // len(config.disk_path), dict[int, list[Path]]()
    for path in config.disk_path:
        try:
            existing = next(filter(os.path.lexists, (path, *path.parents)))
            _check_usable(path, existing, is_serving)
            by_device.setdefault(existing.stat().st_dev, []).append(path)
            yield _check_room(existing, by_device[existing.stat().st_dev], share)
        except ConfigError as error:
            yield result("disk", str(error), "Correct it, and run this again.", "error")
        except OSError as error:
            yield result("disk", f"{path}: {error.strerror}", "Check the drive.", "error")
    most, wanted = limits.most_blocks(config), config.disk_size // _USUAL_BLOCK
    finding = (
        f"a disk full of {format_size(_USUAL_BLOCK)} blocks needs"
        f" {format_size(wanted * limits.MEMORY_A_BLOCK)} of memory"
    )
    tight = f"Only {most} blocks will be kept: lower host_memory, or raise the memory limit."
    yield result("disk index", finding, tight if most < wanted else "")


def _check_usable(path: Path, existing: Path, is_serving: bool) -> None:
    if not existing.is_dir():
        raise Refusal(path, f"cannot be used as a folder: {str(existing)!r} is not one")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise Refusal(path, f"cannot be written by user {os.geteuid()}")
    if existing == path:
        check_contents(path)
        directory = os.open(path, os.O_RDONLY)
        try:
            if not is_serving and is_locked(directory):
                raise Refusal(path, IN_USE)
        finally:
            os.close(directory)


def _check_room(existing: Path, neighbours: list[Path], share: int) -> Check:
    """`neighbours` are the folders so far on one file system, this one last."""
    files = (each for folder in neighbours for each in folder.glob("kvstore-v*"))
    room = shutil.disk_usage(existing).free + sum(each.stat().st_blocks * 512 for each in files)
    kind, wanted = _file_system(existing), share * len(neighbours)
    finding = (
        f"{neighbours[-1]} takes up to {format_size(share)} on {kind},"
        f" which has room for {format_size(room)}"
    )
    advice = ""
    if kind in _IN_MEMORY:
        advice = "That is memory, which a reboot empties: name a folder on a drive."
    elif room < wanted:
        advice = "Lower disk_size, or free some space. Until then, fewer blocks are kept."
    elif len(neighbours) > 1:
        advice = f"It shares a drive with {neighbours[0]}, so it adds no speed: name one of them."
    return result("disk", finding, advice)


def _file_system(path: Path) -> str:
    point = str(mount_point(path)).replace(" ", r"\040")
    mounts = map(str.split, os.fsdecode(Path("/proc/self/mounts").read_bytes()).splitlines())
    return {each[1]: each[2] for each in mounts}.get(point, "its file system")
