"""Where the Hugging Face hub keeps the models that it has downloaded."""

import re
from pathlib import Path

_SNAPSHOT = re.compile(r".*/models--([^/]+)/snapshots/[0-9a-f]{40}")


def hub_id_of(folder: Path) -> str | None:
    """The model that a folder in the hub's cache is a snapshot of."""
    match = _SNAPSHOT.fullmatch(str(folder.absolute()))
    return match[1].replace("--", "/") if match else None


def snapshot_folder(cache: str, hub_id: str, commit: str) -> Path:
    return Path(cache).expanduser() / f"models--{hub_id.replace('/', '--')}/snapshots/{commit}"
