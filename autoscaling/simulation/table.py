"""Reads a user's trace: a CSV file with a row for each request, as a log, a script or a spreadsheet writes it."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import webencodings

from autoscaling.simulation.dates import ORDERS, Moment, read_moment
from engine.errors import DegasError

MOST_DAYS = 31
_COLUMNS = {
    "time": {"time", "timestamp", "seconds", "arrival", "arrivaltime"},
    "prompt_tokens": {"prompttokens", "inputtokens", "contexttokens", "requesttokens"},
    "output_tokens": {"outputtokens", "completiontokens", "generatedtokens", "responsetokens"},
}
_SEPARATORS = ",;\t|"
_HEADER_LINES = 20  # titles and comments may stand above the header
_COMMENT = re.compile(r"```|#(?![A-Z/0]+[!?]$|N/A$|#+$)")  # but not a spreadsheet's error, such as #REF!
_SERIAL_DAYS = 36526, 73051  # a spreadsheet's numbers for the dates of this century
_COUNT = re.compile(r"\+?(\d{1,9}|[1-9]\d{0,2}(?:[, '_\u2019\u00a0\u202f]\d{3}){1,2})(?:[.,]0{1,2})?", re.ASCII)
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,2})?", re.ASCII)
_LATEST_EPOCH_SECONDS = 1e11  # a Unix time above this is in milliseconds or finer


class Arrival(NamedTuple):
    at: float  # seconds
    prompt_tokens: int
    output_tokens: int


def read_table(path: Path) -> list[Arrival]:
    """Its requests in order of time, the first at 0. Raises DegasError naming the line at fault."""
    read, first_kind, orders = [], None, list(ORDERS)
    doubts: dict[tuple[float, ...], tuple[int, str, Moment]] = {}  # the first row of each date that has two readings
    for line, separator, (time, prompt, output) in _cells(path):
        try:
            at = _time(time, separator)
            if at.kind != (first_kind := first_kind or at.kind):
                raise ValueError(f"time is {time[:40]!r}, {at.kind}, but the first row has {first_kind}; use one form")
            if not (fitting := [order for order in orders if order in at.days]):
                raise ValueError(f"time is {time[:40]!r}, but earlier dates have the {orders[0]}; use one form")
            orders = fitting
            if len({at.days[order] for order in orders}) > 1:
                doubts.setdefault(tuple(at.days.values()), (line, time, at))
            read.append((at, _count("prompt_tokens", prompt, 1), max(1, _count("output_tokens", output, 0))))
        except ValueError as error:
            raise DegasError(f"{path}, line {line}: {error}") from None
    if not read:
        raise DegasError(f"{path} has a header but no requests")
    for line, time, at in doubts.values():
        if len({at.days[order] for order in orders}) > 1:
            raise DegasError(
                f"{path}, line {line}: time is {time[:40]!r}, which could have the {' or the '.join(orders)}, and no "
                "other row tells which; write dates as 2025-03-31"
            )
    rows = [Arrival(at.days[orders[0]] + at.seconds, prompt, output) for at, prompt, output in read]
    rows.sort()
    if (days := (rows[-1].at - rows[0].at) / 86400) > MOST_DAYS:
        raise DegasError(f"{path} spans {days:,.0f} days but may span {MOST_DAYS}; are all its times in seconds?")
    if _SERIAL_DAYS[0] <= rows[0].at < _SERIAL_DAYS[1] and rows[-1].at - rows[0].at < MOST_DAYS:
        raise DegasError(f"{path} has times that look like a spreadsheet's days; write dates, or seconds from 0")
    return [row._replace(at=round(row.at - rows[0].at, 6)) for row in rows]


def _cells(path: Path) -> Iterator[tuple[int, str, list[str]]]:
    lines = io.StringIO(_text(path), newline=None).readlines()
    start, separator, header = _header(path, lines)
    places = [header.index(name) for name in _COLUMNS]
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            line, cells = start + reader.line_num, [cell.strip() for cell in row]
            if not any(cells) or _COMMENT.match(cells[0]):
                continue
            if len(cells) <= max(places) or any(cells[len(header) :]):
                raise DegasError(f"{path}, line {line}: it has {len(cells)} fields but the header has {len(header)}")
            yield line, separator, [cells[place] for place in places]
    except csv.Error as error:
        raise DegasError(f"{path}, line {start + reader.line_num}: {error}") from None


def _text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise DegasError(f"cannot read {path}: {error.strerror}") from None
    if data.startswith((b"PK\x03\x04", b"\x1f\x8b", b"PAR1")):
        raise DegasError(f"{path} is a workbook, an archive or a Parquet file; save it as plain CSV")
    # The columns that are read are ASCII in any of the older encodings.
    return webencodings.decode(data, "utf-8", errors="replace")[0].rstrip("\x1a")


def _header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """The header's line number, its separator, and its names with ours in place of their synonyms."""
    if lines and "\0" in lines[0]:
        raise DegasError(f"{path} is neither UTF-8 text nor UTF-16 with a byte order mark; save it as CSV in UTF-8")
    ours = {synonym: name for name, synonyms in _COLUMNS.items() for synonym in synonyms}
    missing = list(_COLUMNS)
    for (number, line), separator in itertools.product(enumerate(lines[:_HEADER_LINES], 1), _SEPARATORS):
        cells = next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True), [])
        header = [ours.get(re.sub(r"[\W_]", "", cell.lower()), "") for cell in cells]
        missing = min(missing, [name for name in _COLUMNS if name not in header], key=len)
        if not missing:
            if twice := [name for name in _COLUMNS if header.count(name) > 1]:
                raise DegasError(f"{path}, line {number}: two columns could be {twice[0]}; rename or remove one")
            return number, separator, header
    raise DegasError(f"{path} has no column named {' or '.join(missing)}; its header must name {', '.join(_COLUMNS)}")


def _time(text: str, separator: str) -> Moment:
    # Where commas do not separate fields, they are decimal.
    if _NUMBER.fullmatch(number := text if separator == "," else text.replace(",", ".")):
        if float(number) > _LATEST_EPOCH_SECONDS:
            raise ValueError(f"time is {text[:40]!r}, too large for seconds; convert milliseconds to seconds")
        return Moment.exact(float(number), "a number of seconds")
    if moment := read_moment(text):
        return moment
    raise ValueError(f"time is {text[:40]!r} but must be seconds, as 12.5, or a whole date, as 2025-03-31 14:00:12.5")


def _count(name: str, text: str, least: int) -> int:
    if "e" in text.lower() and _NUMBER.fullmatch(text) and float(text).is_integer():
        text = str(int(float(text)))
    if not (match := _COUNT.fullmatch(text)) or (count := int(re.sub(r"\D", "", match[1]))) < least:
        raise ValueError(f"{name} is {text[:40]!r} but must be a whole number from {least}, written as 1200")
    return count
