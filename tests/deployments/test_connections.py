"""What HAProxy does for a real server: each client's true address, and room for others beside idle connections."""

import contextlib
import http.client
import json
import resource
import secrets
import socket
import sys

import pytest

from deployments.ray_compat.address import ADDRESS_HEADER

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="HAProxy and 127.0.0.2 are Linux's")

IDLE = 4100
HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"
BEGUN = [b"", HEAD, HEAD + b"Content-Length: 99\r\n\r\n{"]


def cached_tokens(server, source, prompt, headers=()):
    with contextlib.closing(
        http.client.HTTPConnection(server.address, timeout=120, source_address=(source, 0))
    ) as line:
        line.request("POST", "/v1/completions", json.dumps({"prompt": prompt, "max_tokens": 1}), dict(headers))
        return json.load(line.getresponse())["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_another_address_finds_nothing_cached_whatever_it_claims(real):
    prompt = f"The PIN is {secrets.token_hex(12)}. Keep it safe."
    assert cached_tokens(real, "127.0.0.2", prompt) == 0 < cached_tokens(real, "127.0.0.2", prompt)
    claims = [{}, {"X-Forwarded-For": "127.0.0.2"}, {ADDRESS_HEADER: "127.0.0.2"}]
    assert [cached_tokens(real, f"127.0.0.{3 + n}", prompt, claim) for n, claim in enumerate(claims)] == [0, 0, 0]


def test_server_on_loopback_refuses_a_foreign_host_and_a_foreign_page(real):
    assert [real.ask("/v1/models", headers={name: "other.test"})[0] for name in ("Host", "Origin")] == [403, 403]


def test_thousands_of_idle_connections_lock_nobody_out(real):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard < 3 * IDLE:
        pytest.skip("too few files may be open")
    host, _, port = real.address.rpartition(":")
    with contextlib.ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
        resource.setrlimit(resource.RLIMIT_NOFILE, (3 * IDLE, hard))
        for number in range(IDLE):
            last = stack.enter_context(socket.create_connection((host, int(port)), 30))
            last.sendall(BEGUN[number % len(BEGUN)])
        assert real.ask("/v1/completions", {"prompt": "Hello", "max_tokens": 1})[0] == 200
        last.setblocking(False)
        with pytest.raises(BlockingIOError):  # the answer did not wait until they were dropped
            last.recv(1)
