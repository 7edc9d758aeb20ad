"""A running server, as the command line asks it things."""

import http.client
import json
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlencode, urlsplit

from deployments.config.classes import KEY_VARIABLE, first_key
from engine.errors import DegasError

_TIMEOUT = 45  # above the gateway's own wait for a trace


@dataclass(frozen=True)
class AdminClient:
    """Every method raises DegasError."""

    url: str
    api_key: str | None = field(repr=False)

    def text(self, route: str, **query: object) -> str:
        given = urlencode({key: value for key, value in query.items() if value is not None})
        status, text = self._get(f"{route}?{given}" if given else route)
        if status == 200:
            return text
        if status == 401:
            article = "another" if self.api_key else "an"
            raise DegasError(f"{self.url} wants {article} API key; give --api-key or {KEY_VARIABLE}")
        try:
            message = json.loads(text)["error"]["message"]
        except (ValueError, KeyError, TypeError):
            message = "is it a Degas server? check --url"
        raise DegasError(f"{self.url} answered {status}: {message}")

    def listing(self, route: str, key: str, **query: object) -> dict[str, Any]:
        """The JSON of `route`, which holds a list under `key`."""
        text = self.text(route, **query)
        try:
            if isinstance((answer := json.loads(text))[key], list):
                return answer
        except (ValueError, KeyError, TypeError):
            pass
        raise self.foreign(route)

    def foreign(self, route: str) -> DegasError:
        return DegasError(f"{self.url} does not answer {route} as a Degas server does; check --url")

    def _get(self, path: str) -> tuple[int, str]:
        # Not urllib, which would hand the key to a proxy named in the environment, or to wherever it is redirected.
        try:
            parts = urlsplit(self.url if "://" in self.url else f"http://{self.url}")
            kind = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}[parts.scheme]
            if not parts.hostname:
                raise ValueError
            connection = kind(parts.hostname, parts.port, timeout=_TIMEOUT)
        except (KeyError, ValueError, http.client.InvalidURL):
            raise DegasError(f"--url is {self.url!r} but must be like http://HOST:PORT") from None
        key = first_key(self.api_key)
        if not (key.isascii() and key.isprintable()):
            raise DegasError("the API key must be visible ASCII characters")
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        try:
            connection.request("GET", parts.path.rstrip("/").removesuffix("/v1") + path, headers=headers)
            response = connection.getresponse()
            return response.status, response.read().decode(errors="replace")
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise DegasError(f"no answer from {self.url} ({error}); start the server, or check --url") from None
        finally:
            connection.close()
