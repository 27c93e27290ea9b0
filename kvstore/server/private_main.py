"""The process of a private service. It reads its orders as JSON, and answers with one line."""

import json
import os
import shutil
import sys
from contextlib import suppress

from kvstore.config import CacheConfig
from kvstore.core.errors import ConfigError
from kvstore.server.main import leave, serve


def _answer(line: str) -> None:
    with suppress(OSError):
        os.write(1, f"{line}\n".encode())


def main() -> None:
    orders = json.load(sys.stdin)
    try:
        config = CacheConfig(**orders["settings"])
        # Polled, since the kernel's own signal on a parent's death follows the parent's thread.
        serve(config, lambda _: _answer("ready"), lambda: os.getppid() == orders["parent"])
    except ConfigError as error:
        _answer(str(error))
        leave(2)
    if os.getppid() != orders["parent"]:
        shutil.rmtree(orders["directory"], ignore_errors=True)
    leave(0)


if __name__ == "__main__":
    main()
