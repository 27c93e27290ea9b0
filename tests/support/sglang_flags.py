"""The flags that turn kvstore on in SGLang."""

import json


def linker_flags(linker="kvstore.integrations.sglang.KVStoreLinker", **settings):
    module, _, name = linker.rpartition(".")
    config = {"linker": name, "linker_module_path": module, "linker_extra_config": settings}
    return (
        "--enable-unified-cache-external-linker",
        *("--unified-cache-external-linker-backend", "dynamic"),
        *("--unified-cache-external-linker-config", json.dumps(config)),
    )
