"""AdminService: what operators call."""

import asyncio
import time
from typing import Any

from kvstore.core.checks import result
from kvstore.core.mode import Mode
from kvstore.core.tenants import parse_tenant, tenant_name, tenant_of
from kvstore.core.text import check_name
from kvstore.node import admin
from kvstore.node.erase import Eraser
from kvstore.node.explain import explain
from kvstore.node.fleet import Fleet
from kvstore.node.holds import PinTerms
from kvstore.node.node import Node
from kvstore.node.pins import check_terms
from kvstore.node.status import snapshot
from kvstore.server import doctor
from kvstore.server.routes import read_chain, read_target, read_timeout
from kvstore.v1 import admin_pb2 as pb
from kvstore.wire import convert


class AdminRoutes:
    def __init__(self, node: Node, fleet: Fleet | None) -> None:
        self._node, self._fleet, self._eraser = node, fleet, Eraser(node, fleet)

    async def ListNamespaces(self, request: Any, _: Any) -> pb.ListNamespacesResponse:
        listed = await admin.list_namespaces(self._node, request.measure_remote)
        return pb.ListNamespacesResponse(**listed)

    async def Pin(self, request: pb.PinRequest, _: Any) -> pb.PinResponse:
        timeout = read_timeout(request, self._node.config.prefetch_timeout)
        target, span = await read_chain(self._node, request)
        check_terms(request.lifetime_seconds, request.label)
        until = time.time() + request.lifetime_seconds
        terms = PinTerms(until, request.label, len(span), request.fleet)
        # Shielded, so that a caller who hangs up leaves no fetch without its release.
        pinned = await asyncio.shield(
            admin.pin(self._node, self._fleet, target, span, terms, timeout)
        )
        return pb.PinResponse(**pinned | {"reason": convert.REASON_TO_WIRE[pinned["reason"]]})

    async def Unpin(self, request: pb.UnpinRequest, _: Any) -> pb.UnpinResponse:
        await admin.unpin(self._node, self._fleet, request.id)
        return pb.UnpinResponse()

    async def Clear(self, request: pb.ClearRequest, _: Any) -> pb.ClearResponse:
        if not (request.namespace_id or request.all_namespaces):
            raise ValueError("name a namespace to clear, or set all_namespaces")
        if not request.tiers or not set(request.tiers) <= convert.TIER_FROM_WIRE.keys():
            raise ValueError("name the tiers to clear: device, host, disk or remote")
        tiers = [convert.TIER_FROM_WIRE[tier] for tier in request.tiers]
        return pb.ClearResponse(
            **await admin.clear(self._node, request.namespace_id or None, tiers)
        )

    async def Erase(self, request: pb.EraseRequest, _: Any) -> pb.EraseResponse:
        if not (request.salt or request.tenant_id):
            raise ValueError("give the tenant's salt or its id")
        tenant = tenant_of(request.salt) or parse_tenant(request.tenant_id)
        return pb.EraseResponse(**await self._eraser.start(tenant))

    async def SetMode(self, request: pb.SetModeRequest, _: Any) -> pb.SetModeResponse:
        if request.mode not in convert.MODE_FROM_WIRE:
            raise ValueError("the mode must be on, read-only or off")
        previous = convert.MODE_TO_WIRE[self._node.mode]
        self._node.set_mode(convert.MODE_FROM_WIRE[request.mode])
        return pb.SetModeResponse(previous=previous, mode=request.mode)

    async def NameWeights(self, request: pb.NameWeightsRequest, _: Any) -> pb.NameWeightsResponse:
        # Engines that have been reset differ in their namespaces, so they make no one target.
        engines, target = self._node.engines, request.target
        if not (target.engine or target.model):
            raise ValueError("name an engine or a model")
        check_name(target.engine or target.model)
        chosen = [engines.named(target.engine)] if target.engine else engines.running(target.model)
        await admin.name_weights(self._node, chosen, request.name)
        return pb.NameWeightsResponse(engines=[engine.name for engine in chosen])

    async def Verify(self, request: pb.VerifyRequest, context: Any) -> None:
        tiers = [convert.TIER_FROM_WIRE.get(tier, "") for tier in request.tiers]
        if not set(tiers) <= {"disk", "remote"}:
            raise ValueError("only the disk and the remote tier have checksums")
        async for totals in admin.verify(
            self._node, request.namespace_id or None, request.drop, tiers
        ):
            await context.write(pb.VerifyResponse(**totals))

    async def Explain(self, request: pb.ExplainRequest, _: Any) -> pb.ExplainResponse:
        target = await read_target(self._node, request)
        prompt = convert.prompt_from_wire(request.prompt)
        return pb.ExplainResponse(**await explain(self._node, target, prompt))

    async def Diagnose(self, request: pb.DiagnoseRequest, _: Any) -> pb.DiagnoseResponse:
        node = self._node
        checks = await asyncio.to_thread(doctor.diagnose, node.config, is_serving=True)
        checks.append(doctor.check_arena(node.host.size, node.numa_nodes, node.host.location))
        advice = "" if node.mode is Mode.ON else "Run `kvstore mode on` when the incident is over."
        checks.append(result("mode", node.mode.value, advice))
        for engine in node.engines.by_name.values():
            if not engine.is_whole:
                finding = f"{engine.name} has {len(engine.ranks)} of {engine.num_ranks} ranks"
                checks.append(result("engine", finding, "Attach every rank here."))
        for tenant in node.erased.unfinished:
            finding = f"that of tenant {tenant_name(tenant)} has not finished, so it has no cache"
            checks.append(result("erasure", finding, "If it stays so, run `kvstore erase` again."))
        if node.lower.disk:
            checks += doctor.check_disk_traffic(snapshot(node)["disk_health"])
        if node.lower.remote and (problem := node.lower.remote.status()["problem"]):
            advice = "See Redis's own log. Until then, blocks stay on this machine."
            checks.append(result("redis traffic", problem, advice, "error"))
        return pb.DiagnoseResponse(checks=checks)
