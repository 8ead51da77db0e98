"""A hub that answers 429 or 5xx: the real client against a server on loopback."""

import hashlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from huggingface_hub import constants, file_download, hf_api

from tests.checkpoints.published import (
    nemo_weights,
    omnilingual_weights,
    write_nemo,
    write_omnilingual,
)
from w2v_plugin.checkpoints.hub import hub_folder
from w2v_plugin.checkpoints.load import load_checkpoint
from w2v_plugin.errors import InputError

NAME, COMMIT = "someone/model", "0123abcd" * 5
FILES = {"config.json": b"{}", "model.safetensors": b"weights"}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        listing = self.path.startswith(f"/api/models/{NAME}")
        body = FILES.get(self.path.rpartition("/")[2], b"{}")
        if listing:
            siblings = [{"rfilename": name} for name in FILES]
            body = json.dumps({"id": NAME, "sha": COMMIT, "siblings": siblings}).encode()
        faults = self.server.faults["listing" if listing else self.command]
        status, headers = faults.pop(0) if faults and NAME in self.path else (200, {})
        self.send_response(status)
        etag = f'"{hashlib.sha1(body).hexdigest()}"'
        usual = {"X-Repo-Commit": COMMIT, "ETag": etag, "Content-Length": len(body)}
        for key, value in {**usual, **headers}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Has the `faults` to answer with first, by kind of request, and the client's `waits`."""
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.faults, server.waits = {"listing": [], "HEAD": [], "GET": []}, []
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        for module in (constants, file_download):  # older versions copy it
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(time, "sleep", server.waits.append)
        monkeypatch.setattr(time, "monotonic", lambda now=time.monotonic: now() + sum(server.waits))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def download(names=FILES):
    folder, commit = hub_folder(NAME)
    assert commit == COMMIT
    return {name: folder(name).read_bytes() for name in names}


def test_a_first_run_waits_as_long_as_it_is_asked_to(hub):
    limited = {"RateLimit": '"api";r=0;t=55'}
    hub.faults["listing"] += (429, {}), (503, {}), (429, {"Retry-After": 30}), (429, limited)
    assert download() == FILES and hub.waits == [1, 2, 30, 55]


@pytest.mark.parametrize("method", ["HEAD", "GET"])
@pytest.mark.parametrize("status", [429, 502])
def test_a_files_requests_are_repeated(hub, method, status):
    hub.faults[method] += [(status, {})] * 3
    assert download() == FILES and not hub.faults[method]


@pytest.mark.parametrize(
    ("headers", "waits"),
    [({}, [1, 2, 4, 8, 8]), ({"Retry-After": 200}, [200]), ({"Retry-After": 86400}, [])],
)
def test_the_waiting_ends(hub, headers, waits):
    hub.faults["listing"] += [(429, headers)] * 99
    with pytest.raises(InputError, match="HTTP 429: it is busy"):
        download()
    assert hub.waits == waits


def test_a_missing_model_is_not_asked_for_again(hub):
    hub.faults["listing"].append((404, {"X-Error-Code": "RepoNotFound"}))
    with pytest.raises(InputError, match="no such model"):
        download()
    assert not hub.waits


def test_the_cache_serves_soon_but_only_once_it_has_the_weights(hub):
    download(["config.json"])
    hub.faults["listing"].append((429, {"Retry-After": 60}))
    assert download() == FILES and hub.waits == [60]
    hub.faults["listing"] += [(500, {})] * 99
    assert download() == FILES and hub.waits == [60, 1, 2]


@pytest.mark.parametrize("maker", ["NVIDIA", "Meta"])
def test_a_repository_of_one_published_file_loads_and_then_the_cache_serves(
    hub, tmp_path, monkeypatch, maker
):
    if maker == "Meta":
        path = write_omnilingual(tmp_path / "served", omnilingual_weights(tmp_path))
    else:
        path = write_nemo(tmp_path / "served/a.nemo", nemo_weights(tmp_path))
    files = {file.name: file.read_bytes() for file in path.parent.iterdir()}
    monkeypatch.setitem(globals(), "FILES", {**files, "README.md": b""})
    expected = load_checkpoint(path)
    hub_folder(NAME)[0]("README.md")
    hub.faults["listing"].append((429, {"Retry-After": 60}))  # worth the wait, without weights
    for _ in "online", "offline":
        model = load_checkpoint(NAME)
        assert (model.revision, model.vocabulary) == (COMMIT, expected.vocabulary)
        torch.testing.assert_close(model.weights, expected.weights)
        hub.faults["listing"] += [(500, {})] * 99
    assert hub.waits == [60, 1, 2]
