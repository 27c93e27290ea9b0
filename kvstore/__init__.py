"""A tiered KV cache for LLM inference: device, host memory and Redis.

What is public is exported here, or by a package in `integrations`, or is in `v1`. All other
modules may change in any release.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kvstore.core.version import __version__ as __version__

if TYPE_CHECKING:
    from kvstore.client.async_client import AsyncClient as AsyncClient
    from kvstore.client.async_client import AsyncRemoteJob as AsyncRemoteJob
    from kvstore.client.sync_client import Client as Client
    from kvstore.client.sync_client import RemoteJob as RemoteJob
    from kvstore.config import CacheConfig as CacheConfig
    from kvstore.core.errors import AccessError as AccessError
    from kvstore.core.errors import CapacityError as CapacityError
    from kvstore.core.errors import ConfigError as ConfigError
    from kvstore.core.errors import ConflictError as ConflictError
    from kvstore.core.errors import KVStoreError as KVStoreError
    from kvstore.core.errors import LimitError as LimitError
    from kvstore.core.errors import NotFoundError as NotFoundError
    from kvstore.core.errors import UnavailableError as UnavailableError
    from kvstore.core.fingerprint import weights_revision as weights_revision
    from kvstore.core.keys import BlockKeys as BlockKeys
    from kvstore.core.keys import RequestKeys as RequestKeys
    from kvstore.core.keys import block_keys as block_keys
    from kvstore.core.reason import Reason as Reason
    from kvstore.core.results import EngineInfo as EngineInfo
    from kvstore.core.results import FlushResult as FlushResult
    from kvstore.core.results import LookupResult as LookupResult
    from kvstore.core.results import PrefetchResult as PrefetchResult
    from kvstore.core.results import PutResult as PutResult
    from kvstore.core.spec import KVSpec as KVSpec
    from kvstore.core.spec import LayerGroup as LayerGroup
    from kvstore.engine.host_prefetch import Hit as Hit
    from kvstore.engine.job import Job as Job
    from kvstore.engine.lease import Lease as Lease
    from kvstore.engine.store import Store as Store
    from kvstore.engine.tensor_store import Loading as Loading
    from kvstore.engine.tensor_store import Saving as Saving
    from kvstore.engine.tensor_store import TensorStore as TensorStore

# Imported on first use, so that a router and the CLI never load torch.
_EXPORTS = {
    "kvstore.config": ["CacheConfig"],
    "kvstore.engine.host_prefetch": ["Hit"],
    "kvstore.engine.job": ["Job"],
    "kvstore.engine.lease": ["Lease"],
    "kvstore.engine.store": ["Store"],
    "kvstore.engine.tensor_store": ["Loading", "Saving", "TensorStore"],
    "kvstore.core.errors": [
        "AccessError",
        "CapacityError",
        "ConfigError",
        "ConflictError",
        "KVStoreError",
        "LimitError",
        "NotFoundError",
        "UnavailableError",
    ],
    "kvstore.core.fingerprint": ["weights_revision"],
    "kvstore.core.keys": ["BlockKeys", "RequestKeys", "block_keys"],
    "kvstore.core.results": [
        "EngineInfo",
        "FlushResult",
        "LookupResult",
        "PrefetchResult",
        "PutResult",
    ],
    "kvstore.client.async_client": ["AsyncClient", "AsyncRemoteJob"],
    "kvstore.client.sync_client": ["Client", "RemoteJob"],
    "kvstore.core.spec": ["KVSpec", "LayerGroup"],
    "kvstore.core.reason": ["Reason"],
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'kvstore' has no attribute {name!r}")
    try:
        value = globals()[name] = getattr(import_module(_MODULE_OF[name]), name)
    except ModuleNotFoundError as error:
        if error.name in ("torch", "numpy"):
            error.msg = f"kvstore.{name} needs {error.name}: install kvstore's `torch` extra"
        raise
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
