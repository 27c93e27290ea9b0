"""A folder that is updated as the kubelet updates a mounted Secret."""

import shutil
import tempfile
from pathlib import Path


class SecretVolume:
    """Each file is a link through `..data`, and only that link is ever replaced."""

    def __init__(self, path, files):
        self.path, self._version = path, None
        path.mkdir()
        self.swap(files)
        for name in files:
            (path / name).symlink_to(f"..data/{name}")

    def swap(self, files):
        old, self._version = self._version, Path(tempfile.mkdtemp(prefix="..", dir=self.path))
        for name, data in files.items():
            (self._version / name).write_bytes(data)
        (link := self.path / "..data_tmp").symlink_to(self._version.name)
        link.replace(self.path / "..data")
        if old:
            shutil.rmtree(old)
