"""vLLM's real engine loop on a thread, around the real scheduler and a stand-in model."""

import queue
import threading
from collections import deque
from concurrent.futures import Future
from types import SimpleNamespace

from vllm.v1.engine import EngineCoreRequestType
from vllm.v1.engine import core as vllm_core


class Loop(vllm_core.EngineCoreProc):
    """Its wait for work, its pause and its `add_lora` are vLLM's own. It sleeps until woken."""

    def __init__(self, make_engine):
        self.input_queue, self.aborts_queue = queue.Queue(), queue.Queue()
        self.shutdown_state = vllm_core.EngineShutdownState.RUNNING
        self.engines_running, self.batch_queue, self.process_input_queue_block = False, None, True
        self._idle_state_callbacks, self._deferred_inputs = [], deque()
        self.model_executor = SimpleNamespace(add_lora=lambda _: True)
        self.engine = make_engine()
        self.scheduler, self.steps = self.engine.scheduler, 0
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def call(self, function, *arguments, **options):
        """Runs it on the loop's thread, as a message from the API server would."""
        done = Future()
        message = done, lambda: function(*arguments, **options)
        self.input_queue.put((EngineCoreRequestType.UTILITY, message))
        return done.result(60)

    def close(self):
        self.call(setattr, self, "shutdown_state", vllm_core.EngineShutdownState.SHUTTING_DOWN)
        self._thread.join()

    def _handle_client_request(self, request_type, request):
        if request_type != EngineCoreRequestType.UTILITY:
            return super()._handle_client_request(request_type, request)
        done, function = request
        try:
            done.set_result(function())
        except Exception as error:
            done.set_exception(error)

    def _finish_pause(self, *_):
        """Here vLLM would wait for its device, and could then unmap the KV cache."""
        self.engine.forget_device()

    def _run(self):
        while self.is_running():
            self._process_input_queue()
            self.steps += self.scheduler.has_requests()
            self.engine.step()
