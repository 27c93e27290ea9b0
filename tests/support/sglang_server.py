"""SGLang's HTTP server on loopback.

Importing SGLang takes far longer than starting a tiny model, and each of a server's processes
would do it anew. So one process, this module run as a program, imports it and forks the servers.
"""

import atexit
import functools
import gc
import json
import multiprocessing
import os
import pkgutil
import runpy
import signal
import subprocess
import sys
import threading
import time
import traceback
from contextlib import suppress
from http.client import HTTPConnection
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from kvstore.tools.local_redis import free_port

# Of SGLang's model files, which it otherwise imports by the hundred.
_ARCHITECTURES = {"llama", "deepseek_v2", "gemma3_causal", "falcon_h1"}
_FLAGS = """
    --host 127.0.0.1 --device cpu --dtype float32 --attention-backend torch_native --page-size 16
    --max-total-tokens 8192 --max-running-requests 4 --random-seed 0
    --grammar-backend none --skip-tokenizer-init --skip-server-warmup --admin-api-key admin
"""
_ENVIRONMENT = {
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_OFFLINE": "1",
    # Also because a pool of threads does not survive a fork.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    # Or it allows one rank for each NUMA node. Only its own CPU kernels would bind a thread.
    "SGLANG_CPU_OMP_THREADS_BIND": "0|0|0|0",
    "SGLANG_MAMBA_CONV_DTYPE": "float32",
    # Or /health would run a request, and leave it in the cache.
    "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",
}
_forking = threading.Lock()


class Generated(NamedTuple):
    tokens: list[int]
    logprobs: list[float]
    cached_tokens: int
    meta_info: dict


class SglangServer:
    """It starts when made, and entering it waits until it answers.

    `model` is from `sglang_models`. Later flags override earlier ones. `env` is set after SGLang
    is imported, so it misses the few variables that are read on import.
    """

    def __init__(self, directory, model, *flags, sleep_on_idle=True, overlap=False, env=None):
        self.port = free_port()
        home = Path(directory).absolute() / f"sglang-{self.port}"
        home.mkdir(parents=True)
        self.log_path = home / "log"
        self.log_path.touch()
        arguments = ["--model-path", model.path, "--port", self.port, "--nccl-port", free_port()]
        arguments += [*_FLAGS.split(), *model.flags, *flags, *["--sleep-on-idle"] * sleep_on_idle]
        arguments += [] if overlap else ["--disable-overlap-schedule"]
        # Over TCP, torch's rendezvous listens on every interface.
        rendezvous = {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{home}/rendezvous"}
        request = {
            "arguments": list(map(str, arguments)),
            "env": os.environ | _ENVIRONMENT | rendezvous | (env or {}),
            "log": str(self.log_path),
            "stand_ins": model.stand_ins,
        }
        with _forking:
            print(json.dumps(request), file=preload().stdin, flush=True)
            reply = preload().stdout.readline()
        if not reply:
            raise RuntimeError("SGLang could not be imported: see the standard error")
        self.pid = int(reply)

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    @property
    def running(self):
        return self.pid in _members(self.pid)

    def __enter__(self):
        deadline = time.monotonic() + 180
        try:
            while self.running and time.monotonic() < deadline:
                with suppress(ConnectionError):
                    if self.request("GET", "/health")[0] == 200:
                        return self
                time.sleep(0.1)
            raise RuntimeError(f"SGLang did not start:\n{self.log[-8000:]}")
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_):
        _kill(self.pid)
        while _members(self.pid):
            time.sleep(0.02)

    def terminate(self, timeout=60):
        """Ask for an orderly shutdown, which takes seconds. Leaving the context kills at once."""
        os.kill(self.pid, signal.SIGTERM)
        deadline = time.monotonic() + timeout
        while self.running:
            assert time.monotonic() < deadline, self.log[-4000:]
            time.sleep(0.1)

    def request(self, method, path, body=None):
        """The status and the reply, decoded if it is JSON."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=120)
        try:
            payload = None if body is None else json.dumps(body)
            headers = {"Content-Type": "application/json", "Authorization": "Bearer admin"}
            connection.request(method, path, payload, headers)
            response = connection.getresponse()
            text = response.read().decode()
        finally:
            connection.close()
        is_json = response.getheader("Content-Type", "").startswith("application/json")
        return response.status, json.loads(text) if is_json else text

    def _call(self, method, path, body=None):
        try:
            status, reply = self.request(method, path, body)
        except OSError as error:
            raise RuntimeError(f"SGLang did not answer:\n{self.log[-8000:]}") from error
        assert status == 200, f"{status} {reply}\n{self.log[-4000:]}"
        return reply

    def get(self, path):
        return self._call("GET", path)

    def post(self, path, json=None):
        return self._call("POST", path, json)

    def generate(self, token_ids, new_tokens=4, **fields):
        """Greedily. `fields` are those of /generate, such as `lora_path` or `cache_salt`."""
        sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
        body = {"input_ids": list(token_ids), "sampling_params": sampling, "return_logprob": True}
        meta = self.post("/generate", body | fields)["meta_info"]
        rows = meta["output_token_logprobs"]
        return Generated([r[1] for r in rows], [r[0] for r in rows], meta["cached_tokens"], meta)

    def forget_device_cache(self):
        # It refuses unless it is idle.
        self.post("/flush_cache?timeout=30")


@functools.cache
def preload():
    """Start importing SGLang in the background. The first server does so if nobody has."""
    models = Path(find_spec("sglang").origin).parent / "srt" / "models"
    unused = {module.name for module in pkgutil.iter_modules([str(models)])} - _ARCHITECTURES
    process = subprocess.Popen(
        [sys.executable, "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        cwd=Path(__file__).parents[__name__.count(".")],
        env=os.environ | _ENVIRONMENT | {"SGLANG_DISABLED_MODEL_ARCHS": ",".join(unused)},
        start_new_session=True,
    )
    atexit.register(process.communicate)
    return process


def _members(group):
    """The live processes of a process group."""
    members = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, ValueError):
            state, _, its_group, *_ = stat.read_text().rpartition(")")[2].split()
            if int(its_group) == group and state != "Z":
                members.append(int(stat.parent.name))
    return members


def _kill(group):
    with suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)


def _launch(arguments, env, log, stand_ins):
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    os.environ.update(env)
    for name in stand_ins:
        getattr(import_module(".sglang_kernels", __package__), name)()
    # SGLang insists on spawning its schedulers for CUDA's sake.
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *_, **__: None
    sys.argv[1:] = arguments
    runpy.run_module("sglang.launch_server", run_name="__main__")


def _fork_servers():
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    gc.disable()
    for module in ("entrypoints.http_server", "managers.scheduler", "models.registry"):
        import_module(f"sglang.srt.{module}")
    gc.freeze()
    gc.enable()
    servers = []
    for line in sys.stdin:
        if pid := os.fork():
            os.setpgid(pid, pid)
            servers.append(pid)
            print(pid, file=replies, flush=True)
            continue
        try:
            os.setpgid(0, 0)
            replies.close()
            _launch(**json.loads(line))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    # None was reaped, so no id has passed to another process.
    for pid in servers:
        _kill(pid)
    os._exit(0)


if __name__ == "__main__":
    _fork_servers()
