"""`w2v export --to web`, in a real browser and against `w2v transcribe`."""
# ruff: noqa: F811

import json
import os
import shutil
import tarfile

import numpy as np
import pytest
import soundfile

from tests.decode.models import Oracle, noise, write_audio
from tests.decode.test_report_page import MARKUP
from tests.encoders import models
from tests.export.pages import (  # noqa: F401
    SAVED,
    assert_agrees,
    browser,
    chromium,
    finished,
    opened,
    runtime,
    saved,
    served,
)
from w2v_plugin.cli.main import main
from w2v_plugin.export import to_web

slow = pytest.mark.slow
ISOLATING = [
    ("Cross-Origin-Opener-Policy", "same-origin"),
    ("Cross-Origin-Embedder-Policy", "require-corp"),
]


@pytest.fixture(scope="module")
def exported(tmp_path_factory, runtime):
    """A model of letters, and its page."""
    pytest.importorskip("onnxruntime")
    model = Oracle(tmp_path_factory.mktemp("model")).folder
    out = tmp_path_factory.mktemp("site") / "a page"
    assert main(["export", str(model), str(out), "--to", "web"]) == 0
    return model, out


def write(path, audio, rate=16000, subtype=None):
    soundfile.write(path, audio, rate, subtype)
    return path


def with_silences(seconds, seed=0):
    """Noise with a faint stretch and a muted one, both long enough to be cut off."""
    audio = noise(seconds, seed)
    audio[17 * 16000 : 25 * 16000] *= 1e-3
    audio[-14 * 16000 : -7 * 16000] = 0
    return audio


def test_from_a_disk_it_saves_what_transcribe_prints(w2v, browser, exported, tmp_path):
    model, out = exported
    opposed = noise(1, 1, 44100)[:, None] * [1, -0.9]
    paths = [
        write(tmp_path / "phone.wav", noise(1.2345, 0, 8000), 8000),
        write(tmp_path / "opposed.flac", opposed, 44100),
        write(tmp_path / "long.wav", with_silences(80)),
    ]
    with opened(browser, out, offline=True) as page:
        assert_agrees(w2v, model, page, paths, SAVED)
    assert max(file.stat().st_size for file in out.iterdir()) < 10e6
    assert "Microsoft" in (out / "onnxruntime-LICENSE.txt").read_text()
    assert not list(out.glob("*.onnx*"))


@slow
@pytest.mark.parametrize("headers", [(), ISOLATING], ids=["plain", "isolated"])
def test_in_a_folder_of_a_static_host(w2v, browser, exported, tmp_path, headers):
    model, out = exported
    with served(out.parent, headers) as host, opened(browser, host + "a%20page/") as page:
        assert_agrees(w2v, model, page, [write_audio(tmp_path / "a.wav", 3)])
        has_threads = bool(headers) and page.evaluate("navigator.hardwareConcurrency > 1")
        assert page.workers[0].evaluate("ort.env.wasm.numThreads > 1") == has_threads


@slow
def test_the_browser_lets_neither_the_page_nor_its_worker_send(browser, exported, capsys):
    send = "url => fetch(url, {method: 'POST', mode: 'no-cors'}).then(() => true, () => false)"
    with served(exported[1]) as host, browser.new_page() as page:
        page.goto(host)
        page.get_by_text("The model is ready.").first.wait_for()
        assert not page.evaluate(send, host) and not page.workers[0].evaluate(send, host)
    log = capsys.readouterr().err
    assert "GET /w2v-part-" in log and "POST" not in log


@slow
def test_each_bad_file_says_why_and_the_next_is_transcribed(browser, exported, tmp_path):
    good = write_audio(tmp_path / "<img src=x onerror=alert(1)>.wav")
    causes = {
        "is empty": b"",
        "cannot decode": b"minutes of the meeting",
        "cut short": good.read_bytes()[:9000],
        "two files": 2 * good.read_bytes(),
        "no sound": good.read_bytes()[:40] + bytes(4),
        "not numbers": write(tmp_path / "n.wav", [0, np.nan], subtype="FLOAT").read_bytes(),
        "No speech": write(tmp_path / "s.wav", noise(0.01)).read_bytes(),
    }
    for cause, content in causes.items():
        (tmp_path / f"{cause}.wav").write_bytes(content)
    with opened(browser, exported[1]) as page:
        *bad, last = finished(page, *(tmp_path / f"{cause}.wav" for cause in causes), good)
        for cause, card in zip(causes, bad, strict=True):
            assert cause in card.locator(".status").inner_text()
        assert last.locator("h2").inner_text() == good.name and saved(last, "txt").strip()


@slow
def test_a_missing_part_is_named(browser, exported, tmp_path):
    copy = shutil.copytree(exported[1], tmp_path / "copy")
    (part := min(copy.glob("w2v-part-*"))).unlink()
    with served(copy) as host:
        for address in (copy, host):
            with opened(browser, address) as page:
                assert part.name in page.locator("#model-problem:not(:empty)").inner_text()


@slow
def test_an_hour_shows_progress_can_be_stopped_and_agrees(w2v, browser, exported, tmp_path):
    model, out = exported
    hour = tmp_path / "hour.wav"
    with soundfile.SoundFile(hour, "w", 16000, 1) as file:
        for seed in range(20):
            file.write(with_silences(180, seed))
    with opened(browser, out) as page:
        page.set_input_files("#files", [hour, hour])
        first, second = page.locator("article").all()
        second.get_by_role("button", name="Stop").click()
        first.get_by_text("% done, about").wait_for()
        first.get_by_role("button", name="Stop").press("Enter")
        start = saved(first, "txt").split()
        assert "Stopped. The text is that of the first" in first.inner_text()
        assert second.locator(".status").inner_text() == "Stopped."

        (card,) = finished(page, hour)
        ours, theirs = saved(card, "txt"), w2v("transcribe", model, hour, "--fp32")[1]
        assert saved(card, "srt").split(" --> ")[-1].startswith(("00:59:5", "01:00:00"))
    assert start[:50] == ours.split()[:50] and len(start) < len(ours.split())
    # Among 180,000 frames of a random model, rounding decides a few ties.
    assert pytest.importorskip("jiwer").cer(theirs.rpartition("\t")[2], ours) < 1e-4


@slow
def test_speaking_copying_and_playing_by_keyboard_on_a_phone(chromium, exported, tmp_path):
    fake = f"--use-file-for-fake-audio-capture={write_audio(tmp_path / 'voice.wav', 5)}"
    phone = {"viewport": {"width": 360, "height": 640}, "color_scheme": "dark"}
    rights = ["microphone", "clipboard-read", "clipboard-write"]
    with opened(chromium(fake), exported[1], permissions=rights, **phone) as page:
        for key in ("Tab", "Tab", "Enter"):
            page.keyboard.press(key)
        page.locator("#record", has_text="0:03").wait_for()
        page.keyboard.press("Enter")
        page.get_by_role("button", name="Copy text").press("Enter")
        page.get_by_role("button", name="Copied").wait_for()
        text = page.get_by_role("region", name="Transcript").inner_text()
        assert len(text) > 20 and page.evaluate("navigator.clipboard.readText()") == text
        page.locator("audio").press("Space")
        caption = page.locator(".caption:not(:empty)").inner_text()
        assert " ".join(caption.split()) in text
        assert page.evaluate("document.documentElement.scrollWidth") == 360


@slow
def test_a_refused_microphone(chromium, exported):
    with opened(chromium("--use-fake-ui-for-media-stream=deny"), exported[1]) as page:
        page.get_by_role("button", name="Record").click()
        assert "was refused" in page.locator("#microphone-problem:not(:empty)").inner_text()


@slow
def test_a_dropped_file_and_folder(browser, exported, tmp_path):
    with opened(browser, exported[1]) as page:
        data = {"items": [], "files": [str(tmp_path), str(write_audio(tmp_path / "a.wav"))]}
        tools = page.context.new_cdp_session(page)
        for kind in ("dragEnter", "dragOver", "drop"):
            event = {"type": kind, "x": 9, "y": 9, "data": {**data, "dragOperationsMask": 1}}
            tools.send("Input.dispatchDragEvent", event)
        assert saved(page.locator("article").nth(1), "txt").strip()
        assert "is a folder" in page.locator("article").first.inner_text()
        assert page.locator("a[href^=onnxruntime]").get_attribute("target") == "_blank"


@slow
def test_symbols_stay_text_and_may_run_from_right_to_left(w2v, browser, runtime, tmp_path):
    model = Oracle(tmp_path / "model").folder
    tokens = ["<pad>", "<s>", "</s>", "<unk>", "|", "ש", "<!--" + MARKUP[0], MARKUP[2]]
    (model / "vocab.json").write_text(json.dumps({x: n for n, x in enumerate(tokens)}))
    assert w2v("export", model, tmp_path / "out", "--to", "web")[0] == 0
    with opened(browser, tmp_path / "out") as page:
        assert_agrees(w2v, model, page, [write_audio(tmp_path / "a.wav", 2)], SAVED)
        box = page.locator(".text")
        assert "<script>" in box.inner_text() and page.title() == "Speech to text"
        direction = "box => (box.textContent = 'שלום', getComputedStyle(box).direction)"
        assert box.evaluate(direction) == "rtl"


@slow
@pytest.mark.parametrize("kind", [*models.KINDS, "xls_r"])
def test_each_family(w2v, browser, runtime, tmp_path, kind):
    model, out = models.write(tmp_path / "model", kind), tmp_path / "out"
    paths = [write_audio(tmp_path / "a.wav", 3), write(tmp_path / "b.wav", with_silences(80))]
    assert w2v("export", model, out, "--to", "web")[0] == 0
    with opened(browser, out) as page:
        assert_agrees(w2v, model, page, paths)

    before = set(out.glob("w2v-part-*"))
    assert w2v("export", model, out, "--to", "web", "--int8", "--overwrite")[0] == 0
    assert len(after := set(out.glob("w2v-part-*"))) == len(before) and after != before
    with opened(browser, out) as page:
        (card,) = finished(page, paths[0])
        assert card.get_attribute("data-state") == "done", card.inner_text()


def test_a_model_that_no_browser_holds_is_refused(w2v, exported, tmp_path, monkeypatch):
    size = (exported[0] / "model.safetensors").stat().st_size
    for limit, way_out in ((size // 2, "Add --int8"), (size // 20, "smaller model")):
        monkeypatch.setattr(to_web, "_LARGEST_MODEL", limit)
        status, _, error = w2v("export", exported[0], tmp_path, "--to", "web")
        assert status == 1 and way_out in error and not list(tmp_path.iterdir())


def test_the_runtime_without_npm(w2v, runtime, tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert to_web.get_runtime() == runtime  # from the cache
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    command = "export", "lost", tmp_path / "out", "--to", "web"
    assert "npm, which is not installed" in w2v(*command)[2]
    (tmp_path / "npm").write_text("#!/bin/sh\necho no network >&2; exit 1")
    os.chmod(tmp_path / "npm", 0o755)
    assert "(no network). Run `npm pack onnxruntime-web@" in w2v(*command)[2]

    (dist := tmp_path / "package/dist").mkdir(parents=True)
    for name, content in runtime.items():
        (dist / name).write_bytes(content)
    with tarfile.open(tmp_path / "package.tgz", "w:gz", compresslevel=0) as archive:
        archive.add(dist.parent, "package")
    for package in ("package", "package.tgz"):
        assert to_web.get_runtime(tmp_path / package) == runtime
    (dist / "ort.wasm.min.js").write_bytes(runtime["ort.wasm.min.js"] + b";")
    for package, cause in (("package", "is not that of"), ("npm", "damaged"), ("x", "No such")):
        assert cause in w2v(*command, "--web-runtime", tmp_path / package)[2]
