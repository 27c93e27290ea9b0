"""The namespace of neighbours that speak gRPC, and so need no engine."""

from soak.content import BLOCK_TOKENS, BULKY

FIELDS = {
    "model": "neighbour",
    "block_size": str(BLOCK_TOKENS),
    "block_bytes": str(BULKY.block_bytes),
    "hash_algo": "sha256_cbor",
    "hash_seed": "vllm-none-hash",
}
TARGET = {"namespace": {"fields": FIELDS}}
