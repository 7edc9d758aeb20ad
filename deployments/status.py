"""`degas status`: each replica's state, load and bubble, as a running server reports them."""

import json
from typing import Any

import click

from deployments.config import KEY_VARIABLE
from engine.errors import DegasError

_COLUMNS = (  # title, field, format
    ("replica", "id", ""),
    ("state", "state", ""),
    ("device", "device_name", ""),
    ("node", "node", ""),
    ("gpu", "gpu", ""),
    ("running", "running", ","),
    ("waiting", "waiting", ","),
    ("kv", "kv_used", ".0%"),
    ("bubble", "bubble", ".1%"),
    ("tokens/s", "tokens_per_second", ",.0f"),
)


@click.command()
@click.option("--url", default="http://127.0.0.1:8000", show_default=True, help="The server.")
@click.option("--api-key", envvar=KEY_VARIABLE, help=f"The server's key. Default: {KEY_VARIABLE}.")
@click.option("--json", "as_json", is_flag=True, help="Print the server's answer as it is.")
def status(url: str, api_key: str | None, as_json: bool) -> None:
    """Show each replica's state, load and bubble."""
    answer = _fetch(url, api_key)
    click.echo(json.dumps(answer, indent=2) if as_json else "\n\n".join(map(_table, answer["models"])))


def _table(model: dict[str, Any]) -> str:
    replicas, fewest, most = model["replicas"], model["min_replicas"], model["max_replicas"]
    ready = sum(each["state"] == "ready" for each in replicas)
    title = f"{model['name']}: {ready} ready, {model['wanted']} wanted"
    if fewest != most:
        title += f", scales from {fewest} to {most}"
    if not replicas:
        return title
    columns = []
    for heading, field, spec in _COLUMNS:
        cells = [heading, *("-" if each.get(field) is None else format(each[field], spec) for each in replicas)]
        width = max(map(len, cells))
        columns.append([cell.rjust(width) if spec else cell.ljust(width) for cell in cells])
    return "\n".join([title, *("  " + "  ".join(row) for row in zip(*columns, strict=True))])


def _fetch(url: str, api_key: str | None) -> dict[str, Any]:
    # Not urllib, which would hand the key to a proxy named in the environment, or to wherever it is redirected.
    import http.client
    from urllib.parse import urlsplit

    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        kind = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}[parts.scheme]
        connection = kind(parts.hostname or "", parts.port, timeout=30)
    except (KeyError, ValueError, http.client.InvalidURL):
        raise DegasError(f"--url is {url!r} but must be like http://HOST:PORT") from None
    if api_key and not (api_key.isascii() and api_key.isprintable()):
        raise DegasError("the API key must be visible ASCII characters, without line breaks")
    try:
        path = parts.path.rstrip("/").removesuffix("/v1") + "/status"
        connection.request("GET", path, headers={"Authorization": f"Bearer {api_key}"} if api_key else {})
        response = connection.getresponse()
        body = response.read()
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise DegasError(f"no answer from {url} ({error}); start the server, or check --url") from None
    finally:
        connection.close()
    if response.status == 401:
        raise DegasError(f"{url} wants {'another' if api_key else 'an'} API key; give --api-key or {KEY_VARIABLE}")
    try:
        answer = json.loads(body)
        if all("replicas" in model for model in answer["models"]):
            return answer
    except (ValueError, KeyError, TypeError):
        pass
    raise DegasError(f"{url} answered {response.status}, and not with the status of a Degas server; check --url")
