"""`degas top` and `degas trace` without a Degas. test_monitoring.py runs them against a real one."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from rich.console import Console

from deployments.cli.admin_client import AdminClient
from deployments.cli.top.view import screen
from deployments.cli.top.window import Window
from engine.errors import DegasError

UNKNOWN = dict.fromkeys(("device_name", "running", "waiting", "kv_used", "tokens_per_second"))


def times(**replicas):
    """Each replica's seconds: busy, bubble and idle."""
    lines = ["# TYPE degas_device_seconds_total counter"]
    for replica, values in replicas.items():
        for state, value in zip(("busy", "bubble", "idle"), values, strict=True):
            lines.append(f'degas_device_seconds_total{{model="m",replica="{replica}",state="{state}"}} {value}')
    return "\n".join(lines) + "\n"


def drawn(window, *replicas, name="m"):
    model = {"name": name, "wanted": 2, "min_replicas": 2, "max_replicas": 2, "replicas": list(replicas)}
    console = Console(width=80, force_terminal=False)
    with console.capture() as capture:
        console.print(screen("here", [model], window))
    return [" ".join(line.split()) for line in capture.get().splitlines()]


def test_window_forgets_what_is_older_than_five_seconds():
    window = Window()
    for second in range(20):
        window.add(times(a=(second, min(second, 10), 0)), second)
    assert window.seconds == 5
    assert window.gained("device_seconds_total", "m") == {"busy": 5, "bubble": 0, "idle": 0}


def test_a_replica_counts_from_when_it_was_first_seen_and_not_after_it_has_gone():
    window = Window()
    for second, text in enumerate([times(old=(9, 0, 0)), times(new=(100, 0, 0)), times(new=(101, 0, 0))]):
        window.add(text, second)
    assert window.gained("device_seconds_total", "m")["busy"] == 1


def test_percentile_is_the_bound_of_its_bucket_among_recent_requests_only():
    window, line = Window(), 'degas_wait_bucket{{model="m",replica="a",le="{}"}} {}\n'
    found = []
    for second, counts in enumerate([(1000, 1000, 1000, 1000), (1090, 1096, 1100, 1100)]):
        window.add("# TYPE degas_wait histogram\n" + "".join(map(line.format, (0.1, 2.5, 10, "+Inf"), counts)), second)
        found.append(window.percentile("wait", "m", 0.95))
    assert found == [None, 2.5]


def test_screen_shows_the_bubble_as_a_share_of_the_time_with_work_and_names_its_cause():
    window, cause = Window(), 'degas_bubble_seconds_total{{model="m",replica="a",cause="{}"}} {}\n'
    for n in (0, 1):
        causes = "# TYPE degas_bubble_seconds_total counter\n" + cause.format("plan", 50) + cause.format("masks", n)
        window.add(times(a=(3 * n, n, 2 * n)) + causes, 6 * n)
    load = {"device_name": "a card", "running": 256, "waiting": 1200, "kv_used": 1.0, "tokens_per_second": 27000.4}
    lines = drawn(window, {"id": "a", "state": "ready"} | load, {"id": "b", "state": "starting"} | UNKNOWN)
    assert "m: 1 ready, 2 wanted, a card" in lines
    assert lines[-2:] == ["a ready ██████▒▒···· 25.0% masks 256 1,200 100% 27,000", "b starting - - - - - - -"]


def test_screen_shows_drafts_only_where_some_were_run():
    window, line = Window(), '# TYPE degas_{0}_tokens_total counter\ndegas_{0}_tokens_total{{model="m"}} {1}\n'
    for n in (1, 2):
        window.add(line.format("drafted", 4000 * n) + line.format("accepted", 3000 * n), 2 * n)
    assert "2,000 tokens/s drafted, 1,500 accepted (75%)" in drawn(window)
    assert "drafted" not in str(drawn(window, name="another"))


def test_a_models_name_is_not_read_as_markup():
    assert "[/bold]: 0 ready, 2 wanted" in drawn(Window(), name="[/bold]")


@pytest.mark.parametrize(("status", "complaint"), [(200, "as a Degas server does"), (302, "answered 302")])
def test_another_kind_of_server_is_named_as_such_and_not_followed(status, complaint):
    asked = []

    class Page(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(b"<html>\xff")

    with HTTPServer(("127.0.0.1", 0), Page) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        with pytest.raises(DegasError, match=complaint):
            AdminClient(f"http://127.0.0.1:{server.server_port}/v1/", "key").listing("/status", "models")
    assert asked == ["/status"]


@pytest.mark.parametrize("url", ["ftp://127.0.0.1", "http://127.0.0.1:port", "http://[::1", "", "http://"])
def test_a_bad_url_is_refused(url):
    with pytest.raises(DegasError, match="must be like http://HOST:PORT"):
        AdminClient(url, None).text("/status")
