"""The endpoint plugin, which adds `/v1/kvstore/` to vLLM's API server. See chat-requests.md."""

import asyncio
import logging
import random
import socket
from dataclasses import asdict
from http import HTTPStatus
from typing import Annotated, Any, Literal, NamedTuple

from fastapi import Depends, FastAPI, Header, HTTPException, Query, Request
from fastapi.responses import JSONResponse
from vllm.entrypoints.serve import create_error_response
from vllm.entrypoints.serve.utils.api_utils import validate_json_request

from kvstore.client.async_client import AsyncClient
from kvstore.core.errors import AccessError, ConflictError, KVStoreError, LimitError
from kvstore.core.results import LookupResult, PrefetchResult
from kvstore.integrations.vllm.logs import log_as_vllm_does
from kvstore.integrations.vllm.rendering import RefusedError, render_prompt

log = logging.getLogger(__name__)

_NO_CONNECTOR = (
    "the kvstore plugin is on, but no engine on this server's machine has a KVStoreConnector:"
    " add one with --kv-transfer-config"
)
# Any other error means that the service is down, or does not know the engine or adapter yet.
_STATUSES: dict[type, HTTPStatus] = {
    AccessError: HTTPStatus.FORBIDDEN,
    ConflictError: HTTPStatus.CONFLICT,
    LimitError: HTTPStatus.TOO_MANY_REQUESTS,
}

Json = dict[str, Any]
Rank = Annotated[int | None, Header(alias="X-data-parallel-rank")]
Timeout = Annotated[float | None, Query(ge=0, le=60)]


class _Engine(NamedTuple):
    rank: int
    name: str
    service: str
    client: AsyncClient

    def answer(self, fields: Json, status: HTTPStatus = HTTPStatus.OK) -> JSONResponse:
        return JSONResponse({"engine": self.name, "data_parallel_rank": self.rank} | fields, status)


class EndpointPlugin:
    name = "kvstore"
    required_tasks = ("generate",)

    def __init__(self) -> None:
        self._engines: list[_Engine] = []

    def attach_router(self, app: FastAPI) -> None:
        checks = [Depends(validate_json_request), Depends(self._require_connector)]
        for route in (self.lookup, self.prefetch, self.render):
            path = f"/v1/kvstore/{route.__name__}"
            app.add_api_route(path, route, methods=["POST"], dependencies=checks, tags=["kvstore"])
        app.add_exception_handler(KVStoreError, _answer_error)
        app.add_exception_handler(RefusedError, _answer_error)

    async def init_state(self, engine_client: Any, state: Any, args: Any) -> None:
        """The engines are asked only now, since a busy one would answer between two steps."""
        log_as_vllm_does()
        addresses = []
        try:
            if engine_client.vllm_config.kv_transfer_config:
                core = engine_client.engine_core
                addresses = await core.call_utility_all_async("kvstore_address")
        except Exception as error:  # vLLM gives a failed call no class of its own.
            log.warning("the engine did not name a kvstore service: %s", error)
        # An engine's service is a Unix socket, which needs no token and serves only its machine.
        self._engines = [
            _Engine(rank, name, service, AsyncClient(service))
            for rank, (name, service, machine) in enumerate(addresses)
            if machine == socket.gethostname()
        ]
        if not self._engines:
            log.warning(_NO_CONNECTOR)

    async def lookup(
        self, body: Json, request: Request, rank: Rank = None, timeout: Timeout = None
    ) -> JSONResponse:
        """Count a chat or completion request's leading blocks in each tier."""
        engines, prompt = self._candidates(rank), await render_prompt(request.app.state, body)
        engine, found = await _holding_most(engines, prompt, timeout)
        return engine.answer(_fields(found))

    async def prefetch(
        self,
        body: Json,
        request: Request,
        rank: Rank = None,
        timeout: Timeout = None,
        tier: Literal["device", "host"] = "device",
        wait: bool = False,
    ) -> JSONResponse:
        """Bring a chat or completion request's blocks up, ahead of the request."""
        engines, prompt = self._candidates(rank), await render_prompt(request.app.state, body)
        engine = engines[0]
        if len(engines) > 1:
            engine, _ = await _holding_most(engines, prompt, timeout=0.05)
        job = await engine.client.prefetch(**prompt, engine=engine.name, tier=tier, timeout=timeout)
        if wait:
            return engine.answer(_fields(await job))
        return engine.answer({"id": job.id}, HTTPStatus.ACCEPTED)

    async def render(self, body: Json, request: Request) -> JSONResponse:
        """Give what a request's keys are made from, for a caller who asks the service itself."""
        prompt = await render_prompt(request.app.state, body)
        services = {each.name: each.service for each in self._engines}
        return JSONResponse(prompt | {"services": services})

    async def _require_connector(self) -> None:
        if not self._engines:
            raise HTTPException(HTTPStatus.NOT_IMPLEMENTED, _NO_CONNECTOR)

    def _candidates(self, rank: int | None) -> list[_Engine]:
        if engines := [each for each in self._engines if rank in (None, each.rank)]:
            return engines
        ranks = ", ".join(str(each.rank) for each in self._engines)
        raise ValueError(f"X-data-parallel-rank is {rank}, but the ranks here are numbered {ranks}")


async def _holding_most(
    engines: list[_Engine], prompt: Json, timeout: float | None
) -> tuple[_Engine, LookupResult]:
    """Ties fall at random, or callers who follow the answer would send every new chat to rank 0."""
    engines = random.sample(engines, len(engines))
    found = await asyncio.gather(
        *(each.client.lookup(**prompt, engine=each.name, timeout=timeout) for each in engines)
    )
    return max(
        zip(engines, found, strict=True),
        key=lambda pair: (
            pair[1].device_blocks,
            pair[1].host_blocks,
            pair[1].disk_blocks,
            pair[1].num_blocks,
        ),
    )


def _fields(result: LookupResult | PrefetchResult) -> Json:
    return asdict(result) | {"num_tokens": result.num_tokens}


async def _answer_error(_: Request, error: Exception) -> JSONResponse:
    if isinstance(error, RefusedError):
        response = error.response
    else:
        status = _STATUSES.get(type(error), HTTPStatus.SERVICE_UNAVAILABLE)
        response = create_error_response(f"kvstore: {error}", type(error).__name__, status)
    return JSONResponse(response.model_dump(), response.error.code)
