"""Recordings are searched side by side, with the results of one thread."""

import threading
from itertools import count
from types import SimpleNamespace

import pytest
import torch

from tests.decode.models import noise, write_audio
from tests.decode.test_evaluate import write_split
from w2v_plugin import InputError, Recognizer
from w2v_plugin.decode.search_threads import map_searches
from w2v_plugin.search.greedy import Search

SEARCH = SimpleNamespace(steps=1)


def use_threads(monkeypatch, threads):
    """Returns a set that gets each thread in which a search runs."""
    used, usual = set(), Search._sentences

    def watched(*arguments, **options):
        used.add(threading.current_thread())
        return usual(*arguments, **options)

    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(Search, "_sentences", watched)
    return used


@pytest.mark.parametrize("options", [{}, {"open_vocabulary": False}, {"hot_words": "abc"}])
def test_threads_give_the_same_transcripts_and_errors_in_order(oracle, lm, monkeypatch, options):
    recognizer = Recognizer.load(oracle.folder, lm=lm, bf16=False, **options)
    clips = [noise(2 - n / 7, n) for n in range(14)]
    clips.insert(5, "lost.wav")
    used = use_threads(monkeypatch, 1)
    alone = list(recognizer.stream(clips, 16000))
    assert used == {threading.current_thread()}
    used = use_threads(monkeypatch, 3)
    together = list(recognizer.stream(clips, 16000))
    assert used and threading.current_thread() not in used
    assert isinstance(together.pop(5), InputError) and isinstance(alone.pop(5), InputError)
    assert together == alone and len({x.text for x in alone}) > 5


def test_threads_tune_and_score_as_one_does(w2v, oracle, lm, tmp_path, monkeypatch):
    clips = [write_audio(tmp_path / f"{n}.wav", 0.9 - n / 10, n) for n in range(6)]
    data = write_split(clips, [oracle.text(clip) for clip in clips])
    clips[2].write_bytes(b"no audio")
    command = "evaluate", oracle.folder, data, "--lm", lm, "--tune", "valid", "--beam", 4
    use_threads(monkeypatch, 1)
    alone = w2v(*command)[:2]
    used = use_threads(monkeypatch, 3)
    assert w2v(*command)[:2] == alone and alone[0] == 0 and "Tuned on valid" in alone[1]
    assert used and threading.current_thread() not in used


def test_searches_overlap_and_few_recordings_are_held(monkeypatch):
    use_threads(monkeypatch, 2)
    both, items = threading.Barrier(2, timeout=60), count()
    results = map_searches(lambda n: (n < 2 and both.wait(), n)[1], items, SEARCH, int)
    assert [next(results), next(results)] == [0, 1] and next(items) < 8
    results.close()


def test_a_long_recording_and_greedy_decoding_stay_where_ctrl_c_reaches_them(monkeypatch):
    def is_here(search, lengths):
        threads = map_searches(lambda _: threading.current_thread(), lengths, search, int)
        return [thread is threading.current_thread() for thread in threads]

    use_threads(monkeypatch, 2)
    assert is_here(SEARCH, [500, 180_000, 500]) == [False, True, False]
    assert is_here(None, [500, 500]) == [True, True]
