"""SGLang's way to hash tokens into keys, byte for byte."""

import hashlib
import uuid
from array import array

from kvstore.core.tokens import little_endian

# SGLang makes salts that start so for prompts with images, and moves callers' out of their way.
_IMAGE_SALTS = "sglang-mm-page-v1:", "sglang-mm-v1:"


def adapter_id(name: str, path: str) -> str:
    """What SGLang calls an adapter from --lora-paths. We call one that is loaded later the same."""
    return uuid.uuid5(uuid.NAMESPACE_URL, f"{name}\0{path}").hex


def first_parent(salt: str, adapter: str) -> bytes:
    """What the first block's hash is chained to. Either argument may be empty."""
    if not (salt or adapter):
        return b""
    if salt.startswith(_IMAGE_SALTS):
        salt = f"{_IMAGE_SALTS[0]}user:{salt}"
    parts = (text.encode() for text in (adapter, salt))
    framed = (b"\1" + len(part).to_bytes(8, "little") + part if part else b"\0" for part in parts)
    return hashlib.sha256(b"sglang-cache-namespace-v1" + b"".join(framed)).digest()


def chain(parent: bytes, tokens: "array[int]", block_size: int) -> list[bytes]:
    """The keys of whole blocks. It may change `tokens`."""
    data, step = little_endian(tokens).tobytes(), block_size * tokens.itemsize
    blocks = (data[start : start + step] for start in range(0, len(data), step))
    return [parent := hashlib.sha256(parent + block).digest() for block in blocks]
