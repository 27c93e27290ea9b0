"""A router's part: pick the node that can start on a prompt soonest, and warm it.

    python examples/router.py MODEL PROMPT NODE [NODE ...]

PROMPT is token ids separated by commas, or a file with a chat request's JSON. A NODE is a service's
address, or the URL of a vLLM server with the kvstore plugin, which a chat needs. It needs no torch.
"""

import asyncio
import json
import os
import random
import sys
from collections import Counter
from contextlib import AsyncExitStack, suppress
from dataclasses import asdict
from http.client import HTTPException
from pathlib import Path
from typing import Any, NamedTuple
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from prometheus_client.parser import text_string_to_metric_families

import kvstore

Json = dict[str, Any]

# What a token in each tier saves, as a share of computing it. Measure your own.
DEVICE, HOST, DISK, REMOTE = 1.0, 0.8, 0.7, 0.6
# What each request that is ahead costs, in tokens computed.
TOKENS_A_REQUEST = 256
# In seconds.
LOOKUP_TIMEOUT, PREFETCH_TIMEOUT = 0.05, 0.5
# A node that is silent for this long is left out. It includes rendering the request.
NODE_TIMEOUT = 2.0

NODE_ERRORS = (kvstore.KVStoreError, OSError, HTTPException, ValueError)


class Service:
    """A node's service, over gRPC. It hashes token ids, for any engine."""

    def __init__(self, client: kvstore.AsyncClient) -> None:
        self.client = client

    async def lookup(self, request: Json) -> list[Json]:
        # A service cannot see its engines' queues, so its running fetches stand for their load.
        load = (await self.client.status())["prefetches"]["running"]
        engines = await self.client.engines()
        names = [
            each.name for each in engines if request["model"] in (each.model, *each.model_names)
        ]
        if not names:
            raise ValueError(f"its engines run {sorted({each.model for each in engines})}")
        return [
            asdict(await self.client.lookup(request["prompt"], engine=name, timeout=LOOKUP_TIMEOUT))
            | {"name": name, "load": load}
            for name in names
        ]

    async def prefetch(self, request: Json, found: Json) -> Json:
        job = await self.client.prefetch(
            request["prompt"], engine=found["name"], tier="device", timeout=PREFETCH_TIMEOUT
        )
        ready = await job
        return {"tier": ready.tier, "num_tokens": ready.num_tokens}


class Server:
    """A vLLM server, over HTTP. It renders the request itself, with its tools, salt and images."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")

    async def lookup(self, request: Json) -> list[Json]:
        reply, metrics = await asyncio.gather(
            asyncio.to_thread(self._call, f"/v1/kvstore/lookup?timeout={LOOKUP_TIMEOUT}", request),
            asyncio.to_thread(self._call, "/metrics"),
        )
        found = json.loads(reply)
        loads: Counter[int] = Counter()
        for family in text_string_to_metric_families(metrics):
            if family.name in ("vllm:num_requests_running", "vllm:num_requests_waiting"):
                loads.update({int(s.labels["engine"]): int(s.value) for s in family.samples})
        # A server numbers its own ranks from 0, but labels metrics with the whole deployment's.
        rank = found["data_parallel_rank"]
        load = loads[min(loads, default=0) + rank]
        return [found | {"name": f"{self.url}, rank {rank}", "load": load}]

    async def prefetch(self, request: Json, found: Json) -> Json:
        path = f"/v1/kvstore/prefetch?wait=true&timeout={PREFETCH_TIMEOUT}"
        reply = await asyncio.to_thread(self._call, path, request, found["data_parallel_rank"])
        if "tier" not in (ready := dict(json.loads(reply))):
            raise ValueError(f"{self.url} ignored wait=true: give an engine's URL, not a router's")
        return ready

    def _call(self, path: str, body: Json | None = None, rank: int | None = None) -> str:
        data = json.dumps(body).encode() if body else None
        request = Request(self.url + path, data, {"Content-Type": "application/json"})
        if rank is not None:
            request.add_header("X-data-parallel-rank", str(rank))
        if key := os.environ.get("VLLM_API_KEY"):
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        try:
            with urlopen(request, timeout=NODE_TIMEOUT) as response:
                return str(response.read().decode())
        except HTTPError as error:
            hint = " (is VLLM_PLUGINS=kvstore set, and MODEL right?)" if error.code == 404 else ""
            raise OSError(f"{path} answered {error.code}: {error.read(500)!r}{hint}") from None


class Offer(NamedTuple):
    node: Service | Server
    # A lookup's counts, with the engine's `name` and `load`.
    found: Json


def score(found: Json) -> float:
    """The tokens' worth of work that an engine saves, less the work that is ahead of it."""
    # The counts all start at the prompt's first block, so each block counts for its best tier.
    device = found["device_blocks"]
    host = max(device, found["host_blocks"])
    disk = max(host, found.get("disk_blocks", 0))  # An older engine does not say.
    anywhere = max(disk, found["num_blocks"])
    blocks = DEVICE * device + HOST * (host - device) + DISK * (disk - host)
    blocks += REMOTE * (anywhere - disk)
    return float(blocks * found["block_size"] - TOKENS_A_REQUEST * found["load"])


async def offers_of(address: str, node: Service | Server, request: Json) -> list[Offer]:
    try:
        return [Offer(node, found) for found in await node.lookup(request)]
    except NODE_ERRORS as error:
        print(f"leaving out {address}: {error}", file=sys.stderr)
        return []


async def route(request: Json, addresses: list[str]) -> None:
    async with AsyncExitStack() as stack:
        nodes: dict[str, Service | Server] = {}
        for address in addresses:
            if address.startswith(("http://", "https://")):
                nodes[address] = Server(address)
            elif request.keys() == {"model", "prompt"} and not isinstance(request["prompt"], str):
                client = await stack.enter_async_context(kvstore.AsyncClient(address))
                nodes[address] = Service(client)
            else:
                raise ValueError(f"only an engine renders a request: give its URL, not {address}")
        asked = await asyncio.gather(*(offers_of(*each, request) for each in nodes.items()))
        if not (offers := [offer for each in asked for offer in each]):
            raise ValueError(f"no node that answers runs {request['model']}")
        # Ties are common, since all nodes see the same Redis. They must not all go to one engine.
        node, found = max(offers, key=lambda offer: (score(offer.found), random.random()))
        # A real router may send the request on at once: the engine joins the same fetch.
        ready = await node.prefetch(request, found)
        name, tier = found["name"], ready["tier"]
        print(f"send it to {name}: {ready['num_tokens']} tokens are in its {tier} tier")


def read_request(model: str, prompt: str) -> Json:
    with suppress(ValueError):
        return {"model": model, "prompt": [int(token) for token in prompt.split(",")]}
    try:
        return {**json.loads(Path(prompt).read_bytes()), "model": model}
    except (OSError, ValueError, TypeError) as error:
        raise ValueError(f"PROMPT is neither token ids nor a request's file: {error}") from None


if __name__ == "__main__":
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    try:
        asyncio.run(route(read_request(*sys.argv[1:3]), sys.argv[3:]))
    except NODE_ERRORS as error:
        sys.exit(str(error))
