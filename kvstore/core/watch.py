"""Notices that files were rewritten or replaced, as Kubernetes does to a mounted Secret."""

from pathlib import Path


class Watch:
    """Make it before reading the files, so that no change falls between the two."""

    def __init__(self, *paths: Path | None) -> None:
        # A pipe can be read only once.
        self._paths = [path for path in paths if path and path.is_file()]
        self._seen = list(map(_version, self._paths))

    def changed(self) -> bool:
        before, self._seen = self._seen, list(map(_version, self._paths))
        return before != self._seen


def _version(path: Path) -> tuple[int, ...] | None:
    try:
        found = path.stat()
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_ctime_ns
