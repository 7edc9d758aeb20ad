"""The address of a request's client, which Serve's proxies hide or take from a header that anyone can send."""

import hashlib
import os
import sys
from functools import cache

from starlette.datastructures import Headers
from starlette.types import Scope

from deployments.variables import HAPROXY_MODULE

ADDRESS_HEADER = "x-degas-client"


@cache
def seal() -> str:
    """HAProxy puts it before the address, so that whoever reaches a gateway's own port cannot pose as HAProxy."""
    return hashlib.sha256(f"{ADDRESS_HEADER} {os.environ.get('RAY_AUTH_TOKEN', '')}".encode()).hexdigest()[:32]


def client_address(scope: Scope) -> str | None:
    """None if it cannot be known for certain."""
    headers = Headers(scope=scope)
    if os.environ.get("RAY_SERVE_ENABLE_HA_PROXY") == "1":
        sealed, _, address = headers.get(ADDRESS_HEADER, "").partition(" ")
        # An HAProxy without Degas's rules passes on the client's own header.
        return address if sealed == seal() and HAPROXY_MODULE in sys.modules else None
    if "x-forwarded-for" in headers or not scope.get("client"):  # uvicorn may have put that in the client's place
        return None
    return scope["client"][0]
