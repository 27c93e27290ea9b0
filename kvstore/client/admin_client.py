"""The admin calls as plain data, for the CLI."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from kvstore.client import calls
from kvstore.client.sync_client import Client
from kvstore.core import tenants
from kvstore.core.mode import Mode
from kvstore.v1 import admin_pb2 as pb
from kvstore.v1 import admin_pb2_grpc, cache_pb2
from kvstore.wire.convert import MODE_TO_WIRE, TIER_TO_WIRE, to_plain

Reply = dict[str, Any]

_ASKS_REDIS = 30.0
_SCANS_REDIS = 86400.0


class AdminClient(Client):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # Not on first use: grpcio crashes if a stub is made once its channel has been closed.
        self._admin: Any = admin_pb2_grpc.AdminServiceStub(self._channel)

    def namespaces(self, measure_remote: bool = False) -> Reply:
        request = pb.ListNamespacesRequest(measure_remote=measure_remote)
        reply = self._call(self._admin.ListNamespaces, request, _ASKS_REDIS)
        plain = to_plain(reply)
        # An age that Redis does not tell must not read as "used just now".
        for message, fields in zip(reply.namespaces, plain["namespaces"], strict=True):
            ages = ("remote_min_idle_seconds", "remote_max_idle_seconds")
            fields |= {name: None for name in ages if not message.HasField(name)}
        return plain

    def pin(
        self, lifetime: float, timeout: float, *, label: str = "", fleet: bool = False, **chain: Any
    ) -> Reply:
        fields = calls.chain_fields(**chain) | calls.timeout_field(timeout)
        request = pb.PinRequest(**fields, lifetime_seconds=lifetime, label=label, fleet=fleet)
        return to_plain(self._call(self._admin.Pin, request, request.timeout_seconds))

    def unpin(self, pin_id: str) -> None:
        self._call(self._admin.Unpin, pb.UnpinRequest(id=pin_id))

    def clear(self, namespace_id: str | None, tiers: Iterable[str]) -> Reply:
        scope: Any = (
            {"all_namespaces": True} if namespace_id is None else {"namespace_id": namespace_id}
        )
        request = pb.ClearRequest(**scope, tiers=[TIER_TO_WIRE[tier] for tier in tiers])
        return to_plain(self._call(self._admin.Clear, request, _SCANS_REDIS))

    def erase(self, salt: str | None = None, tenant_id: str | None = None) -> Reply:
        """Only the tenant's id is sent, so that the salt does not travel."""
        if (salt is None) == (tenant_id is None):
            raise ValueError("give either a salt or a tenant's id")
        # Checked here, in case it is a salt given in the wrong place.
        tenant = tenants.parse_tenant(
            tenants.tenant_id(salt) if salt is not None else tenant_id or ""
        )
        request = pb.EraseRequest(tenant_id=tenants.tenant_name(tenant))
        return to_plain(self._call(self._admin.Erase, request, _SCANS_REDIS))

    def set_mode(self, mode: Mode) -> Reply:
        return to_plain(self._call(self._admin.SetMode, pb.SetModeRequest(mode=MODE_TO_WIRE[mode])))

    def name_weights(self, name: str, engine: str | None, model: str | None) -> Reply:
        request = pb.NameWeightsRequest(target={"engine": engine, "model": model}, name=name)
        return to_plain(self._call(self._admin.NameWeights, request, _ASKS_REDIS))

    def verify(
        self, namespace_id: str | None, drop: bool, tiers: Iterable[str] = ()
    ) -> Iterator[Reply]:
        request = pb.VerifyRequest(
            namespace_id=namespace_id, drop=drop, tiers=[TIER_TO_WIRE[tier] for tier in tiers]
        )
        return map(to_plain, self._stream(self._admin.Verify, request, _SCANS_REDIS))

    def explain(self, **chain: Any) -> Reply:
        request = pb.ExplainRequest(**calls.chain_fields(**chain))
        return to_plain(self._call(self._admin.Explain, request, _ASKS_REDIS))

    def idle_call(self, keys: Sequence[bytes]) -> Callable[[], object]:
        """For the benchmark: a call as large as a lookup of these keys, which does nothing."""
        request = cache_pb2.LookupRequest(prompt={"keys": list(keys)})
        release = self._channel.unary_unary(
            "/kvstore.v1.CacheService/Release", cache_pb2.LookupRequest.SerializeToString
        )
        return partial(self._call, release, request)

    def diagnose(self) -> Reply:
        return to_plain(self._call(self._admin.Diagnose, pb.DiagnoseRequest(), _ASKS_REDIS))
