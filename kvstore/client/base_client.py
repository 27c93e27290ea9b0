"""The channel that the blocking and the asyncio client are both built on."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import grpc

from kvstore.client.calls import unpack_tokens
from kvstore.client.credentials import File, TlsFiles, TokenFile
from kvstore.client.renewing_channel import AsyncRenewingChannel, RenewingChannel
from kvstore.core.address import Address, default_address
from kvstore.core.text import check_timeout
from kvstore.v1 import blocks_pb2_grpc, cache_pb2_grpc
from kvstore.wire.convert import error_from_rpc, late_error

# No retry policy: with one, a stream has been seen to outlive its deadline.
_CHANNEL_OPTIONS: list[tuple[str, int | str]] = [
    ("grpc.max_receive_message_length", 64 << 20),
    # A restarted service is found again at once, not after two minutes of backing off.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
]


class BaseClient:
    # `grpc` or `grpc.aio`.
    _flavour: Any

    def __init__(
        self,
        address: str | None = None,
        *,
        token: str | None = None,
        ca_file: File = None,
        cert_file: File = None,
        key_file: File = None,
        server_name: str | None = None,
        grace: float = 2.0,
        token_file: File = None,
    ) -> None:
        parsed = Address.parse(address or os.environ.get("KVSTORE_SERVICE") or default_address())
        self._address, self._grace = str(parsed), check_timeout(grace, 2.0)
        if token and token_file:
            raise ValueError("give a token or a token file, and not both")
        self._token_file = TokenFile(token_file) if token_file else None
        self._token = "" if token_file else (token or os.environ.get("KVSTORE_TOKEN") or "").strip()
        if not (self._token.isascii() and self._token.isprintable()):
            raise ValueError("a token is one line of printable ASCII")
        if bool(cert_file) != bool(key_file):
            raise ValueError("a client certificate and its key file are needed together")
        if (cert_file or server_name) and not ca_file:
            raise ValueError("a client certificate or a server name needs the CA's file too")
        target = f"unix:{parsed.path}" if parsed.path else self._address
        options = _CHANNEL_OPTIONS.copy()
        if server_name:
            options.append(("grpc.ssl_target_name_override", server_name))
        self._channel: Any
        if ca_file:
            renewing = RenewingChannel if self._flavour is grpc else AsyncRenewingChannel
            connect = partial(self._flavour.secure_channel, target, options=options)
            self._channel = renewing(TlsFiles(ca_file, key_file, cert_file), connect)
        else:
            self._channel = self._flavour.insecure_channel(target, options)
        # As the latest reply said.
        self._packs_tokens = True
        self._cache = cache_pb2_grpc.CacheServiceStub(self._channel)
        self._blocks = blocks_pb2_grpc.BlockServiceStub(self._channel)

    def _start(self, method: Any, request: Any, work: float) -> tuple[Any, float]:
        """The call, and how many seconds to wait for it if the service may `work` for so many."""
        limit = work + self._grace
        token = self._token_file.current() if self._token_file else self._token
        metadata = (("authorization", f"Bearer {token}"),) if token else ()
        return method(request, timeout=limit, metadata=metadata), limit

    def _must_repeat(self, request: Any, reply: Any) -> bool:
        """If the service has passed over the request's packed tokens, this unpacks them."""
        self._packs_tokens = reply.takes_packed_tokens
        if reply.takes_packed_tokens or not request.prompt.packed_token_ids:
            return False
        unpack_tokens(request.prompt)
        return True

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            raise late_error(self._address) from None
        except grpc.RpcError as error:
            raise error_from_rpc(error, self._address) from None
