"""What each node has below its engine's own cache: host memory, and then a shared Redis."""

import json
import socket
import subprocess
import uuid
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from agent_replay import BLOCK_TOKENS

from kvstore.tools.local_redis import free_port
from support.servers import ROOT, Service, wait_until
from support.vllm_server import transfer_config


@dataclass(frozen=True)
class Site:
    """`stack` stops whatever a cache starts."""

    stack: ExitStack
    directory: Path
    host_bytes: int
    redis_port: int


class NoCache:
    """Plain vLLM. The others add to it."""

    python: tuple[str, ...] = (str(ROOT / "scripts/vllm-python"), "0.33.0")
    # The engine's --kv-transfer-config.
    transfer: dict[str, Any] | None = None

    def __init__(self, site: Site) -> None:
        pass

    def empty(self) -> None:
        """Needed only by a cache that has several runs."""


class KVStore(NoCache):
    settings: ClassVar[dict[str, float]] = {}

    def __init__(self, site: Site) -> None:
        url = f"redis://127.0.0.1:{site.redis_port}"
        service = Service(site.directory, redis_url=url, host_memory=site.host_bytes)
        self._service = site.stack.enter_context(service)
        self.transfer = transfer_config(service=service.address, **self.settings)

    def empty(self) -> None:
        # A restart also ends the advice, and what the policy has learnt.
        self._service.kill()
        self._service.start()
        wait_until(self._service.admin.engines)


class KVStoreForAgents(KVStore):
    """Its prefetches may use all of the device, since every caller advises."""

    settings: ClassVar[dict[str, float]] = {"device_hint_share": 1}


class LMCache(NoCache):
    """Its server, without the HTTP frontend, the coordinator or the metrics port."""

    python = (str(ROOT / "scripts/vllm-lmcache-python"),)

    def __init__(self, site: Site) -> None:
        port, log = free_port(), site.directory / f"lmcache-{uuid.uuid4().hex}.log"
        redis = {"type": "resp", "host": "127.0.0.1", "port": site.redis_port, "num_workers": 2}
        # Chunks as small as vLLM's blocks, and answers saved too, give it the hits that we get.
        options = (
            f"--host 127.0.0.1 --port {port} --disable-metrics --disable-logging "
            f"--chunk-size {BLOCK_TOKENS} --l1-size-gb {site.host_bytes / 2**30} --no-l1-use-lazy "
            "--eviction-policy LRU --l2-prefetch-policy retain "
            f"--supported-transfer-mode engine_driven --shm-name {log.stem}"
        )
        command = [*self.python, "-m", "lmcache.v1.multiprocess.server", *options.split()]
        with log.open("w") as output:
            server = subprocess.Popen(
                [*command, "--l2-adapter", json.dumps(redis)], stdout=output, stderr=output
            )
        site.stack.enter_context(server)
        site.stack.callback(server.terminate)
        wait_until(lambda: _listens(port) or server.poll() is not None, 300)
        if server.poll() is not None:
            raise RuntimeError(f"LMCache's server did not start:\n{log.read_text()[-4000:]}")
        settings = {
            "host": "tcp://127.0.0.1",
            "port": port,
            "mp_transfer_mode": "engine_driven",
            "save_decode_cache": True,
            "eager_prefetch": True,
        }
        self.transfer = {
            "kv_connector": "LMCacheMPConnector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {f"lmcache.mp.{k}": v for k, v in settings.items()},
        }


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
