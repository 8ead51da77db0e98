"""The page's JavaScript beside the Python that it follows, on input that no tiny model gives."""
# ruff: noqa: F811

import base64
import shutil
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile

from tests.decode.pieces import CASED
from tests.export.pages import browser, chromium  # noqa: F401
from w2v_plugin.audio.reading import read_audio, read_header
from w2v_plugin.decode import transcript, windows
from w2v_plugin.decode.word_times import spoken_times
from w2v_plugin.encoders.architecture import Wav2VecArchitecture
from w2v_plugin.export import to_web
from w2v_plugin.search.greedy import collapse, path_words
from w2v_plugin.text.vocabulary import Vocabulary

LETTERS = Vocabulary(("<s>", "<pad>", "<unk>", "|", *"abé&;<{\\\a𝒜"))
ALPHABETS = {
    "letters": LETTERS,
    "unspaced": Vocabulary(("<s>", *"日本語。𠮷กิa7")),
    "phones": Vocabulary(("<s>", "<SIL>", "|", "aː", "tʃ"), post_process="silence"),
    "continued": Vocabulary(("a@@", "bc@@", "d", "<pad>"), 3, "subword_nmt"),
    "pieces": CASED,
}
READ = """async () => {
    const recording = await openRecording(document.querySelector("input").files[0]);
    const { length, rate } = recording, blocks = [];
    for await (const block of resample(mixDown(recording), length, rate, 16000)) blocks.push(block);
    const bytes = new Uint8Array(concatenate(...blocks).buffer);
    const reader = new FileReader();
    reader.readAsDataURL(new Blob([bytes]));
    await new Promise((resolve) => (reader.onload = resolve));
    return [rate, reader.result.split(",")[1]];
}"""


@pytest.fixture(scope="module")
def page(browser):
    """The scripts without a model. Tests set `SETTINGS.symbols` and the like for themselves."""
    page = browser.new_page(offline=True)
    page.set_content("<input type=file>")
    use(page, LETTERS)
    names = "shared.js frames.js recordings.js samples.js windows.js transcript.js"
    page.add_script_tag(content='"use strict";' + to_web._joined(names))
    return page


def use(page, vocabulary, **changes):
    model = SimpleNamespace(architecture=Wav2VecArchitecture(), sample_rate=16000)
    page.evaluate("x => { self.SETTINGS = x; }", to_web._settings(model, vocabulary) | changes)


def random_path(draw, vocabulary, frames, pause=60):
    symbols = draw.integers(len(vocabulary), size=frames)
    symbols[draw.random(frames) < 0.5] = vocabulary.blank
    pauses = (symbols == vocabulary.blank) & (draw.random(frames) < 0.03)
    return np.repeat(symbols, draw.integers(1, np.where(pauses, pause, 3)))[:frames]


@pytest.mark.parametrize("name,steps", [*((name, 1) for name in ALPHABETS), ("pieces", 4)])
def test_text_and_subtitles(page, name, steps):
    vocabulary, hop = ALPHABETS[name], 320 * steps
    use(page, vocabulary, steps=steps, hop=hop)
    path = random_path(np.random.default_rng(0), vocabulary, 4000)
    samples = len(path) * hop + 88  # half a millisecond is left to round

    def timed(span):
        times = (frame * hop / 16000 for frame in (span.start, span.stop))
        return transcript.Word(span.text, *times, 1, symbols=tuple(map(timed, span.parts)))

    words = path_words(path, np.zeros(len(path)), vocabulary)
    words = tuple(map(timed, spoken_times(words, vocabulary, steps, len(path))))
    text = vocabulary.text(collapse(path, vocabulary.blank))
    expected = transcript.Transcript(text, words, samples / 16000)
    write = """([path, samples]) => [
        pathWords(path).map((word) => word.text).join(" "),
        ...[subrip, webvtt].map((format) => format(cuesOf(path, samples))),
    ]"""
    found = page.evaluate(write, [path.tolist(), samples])
    assert found == [text, transcript.subrip(expected), transcript.webvtt(expected)]


def test_seams_between_windows_that_disagree(page):
    draw, pairs = np.random.default_rng(0), []
    for frames in [50, 200] * 150:
        left, other = (random_path(draw, LETTERS, frames, 9) % 4 for _ in range(2))
        right = np.where(draw.random(frames) < draw.random(), other, left)
        pairs.append((left, np.roll(right, draw.integers(-3, 4))))
    texts = [["".join(map(str, path)) for path in pair] for pair in pairs]
    found = page.evaluate("pairs => pairs.map(([a, b]) => seam([...a], [...b]))", texts)
    assert found == [windows._seam(*pair) for pair in pairs]


def write_sound(path, rate, channels=2, seconds=0.7, subtype=None):
    """Tones up to near the cutoff and beyond it, which differ between the channels."""
    times = np.arange(round(seconds * rate))[:, None] / rate
    pitches = [x for x in (220, 1900, 3300, 3800, 7000, 9000) if x < 0.48 * rate]
    sound = sum(np.sin(2 * np.pi * x * times + np.arange(channels)) for x in pitches) / 8
    sound *= np.sin(np.pi * times / seconds) ** 2  # soxr has its own way with a sudden start
    sound[times[:, 0] > 19, -1] *= -1  # in a long one, a channel's polarity changes
    soundfile.write(path, sound, rate, subtype)
    return path


def heard(page, path):
    page.set_input_files("input", path)
    rate, digits = page.evaluate(READ)
    return rate, np.frombuffer(base64.b64decode(digits), "<f4")


def assert_heard_alike(page, path, tolerance=1e-4, padding=0):
    (rate, ours), expected = heard(page, path), read_audio(str(path), 16000)
    assert rate == read_header(str(path)).rate
    assert len(ours) == pytest.approx(len(expected), abs=padding)
    shared = min(len(ours), len(expected))
    np.testing.assert_allclose(ours[:shared], expected[:shared], atol=tolerance)


@pytest.mark.parametrize(
    "name,rate,channels,seconds,subtype",
    [
        ("a.wav", 8000, 2, 31, "PCM_16"),
        ("a.wav", 44100, 2, 0.7, "PCM_24"),
        ("a.wav", 48000, 3, 0.7, "FLOAT"),
        ("a.wav", 22050, 1, 0.7, "PCM_U8"),
        ("a.wav", 16000, 1, 0.7, "PCM_32"),
        ("a.wav", 44101, 1, 0.005, "DOUBLE"),
        ("a.wav", 8000, 1, 0.7, "ULAW"),
        ("a.wavex", 32000, 1, 0.7, "PCM_16"),
        ("a.rf64", 32000, 1, 0.7, "PCM_24"),
        ("a.flac", 8000, 1, 0.7, None),
        ("a.mp3", 44100, 2, 0.7, None),
        ("a.mp3", 8000, 1, 0.7, None),
    ],
)
def test_samples_are_those_that_we_read(page, tmp_path, name, rate, channels, seconds, subtype):
    assert_heard_alike(page, write_sound(tmp_path / name, rate, channels, seconds, subtype))


@pytest.mark.parametrize(
    "size,after",
    [
        *((size, b"") for size in (0, 4000, 2**32 - 1)),
        *((None, x + b"U" * 128) for x in (b"iXML\x80\0\0\0", b"\0cue \x80\0\0\0", b"TAG")),
        (None, bytes(500)),
    ],
    ids=["none", "too few", "streamed", "chunk", "padded chunk", "tag", "padding"],
)
def test_a_wav_whose_samples_do_not_end_as_stated(page, tmp_path, size, after):
    content = (path := write_sound(tmp_path / "a.wav", 16000)).read_bytes()
    stated = content[40:44] if size is None else size.to_bytes(4, "little")
    path.write_bytes(content[:40] + stated + content[44:] + after)
    assert_heard_alike(page, path)


@pytest.mark.parametrize("name", ["a.flac", "a.mp3", "a.m4a"])
def test_a_file_that_is_cut_short_is_refused(page, tmp_path, name):
    path = encode(tmp_path / name, 16000, 1, 3, "-movflags +faststart" * name.endswith("m4a"))
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(Exception, match="is cut short"):
        heard(page, path)


def encode(target, rate, channels, seconds, options=""):
    if not shutil.which("ffmpeg"):
        pytest.skip("needs ffmpeg")
    video = f"-f lavfi -i color=size=32x32:rate=5:duration={seconds}" * (target.suffix == ".mp4")
    source = write_sound(target.with_suffix(".wav"), rate, channels, seconds)
    command = ["ffmpeg", "-v", "error", *video.split(), "-i", source, *options.split(), target]
    subprocess.run(command, check=True)
    return target


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.m4a", "a.aac", "a.mkv", "a.ogg", "a.mp3", "a.mp4"])
def test_each_container_at_its_own_rate(page, tmp_path, name):
    """Decoders differ in how much padding they leave at the end."""
    assert_heard_alike(page, encode(tmp_path / name, 22050, 2, 0.7), 1e-3, 800)


@pytest.mark.slow
@pytest.mark.parametrize("rate", [22050, 48000])
def test_opus_in_webm_differs_only_in_where_it_starts(page, tmp_path, rate):
    """The file states the encoder's delay three ways, and decoders do not go by the same one."""
    path = encode(tmp_path / "a.webm", rate, 2, 0.7, "-b:a 128k")
    ours, expected = heard(page, path)[1], read_audio(str(path), 16000)
    shifted = (expected[100 + shift :][:11000] for shift in range(-64, 65))  # 4 ms
    assert min(abs(ours[100:11100] - x).max() for x in shifted) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    "name,rate,channels,options",
    [
        ("a.mp3", 44100, 2, "-q:a 5 -write_id3v1 1 -metadata title=x"),
        ("a.mp3", 8000, 1, "-b:a 8k -write_xing 0"),
        ("a.m4a", 44100, 1, "-aac_coder fast -aac_pns 0"),
        ("a.mp4", 16000, 2, "-aac_coder fast -aac_pns 0"),  # that noise depends on the start
    ],
)
def test_a_long_file_is_decoded_in_pieces(page, tmp_path, name, rate, channels, options):
    path = encode(tmp_path / name, rate, channels, 65, options)
    page.evaluate("""() => {
        const whole = self.whole ??= decode;
        self.largest = 0;
        decode = (file, rate) => (largest = Math.max(largest, file.size), whole(file, rate));
    }""")
    assert_heard_alike(page, path, 1e-3, 1024)
    assert 0 < page.evaluate("largest") < path.stat().st_size / 3
