"""The real hub client, against a hub on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants

from engine.errors import DegasError
from engine.models.hub import locate

COMMIT, MODEL, TOKENIZER = "c" * 40, "owner/model", "moondream/starmie-v1"
SHARDS = {"a.safetensors": b"a" * 3_000_000, "b.safetensors": b"b" * 2_000_000}
SMALL = {"config.json": b'{"model_type": "llama"}', "tokenizer.json": b"{}", "chat_template.jinja": b"x"}
INDEX = {"model.safetensors.index.json": json.dumps({"weight_map": {name: name for name in SHARDS}}).encode()}
UNWANTED = {"consolidated.safetensors": b"1", "pytorch_model.bin": b"2", "modeling.py": b"3"}
STALE = {"tokenizer.json": b'{"model": {"vocab": {"!": 0}}}', "tokenizer_config.json": b"{}"}
MOONDREAM = {"config.json": b'{"model_type": "moondream1", "config": {}}', "model.safetensors": b"4"}
RIGHT = {"tokenizer.json": b'{"model": {"vocab": {"<|endoftext|>": 0, "!": 21}}}'}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = urlsplit(self.path).path, self.server.files
        if path.startswith(f"/{TOKENIZER}/"):
            files = self.server.tokenizer_files
        name = re.sub(f"^/({MODEL}|{TOKENIZER})/resolve/[^/]+/", "", path)
        if path == f"/api/models/{MODEL}":
            listing = {"id": MODEL, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
            self.answer(200, json.dumps(listing).encode())
        elif name not in files:
            self.answer(404, b"", "RepoNotFound")
        elif self.server.gated:
            self.answer(401, b"", "GatedRepo")
        else:
            self.server.sent += [name] * (self.command == "GET")
            self.answer(200, files[name])

    do_HEAD = do_GET

    def answer(self, status, body, error=""):
        self.send_response(status)
        etag = hashlib.sha1(body).hexdigest()
        for header in {
            "Content-Length": len(body),
            "X-Repo-Commit": COMMIT,
            "ETag": etag,
            "X-Error-Code": error,
        }.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files, server.sent, server.gated = SMALL | INDEX | SHARDS | UNWANTED, [], False
    server.tokenizer_files = RIGHT
    address = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name, value in {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_ASSETS_CACHE": str(tmp_path / "assets"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    stop(server)


def stop(server):
    server.shutdown()
    server.server_close()


def test_only_what_is_needed_is_downloaded_once_with_progress(hub):
    locate(MODEL, weights=False)
    assert sorted(hub.sent) == sorted(SMALL)
    lines = []
    folder = locate(MODEL, weights=True, progress=lines.append)
    assert sorted(hub.sent) == sorted(SMALL | INDEX | SHARDS)
    assert (folder / "b.safetensors").read_bytes() == SHARDS["b.safetensors"]
    assert lines[-1] == "downloading b.safetensors (2 of 2): 2 of 2 MB"


def test_cache_serves_without_a_network(hub):
    folder = locate(MODEL, weights=True)
    stop(hub)
    assert locate(MODEL, weights=True) == folder


def test_partial_cache_without_a_network_says_so(hub, monkeypatch):
    folder = locate(MODEL, weights=False)
    stop(hub)
    assert locate(MODEL, weights=False) == folder
    with pytest.raises(DegasError, match=r"could not be downloaded .*check the network"):
        locate(MODEL, weights=True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(DegasError, match="HF_HUB_OFFLINE"):
        locate(MODEL, weights=True)


@pytest.mark.parametrize(
    ("model", "changes", "complaint"),
    [
        ("owner/modle", {}, "owner/modle is not a folder, and the hub has no such model"),
        ("/no/such/folder", {}, "neither a folder nor a name on the hub"),
        (__file__, {}, "is a file; give the folder"),
        (MODEL, {"gated": True}, "is gated; accept its licence"),
        (MODEL, {"files": SMALL | UNWANTED}, "loads only safetensors"),
        (MODEL, {"files": {"model.gguf": b"1"}}, "has no config.json"),
        (MODEL, {"files": INDEX | SHARDS | {"config.json": b'{"model_type": "gemma"}'}}, "gemma"),
    ],
    ids=["mistyped", "no folder", "a file", "gated", "pickled", "gguf", "unsupported"],
)
def test_model_that_cannot_be_had_gives_one_line_and_downloads_no_weights(hub, model, changes, complaint):
    vars(hub).update(changes)
    with pytest.raises(DegasError, match=complaint) as caught:
        locate(model, weights=True)
    assert "\n" not in str(caught.value)
    assert set(hub.sent) <= {"config.json"}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def written(folder, files):
    folder.mkdir()
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return folder


def test_moondream_gets_its_tokenizer_from_the_other_repository(hub, monkeypatch):
    hub.files = MOONDREAM | STALE | UNWANTED
    assert contents(locate(MODEL, weights=False)) == {"config.json": MOONDREAM["config.json"]} | RIGHT
    folder = locate(MODEL, weights=True)
    assert contents(folder) == MOONDREAM | RIGHT
    assert sorted(hub.sent) == sorted(MOONDREAM | RIGHT)
    stop(hub)
    assert locate(str(folder), weights=True) == folder
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate(MODEL, weights=True) == folder


@pytest.mark.parametrize(("own", "sent"), [(STALE, ["tokenizer.json"]), ({}, ["tokenizer.json"]), (STALE | RIGHT, [])])
def test_moondream_in_a_folder_gets_the_right_tokenizer_and_is_left_unchanged(hub, tmp_path, own, sent):
    folder = written(tmp_path / "model", MOONDREAM | own)
    assert contents(locate(str(folder), weights=True)) == MOONDREAM | RIGHT
    assert (contents(folder), hub.sent) == (MOONDREAM | own, sent)


def test_moondream_without_its_tokenizer_or_a_place_to_link_says_what_to_do(hub, tmp_path):
    folder, hub.tokenizer_files = written(tmp_path / "model", MOONDREAM | STALE), {}
    with pytest.raises(DegasError, match=f"tokenizer.json of {TOKENIZER}.*put that file in a folder with the model"):
        locate(str(folder), weights=True)
    hub.tokenizer_files = RIGHT
    (tmp_path / "assets").touch()
    with pytest.raises(DegasError, match="set HF_ASSETS_CACHE to a writable folder"):
        locate(str(folder), weights=True)
