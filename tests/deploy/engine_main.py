"""Stands in for vLLM or SGLang: takes its arguments, attaches as they say, and maps the arena."""

import json
import mmap
import sys
import threading

from kvstore.config import CacheConfig
from kvstore.core.address import Address
from kvstore.core.namespace import Namespace
from kvstore.core.session import Identity
from kvstore.core.tenants import NO_TENANT
from kvstore.engine.attachment import Attachment


class Arena(mmap.mmap):
    def prepare(self):
        """A real engine would page-lock it."""


SETTINGS_IN = {
    "--kv-transfer-config": "kv_connector_extra_config",
    "--unified-cache-external-linker-config": "linker_extra_config",
}
(flag,) = SETTINGS_IN.keys() & sys.argv
settings = json.loads(sys.argv[sys.argv.index(flag) + 1])[SETTINGS_IN[flag]]
name = settings.pop("name")
config = CacheConfig.load(**settings, require_service=False)
fields = {"block_size": "2", "block_bytes": "65536", "hash_algo": "sha256_cbor", "hash_seed": "0"}
identity = Identity(name, 1, 0, (Namespace(fields | {"model": sys.argv[1]}),))
attachment = Attachment(
    config,
    identity,
    Address.parse(config.service),
    threading.Condition(),
    lambda descriptor, size, _: Arena(descriptor, size),
)
# One request, so that the service has a tenant's tokens to report.
attachment.usage.note_request(NO_TENANT, {"host": 3, "computed": 1}, 0.01)
attachment.start()
threading.Event().wait()
