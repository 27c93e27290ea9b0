"""The SGLang linker. docs/sglang.md says how to turn it on."""

from kvstore.integrations.sglang.linker import KVStoreLinker

__all__ = ["KVStoreLinker"]
