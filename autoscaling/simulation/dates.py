"""Dates and times as logs, people and spreadsheets write them. Only the differences between them matter."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from typing import NamedTuple

_CLOCK = re.compile(r"T?(?<![\d+-])(\d{1,2}):(\d\d)(?::(\d\d(?:[.,]\d+)?))?(?![\d:])(?: ?([AP])\.?M\b\.?)?", re.ASCII)
_OFFSET = re.compile(r"(?: ?(?:UTC|GMT))? ?([+-])(\d\d?)(?::?(\d\d))?\b(?: \(.*\)| [A-Z]{2,5}$)?", re.ASCII)
_ZONE = re.compile(r" ?(Z|UTC|[A-Z]{1,4}T)\b")
_FILLER = re.compile(r"\b((MON|TUE|WED|THU|FRI|SAT|SUN)[A-Z]*|AT|OF)\b|(?<=\d)(ST|ND|RD|TH)\b|(?<=SEP)T\b")
_SEPARATORS = re.compile(r"[-\s/.,:@\[\]年月日]+")
_PLAIN = ["%Y %m %d", "%Y %b %d", "%Y %B %d"]
_PLAIN += [f"{first} {year}" for first in ("%d %b", "%d %B", "%b %d", "%B %d") for year in ("%Y", "%y")]
# For dates of numbers alone. A file keeps to one, and a single date that fits only that one tells which.
ORDERS = {
    "day first": ("%d %m %Y", "%d %m %y"),
    "month first": ("%m %d %Y", "%m %d %y"),
    "year first": ("%y %m %d",),
}
_ANY_ORDER = dict.fromkeys(ORDERS, 0.0)


class Moment(NamedTuple):
    """Its time is `days[order] + seconds`, for each of ORDERS that its date can be read in."""

    days: dict[str, float]
    seconds: float
    kind: str

    @classmethod
    def exact(cls, seconds: float, kind: str) -> "Moment":
        return cls(_ANY_ORDER, seconds, kind)


def read_moment(text: str) -> Moment | None:
    """None unless `text` is a whole date, with or without a time of day and a zone."""
    text = " ".join(text.upper().split())
    with suppress(ValueError):
        moment = datetime.fromisoformat(text)
        kind = "a date with a time zone" if moment.tzinfo else "a date without a time zone"
        return Moment.exact(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp(), kind)
    seconds, kind = 0.0, "a date without a time zone"
    if len(text) > 100:
        return None
    if clock := _CLOCK.search(text):
        hour, minute, second = int(clock[1]), int(clock[2]), float((clock[3] or "0").replace(",", "."))
        if hour > (12 if clock[4] else 23) or minute > 59 or second >= 61:
            return None
        hour = hour % 12 + 12 * (clock[4] == "P") if clock[4] else hour
        seconds, rest = 3600 * hour + 60 * minute + second, text[clock.end() :]
        if zone := _OFFSET.match(rest):
            seconds -= int(f"{zone[1]}1") * (3600 * int(zone[2]) + 60 * int(zone[3] or 0))
            kind = "a date with a time zone"
        elif zone := _ZONE.match(rest):  # a name such as CST stands for several offsets, so it may not be mixed
            kind = "a date with a time zone" if zone[1] in ("Z", "UTC", "GMT") else f"a date in {zone[1]}"
        text = f"{text[: clock.start()]} {rest[zone.end() if zone else 0 :]}"
    return Moment(days, seconds, kind) if (days := _days(text)) else None


@lru_cache(maxsize=256)
def _days(text: str) -> dict[str, float]:
    words, days = _SEPARATORS.sub(" ", _FILLER.sub("", text)).strip(), {}
    for order, forms in ORDERS.items():
        for form in (*_PLAIN, *forms):
            with suppress(ValueError):
                days[order] = datetime.strptime(words, form).replace(tzinfo=UTC).timestamp()
                break
    return days
