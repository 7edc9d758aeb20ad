"""The requests of a soak, drawn from a seed: good ones of each kind, and ones that must be refused."""

import base64
import io
import json
from collections.abc import Callable
from random import Random
from typing import Any, NamedTuple

from PIL import Image

Json = dict[str, Any]

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_WORDS = ("dancer", "stage", "pastel", "horse", "light", "mirror", "river", "café", "blue", "slowly", "and", "the")


class Case(NamedTuple):
    kind: str
    path: str
    body: Json
    schema: Json | None = None  # of the content, or of each call's arguments


class Misfit(NamedTuple):
    name: str
    status: int
    raw: bytes


def words(chance: Random, count: int) -> str:
    return " ".join(chance.choices(_WORDS, k=count))


def draw(chance: Random, kind: str) -> Case:
    case = KINDS[kind](chance)
    sampling = {"seed": chance.randrange(2**31), "temperature": 0.8, "n": chance.choice([1, 1, 1, 2])}
    return case._replace(body=sampling | case.body)


def _user(content: Any) -> Json:
    return {"messages": [{"role": "user", "content": content}]}


def _text(chance: Random) -> Case:
    body = {"prompt": words(chance, chance.randint(5, 500)), "max_tokens": chance.randint(1, 500), "ignore_eos": True}
    extras: list[Json] = [{}, {}, {"stop": ["qu", "zz"]}, {"logprobs": 2}]
    return Case("text", COMPLETIONS, body | chance.choice(extras))


def _chat(chance: Random) -> Case:
    """The opening is shared, so that the prefix cache has pages in use by several requests."""
    content = words(Random(chance.randrange(3)), 200) + words(chance, chance.randint(1, 100))
    return Case("chat", CHAT, _user(content) | {"max_tokens": chance.randint(20, 300)})


def _schema(chance: Random) -> Json:
    """Every value is bounded, so that even random tokens come to an end."""
    fields = {
        "title": {"type": "string", "maxLength": chance.randint(5, 60)},
        "year": {"type": "integer", "minimum": 1834, "maximum": chance.randint(1850, 1917)},
        "tags": {"type": "array", "items": {"enum": chance.sample(_WORDS, 3)}, "minItems": 1, "maxItems": 4},
        "sold": {"type": "boolean"},
    }
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


def _json(chance: Random) -> Case:
    schema = _schema(chance)
    format = {"type": "json_schema", "json_schema": {"name": "painting", "schema": schema}}
    body = _user(f"Describe in JSON: {words(chance, 30)}") | {"response_format": format, "max_tokens": 400}
    return Case("json", CHAT, body, schema)


def _tools(chance: Random) -> Case:
    schema = _schema(chance)
    tools = [{"type": "function", "function": {"name": name, "parameters": schema}} for name in ("file", "sell")]
    choice = chance.choice(["required", {"type": "function", "function": {"name": "sell"}}])
    body = {"tools": tools, "tool_choice": choice, "parallel_tool_calls": False, "max_tokens": 400}
    return Case("tools", CHAT, _user(words(chance, 20)) | body, schema)


def _image(chance: Random) -> Case:
    """Mostly one tile, since scaling a picture up to several costs far more than all the rest of a request."""
    size, detail = chance.choice([((64, 48), "low")] * 4 + [((240, 32), "auto")])
    file = io.BytesIO()
    Image.frombytes("RGB", size, chance.randbytes(3 * size[0] * size[1])).save(file, "PNG")
    content = [_picture(file.getvalue(), detail), {"type": "text", "text": words(chance, 8)}]
    return Case("image", CHAT, _user(content) | {"max_tokens": chance.randint(10, 200)})


def _picture(data: bytes, detail: str = "low") -> Json:
    url = "data:image/png;base64," + base64.b64encode(data).decode()
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


KINDS: dict[str, Callable[[Random], Case]] = {
    "text": _text,
    "chat": _chat,
    "json": _json,
    "tools": _tools,
    "image": _image,
}


def bulky(chance: Random) -> Case:
    """Its stream is about a megabyte, more than the sockets hold for a reader who has stalled."""
    body = {"max_tokens": 600, "ignore_eos": True, "logprobs": True, "top_logprobs": 20, "temperature": 0.8}
    return Case("bulky", CHAT, _user(words(chance, 10)) | body | {"seed": chance.randrange(2**31)})


def _chat_with(**fields: Any) -> bytes:
    return json.dumps(_user("Hello") | {"max_tokens": 4} | fields).encode()


MALFORMED = [
    Misfit("an empty body", 400, b""),
    Misfit("JSON cut short", 400, _chat_with()[:-9]),
    Misfit("bytes that are not UTF-8", 400, _chat_with().replace(b"Hello", b"\xff\xfe")),
    Misfit("deep nesting", 400, b'{"messages": ' + b"[" * 5000 + b"]" * 5000 + b"}"),
    Misfit("a wrong type", 400, _chat_with(messages=7)),
    Misfit("a value out of range", 400, _chat_with(top_p=7)),
    Misfit("an unknown model", 404, _chat_with(model="no-such-model")),
    Misfit("a prompt over the context", 400, _chat_with(**_user("word " * 5000))),
    Misfit("a damaged image", 400, _chat_with(**_user([_picture(b"\x89PNG\r\n\x1a\n" + bytes(64))]))),
    Misfit("an invalid pattern", 400, _chat_with(structured_outputs={"regex": "(["})),
]


def oversized() -> Misfit:
    return Misfit("a body of 33 MiB", 413, b'{"user": "' + b"x" * (33 * 2**20) + b'"}')
