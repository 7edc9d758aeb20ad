"""Which requests share cached prompts and images. A hit shows in `cached_tokens` and in the time to a first token."""

import hashlib
import secrets

from starlette.requests import Request

from deployments.gateway.guard import KEY_DIGEST
from deployments.ray_compat.address import client_address


def scoped_salt(request: Request, salt: str, server_wide: bool) -> str:
    """Equal only for one client's requests with an equal `salt` of their own."""
    client = ("server",) if server_wide else _client(request)
    if client is None and not salt:
        return secrets.token_hex(16)
    return hashlib.sha256(ascii((client, salt)).encode()).hexdigest()


def _client(request: Request) -> tuple[str, ...] | None:
    if key := request.scope.get(KEY_DIGEST):
        return "key", key
    if (address := client_address(request.scope)) is None:
        return None
    # It tells apart the clients of a proxy in front. Beside the true address, a forged one can only narrow.
    return "address", address, *request.headers.getlist("x-forwarded-for")
