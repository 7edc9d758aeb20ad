"""The values of `format` that are enforced. Any other is a note to the reader, as the standard has it."""

from math import inf

from engine.constraints.schema.budget import Budget
from engine.constraints.schema.patterns import Pattern

_HEX = "[0-9a-fA-F]"
_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_FOURS = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = rf"(?:{_YEAR}-{_DAY}|(?:\d\d{_FOURS}|{_FOURS}00)-02-29)"
_CLOCK = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(?:\.\d+)?(?:[zZ]|[+-]{_CLOCK})"
_HOURS = r"T(?:\d+H(?:\d+M(?:\d+S)?)?|\d+M(?:\d+S)?|\d+S)"

_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"(?:{_OCTET}\.){{3}}{_OCTET}"
_PIECE = _HEX + "{1,4}"
_LAST_TWO = f"(?:{_PIECE}:{_PIECE}|{_IPV4})"
_AFTER_GAP = [*(f"(?:{_PIECE}:){{{count}}}{_LAST_TWO}" for count in range(5, -1, -1)), _PIECE, ""]
_BEFORE_GAP = ["", *(f"(?:(?:{_PIECE}:){{0,{count}}}{_PIECE})?" for count in range(7))]
_IPV6 = f"(?:(?:{_PIECE}:){{6}}{_LAST_TWO}|{'|'.join(map('::'.join, zip(_BEFORE_GAP, _AFTER_GAP, strict=True)))})"
_LABEL = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOSTNAME = rf"{_LABEL}(?:\.{_LABEL})*"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"


def _uri_character(more: str) -> str:
    return rf"(?:[\w.~!$&'()*+,;={more}-]|%{_HEX}{{2}})"


_AUTHORITY = rf"//(?:{_uri_character(':')}*@)?(?:\[{_IPV6}\]|{_uri_character('')}*)(?::\d*)?"
_SEGMENTS = f"(?:/{_uri_character(':@/')}*)?"
_ROOTED = f"{_AUTHORITY}{_SEGMENTS}|/(?:{_uri_character(':@')}+{_SEGMENTS})?"
_QUERY = rf"(?:\?{_uri_character(':@/?')}*)?(?:#{_uri_character(':@/?')}*)?"
_URI = f"[a-zA-Z][a-zA-Z0-9+.-]*:(?:{_ROOTED}|{_uri_character(':@')}+{_SEGMENTS})?{_QUERY}"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


_SOURCES = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": rf"P(?:(?:\d+Y(?:\d+M(?:\d+D)?)?|\d+M(?:\d+D)?|\d+D)(?:{_HOURS})?|{_HOURS}|\d+W)",
    "email": rf"{_ATOM}(?:\.{_ATOM})*@(?:{_HOSTNAME}|\[{_IPV4}\])",
    "hostname": _HOSTNAME,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": _URI,
    "uri-reference": f"{_URI}|(?:{_ROOTED}|{_uri_character('@')}+{_SEGMENTS})?{_QUERY}",
    "json-pointer": "(?:/(?:[^~/]|~[01])*)*",
    "uuid": _uuid(_HEX, _HEX),
    # These are pydantic's.
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "12345678"},
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "base64": "(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?",
}
FORMATS = {name: Pattern(f"^(?:{source})$", Budget(inf)) for name, source in _SOURCES.items()}
