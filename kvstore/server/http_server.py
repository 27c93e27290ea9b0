"""The HTTP port: /healthz for probes, and metrics on every other path."""

import socket
import socketserver
import sys
import threading
from collections.abc import Callable
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler

from kvstore.core.address import Address
from kvstore.core.errors import ConfigError, UnavailableError


def serve_http(address: Address, metrics: CollectorRegistry, problem: Callable[[], str]) -> None:
    """`problem` is empty while the service is healthy. It and `metrics` run on other threads."""

    class Handler(MetricsHandler):
        registry = metrics
        # A client that connects and says nothing must not keep its thread.
        timeout = 10

        def do_GET(self) -> None:
            try:
                if self.path.partition("?")[0].rstrip("/") != "/healthz":
                    super().do_GET()
                elif found := problem():
                    self.answer(503, found)
                else:
                    self.answer(200, "ok")
            except UnavailableError as error:
                self.answer(503, str(error))

        def answer(self, status: int, text: str) -> None:
            self.send_response(status)
            self.send_header("Content-Type", "text/plain; charset=utf-8")
            self.end_headers()
            self.wfile.write(f"{text}\n".encode())

    try:
        server = _Server(address, Handler)
    except OSError as error:
        raise ConfigError(f"cannot serve metrics on {address}: {error.strerror}") from None
    threading.Thread(target=server.serve_forever, name="http", daemon=True).start()


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 64

    def __init__(self, address: Address, handler: type[MetricsHandler]) -> None:
        found = socket.getaddrinfo(address.host.strip("[]"), address.port, type=socket.SOCK_STREAM)
        self.address_family = found[0][0]
        where: Any = found[0][4]
        super().__init__(where, handler)

    def handle_error(self, request: Any, client_address: Any) -> None:
        # A probe that gave up and hung up is not worth a traceback.
        if not isinstance(sys.exception(), OSError):
            super().handle_error(request, client_address)
