"""A link to a local Redis that is fast until it is told to be slow."""

import socket
import threading
import time
from contextlib import suppress


class Relay:
    def __init__(self, ledger, port):
        self._port, self._bytes_a_second, self._delay = port, None, 0
        self._listener = socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=self._accept, daemon=True).start()

    def port(self):
        return self._listener.getsockname()[1]

    def limit(self, bytes_a_second):
        """For each connection, each way."""
        self._bytes_a_second = bytes_a_second

    def delay(self, seconds):
        """Before each piece that is passed on, each way."""
        self._delay = seconds

    def _accept(self):
        while True:
            threading.Thread(target=self._join, args=self._listener.accept()[:1]).start()

    def _join(self, near):
        with near, suppress(OSError), socket.create_connection(("127.0.0.1", self._port)) as far:
            replies = threading.Thread(target=self._pump, args=(far, near))
            replies.start()
            self._pump(near, far)
            replies.join()

    def _pump(self, source, target):
        buffer = memoryview(bytearray(1 << 20))
        with suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while size := source.recv_into(buffer, 8192 if self._bytes_a_second else 0):
                if rate := self._bytes_a_second:
                    time.sleep(min(size, 8192) / rate)
                if self._delay:
                    time.sleep(self._delay)
                target.sendall(buffer[:size])
        for end in (source, target):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
