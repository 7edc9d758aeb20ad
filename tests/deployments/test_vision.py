"""A server with a key and two vision models: a small random Moondream, and SmolVLM with its real weights."""

import http.client
import json
import threading
import urllib.error
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from PIL import Image

from engine.checkpoint.hub import locate
from tests.deployments.server import Server
from tests.engine.images.pictures import SMOLVLM, data_url, image_part, noise, saved
from tests.engine.models.moondreams import save_moondream

KEY, SECRET = "key-5d41402abc4b", "a private question about zebras"
SETTINGS = {"temperature": 0, "max_tokens": 48, "max_objects": 3}
PROSE = {"temperature": 1, "top_p": 1, "seed": 1, "max_tokens": 8}
QUERY = {"question": SECRET, "settings": {"max_tokens": 2}}
BEARER = {"Authorization": f"Bearer {KEY}"}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    Image.new("RGB", (64, 64), "red").save(folder / "a.png")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="module")
def server(site, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    small = {"device": "cpu", "kv_cache_tokens": 4096, "max_num_seqs": 8}
    moondream = save_moondream(folder / "moondream", favour={0: -9, 3: 3, 5: 6.5, 7: 4, 9: 4})
    models = [
        {"model": str(moondream), "served_model_name": "moon", "dtype": "float32", "kernels": "reference"} | small,
        {"model": str(locate(SMOLVLM, weights=True)), "served_model_name": "smol", "max_model_len": 2048} | small,
    ]
    (folder / "degas.yaml").write_text(json.dumps({"allowed_media_domains": [site], "gateways": 2, "models": models}))
    with Server(folder, "--config", "degas.yaml", model=None, env={"DEGAS_API_KEY": KEY}) as server:
        yield server.ready()


@pytest.fixture
def moondream(server, monkeypatch):
    module = pytest.importorskip("moondream", reason="`./install.sh test` brings Moondream's client")
    monkeypatch.setenv("no_proxy", "*")
    return module.vl(api_key=KEY, endpoint=f"http://{server.address}/v1")


def test_moondreams_client_captions_and_asks_plain_and_streamed(moondream):
    caption = partial(moondream.caption, noise(), "short", settings=PROSE)
    assert "".join(caption(stream=True)["caption"]) == caption()["caption"] != ""
    query = partial(moondream.query, noise(), SECRET, settings=PROSE)
    assert "".join(query(stream=True)["answer"]) == query()["answer"] != ""
    assert query(reasoning=True)["reasoning"].keys() == {"text", "grounding"}
    assert moondream.query(question="Why?", settings=PROSE)["answer"]


def test_moondreams_client_points_and_detects(moondream):
    points = moondream.point(noise(), "cat", SETTINGS)["points"]
    boxes = moondream.detect(noise(), "cat", SETTINGS)["objects"]
    assert 0 < len(points) <= 3 and all(0 <= each["x"] <= 1 and 0 <= each["y"] <= 1 for each in points)
    assert 0 < len(boxes) <= 3 and all(0 <= each["x_min"] <= each["x_max"] <= 1 for each in boxes)


def test_moondreams_client_segments_plain_and_streamed(moondream):
    segment = partial(moondream.segment, noise(), "cat", [[0.5, 0.5]], settings=SETTINGS)
    whole, (first, *pieces, last) = segment(), segment(stream=True)
    assert first == {"bbox": whole["bbox"]} and last == whole | {"completed": True}
    assert "".join(each["chunk"] for each in pieces) == whole["path"] and whole["path"].startswith("M ")


def test_moondreams_client_is_refused_with_a_wrong_key(moondream):
    moondream.api_key = KEY[:-1]
    with pytest.raises(urllib.error.HTTPError, match="401"):
        moondream.caption(noise(1200, 1200))


def test_smolvlm_names_the_colour_of_a_fetched_image_and_knows_it_again_as_data(server, site):
    def ask(url, **fields):
        content = [image_part(url, detail="low"), {"type": "text", "text": "What colour is this image?"}]
        messages = [{"role": "user", "content": content}]
        create = server.client.with_options(api_key=KEY).chat.completions.create
        return create(model="smol", messages=messages, temperature=0, max_tokens=12, **fields)

    assert "red" in ask(f"http://{site}/a.png").choices[0].message.content.lower()
    choice = {"structured_outputs": {"choice": [" Blue", " Red", " Green"]}}
    again = ask(data_url(saved(Image.new("RGB", (64, 64), "red"))), extra_body=choice)
    assert again.choices[0].message.content == " Red" and again.usage.prompt_tokens_details.cached_tokens >= 64
    assert server.total("degas_encoded_crops_total", model="smol") == 1


@pytest.mark.parametrize("path", ["/v1/models", "/status", "/trace", "/tokenize", "/v1/query", "/health/", "/nowhere"])
@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer é"}, {"Authorization": f"Basic {KEY}"}])
def test_route_without_the_key_gives_401(server, path, headers):
    status, body = server.ask(path, headers=headers)
    assert (status, body["error"]["code"]) == (401, "invalid_api_key")


def test_either_header_carries_the_key_and_probes_need_none(server):
    for headers in (BEARER, {"authorization": f"bearer {KEY}"}, {"X-Moondream-Auth": KEY}):
        assert server.ask("/status", headers=headers)[0] == 200
    assert server.ask("/health")[0] == server.ask("/metrics")[0] == 200


def test_each_scrape_has_the_series_of_both_gateways_once(server):
    for _ in range(4):
        owners = [tuple(each.labels.values()) for each in server.samples() if each.name == "degas_failovers_total"]
        assert len(owners) == len(set(owners)) == 4


def test_no_port_of_the_server_answers_a_question_without_the_key(server):
    def answer(address, headers):
        connection = http.client.HTTPConnection(*address, timeout=10)
        try:
            connection.request("POST", "/v1/query", json.dumps(QUERY), headers)
            response = connection.getresponse()
            return response.status, b'"answer"' in response.read()
        except (http.client.HTTPException, OSError):  # it does not speak HTTP/1
            return None, False
        finally:
            connection.close()

    sockets = [each for process in server.processes() for each in process.net_connections("tcp")]
    listening = {
        (each.laddr.ip.removeprefix("::ffff:"), each.laddr.port) for each in sockets if each.status == "LISTEN"
    }
    assert {host for host, _ in listening} == {"127.0.0.1"}
    keyless = {address: answer(address, {}) for address in listening}
    assert not any(answered for _, answered in keyless.values())
    doors = [address for address, (status, _) in keyless.items() if status == 401 and answer(address, BEARER)[1]]
    assert len(doors) >= 3  # the proxy's, and each gateway's own


def test_keys_and_prompts_stay_out_of_the_logs_and_metrics(server):
    assert server.ask("/v1/query", QUERY, headers=BEARER)[0] == 200
    assert server.ask("/v1/query", QUERY | {"model": SECRET}, headers=BEARER)[0] == 404
    assert server.ask("/v1/query", QUERY | {"image_url": SECRET}, headers=BEARER)[0] == 400
    (head,) = server.named("deployments.cluster.local.head")
    logs = [path.read_text(errors="replace") for path in Path(head.cwd()).glob("**/logs/**/*") if path.is_file()]
    written = "".join([server.output, server.ask("/metrics")[1], *logs])
    assert len(logs) > 10 and KEY not in written and SECRET not in written
