"""TLS to Redis: the names that a certificate may have, and what to do when it is refused."""

import ssl
from typing import Any

import redis

STRICT_ADVICE = (
    "To drop only the strict checks that Python 3.13 added, put"
    " ssl_exclude_verify_flags=VERIFY_X509_STRICT in redis_url's query (redis-py 7 or later)."
)

# OpenSSL's X509_V_ERR codes. Only VERIFY_X509_STRICT gives the last ones.
_WRONG_NAME = (62, 64)
_STRICT_ONLY = (78, *range(80, 95))


class TlsConnection(redis.SSLConnection):
    """Accepts a certificate for any one of `names`, a list that a server's connections share."""

    def __init__(self, names: list[str], **options: Any) -> None:
        super().__init__(**options)
        self._names, self._expected = names, names[0]

    def _connect(self) -> Any:
        names = self._names.copy()
        for name in names:
            self._expected = name
            try:
                sock = super()._connect()  # type: ignore[no-untyped-call]
            except ssl.SSLCertVerificationError as error:
                problem = f"certificate verify failed: {error.verify_message.rstrip('.')}"
                if error.verify_code in _WRONG_NAME:
                    continue
                advice = f". {STRICT_ADVICE}" if error.verify_code in _STRICT_ONLY else ""
                raise redis.ConnectionError(problem + advice) from None
            # The next connection tries this name first, and so needs one handshake.
            self._names[:] = dict.fromkeys([name, *names])
            return sock
        raise redis.ConnectionError(
            f"certificate verify failed: name mismatch, it must cover {' or '.join(sorted(names))}"
        )

    def _wrap_socket_with_ssl(self, sock: Any) -> Any:
        # redis-py has no option for the name to verify: it always takes `host`.
        host, self.host = self.host, self._expected
        try:
            return super()._wrap_socket_with_ssl(sock)  # type: ignore[no-untyped-call]
        finally:
            self.host = host
