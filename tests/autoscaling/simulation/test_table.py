import math
import random

import pytest

from autoscaling.simulation.table import read_table
from engine.errors import DegasError

HEADER = "time,prompt_tokens,output_tokens\n"
CLEAN = HEADER + "0,1200,5\n1.5,30,60\n"
SAME = {
    "clean": CLEAN,
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "comments and exponents": CLEAN.replace("1200", "1.2E+03") + "# the end, at last\n",
    "in a Markdown fence": f"```csv\n{CLEAN}```\n",
    "cr": CLEAN.replace("\n", "\r"),
    "utf-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "semicolons and decimal commas": "sep=;\n" + CLEAN.replace(",", ";").replace(".", ","),
    "title and blank rows": "Caf\xe9 traffic\n\n".encode("cp1252") + CLEAN.replace("\n", "\n,,\n\n").encode(),
    "other names and order": 'id, Output Tokens ,TIME,Input-Tokens\nb,60.0,11.5,30\na,5,10,"1,200"\n',
    "dates": "TIMESTAMP,ContextTokens,GeneratedTokens\n2025-03-31 23:59:59,1200,5\n2025-04-01T00:00:00.5000000,30,60",
    "zones": HEADER + "2025-03-31T12:00:00Z,1200,5\n2025-03-31T14:00:01.5+02:00,30,60\n",
}
REFUSED = {
    "": "no column named time",
    HEADER: "no requests",
    "time,prompt_tokens\n0,1\n": "no column named output_tokens;",
    "time,timestamp,prompt_tokens,output_tokens\n": "two columns could be time",
    CLEAN + "2,30\n": "line 4: it has 2 fields",
    CLEAN + "2,1,200,30\n": "line 4: it has 4 fields",
    CLEAN + "2,1.200,30\n": "line 4: prompt_tokens is '1.200'",
    CLEAN + "2,0,30\n": "line 4: prompt_tokens is '0'",
    CLEAN + "2,5,-3\n": "line 4: output_tokens is '-3'",
    CLEAN + "nan,5,3\n": "line 4: time is 'nan'",
    HEADER + "01/02/2025 10:00,5,3\n": "line 2: time is '01/02/2025 10:00', .* day first or the month first",
    HEADER + "1/1/2025,5,3\n2.1.2025,5,3\n": "line 3: .* day first or the month first",
    HEADER + "25/03/14,5,3\n": "day first or the year first",
    HEADER + "13/02/2025,5,3\n02/14/2025,5,3\n": "line 3: .* earlier dates have the day first",
    HEADER + "4 Mar 2025 9:00 CST,5,3\n4 Mar 2025 9:00 CDT,5,3\n": "line 3: .* in CDT, but .* in CST",
    HEADER + "Mar 4 14:00:01,5,3\n": "a whole date",
    HEADER + "30 Feb 2025,5,3\n": "time is '30 Feb 2025'",
    HEADER + "4 Mar 2025 14:00 PM,5,3\n": "time is '4 Mar 2025 14:00 PM'",
    CLEAN.encode("utf-16-le").decode(): "nor UTF-16 with a byte order mark",
    CLEAN + "2025-01-02,5,3\n": "line 4: .* use one form",
    CLEAN + "1743422400,5,3\n": "spans 20,178 days",
    HEADER + "1743422400000,5,3\n": "milliseconds",
    CLEAN + "#DIV/0!,5,3\n": "line 4: time is '#DIV/0!'",
    HEADER + "45730.41667,5,3\n45730.41669,5,3\n": "a spreadsheet's days",
    "PK\x03\x04": "workbook",
}


@pytest.mark.parametrize("form", SAME)
def test_a_trace_reads_the_same_however_it_was_saved(tmp_path, form):
    (path := tmp_path / "trace.csv").write_bytes(SAME[form] if isinstance(SAME[form], bytes) else SAME[form].encode())
    assert read_table(path) == [(0, 1200, 5), (1.5, 30, 60)]


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("2025/03/04 14:00:01", "2025-03-04T14:00:01"),
        ("2025.3.4 9:05", "2025-03-04T09:05"),
        ("2025-3-4T14:00:01,25", "2025-03-04T14:00:01.25"),
        ("2025年3月4日 14:00", "2025-03-04T14:00"),
        ("4 Mar 2025", "2025-03-04"),
        ("04-Mar-25 12:30 AM", "2025-03-04T00:30"),
        ("4th of March, 2025 at 12:30 p.m.", "2025-03-04T12:30"),
        ("March 4, 2025 2:00:01\u202fPM", "2025-03-04T14:00:01"),
        ("Mar 4, 2025 @ 14:00:01.500", "2025-03-04T14:00:01.5"),
        ("Tue Mar  4 14:00:01 2025", "2025-03-04T14:00:01"),
        ("14.03.2025 14:00", "2025-03-14T14:00"),
        ("3/14/25 2:00 pm", "2025-03-14T14:00"),
        ("03/03/2025", "2025-03-03"),
        ("2025-03-04 14:00:01 UTC", "2025-03-04T14:00:01Z"),
        ("Tue Mar  4 14:00:01 UTC 2025", "2025-03-04T14:00:01Z"),
        ("Tue, 04 Mar 2025 14:00:01 GMT", "2025-03-04T14:00:01Z"),
        ("[04/Mar/2025:14:00:01 -0330]", "2025-03-04T17:30:01Z"),
        ("2025-03-04 14:00:01.5 +0100 CET", "2025-03-04T13:00:01.5Z"),
        ("Tue Mar 04 2025 14:00:01 GMT+0100 (Central European Standard Time)", "2025-03-04T13:00:01Z"),
    ],
)
def test_a_date_is_the_same_moment_however_it_is_written(tmp_path, written, meant):
    (path := tmp_path / "trace.csv").write_text(f'{HEADER}"{written}",1,1\n{meant},1,1\n', "utf-8")
    assert [row.at for row in read_table(path)] == [0, 0]


@pytest.mark.parametrize("dates", [("12/03/2025", "13/03/2025"), ("3/12/2025", "3/13/2025")])
def test_a_later_row_tells_whether_the_day_or_the_month_comes_first(tmp_path, dates):
    (path := tmp_path / "trace.csv").write_text(HEADER + "".join(f"{date},1,1\n" for date in dates))
    assert [row.at for row in read_table(path)] == [0, 86400]


@pytest.mark.parametrize("text", REFUSED, ids=REFUSED.values())
def test_a_doubtful_trace_is_refused_with_its_cause(tmp_path, text):
    (path := tmp_path / "trace.csv").write_text(text)
    with pytest.raises(DegasError, match=REFUSED[text]):
        read_table(path)


def test_a_damaged_trace_gives_sound_rows_or_names_its_file(tmp_path):
    chance, path, read = random.Random(0), tmp_path / "trace.csv", 0
    samples = [text if isinstance(text, bytes) else text.encode() for text in [*SAME.values(), *REFUSED]]
    pieces = [bytes([byte]) for byte in b',;|\t"\r\n\0#+-.e0 Z:\xff']
    pieces += [b"", b"9" * 400, b"x" * 140_000, b"1e99", b"-1e99", b"0001-01-01T00:00+23:59", "\u0663\u0130".encode()]
    for _ in range(800):
        data = bytearray(chance.choice(samples))
        for _ in range(chance.randint(1, 3)):
            at = chance.randint(0, len(data))
            data[at : at + chance.choice([0, 1, 5])] = chance.choice(pieces)
        path.write_bytes(data)
        try:
            rows, read = read_table(path), read + 1
        except DegasError as error:
            assert str(path) in str(error) and "\n" not in str(error) and len(str(error)) < 400
            continue
        assert rows[0].at == 0 and rows == sorted(rows, key=lambda row: row.at)
        assert all(math.isfinite(at) and prompt >= 1 and output >= 1 for at, prompt, output in rows)
    assert read > 20
