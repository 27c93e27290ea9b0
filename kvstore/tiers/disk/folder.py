"""A folder that one service has claimed, and its open files. Every call may block."""

import ctypes
import errno
import fcntl
import os
import random
import stat
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path

from kvstore.core.errors import ConfigError
from kvstore.tiers.disk import format
from kvstore.tiers.disk.format import PAGE

# A service that is being replaced may need a moment to exit.
LOCK_PATIENCE = 2.0
IN_USE = (
    "is in use by another kvstore service, which may be an engine's private one: stop that, or"
    " give each service a folder of its own"
)
_WRONG_PATH = (
    errno.EACCES,
    errno.EPERM,
    errno.ENOTDIR,
    errno.ELOOP,
    errno.ENAMETOOLONG,
)
# We leave this much of a file system free, or a twentieth of a small one.
_MOST_LEFT_FREE = 1 << 30
# FALLOC_FL_KEEP_SIZE and FALLOC_FL_PUNCH_HOLE, which `os` has no call for.
_PUNCH_HOLE = 3


class Refusal(ConfigError):
    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"disk_path {str(path)!r} {cause}")
        self.cause = cause


class Folder:
    """Raises Refusal for a folder that is not ours to use, and OSError for a drive's fault."""

    def __init__(self, path: Path, create: bool) -> None:
        self.path = path
        with ExitStack() as stack:
            try:
                if create:
                    os.makedirs(path, 0o700, exist_ok=True)
                self._directory = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
                stack.callback(os.close, self._directory)
                self._lock()
                check_contents(path)
                self._descriptors = [self._open(name, 0, stack) for name in format.FILES]
            except OSError as error:
                if error.errno == errno.EEXIST:
                    raise Refusal(path, "is a file or a broken link, and not a folder") from None
                if error.errno in _WRONG_PATH:
                    raise Refusal(path, f"cannot be used as a folder: {error.strerror}") from None
                raise
            self._buffered, self.index, self.descriptions, self.lessons = self._descriptors
            try:
                self.blocks = self._open(format.BLOCKS_FILE, os.O_DIRECT, stack)
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
                self.blocks = self._buffered
            self.is_direct = self.blocks != self._buffered
            self.close = stack.pop_all().close

    def check_in_place(self) -> None:
        """Open files outlive their names, and would take space that nobody can see."""
        for name, descriptor in zip(format.FILES, self._descriptors, strict=True):
            if not os.path.samestat(os.stat(self.path / name), os.fstat(descriptor)):
                raise OSError(errno.ESTALE, f"{name} has been replaced")

    def some_offset(self) -> int:
        """For a probe. A fixed one could be the drive's only bad sector."""
        return random.randrange(max(os.fstat(self.blocks).st_size // PAGE, 1)) * PAGE

    def cut_to(self, pages: int, entries: int, description_bytes: int) -> None:
        sizes = pages * PAGE, format.entry_offset(entries), description_bytes
        for descriptor, size in zip(self._descriptors, (*sizes, description_bytes), strict=True):
            if os.fstat(descriptor).st_size > size:
                os.ftruncate(descriptor, size)

    def grow(self, first: int, pages: int) -> int:
        """Allocate up to so many pages, and say how many. Writes to them can run in parallel."""
        system = os.fstatvfs(self._buffered)
        spare = min(system.f_blocks * system.f_frsize // 20, _MOST_LEFT_FREE)
        pages = min(pages, (system.f_bavail * system.f_frsize - spare) // PAGE)
        if pages <= 0:
            raise OSError(errno.ENOSPC, "its file system is nearly full")
        os.posix_fallocate(self._buffered, first * PAGE, pages * PAGE)
        return pages

    def wipe(self, runs: Iterable[tuple[int, int]]) -> None:
        """Make these runs of pages read as zeros, without writing to them."""
        joined: list[list[int]] = []
        for page, pages in sorted(runs):
            if joined and sum(joined[-1]) == page:
                joined[-1][1] += pages
            else:
                joined.append([page, pages])
        fallocate = ctypes.CDLL(None, use_errno=True).fallocate
        for page, pages in joined:
            span = page * PAGE, pages * PAGE
            if fallocate(self._buffered, _PUNCH_HOLE, *map(ctypes.c_int64, span)):
                raise OSError(code := ctypes.get_errno(), os.strerror(code))
            # Or others could fill the file system, and writes here would then fail.
            os.posix_fallocate(self._buffered, *span)

    def write_entries(
        self, entries: Mapping[int, bytes], note_progress: Callable[[], None]
    ) -> None:
        """Neighbours go in one call."""
        for _, pairs in groupby(enumerate(sorted(entries)), lambda pair: pair[1] - pair[0]):
            run = [number for _, number in pairs]
            write_all(
                self.index, b"".join(map(entries.__getitem__, run)), format.entry_offset(run[0])
            )
            note_progress()

    def sync(self) -> None:
        for descriptor in (*self._descriptors, self._directory):
            os.fsync(descriptor)

    def _lock(self) -> None:
        """On the folder itself, so that nothing is made in one that we then refuse."""
        deadline = time.monotonic() + LOCK_PATIENCE
        while is_locked(self._directory):
            if time.monotonic() > deadline:
                raise Refusal(self.path, IN_USE)
            time.sleep(0.05)

    def _open(self, name: str, flags: int, stack: ExitStack) -> int:
        flags |= os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
        descriptor = os.open(name, flags, 0o600, dir_fd=self._directory)
        stack.callback(os.close, descriptor)
        if stat.S_IMODE(os.fstat(descriptor).st_mode) != 0o600:
            os.fchmod(descriptor, 0o600)
        return descriptor


def is_locked(directory: int) -> bool:
    """If it is not, the caller now has the lock, until it closes the descriptor."""
    try:
        fcntl.flock(directory, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def check_contents(path: Path) -> None:
    with os.scandir(path) as items:
        for item in items:
            if item.name == "lost+found":
                continue
            found, ours = (
                item.stat(follow_symlinks=False),
                format.FILE_OF_ANY_VERSION.fullmatch(item.name),
            )
            if ours and ours[1] != str(format.VERSION):
                raise Refusal(
                    path, f"holds {item.name!r}, from a later kvstore: upgrade, or empty the folder"
                )
            if item.name not in format.FILES or not stat.S_ISREG(found.st_mode):
                raise Refusal(
                    path,
                    f"holds {item.name!r}, which is not kvstore's: move it away, or name a new or"
                    " empty folder",
                )
            if found.st_uid != os.geteuid():
                raise Refusal(
                    path,
                    f"holds the files of user {found.st_uid}, and the service runs as user"
                    f" {os.geteuid()}: chown them, or name another folder",
                )


def mount_point(path: Path) -> Path:
    real = Path(os.path.realpath(path))
    return next(filter(os.path.ismount, (real, *real.parents)))


def rewrite(descriptor: int, data: bytes) -> None:
    write_all(descriptor, data, 0)
    os.ftruncate(descriptor, len(data))


def write_all(descriptor: int, data: bytes, offset: int) -> None:
    """A write that a full disk cuts short says why only when it is repeated."""
    while data:
        written = os.pwrite(descriptor, data, offset)
        data, offset = data[written:], offset + written
