"""Calls to a vLLM server's HTTP routes."""

import json
import re
from contextlib import suppress
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from kvstore.core.errors import KVStoreError, NotFoundError, UnavailableError
from kvstore.core.text import redact_url

# The engine may have to download and process a request's media.
_SECONDS = 60


class EngineApi:
    def __init__(self, url: str, api_key: str | None) -> None:
        url = url if "://" in url else f"http://{url}"
        if not re.match(r"https?://[^/@]+(/|$)", url):
            raise ValueError(f"{redact_url(url)!r} is not an engine's URL: write http://host:port")
        # OpenAI's clients are given the URL with /v1, and curl the whole route.
        self.url = re.sub(r"(/v1(/chat)?(/completions)?)?/*$", "", url, count=1)
        self._api_key = (api_key or "").strip()
        if not (self._api_key.isascii() and self._api_key.isprintable()):
            raise ValueError("an API key is one line of printable ASCII")

    def call(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """Raises NotFoundError if the route is missing or turned off, or the model is unknown."""
        data = None if body is None else json.dumps(body).encode()
        request = Request(self.url + path, data, {"Content-Type": "application/json"})
        if self._api_key:
            request.add_unredirected_header("Authorization", f"Bearer {self._api_key}")
        try:
            with urlopen(request, timeout=_SECONDS) as response:
                return json.load(response)
        except HTTPError as error:
            kind = NotFoundError if error.code in (403, 404, 405) else KVStoreError
            raise kind(f"{request.full_url} answered {error.code}: {_cause(error)}") from None
        except (OSError, HTTPException) as error:
            cause = getattr(error, "reason", error)
            raise UnavailableError(f"cannot reach an engine at {self.url}: {cause}") from None
        except (json.JSONDecodeError, UnicodeDecodeError):
            raise KVStoreError(f"{request.full_url} did not answer with JSON") from None

    def detokenize(self, token_ids: list[int]) -> str:
        match self.call("/detokenize", {"tokens": token_ids}):
            case {"prompt": str(text)}:
                return text
        raise KVStoreError(f"{self.url}/detokenize does not answer as vLLM does")


def _cause(error: HTTPError) -> str:
    if error.code == 401:
        return "give its API key in VLLM_API_KEY or --api-key-file"
    with error, suppress(OSError, HTTPException, ValueError, LookupError, TypeError):
        return " ".join(str(json.load(error)["error"]["message"]).split())[:500]
    return str(error.reason)
