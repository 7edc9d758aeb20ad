"""Fetching the images that requests name by an http(s) URL, from the allowed hosts and no others."""

import asyncio
import re
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager

import aiohttp
from yarl import URL

from deployments.api.errors import ApiError
from engine.errors import DegasError, RequestError
from engine.frontend.call import RawPrompt, Skill, image_places
from engine.images.sources import MAX_IMAGE_BYTES, check_count

FETCH_SECONDS = 10.0  # for one image, redirects included
MAX_REDIRECTS = 3
MAX_FETCHED_BYTES = 64 * 2**20  # for one request
MAX_FETCHING_BYTES = 2**30  # for all whose images are on their way

_MAX_URL = 8192
_WEB = re.compile(r"\s*https?:", re.IGNORECASE)
_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {"User-Agent": "degas", "Accept": "image/*", "Accept-Encoding": "identity"}


class Media:
    """`allowed` holds hosts, each with or without a port. Raises DegasError if one is anything else.

    Other URLs are left as they are: the replica reads data URLs and refuses the rest, so no file is ever opened.
    """

    def __init__(self, allowed: Iterable[str], seconds: float = FETCH_SECONDS) -> None:
        self._allowed = frozenset(map(_host_and_port, allowed))
        self._seconds = seconds
        self._fetching_bytes = 0

    async def fetch_images(self, prompt: RawPrompt, room: Callable[[], AbstractContextManager[None]]) -> None:
        """Replace each image's http(s) URL with its bytes, in place. `room` is held meanwhile, and may refuse."""
        places, field = list(image_places(prompt)), "image_url" if isinstance(prompt, Skill) else "messages"
        check_count(len(places), field)
        places = [(part, key) for part, key in places if isinstance(part.get(key), str) and _WEB.match(part[key])]
        if not places:
            return
        try:
            urls = [self._checked(part[key]) for part, key in places]  # all, before any is asked for
            with room():
                bodies = await self._fetch_all(urls)
        except RequestError as error:
            raise RequestError(str(error), field) from None
        for (part, key), body in zip(places, bodies, strict=True):
            part[key] = body

    async def _fetch_all(self, urls: list[URL]) -> list[bytes]:
        """A session for each request, so that callers share no cookie and no connection."""
        spent = 0

        def spend(count: int) -> None:
            nonlocal spent
            spent += count
            self._fetching_bytes += count
            if spent > MAX_FETCHED_BYTES:
                raise RequestError(f"the images have more than {MAX_FETCHED_BYTES // 2**20} MiB together; send fewer")
            if self._fetching_bytes > MAX_FETCHING_BYTES:
                raise ApiError(
                    503, "too many images are being fetched; send this request again later", code="queue_full"
                )

        async with aiohttp.ClientSession(
            headers=_HEADERS, trust_env=False, auto_decompress=False, cookie_jar=aiohttp.DummyCookieJar()
        ) as session:
            tasks = {url: asyncio.create_task(self._fetch(session, url, spend)) for url in dict.fromkeys(urls)}
            try:
                return await asyncio.gather(*(tasks[url] for url in urls))
            finally:
                for task in tasks.values():
                    task.cancel()
                self._fetching_bytes -= spent
                await asyncio.gather(*tasks.values(), return_exceptions=True)

    async def _fetch(self, session: aiohttp.ClientSession, url: URL, spend: Callable[[int], None]) -> bytes:
        try:
            async with asyncio.timeout(self._seconds):
                for _ in range(1 + MAX_REDIRECTS):
                    async with session.get(url, allow_redirects=False) as response:
                        if response.status not in _REDIRECTS or "Location" not in response.headers:
                            return await _body(response, spend)
                        url = self._checked(response.headers["Location"], after=url)
        except TimeoutError:
            raise RequestError(f"{url.host} did not send the image within {self._seconds:g} seconds") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise RequestError(f"the image could not be fetched from {url.host} ({type(error).__name__})") from None
        raise RequestError(f"the image's URL redirects more than {MAX_REDIRECTS} times; send the final one")

    def _checked(self, text: str, after: URL | None = None) -> URL:
        """The very object that was checked is the one that is fetched, so no second parser can read another host."""
        subject = "the image's URL redirects to one that" if after else "the image's URL"
        try:
            url = after.join(URL(text)) if after else URL(text.strip())
            host, port = url.raw_host, url.port
        except ValueError:
            raise RequestError(f"{subject} is malformed") from None
        if url.scheme not in ("http", "https") or not host or len(text) > _MAX_URL:
            raise RequestError(f"{subject} is not http(s) with a host and at most {_MAX_URL:,} characters")
        if not self._allowed & {(host.rstrip("."), port), (host.rstrip("."), None)}:
            raise RequestError(
                f"{subject} names {host}:{port}, which is not among the server's --allowed-media-domains; "
                "send the image as a data URL"
            )
        return url


async def _body(response: aiohttp.ClientResponse, spend: Callable[[int], None]) -> bytes:
    host = response.url.host
    if response.status != 200:
        raise RequestError(f"{host} answered the image's URL with HTTP {response.status}")
    too_large = f"the image at {host} has more than the {MAX_IMAGE_BYTES // 2**20} MiB allowed; use a smaller one"
    if (response.content_length or 0) > MAX_IMAGE_BYTES:
        raise RequestError(too_large)
    body = bytearray()
    async for piece in response.content.iter_any():
        body += piece
        if len(body) > MAX_IMAGE_BYTES:
            raise RequestError(too_large)
        spend(len(piece))
    return bytes(body)


def _host_and_port(entry: str) -> tuple[str, int | None]:
    try:
        url = URL(f"//{entry.strip()}")
        if url.raw_host and not re.search(r"[/?#@*,\s]", entry.strip()):
            return url.raw_host.rstrip("."), url.explicit_port
    except ValueError:
        pass
    raise DegasError(f"the allowed media domain {entry!r} must be one host, such as example.com or example.com:8443")
