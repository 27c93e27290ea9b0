"""CacheService: what routers call."""

from typing import Any

from kvstore.core.text import check_name
from kvstore.core.turns import Callers, Place
from kvstore.node.fetch import Query
from kvstore.node.hints import Hints
from kvstore.node.lookup import look_up
from kvstore.node.node import Node
from kvstore.node.status import describe_engines, snapshot
from kvstore.node.targets import resolve
from kvstore.server.routes import read_target, read_timeout
from kvstore.v1 import cache_pb2 as pb
from kvstore.v1 import types_pb2
from kvstore.wire.convert import MODE_TO_WIRE, advice_from_wire, prompt_from_wire, state_to_wire

_TIERS = (types_pb2.TIER_UNSPECIFIED, types_pb2.TIER_HOST, types_pb2.TIER_DEVICE)


class CacheRoutes:
    def __init__(self, node: Node, hints: Hints, engine_socket: str) -> None:
        self._node, self._hints, self._engine_socket = node, hints, engine_socket

    async def Lookup(self, request: pb.LookupRequest, _: Any) -> pb.LookupResponse:
        timeout = read_timeout(request, self._node.config.service_timeout)
        target = await read_target(self._node, request)
        found = await look_up(self._node, target, prompt_from_wire(request.prompt), timeout)
        return pb.LookupResponse(
            **found.hits._asdict(),
            device_blocks=found.device_blocks,
            total_blocks=found.total_blocks,
            block_size=target.recipe.block_size,
            takes_packed_tokens=True,
        )

    async def Prefetch(self, request: pb.PrefetchRequest, _: Any) -> pb.PrefetchResponse:
        if request.tier not in _TIERS:
            raise ValueError("a prefetch goes to the device or to the host tier")
        timeout = read_timeout(request, self._node.config.prefetch_timeout)
        name = request.id and check_name(request.id)
        target = await read_target(self._node, request)
        prompt, span = await resolve(self._node, target, prompt_from_wire(request.prompt))
        for_device = prompt if request.tier == types_pb2.TIER_DEVICE else None
        query = Query(target, span, Place(request.priority, Callers.HINTS), timeout)
        hint = self._hints.start(name, query, for_device)
        state = await hint.result() if request.wait else hint.state
        return pb.PrefetchResponse(
            state=state_to_wire(hint.name, state), timeout_seconds=timeout, takes_packed_tokens=True
        )

    async def Watch(self, request: pb.WatchRequest, context: Any) -> None:
        async for state in self._hints.named(request.id).states():
            await context.write(pb.WatchResponse(state=state_to_wire(request.id, state)))

    async def Cancel(self, request: pb.CancelRequest, _: Any) -> pb.CancelResponse:
        hint = self._hints.named(request.id)
        hint.cancel()
        return pb.CancelResponse(state=state_to_wire(request.id, await hint.result()))

    async def Release(self, request: pb.ReleaseRequest, _: Any) -> pb.ReleaseResponse:
        self._hints.release(request.id)
        return pb.ReleaseResponse()

    async def Advise(self, request: pb.AdviseRequest, _: Any) -> pb.AdviseResponse:
        advice, target = advice_from_wire(request.advice), await read_target(self._node, request)
        prompt, span = await resolve(self._node, target, prompt_from_wire(request.prompt))
        self._hints.advise(advice, target, span, prompt)
        return pb.AdviseResponse(takes_packed_tokens=True)

    async def ListEngines(self, request: pb.ListEnginesRequest, _: Any) -> pb.ListEnginesResponse:
        return pb.ListEnginesResponse(engines=describe_engines(self._node))

    async def Status(self, request: pb.StatusRequest, _: Any) -> pb.StatusResponse:
        status = snapshot(self._node) | {"mode": MODE_TO_WIRE[self._node.mode]}
        return pb.StatusResponse(**status, engine_socket=self._engine_socket)
