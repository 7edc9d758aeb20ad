"""Origins and hosts, in the one spelling in which a setting and a header can be compared."""

import ipaddress
from urllib.parse import urlsplit

ANY = "*"
_DEFAULT_PORTS = {"http": 80, "https": 443}
# No one else's name server can answer for these. The last two are how a container reaches its machine.
_LOCAL_NAMES = ("localhost", "host.docker.internal", "host.containers.internal")


def origin_of(text: str) -> str | None:
    """As a browser writes it. None unless `text` is a scheme and a host, with or without a port."""
    try:
        parts = urlsplit(text.lower())
        port = parts.port
    except ValueError:
        return None
    if not parts.scheme or not (host := host_of(parts.netloc)) or parts.path.strip("/") or parts.query:
        return None
    ending = "" if port in (None, _DEFAULT_PORTS.get(parts.scheme)) else f":{port}"
    return f"{parts.scheme}://{f'[{host}]' if ':' in host else host}{ending}"


def host_of(text: str) -> str | None:
    """The name or address in HOST or HOST:PORT, or None."""
    try:
        parts = urlsplit("//" + text)
        if parts.netloc != text or not parts.hostname or any(each in text for each in "@* "):
            return None
        return parts.hostname.removesuffix(".").encode("idna").decode()
    except ValueError:
        return None


def is_loopback(host: str) -> bool:
    return address.is_loopback if (address := _address(host)) else host == "localhost"


def is_this_machine(host: str) -> bool:
    if address := _address(host):
        return address.is_loopback or address.is_unspecified
    return host in _LOCAL_NAMES or host.endswith(".localhost")


def is_address(host: str) -> bool:
    return _address(host) is not None


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
