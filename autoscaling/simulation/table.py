"""Reads a user's trace: a CSV file with a row for each request, as a log, a script or a spreadsheet writes it."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from engine.errors import DegasError

MOST_DAYS = 31
_COLUMNS = {
    "time": {"time", "timestamp", "seconds", "arrival", "arrivaltime"},
    "prompt_tokens": {"prompttokens", "inputtokens", "contexttokens", "requesttokens"},
    "output_tokens": {"outputtokens", "completiontokens", "generatedtokens", "responsetokens"},
}
_SEPARATORS = ",;\t|"
_HEADER_LINES = 20  # titles and comments may stand above the header
_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]$|N/A$|#+$)")  # but not a spreadsheet's error, such as #REF!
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
    rows, first_kind = [], None
    for line, separator, (time, prompt, output) in _cells(path):
        try:
            at, kind = _time(time, separator)
            if kind != (first_kind := first_kind or kind):
                raise ValueError(f"time is {time[:40]!r}, {kind}, but the first row has {first_kind}; use one form")
            rows.append(Arrival(at, _count("prompt_tokens", prompt, 1), max(1, _count("output_tokens", output, 0))))
        except ValueError as error:
            raise DegasError(f"{path}, line {line}: {error}") from None
    if not rows:
        raise DegasError(f"{path} has a header but no requests")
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
    return data.decode(json.detect_encoding(data), errors="replace").rstrip("\x1a")


def _header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """The header's line number, its separator, and its names with ours in place of their synonyms."""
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


def _time(text: str, separator: str) -> tuple[float, str]:
    # Where commas do not separate fields, they are decimal.
    if _NUMBER.fullmatch(number := text if separator == "," else text.replace(",", ".")):
        if float(number) > _LATEST_EPOCH_SECONDS:
            raise ValueError(f"time is {text[:40]!r}, too large for seconds; convert milliseconds to seconds")
        return float(number), "a number of seconds"
    try:
        moment = datetime.fromisoformat(re.sub(r" ?(UTC|Z)$", "+00:00", text.upper()))
    except ValueError:
        raise ValueError(
            f"time is {text[:40]!r} but must be seconds, as 12.5, or a date, as 2025-03-31T14:00:12.5"
        ) from None
    if moment.tzinfo:
        return moment.timestamp(), "a date with a time zone"
    return moment.replace(tzinfo=UTC).timestamp(), "a date without a time zone"


def _count(name: str, text: str, least: int) -> int:
    if "e" in text.lower() and _NUMBER.fullmatch(text) and float(text).is_integer():
        text = str(int(float(text)))
    if not (match := _COUNT.fullmatch(text)) or (count := int(re.sub(r"\D", "", match[1]))) < least:
        raise ValueError(f"{name} is {text[:40]!r} but must be a whole number from {least}, written as 1200")
    return count
