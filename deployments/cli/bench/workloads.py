"""The requests of the load benchmark. A seed decides them all."""

import base64
import io
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from random import Random
from typing import Any, NamedTuple

from engine.bench.workloads import SCHEMAS

Json = dict[str, Any]

CHAT = "/v1/chat/completions"
IMAGE_SIZE = (800, 600)
# After a space, each is one token in the usual vocabularies.
_WORDS = """time year people way day thing world life hand part place case week home water room mother area money story
fact month book eye job word side kind head house friend father power hour game line end law car city name team idea
body back face level door health art war history party result change morning reason girl moment air force""".split()  # noqa: SIM905


class HttpRequest(NamedTuple):
    route: str
    body: Json


@dataclass(frozen=True)
class Traffic:
    model: str
    workload: str = "chat"
    prompt_tokens: int = 32  # without the template's, the shared prefix or the image's
    reply_tokens: int = 110
    prefix_tokens: int = 1024
    temperature: float = 0.7
    seed: int = 0
    plain: bool = False  # only OpenAI's own fields


class RequestSource:
    """One run's requests. They are the same on every server, however many an earlier run has taken."""

    def __init__(self, traffic: Traffic, run: str) -> None:
        self.traffic, self.chance = traffic, Random(f"{traffic.seed} {run}")
        self.prefix = words(traffic.prefix_tokens, self.chance)
        # Or a second run with the same seed would find all its prompts in the cache.
        self._salt = {} if traffic.plain else {"cache_salt": secrets.token_hex(8)}

    def next(self, share: float = 1) -> HttpRequest:
        """With a reply of at most that share of the usual length."""
        route, body = WORKLOADS[self.traffic.workload](self, max(1, round(share * self.traffic.reply_tokens)))
        return HttpRequest(route, {"model": self.traffic.model} | body | self._salt)

    def prompt(self) -> str:
        return words(self.traffic.prompt_tokens, self.chance)

    def chat(self, messages: list[Json], max_tokens: int, **fields: Any) -> HttpRequest:
        fields |= {"temperature": self.traffic.temperature, "seed": self.chance.getrandbits(31)}
        if not self.traffic.plain and "response_format" not in fields:
            fields["ignore_eos"] = True
        return streamed_chat(messages, max_tokens, **fields)


def streamed_chat(messages: list[Json], max_tokens: int, **fields: Any) -> HttpRequest:
    stream = {"stream": True, "stream_options": {"include_usage": True}}
    return HttpRequest(CHAT, {"messages": messages, "max_tokens": max_tokens} | stream | fields)


def words(count: int, chance: Random) -> str:
    return " ".join(chance.choices(_WORDS, k=count))


def _chat(source: RequestSource, max_tokens: int) -> HttpRequest:
    return source.chat([{"role": "user", "content": source.prompt()}], max_tokens)


def _shared_prefix(source: RequestSource, max_tokens: int) -> HttpRequest:
    messages = [{"role": "system", "content": source.prefix}, {"role": "user", "content": source.prompt()}]
    return source.chat(messages, max_tokens)


def _json(source: RequestSource, max_tokens: int) -> HttpRequest:
    format = {"type": "json_schema", "json_schema": {"name": "record", "schema": source.chance.choice(SCHEMAS)}}
    return source.chat([{"role": "user", "content": source.prompt()}], max_tokens, response_format=format)


def _image(source: RequestSource, max_tokens: int) -> HttpRequest:
    image = {"type": "image_url", "image_url": {"url": _new_image(source.chance)}}
    return source.chat([{"role": "user", "content": [image, {"type": "text", "text": source.prompt()}]}], max_tokens)


def _detect(source: RequestSource, max_tokens: int) -> HttpRequest:
    settings = {"max_tokens": max_tokens, "seed": source.chance.getrandbits(31)}
    body = {"image_url": _new_image(source.chance), "object": words(1, source.chance), "settings": settings}
    return HttpRequest("/v1/detect", body)


def _new_image(chance: Random) -> str:
    """Another quantization table gives other pixels, so no cache knows the image, and the client encodes nothing."""
    jpeg = bytearray(_jpeg())
    table = jpeg.index(b"\xff\xdb") + 5  # past the marker, the length and the table's number
    for at in range(table, table + 12):
        jpeg[at] += chance.randrange(4)
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"


@cache
def _jpeg() -> bytes:
    from PIL import Image  # not at the top, so that the command's help stays quick

    coarse = (IMAGE_SIZE[0] // 10, IMAGE_SIZE[1] // 10)
    noise = Image.frombytes("RGB", coarse, Random(0).randbytes(3 * coarse[0] * coarse[1]))
    noise.resize(IMAGE_SIZE).save(file := io.BytesIO(), "JPEG", quality=75)
    return file.getvalue()


WORKLOADS: dict[str, Callable[[RequestSource, int], HttpRequest]] = {
    "chat": _chat,
    "shared-prefix": _shared_prefix,
    "json": _json,
    "image": _image,
    "detect": _detect,
}
