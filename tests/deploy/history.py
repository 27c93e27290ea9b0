"""A real Prometheus, which can be given days of samples at once."""

import http.client
import json
import struct
from contextlib import closing
from urllib.parse import urlencode

from deploy.kubelet import Program, get
from kvstore.tools.local_redis import free_port

# The alerts that need hours of samples, or kube-state-metrics. test_alerts.py covers them.
ON_HISTORY = {
    "KVStoreHitRateCollapsed",
    "KVStoreNoEngines",
    "KVStoreEngineNotAttached",
    "KVStoreRolloutStuck",
    "KVStorePodsUnavailable",
    "KVStoreErasuresBehind",
}


class Prometheus(Program):
    def __init__(self, folder, config):
        self._port = free_port()
        (folder / "prometheus.json").write_text(json.dumps(config))
        flags = [
            "--config.file=prometheus.json",
            f"--web.listen-address=127.0.0.1:{self._port}",
            "--web.enable-remote-write-receiver",
            # So that all samples stay in memory, where old ones can be added.
            "--storage.tsdb.min-block-duration=1y",
            "--storage.tsdb.max-block-duration=1y",
        ]
        super().__init__(["prometheus", *flags], folder / "prometheus.log")

    def __enter__(self):
        try:
            self.wait_for(lambda: get(self._port, "/-/ready")[0] == 200)
        except BaseException:
            self.kill()
            raise
        return self

    def query(self, expression, kind="query", **times):
        status, text = get(self._port, f"/api/v1/{kind}?{urlencode({'query': expression} | times)}")
        assert status == 200, text
        return json.loads(text)["data"]["result"]

    def write(self, series):
        """Takes pairs of labels and samples, each sample a time in seconds and a value."""
        request = b"".join(_field(1, _series(*each)) for each in series)
        # Snappy's format, with the whole as one literal.
        body = _varint(len(request)) + struct.pack("<BI", 63 << 2, len(request) - 1) + request
        with closing(http.client.HTTPConnection("127.0.0.1", self._port, timeout=60)) as connection:
            connection.request("POST", "/api/v1/write", body)
            reply = connection.getresponse()
            assert reply.status == 204, reply.read()


def _series(labels, samples):
    """The TimeSeries message of the remote write protocol."""
    names = [_field(1, k.encode()) + _field(2, v.encode()) for k, v in sorted(labels.items())]
    points = [struct.pack("<BdB", 9, value, 16) + _varint(at * 1000) for at, value in samples]
    return b"".join([*(_field(1, it) for it in names), *(_field(2, it) for it in points)])


def _field(number, data):
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
