"""A gRPC client that stops in the middle of its streams, and later goes on."""

import itertools
import threading
from contextlib import contextmanager

import grpc
import numpy as np

import kvstore
from kvstore.v1 import blocks_pb2, blocks_pb2_grpc
from soak.content import BULKY, make_blocks, tokens
from soak.neighbours.namespace import FIELDS, TARGET
from soak.plan import HANG_SECONDS, PATIENCE
from support.servers import wait_until

_WRITER = 13


class Streams:
    def __init__(self, ledger, address, first_prompt):
        self._ledger, self._numbers = ledger, itertools.count(first_prompt)
        self._client = kvstore.Client(address, grace=HANG_SECONDS)
        # Otherwise gRPC would buffer a whole stream for a reader that has stopped.
        self._channel = grpc.insecure_channel(address, [("grpc.http2.bdp_probe", 0)])
        self._stub = blocks_pb2_grpc.BlockServiceStub(self._channel)
        self._stalled, self._go_on = [], threading.Event()

    def stall_gets(self, lengths):
        chains = [self._new_keys(blocks) for blocks in lengths]
        for keys in reversed(chains):
            self._client.put(make_blocks(BULKY, keys, _WRITER), keys=keys, namespace=FIELDS)
        for keys in chains:
            request = blocks_pb2.GetRequest(
                target=TARGET, prompt={"keys": keys}, timeout_seconds=PATIENCE
            )
            stream = self._stub.Get(request)
            self._stalled.append((keys, stream, list(itertools.islice(stream, 1))))

    def finish_gets(self):
        for keys, stream, pieces in self._stalled:
            with self._ledger.timed("stalled get", HANG_SECONDS), _unless_ended_as_idle():
                pieces += stream
            self._check(keys, [piece.data for piece in pieces])

    def stall_puts(self, count):
        """Each stops half way through its second block."""
        for _ in range(count):
            keys = self._new_keys(2)
            self._stalled.append((keys, self._stub.Put.future(self._in_two_halves(keys))))
        for keys, _ in self._stalled:
            wait_until(lambda k=keys: self._client.lookup(keys=k, namespace=FIELDS).num_blocks)

    def finish_puts(self):
        """Every other one is abandoned, and its half block must never be served."""
        for _, call in self._stalled[::2]:
            call.cancel()
        self._go_on.set()
        for keys, call in self._stalled:
            with self._ledger.timed("stalled put", HANG_SECONDS):
                if not call.cancelled():
                    with _unless_ended_as_idle():
                        assert call.result().num_blocks == 2
                blocks = self._client.get(keys=keys, namespace=FIELDS)
            self._check(keys, blocks)

    def _in_two_halves(self, keys):
        data, cut = make_blocks(BULKY, keys, _WRITER).tobytes(), BULKY.block_bytes * 3 // 2
        yield blocks_pb2.PutRequest(target=TARGET, prompt={"keys": keys}, data=data[:cut])
        self._go_on.wait()
        yield blocks_pb2.PutRequest(data=data[cut:])

    def _new_keys(self, blocks):
        return list(kvstore.block_keys(tokens(next(self._numbers), blocks)))

    def _check(self, keys, blocks):
        if blocks:
            rows = np.frombuffer(b"".join(blocks), np.uint64).reshape(len(blocks), -1)
            self._ledger.check(BULKY, keys[: len(blocks)], rows)
            self._ledger.count(grpc=len(blocks))
            self._ledger.flush()


@contextmanager
def _unless_ended_as_idle():
    """On a busy machine, a stall can outlast the service's patience."""
    try:
        yield
    except grpc.RpcError as error:
        if "idle" not in error.details():
            raise
