"""Tokens travel packed, also between releases of which one does not know that."""

import asyncio
from array import array
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import kvstore
from kvstore.v1 import cache_pb2, cache_pb2_grpc

FIELDS = {"block_bytes": "8", "block_size": "2", "hash_algo": "sha256_cbor", "hash_seed": "0"}
NAMESPACE = FIELDS | {"model": "m"}
TOKENS = [1, 300, 70_000, 2**32 - 1]


class FirstRelease(cache_pb2_grpc.CacheServiceServicer):
    """It reads only `token_ids`."""

    def __init__(self):
        self.seen = []

    def Lookup(self, request, _):
        self.seen.append(list(request.prompt.token_ids))
        return cache_pb2.LookupResponse(total_blocks=len(request.prompt.token_ids))

    def Prefetch(self, request, _):
        self.seen.append(list(request.prompt.token_ids))
        return cache_pb2.PrefetchResponse(state={"tier": "TIER_HOST"})

    def Advise(self, request, _):
        self.seen.append(list(request.prompt.token_ids))
        return cache_pb2.AdviseResponse()


@pytest.mark.parametrize("call", ["lookup", "prefetch", "advise"])
def test_a_service_that_does_not_know_them_gets_plain_ones(cleanup, scratch, call):
    server, old = grpc.server(cleanup.enter_context(ThreadPoolExecutor(1))), FirstRelease()
    cache_pb2_grpc.add_CacheServiceServicer_to_server(old, server)
    server.add_insecure_port(address := f"unix://{scratch}/old.sock")
    server.start()
    cleanup.callback(server.stop, 0)
    how = {"namespace": NAMESPACE} | ({"retain": 1} if call == "advise" else {})

    async def ask_twice():
        async with kvstore.AsyncClient(address) as client:
            for _ in range(2):
                await getattr(client, call)(TOKENS, **how)

    asyncio.run(ask_twice())
    with kvstore.Client(address) as client:
        for _ in range(2):
            getattr(client, call)(TOKENS, **how)
    assert old.seen == [[], TOKENS, TOKENS] * 2


def test_every_form_names_the_same_blocks_and_bad_ones_are_refused(cleanup, start_service):
    service = start_service()
    service.admin.put([bytes(8)] * 2, TOKENS, namespace=NAMESPACE)
    arrays = [np.array(TOKENS, kind) for kind in ("<u4", ">u4", "int64")]
    for form in (iter(TOKENS), array("I", TOKENS), np.repeat(arrays[0], 2)[::2], *arrays):
        assert service.admin.lookup(form, namespace=NAMESPACE).num_blocks == 2
    stub = cache_pb2_grpc.CacheServiceStub(
        cleanup.enter_context(grpc.insecure_channel(service.address))
    )

    def lookup(**prompt):
        target = {"namespace": {"fields": NAMESPACE}}
        return stub.Lookup(cache_pb2.LookupRequest(target=target, prompt=prompt), timeout=30)

    packed = b"".join(each.to_bytes(4, "little") for each in TOKENS)
    assert lookup(packed_token_ids=packed).num_blocks == lookup(token_ids=TOKENS).num_blocks == 2
    for prompt, words in (
        ({"packed_token_ids": packed[:-1]}, "4 bytes a token"),
        ({"packed_token_ids": packed, "token_ids": TOKENS}, "not both"),
        ({"packed_token_ids": packed, "keys": [bytes(32)]}, "one or the other"),
    ):
        with pytest.raises(grpc.RpcError, match=words):
            lookup(**prompt)
