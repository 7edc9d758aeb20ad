"""Rules for Serve's HAProxy, for which it has no setting. Importing this module adds them to Serve's template.

Ray has no hook in the process that writes HAProxy's file, but it can import a module in every worker: see
deployments.variables. A gateway takes the module's presence to mean that the rules hold, so nothing else imports it.
"""

import os
import re
import resource

from ray.serve._private import haproxy

from deployments.ray_compat.address import ADDRESS_HEADER, seal

MAX_CONNECTIONS = 32768
OPENING_SECONDS = 10  # for a request's headers and the first 15 KB of its body
SILENT_SECONDS = 60  # while it is the client's turn to send or to read

# Serve decodes these before a gateway sees the request, and answers 500 if one is not UTF-8.
_DECODED = ("x-request-id", "x-session-id", "serve-multiplexed-model-id", "serve_multiplexed_model_id")
_FRONTEND = "frontend http_frontend\n"


def _most_connections() -> int:
    if chosen := os.environ.get("RAY_SERVE_HAPROXY_MAXCONN"):
        return int(chosen)
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]  # HAProxy will not start without two for each connection
    return min(MAX_CONNECTIONS, files // 2 - 64) if files > 0 else MAX_CONNECTIONS


def _with_rules(template: str, connections: int) -> str:
    rules = [
        f"timeout http-request {OPENING_SECONDS}s",
        "option http-buffer-request",
        f"timeout client {os.environ.get('RAY_SERVE_HAPROXY_TIMEOUT_CLIENT_S', SILENT_SECONDS)}s",
        "option http-ignore-probes",  # a client would take a 408 on its spare connection for its next request's answer
        "stick-table type ipv6 size 128k expire 1s store conn_cur",  # an entry stays while it has connections
        "tcp-request connection track-sc0 src",
        f"tcp-request connection reject if {{ sc0_conn_cur gt {connections * 3 // 4} }}",
        f'http-request set-header {ADDRESS_HEADER} "{seal()} %[src]"',
        *(f"http-request del-header {name} if {{ req.fhdr({name}) -m reg [^[:print:]] }}" for name in _DECODED),
    ]
    # With splicing on, HAProxy often misses that a client has left while it waits for a reply's first byte.
    template = re.sub(r" *option splice-\w+\n", "", template).replace("{{ config.maxconn }}", str(connections))
    return template.replace(_FRONTEND, _FRONTEND + "".join(f"    {rule}\n" for rule in rules))


haproxy.HAPROXY_CONFIG_TEMPLATE = _with_rules(haproxy.HAPROXY_CONFIG_TEMPLATE, _most_connections())
