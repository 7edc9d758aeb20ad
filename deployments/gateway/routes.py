"""The gateway deployment and its routes."""

import asyncio
import time
from collections.abc import AsyncGenerator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from fastapi import FastAPI, Request, Response
from ray.serve.handle import DeploymentHandle
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from deployments.api.body import AnyBody, parse
from deployments.api.errors import ApiError, json_response, respond
from deployments.api.moondream.bodies import SKILL_BODIES, SkillBody
from deployments.api.openai.chat import ChatBody
from deployments.api.openai.completion import CompletionBody
from deployments.api.openai.generation import Generation
from deployments.api.openai.replies import ChatReply, CompletionReply, Reply, token_text
from deployments.api.openai.tokens import DetokenizeBody, TokenizeBody
from deployments.api.openai.whole import whole_response
from deployments.config.classes import ServerConfig
from deployments.gateway.admin import MAX_TRACE_SECONDS, AdminRoutes
from deployments.gateway.api_keys import ApiKeyMiddleware
from deployments.gateway.media import Media
from deployments.gateway.model_client import ModelClient
from deployments.gateway.openapi import Route, describe
from deployments.gateway.origins import OriginMiddleware
from deployments.gateway.salts import scoped_salt
from deployments.gateway.stream import EventStream
from deployments.gateway.upload import UploadMiddleware, read_body
from deployments.messages import Accepted, Output
from deployments.metrics import ErrorCounts
from deployments.ray_compat.deployment_client import DeploymentClient, own_deployment
from deployments.ray_compat.router import hint_for
from engine.errors import RequestError

_TRACE_QUERY: dict[str, dict[str, Any]] = {
    "model": {"type": "string"},
    "replica": {"type": "string"},
    "seconds": {"type": "number", "exclusiveMinimum": 0, "maximum": MAX_TRACE_SECONDS, "default": 1},
}


class Gateway:
    def __init__(self, config: ServerConfig, handles: dict[str, DeploymentHandle]) -> None:
        name, gateways = own_deployment()
        self._models = {
            each.name: ModelClient(each, DeploymentClient(handles[each.name]), name) for each in config.models
        }
        self._by_name = {name: model for model in self._models.values() for name in model.config.names}
        self._oversight = AdminRoutes(
            list(self._models.values()), self._model, gateways if config.gateways > 1 else None
        )
        self._config, self._media = config, Media(config.allowed_media_domains)
        self._seer: ModelClient | None = None
        self._created = int(time.time())

    def __serve_build_asgi_app__(self) -> FastAPI:
        # Plain routes: `parse` reads a body and `describe` makes the schema, so no dependencies are solved.
        app = FastAPI(openapi_url=None, redirect_slashes=False)
        for kind in (ApiError, RequestError, HTTPException, ClientDisconnect, Exception):
            app.add_exception_handler(kind, respond)
        self._add_guards(app)
        app.add_middleware(OriginMiddleware, config=self._config)  # around them: a page must be able to read a refusal
        app.add_middleware(UploadMiddleware)
        for route in self._routes():
            app.add_route(route.path, route.handler, [route.method])
        return app

    def _add_guards(self, app: FastAPI) -> None:
        if self._config.keys:
            app.add_middleware(ApiKeyMiddleware, keys=self._config.keys)

    def _routes(self) -> list[Route]:
        oversight = self._oversight
        return [
            Route("/v1/chat/completions", self._chat, "Answers a conversation.", ChatBody),
            Route("/v1/completions", self._complete, "Continues texts or lists of token ids.", CompletionBody),
            *(
                Route(f"/v1/{skill}", partial(self._skill, body), str(body.__doc__), body)
                for skill, body in SKILL_BODIES.items()
            ),
            Route("/v1/models", self._list_models, "Lists the served models."),
            Route("/v1/models/{name:path}", self._describe_model, "Describes one model."),
            Route("/tokenize", self._tokenize, "Gives the tokens of a text or a conversation.", TokenizeBody),
            Route("/detokenize", self._detokenize, "Gives the text of tokens.", DetokenizeBody),
            Route("/health", oversight.health, "Tells whether every model can be served."),
            Route("/metrics", oversight.metrics, "Gives the metrics of all replicas.", gives="text/plain"),
            Route("/status", oversight.status, "Gives the state of each replica."),
            Route("/trace", oversight.trace, "Gives each replica's latest steps, for Perfetto.", query=_TRACE_QUERY),
            Route("/openapi.json", self._openapi, "Gives this document."),
        ]

    async def mishaps(self) -> list[ErrorCounts]:
        """For the gateway that answers a scrape."""
        return [model.mishaps for model in self._models.values()]

    async def _openapi(self, request: Request) -> Response:
        return json_response(self._description)

    @cached_property
    def _description(self) -> dict[str, Any]:
        return describe(self._routes(), keyed=bool(self._config.keys))

    async def _chat(self, request: Request) -> Response:
        return await self._generate(request, await _read(request, ChatBody), ChatReply)

    async def _complete(self, request: Request) -> Response:
        return await self._generate(request, await _read(request, CompletionBody), CompletionReply)

    async def _generate(self, request: Request, body: Generation, shape: type[Reply]) -> Response:
        model = self._model(body.model)
        accepted, messages = await self._open(request, model, body)
        # Serve has put an id in this header if the client sent none, and repeats it in the response.
        reply = shape(request.headers["x-request-id"], model.name, accepted, body.stream_options)
        if body.stream:
            return EventStream(messages, reply.chunks)
        return await whole_response(reply, messages)

    async def _skill(self, kind: type[SkillBody], request: Request) -> Response:
        body = await _read(request, kind)
        model = self._model(body.model) if body.model else await self._vision_model()
        _, messages = await self._open(request, model, body)
        if body.stream:
            return EventStream(messages, lambda output: output.deltas[0].frames, says_done=False)
        (result,) = (await _whole(messages)).deltas[0].frames
        return json_response(result | {"request_id": request.headers["x-request-id"]})

    async def _open(
        self, request: Request, model: ModelClient, body: Generation | SkillBody
    ) -> tuple[Accepted, AsyncGenerator[Any, None]]:
        salt = scoped_salt(request, body.cache_salt, self._config.cache_scope == "server")
        call = replace(body.to_call(), cache_salt=salt)
        hint = hint_for(call)  # while each image is still named by its URL
        await self._media.fill(call.prompts[0], model.lobby.fetching)
        messages = model.generate(call, hint)
        try:
            accepted = await anext(messages)
        except ApiError as error:
            error.field = body.culprit(error.field)
            raise
        assert isinstance(accepted, Accepted)
        return accepted, messages

    async def _tokenize(self, request: Request) -> Response:
        body = await _read(request, TokenizeBody)
        model, prompt = self._model(body.model), body.to_prompt()
        await self._media.fill(prompt, model.lobby.fetching)
        tokens, pieces, context = await model.ask("tokenize", prompt, body.return_token_strs)
        texts = [token_text(piece) for piece in pieces] if body.return_token_strs else None
        return json_response({"count": len(tokens), "max_model_len": context, "tokens": tokens, "token_strs": texts})

    async def _detokenize(self, request: Request) -> Response:
        body = await _read(request, DetokenizeBody)
        return json_response({"prompt": await self._model(body.model).ask("detokenize", body.tokens)})

    async def _list_models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": await asyncio.gather(*map(self._card, self._by_name))})

    async def _describe_model(self, request: Request) -> Response:
        return json_response(await self._card(request.path_params["name"]))

    async def _card(self, name: str) -> dict[str, Any]:
        model = self._model(name)
        context = min((report.info.max_model_len for report in await model.reports()), default=None)
        card = {"id": name or model.name, "object": "model", "created": self._created, "owned_by": "degas"}
        return card | {"root": model.name, "max_model_len": context}

    async def _vision_model(self) -> ModelClient:
        """Moondream's client names no model, so among several it gets the first that sees, or the first asleep."""
        if not self._seer and len(self._models) > 1:
            reports = await asyncio.gather(*(model.reports() for model in self._models.values()))
            seeing = (self._models[each.model] for found in reports for each in found if each.info.vision)
            self._seer = next(seeing, None)
            asleep = [model for model, found in zip(self._models.values(), reports, strict=True) if not found]
            if asleep and not self._seer:
                return asleep[0]
        return self._seer or self._model(None)

    def _model(self, name: str | None) -> ModelClient:
        if not name and len(self._models) == 1:
            (name,) = self._models
        if name not in self._by_name:
            fault = f"the model {name[:200]!r} is not served here" if name else "the request names no model"
            raise ApiError(404, f"{fault}; use {' or '.join(self._by_name)}", "model", "model_not_found")
        return self._by_name[name]


async def _whole(messages: AsyncGenerator[Output, None]) -> Output:
    (output,) = [message async for message in messages]
    return output


async def _read(request: Request, kind: type[AnyBody]) -> AnyBody:
    return parse(kind, await read_body(request))
