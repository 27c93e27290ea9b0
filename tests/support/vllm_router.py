"""The real `vllm-router` on loopback, set up as docs/routers.md says."""

import json
import os
import sys

from kvstore.tools.local_redis import free_port
from support.vllm_server import VllmServer

# vLLM binds this one endpoint to VLLM_HOST_IP, which scripts/vllm-python sets to 127.0.0.1.
_FREE_PORT = "tcp://*:0"
_EVENTS = {"enable_kv_cache_events": True, "endpoint": _FREE_PORT, "replay_endpoint": _FREE_PORT}
ENGINE_FLAGS = ("--enable-scale-out", "--kv-events-config", json.dumps(_EVENTS))
# The model runs in the scheduler's process, as on one GPU. vLLM's CPU back end would start a
# worker that spins between steps, and takes a core from the other engine.
ENGINE_ENV = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "OMP_NUM_THREADS": "1"}


def event_source(engine):
    (source,) = json.loads(engine.call("GET", "/kv_event_sources")).values()
    return source


class VllmRouter(VllmServer):
    """`engines` are running, with ENGINE_FLAGS. It serves their API."""

    def __init__(self, directory, engines, *flags, python=(sys.executable,)):
        self.port, self.model = free_port(), engines[0].model
        self._log = directory / f"router-{self.port}.log"
        command = [*python, "-m", "vllm_router.launch_router", "--policy", "kv_aware", *flags]
        command += ["--host", "127.0.0.1", "--port", self.port]
        command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
        command += ["--kv-event-model", self.model, "--kv-event-block-size", 32]
        command += ["--worker-urls", *(engine.url for engine in engines)]
        for engine in engines:
            source = event_source(engine)
            command += ["--kv-event-source", f"{engine.url}={source['endpoint']}"]
            command += ["--kv-event-replay-source", f"{engine.url}={source['replay_endpoint']}"]
        self._launch(command, os.environ)
