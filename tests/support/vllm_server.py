"""`vllm serve` on loopback, through its OpenAI API."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from http.client import HTTPConnection

from prometheus_client.parser import text_string_to_metric_families

from kvstore.tools.local_redis import free_port

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def transfer_config(role="kv_both", **settings):
    return {
        "kv_connector": "KVStoreConnector",
        "kv_connector_module_path": "kvstore.integrations.vllm",
        "kv_role": role,
        "kv_connector_extra_config": settings,
    }


class VllmServer:
    """`transfer` is None for plain vLLM. Entering it waits until it answers."""

    def __init__(
        self,
        directory,
        transfer,
        *flags,
        model=MODEL,
        dtype="float32",
        kv_bytes=1 << 29,
        python=(sys.executable,),
        env=None,
    ):
        self.port, self.model = free_port(), str(model)
        self._log = directory / f"vllm-{self.port}.log"
        command = [*python, "-m", "vllm.entrypoints.cli.main", "serve", self.model]
        command += ["--host", "127.0.0.1", "--port", self.port, "--enforce-eager", "--dtype", dtype]
        command += [
            "--block-size",
            32,
            "--kv-cache-memory-bytes",
            kv_bytes,
            "--max-model-len",
            2304,
        ]
        command += ["--enable-prompt-tokens-details", *flags]
        command += ["--kv-transfer-config", json.dumps(transfer)] if transfer else []
        # Development mode adds /reset_prefix_cache.
        self._launch(command, os.environ | {"VLLM_SERVER_DEV_MODE": "1"} | (env or {}))

    def _launch(self, command, env):
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                list(map(str, command)), stdout=log, stderr=log, env=env, start_new_session=True
            )

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def log(self):
        return self._log.read_text()

    def __enter__(self):
        deadline = time.monotonic() + 600
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(ConnectionError):
                self.call("GET", "/health")
                return self
            time.sleep(0.5)
        self.__exit__()
        raise RuntimeError(f"vLLM did not start:\n{self.log[-8000:]}")

    def __exit__(self, *_):
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(40)
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def open(self, method, path, body=None):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=600)
        headers = {"Content-Type": "application/json", "Connection": "close"}
        connection.request(method, path, body and json.dumps(body), headers)
        response = connection.getresponse()
        assert response.status == 200, response.read().decode() + self.log[-4000:]
        return response

    def call(self, method, path, body=None):
        with self.open(method, path, body) as response:
            return response.read().decode()

    def request(self, prompt, max_tokens, **options):
        greedy = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
        return {"model": self.model, "prompt": prompt, "max_tokens": max_tokens} | greedy | options

    def complete(self, prompt, max_tokens=8, **options):
        """The generated token ids, and how many of the prompt's tokens were cached."""
        reply = json.loads(
            self.call("POST", "/v1/completions", self.request(prompt, max_tokens, **options))
        )
        details = reply["usage"]["prompt_tokens_details"] or {}
        return reply["choices"][0]["token_ids"], details.get("cached_tokens", 0)

    def logprobs(self, prompt, max_tokens=8, **options):
        """As `complete`, with the generated tokens' logprobs between the two."""
        request = self.request(prompt, max_tokens, logprobs=0, **options)
        reply = json.loads(self.call("POST", "/v1/completions", request))
        (choice,), details = reply["choices"], reply["usage"]["prompt_tokens_details"] or {}
        logprobs = choice["logprobs"]["token_logprobs"]
        return choice["token_ids"], logprobs, details.get("cached_tokens", 0)

    def first_token(self, prompt, max_tokens=1):
        """Seconds until the first token. Then it hangs up, which aborts a longer request."""
        started = time.perf_counter()
        with self.open(
            "POST", "/v1/completions", self.request(prompt, max_tokens, stream=True)
        ) as reply:
            assert b'"choices"' in reply.readline()
            return time.perf_counter() - started

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.call("GET", "/metrics"))
        samples = [sample for family in families for sample in family.samples]
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    def forget_device_cache(self):
        while not json.loads(self.call("POST", "/reset_prefix_cache"))["success"]:
            time.sleep(0.05)
