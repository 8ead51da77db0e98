import itertools
import threading

import numpy as np
import pytest
import soundfile
import torch

from tests.decode.devices import pretend_gpus
from tests.decode.models import Oracle, noise, write_audio
from w2v_plugin.backends import backend_of
from w2v_plugin.backends.cuda import Cuda
from w2v_plugin.decode import acoustic, batch_plans
from w2v_plugin.decode.batch_plans import filled_batches, fitted_batches
from w2v_plugin.decode.recognizer import Recognizer
from w2v_plugin.errors import InputError
from w2v_plugin.search.closed_search import LexiconSearch
from w2v_plugin.search.greedy import GreedySearch


@pytest.fixture(scope="module")
def recognizer(oracle):
    return Recognizer.load(oracle.folder, device="cpu", bf16=False)


def timed(transcript):
    return [(word.text, word.start, word.end) for word in transcript.words]


def confidences(words):
    return [word.confidence for word in words]


@pytest.mark.parametrize("kind", ["group", "layer"])
def test_each_clip_gets_what_transformers_gives_it_alone(tmp_path, kind, device):
    oracle = Oracle(tmp_path, kind)
    lengths = [1.0, 0.025, 4.3, 1.01, 0.98, 2.0, 0.4, 4.2, 2.02]
    clips = [noise(seconds, seed) for seed, seconds in enumerate(lengths)]
    recognizer = Recognizer.load(tmp_path, device=device.type)
    transcripts = recognizer.transcribe(clips, 16000)
    assert [t.duration for t in transcripts] == lengths
    assert sum(len(t.words) for t in transcripts) > 20
    for clip, transcript in zip(clips, transcripts, strict=True):
        assert str(transcript) == oracle.text(clip)
        assert timed(transcript) == oracle.words(clip)
        alone = GreedySearch(recognizer.vocabulary).rated_words(oracle.log_probs(clip))
        assert confidences(transcript.words) == pytest.approx(confidences(alone), rel=0.02)


def test_xla_compiles_two_graphs_whatever_the_clips(oracle, xla):
    recognizer = Recognizer.load(oracle.folder, device="xla")
    before = backend_of(xla).counters()
    recognizer.transcribe([noise(1), noise(25)], 16000)
    warm = backend_of(xla).counters()
    clips = [noise(0.1 + 0.03 * seed, seed) for seed in range(70)] + [noise(21), noise(0.01)]
    transcripts = recognizer.transcribe(clips, 16000)
    assert warm["compilations"] - before["compilations"] <= 2
    assert backend_of(xla).counters() == {**warm, "fallbacks": before["fallbacks"]}
    assert [t.text for t in transcripts[-4:-1]] == [oracle.text(clip) for clip in clips[-4:-1]]


def test_a_minute_is_heard_whole(oracle, recognizer):
    clip = noise(60)
    assert timed(recognizer.transcribe(clip, 16000)) == oracle.words(clip)


def test_windows_give_what_the_whole_recording_gives_a_model_that_looks_nearby(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(acoustic, "_CPU_POOL", 1500)  # so that the recording spans several pools
    oracle = Oracle(tmp_path, "local")
    lengths = (1, 85.3, 2)
    paths = [write_audio(tmp_path / f"{seconds}.flac", seconds) for seconds in lengths]
    reported = []
    recognizer = Recognizer.load(tmp_path, bf16=False)
    transcripts = list(recognizer.stream(paths, progress=reported.append))
    assert [timed(t) for t in transcripts] == [oracle.words(path) for path in paths]
    whole = GreedySearch(recognizer.vocabulary).rated_words(oracle.log_probs(paths[1]))
    assert confidences(transcripts[1].words) == pytest.approx(confidences(whole), rel=0.02)
    assert tuple(t.duration for t in transcripts) == lengths
    assert sum(reported) == pytest.approx(sum(lengths), abs=0.1)


def test_log_probs_are_those_of_transformers_at_any_length(tmp_path):
    oracle = Oracle(tmp_path, "local")
    recognizer = Recognizer.load(tmp_path, device="cpu", bf16=False)
    path, long = write_audio(tmp_path / "a.wav"), noise(61)
    one = recognizer.log_probs(path.read_bytes())
    windowed, listed, empty = recognizer.log_probs([long, path, noise(0.01)], 16000)
    for found, audio in ((one, path), (listed, path), (windowed, long)):
        np.testing.assert_allclose(found, expected := oracle.log_probs(audio), atol=1e-3)
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    assert (empty.shape, empty.dtype) == ((0, 8), np.float32)

    vocabulary, tokenizer = recognizer.vocabulary, oracle.tokenizer
    assert tokenizer.convert_tokens_to_ids(vocabulary.symbols[4:]) == [4, 5, 6, 7]
    assert vocabulary.blank == tokenizer.pad_token_id
    assert recognizer.frame_seconds == oracle.model.config.inputs_to_logits_ratio / 16000
    with pytest.raises(InputError, match="array 1 has no sample rate"):
        recognizer.log_probs([path, long])


def test_greedy_decoding_keeps_eight_bytes_a_frame(recognizer):
    (emissions,) = recognizer.acoustic.emissions([lambda: [noise(1)]], log_probs=False)
    assert sum(x.nbytes for x in emissions if isinstance(x, np.ndarray)) == 8 * 49


def test_an_endless_stream_is_read_only_a_little_ahead_and_stops_cleanly(recognizer, monkeypatch):
    monkeypatch.setattr(acoustic, "_CPU_POOL", 100)
    threads = set(threading.enumerate())
    seeds = itertools.count()
    results = recognizer.stream((noise(1, seed) for seed in seeds), 16000)
    assert len(list(itertools.islice(results, 10))) == 10
    results.close()
    assert next(seeds) < 30
    assert set(threading.enumerate()) <= threads


def test_every_form_of_the_same_audio_gives_the_same_text(oracle, recognizer, tmp_path):
    path = write_audio(tmp_path / "a.wav")
    clip = soundfile.read(path)[0]
    stereo = np.stack([clip + 0.25, clip - 0.25])
    forms = [path, str(path), clip, soundfile.read(path, dtype="int16")[0], stereo, stereo.T]
    forms += [torch.tensor(clip, requires_grad=True), torch.tensor(clip)[None]]
    assert {recognizer.transcribe(form, 16000).text for form in forms} == {oracle.text(path)}


def test_an_array_is_resampled_as_a_file_is(recognizer, tmp_path):
    clip = noise(2, rate=8000)
    soundfile.write(tmp_path / "a.wav", clip, 8000, "FLOAT")
    array, file = recognizer.transcribe([clip, tmp_path / "a.wav"], sample_rate=8000)
    assert (array.text, array.duration) == (file.text, 2.0)


def test_no_clips_and_clips_without_a_frame(recognizer):
    assert recognizer.transcribe([]) == []
    transcripts = recognizer.transcribe([np.zeros(0), np.ones(399)], 16000)
    assert [(t.text, t.words) for t in transcripts] == [("", ())] * 2


@pytest.mark.parametrize(
    "bad", [np.full(900, np.nan), np.zeros((8, 900)), np.zeros((1, 1, 900)), np.array(["a"])]
)
def test_a_bad_array_is_named_and_spoils_no_other(oracle, recognizer, bad):
    first, error, last = recognizer.stream([noise(1), bad, noise(1)], 16000)
    assert first.text == last.text == oracle.text(noise(1))
    assert isinstance(error, InputError)
    with pytest.raises(InputError, match="array 1"):
        recognizer.transcribe([noise(1), bad], 16000)


def test_a_long_file_that_fails_late_leaves_nothing_behind(oracle, recognizer, tmp_path):
    clip = noise(90)
    clip[-5] = np.nan
    soundfile.write(tmp_path / "late.wav", clip, 16000, "FLOAT")
    error, after = recognizer.stream([tmp_path / "late.wav", noise(1)], 16000)
    assert isinstance(error, InputError) and "late.wav" in str(error)
    assert after.text == oracle.text(noise(1))


def test_a_language_model_searches_the_same_log_probabilities(oracle, lm, device):
    settings = {"beam": 20, "lm_weight": 0.5, "word_score": 1.0}
    recognizer = Recognizer.load(
        oracle.folder, device=device.type, lm=lm, open_vocabulary=False, **settings
    )
    decoder = LexiconSearch(recognizer.vocabulary, lm, *settings.values())
    clips = [noise(1), noise(2, 1)]
    *transcripts, empty = recognizer.transcribe([*clips, noise(0.01)], 16000)
    assert [t.text for t in transcripts] == [decoder.text(oracle.log_probs(c)) for c in clips]
    expected = confidences(decoder.rated_words(oracle.log_probs(clips[1])))
    assert confidences(transcripts[1].words) == pytest.approx(expected, rel=0.02)
    assert {"A", "AB", "CA", "BCB"} >= set(transcripts[1].text.split()) != set()
    assert empty.text == ""


def test_bf16_is_close_to_fp32_and_not_equal(oracle, monkeypatch):
    monkeypatch.setenv("W2V_FORCE_PRECISION", "1")
    recognizer = Recognizer.load(oracle.folder, device="cpu", bf16=True)
    (emissions,) = recognizer.acoustic.emissions([lambda: [noise(3)]], log_probs=True)
    assert 1e-4 < np.abs(emissions.log_probs - oracle.log_probs(noise(3))).mean() < 0.1


def test_a_model_without_an_output_layer_is_refused(oracle, tmp_path):
    oracle.model.wav2vec2.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="Fine-tune it"):
        Recognizer.load(tmp_path)


def test_fitted_batches_hold_each_clip_once_with_little_padding():
    frames = np.random.default_rng(0).lognormal(4.5, 0.7, 300).astype(int) + 1
    batches = list(fitted_batches(frames, 1, 1000))
    assert sorted(clip for _, rows in batches for (clip,) in rows) == list(range(300))
    assert sum(shape.rows * shape.frames for shape, _ in batches) < 1.05 * frames.sum()
    assert len(batches) < 100


def test_filled_batches_hold_each_clip_once_in_few_batches():
    frames = np.random.default_rng(0).lognormal(3.5, 0.9, 300).astype(int).clip(1, 750)
    batches = list(filled_batches(frames, 1, 1000, 4))
    assert sorted(clip for _, rows in batches for row in rows for clip in row) == list(range(300))
    for shape, rows in batches:
        assert all(frames[row].sum() + len(row) <= shape.frames for row in rows)
    assert sum(shape.rows * shape.frames for shape, _ in batches) < 1.08 * frames.sum()
    assert len(batches) < frames.sum() / 700


def test_a_gpu_works_on_while_the_caller_decodes(oracle, monkeypatch):
    """On a pretended GPU: the order of the host's calls is all that this shows."""
    pretend_gpus(monkeypatch, 1)
    monkeypatch.setattr(acoustic, "_DEVICE_POOL", 120)
    monkeypatch.setattr(
        batch_plans, "fixed_batches", lambda x, gap, *_: fitted_batches(x, gap, 100)
    )
    events, start_download, ahead = [], Cuda.start_download, threading.Event()

    def watched(backend, tensors):
        finish = start_download(backend, tensors)
        events.append("queued")
        if events.count("queued") == 3:
            ahead.set()
        return lambda: events.append("read") or finish()

    monkeypatch.setattr(Cuda, "start_download", watched)
    clips, told = [noise(1 + seed % 2, seed) for seed in range(6)], []

    def progress(seconds):
        told.append((seconds, threading.current_thread()))

    results = Recognizer.load(oracle.folder, device="cuda").stream(clips, 16000, progress)
    first = next(results)
    assert ahead.wait(60) and events[:5] == ["queued", "queued", "read", "read", "queued"]
    assert [x.text for x in (first, *results)] == [oracle.text(clip) for clip in clips]
    assert told == [(3, threading.current_thread())] * 3
