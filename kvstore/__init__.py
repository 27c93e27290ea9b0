"""A tiered KV cache for LLM inference: device, host memory, disk and Redis.

What is public is listed in `__init__.pyi`, exported by a package in `integrations`, or in `v1`.
All other modules may change in any release.
"""

from typing import Any

import lazy_loader

# Lazily, so that a router and the CLI never load torch.
_load, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in _names if name != "__version__"]


def __getattr__(name: str) -> Any:
    try:
        value = globals()[name] = _load(name)
    except ModuleNotFoundError as error:
        if error.name in ("torch", "numpy"):
            error.msg = f"kvstore.{name} needs {error.name}: install kvstore's `torch` extra"
        raise
    return value
