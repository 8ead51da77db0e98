"""Speech to text with a fine-tuned model, from a recording in any form that a program has."""

from __future__ import annotations

import io
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import IO, Any, Literal, TypeVar, cast, overload

import numpy as np
import torch

from w2v_plugin.audio.reading import stream_audio
from w2v_plugin.audio.samples import convert
from w2v_plugin.backends import Backend, open_backends
from w2v_plugin.checkpoints import Checkpoint, normalizes, require_vocabulary
from w2v_plugin.checkpoints.kept_lm import find_kept_lm
from w2v_plugin.checkpoints.load import load_checkpoint
from w2v_plugin.checkpoints.onnx_folder import find_graph
from w2v_plugin.decode.acoustic import AcousticModel, Progress, Source
from w2v_plugin.decode.alignment import align, for_alignment, typed_words
from w2v_plugin.decode.onnx_runtime import load_onnx
from w2v_plugin.decode.search_threads import map_searches
from w2v_plugin.decode.transcript import Alignment, Transcript, Word
from w2v_plugin.decode.windows import Emissions
from w2v_plugin.decode.word_times import spoken_times
from w2v_plugin.errors import MAX_ALIGNED_CHARACTERS, InputError
from w2v_plugin.prepare.cleaning import has_turkish_i, without_html
from w2v_plugin.search import SearchOptions
from w2v_plugin.search.greedy import Search, Span, collapse, path_words, rated
from w2v_plugin.search.restriction import allowed_symbols, read_alphabet
from w2v_plugin.search.spelling import Alphabet
from w2v_plugin.search.top_symbols import for_search
from w2v_plugin.text.vocabulary import SPACED, UNSPACED_SCRIPT

T = TypeVar("T")
_Bytes = bytes | bytearray | memoryview
Audio = str | os.PathLike | _Bytes | IO[bytes] | np.ndarray | torch.Tensor | Mapping[str, Any]


class Recognizer:
    """Turns files or arrays into text.

    >>> recognizer = Recognizer.load("checkpoints/checkpoint_best.pt")
    >>> print(recognizer.transcribe("call.mp3"))
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        backends: Sequence[Backend],
        bf16: bool | None,
        decoder: Search | None,
        allowed: np.ndarray | None = None,
    ) -> None:
        """Takes a model that is loaded already. Programs call `load`."""
        assert checkpoint.vocabulary is not None
        self.vocabulary = checkpoint.vocabulary
        self.sample_rate = checkpoint.sample_rate
        self.frame_seconds = checkpoint.architecture.hop / checkpoint.sample_rate
        self.decoder, self._steps = decoder, checkpoint.architecture.steps
        if decoder is not None:
            decoder.steps = self._steps
        self._alphabet = cache(partial(Alphabet, self.vocabulary))
        self.has_language_model = checkpoint.has_language_model  # whether or not it is used
        self.acoustic = AcousticModel(checkpoint, backends, bf16, allowed)

    @classmethod
    def load(
        cls,
        model: str | os.PathLike,
        *,
        device: str = "auto",
        bf16: bool | None = None,
        blank: str | int | None = None,
        language: str | None = None,
        alphabet: str | os.PathLike | None = None,
        lm: str | os.PathLike | Literal[False] | None = None,
        lexicon: str | os.PathLike | None = None,
        beam: int | None = None,
        lm_weight: float | None = None,
        word_score: float | None = None,
        new_word_score: float | None = None,
        open_vocabulary: bool | None = None,
        hot_words: Iterable[str] | None = None,
        hot_word_score: float | None = None,
        encoding: str | None = None,
    ) -> Recognizer:
        """Loads a checkpoint file, a folder, a hub name or an ONNX export, and an n-gram model.

        That is `lm`, or by default the one that training or the export has kept.
        `lm=False` uses none.

        `bf16=True` computes in half precision and `bf16=False` in fp32. By default, half precision
        is used once there is enough audio to repay a check against fp32, if it passes.

        Words that `lm` lacks are spelled out, unless `open_vocabulary=False` or a `lexicon` asks
        for the closed search.

        `alphabet` keeps the model to some letters, as in "a-zäöüß", or to those of a text file.
        `encoding` is that file's and the lexicon's, if it is not UTF-8.
        """
        phrases = [hot_words] if isinstance(hot_words, str) else list(hot_words or ())
        if lm is None and (found := find_kept_lm(model, language)):
            lm, kept = found
            if open_vocabulary is not False and lexicon is None:
                given = lm_weight, word_score, new_word_score
                lm_weight, word_score, new_word_score = kept.weights(given)
        search = None if lm is False else lm, lexicon, beam, lm_weight, word_score, open_vocabulary
        letters = None if alphabet is None else read_alphabet(alphabet, encoding)
        if lexicon is None and alphabet is not None and os.path.exists(alphabet):
            encoding = None  # it was for that file
        options = SearchOptions(*search, phrases, hot_word_score, encoding, new_word_score)
        checkpoint: Checkpoint
        if graph := find_graph(model):
            checkpoint = load_onnx(graph, device, bf16, blank, language)
            backends = open_backends("cpu")  # which reads the logits
        else:
            backends = open_backends(device)
            checkpoint = load_checkpoint(os.fspath(model), blank, language)
        vocabulary = require_vocabulary(checkpoint, model)
        checkpoint = replace(checkpoint, normalize=normalizes(checkpoint, model))
        decoder = options.search(vocabulary)
        allowed = None if letters is None else allowed_symbols(vocabulary, letters, phrases)
        return cls(checkpoint, backends, bf16, decoder, allowed)

    @overload
    def transcribe(self, audio: Audio, sample_rate: int | None = None) -> Transcript: ...

    @overload
    def transcribe(
        self, audio: list | tuple | Iterator, sample_rate: int | None = None
    ) -> list[Transcript]: ...

    def transcribe(
        self, audio: Audio | Iterable[Audio], sample_rate: int | None = None
    ) -> Transcript | list[Transcript]:
        """Returns the transcript of a recording, or a list of them for a list.

        A recording is a path, a file's bytes, an open binary file, an array, or a dict of `array`
        and `sampling_rate`. `sample_rate` is that of bare arrays and tensors, which need it.
        Raises `InputError` at the first recording that cannot be read.
        """
        if _is_one_recording(audio):
            return self.transcribe([audio], sample_rate)[0]
        return list(map(_or_raise, self.stream(cast(Iterable[Audio], audio), sample_rate)))

    @overload
    def log_probs(self, audio: Audio, sample_rate: int | None = None) -> np.ndarray: ...

    @overload
    def log_probs(
        self, audio: list | tuple | Iterator, sample_rate: int | None = None
    ) -> list[np.ndarray]: ...

    def log_probs(
        self, audio: Audio | Iterable[Audio], sample_rate: int | None = None
    ) -> np.ndarray | list[np.ndarray]:
        """Returns the natural logarithm of each symbol's probability in each frame.

        A recording, given as to `transcribe`, has a float32 array of shape (frames, symbols), and a
        list has a list of them. Row `n` starts at `n * frame_seconds`. The columns are
        `vocabulary.symbols`, of which number `vocabulary.blank` is CTC's blank.
        """
        if _is_one_recording(audio):
            return self.log_probs([audio], sample_rate)[0]
        sources = self._sources(cast(Iterable[Audio], audio), sample_rate)
        results = self.acoustic.emissions(sources, log_probs=True)
        return [cast(np.ndarray, _or_raise(result).log_probs) for result in results]

    def stream(
        self,
        audio: Iterable[Audio],
        sample_rate: int | None = None,
        progress: Progress | None = None,
    ) -> Iterator[Transcript | InputError]:
        """Yields, for each of any number of recordings, its transcript or why it has none."""
        if _is_one_recording(audio):
            raise TypeError("stream takes several recordings; give one to transcribe")
        sources = self._sources(audio, sample_rate)
        yield from map_searches(
            lambda x: x if isinstance(x, InputError) else self._transcript(x),
            self.acoustic.emissions(sources, self.decoder is not None, progress, for_search),
            self.decoder,
            lambda x: 0 if isinstance(x, InputError) else len(x.best),
        )

    def align(
        self,
        audio: Audio,
        text: str,
        sample_rate: int | None = None,
        progress: Progress | None = None,
    ) -> Alignment:
        """Returns the times of a known text's words in one recording, given as to `transcribe`."""
        if not _is_one_recording(audio) or not isinstance(text, str):
            raise TypeError("align takes one recording, and its text as a string")
        if len(text) > MAX_ALIGNED_CHARACTERS:
            raise InputError(
                f"the text is over the limit of {MAX_ALIGNED_CHARACTERS:,} characters. Give the "
                "part that the recording has."
            )
        if self.vocabulary.post_process not in SPACED:  # a phone's name may look like a tag
            text = without_html(text)
        text = " ".join(text.replace("\ufeff", "").split())
        alphabet = self._alphabet(has_turkish_i([text]))
        words = typed_words(text, alphabet)
        sources = self._sources([audio], sample_rate)
        thin = partial(for_alignment, alphabet=alphabet)
        (result,) = self.acoustic.emissions(sources, True, progress, thin)
        hop = self.acoustic.architecture.hop
        return align(_or_raise(result), text, words, alphabet, hop, self.sample_rate, self._steps)

    def _sources(self, audio: Iterable[Audio], sample_rate: int | None) -> Iterator[Source]:
        if sample_rate is not None and sample_rate <= 0:
            raise InputError(f"The sample rate is {sample_rate}. It must be above 0.")
        return (_source_of(x, n, sample_rate, self.sample_rate) for n, x in enumerate(audio))

    def words_of(self, emissions: Emissions) -> list[Span]:
        """Returns the words that the search finds in the network's output."""
        best, scores, log_probs, _ = emissions
        if self.decoder is None or log_probs is None:
            words = path_words(best, scores[:, 0], self.vocabulary)
        else:
            words = self.decoder.words(log_probs)
        return spoken_times(words, self.vocabulary, self._steps, len(best))

    def _rated_words(self, emissions: Emissions) -> list[Span]:
        """Returns `words_of`, with the probability that each is right as its confidence."""
        best, scores, log_probs, _ = emissions
        if self.decoder is None or log_probs is None:
            words = path_words(best, scores[:, 0], self.vocabulary)
            words = rated(words, scores[:, 1], steps=self._steps)
        else:
            words = self.decoder.rated_words(log_probs)
        return spoken_times(words, self.vocabulary, self._steps, len(best))

    def _transcript(self, emissions: Emissions) -> Transcript:
        spans, samples = self._rated_words(emissions), emissions.samples
        if self.decoder is None:
            text = self.vocabulary.text(collapse(emissions.best, self.vocabulary.blank))
        else:
            text = " ".join(span.text for span in spans)
        hop, rate = self.acoustic.architecture.hop, self.sample_rate

        def timed(span: Span) -> Word:
            start, end = (min(frame * hop, samples) / rate for frame in (span.start, span.stop))
            fields = span.text, start, end, span.confidence
            if span.parts and UNSPACED_SCRIPT.search(span.text):
                return Word(*fields, symbols=tuple(map(timed, span.parts)))
            return Word(*fields)

        return Transcript(text, tuple(map(timed, spans)), samples / rate)


def _or_raise(result: T | InputError) -> T:
    if isinstance(result, InputError):
        raise result
    return result


def _is_one_recording(audio: object) -> bool:
    """Tells a recording from a list of them. Most of its forms can be iterated too."""
    kinds = str | os.PathLike | _Bytes | np.ndarray | torch.Tensor | Mapping
    return isinstance(audio, kinds) or hasattr(audio, "read")


def _source_of(audio: Any, index: int, rate: int | None, sample_rate: int) -> Source:
    """Returns what reads a recording at `sample_rate`. `rate` is that of a bare array, if known.

    An open file is read at once: its owner may close it.
    """
    name = f"recording {index}"
    if isinstance(audio, Mapping):
        if audio.get("array") is not None and audio.get("sampling_rate") is not None:
            audio, rate = audio["array"], audio["sampling_rate"]
            if isinstance(audio, list):
                audio = np.array(audio)
        elif audio.get("array") is None and (audio.get("bytes") or audio.get("path")):
            audio = audio.get("bytes") or audio["path"]  # `datasets`, with decode=False
        else:
            keys = ", ".join(map(str, audio)) or "none"
            return partial(_refuse, f"{name}: a dict needs array and sampling_rate; it has {keys}.")
    if isinstance(audio, io.TextIOBase):
        return partial(_refuse, f"{name} is open as text. Open it with the mode 'rb'.")
    if hasattr(audio, "read"):
        if isinstance(path := getattr(audio, "name", None), str):
            name = path
        audio = audio.read()
    if isinstance(audio, _Bytes):
        return partial(stream_audio, name, sample_rate, bytes(audio))
    if isinstance(audio, str | os.PathLike):
        return partial(stream_audio, os.fspath(audio), sample_rate)
    return partial(_samples, audio, index, rate, sample_rate)


def _refuse(message: str) -> list[np.ndarray]:
    raise InputError(message)


def _samples(audio: Any, index: int, rate: int | None, sample_rate: int) -> list[np.ndarray]:
    if isinstance(audio, torch.Tensor):
        audio = (audio.float() if audio.is_floating_point() else audio).numpy(force=True)
    if not isinstance(audio, np.ndarray):
        raise TypeError(
            "expected a path, an array or a tensor, or bytes, a file or a dict, "
            f"not {type(audio).__name__}"
        )
    if rate is None:
        raise InputError(
            f"array {index} has no sample rate. Give the rate that it was recorded or loaded at, "
            "as in transcribe(array, sample_rate=22050) or align(array, text, sample_rate=22050), "
            'or pass {"array": array, "sampling_rate": 22050}.'
        )
    if audio.ndim == 2 and audio.shape[0] < audio.shape[1]:
        audio = audio.T  # torchaudio and librosa put the channels first, soundfile last
    if audio.ndim == 2 and audio.shape[1] > 2:  # more likely a batch than surround sound
        raise InputError(
            f"array {index} is not mono or stereo. Mix it down, or give its clips as a list."
        )
    try:
        return [convert(audio, rate, sample_rate)]
    except InputError as error:
        raise InputError(f"array {index}: {error}") from None
