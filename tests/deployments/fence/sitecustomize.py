"""Loaded by every Python process of a server under test. It records and stops any attempt to leave loopback."""

import os
import sys

_LOCAL = (None, "", "localhost", "::1", "::", "0.0.0.0")


def _record(line):
    with open(os.environ["DEGAS_TEST_FENCE_LOG"], "a") as log:
        log.write(line + "\n")


def _watch(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"):
        host = arguments[0]
    else:
        return
    if host not in _LOCAL and not str(host).startswith("127."):
        _record(f"outside {event} {host} from {sys.argv[0]}")
        raise OSError(f"a test may not reach {host}")


sys.addaudithook(_watch)
_record("watching " + " ".join(sys.orig_argv)[:200].replace("\n", " "))
