"""Runs the node service until it is told to stop."""

import asyncio
import logging
import os
import shutil
import signal
import socket
import sys
import tempfile
from collections.abc import Callable
from contextlib import AsyncExitStack

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from kvstore.config import CacheConfig
from kvstore.core.address import Address, default_address
from kvstore.core.errors import ConfigError
from kvstore.core.memory import volunteer_for_oom_kill
from kvstore.core.text import format_size
from kvstore.node.fleet import Fleet
from kvstore.node.hints import Hints
from kvstore.node.node import Node
from kvstore.server import sockets
from kvstore.server.access import Access, Right, server_credentials
from kvstore.server.admin_routes import AdminRoutes
from kvstore.server.block_routes import BlockRoutes
from kvstore.server.cache_routes import CacheRoutes
from kvstore.server.collector import Collector, keep_freed_memory
from kvstore.server.doctor import advice_on_unit, check_arena
from kvstore.server.logs import configure_logging
from kvstore.server.metrics import serve_metrics
from kvstore.server.routes import add_service
from kvstore.server.session_protocol import SessionProtocol
from kvstore.tiers.lower import open_lower_tier
from kvstore.v1 import admin_pb2, blocks_pb2, cache_pb2

log = logging.getLogger(__name__)

_WATCH_SECONDS = 0.1
_CACHE = cache_pb2.DESCRIPTOR.services_by_name["CacheService"]
_BLOCKS = blocks_pb2.DESCRIPTOR.services_by_name["BlockService"]
_ADMIN = admin_pb2.DESCRIPTOR.services_by_name["AdminService"]


def serve(
    config: CacheConfig,
    on_ready: Callable[[list[str]], None] = lambda _: None,
    wanted: Callable[[], bool] = lambda: True,
) -> None:
    """Returns after SIGTERM or SIGINT, or once `wanted` is false, with pending writes drained."""
    configure_logging(config.log_format, config.log_level)
    # The lower tier's threads need the GIL between two values, and would wait 5 ms for it.
    sys.setswitchinterval(0.0005)
    volunteer_for_oom_kill()
    asyncio.run(_serve(config, on_ready, wanted))


async def _serve(
    config: CacheConfig, on_ready: Callable[[list[str]], None], wanted: Callable[[], bool]
) -> None:
    loop, stopping = asyncio.get_running_loop(), asyncio.Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(signal_number, stopping.set)
    addresses = [Address.parse(text) for text in config.listen or [default_address()]]
    access = Access(config, addresses)
    async with AsyncExitStack() as stack:
        if not any(address.path for address in addresses):
            # Engines need a Unix socket to get the arena. They learn of this one from Status.
            directory = tempfile.mkdtemp(prefix="kvstore-", dir="/tmp")
            stack.callback(shutil.rmtree, directory, ignore_errors=True)
            addresses.append(Address(path=f"{directory}/kvstore.sock"))
        server = grpc.aio.server(
            options=[
                # Otherwise a second service would share the port in silence.
                ("grpc.so_reuseport", 0),
                # A blocking client answers pings only during a call, and would be cut off as idle.
                ("grpc.http2.ping_timeout_ms", 2**31 - 1),
                # By default gRPC hangs up on a client that pings more often than every 5 minutes,
                # or every 2 hours while it is idle.
                ("grpc.keepalive_permit_without_calls", 1),
                ("grpc.http2.min_ping_interval_without_data_ms", 500),
                # Otherwise gRPC buffers whole requests, megabytes each, before we can refuse them.
                ("grpc.http2.bdp_probe", 0),
                ("grpc.max_receive_message_length", config.max_message_size),
            ],
            maximum_concurrent_rpcs=4 * config.max_prefetches + 1024,
        )
        # Bound before the arena is made, so that a clash fails before taking any memory.
        bound, engine_sockets, files = _bind(server, addresses, config, stack)
        node = Node(config, open_lower_tier)
        stack.callback(node.close)
        hints = Hints(node)
        routes = CacheRoutes(node, hints, engine_sockets[0].getsockname())
        add_service(server, _CACHE, routes, access, Right.HINT)
        add_service(server, _BLOCKS, BlockRoutes(node), access, Right.DATA)
        fleet = Fleet(node, node.lower.remote) if node.lower.remote else None
        add_service(server, _ADMIN, AdminRoutes(node, fleet), access, Right.ADMIN)
        checks = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(checks, server)
        names = [service.full_name for service in (_CACHE, _BLOCKS, _ADMIN)]
        reflection.enable_server_reflection(
            [*names, health.SERVICE_NAME, reflection.SERVICE_NAME], server
        )

        def problem() -> str:
            if stopping.is_set():
                return "stopping"
            for path in (path for each in files for path in each.lost()):
                return f"the socket {path} has been deleted, so nobody new can connect to it"
            return "a worker is stuck or has crashed" if node.broken else ""

        for sock in engine_sockets:
            listener = await loop.create_unix_server(
                lambda: SessionProtocol(node, hints), sock=sock
            )
            stack.callback(listener.close)
        await _set_health(checks, names, True)
        await server.start()
        stack.push_async_callback(server.stop, 0.5)
        if config.metrics_listen:
            # Last, so that a probe passes only once every socket is served.
            serve_metrics(node, Address.parse(config.metrics_listen), problem)
        keep_freed_memory()
        collecting = node.tasks.start(Collector(lambda: node.host.index.num_blocks).run())
        stack.callback(collecting.cancel)
        log.info("ready on %s, with %s", ", ".join(bound), format_size(node.host.size))
        if advice := advice_on_unit(node.host.size):
            log.warning("%s", advice)
        arena = check_arena(node.host.size, node.numa_nodes, node.host.location)
        if arena["advice"]:
            log.warning("the arena has %(finding)s. %(advice)s", arena)
        else:
            log.info("the arena has %(finding)s", arena)
        if config.disk_size:
            folders = ", ".join(map(str, config.disk_path))
            log.info("the disk tier takes up to %s in %s", format_size(config.disk_size), folders)
        on_ready(bound)

        healthy = True
        while wanted() and not stopping.is_set():
            await asyncio.sleep(_WATCH_SECONDS)
            if healthy == bool(found := problem()):
                healthy = not healthy
                if found and not stopping.is_set():
                    log.error("%s: restart the service", found)
                await _set_health(checks, names, healthy)
        stopping.set()
        log.info("stopping")
        await checks.enter_graceful_shutdown()
        await node.drain()


def _bind(
    server: grpc.aio.Server, addresses: list[Address], config: CacheConfig, stack: AsyncExitStack
) -> tuple[list[str], list[socket.socket], list[sockets.SocketFiles]]:
    """The addresses as bound, the engines' listening sockets, and the Unix sockets' files."""
    server_credentials(config)  # Bad files are named before any address is taken.
    bound, engine_sockets, files = [], [], []
    for address in addresses:
        if address.path:
            with sockets.claiming(address, int(config.socket_mode, 8)):
                sock = stack.enter_context(socket.socket(socket.AF_UNIX))
                sock.bind(address.engine_socket)
                sock.listen(128)
                engine_sockets.append(sock)
                server.add_insecure_port(f"unix:{address.path}")
                files.append(sockets.SocketFiles(address))
                stack.callback(files[-1].remove)
            bound.append(str(address))
            continue
        credentials = server_credentials(config)  # gRPC takes each such object only once.
        try:
            _try_port(address)
            port = (
                server.add_secure_port(str(address), credentials)
                if credentials
                else server.add_insecure_port(str(address))
            )
        except OSError as error:
            raise ConfigError(f"cannot listen on {address}: {error.strerror}") from None
        except RuntimeError:
            raise ConfigError(
                f"cannot listen on {address}: check the TLS key and certificate"
            ) from None
        bound.append(f"{address.host}:{port}")
    return bound, engine_sockets, files


def _try_port(address: Address) -> None:
    """gRPC does not say why a bind failed, and is content if one of a name's addresses is free."""
    host = address.host.strip("[]")
    family, _, _, _, where = socket.getaddrinfo(host, address.port, type=socket.SOCK_STREAM)[0]
    with socket.socket(family) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind(where)


async def _set_health(checks: health.aio.HealthServicer, names: list[str], serving: bool) -> None:
    status = health_pb2.HealthCheckResponse
    for name in ("", *names):
        await checks.set(name, status.SERVING if serving else status.NOT_SERVING)


def leave(status: int) -> None:
    """Exit without waiting for threads that a frozen lower tier still holds."""
    logging.shutdown()
    sys.stdout.flush()
    os._exit(status)
