"""`degas bench serve`, against a small server that keeps count, and against a real one."""

import asyncio
import base64
import io
import json
import socket
import threading
from dataclasses import astuple

import pytest
from aiohttp import web
from click.testing import CliRunner
from PIL import Image

from deployments.api.body import parse
from deployments.api.moondream.bodies import DetectBody
from deployments.api.openai.chat import ChatBody
from deployments.cli import main
from deployments.cli.bench.client import Exchange, Fault, ReplyUsage
from deployments.cli.bench.figures import Errors, figures
from deployments.cli.bench.load import LoadRun, OfferedLoad
from deployments.cli.bench.workloads import RequestSource, Traffic

KEY = "key-of-the-mock"
KEYS = f"{KEY}\nanother"  # as a server's variable holds them


class Mock:
    """Joins three tokens to a chunk, and cuts its events anywhere. It answers in the ways of `manners`, in turn."""

    def __init__(self):
        self.models, self.manners, self.bodies = ["mock"], ["well"], []
        self.running = self.most_running = 0
        self.root = None

    async def list(self, request):
        if request.headers.get("Authorization") != f"Bearer {KEY}":
            return web.Response(status=401)
        return web.json_response({"data": [{"id": name, "root": self.root} for name in self.models]})

    async def chat(self, request):
        body = await request.json()
        manner = self.manners[len(self.bodies) % len(self.manners)]
        self.bodies.append(body)
        if manner == "refuse":
            return web.json_response({"error": {"message": "the queue\nis full"}}, status=429)
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        await asyncio.sleep(0.01)
        self.running -= 1
        events = [{"choices": [{"delta": {"content": "a b c"}}]}] * -(-body["max_tokens"] // 3)
        finish = {"choices": [{"delta": {}, "finish_reason": "length"}]}
        usage = {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": body["max_tokens"]}}
        endings = {"well": [finish, usage], "stop": [], "uncounted": [finish], "garble": [{"choices": 1}]}
        events += endings.get(manner, [{"error": {"message": "out of pages"}}])
        text = "".join(f"data: {json.dumps(event)}\r\n\r\n" for event in events).encode() + b"data: [DONE]\n\n"
        await (response := web.StreamResponse()).prepare(request)
        for part in (text[:20], text[20:]):
            await response.write(part)
            await asyncio.sleep(0.001)
        return response


@pytest.fixture
def mock():
    mock, app, loop = Mock(), web.Application(), asyncio.new_event_loop()
    app.add_routes([web.get("/v1/models", mock.list), web.post("/v1/chat/completions", mock.chat)])
    runner = web.AppRunner(app, handler_cancellation=True)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    (thread := threading.Thread(target=loop.run_forever)).start()
    mock.url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
    yield mock
    asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


def bench(url, flags="", folder=None):
    command = ["bench", "serve", "--url", url, "--api-key", KEYS, "--seconds", "0.2", "--warm-up", "0", *flags.split()]
    result = CliRunner().invoke(main, [*command, *(["--json", str(folder / "out.json")] if folder else [])])
    if not folder:
        return result
    assert result.exit_code == 0, result.output
    return result, json.loads((folder / "out.json").read_text())["table"]


def test_streams_begin_out_of_step_and_never_outnumber_the_concurrency(mock, tmp_path):
    result, (line,) = bench(mock.url, f"--concurrency 4 --reply-tokens 12 --picture {tmp_path}/out.png", tmp_path)
    trial, *lengths = [body["max_tokens"] for body in mock.bodies]
    assert (trial, mock.most_running) == (1, 4) and sorted(lengths) == [3, 6, 9] + [12] * (len(lengths) - 3)
    assert not line["errors"] and not line["device"] and "4 at once" in result.stdout
    assert Image.open(tmp_path / "out.png").width > 600


def test_requests_at_a_rate_do_not_wait_for_each_other(mock, tmp_path):
    _, (line,) = bench(mock.url, "--rate 300 --plain", tmp_path)
    assert line["load"]["rate"] == 300 and mock.most_running > 1
    assert not any({"ignore_eos", "cache_salt"} & body.keys() for body in mock.bodies)


def test_one_model_under_several_names_needs_no_choice(mock, tmp_path):
    mock.models, mock.root = ["one", "two"], "one"
    bench(mock.url, "--concurrency 1", tmp_path)
    assert {body["model"] for body in mock.bodies} == {"one"}


def test_each_kind_of_error_is_counted_and_named(mock, tmp_path):
    mock.manners = ["well", "refuse", "stop", "uncounted", "garble", "fail"]
    result, (line,) = bench(mock.url, "--concurrency 6", tmp_path)
    kinds = {"HTTP 429", "broken stream", "no usage", "malformed stream", "error in the stream"}
    assert {errors["kind"] for errors in line["errors"]} == kinds
    assert "HTTP 429 (the queue is full)" in result.stdout and "(out of pages)" in result.stdout


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--api-key wrong", "wants another API key"),
        ("--url ftp://127.0.0.1", "must be like http://HOST:PORT"),
        ("--url {url}/elsewhere", "answered 404"),
        ("--url 127.0.0.1:{closed}", "no answer from"),
        ("", "lists 2 models (one, two); choose one with --model"),
        ("--model one", "a trial request failed (HTTP 429): the queue is full"),
        ("--model one --workload detect", "needs Degas's skill route"),
        ("--concurrency 2 --rate 2", "not both"),
        ("--concurrency 1,,2", "not a valid integer"),
        ("--rate nan", "not a number"),
        ("--json nowhere/out.json", "no folder nowhere"),
    ],
)
def test_mistake_is_one_line(mock, flags, complaint):
    mock.models, mock.manners = ["one", "two"], ["refuse"]
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        result = bench(mock.url, flags.format(url=mock.url, closed=closed.getsockname()[1]))
    assert result.exit_code in (1, 2) and complaint in result.stderr.splitlines()[-1]


def scrape(busy, masks, idle):
    own = 'model="m",replica="r"'
    return f"""# TYPE degas_engine_info gauge
degas_engine_info{{{own},device_name="card",simulated="true"}} 1
# TYPE degas_device_seconds_total counter
degas_device_seconds_total{{{own},state="busy"}} {busy}
degas_device_seconds_total{{{own},state="bubble"}} {masks}
degas_device_seconds_total{{{own},state="idle"}} {idle}
degas_device_seconds_total{{model="other",replica="s",state="bubble"}} {busy}
# TYPE degas_bubble_seconds_total counter
degas_bubble_seconds_total{{{own},cause="masks"}} {masks}
""".encode()


def test_figures_count_only_what_fell_in_the_window_and_tokens_by_usage():
    exchanges = [
        Exchange(1, 9, [2, 9], ReplyUsage(5, 1000)),
        Exchange(8, 12, [9, 9.5, 11, 12], ReplyUsage(5, 40)),
        Exchange(12, 16, [13, 16], ReplyUsage(5, 31)),
        Exchange(13, 14, [13.5], fault=Fault("connection", "reset")),
        Exchange(19, 23, [22, 23], ReplyUsage(5, 11)),
    ]
    line = figures(LoadRun(OfferedLoad(2), 10, 20, exchanges, [scrape(50, 20, 7), scrape(57.6, 20.4, 9)]), "m")
    assert (line.requests, line.tokens_per_second, line.requests_per_second) == (2, 5.1, 0.175)
    assert astuple(line.first_token_ms) == pytest.approx((2000, 2800, 2980))
    assert (line.per_token_ms.p50, line.request_ms.p99) == pytest.approx((100, 4000))
    assert line.errors == [Errors("connection", 1, "reset")]
    assert (line.device.bubble, line.device.bubble_by_cause["masks"], line.device.idle) == pytest.approx(
        (0.05, 0.05, 0.2)
    )


@pytest.mark.parametrize("workload", ["chat", "shared-prefix", "json", "image", "detect"])
def test_workload_is_valid_and_follows_its_seed(workload):
    def bodies(seed):
        source = RequestSource(Traffic("m", workload, seed=seed, plain=True), "run")
        return [json.dumps(source.next().body) for _ in range(3)]

    assert bodies(1) == bodies(1) and len({*bodies(1), *bodies(2)}) == 6
    assert parse(DetectBody if workload == "detect" else ChatBody, bodies(1)[0].encode()).to_call()


def test_every_image_has_other_pixels():
    source = RequestSource(Traffic("m", "detect"), "run")
    files = [base64.b64decode(source.next().body["image_url"].partition(",")[2]) for _ in range(12)]
    assert len({Image.open(io.BytesIO(file)).tobytes() for file in files}) == 12


def test_real_server_shows_its_bubble_and_its_cached_prefix(real, tmp_path):
    flags = "--workload shared-prefix --prefix-tokens 64 --prompt-tokens 4 --reply-tokens 4 --concurrency 2"
    for seconds in (1, 4, 16):  # a busy machine may begin no request, or report no step, in a short window
        result, (line,) = bench(real.address, f"{flags} --seconds {seconds}", tmp_path)
        if line["requests"] and line["device"]:
            break
    assert not line["errors"] and line["cached_share"] > 0.5 and "bubble" in result.stdout
    assert 0 < line["device"]["bubble"] == pytest.approx(sum(line["device"]["bubble_by_cause"].values()))
