"""Exported pages in a real browser, which is watched for what it asks for."""

import contextlib
import functools
import http.server
import shutil
import threading
from pathlib import Path

import pytest

from tests.decode.test_report_page import FLAGS
from w2v_plugin.errors import InputError
from w2v_plugin.export import to_web

SAVED = ("txt", "srt", "vtt")


@pytest.fixture(scope="module")
def chromium():
    """Starts browsers. Their microphone is a fake one."""
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium")
    pytest.importorskip("onnxruntime")
    flags = [flag + ", EXCLUDE 127.0.0.1" * ("resolver" in flag) for flag in FLAGS]
    flags.append("--use-fake-device-for-media-stream")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield lambda *more: playwright.chromium.launch(
            executable_path=program, args=[*flags, *more]
        )


@pytest.fixture(scope="module")
def browser(chromium):
    return chromium()


@pytest.fixture(scope="session")
def runtime():
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("npm_config_fetch_retries", "0")  # they take 70 s without a network
            return to_web.get_runtime()
    except InputError as error:
        if not str(error).startswith(("npm could not", "--to web gets")):
            raise  # the package came, and is not the pinned one
        pytest.skip(f"needs npm and its registry: {error}")


@contextlib.contextmanager
def opened(browser, address, **options):
    """Yields the page, which may ask only for the scripts beside it, and must raise no error."""
    address = (address / "index.html").as_uri() if isinstance(address, Path) else address
    with browser.new_context(**options) as context:
        page, requests, errors = context.new_page(), [], []
        context.on("request", lambda request: requests.append((request.method, request.url)))
        page.on("pageerror", lambda error: errors.append(error.message))
        page.on("console", lambda x: "Content Security" in x.text and errors.append(x.text))
        page.set_default_timeout(600_000)
        page.goto(address)
        yield page
    allowed = (address.rpartition("/")[0] + "/w2v-part-", "blob:", "data:")
    assert [x for x in requests if x[0] != "GET" or not x[1].startswith(allowed)] == [
        ("GET", address)
    ]
    assert errors == []


@contextlib.contextmanager
def served(folder, headers=()):
    """Yields the address of a static host for the folder."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def end_headers(self):
            for header in headers:
                self.send_header(*header)
            super().end_headers()

    handler = functools.partial(Handler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


def finished(page, *paths):
    """Adds the files, and returns their cards once the page is through with them."""
    page.set_input_files("#files", paths)
    cards = page.locator("article").all()[-len(paths) :]
    for card in cards:
        card.locator(".stop").wait_for(state="hidden")
    return cards


def saved(card, suffix):
    """Returns the file that one of a card's links saves."""
    card.page.wait_for_timeout(110)  # Chromium drops the clicks beyond ten a second
    with card.page.expect_download() as download:
        card.locator(f".{suffix}").click()
    return download.value.path().read_text("utf-8")


def assert_agrees(w2v, model, page, paths, formats=("txt", "srt")):
    """The page saves for each recording what `w2v transcribe` prints."""
    for path, card in zip(paths, finished(page, *paths), strict=True):
        assert card.get_attribute("data-state") == "done", card.inner_text()
        for suffix in formats:
            kind = "text" if suffix == "txt" else suffix
            status, out, error = w2v("transcribe", model, path, "--fp32", "--format", kind)
            assert status == 0 and len(out.split()) > 1, error
            assert saved(card, suffix) == out.rpartition("\t")[2], path.name
