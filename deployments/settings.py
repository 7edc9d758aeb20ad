"""The settings as a mapping, from a YAML file or a builder's arguments, checked against the config classes."""

import difflib
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from deployments import document
from deployments.config import ModelConfig, ServerConfig
from engine.config import EngineConfig
from engine.errors import DegasError


def _types(config: type) -> dict[str, Any]:
    return {each.name: each.type for each in fields(config) if "help" in each.metadata}


SERVER_KEYS, MODEL_KEYS, ENGINE_KEYS = _types(ServerConfig), _types(ModelConfig), _types(EngineConfig)
_WORDS = {int: "a whole number", float: "a number", str: "text", bool: "true or false"}


def read(path: Path, **overrides: Any) -> ServerConfig:
    """`overrides` are server keys that win over the file's. Raises DegasError."""
    try:
        return parse(document.read(path), path.parent, **overrides)
    except DegasError as error:
        raise DegasError(f"{path}: {error}") from None


def parse(settings: object, folder: Path = Path(), **overrides: Any) -> ServerConfig:
    """A model's folder is looked for in `folder` first. Raises DegasError."""
    if not isinstance(settings, Mapping):
        raise DegasError("the settings must be keys and values, with a list of models under the key models")
    server = _checked(settings, SERVER_KEYS | {"models": list}, MODEL_KEYS | ENGINE_KEYS, "in an entry of models")
    if "models" not in server:
        raise DegasError("the key models is missing; list at least one model under it")
    models = []
    for number, entry in enumerate(server.pop("models")):
        try:
            models.append(_model(entry, folder))
        except DegasError as error:
            raise DegasError(f"models[{number}]: {error}") from None
    return ServerConfig(tuple(models), **server | overrides)


def _model(entry: object, folder: Path) -> ModelConfig:
    if not isinstance(entry, Mapping):
        raise DegasError("each entry must be keys and values, such as `- model: owner/name`")
    values = _checked(entry, MODEL_KEYS | ENGINE_KEYS, SERVER_KEYS, "at the top, beside models")
    if not values.get("model", "").strip():
        raise DegasError("the key model is missing or empty; give a name on the Hugging Face hub, or a folder")
    engine = {key: values.pop(key) for key in ENGINE_KEYS if key in values}
    if values.get("served_model_name") is None:
        values["served_model_name"] = engine["model"]
    if found := _folder(folder, engine["model"]):
        engine["model"] = found
    return ModelConfig(EngineConfig(**engine), **values)


def _folder(parent: Path, model: str) -> str | None:
    try:
        path = parent / Path(model).expanduser()
        return str(path.absolute()) if path.is_dir() else None
    except (OSError, RuntimeError, ValueError):
        return None


def _checked(settings: Mapping, types: dict[str, Any], others: dict[str, Any], their_place: str) -> dict[str, Any]:
    for key in settings:
        if key in others:
            raise DegasError(f"the key {key} belongs {their_place}")
        if key not in types:
            close = difflib.get_close_matches(str(key).lower(), types, 1)
            advice = f"did you mean {close[0]}?" if close else f"the keys are {', '.join(types)}"
            raise DegasError(f"unknown key {str(key)[:80]!r}; {advice}")
    return {key: _value(key, value, types[key]) for key, value in settings.items()}


def _value(key: str, value: Any, kind: Any) -> Any:
    """Exact types: to isinstance, true is a whole number."""
    if any(isinstance(each, str) and not each.isprintable() for each in (value if type(value) is list else [value])):
        raise DegasError(f"{key} holds a line break, a tab or an invisible character; type it again")
    if kind is list:
        if type(value) in (list, tuple):
            return list(value)
        wanted = "a list, with a dash before each entry"
    elif get_origin(kind) is tuple:
        if type(value) in (list, tuple) and all(type(each) is str for each in value):
            return tuple(value)
        wanted = "a list of texts, such as [one, another]"
    elif get_origin(kind) is Literal:
        if any(type(value) is type(each) and value == each for each in get_args(kind)):
            return value
        wanted = "one of " + ", ".join(map(str, get_args(kind)))
    else:
        kinds = get_args(kind) or (kind,)
        # An empty api_key is a template that was not filled in, and must not open the server.
        if type(value) in kinds and (key, value) != ("api_key", None):
            return value
        if kind is float and type(value) is int and abs(value) < 2**63:
            return float(value)
        wanted = _WORDS[kinds[0]]
        if kinds[0] is str and not isinstance(value, list | dict | None):
            wanted += "; put it in quotes"
    raise DegasError(f"{key} is {_shown(key, value)} but must be {wanted}")


def _shown(key: str, value: object) -> str:
    if value is None:
        return "empty"
    if key == "api_key":
        return "of another type"
    if isinstance(value, list | dict):  # never spelled out: aliases can make it huge, and it may hold the key
        return "a list" if isinstance(value, list) else "keys and values"
    return f"the text {value[:80]!r}" if isinstance(value, str) else str(value)[:80]
