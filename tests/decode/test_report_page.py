"""The page of `w2v evaluate --report`, in a real browser."""
# ruff: noqa: F811

import base64
import io
import re
import shutil

import jiwer
import numpy as np
import pytest
import soundfile

from tests.decode.models import write_audio
from tests.decode.test_evaluate import (
    clips,  # noqa: F401
    figures,
    table_of,
    write_provenance,
    write_split,
)
from w2v_plugin.decode import report_page

FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--autoplay-policy=no-user-gesture-required",
]
MARKUP = [
    "<script>document.title='ran'</script>",
    "\"><img/src=missing.png/onerror=document.title='ran'>",
    "</style></title><b>&amp;{{7*7}}",
]
PLAY = """async audio => {
    const bytes = Uint8Array.from(atob(audio.src.split(",")[1]), x => x.charCodeAt(0));
    const decoded = await new OfflineAudioContext(1, 1, 16000).decodeAudioData(bytes.buffer);
    const ended = new Promise((done, fail) => { audio.onended = done; audio.onerror = fail; });
    audio.playbackRate = 4;
    await audio.play();
    await ended;
    return [audio.currentTime, Array.from(decoded.getChannelData(0))];
}"""


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=FLAGS)


@pytest.fixture
def show(w2v, browser, tmp_path):
    """Evaluates, and opens the page. It may ask for nothing else, and break none of its policy."""
    page, requests, messages = browser.new_page(offline=True), [], []
    path = tmp_path / "report.html"
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: messages.append(message.text))

    def run(*words):
        status, out, error = w2v("evaluate", *words, "--report", path)
        assert status == 0, error
        page.goto(path.as_uri())
        return page, out

    yield run
    page.close()
    assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
    assert [message for message in messages if "Content Security Policy" in message] == []


def rows_of(page, section):
    cells = "rows => rows.map(row => Array.from(row.cells, cell => cell.innerText.trim()))"
    return page.locator(f"{section} tbody tr").evaluate_all(cells)


def test_each_clip_plays_its_own_sound_to_the_end(show, oracle, tmp_path):
    tones = {"0.wav": (0.5, 300, 16000), "1.wav": (1.3, 700, 44100)}
    for name, (seconds, pitch, rate) in tones.items():
        times = np.arange(round(seconds * rate)) / rate
        soundfile.write(tmp_path / name, 0.5 * np.sin(2 * np.pi * pitch * times), rate)
    texts = ["ACB" * 9, "BCA" * 23]  # too long for their clips, so any model suspects them
    page, _ = show(oracle.folder, write_split([tmp_path / x for x in tones], texts))
    listed = page.locator(".clip").all()
    assert len(listed) > page.locator("#worst .clip").count() == 2
    for clip in listed:
        seconds, pitch, _ = tones[re.search(r"\d\.wav", clip.locator(".place").inner_text())[0]]
        played, samples = clip.locator("audio").evaluate(PLAY)
        for length in played, len(samples) / 16000:
            assert seconds - 0.01 < length < seconds + 0.15  # MP3 pads both ends
        assert abs(np.abs(np.fft.rfft(samples, 16000)).argmax() - pitch) < 3


def test_labels_and_names_are_only_text(show, oracle, clips, tmp_path):
    clips[0] = clips[0].rename(tmp_path / "<img src=a onerror=document.title='ran'>.wav")
    model = shutil.copytree(oracle.folder, tmp_path / "<i>model")
    vocabulary = model / "vocab.json"
    vocabulary.write_text(vocabulary.read_text().replace('"A"', '"<hr>a"'))
    texts = [*MARKUP, "שלום עולם"]
    data = write_split(clips, texts)
    (data / "valid.wrd").write_text("\n".join(texts))
    write_provenance(clips[1:], MARKUP, [*MARKUP[:2], "a\x1b\udcff"])
    options = "--labels", "wrd", "--hypotheses", tmp_path / "out.tsv", "--compare", model
    page, _ = show(model, data, *options)
    assert page.title() == f"{model} on valid" == page.locator("h1").inner_text()
    assert page.locator("script, img, b, hr, h1 i").count() == 0
    heard = [row["hypothesis"] for row in table_of(tmp_path / "out.tsv")]
    assert "<hr>a" in heard[0]
    for kind, expected in (("reference", texts), ("hypothesis", heard)):
        assert sorted(page.locator(f"#worst dd.{kind}").all_inner_texts()) == sorted(expected)
    assert {row[0] for row in rows_of(page, "#speakers")} == {*MARKUP, "(not known)"}
    assert r"a\x1b\udcff" in {row[0] for row in rows_of(page, "#sources")}
    assert f"valid.tsv:2 ({clips[0].name})" in page.locator(".place").all_inner_texts()
    right_to_left = page.locator("#worst dd:dir(rtl)")
    assert right_to_left.all_inner_texts() == [texts[3]]
    policy = page.locator("meta[http-equiv=Content-Security-Policy]").get_attribute("content")
    assert policy.startswith("default-src 'none';") and "script" not in policy


def test_the_page_has_the_figures_and_marks_the_differences(show, oracle, clips, tmp_path):
    heard = [oracle.text(clip) for clip in clips]
    texts = [heard[0], heard[1].replace("A", "Á"), *heard[2:]]
    write_provenance(clips, ["ann", "bob", "ann", "bob"])
    table = tmp_path / "out.tsv"
    page, out = show(oracle.folder, write_split(clips, texts), "--hypotheses", table)
    rates = [f"{figures(out, name)[0]:.2f}%" for name in ("WER", "CER")]
    assert page.locator(".rate strong").all_inner_texts() == rates
    assert "{1:.2f}% to {2:.2f}%".format(*figures(out, "95%")) in page.inner_text("#rates")
    assert "as its alphabet lacks them: Á" in page.inner_text("#rates .warning")
    bob = [f"{100 * rate(texts[1::2], heard[1::2]):.2f}%" for rate in (jiwer.wer, jiwer.cer)]
    assert [row[-2:] for row in rows_of(page, "#speakers")] == [bob, ["0.00%"] * 2]
    count, every = heard[1].count("A"), "".join(heard).count("A")
    letters = {row[0]: row[1:] for row in rows_of(page, "#letters")}
    assert letters["Á"][:5] == [f"{count}", "0", "0.0%", "0", f"A × {count}"]
    assert letters["A"][:4] == [f"{every - count}", f"{every - count}", "100.0%", f"{every}"]
    assert page.get_by_title("latin capital letter a with acute").inner_text() == "Á"
    first, *words = rows_of(page, "#confusions")
    assert first == ["Á", "A", f"{count}"]
    assert {row[1] for row in words} == {word for word in heard[1].split() if "A" in word}
    assert "".join(page.locator("#worst dd.reference mark").all_inner_texts()) == "Á" * count
    assert "".join(page.locator("#worst dd.hypothesis mark").all_inner_texts()) == "A" * count
    assert (
        page.locator("dd mark").first.evaluate("x => getComputedStyle(x).borderBottomWidth")
        == "3px"
    )
    assert "doubt" not in table_of(table)[0]  # the columns are those of a run without --report


def test_the_page_stays_small_for_long_clips_and_many(w2v, oracle, tmp_path, monkeypatch):
    monkeypatch.setattr(report_page, "_LIST_SECONDS", 60)
    audio = [write_audio(tmp_path / f"{n}.wav", 32, n) for n in range(3)]
    data, path = write_split(audio, ["AB CA " * 400] * 3), tmp_path / "out.html"
    assert w2v("evaluate", oracle.folder, data, "--report", path)[0] == 0
    page = path.read_text()
    sounds = [base64.b64decode(x) for x in re.findall('audio/mpeg;base64,([^"]*)', page)]
    assert len(sounds) == 4 == page.count("The audio is the first 30 s")
    assert page.count("No audio: a list holds only") == 2
    assert page.count("Only the first 1,000 characters") == 6
    for sound in sounds:
        assert soundfile.info(io.BytesIO(sound)).duration == pytest.approx(30, abs=0.15)
        assert len(sound) < 125_000
    shown = re.findall('<dd class="reference".*', page)
    assert [len(re.sub("<.*?>", "", text)) for text in shown] == [1000] * 6


def test_a_libsndfile_without_mp3_is_refused_at_once(w2v, monkeypatch, tmp_path):
    monkeypatch.setattr(soundfile, "available_formats", lambda: {"WAV": ""})
    status, _, error = w2v("evaluate", "model.pt", tmp_path, "--report", tmp_path / "out.html")
    assert status == 1 and "needs to write MP3" in error
